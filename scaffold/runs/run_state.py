"""Saves a run into a checkpoint, and restores it under a config that may have changed since.

A checkpoint has the task's state, the position in the training data, and the metrics so far. It needs no state of the
global RNGs or of a DataLoader, because those follow from the seed and the step.

`training/task_state.py` collects and restores the task's state, and `checkpoint/checkpointer.py` writes and reads the
files. A *launch* is one start of the run, and launches are numbered from 1. A *branch* is a new run that begins from
another run's checkpoint, with `branch_from=`.
"""

import logging
from functools import partial

from omegaconf import DictConfig
from torch import nn

from scaffold.base.findings import Finding, report
from scaffold.base.patterns import matches, matches_any
from scaffold.building.data import Data
from scaffold.checkpoint.checkpointer import Checkpointer, SaveRequest
from scaffold.checkpoint.contents import CheckpointState
from scaffold.checks.resume import Restored
from scaffold.config.changes import check_past_steps
from scaffold.config.schema import UNLESS_SCHEDULER, affects_metrics, affects_training, on_resume
from scaffold.distributed.collectives import broadcast_object, is_main
from scaffold.errors import Mistake, comma_list
from scaffold.folder.status import Status
from scaffold.records.recorder import Recorder
from scaffold.runs.metric_log import MetricLog
from scaffold.state.encoding import decode, encode
from scaffold.training import Learner, Step, Task
from scaffold.training.parts import Parts, of_type, parts_by_name
from scaffold.training.task_state import TaskState, saved_parts

log = logging.getLogger(__name__)
MAX_UNREPORTED_JUMP = 0.05  # of the learning rate, as a fraction
# A change of one of these may move the steps that `skip_steps` and `freeze_until` refer to.
STEP_COUNT_KEYS = {"skip_steps", "freeze_until", "steps", "epochs", "batch.size", "batch.stages"}


