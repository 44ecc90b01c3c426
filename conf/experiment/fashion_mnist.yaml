# @package _global_
# Train a network with two convolutional layers on Fashion-MNIST.
defaults:
  - override /data: fashion_mnist
  - override /schedule: cosine

model: {size: 28, hidden: 256, dropout: 0.25}
optimizer: {lr: 2.0e-3, weight_decay: 0.05}
schedule: {warmup: 200}
decay_biases_and_norms: false
epochs: 10
batch: {size: 96}
every: {log: 50, eval: 500, save: 1000}
monitor: {metric: val/accuracy, mode: max}
