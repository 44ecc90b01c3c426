"""What a run's checkpoint holds, and taking the run back to one under a config that may have changed since.

No generator or loader is among it: those follow from the seed and the step.
"""

import logging
from functools import partial
from typing import Any

from omegaconf import DictConfig
from torch import nn

from scaffold.checkpoint.checkpointer import Checkpointer, SaveRequest
from scaffold.checkpoint.encoding import decode, encode
from scaffold.config.changes import check_past_steps
from scaffold.config.schema import UNLESS_SCHEDULER, alters_scores, alters_steps, on_resume
from scaffold.distributed.collectives import broadcast_object, is_main
from scaffold.errors import Mistake, listed
from scaffold.folder.status import Status
from scaffold.loading.plan import Step
from scaffold.patterns import matches
from scaffold.runs.build import Data
from scaffold.runs.metric_log import MetricLog
from scaffold.runs.recorder import Recorder
from scaffold.training.learner import Learner
from scaffold.training.state import TaskState
from scaffold.training.task import Task

log = logging.getLogger(__name__)


class RunState:
    """Saves and restores the task, the place in the data and the scores. Every rank makes the same calls."""

    def __init__(self, config: DictConfig, task: Task, data: Data, metrics: MetricLog, recorder: Recorder) -> None:
        self.config = config
        self.task = task
        self.task_state = TaskState(task)
        self.train = data.train
        self.keep_every = data.periods.get("checkpoint.keep_every", config.checkpoint.keep_every)
        self.metrics = metrics
        self.recorder = recorder
        self.ranks_differed = False  # in the checkpoint that was restored
        self.checkpointer = Checkpointer(
            recorder.folder.checkpoints,
            task.recipe.parallel,
            task.recipe.device,
            keep=config.checkpoint.keep,
            frozen_once=config.checkpoint.frozen == "once",
        )

    def is_saved(self, step: int) -> bool:
        """Whether this is the newest step that is saved, or being saved."""
        return self.checkpointer.saved_step == step

    def is_milestone(self, step: int) -> bool:
        """Whether `checkpoint.keep_every` asks for this step to be saved, and kept for good."""
        return Step(step).due(self.keep_every)

    def synchronize(self) -> None:
        """Catch up with the device, the other ranks and the background save, and raise what has gone wrong there."""
        failure = self.metrics.synchronize()
        self.checkpointer.raise_if_failed()
        if failure:
            self.checkpointer.wait()  # If an earlier step's weights were not finite, that is the better cause.
            raise failure

    def prepare_to_save(self) -> None:
        """Call it once a step has given the optimizers their state."""
        self.checkpointer.prepare(lambda: {"task": self.task.state_dict()})

    def save(self, step: int) -> None:
        """Return once the state is copied. It is written in the background."""
        self.synchronize()
        progress = {"step": step, **self.metrics.state_dict(), "launch": self.recorder.history.number}
        data = encode(self.train.state_dict(step), "data.train")
        request = SaveRequest(
            step,
            modules=self.task.parts(nn.Module),
            best_step=self.metrics.progress.best_step,
            is_milestone=self.is_milestone(step),
            before_commit=self.metrics.writers.sync,
            after_commit=partial(self.recorder.update, Status(saved=step, best=progress["best"])),
        )
        self.checkpointer.save(self.task_state.state_dict() | {"data": data, "progress": progress}, request)

    def point_to_best(self) -> None:
        """Make the links and `status.json` agree with the scores, which have changed since the last save.

        That checkpoint still refers to the previous best, so that one is not pruned until the next save.
        """
        progress = self.metrics.progress
        self.checkpointer.update_links(progress.best_step)
        self.recorder.update(Status(saved=self.checkpointer.saved_step, best=progress.best))

    def restore(self, step: int) -> None:
        """Load a step's checkpoint. Raises a Mistake if the config has changed in a way that the step rules out."""
        if self.train.steps < step:
            raise Mistake(f"steps={self.train.steps} is fewer than the {step} that this run has done.")
        state = self.checkpointer.continue_from(step, self.task_state.weights())
        saved_by = state["progress"]["launch"]
        branch = self.recorder.status.parent
        if branch and branch.step == step:
            self._restore_branch_point(state, step, saved_by=branch.launches)
        else:
            self._load(state, step, self._checked_changes(step, saved_by))
        self.ranks_differed = any(state["ranks"])
        if step == self.train.steps or self.metrics.is_out_of_patience:
            self._check_changes_are_used(step, saved_by)

    def load_best(self, step: int) -> bool:
        """Give the task the state of the best step, unless that is this one. False if it is lost."""
        self.checkpointer.wait()
        best_step = self.metrics.progress.best_step or step
        if best_step == step:
            return True
        if damage := self.checkpointer.damage_of(best_step):
            log.warning("The weights of step %d are lost, so they cannot be scored: %s", best_step, damage)
            return False
        self.task_state.make_room()
        self._load_task(self.checkpointer.read(best_step, self.task_state.weights()))
        return True

    def _load(self, state: dict[str, Any], step: int, changed_keys: list[str], may_be_other_data: bool = False) -> None:
        data_changed = any(matches(key, "data") for key in changed_keys)
        if may_be_other_data and data_changed and not self.train.source.could_continue(state["data"]):
            log.info("data.train is other data than before, so it is read from its start.")
            self.train.source.start_after(step)
        else:
            self.train.load_state_dict(decode(state["data"]), step, data_changed)
        self._load_task(state)
        self.metrics.load_state_dict(state["progress"])

    def _load_task(self, state: dict[str, Any]) -> None:
        # A tensor that the constructor makes, and no step changes, may copy a setting, so it follows a changed config.
        # With `init_from` it may copy those weights instead, which only the first launch loads.
        history = self.recorder.history
        saved_by = state["progress"]["launch"]
        has_changed = any(map(alters_scores, history.changed_keys_since(saved_by)))
        follows_config = self.config.init_from is None and (has_changed or history.processes_changed_since(saved_by))
        self.task_state.load_state_dict(state, follows_config)

    def _restore_branch_point(self, state: dict[str, Any], step: int, saved_by: int) -> None:
        """A branch may have other data and another schedule. If it differs, it is ranked by its own scores."""
        changed_keys = self._checked_changes(step, saved_by)
        has_new_schedule = any(on_resume(key) is UNLESS_SCHEDULER for key in changed_keys)
        rescheduled = self.task.parts(Learner) if has_new_schedule else {}
        for name in rescheduled.keys() & state["task"].keys():
            state["task"][name]["scheduler"] = None
        self._load(state, step, changed_keys, may_be_other_data=True)
        for learner in rescheduled.values():
            learner.restart_schedule(step)
        progress = self.metrics.progress
        has_best = broadcast_object(progress.best_step in self.recorder.folder.checkpoints.steps())
        if not has_best or any(map(alters_scores, changed_keys)):
            progress.best = {}
            progress.stale = 0

    def _checked_changes(self, step: int, saved_by: int) -> list[str]:
        """The config keys that have changed since a launch saved this step."""
        changed_keys = self.recorder.history.changed_keys_since(saved_by)
        if {"skip_steps", "freeze_until"} & set(changed_keys):
            earlier = broadcast_object(self.recorder.folder.whole_config(saved_by or 1) if is_main() else None)
            check_past_steps(
                earlier, self.config, step, self.train.plan.epochs_to_steps(self.train.source.epoch_length)
            )
        return changed_keys

    def _check_changes_are_used(self, step: int, saved_by: int) -> None:
        """For a run that has no step left to do: refuse to label it with values that no step has used."""
        history = self.recorder.history
        changed_keys = history.changed_keys_since(saved_by) if saved_by else history.changes
        if unused := [key for key in changed_keys if alters_steps(key) and key not in ("steps", "epochs")]:
            raise Mistake(
                f"No step is left to use {listed(unused)} as changed after step {step}. "
                "Lengthen the run too, or go back to an earlier checkpoint with branch_from=."
            )
