"""The trace that `scaffold check` asks a launch for: one line of JSON for each step."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from scaffold.base.findings import Finding
from scaffold.base.markers import SavesOwnState
from scaffold.building.data import Data
from scaffold.checks.base import Check
from scaffold.checks.fingerprint import hash_batch, take_fingerprint
from scaffold.checks.loss_reduction import LossReductionCheck
from scaffold.checks.settings import short_name
from scaffold.distributed.collectives import all_gather_object, is_main, world_size
from scaffold.files import strict_json
from scaffold.state.objects import Kind
from scaffold.state.outline import outline
from scaffold.state.snapshot import listed_as
from scaffold.state.walk import Node
from scaffold.training import Batch, Recipe, Task
from scaffold.training.parts import Parts

TRACE_VARIABLE = "SCAFFOLD_TRACE"  # A launch that has it in its environment appends to that file, and opens no writer.
# The library saves these itself. They also hold counters that differ between launches without any effect.
NOT_TRACED = (SavesOwnState, Recipe, Optimizer, LRScheduler)


def is_trace_requested() -> bool:
    """Return whether `scaffold check` has started this launch."""
    return TRACE_VARIABLE in os.environ


class Trace(Check):
    """Writes each step's fingerprint, and the values that the task and the data held before and after it."""

    def __init__(self, loss_check: LossReductionCheck, lost: Collection[str], last_step: int) -> None:
        self.task: Task = loss_check.task
        self.data: Data = loss_check.data
        self.loss_check = loss_check
        self.lost = lost
        self.last_step = last_step  # A stop runs one more step, which does not count.
        self._batch_hashes: dict[str, str] = {}
        self._values_before: dict[str, str] = {}

    def before_step(self, batch: Batch) -> Iterable[Finding]:
        self._batch_hashes = hash_batch(batch)
        self._values_before = self._values()
        return ()

    def after_step(self, batch: Batch, values: Mapping[str, Any]) -> Iterable[Finding]:
        if batch.step > self.last_step:
            return ()
        learners = Parts.of(self.task).learners.values()
        line = {
            "step": batch.step,
            "fingerprint": take_fingerprint(self.task, self._batch_hashes, values),
            "before": self._values_before,
            "after": self._values(),
            "follows_evaluations": any(learner.rates.follows_metric for learner in learners),
            "follows_workers": any(len(stream.loaders) > 1 for stream in self.data.streams()),
            "loss_reduction": self.loss_check.result.name,
            "unsaved": [short_name(f"task.{path}") for path in listed_as(self.task, "unsaved")],
            "lost": list(self.lost),
        }
        if is_main():
            with Path(os.environ[TRACE_VARIABLE]).open("a", encoding="utf-8") as file:
                file.write(strict_json(line) + "\n")
        return ()

    def _values(self) -> dict[str, str]:
        """Summarize the values of the data and the task on all ranks, by names such as `model.calls`."""
        train = self.data.train
        values = outline(train.dataset, "data.train", ignore=_is_not_traced, in_full=True)
        values |= outline(train.sampler, "data.sampler", ignore=_is_not_traced, in_full=True)
        of_task = outline(self.task, "task", ignore=_is_not_traced_in_task, in_full=True)
        for name, text in of_task.items():
            values[short_name(name)] = text
        if world_size() == 1:
            return values
        of_all_ranks = {}
        for rank, rank_values in enumerate(all_gather_object(values)):
            for name, text in rank_values.items():
                of_all_ranks[f"{name} on rank {rank}"] = text
        return of_all_ranks


def _is_not_traced(node: Node) -> bool:
    return node.kind is Kind.RNG or isinstance(node.value, (*NOT_TRACED, np.memmap))


def _is_not_traced_in_task(node: Node) -> bool:
    return node.kind is Kind.DATASET or _is_not_traced(node)
