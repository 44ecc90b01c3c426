"""Defines the data. It can be any object that has the datasets `train`, `val` and optionally `test`."""

import torch
from torch.utils.data import TensorDataset


class Data:
    """Points in the plane, each labelled with its ring around the origin."""

    classes = 3

    def __init__(self, samples: int) -> None:
        generator = torch.Generator().manual_seed(0)  # Every run gets the same points, whatever its seed.
        self.train = self._points(samples, generator)
        self.val = self._points(300, generator)
        self.test = self._points(300, generator)

    def _points(self, count: int, generator: torch.Generator) -> TensorDataset:
        points = torch.randn(count, 2, generator=generator)
        radius = points.norm(dim=1)
        labels = (1.3 * radius).long().clamp(max=self.classes - 1)
        return TensorDataset(points, labels)
