_target_: torch.optim.AdamW
lr: 2.0e-3            # the peak learning rate
betas: [0.9, 0.999]   # decay rates of the two moment estimates
weight_decay: 0.01    # decoupled from the gradient
