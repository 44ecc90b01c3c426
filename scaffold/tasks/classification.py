"""Classification with cross-entropy."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from scaffold.images import grid
from scaffold.training import Task


class Classification(Task):
    """Any model that returns logits, on any (input, label) data."""

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Each sample's loss, and whether it was classified correctly."""
        inputs, labels = batch
        logits = self.model(inputs)
        return {"loss": cross_entropy(logits, labels, reduction="none"), "accuracy": logits.argmax(1) == labels}

    def illustrate(self, batch: Any) -> dict[str, Any]:
        """If the inputs are images: a row for each predicted class, with the mistakes in red."""
        inputs, labels = batch
        if not (isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs.shape[1] in (1, 3) and labels.ndim == 1):
            return {}
        guesses = self.model(inputs).argmax(1)
        stride = inputs.shape[3] // 64 + 1  # to thumbnails
        images = inputs[..., ::stride, ::stride].float().expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
        images = (images - images.min()) / (images.max() - images.min())
        images[guesses != labels, :, :, 1:] *= 0.25
        blanks = [torch.zeros_like(images[0])] * 10
        tiles = []
        for label in guesses.unique()[:10]:
            tiles += [*images[guesses == label], *blanks][:10]
        return {"predictions": grid(tiles, columns=10)}
