_target_: scaffold.models.mlp.MLP
inputs: 64      # the size of a flattened sample
hidden: [128]   # the width of each hidden layer
outputs: 10     # the number of output logits
dropout: 0.1    # applied after each hidden layer
