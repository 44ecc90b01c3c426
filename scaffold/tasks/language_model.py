from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from scaffold.training import Mean, Recipe, Task


class LanguageModel(Task):
    """Next-character prediction. Targets below 0 are padding."""

    def __init__(self, model: nn.Module, recipe: Recipe, alphabet: str, context: int, sample_length: int) -> None:
        super().__init__(model, recipe)
        self.alphabet, self.context, self.sample_length = alphabet, context, sample_length

    def forward(self, batch: Any) -> dict[str, Mean]:
        tokens, targets = batch
        total = cross_entropy(self.model(tokens).flatten(0, 1), targets.flatten(), reduction="sum")
        return {"loss": Mean(total, (targets >= 0).sum())}

    def illustrate(self, batch: Any) -> dict[str, str]:
        tokens: Tensor = batch[0][:1, :1]
        for _ in range(self.sample_length):
            odds = self.model(tokens[:, -self.context :])[:, -1].float().softmax(-1)
            tokens = torch.cat([tokens, odds.multinomial(1)], dim=1)
        return {"sample": "".join(self.alphabet[token] for token in tokens[0].tolist())}
