_target_: scaffold.training.schedules.wsd
warmup: 0   # steps over which the rate rises to optimizer.lr
decay: 0    # the last steps, over which it falls in a straight line
floor: 0.0  # the share of it that is left at the end
