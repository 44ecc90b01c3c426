"""What a checkpoint holds."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from scaffold.training import Task, TrainBatches


@dataclass
class Progress:
    """How far a run has come, and what it has scored. The fields' names are stored in checkpoints."""

    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)  # the latest value of each
    best: dict[str, Any] = field(default_factory=dict)  # "step", and the metrics of that step's evaluation
    stale: int = 0  # evaluations since the best one
    evaluated: int = 0  # the step of the latest evaluation
    cut_short: bool = False  # whether a stop signal ended this step's evaluation
    window: dict[str, list[float]] = field(default_factory=dict)  # training sums and counts since the last log
    marks: dict[str, int] = field(default_factory=dict)  # how much each writer had written

    @property
    def best_step(self) -> int | None:
        """The step with the best monitored metric, if any has been evaluated."""
        return self.best.get("step")

    def update_best(self, results: dict[str, float], metric: str, mode: str) -> None:
        """Take this step's evaluation as the best if it improves `metric`, and count it as stale if not."""
        score = self.metrics[metric]
        sign = 1 if mode == "min" else -1
        if sign * score < sign * self.best.get(metric, sign * math.inf):
            self.best = {"step": self.step, **results, metric: score}
            self.stale = 0
        else:
            self.stale += 1

    def summary(self) -> dict[str, Any]:
        """Its part of `status.json`."""
        return {"step": self.step, "metrics": dict(self.metrics), "best": self.best}


@dataclass
class RunState:
    """Everything that a resume needs. No generator or loader is among it: those follow from the seed and the step."""

    task: Task
    train: TrainBatches
    progress: Progress

    def state_dict(self) -> dict[str, Any]:
        """The state to save. Every rank must call it."""
        return {"task": self.task.state_dict(), "data": self.train.state_dict(), "progress": asdict(self.progress)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to a saved state. Every rank must call it."""
        self.train.load_state_dict(state["data"])
        self.task.load_state_dict(state["task"])
        vars(self.progress).update(state["progress"])
