"""Train a language model. This example shows a loss that is a mean over tokens rather than samples."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from scaffold.training import Mean, Recipe, Task


class LanguageModel(Task):
    """This task trains a model to predict the next character. Negative targets are padding."""

    def __init__(self, model: nn.Module, recipe: Recipe, alphabet: str, context: int, sample_length: int) -> None:
        super().__init__(model, recipe)
        self.alphabet = alphabet
        self.context = context
        self.sample_length = sample_length

    def forward(self, batch: Any) -> dict[str, Mean]:
        """Return the mean cross-entropy over the characters that are not padding.

        `Mean` keeps the total and the count apart, so the mean stays correct across micro-batches and ranks.
        """
        tokens, targets = batch
        logits = self.model(tokens)
        total = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        count = (targets >= 0).sum()
        return {"loss": Mean(total, count)}

    def predict(self, batch: Any) -> dict[str, torch.Tensor]:
        """Return, for each character of the alphabet, the probability that it follows a sample."""
        logits = self.model(batch[0])[:, -1, : len(self.alphabet)]
        return {"probability": logits.float().softmax(dim=-1)}

    def illustrate(self, batch: Any) -> dict[str, str]:
        """Sample text from the model, starting with the batch's first character."""
        tokens = batch[0][:1, :1]
        for _ in range(self.sample_length):
            logits = self.model(tokens[:, -self.context :])
            # The model's vocabulary may be padded with tokens that are not in the alphabet.
            next_logits = logits[:, -1, : len(self.alphabet)]
            probabilities = next_logits.float().softmax(dim=-1)
            next_token = probabilities.multinomial(1)
            tokens = torch.cat([tokens, next_token], dim=1)
        characters = [self.alphabet[token] for token in tokens[0].tolist()]
        return {"sample": "".join(characters)}
