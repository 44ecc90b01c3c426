"""Means, carried as a sum and a count so that masks, uneven batches and uneven ranks weigh correctly."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from scaffold.distributed.collectives import all_gather_object, world_size
from scaffold.errors import Mistake
from scaffold.nested.tree import floats

OUTPUTS = "outputs"  # In what a task's `forward` returns, the one key that is gathered and not averaged.
SKIPPED = "skipped_samples"  # how many samples were None
SKIPPED_UPDATES = "skipped_updates"  # how many updates were not finite
TOKENS = "loss_count"  # a step's count, on one rank, of a loss that is a `TokenMean`


@dataclass(slots=True)
class Mean:
    """`total / count`, not yet divided. For masked tokens: `Mean((loss * mask).sum(), mask.sum())`."""

    total: Any
    count: Any

    def __add__(self, other: "Mean") -> "Mean":
        return type(self)(self.total + other.total, self.count + other.count)


class TokenMean(Mean):
    """A loss that the task returned as a `Mean`. Its count is logged, as tokens."""

    __slots__ = ()


def as_means(values: Mapping[str, Any], samples: int) -> dict[str, Mean]:
    """A task's values as `Mean`s. Each element of a tensor counts once; a lone number is a mean over `samples`."""
    if not hasattr(values, "items"):
        advice = " To leave a sample out, have the dataset return None for it." if values is None else ""
        raise Mistake(f'`forward` must return a dict such as {{"loss": …}}, not a {type(values).__name__}.{advice}')
    means = {}
    for name, value in values.items():
        if name == OUTPUTS:
            continue
        if isinstance(value, Mean):
            means[name] = _zero_if_empty(value)
        elif isinstance(value, Tensor):
            total = _total_of(value)
            means[name] = Mean(total, value.numel()) if value.ndim else Mean(total * samples, samples)
        elif isinstance(value, int | float):
            means[name] = Mean(value * samples, samples)
        else:
            raise Mistake(f"The task's {name!r} is a {type(value).__name__}, not a tensor, number or Mean.")
    return means


class RunningMeans:
    """Means over steps and ranks. Adding costs no device sync, and the result does not depend on when it syncs."""

    def __init__(self) -> None:
        self.pending: list[tuple[int, str, Any, Any]] = []  # step, name, total and count
        self.sums: dict[str, list[float]] = {}  # [total, count] by name
        self.first_nonfinite_loss: tuple[int, str] | None = None  # its step and its name

    def add(self, values: Mapping[str, Any], step: int) -> None:
        for name, value in values.items():
            mean = value if isinstance(value, Mean) else Mean(value, 1)
            count = _snapshot(mean.count)
            self.pending.append((step, name, _snapshot(mean.total), count))
            if type(mean) is TokenMean and name == "loss":
                self.pending.append((step, TOKENS, count, 1 / world_size()))

    def synchronize(self) -> None:
        """Fetch the pending values from every rank, and add them in order of step and rank. Every rank must call it."""
        totals = floats([total for _, _, total, _ in self.pending])
        counts = floats([count for _, _, _, count in self.pending])
        fetched = [
            (step, name, total, count)
            for (step, name, _, _), total, count in zip(self.pending, totals, counts, strict=True)
        ]
        self.pending = []
        entries = [entry for rank_entries in all_gather_object(fetched) for entry in rank_entries]
        for step, name, total, count in sorted(entries, key=itemgetter(0)):
            sums = self.sums.setdefault(name, [0.0, 0.0])
            sums[0] += total
            sums[1] += count
            if not math.isfinite(total) and name.endswith("loss") and self.first_nonfinite_loss is None:
                self.first_nonfinite_loss = step, name

    def flush(self) -> dict[str, float]:
        """The means since the last flush. Every rank must call it."""
        self.synchronize()
        means = {name: total / count for name, (total, count) in self.sums.items() if count}
        means |= {name: self.sums[name][0] for name in means if name.endswith((SKIPPED, SKIPPED_UPDATES))}  # as totals
        self.sums = {}
        return means


def _zero_if_empty(mean: Mean) -> Mean:
    """In `Mean(loss * n, n)`, a micro-batch that has no token has a loss of NaN."""
    if isinstance(mean.count, Tensor) and isinstance(mean.total, Tensor):
        return type(mean)(torch.where(mean.count == 0, 0, mean.total), mean.count)
    if isinstance(mean.count, Tensor) or mean.count:
        return mean
    return type(mean)(mean.total.nan_to_num() * 0 if isinstance(mean.total, Tensor) else 0, 0)


def _total_of(values: Tensor) -> Tensor:
    dtype = values.dtype
    if dtype is torch.float32 or dtype is torch.float64:
        return values.sum()
    return values.count_nonzero() if dtype is torch.bool and values.ndim else values.sum(dtype=torch.float32)


def _snapshot(number: Any) -> Any:
    """A value that later changes to `number` do not reach. One on a GPU stays there, so the loop need not wait."""
    if type(number) is not int and isinstance(number, Tensor):  # The first test is the quicker.
        return number.item() if number.is_cpu else number.detach().clone()
    return float(number)
