"""For `scaffold check`: a line for every step, with its fingerprint and the values that the task and data hold."""

import os
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from scaffold.distributed import is_main, world_size
from scaffold.distributed.collectives import all_gather_object
from scaffold.files import strict_json
from scaffold.loading.generators import GENERATOR_TYPES, Generators
from scaffold.nested.digest import digest
from scaffold.nested.reachable import reachable
from scaffold.training import Learner, Recipe, Task
from scaffold.training.ema import Ema

VARIABLE = "SCAFFOLD_TRACE"  # A launch that has it in its environment appends to that file, and opens no writer.
# What the library saves or seeds itself. These also hold counters that differ between launches, to no effect.
LEFT_OUT = (Learner, Recipe, Ema, Generators, torch.optim.Optimizer, LRScheduler, *GENERATOR_TYPES)


class Trace:
    """Writes the lines. Every rank makes the same calls."""

    def __init__(self, path: Path, task: Task, dataset: Any) -> None:
        self.path = path
        self.task = task
        self.dataset = dataset
        self.values_before: dict[str, str] = {}

    @classmethod
    def if_requested(cls, task: Task, dataset: Any) -> "Trace | None":
        """A trace, if this launch is one of `scaffold check`'s."""
        return cls(Path(os.environ[VARIABLE]), task, dataset) if VARIABLE in os.environ else None

    def before_step(self) -> None:
        """Note the values that the coming step starts from."""
        self.values_before = self._values()

    def after_step(self, step: int, fingerprint: dict[str, Any]) -> None:
        """Write the step's line."""
        line = {
            "step": step,
            "fingerprint": fingerprint,
            "before": self.values_before,
            "after": self._values(),
            "follows_evaluations": any(learner.rates.follows_scores for learner in self.task.parts(Learner).values()),
        }
        if is_main():
            with self.path.open("a", encoding="utf-8") as file:
                file.write(strict_json(line) + "\n")

    def _values(self) -> dict[str, str]:
        """Each number, tensor and container within reach, in short, by a name such as `model.calls`."""
        found = {}
        for root, root_name in ((self.dataset, "data.train"), (self.task, "task")):
            for name, value in reachable(root, root_name, LEFT_OUT):
                if text := _in_short(value):
                    found[name.replace("task.model.", "model.", 1)] = text
        if world_size() == 1:
            return found
        by_rank = all_gather_object(found)
        return {f"{name} on rank {rank}": text for rank, values in enumerate(by_rank) for name, text in values.items()}


def _in_short(value: Any) -> str | None:
    if isinstance(value, int | float | np.number):
        return str(value)
    if isinstance(value, Tensor | np.ndarray):
        is_unread = isinstance(value, np.memmap) or nn.parameter.is_lazy(value)  # type: ignore[arg-type]
        return None if is_unread else f"#{digest(value)}"
    if isinstance(value, list | dict | set | deque):
        return f"{len(value)} items"
    return f"#{digest(value)}" if isinstance(value, str) else None
