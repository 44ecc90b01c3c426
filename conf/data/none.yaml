_target_: scaffold.loading.no_data.NoData   # the task makes its own samples, len(batch) of them; set steps
