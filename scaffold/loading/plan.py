"""All arithmetic between steps and samples.

A run's samples stand at positions 0, 1, 2 and so on, with its epochs laid end to end. Each step takes the next ones.
Under a batch sampler, what stands at a position is one of its lists, and so a whole micro-batch.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple, Self

from scaffold.errors import Mistake

Sizes = Sequence[Sequence[int]]  # each size after the step that it holds from, such as [(1, 64), (101, 512)]


class Period(int):
    """A number of steps that need not be whole or stay the same, as an epoch's. As an int, it is the first one's."""

    completed: Callable[[int], int]  # how many of them so many steps complete

    def __new__(cls, first: Fraction, completed: Callable[[int], int] | None = None) -> Self:
        period = super().__new__(cls, math.ceil(first))
        period.completed = completed or (lambda done: done // first)
        return period


class Step(int):
    """A step's number, counted from 1."""

    last = False
    epoch = 0  # the pass over the data that its first sample is from, counted from 0

    def due(self, every: int | None) -> bool:
        """Whether to do now what is done `every` so many steps. The last step does everything."""
        if type(every) is Period:  # It is due on each step that completes one, so rounding does not add up.
            return self.last or every.completed(self) > every.completed(self - 1)
        return self.last or (every is not None and self % every == 0)


class Stage(NamedTuple):
    """Steps that have the same size."""

    first_step: int
    size: int
    position: int  # of its first sample
    spans: list[list[range]]  # what `split_batch` gives
    starts: tuple[tuple[int, ...], ...]  # where each of those begins


@dataclass(frozen=True)
class BatchPlan:
    """How many samples each step takes, and how they are cut into micro-batches and divided among the processes."""

    sizes: Sizes
    micro: int | None = None
    processes: int = 1
    whole_micros: bool = False  # see `split_batch`
    stages: list[Stage] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        for first_step, size in self.sizes:
            position = self.position(first_step - 1) if self.stages else 0
            spans = split_batch(size, self.micro, self.processes, self.whole_micros)
            starts = tuple(tuple(span.start for span in own) for own in spans)
            self.stages.append(Stage(first_step, size, position, spans, starts))

    def at(self, step: int) -> Stage:
        return self.stages[max(bisect_right(self.stages, step, key=itemgetter(0)) - 1, 0)]

    def end_of_stage(self, step: int) -> float:
        """The last step that is of the same stage."""
        return next((stage.first_step - 1 for stage in self.stages if stage.first_step > step), math.inf)

    def position(self, done: int) -> int:
        """How many samples so many steps take, which is the position of the next step's first."""
        stage = self.at(done + 1)
        return stage.position + (done + 1 - stage.first_step) * stage.size

    def steps_to(self, position: Any) -> Any:
        """How many steps it takes to reach a position, not rounded."""
        stage = self.stages[max(bisect_right(self.stages, position, key=itemgetter(2)) - 1, 0)]
        return stage.first_step - 1 + (position - stage.position) / stage.size


def sizes_after(past: Sizes, done: int, changed_keys: Collection[str], asked: Sizes) -> Sizes:
    """The sizes of a launch that begins after step `done`, given the last launch's and those that its config asks for.

    The steps done keep theirs. A change of `batch.size` holds from the next step on, also in later launches.
    """
    if not done or not past:
        return asked
    if "batch.size" not in changed_keys and "batch.stages" not in changed_keys:
        return past
    plan = BatchPlan(past)
    for step, size in asked[1:] if "batch.stages" in changed_keys else ():
        if step <= done and plan.at(step).size != size and [step, size] not in past:
            raise Mistake(f"This batch.stages would change step {step}, but the run is at step {done}.")
    sizes = {step: size for step, size in past if step <= done}
    if "batch.size" in changed_keys:
        sizes[done + 1] = asked[0][1]
    sizes |= {step: size for step, size in asked[1:] if step > done}
    return [next(same) for _, same in groupby(sizes.items(), key=itemgetter(1))]


def split_batch(size: int, micro: int | None, processes: int, whole_micros: bool) -> list[list[range]]:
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
