_target_: scaffold.loading.no_data.NoData   # no dataset: the task makes len(batch) samples itself; set `steps`
