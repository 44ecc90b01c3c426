"""Means that are kept as a sum and a count, so that masks, uneven batches and uneven ranks are weighted correctly."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from scaffold.distributed.collectives import all_gather_small_object, world_size
from scaffold.errors import Mistake
from scaffold.nested.tree import floats

OUTPUTS = "outputs"  # the one key in the result of `forward` that is gathered and not averaged
SKIPPED = "skipped_samples"  # the number of samples for which the dataset returned None
SKIPPED_UPDATES = "skipped_updates"  # the number of updates that were not finite
TOKENS = "loss_count"  # the count of a step's loss, if that is a `TokenMean`


@dataclass(slots=True)
class Mean:
    """The mean `total / count`, not yet divided. For masked tokens, write `Mean((loss * mask).sum(), mask.sum())`."""

    total: Any
    count: Any

    def __add__(self, other: "Mean") -> "Mean":
        return type(self)(self.total + other.total, self.count + other.count)


class TokenMean(Mean):
    """A loss that the task returned as a `Mean`. Its count is logged as the number of tokens."""

    __slots__ = ()


def as_means(values: Mapping[str, Any], samples: int) -> dict[str, Mean]:
    """Convert the result of a task's `forward` to `Mean`s.

    Each element of a tensor counts once. A single number is assumed to be a mean over the micro-batch's `samples`.
    """
    if not hasattr(values, "items"):
        message = f'`forward` must return a dict such as {{"loss": …}}, not a {type(values).__name__}.'
        if values is None:
            message += " To leave a sample out, have the dataset return None for it."
        raise Mistake(message)
    means = {}
    for name, value in values.items():
        if name == OUTPUTS:
            continue
        if isinstance(value, Mean):
            means[name] = _zero_if_empty(value)
        elif isinstance(value, Tensor) and value.ndim:
            means[name] = Mean(_sum_of(value), value.numel())
        elif isinstance(value, Tensor):
            means[name] = Mean(_sum_of(value) * samples, samples)
        elif isinstance(value, int | float):
            means[name] = Mean(value * samples, samples)
        else:
            raise Mistake(f"The task's {name!r} is a {type(value).__name__}, not a tensor, number or Mean.")
    return means


class RunningMeans:
    """Averages values over steps and ranks.

    Adding a value never waits for the GPU, and the result does not depend on when `synchronize` is called.
    """

    def __init__(self) -> None:
        self.pending: list[tuple[int, str, Any, Any]] = []  # step, name, total and count; the last two may be on a GPU
        self.sums: dict[str, list[float]] = {}  # [total, count] by name
        self.first_nonfinite_loss: tuple[int, str] | None = None  # its step and its name

    def add(self, values: Mapping[str, Any], step: int) -> None:
        """Add this rank's values of one step."""
        for name, value in values.items():
            mean = value if isinstance(value, Mean) else Mean(value, 1)
            count = _frozen_copy(mean.count)
            self.pending.append((step, name, _frozen_copy(mean.total), count))
            if type(mean) is TokenMean and name == "loss":
                self.pending.append((step, TOKENS, count, 1 / world_size()))

    def synchronize(self) -> None:
        """Fetch the pending values of all ranks, and sum them in order of step and rank. Every rank must call it."""
        entries = []
        for rank_entries in all_gather_small_object(self._take_pending()):
            entries += rank_entries
        entries.sort(key=itemgetter(0))
        for step, name, total, count in entries:
            sums = self.sums.setdefault(name, [0.0, 0.0])
            sums[0] += total
            sums[1] += count
            if not math.isfinite(total) and name.endswith("loss") and self.first_nonfinite_loss is None:
                self.first_nonfinite_loss = step, name

    def flush(self) -> dict[str, float]:
        """Return the means since the last flush, and start again. Every rank must call it."""
        self.synchronize()
        means = {}
        for name, (total, count) in self.sums.items():
            if not count:
                continue
            if name.endswith((SKIPPED, SKIPPED_UPDATES)):  # These two are reported as totals.
                means[name] = total
            else:
                means[name] = total / count
        self.sums = {}
        return means

    def _take_pending(self) -> list[tuple[int, str, float, float]]:
        if not self.pending:
            return []
        steps, names, totals, counts = zip(*self.pending, strict=True)
        self.pending = []
        return list(zip(steps, names, floats(totals), floats(counts), strict=True))


def _zero_if_empty(mean: Mean) -> Mean:
    """Replace the total by 0 if the count is 0. In `Mean(loss * n, n)`, a micro-batch with no tokens gives NaN."""
    cls = type(mean)
    if isinstance(mean.count, Tensor):
        if isinstance(mean.total, Tensor):  # `where` spares a read from the GPU.
            return cls(torch.where(mean.count == 0, 0, mean.total), mean.count)
        return mean
    if mean.count:
        return mean
    if isinstance(mean.total, Tensor):  # It must stay in the graph, for `backward`.
        return cls(mean.total.nan_to_num() * 0, 0)
    return cls(0, 0)


def _sum_of(values: Tensor) -> Tensor:
    dtype = values.dtype
    if dtype is torch.float32 or dtype is torch.float64:
        return values.sum()
    if dtype is torch.bool and values.ndim:
        return values.count_nonzero()
    return values.sum(dtype=torch.float32)


def _frozen_copy(number: Any) -> Any:
    """Return a copy that later changes to `number` do not affect. A GPU tensor stays there, to avoid a sync."""
    if type(number) is int or not isinstance(number, Tensor):  # The first test is much faster than the second.
        return float(number)
    if number.is_cpu:
        return number.item()
    return number.detach().clone()
