_target_: parts.Net
width: 16
classes: 3
dropout: 0.2
batchnorm: false
spare: false
