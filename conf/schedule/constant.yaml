_target_: scaffold.training.schedules.constant
warmup: 0   # steps over which the learning rate rises to optimizer.lr
