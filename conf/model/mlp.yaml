_target_: scaffold.models.mlp.MLP
inputs: 64      # numbers in a flattened sample
hidden: [128]   # the width of each hidden layer
outputs: 10     # logits
dropout: 0.1    # after each hidden layer
