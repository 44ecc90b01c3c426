_target_: scaffold.models.gpt.GPT
vocabulary: ???   # from the data
context: ???      # from the data
layers: 4         # transformer blocks
heads: 4          # attention heads; they must divide the width
width: 128        # of the residual stream
dropout: 0.0      # on what each layer adds to the stream
