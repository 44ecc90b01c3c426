_target_: scaffold.models.convnet.ConvNet
channels: 1       # an image's channels
size: 8           # an image's height and width
classes: 10       # the number of output logits
widths: [32, 64]  # channels after each convolution
hidden: 128       # the width of the layer before the head
dropout: 0.2      # applied before the head
