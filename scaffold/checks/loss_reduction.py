"""Whether a loss that `forward` returns as one number is a mean over the samples, as it is taken to be.

If it is, the losses of two parts of a micro-batch, weighed by their samples, add up to that of the whole. A mean over
the tokens that are not masked has other weights, so it depends on how a batch is cut.
"""

import enum
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from scaffold.base.torch_adapter import collectives_so_far
from scaffold.loading.batches import EvalBatches, TrainBatches
from scaffold.loading.reading import MicroBatch
from scaffold.nested.tree import copied, split
from scaffold.state.hashing import hash_of
from scaffold.training.evaluation import snapshot_before_evaluation, undo_evaluation
from scaffold.training.learner import Learner, with_split
from scaffold.training.task import Task, generators_of

SAMPLES_COLLATED = 8
Part = Callable[[slice], Any]  # the data of some of a micro-batch's samples


class LossReduction(enum.StrEnum):
    MEAN_OF_SAMPLES = ""
    UNKNOWN = "`forward` draws random numbers, gathers from other ranks, or its batch cannot be cut"
    OTHER_WEIGHTS = (
        "The loss is a mean over something other than the samples, such as the tokens that are not masked, so it "
        "depends on batch.micro, batch.eval and the number of processes. Return it with its count, as in "
        'Mean(loss * n, n), where for a causal language model n = (batch["labels"][:, 1:] != -100).sum(). '
        "No count mends a term over the whole micro-batch, such as an expert model's balancing loss."
    )
    NO_MEAN = (
        "The loss is no mean of each sample's own, as a sum or a contrastive loss is not, so cutting the batch with "
        "batch.micro changes it."
    )


def find_how_loss_is_cut(task: Task, micros: list[MicroBatch], train: TrainBatches) -> LossReduction:
    """It tries these in eval mode, and leaves no trace on the task. Every rank must call it, with the same ones."""
    before = snapshot_before_evaluation(task)
    findings = []
    with task.evaluating(), suppress(Exception):  # A part of a batch may be no valid input, in any way.
        try:
            cuttable: list[tuple[int, Part]] = [
                (micro.size, partial(_rows_of, micro.data, micro.size)) for micro in micros if micro.size > 1
            ]
            for _, part in cuttable:
                part(slice(1))
        except ValueError:  # It has no row for each sample, as when sequences are packed or graphs are joined.
            cuttable = _collated_anew(train)
        findings = [_try_cuts(task, size, part) for size, part in cuttable]
    undo_evaluation(before)
    return max(findings, key=list(LossReduction).index, default=LossReduction.UNKNOWN)


def _collated_anew(train: TrainBatches) -> list[tuple[int, Part]]:
    """Parts of a few samples, each collated by itself; or none, if reading them draws random numbers."""
    options: Any = {
        "workers": min(train.workers, 1),
        "collate_fn": train.collate_fn,
        "device": train.device,
        "worker_init_fn": train.worker_init_fn,
    }
    size = min(SAMPLES_COLLATED, len(train.dataset), max(train.size, 2))

    def part(rows: slice, seed: int = 0) -> Any:
        batches = EvalBatches(Subset(train.dataset, range(size)[rows]), size, seed=seed, **options)
        with closing(batches):
            return batches.move(batches.first).data  # type: ignore[arg-type]

    return [(size, part)] if hash_of(part(slice(None), 1)) == hash_of(part(slice(None), 2)) else []


def _try_cuts(task: Task, size: int, part: Part) -> LossReduction:
    def loss_of(rows: slice, seed: int = 0) -> Tensor:
        data = copied(part(rows))
        generators_of(task).reseed("cut", seed, device=task.recipe.device)
        loss = with_split(task.forward, "train")(data)["loss"]
        for learner in task.parts(Learner).values():
            learner.strategy.end_evaluation_pass()
        return loss

    collectives_before = collectives_so_far()
    loss = loss_of(slice(None))
    if not isinstance(loss, Tensor) or loss.ndim:
        return LossReduction.MEAN_OF_SAMPLES
    whole = loss.item()
    is_precise = loss.is_cpu and task.recipe.precision == "fp32"
    tolerance = max(2e-5 if is_precise else 2e-3, 2 * torch.finfo(loss.dtype).eps) * max(abs(whole), 0.1)
    if any(loss_of(slice(None), seed).item() != whole for seed in (1, 2, 3)):
        return LossReduction.UNKNOWN
    misfits = []
    for cut in sorted({1, size // 2, size - 1}):
        first, second = loss_of(slice(cut)).item(), loss_of(slice(cut, None)).item()
        if abs((cut * first + (size - cut) * second) / size - whole) > tolerance:
            misfits.append(min(first, second) - tolerance <= whole <= max(first, second) + tolerance)
    if not misfits:
        return LossReduction.MEAN_OF_SAMPLES
    if all(misfits):
        return LossReduction.OTHER_WEIGHTS
    return LossReduction.UNKNOWN if collectives_so_far() > collectives_before else LossReduction.NO_MEAN


def _rows_of(data: Any, samples: int, rows: slice) -> Any:
    """Raises a ValueError unless all that is not a number or text has a row for each sample."""
    if isinstance(data, Tensor | np.ndarray) and data.shape[:1] == (samples,):
        return data[rows]
    if data is None or isinstance(data, int | float | str):
        return data
    is_sequence = isinstance(data, list | tuple) and len(data) == samples
    if is_sequence and not any(
        isinstance(item, Mapping) or getattr(item, "shape", ())[:1] == (samples,) for item in data
    ):
        return data[rows]
    if node := split(data):
        return node.rebuild({key: _rows_of(child, samples, rows) for key, child in node.children.items()})
    raise ValueError(f"A {type(data).__name__} has no row for each sample.")
