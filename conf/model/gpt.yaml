_target_: scaffold.models.gpt.GPT
vocabulary: ???   # taken from the data
context: ???      # taken from the data
layers: 4         # transformer blocks
heads: 4          # attention heads; their number must divide the width
width: 128        # the width of the residual stream
dropout: 0.0      # applied to what each layer adds to the residual stream
