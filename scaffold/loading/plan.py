"""All arithmetic between steps and samples.

A run's samples stand at positions 0, 1, 2 and so on, with its epochs laid end to end. Each step takes the next ones.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise
from typing import Any, Self

from scaffold.errors import Mistake


class Period(int):
    """A number of steps that need not be whole, such as an epoch's. As an int, it is rounded up."""

    exact: Fraction

    def __new__(cls, exact: Fraction) -> Self:
        period = super().__new__(cls, math.ceil(exact))
        period.exact = Fraction(exact)
        return period


class Step(int):
    """A step's number, counted from 1."""

    last = False
    epoch = 0  # the pass over the data that its first sample is from, counted from 0

    def due(self, every: int | None) -> bool:
        """Whether to do now what is done `every` so many steps. The last step does everything."""
        if type(every) is Period:  # It is due on each step that completes one, so rounding does not add up.
            return self.last or self // every.exact > (self - 1) // every.exact
        return self.last or (every is not None and self % every == 0)


@dataclass(frozen=True)
class BatchPlan:
    """How many samples each step takes, and how they are cut into micro-batches and divided among the processes."""

    size: int
    micro: int | None = None
    processes: int = 1
    whole_micros: bool = False  # see `deal`
    spans: list[list[range]] = field(init=False)  # what `deal` gives

    def __post_init__(self) -> None:
        object.__setattr__(self, "spans", deal(self.size, self.micro, self.processes, self.whole_micros))

    def position(self, done: Any) -> Any:
        """How many samples so many steps take, which is the position of the next step's first. It may be an array."""
        return done * self.size

    def epochs_to_steps(self, epoch_length: int | None) -> Callable[[Any], Any] | None:
        """A function that gives the steps of so many epochs, not rounded. A stream has no epoch length, and so none."""
        if epoch_length is None:
            return None
        return lambda epochs: epochs * epoch_length / self.size


def deal(size: int, micro: int | None, processes: int, whole_micros: bool) -> list[list[range]]:
    """For each rank, the places in a step's batch of the samples of each of its micro-batches.

    With `whole_micros` the batch is cut first, so the micro-batches are the same on any number of processes.
    Otherwise each rank gets an even share, and cuts it into as many micro-batches as the others.
    """
    if whole_micros:
        spans = _cut(range(size), micro or size)
        if len(spans) < processes:
            raise Mistake(
                f"determinism=exact gives each process whole micro-batches, but batch.size={size} makes only "
                f"{len(spans)} for {processes} processes; set batch.micro to {max(size // processes, 1)} or less."
            )
        return [spans[share.start : share.stop] for share in _even_parts(range(len(spans)), processes)]
    if size < processes:
        raise Mistake(f"batch.size={size} is fewer samples than there are processes, {processes}.")
    shares = _even_parts(range(size), processes)
    if size % processes == 0:
        return [_cut(share, micro or len(share)) for share in shares]
    micros = math.ceil(len(shares[0]) / micro) if micro else 1
    return [_even_parts(share, min(micros, len(share))) for share in shares]


def _cut(places: range, length: int) -> list[range]:
    return [places[start : start + length] for start in range(0, len(places), length)]


def _even_parts(places: range, parts: int) -> list[range]:
    """The first parts are longer by one, if they cannot all be as long."""
    length, remainder = divmod(len(places), parts)
    edges = [part * length + min(part, remainder) for part in range(parts + 1)]
    return [places[start:stop] for start, stop in pairwise(edges)]