class RunState:
    """Saves and restores a run's task, data position and metrics together. Every rank makes the same calls."""

    def __init__(self, config: DictConfig, task: Task, data: Data, recorder: Recorder) -> None:
        self.config = config
        self.task = task
        self.task_state = TaskState(task, keeps_constants=config.init_from is not None)
        self.train = data.train
        self.metrics = MetricLog(config.monitor, list(Parts.of(task).learners.values()), task.recipe.device)
        self.recorder = recorder
        self.keep_every = data.periods.get("checkpoint.keep_every", config.checkpoint.keep_every)
        self.restored = Restored()
        self.has_step_zero = False  # whether step 0 is saved, because it may be the best. No launch resumes from it.
        self.checkpointer = Checkpointer(
            recorder.folder.checkpoints,
            task.recipe.parallel,
            task.recipe.device,
            keep=config.checkpoint.keep,
            frozen_once=config.checkpoint.frozen == "once",
        )

    def is_saved(self, step: int) -> bool:
        """Return whether `step` is the newest one that is saved, or being saved."""
        return self.checkpointer.saved_step == step

    def is_milestone(self, step: int) -> bool:
        """Return whether `checkpoint.keep_every` wants this step saved and never pruned."""
        return self.keep_every is not None and Step(step).due(self.keep_every)

    def synchronize(self) -> None:
        """Fetch the tracked values from the device and the other ranks.

        Raise an error if a loss is not finite, or if a background save has failed.
        """
        failure = self.metrics.synchronize()
        self.checkpointer.raise_if_failed()
        if failure:
            self.checkpointer.wait()  # A save that finds non-finite weights at an earlier step has the better error.
            raise failure

    def prepare_to_save(self) -> None:
        """Allocate the buffers for saving in the background. Call it once a step has created the optimizers' state."""
        self.checkpointer.prepare(lambda: {"task": self.task.state_dict()})

    def save(self, step: int) -> None:
        """Copy the state, and start writing it in the background. Call `synchronize` first."""
        progress = {"step": step, **self.metrics.state_dict(), "launch": self.recorder.history.number}
        data = encode(self.train.state_dict(step), "data.train")
        parts = saved_parts(self.task)
        request = SaveRequest(
            step,
            modules=of_type(parts, nn.Module),
            best_step=self.metrics.progress.best_step,
            is_milestone=self.is_milestone(step),
            before_commit=self.metrics.writers.sync,
            after_commit=partial(self.recorder.update, Status(saved=step, best=progress["best"])),
        )
        state = self.task_state.state_dict(parts)
        state["data"] = data
        state["progress"] = progress
        self.checkpointer.save(state, request)

    def save_step_zero(self) -> None:
        """Save the untrained task as step 0, unless this launch has done so."""
        if not self.has_step_zero:
            self.has_step_zero = True
            self.synchronize()
            self.save(0)

    def report_changes_since_save(self, step: int) -> None:
        """Report a change made after this step's save.

        A checkpoint is never written twice, because a repeat of the command would then make such a change again.
        """
        state = self.task_state.state_dict()
        if is_main() and not self.checkpointer.has_saved({"task": state["task"], "objects": state["objects"]}):
            message = (
                f"Step {step} is already saved, so what has changed since then is not in its checkpoint. Make the "
                "change above the loop's first `run.save()`, under `if step.last:`, or write a file of your own into "
                "`run.folder`."
            )
            report(Finding("changed_after_save", message))

    def point_to_best(self) -> None:
        """Update the `best` link and `status.json`, after a validation of a step that was already saved.

        That step's checkpoint still refers to the previous best one, which is therefore not pruned until the next save.
        """
        progress = self.metrics.progress
        self.checkpointer.update_links(progress.best_step)
        self.recorder.update(Status(saved=self.checkpointer.saved_step, best=progress.best))

    def restore(self, step: int) -> None:
        """Load a step's checkpoint. Raises a `Mistake` if the config has changed in a way that cannot apply there."""
        if self.train.steps < step:
            raise Mistake(f"steps={self.train.steps} is fewer than the {step} that this run has done.")
        state = self.checkpointer.continue_from(step, self.task_state.weights())
        saved_by = state["progress"]["launch"]
        parent = self.recorder.status.parent
        if parent is not None and parent.step == step:
            is_branch_point = True
            lost = self._load_branch_point(state, step, self._checked_changes(step, parent.launches))
        else:
            is_branch_point = False
            self._load_data(state, step, self._checked_changes(step, saved_by))
            lost = self._load_task(state)
            self.metrics.load_state_dict(state["progress"])
        self.restored = Restored(step, lost, has_per_rank_state=any(state["ranks"]))
        self._report_jump_in_learning_rate(state, step, is_branch_point)
        if step == self.train.steps or self.metrics.is_out_of_patience:
            self._check_changes_are_used(step, saved_by)

    def load_best(self, step: int) -> bool:
        """Load the best step's task state, unless the current `step` is the best. Returns False if it is damaged."""
        self.checkpointer.wait()
        best_step = self.metrics.progress.best_step
        if best_step is None or best_step == step:
            return True
        damage = self.checkpointer.damage_of(best_step)
        if damage:
            message = f"The weights of step {best_step} are lost, so they cannot be evaluated: {damage}"
            report(Finding("best_is_damaged", message))
            return False
        self.task_state.free_optimizer_state()
        self._load_task(self.checkpointer.read(best_step, self.task_state.weights()))
        return True

    def _load_data(self, state: CheckpointState, step: int, changed_keys: list[str]) -> None:
        saved_processes = self.recorder.history.processes_of(state["progress"]["launch"])
        self.train.load_state_dict(decode(state["data"]), step, _changes_data(changed_keys), saved_processes)

    def _load_task(self, state: CheckpointState) -> list[str]:
        """Restore the task, and return the names of the objects that could not be restored."""
        # A tensor that no step changes may have been computed from the config, as class weights may be. So after a
        # change of the config or of the number of processes, it keeps the constructor's new value (`follow_config`).
        # With `init_from`, such a tensor may instead be a copy of the initial weights, which only the first launch
        # loads, so the checkpoint's value is used.
        history = self.recorder.history
        saved_by = state["progress"]["launch"]
        config_changed = any(affects_metrics(key) for key in history.changed_keys_since(saved_by))
        setup_changed = config_changed or history.processes_changed_since(saved_by)
        follow_config = setup_changed and self.config.init_from is None
        return self.task_state.load_state_dict(state, follow_config)

    def _load_branch_point(self, state: CheckpointState, step: int, changed_keys: list[str]) -> list[str]:
        """Load the checkpoint that a branch begins from. A branch may have other data and another schedule."""
        if _changes_data(changed_keys) and not self.train.source.could_continue(state["data"]):
            log.info("data.train is other data than before, so it is read from its start.")
            self.train.source.start_after(step)
        else:
            self._load_data(state, step, changed_keys)

        has_new_schedule = any(on_resume(key) is UNLESS_SCHEDULER for key in changed_keys)
        if has_new_schedule:
            for name in of_type(parts_by_name(self.task), Learner).keys() & state["task"].keys():
                state["task"][name]["scheduler"] = None
        lost = self._load_task(state)
        if has_new_schedule:
            for learner in Parts.of(self.task).learners.values():
                learner.restart_schedule(step)

        self.metrics.load_state_dict(state["progress"])
        progress = self.metrics.progress
        has_best = broadcast_object(progress.best_step in self.recorder.folder.checkpoints.steps())
        if not has_best or any(affects_metrics(key) for key in changed_keys):
            progress.best = {}  # The parent's metrics are not comparable with the branch's.
            progress.stale = 0
        return lost

    def _report_jump_in_learning_rate(self, state: CheckpointState, step: int, is_branch_point: bool) -> None:
        """Compare the last step's learning rate with what the schedule gives it now, relative to `optimizer.lr`."""
        changed_keys = self.recorder.history.changed_keys_since(state["progress"]["launch"])
        schedule_changed = any(matches_any(key, ("schedule", "steps", "epochs")) for key in changed_keys)
        saved = state["task"].get("learner")
        if not saved or not schedule_changed:
            return
        learner = self.task.learner
        old = (saved["lr"] or 0) / (saved["configured"][0]["lr"] or 1)
        new = learner.rates.rate_at(step) / (learner.updaters[0].configured[0]["lr"] or 1)
        if abs(new - old) <= MAX_UNREPORTED_JUMP * max(new, old):
            return
        message = (
            f"The new schedule makes the learning rate jump after step {step}, "
            f"from {old:.3g} to {new:.3g} of optimizer.lr."
        )
        if not is_branch_point:  # Lengthening a run stretches its schedule, as documented.
            log.info("%s", message)
            return
        if new < old:
            message += " A decay should begin after the branch: shorten it, or branch from an earlier checkpoint."
        report(Finding("learning_rate_jump", message))

    def _checked_changes(self, step: int, saved_by: int) -> list[str]:
        """Return the keys changed since launch `saved_by`. Raises a `Mistake` if one would change a past step."""
        changed_keys = self.recorder.history.changed_keys_since(saved_by)
        if STEP_COUNT_KEYS.intersection(changed_keys):
            earlier = broadcast_object(self.recorder.folder.whole_config(saved_by or 1) if is_main() else None)
            check_past_steps(earlier, self.config, step, self.train.source.steps_in)
        return changed_keys

    def _check_changes_are_used(self, step: int, saved_by: int) -> None:
        """Raise a `Mistake` if a training key has changed, since no step is left to use the value it would record."""
        history = self.recorder.history
        changed_keys = history.changed_keys_since(saved_by) if saved_by else history.changes
        unused = [key for key in changed_keys if affects_training(key) and key not in ("steps", "epochs")]
        if unused:
            raise Mistake(
                f"No step is left to use {comma_list(unused)} as changed after step {step}. "
                "Lengthen the run too, or go back to an earlier checkpoint with branch_from=."
            )


def _changes_data(changed_keys: list[str]) -> bool:
    return any(matches(key, "data") for key in changed_keys)
