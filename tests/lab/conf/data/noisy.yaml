_target_: parts.Noisy
train: 144
val: 101
noise: 0.1
