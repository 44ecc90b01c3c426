"""Define a small GPT."""

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


class Block(nn.Module):
    """A transformer block applies causal self-attention and a feed-forward layer, each with pre-norm and a residual."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = nn.Dropout(dropout)

        # Attention: `qkv` computes the queries, keys and values, and `mix` is the output projection.
        self.qkv = nn.Sequential(
            nn.LayerNorm(width, bias=False),
            nn.Linear(width, 3 * width, bias=False),
        )
        self.mix = nn.Linear(width, width, bias=False)

        # Feed-forward: `expand` goes to four times the width, and `shrink` goes back.
        self.expand = nn.Sequential(
            nn.LayerNorm(width, bias=False),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
        )
        self.shrink = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Map a batch×length×width tensor to one of the same shape."""
        query, key, value = self.qkv(x).chunk(3, dim=2)
        query = self._split_heads(query)
        key = self._split_heads(key)
        value = self._split_heads(value)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        attended = attended.transpose(1, 2).flatten(2)  # Concatenate the heads again.
        x = x + self.dropout(self.mix(attended))

        hidden = self.expand(x)
        return x + self.dropout(self.shrink(hidden))

    def _split_heads(self, x: Tensor) -> Tensor:
        """Reshape batch×length×width to batch×heads×length×(width / heads)."""
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)


class GPT(nn.Module):
    """This decoder-only transformer shares its weights between the token embedding and the output layer."""

    def __init__(self, vocabulary: int, context: int, layers: int, heads: int, width: int, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight

        for name, parameter in self.named_parameters():
            if name.endswith(("mix.weight", "shrink.weight")):
                # These layers add to the residual stream, so they start smaller the more of them there are.
                nn.init.normal_(parameter, std=0.02 / (2 * layers) ** 0.5)
            elif parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map batch×length tokens to batch×length×vocabulary logits."""
        length = tokens.shape[1]
        x = self.tokens(tokens) + self.positions.weight[:length]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
