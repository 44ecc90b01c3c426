_target_: scaffold.models.convnet.ConvNet
channels: 1       # of an image
size: 8           # an image's height and width
classes: 10       # logits
widths: [32, 64]  # channels after each convolution
hidden: 128       # units before the head
dropout: 0.2      # before the head
