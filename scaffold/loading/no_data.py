"""Provides `data=none`, for a task that makes its own samples."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset


class _Placeholders(IterableDataset):
    """Yields zeros without end. It has an empty `state_dict`, so that a resume does not replay it."""

    def __iter__(self) -> Iterator[int]:
        return repeat(0)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class NoData:
    """Gives the task, as each micro-batch, a tensor of zeros whose length is the number of samples to make.

    With `val_samples`, each evaluation asks `forward` for that many samples, under the same seeds every time.
    """

    sharded = False

    def __init__(self, val_samples: int = 0) -> None:
        self.train = _Placeholders()
        self.val = range(val_samples) or None

    def collate_fn(self, placeholders: list[int]) -> Tensor:
        """Return one zero for each sample."""
        return torch.zeros(len(placeholders))
