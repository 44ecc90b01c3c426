_target_: scaffold.training.schedules.stepwise
warmup: 0     # steps over which the rate rises to optimizer.lr
every: 200    # steps between cuts
factor: 0.1   # what each cut multiplies the rate by
