"""Converts between steps and samples, and divides each step's samples among the ranks.

The samples of a run are numbered 0, 1, 2 and so on, through all its epochs. That number is a sample's *position*, and
each step takes the next positions. Under a batch sampler, a position holds one of the sampler's lists, which is a whole
micro-batch.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple, Self

from scaffold.errors import Mistake

Sizes = Sequence[Sequence[int]]  # pairs of a first step and the batch size from then on, such as [(1, 64), (101, 512)]
Starts = tuple[tuple[int, ...], ...]  # for each rank, the offset in the step's batch of each of its micro-batches


class Period(int):
    """An interval, such as an epoch, whose length in steps may be fractional or may vary.

    As an int, a Period is the length of the first interval, rounded up.
    """

    completed: Callable[[int], int]  # returns the number of whole intervals in the first N steps

    def __new__(cls, first: Fraction, completed: Callable[[int], int] | None = None) -> Self:
        period = super().__new__(cls, math.ceil(first))
        period.completed = completed or (lambda done: done // first)
        return period

    @classmethod
    def with_steps(cls, every: int, steps: set[int]) -> Self:
        """Return an interval like `every` that also ends at these steps."""
        regular = every if isinstance(every, Period) else Period(Fraction(every))
        return cls(Fraction(every), lambda done: regular.completed(done) + sum(step <= done for step in steps))


class Step(int):
    """A step's number, counted from 1."""

    last = False  # whether this is the run's last step
    epoch = 0  # the epoch of the step's first sample, counted from 0

    def due(self, every: int | None) -> bool:
        """Return whether something that happens once in `every` steps is due now.

        At the run's last step the result is always True, even if `every` is None.
        """
        if self.last:
            return True
        if every is None:
            return False
        if type(every) is Period:  # Counting completed intervals keeps rounding errors from adding up.
            return every.completed(self) > every.completed(self - 1)
        return self % every == 0


class Stage(NamedTuple):
    """Consecutive steps that have the same batch size."""

    first_step: int
    size: int
    position: int  # of the stage's first sample
    spans: list[list[range]]  # for each rank, the offsets in the step's batch that each of its micro-batches covers
    starts: Starts  # the first offset of each span


@dataclass(frozen=True)
class BatchPlan:
    """Says how many samples each step takes, and how they are split into micro-batches and among the ranks."""

    sizes: Sizes
    micro: int | None = None
    processes: int = 1
    whole_micros: bool = False  # see `split_batch`
    stages: list[Stage] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        position = 0
        for first_step, size in self.sizes:
            if self.stages:
                position = self.position(first_step - 1)
            spans = split_batch(size, self.micro, self.processes, self.whole_micros)
            starts = tuple(map(_starts_of, spans))
            self.stages.append(Stage(first_step, size, position, spans, starts))

    def at(self, step: int) -> Stage:
        """Return the stage that a step belongs to."""
        begun = bisect_right(self.stages, step, key=_FIRST_STEP)
        return self.stages[max(begun - 1, 0)]

    def end_of_stage(self, step: int) -> float:
        """Return the last step of the stage that `step` belongs to, or infinity for the last stage."""
        for stage in self.stages:
            if stage.first_step > step:
                return stage.first_step - 1
        return math.inf

    def position(self, done: int) -> int:
        """Return the number of samples in the first `done` steps, which is the position of the next sample."""
        stage = self.at(done + 1)
        steps_in_stage = done + 1 - stage.first_step
        return stage.position + steps_in_stage * stage.size

    def steps_to(self, position: Any) -> Any:
        """Return the number of steps that it takes to reach a position, without rounding."""
        begun = bisect_right(self.stages, position, key=attrgetter("position"))
        stage = self.stages[max(begun - 1, 0)]
        steps_in_stage = (position - stage.position) / stage.size
        return stage.first_step - 1 + steps_in_stage


_FIRST_STEP = attrgetter("first_step")  # `BatchPlan.at` runs several times a step, so its key is made only once.


def sizes_after(past: Sizes, done: int, changed_keys: Collection[str], asked: Sizes) -> Sizes:
    """Return the batch sizes of a launch that begins after step `done`.

    `past` has the sizes of the previous launch, and `asked` those in this launch's config. Finished steps keep their
    sizes. A change of `batch.size` applies from the next step on, in later launches too.
    """
    if not done or not past:
        return asked
    size_changed = "batch.size" in changed_keys
    stages_changed = "batch.stages" in changed_keys
    if not size_changed and not stages_changed:
        return past
    (_, asked_size), *asked_stages = asked
    if stages_changed:
        _check_finished_steps_keep_sizes(past, done, asked_stages)

    size_from_step = {step: size for step, size in past if step <= done}
    if size_changed:
        size_from_step[done + 1] = asked_size
    for step, size in asked_stages:
        if step > done:
            size_from_step[step] = size

    sizes = []
    previous_size = None
    for step, size in size_from_step.items():
        if size != previous_size:
            sizes.append((step, size))
        previous_size = size
    return sizes


def _check_finished_steps_keep_sizes(past: Sizes, done: int, asked_stages: Sizes) -> None:
    plan = BatchPlan(past)
    for step, size in asked_stages:
        is_new = [step, size] not in past
        if step <= done and is_new and plan.at(step).size != size:
            raise Mistake(f"This batch.stages would change step {step}, but the run is at step {done}.")


def split_batch(size: int, micro: int | None, processes: int, whole_micros: bool) -> list[list[range]]:
    """Return, for each rank, the offsets in a step's batch that each of its micro-batches covers.

    With `whole_micros`, the batch is split into micro-batches first, so they are the same on any number of processes.
    Without it, each rank gets an even share, and splits that into as many micro-batches as the other ranks do.
    """
    if whole_micros:
        return _share_whole_micros(size, micro or size, processes)
    if size < processes:
        raise Mistake(f"batch.size={size} is fewer samples than there are processes, {processes}.")
    shares = _split_evenly(range(size), processes)
    largest_share = len(shares[0])
    micro = micro or largest_share
    if size % processes == 0:
        return [_split_by_length(share, micro) for share in shares]
    micros_per_rank = math.ceil(largest_share / micro)
    spans = []
    for share in shares:
        parts = min(micros_per_rank, len(share))
        spans.append(_split_evenly(share, parts))
    return spans


def _share_whole_micros(size: int, micro: int, processes: int) -> list[list[range]]:
    spans = _split_by_length(range(size), micro)
    if len(spans) < processes:
        largest_micro = max(size // processes, 1)
        raise Mistake(
            f"determinism=exact gives each process whole micro-batches, but batch.size={size} makes only "
            f"{len(spans)} for {processes} processes; set batch.micro to {largest_micro} or less."
        )
    shares = _split_evenly(range(len(spans)), processes)
    return [spans[share.start : share.stop] for share in shares]


def _split_by_length(offsets: range, length: int) -> list[range]:
    """Split a range into parts of `length`. The last part may be shorter."""
    starts = range(0, len(offsets), length)
    return [offsets[start : start + length] for start in starts]


def _split_evenly(offsets: range, parts: int) -> list[range]:
    """Split a range into `parts` parts. If they cannot be equal, the first ones are longer by one."""
    length, remainder = divmod(len(offsets), parts)
    edges = []
    for part in range(parts + 1):
        edges.append(part * length + min(part, remainder))
    return [offsets[start:stop] for start, stop in pairwise(edges)]


def _starts_of(spans: list[range]) -> tuple[int, ...]:
    return tuple(span.start for span in spans)
