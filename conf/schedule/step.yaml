_target_: scaffold.training.schedules.stepwise
warmup: 0     # steps over which the learning rate rises to optimizer.lr
every: 200    # steps between reductions of the learning rate
factor: 0.1   # each reduction multiplies the learning rate by this
