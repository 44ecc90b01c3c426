_target_: scaffold.models.generator.Generator
noise: 32     # the length of the input noise vector
hidden: 256   # the width of both hidden layers
size: 8       # an image's height and width
