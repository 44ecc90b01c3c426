_target_: torch.optim.SGD
lr: 0.05            # the peak learning rate
momentum: 0.9       # 0 for plain SGD
weight_decay: 0.0   # added to the gradient
