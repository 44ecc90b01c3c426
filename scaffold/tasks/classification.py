"""Train a classifier with cross-entropy."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from scaffold.images import grid
from scaffold.training import Task

GRID_SIZE = 10  # `illustrate` shows at most this many classes, and this many images of each.


class Classification(Task):
    """This task trains any model that returns logits, on any dataset of (input, label) pairs."""

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Return each sample's loss, and whether it was classified correctly. Each is logged as its mean."""
        inputs, labels = batch
        logits = self.model(inputs)
        loss = cross_entropy(logits, labels, reduction="none")
        is_correct = logits.argmax(dim=1) == labels
        return {"loss": loss, "accuracy": is_correct}

    def predict(self, batch: Any) -> dict[str, Tensor]:
        """Return each class's probability. The samples may have labels or not."""
        inputs = batch if isinstance(batch, Tensor) else batch[0]
        return {"probability": self.model(inputs).float().softmax(dim=1)}

    def illustrate(self, batch: Any) -> dict[str, Any]:
        """If the inputs are images, show a row of them for each predicted class, with the mistakes in red."""
        inputs, labels = batch
        if not _are_images(inputs) or labels.ndim != 1:
            return {}
        predictions = self.model(inputs).argmax(dim=1)
        images = _rgb_thumbnails(inputs)
        is_wrong = predictions != labels
        images[is_wrong, :, :, 1:] *= 0.25  # Dimming green and blue leaves red.

        blank = torch.zeros_like(images[0])
        tiles = []
        for predicted_class in predictions.unique()[:GRID_SIZE]:
            row = list(images[predictions == predicted_class][:GRID_SIZE])
            row += [blank] * (GRID_SIZE - len(row))
            tiles += row
        return {"predictions": grid(tiles, columns=GRID_SIZE)}


def _are_images(inputs: Any) -> bool:
    """Return whether the inputs are an N×C×H×W tensor of greyscale or RGB images."""
    return isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs.shape[1] in (1, 3)


def _rgb_thumbnails(images: Tensor) -> Tensor:
    """Turn N×C×H×W images into N×H×W×3 thumbnails that are at most 64 pixels wide, with values in 0..1."""
    stride = images.shape[3] // 64 + 1
    images = images[..., ::stride, ::stride].float()
    images = images.expand(-1, 3, -1, -1)  # Repeat a greyscale image's only channel.
    images = images.permute(0, 2, 3, 1)
    return (images - images.min()) / (images.max() - images.min())
