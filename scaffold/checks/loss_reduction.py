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
from scaffold.training.cross_entropy import LabelMean, call_with_label_counts
from scaffold.training.evaluation import sets_of
from scaffold.training.learner import with_split
from scaffold.training.metrics import as_means
from scaffold.training.parts import Parts
from scaffold.training.stepper import stepper_of

log = logging.getLogger(__name__)
MICRO_BATCHES_TRIED = 3
SAMPLES_COLLATED = 8
LATER_STEPS = (4, 8, 16, 32, 64, 128)
SEEDS_TRIED = 4
SEEDS_TO_CONFIRM = 24  # A few seeds may happen to give nearly the same loss, and so hide its noise.
NOISE_MARGIN = 4  # times the range of the losses under the seeds
NOISE_OF_A_SUM = 0.15  # as a fraction of the sum. The two halves of a mean add up to twice that mean.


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
        "The loss is not a mean of per-sample losses, so it changes if the batch is split by batch.micro or among "
        "processes. Give a contrastive loss all samples, with `all_gather(embeddings, grad=True)` and batch.micro=null."
    )
    SUM = (
        "The loss is a sum over the samples, so it depends on batch.size, batch.micro and batch.eval. Return one value "
        'for each sample instead, as reduction="none" gives, and the library takes their mean.'
    )


class _Splittable(NamedTuple):
    """A micro-batch from which any range of samples can be taken."""

    size: int
    take: Callable[[slice], Any]


class _Part(NamedTuple):
    """The loss of some of a micro-batch's samples."""

    losses: np.ndarray  # under each seed
    weight: float  # what a step would weight it by: the number of its samples or labels


class LossReductionCheck(Check):
    """Tries the task's loss on parts of a launch's first batch, in eval mode, and leaves no trace in the task."""

    def __init__(self, task: Task, data: Data) -> None:
        self.task = task
        self.data = data
        self.result = LossReduction.MEAN_OF_SAMPLES
        self._micros: list[MicroBatch] = []
        self._tries_again = False

    def before_first_step(self, batch: Batch) -> Iterable[Finding]:
        self._micros = copied(batch.micros[:MICRO_BATCHES_TRIED])  # The step may change them.
        return ()

    def before_step(self, batch: Batch) -> Iterable[Finding]:
        """Try a few later batches too, since the first may have had no padding."""
        if not (self._tries_again and batch.step in LATER_STEPS):
            return ()
        micros = _from_rank_0([micro for micro in batch.micros[:MICRO_BATCHES_TRIED] if micro.size > 1])
        micros = [self.data.train.move(micro) for micro in micros]
        result = find_loss_reduction(self.task, _splittables(micros), counts_labels=False)
        if result in (LossReduction.MEAN_OF_SAMPLES, LossReduction.UNKNOWN):
            return ()
        self._tries_again = False
        return [Finding("loss_depends_on_split", result)]

    def after_first_step(self, batch: Batch) -> Iterator[Finding]:
        micros, self._micros = self._micros, []
        if not broadcast_object(batch.record.has_scalar_loss):
            return
        if all(micro.size == 1 for micro in micros):  # One sample cannot be split.
            micros = self._validation_micro_batches()
        micros = [self.data.train.move(micro) for micro in _from_rank_0(micros)]
        # Inside a compiled model, the labels may not have been counted.
        counts_labels = broadcast_object(batch.record.has_label_mean) or not batch.is_split
        splittables = _splittables(micros) or _collated_separately(self.data.train)
        self.result = find_loss_reduction(self.task, splittables, counts_labels)

        is_accumulated = any(len(stage.spans[0]) > 1 for stage in self.data.train.plan.stages)
        is_split = is_accumulated or world_size() > 1
        if self.result in (LossReduction.MEAN_OF_SAMPLES, LossReduction.UNKNOWN):
            self._tries_again = is_split and not counts_labels
            return
        # Unsplit, any loss trains as in a plain loop. But a mean of sums is no score to compare runs by.
        if is_split or (self.result is LossReduction.SUM and self.data.val is not None):
            yield Finding("loss_depends_on_split", self.result)

    def _validation_micro_batches(self) -> list[MicroBatch]:
        micros = [batches.peek_samples(4) for batches in sets_of(self.data.val).values()]
        return [micro for micro in micros if micro is not None]


def find_loss_reduction(task: Task, splittables: Iterable[_Splittable], counts_labels: bool) -> LossReduction:
    """Return the worst case among these micro-batches. Every rank must call it, with the same micro-batches.

    With `counts_labels`, the parts of torch's own cross-entropy are weighted by their labels, as a step does.
    """
    stepper = stepper_of(task)
    before = stepper.snapshot()
    results = []
    with task.evaluating():
        try:
            for splittable in splittables:
                result = _try_splits(task, splittable, counts_labels, SEEDS_TRIED)
                if result not in (LossReduction.MEAN_OF_SAMPLES, LossReduction.UNKNOWN):
                    result = _try_splits(task, splittable, counts_labels, SEEDS_TO_CONFIRM)
                results.append(result)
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


