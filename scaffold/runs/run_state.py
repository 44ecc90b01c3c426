"""What a checkpoint holds of a run."""

import logging
from functools import partial
from typing import Any

from omegaconf import DictConfig
from torch import nn

from scaffold.base.patterns import matches, matches_any
from scaffold.building.data import Data
from scaffold.checkpoint.checkpointer import Checkpointer, SaveRequest
from scaffold.checks.guards import Guards
from scaffold.config.changes import check_past_steps
from scaffold.config.schema import UNLESS_SCHEDULER, affects_metrics, affects_training, on_resume
from scaffold.distributed.collectives import broadcast_object, is_main
from scaffold.errors import Mistake, comma_list
from scaffold.folder.status import Status
from scaffold.records.recorder import Recorder
from scaffold.runs.metric_log import MetricLog
from scaffold.state.encoding import decode, encode
from scaffold.training import Learner, Step, Task
from scaffold.training.task_state import TaskState, of_kind, saved_parts

log = logging.getLogger(__name__)
LARGEST_QUIET_JUMP = 0.05  # of the learning rate


class RunState:
    """Saves and restores the task, the place in the data and the scores. Every rank makes the same calls."""

    def __init__(self, config: DictConfig, task: Task, data: Data, metrics: MetricLog, recorder: Recorder) -> None:
        self.config = config
        self.task = task
        self.task_state = TaskState(task, keeps_constants=config.init_from is not None)
        self.guards = Guards(task, data)
        self.train = data.train
        self.keep_every = data.periods.get("checkpoint.keep_every", config.checkpoint.keep_every)
        self.metrics = metrics
        self.recorder = recorder
        self.ranks_differed = False  # in the checkpoint that was restored
        self.has_baseline = False  # whether step 0 is saved, as it is if it may be the best. No launch resumes from it.
        self.lost: list[str] = []  # the names of what that did not bring back
        self.checkpointer = Checkpointer(
            recorder.folder.checkpoints,
            task.recipe.parallel,
            task.recipe.device,
            keep=config.checkpoint.keep,
            frozen_once=config.checkpoint.frozen == "once",
        )

    def is_saved(self, step: int) -> bool:
        return self.checkpointer.saved_step == step

    def is_milestone(self, step: int) -> bool:
        return self.keep_every is not None and Step(step).due(self.keep_every)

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
        self.synchronize()
        self.guards.check_weights(step)
        progress = {"step": step, **self.metrics.state_dict(), "launch": self.recorder.history.number}
        data = encode(self.train.state_dict(step), "data.train")
        request = SaveRequest(
            step,
            modules=of_kind(saved_parts(self.task), nn.Module),
            best_step=self.metrics.progress.best_step,
            is_milestone=self.is_milestone(step),
            before_commit=self.metrics.writers.sync,
            after_commit=partial(self.recorder.update, Status(saved=step, best=progress["best"])),
        )
        self.checkpointer.save(self.task_state.state_dict() | {"data": data, "progress": progress}, request)

    def save_baseline(self) -> None:
        if not self.has_baseline:
            self.has_baseline = True
            self.save(0)

    def warn_of_changes_since_save(self, step: int) -> None:
        """A checkpoint is never written again: a repeat of the command would then make such a change twice."""
        state = self.task_state.state_dict()
        if is_main() and not self.checkpointer.has_saved({key: state[key] for key in ("task", "objects")}):
            log.warning(
                "Step %d is already saved, so what has changed since then is not saved with it. Make the change above "
                "the loop's first `run.save()`, under `if step.last:`, or write a file of your own into `run.folder`.",
                step,
            )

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
        self._tell_of_jump_in_rate(state, step, is_branch=bool(branch and branch.step == step))
        self.ranks_differed = any(state["ranks"])
        if step == self.train.steps or self.metrics.is_out_of_patience:
            self._check_changes_are_used(step, saved_by)

    def load_best(self, step: int) -> bool:
        """Give the task the state of the best step, unless that is this one. False if it is lost."""
        self.checkpointer.wait()
        best_step = self.metrics.progress.best_step
        if best_step is None or best_step == step:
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
            log.info("data.train has changed, so it is read from its start.")
            self.train.source.start_after(step)
        else:
            self.train.load_state_dict(decode(state["data"]), step, data_changed)
        self.lost = self._load_task(state)
        self.metrics.load_state_dict(state["progress"])

    def _load_task(self, state: dict[str, Any]) -> list[str]:
        # A tensor that the constructor makes, and no step changes, may copy a setting, so it follows a changed config.
        # With `init_from` it may copy those weights instead, which only the first launch loads.
        history = self.recorder.history
        saved_by = state["progress"]["launch"]
        has_changed = any(map(affects_metrics, history.changed_keys_since(saved_by)))
        follows_config = self.config.init_from is None and (has_changed or history.processes_changed_since(saved_by))
        return self.task_state.load_state_dict(state, follows_config)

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
        if not has_best or any(map(affects_metrics, changed_keys)):
            progress.best = {}
            progress.stale = 0

    def _tell_of_jump_in_rate(self, state: dict[str, Any], step: int, is_branch: bool) -> None:
        """Compare the last step's rate with what the schedule would give it now, as shares of `optimizer.lr`."""
        changed_keys = self.recorder.history.changed_keys_since(state["progress"]["launch"])
        saved = state["task"].get("learner")
        if not saved or not any(matches_any(key, ("schedule", "steps", "epochs")) for key in changed_keys):
            return
        learner = self.task.learner
        then = (saved["lr"] or 0) / (saved["configured"][0]["lr"] or 1)
        now = learner.rates.rate_at(step) / (learner.updaters[0].configured[0]["lr"] or 1)
        if abs(now - then) > LARGEST_QUIET_JUMP * max(now, then):
            message = "The new schedule makes the learning rate jump after step %d, from %.3g to %.3g of optimizer.lr."
            advice = " A decay should begin after the branch: shorten it, or branch from an earlier checkpoint."
            log.log(
                logging.WARNING if is_branch else logging.INFO,
                message + advice * (is_branch and now < then),
                step,
                then,
                now,
            )

    def _checked_changes(self, step: int, saved_by: int) -> list[str]:
        changed_keys = self.recorder.history.changed_keys_since(saved_by)
        if {"skip_steps", "freeze_until", "steps", "epochs", "batch.size", "batch.stages"} & set(changed_keys):
            earlier = broadcast_object(self.recorder.folder.whole_config(saved_by or 1) if is_main() else None)
            check_past_steps(earlier, self.config, step, self.train.source.steps_in)
        return changed_keys

    def _check_changes_are_used(self, step: int, saved_by: int) -> None:
        """For a run that has no step left to do: refuse to label it with values that no step has used."""
        history = self.recorder.history
        changed_keys = history.changed_keys_since(saved_by) if saved_by else history.changes
        if unused := [key for key in changed_keys if affects_training(key) and key not in ("steps", "epochs")]:
            raise Mistake(
                f"No step is left to use {comma_list(unused)} as changed after step {step}. "
                "Lengthen the run too, or go back to an earlier checkpoint with branch_from=."
            )
