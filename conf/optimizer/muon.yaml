_target_: scaffold.training.optimizers.muon
lr: 2.0e-3            # the peak learning rate, of both Muon and AdamW
momentum: 0.95        # for Muon
betas: [0.9, 0.999]   # for AdamW
weight_decay: 0.01    # decoupled from the gradient
exclude: [head, lm_head]  # matrices that AdamW trains instead of Muon, in addition to embeddings
