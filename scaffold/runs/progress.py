"""What a run has scored so far."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    """The part of a checkpoint that is neither the task's nor the data's."""

    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)  # the latest of each
    best: dict[str, Any] = field(default_factory=dict)  # "step", and that evaluation's metrics
    stale: int = 0  # evaluations since the best
    owes_evaluation: bool = False  # A signal cut this step's evaluation short.
    marks: dict[str, int] = field(default_factory=dict)  # how much each writer had written

    def judge(self, results: dict[str, float], metric: str, mode: str) -> None:
        """Take an evaluation as the best if it improves `metric`."""
        score, sign = self.metrics.get(metric, math.nan), 1 if mode == "min" else -1
        if sign * score < sign * self.best.get(metric, sign * math.inf):
            self.best, self.stale = {"step": self.step, **results, metric: score}, 0
        else:
            self.stale += 1
