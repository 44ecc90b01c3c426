"""Checks that a loss which `forward` returns as one number is a mean over the samples, as the library assumes.

If it is, the losses of two parts of a micro-batch, weighted by their sizes, add up to the loss of the whole. A mean
over the unmasked tokens has other weights, so its gradient depends on how a batch is split into micro-batches.
"""

import enum
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from scaffold.base.findings import Finding
from scaffold.base.torch_adapter import collectives_so_far
from scaffold.building.data import Data
from scaffold.checks.base import Check
from scaffold.distributed.collectives import broadcast_object, world_size
from scaffold.loading.reading import MicroBatch
from scaffold.nested.tree import copied, split, to_device
from scaffold.state.hashing import hash_of
from scaffold.training import Batch, EvalBatches, Task, TrainBatches
from scaffold.training.evaluation import sets_of
from scaffold.training.learner import with_split
from scaffold.training.parts import Parts
from scaffold.training.stepper import stepper_of

log = logging.getLogger(__name__)
MICRO_BATCHES_TRIED = 3
SAMPLES_COLLATED = 8


class LossReduction(enum.StrEnum):
    """How a loss combines its samples, from the best case to the worst. Each value is the explanation for the user."""

    MEAN_OF_SAMPLES = ""
    UNKNOWN = "`forward` draws random numbers, gathers from other ranks, or its batch cannot be split"
    OTHER_WEIGHTS = (
        "The loss is a mean over something other than the samples, such as the tokens that are not masked, so it "
        "depends on batch.micro, batch.eval and the number of processes. Return it with its count, as in "
        'Mean(loss * n, n), where for a causal language model n = (batch["labels"][:, 1:] != -100).sum(). '
        "No count can fix a term over the whole micro-batch, such as a mixture of experts' balancing loss."
    )
    NO_MEAN = (
        "The loss is not a mean of per-sample losses; it may be a sum, or a contrastive loss. So splitting the batch "
        "with batch.micro changes it."
    )


class _Splittable(NamedTuple):
    """A micro-batch from which any range of samples can be taken."""

    size: int
    take: Callable[[slice], Any]


class LossReductionCheck(Check):
    """Tries the task's loss on parts of a launch's first batch, in eval mode, and leaves no trace in the task."""

    def __init__(self, task: Task, data: Data) -> None:
        self.task = task
        self.data = data
        self.result = LossReduction.MEAN_OF_SAMPLES
        self._micros: list[MicroBatch] = []

    def before_first_step(self, batch: Batch) -> Iterable[Finding]:
        self._micros = copied(batch.micros[:MICRO_BATCHES_TRIED])  # The step may change them.
        return ()

    def after_first_step(self, batch: Batch) -> Iterator[Finding]:
        micros, self._micros = self._micros, []
        if not broadcast_object(batch.record.has_scalar_loss):
            return
        if all(micro.size == 1 for micro in micros):  # One sample cannot be split.
            micros = self._validation_micro_batches()
        micros = [self.data.train.move(micro) for micro in _from_rank_0(micros)]
        self.result = find_loss_reduction(self.task, micros, self.data.train)

        is_accumulated = any(len(stage.spans[0]) > 1 for stage in self.data.train.plan.stages)
        is_ever_split = is_accumulated or world_size() > 1 or self.data.val is not None
        if self.result is LossReduction.OTHER_WEIGHTS and is_ever_split:
            yield Finding("loss_weighting", self.result)
        if self.result is LossReduction.NO_MEAN and is_accumulated:
            yield Finding("loss_not_a_mean", self.result)

    def _validation_micro_batches(self) -> list[MicroBatch]:
        micros = [batches.peek_samples(4) for batches in sets_of(self.data.val).values()]
        return [micro for micro in micros if micro is not None]


def find_loss_reduction(task: Task, micros: list[MicroBatch], train: TrainBatches) -> LossReduction:
    """Return the worst case among these micro-batches. Every rank must call it, with the same micro-batches."""
    stepper = stepper_of(task)
    before = stepper.snapshot()
    results = []
    with task.evaluating():
        try:
            results = [_try_splits(task, splittable) for splittable in _splittables(micros, train)]
        except Exception as error:  # A part of a batch may be invalid input for the task, in any way.
            log.debug("The loss could not be tried on a part of a batch: %r", error)
    stepper.roll_back(before)
    return max(results, key=list(LossReduction).index, default=LossReduction.UNKNOWN)


