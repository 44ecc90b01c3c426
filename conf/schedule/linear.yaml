_target_: scaffold.training.schedules.linear
warmup: 0   # steps over which the rate rises to optimizer.lr
floor: 0.0  # the share of it that is left at the end
