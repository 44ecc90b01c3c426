# @package _global_
# Train a GAN on the digits. Samples and validation metrics come from an EMA of the generator.
defaults:
  - override /task: gan
  - override /model: generator

optimizer: {lr: 1.0e-3, betas: [0.5, 0.99], weight_decay: 0.0}
ema: 0.99
steps: 3000
every: {log: 50, eval: 500, save: 1000}
monitor: {metric: val/distance, mode: min}
