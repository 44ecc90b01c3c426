_target_: scaffold.tasks.gan.GAN
noise: ${model.noise}     # the length of the input noise vector
critic:                   # outputs one logit per image
  _target_: scaffold.models.mlp.MLP
  inputs: 64              # pixels per image
  hidden: [256, 256]      # the width of each hidden layer
  outputs: 1