def _from_rank_0(micros: list[MicroBatch]) -> list[MicroBatch]:
    """Return rank 0's micro-batches on every rank, or none if they cannot be pickled."""
    if world_size() == 1:
        return micros
    try:
        sent = pickle.dumps(to_device(micros, "cpu"))
    except Exception:  # Pickling a user's object may fail in any way.
        sent = pickle.dumps([])
    return pickle.loads(broadcast_object(sent))


def _splittables(micros: list[MicroBatch], train: TrainBatches) -> list[_Splittable]:
    splittables = []
    for micro in micros:
        if micro.size < 2:
            continue
        take = partial(_rows_of, micro.data, micro.size)
        try:
            take(slice(1))
        except ValueError:  # The batch has no row for each sample, as when sequences are packed or graphs are joined.
            return _collated_separately(train)
        splittables.append(_Splittable(micro.size, take))
    return splittables


def _collated_separately(train: TrainBatches) -> list[_Splittable]:
    """Split by reading and collating a few samples again. That is impossible if reading them uses random numbers."""
    size = min(SAMPLES_COLLATED, len(train.dataset), max(train.size, 2))

    def take(rows: slice, seed: int = 0) -> Any:
        batches = EvalBatches(
            Subset(train.dataset, range(size)[rows]),
            size,
            seed=seed,
            workers=min(train.workers, 1),
            collate_fn=train.collate_fn,
            device=train.device,
            worker_init_fn=train.worker_init_fn,
        )
        with closing(batches):
            return batches.move(batches.first).data  # type: ignore[arg-type]

    everything = slice(None)
    if hash_of(take(everything, seed=1)) != hash_of(take(everything, seed=2)):
        return []
    return [_Splittable(size, take)]


def _try_splits(task: Task, splittable: _Splittable) -> LossReduction:
    learners = Parts.of(task).learners.values()

    def loss_of(rows: slice, seed: int = 0) -> Tensor:
        data = copied(splittable.take(rows))
        stepper_of(task).rngs.reseed("cut", seed, device=task.recipe.device)
        loss = with_split(task.forward, "train")(data)["loss"]
        for learner in learners:
            learner.strategy.end_evaluation_pass()
        return loss

    collectives_before = collectives_so_far()
    everything = slice(None)
    loss = loss_of(everything)
    if not isinstance(loss, Tensor) or loss.ndim:
        return LossReduction.MEAN_OF_SAMPLES
    whole = loss.item()
    if any(loss_of(everything, seed).item() != whole for seed in (1, 2, 3)):
        return LossReduction.UNKNOWN

    tolerance = _relative_tolerance(loss, task.recipe.precision) * max(abs(whole), 0.1)
    size = splittable.size
    is_mean_of_samples = True
    is_weighted_mean = True  # With any weights, the whole lies between its two parts.
    for middle in sorted({1, size // 2, size - 1}):
        first = loss_of(slice(middle)).item()
        second = loss_of(slice(middle, None)).item()
        expected = (middle * first + (size - middle) * second) / size
        if abs(expected - whole) > tolerance:
            is_mean_of_samples = False
            is_weighted_mean &= min(first, second) - tolerance <= whole <= max(first, second) + tolerance
    if is_mean_of_samples:
        return LossReduction.MEAN_OF_SAMPLES
    if is_weighted_mean:
        return LossReduction.OTHER_WEIGHTS
    if collectives_so_far() > collectives_before:
        return LossReduction.UNKNOWN
    return LossReduction.NO_MEAN


def _relative_tolerance(loss: Tensor, precision: str) -> float:
    of_kernels = 2e-5 if loss.is_cpu and precision == "fp32" else 2e-3
    return max(of_kernels, 2 * torch.finfo(loss.dtype).eps)


def _rows_of(data: Any, samples: int, rows: slice) -> Any:
    """Take some samples of a batch. Raises ValueError unless all but numbers and text has a row for each sample."""
    if data is None or isinstance(data, int | float | str):
        return data
    if isinstance(data, Tensor | np.ndarray) and data.shape[:1] == (samples,):
        return data[rows]
    if isinstance(data, list | tuple) and len(data) == samples and not _has_columns(data, samples):
        return data[rows]
    container = split(data)
    if container is None:
        raise ValueError(f"A {type(data).__name__} has no row for each sample.")
    return container.rebuild({key: _rows_of(child, samples, rows) for key, child in container.children.items()})


def _has_columns(items: Iterable[Any], samples: int) -> bool:
    return any(isinstance(item, Mapping) or getattr(item, "shape", ())[:1] == (samples,) for item in items)
