_target_: scaffold.datasets.characters.Characters
path: ???         # any text file
encoding: utf-8   # of that file
context: 64       # characters a sample
val_share: 0.1    # the end of the file that is held out
