"""A step's batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from scaffold.loading.reading import MicroBatch
from scaffold.state.rngs import RngSet

GLOBAL_GENERATORS = RngSet()


@dataclass(slots=True)
class Batch:
    """This process's share of a step's samples."""

    micros: list[MicroBatch]
    size: int  # over all processes
    seed: int
    step: int
    updates: int = 0  # how many optimizer updates have used it; each gets random draws of its own
    skipped_updates: int = 0  # how many of those were left out
    skipped: int = 0  # this process's samples that were None. A micro-batch of only those is not among `micros`.
    starts: tuple[tuple[int, ...], ...] = ()  # for each rank, the `start` of each micro-batch that it was dealt
    generators: RngSet = GLOBAL_GENERATORS  # what to seed before each forward pass; `Task.step` adds the task's
    stepped: bool = False  # whether `Task.step` has been through it
    after_step: Callable[[Mapping[str, Any]], None] | None = None  # for `Task.step` to call, with its values
    has_lone_loss: bool = False  # whether a pass has returned one number as its loss, which is taken for a mean
    is_in_update: bool = False  # whether a learner's `update` is at work on it
    has_own_sizes: bool = False  # whether a batch sampler has made its micro-batches
