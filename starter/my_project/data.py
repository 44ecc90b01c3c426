"""The data: any object with the datasets `train`, `val` and perhaps `test`."""

import torch
from torch.utils.data import TensorDataset


class Data:
    """Points in the plane, each labelled with its ring around the origin."""

    classes = 3

    def __init__(self, samples: int) -> None:
        generator = torch.Generator().manual_seed(0)  # the same points for every seed of the run
        self.train = self._points(samples, generator)
        self.val = self._points(300, generator)
        self.test = self._points(300, generator)

    def _points(self, count: int, generator: torch.Generator) -> TensorDataset:
        points = torch.randn(count, 2, generator=generator)
        return TensorDataset(points, (1.3 * points.norm(dim=1)).long().clamp(max=self.classes - 1))
