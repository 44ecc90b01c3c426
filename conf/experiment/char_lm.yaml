# @package _global_
# Train a small character-level GPT on any text file. Add data.path=FILE to the command.
defaults:
  - override /task: language_model
  - override /model: gpt
  - override /data: characters
  - override /schedule: cosine

optimizer: {lr: 2.0e-3, betas: [0.9, 0.99], weight_decay: 0.1}
schedule: {warmup: 100, floor: 0.1}
decay_biases_and_norms: false
clip_norm: 1.0
steps: 2000
batch: {size: 12}
every: {log: 50, eval: 500, save: 500}
