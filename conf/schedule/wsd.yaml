_target_: scaffold.training.schedules.wsd
warmup: 0   # steps over which the learning rate rises to optimizer.lr
decay: 0    # steps at the end of the run over which it falls linearly
floor: 0.0  # the final learning rate, as a fraction of optimizer.lr