def _splittables(micros: list[MicroBatch]) -> list[_Splittable]:
    splittables = []
    for micro in micros:
        if micro.size < 2:
            continue
        take = partial(rows_of, micro.data, micro.size)
        try:
            take(slice(1))
        except ValueError:  # The batch has no row for each sample, as when sequences are packed or graphs are joined.
            return []
        splittables.append(_Splittable(micro.size, take))
    return splittables


def _collated_separately(train: TrainBatches) -> Iterator[_Splittable]:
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
    if hash_of(take(everything, seed=1)) == hash_of(take(everything, seed=2)):
        yield _Splittable(size, take)


def _try_splits(task: Task, splittable: _Splittable, counts_labels: bool, most_seeds: int) -> LossReduction:
    learners = Parts.of(task).learners.values()
    forward = with_split(task.forward, "train")

    def call_forward(rows: slice, seed: int) -> Any:
        data = copied(splittable.take(rows))
        stepper_of(task).rngs.reseed("cut", seed, device=task.recipe.device)
        values = call_with_label_counts(forward, data) if counts_labels else forward(data)
        for learner in learners:
            learner.strategy.end_evaluation_pass()
        return values["loss"]

    def try_part(rows: slice, seeds: int) -> _Part:
        samples = len(range(splittable.size)[rows])
        means = [as_means({"loss": call_forward(rows, seed)}, samples)["loss"] for seed in range(seeds)]
        losses = [float(mean.total) / (float(mean.count) or 1) for mean in means]
        return _Part(np.array(losses), weight=float(np.mean([float(mean.count) for mean in means])))

    collectives_before = collectives_so_far()
    loss = call_forward(slice(None), seed=0)
    if isinstance(loss, LabelMean):
        loss = loss.total
    if not isinstance(loss, Tensor) or loss.ndim:
        return LossReduction.MEAN_OF_SAMPLES
    whole = try_part(slice(None), most_seeds).losses
    tolerance = _relative_tolerance(loss, task.recipe.precision) * max(abs(whole.mean()), 0.1)
    seeds = most_seeds if np.ptp(whole) else 1
    size = splittable.size
    splits = []
    for middle in sorted({1, size // 2, size - 1}):
        splits.append((try_part(slice(middle), seeds), try_part(slice(middle, None), seeds)))
    result = _classify(whole, splits, tolerance)
    has_gathered = collectives_so_far() > collectives_before
    return LossReduction.UNKNOWN if has_gathered and result is LossReduction.NO_MEAN else result


def _classify(whole: np.ndarray, splits: list[tuple[_Part, _Part]], tolerance: float) -> LossReduction:
    """Compare a micro-batch's loss with those of its two parts, for several splits.

    If the losses differ between seeds, only a difference well beyond that noise counts.
    """
    is_noisy = bool(np.ptp(whole))
    total = whole.mean()
    sum_tolerance = tolerance + (NOISE_OF_A_SUM * abs(total) if is_noisy else 0)
    is_sum = abs(total) > 10 * tolerance
    is_mean_of_samples = True
    is_weighted_mean = True  # With any weights, the whole lies between its two parts.
    for (firsts, first_weight), (seconds, second_weight) in splits:
        share = first_weight / (first_weight + second_weight or 1)
        first, second = firsts.mean(), seconds.mean()
        is_sum &= abs(first + second - total) <= sum_tolerance
        margin = tolerance + NOISE_MARGIN * max(np.ptp(whole), share * np.ptp(firsts), (1 - share) * np.ptp(seconds))
        if abs(share * first + (1 - share) * second - total) > margin:
            is_mean_of_samples = False
            is_weighted_mean &= min(first, second) - margin <= total <= max(first, second) + margin
    # A mean looks like a sum if the parts that were tried have no loss, and a noisy sum may pass for a mean.
    if is_sum and (not is_mean_of_samples or (is_noisy and all(part.weight for pair in splits for part in pair))):
        return LossReduction.SUM
    if is_mean_of_samples:
        return LossReduction.UNKNOWN if is_noisy else LossReduction.MEAN_OF_SAMPLES
    return LossReduction.OTHER_WEIGHTS if is_weighted_mean else LossReduction.NO_MEAN


def _relative_tolerance(loss: Tensor, precision: str) -> float:
    of_kernels = 2e-5 if loss.is_cpu and precision == "fp32" else 2e-3
    return max(of_kernels, 2 * torch.finfo(loss.dtype).eps)


def rows_of(data: Any, samples: int, rows: slice) -> Any:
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
    return container.rebuild({key: rows_of(child, samples, rows) for key, child in container.children.items()})


def _has_columns(items: Iterable[Any], samples: int) -> bool:
    return any(isinstance(item, Mapping) or getattr(item, "shape", ())[:1] == (samples,) for item in items)
