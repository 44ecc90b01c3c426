"""`data=none`, for a task that makes its own samples."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset


class _Placeholders(IterableDataset):
    def __iter__(self) -> Iterator[int]:
        return repeat(0)

    def state_dict(self) -> dict[str, Any]:  # With this, a resume has nothing to replay.
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class NoData:
    """Each micro-batch is a tensor of zeros, on the device, whose length is the number of samples to make.

    With `val_samples`, each evaluation has `forward` make so many, from the same random draws each time.
    """

    sharded = False

    def __init__(self, val_samples: int = 0) -> None:
        self.train = _Placeholders()
        self.val = range(val_samples) or None

    def collate_fn(self, placeholders: list[int]) -> Tensor:
        return torch.zeros(len(placeholders))
