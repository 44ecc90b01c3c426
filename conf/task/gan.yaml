_target_: scaffold.tasks.gan.GAN
noise: ${model.noise}     # numbers that an image is generated from
critic:                   # gives one logit an image
  _target_: scaffold.models.mlp.MLP
  inputs: 64              # pixels
  hidden: [256, 256]      # the width of each hidden layer
  outputs: 1
