# @package _global_
# Six steps make an epoch. The periods share no factor, so a stop can cut any of them in two.
defaults:
  - override /task: tripwire
  - override /model: net
  - override /data: noisy
  - override /schedule: cosine

device: cpu
steps: 20
batch: {size: 24}
every: {log: 3, eval: 5, save: 4}
optimizer: {lr: 0.02}
