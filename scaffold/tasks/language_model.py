"""Language modelling: an example of a loss that is a mean over tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from scaffold.training import Mean, Recipe, Task


class LanguageModel(Task):
    """Next-character prediction. Targets below 0 are padding."""

    def __init__(self, model: nn.Module, recipe: Recipe, alphabet: str, context: int, sample_length: int) -> None:
        super().__init__(model, recipe)
        self.alphabet = alphabet
        self.context = context
        self.sample_length = sample_length

    def forward(self, batch: Any) -> dict[str, Mean]:
        """The cross-entropy, as a mean over the characters that are not padding."""
        tokens, targets = batch
        total = cross_entropy(self.model(tokens).flatten(0, 1), targets.flatten(), reduction="sum")
        return {"loss": Mean(total, (targets >= 0).sum())}

    def illustrate(self, batch: Any) -> dict[str, str]:
        """Text sampled from the model, starting at the batch's first character."""
        tokens: Tensor = batch[0][:1, :1]
        for _ in range(self.sample_length):
            logits = self.model(tokens[:, -self.context :])[:, -1, : len(self.alphabet)]  # A vocabulary may be padded.
            probabilities = logits.float().softmax(-1)
            tokens = torch.cat([tokens, probabilities.multinomial(1)], dim=1)
        return {"sample": "".join(self.alphabet[token] for token in tokens[0].tolist())}
