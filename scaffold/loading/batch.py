"""The batch of one training step, as a task's `train_step` receives it."""

from dataclasses import dataclass, field
from typing import Any

from scaffold.distributed.collectives import rank
from scaffold.loading.reading import MicroBatch
from scaffold.state.rngs import RngSet

GLOBAL_RNGS = RngSet()


@dataclass(slots=True)
class StepRecord:
    """What has been done with a batch so far. All learners that update on the batch share one record."""

    rngs: RngSet = GLOBAL_RNGS  # the RNGs to seed before each forward pass; `Stepper.begin` adds the task's RNGs
    updates: int = 0  # optimizer steps so far. The count goes into the seed, so each gets different random numbers.
    skipped_updates: int = 0
    has_nonfinite_update: bool = False  # whether `on_nonfinite=skip` has left one out
    is_in_update: bool = False  # whether a `Learner.update` is running
    has_scalar_loss: bool = False  # whether `forward` returned its loss as one number, which is assumed to be a mean
    has_label_mean: bool = False  # whether that number was torch's cross-entropy, and was weighted by its labels
    observers: list[Any] = field(default_factory=list)  # those of `checks/observer.py` that watch this step


@dataclass(slots=True)
class Batch:
    """This process's share of the samples of one step."""

    micros: list[MicroBatch]
    """The micro-batches, on the device. Each has its `data`, its `size`, and its `start` within the whole batch."""
    size: int
    """The number of samples in the step, over all processes."""
    seed: int
    """The run's seed."""
    step: int
    """The step's number, counted from 1."""
    starts: tuple[tuple[int, ...], ...]  # for each rank, the `start` of each of its micro-batches
    skipped: int = 0  # how many of this process's samples were None; they are in no micro-batch
    has_own_sizes: bool = False  # whether a batch sampler chose the micro-batches
    record: StepRecord = field(default_factory=StepRecord, repr=False, compare=False)

    @property
    def is_split(self) -> bool:
        """Whether the step has more than one micro-batch, over all processes."""
        return len(self.starts) > 1 or len(self.starts[0]) > 1

    @property
    def start(self) -> int:
        """The position of this process's first sample within the whole batch."""
        return self.starts[rank()][0]

    @property
    def generators(self) -> RngSet:
        """The global RNGs and the task's own. `generators.reseed(batch.seed, "own", batch.step)` seeds them all."""
        return self.record.rngs
