"""How far a run has come, and what it has scored."""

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
    evaluated: int = 0  # the step of the latest evaluation
    cut_short: bool = False  # A signal stopped this step's evaluation.
    window: dict[str, list[float]] = field(default_factory=dict)  # sums and counts since the last log
    marks: dict[str, int] = field(default_factory=dict)  # how much each writer had written

    @property
    def best_step(self) -> int | None:
        return self.best.get("step")

    def judge(self, results: dict[str, float], metric: str, mode: str) -> None:
        """Take an evaluation as the best if it improves `metric`."""
        score, sign = self.metrics[metric], 1 if mode == "min" else -1
        if sign * score < sign * self.best.get(metric, sign * math.inf):
            self.best, self.stale = {"step": self.step, **results, metric: score}, 0
        else:
            self.stale += 1

    def summary(self) -> dict[str, Any]:
        """Its part of `status.json`."""
        return {"step": self.step, "metrics": dict(self.metrics), "best": self.best}
