_target_: scaffold.datasets.characters.Characters
path: ???         # any text file
encoding: utf-8   # the file's encoding
context: 64       # characters per sample
val_share: 0.1    # the fraction, at the end of the file, that is held out for validation
