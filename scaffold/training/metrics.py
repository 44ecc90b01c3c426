"""Means, carried as a sum and a count so that masks, uneven batches and uneven ranks weigh correctly."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from scaffold.distributed.collectives import from_all
from scaffold.errors import Mistake
from scaffold.nested.convert import floats

OUTPUTS = "outputs"  # In what a task's `forward` returns, the one key that is gathered and not averaged.


@dataclass(slots=True)
class Mean:
    """`total / count`, not yet divided. For masked tokens: `Mean((loss * mask).sum(), mask.sum())`."""

    total: Any
    count: Any

    def __add__(self, other: "Mean") -> "Mean":
        return Mean(self.total + other.total, self.count + other.count)


def as_means(values: Mapping[str, Any], samples: int) -> dict[str, Mean]:
    """Every element of a tensor counts once. A lone number is taken to be a mean over `samples`."""
    means = {}
    for name, value in values.items():
        if name == OUTPUTS:
            continue
        if isinstance(value, Mean):
            means[name] = value
        elif isinstance(value, Tensor) and value.ndim and value.dtype == torch.bool:
            means[name] = Mean(value.count_nonzero(), value.numel())
        elif isinstance(value, Tensor):
            total = value.sum(dtype=None if value.dtype == torch.float64 else torch.float32)
            means[name] = Mean(total, value.numel()) if value.ndim else Mean(total * samples, samples)
        elif isinstance(value, int | float):
            means[name] = Mean(value * samples, samples)
        else:
            raise Mistake(f"The task's {name!r} is a {type(value).__name__}, not a tensor, number or Mean.")
    return means


class Window:
    """Running means. Adding costs no device sync, and the result does not depend on when sums are settled."""

    def __init__(self) -> None:
        self.pending: list[tuple[int, str, Any, Any]] = []
        self.sums: dict[str, list[float]] = {}
        self.diverged: tuple[int, str] | None = None  # the first step whose loss was not finite

    def add(self, values: Mapping[str, Any], step: int) -> None:
        for name, value in values.items():
            total, count = (value.total, value.count) if isinstance(value, Mean) else (value, 1)
            if isinstance(total, Tensor) and total.requires_grad:
                total = total.detach()
            self.pending.append((step, name, total, count))

    def settle(self) -> None:
        """Fold what is pending into the sums, step by step and rank by rank. Every rank must call it."""
        numbers = iter(floats([number for row in self.pending for number in row[2:]]))
        mine = [(step, name, next(numbers), next(numbers)) for step, name, _, _ in self.pending]
        self.pending = []
        for step, name, total, count in sorted((row for rows in from_all(mine) for row in rows), key=itemgetter(0)):
            sums = self.sums.setdefault(name, [0.0, 0.0])
            sums[0] += total
            sums[1] += count
            if not math.isfinite(total) and name.endswith("loss") and self.diverged is None:
                self.diverged = step, name

    def flush(self) -> dict[str, float]:
        """The means since the last flush. Every rank must call it."""
        self.settle()
        sums, self.sums = self.sums, {}
        return {name: total / count for name, (total, count) in sums.items() if count}
