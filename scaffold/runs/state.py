"""What a checkpoint holds."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from scaffold.checkpoint.encoding import Unstorable, decode, encode
from scaffold.errors import Mistake
from scaffold.nested.tree import back_to_device, paths_on_device
from scaffold.training import Learner, Task, TrainBatches
from scaffold.training.state import TaskAttributes, apply_differences, gather_differences
from scaffold.training.task import Ema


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
    tokens: int | None = 0  # up to the last log; None if the first steps did not count them
    launch: int = 0  # the number of the launch that saved it; 0 if that was not recorded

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


class TaskState:
    """All state of a task: its parts that have a `state_dict`, its plain attributes, and what differs by rank.

    Make it right after the task. Every rank must make the same calls.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        self.attributes = TaskAttributes(task)

    def check_storable(self) -> None:
        """Raise a Mistake that names any state which is already of a kind that cannot be stored."""
        try:
            self._own_state()
        except Unstorable as error:
            raise Mistake(str(error)) from None

    def state_dict(self) -> dict[str, Any]:
        """The keys `task`, `attributes`, `on_device` and `ranks` of a checkpoint."""
        state = self._own_state()
        trained = {learner.module for learner in self.task.parts(Learner).values()}
        kept_alike = {name for name, module in self.task.parts(nn.Module).items() if module in trained}
        kept_alike |= {*self.task.parts(Learner), *self.task.parts(Ema)}
        return state | {"ranks": gather_differences(state, kept_alike)}

    def load_state_dict(self, state: dict[str, Any], follow_config: bool = False) -> None:
        """Give the task this rank's saved state. `follow_config` is that of `TaskAttributes.load_state_dict`."""
        apply_differences(state)
        if "attributes" in state:  # Checkpoints of the first release have none.
            self.attributes.load_state_dict(decode(state["attributes"]), follow_config)
        parts = state["task"]
        for name, paths in state.get("on_device", {}).items():
            parts[name] = back_to_device(parts[name], paths, self.task.recipe.device)
        self.task.load_state_dict(decode(parts))

    def weights(self) -> dict[str, dict[str, Any]]:
        """By part and key, the tensors that a checkpoint can be read straight into."""
        weights = {name: module.state_dict() for name, module in self.task.parts(nn.Module).items()}
        return weights | {name: ema.named_averages() for name, ema in self.task.parts(Ema).items()}

    def make_room(self) -> None:
        """Free the gradients and the optimizers' moments, so that a checkpoint's do not stand beside them."""
        for learner in self.task.parts(Learner).values():
            learner.module.zero_grad()
            for updater in learner.updaters:
                updater.free_state()

    def _own_state(self) -> dict[str, Any]:
        parts = encode(self.task.state_dict(), "task")
        attributes = encode(self.attributes.state_dict(), "task")
        return {"task": parts, "attributes": attributes, "on_device": self._paths_on_device(parts)}

    def _paths_on_device(self, parts: dict[str, Any]) -> dict[str, list[str]]:
        """By part, the tensors to hand back on the GPU, as `torch.load` would. Weights are copied into place anyway."""
        if self.task.recipe.device.type == "cpu":
            return {}
        to_place = dict(parts)
        for name in self.task.parts(nn.Module).keys() | self.task.parts(Ema).keys():
            to_place[name] = {key: value for key, value in parts[name].items() if key.endswith("_extra_state")}
        paths = {name: paths_on_device(state) for name, state in to_place.items()}
        return {name: found for name, found in paths.items() if found}


class RunState:
    """Everything that a resume needs. No generator or loader is among it: those follow from the seed and the step."""

    def __init__(self, task: Task, train: TrainBatches, progress: Progress) -> None:
        self.task_state = TaskState(task)
        self.train = train
        self.progress = progress

    def state_dict(self) -> dict[str, Any]:
        """The state to save, encoded. Every rank must call it."""
        data = encode(self.train.state_dict(self.progress.step), "data.train")
        return self.task_state.state_dict() | {"data": data, "progress": asdict(self.progress)}

    def load_state_dict(self, state: dict[str, Any], follow_config: bool, data_changed: bool, is_branch: bool) -> None:
        """Go back to a saved state. Every rank must call it."""
        step = state["progress"]["step"]
        if is_branch and data_changed and not self.train.could_continue(state["data"]):
            self.train.start_after(step)
        else:
            self.train.load_state_dict(decode(state["data"]), step, data_changed)
        self.task_state.load_state_dict(state, follow_config)
        vars(self.progress).update({"tokens": None} | state["progress"])
