_target_: scaffold.training.schedules.cosine
warmup: 0   # steps over which the learning rate rises to optimizer.lr
floor: 0.0  # the final learning rate, as a fraction of optimizer.lr
