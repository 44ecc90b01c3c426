"""Saves a run into a checkpoint, and restores it under a config that may have changed since.

A checkpoint has the task's state, the position in the training data, and the metrics so far. It needs no state of the
global RNGs or of a DataLoader, because those follow from the seed and the step.

`training/task_state.py` collects and restores the task's state, and `script_state.py` the state outside the task.
`checkpoint/checkpointer.py` writes and reads the files.

A *launch* is one start of the run, and launches are numbered from 1. A *branch* is a new run that begins from
another run's checkpoint, with `branch_from=`.
"""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

from omegaconf import DictConfig
from torch import Tensor, nn
from torch.optim import Optimizer

from scaffold.base.findings import Finding, report
from scaffold.base.patterns import is_within, matches, matches_any
from scaffold.building.data import Data
from scaffold.building.splits import changed_splits, data_changed, describe_splits
from scaffold.checkpoint.checkpointer import Checkpointer, SaveRequest
from scaffold.checkpoint.contents import CheckpointState
from scaffold.checkpoint.format import write_state
from scaffold.checks.resume import Restored, remedy_for
from scaffold.config.changes import check_past_steps
from scaffold.config.schema import UNLESS_SCHEDULER, affects_metrics, affects_training, on_resume
from scaffold.distributed.collectives import all_gather_object, broadcast_object, full_tensor, is_main
from scaffold.errors import Mistake, comma_list
from scaffold.folder.checkpoints import KEEP
from scaffold.folder.status import Status
from scaffold.nested import map_leaves
from scaffold.records.recorder import Recorder
from scaffold.runs.dataset_state import WorkerCopies
from scaffold.runs.metric_log import MetricLog
from scaffold.runs.script_state import ScriptState
from scaffold.state.changes import Lost
from scaffold.state.encoding import decode, encode
from scaffold.state.hashing import hash_of
from scaffold.state.outline import outline
from scaffold.training import Learner, Step, Task
from scaffold.training.parts import Parts, of_type, parts_by_name
from scaffold.training.task_state import TaskState, saved_parts

log = logging.getLogger(__name__)
AFTER_TRAINING = "after_training"  # the folder for a `run.save()` that follows the save of the last step
MAX_OUTLINED = 500  # objects of the task
MAX_UNREPORTED_JUMP = 0.05  # of the learning rate, as a fraction
# A change of one of these may move the steps that `skip_steps` and `freeze_until` refer to.
STEP_COUNT_KEYS = {"skip_steps", "freeze_until", "steps", "epochs", "batch.size", "batch.stages"}


class RunState:
    """Saves and restores a run's task, data position and metrics together. Every rank makes the same calls."""

    def __init__(self, config: DictConfig, task: Task, data: Data, recorder: Recorder) -> None:
        self.config = config
        self.task = task
        self.task_state = TaskState(task, keeps_constants=config.init_from is not None)
        self.data = data
        self.train = data.train
        self.workers = WorkerCopies(data)
        self.script = ScriptState(task, data, self.task_state.object_ids())
        self.splits = describe_splits(data)
        self.script.datasets.note_changes_by_reading()
        learners = list(Parts.of(task).learners.values())
        self.metrics = MetricLog(config.monitor, learners, task.recipe.device, config.checkpoint.keep_best)
        self.recorder = recorder
        self.keep_every = data.periods.get("checkpoint.keep_every", config.checkpoint.keep_every)
        self.restored = Restored()
        self.has_step_zero = False  # whether step 0 is saved, because it may be the best. No launch resumes from it.
        self.former_best: int | None = None  # the best step on a validation set that this launch has replaced
        self._has_saved = False  # in this launch
        self._not_saved: Lost = {}  # what the newest checkpoint lacks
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

    def save(self, step: int, findings: Iterable[Finding] = ()) -> None:
        """Copy the state, and start writing it in the background. Call `synchronize` first.

        `findings` are those that end the run at this step. Neither this checkpoint nor the one before is then pruned.
        """
        parts = saved_parts(self.task)
        state, not_saved = self._collect(step, parts)
        state["findings"] = dict(findings)
        if findings:
            self.protect_newest(f"The next checkpoint was saved after a finding: {comma_list(state['findings'])}.")
        self._note_not_saved(not_saved)
        progress = self.metrics.progress
        status = Status.of_progress(state["progress"]).replace(saved=step, not_saved=not_saved)
        request = SaveRequest(
            step,
            modules=of_type(parts, nn.Module),
            best_steps=progress.best_steps,
            is_milestone=self.is_milestone(step) or bool(findings),
            before_commit=self.metrics.writers.sync,
            after_commit=partial(self.recorder.update, status),
        )
        self.checkpointer.save(state, request)
        self._has_saved = True

    def summary_hash(self) -> str:
        """Return a hash that changes with almost any change of the state, and is much cheaper than a save."""
        script, _ = self.script.state_dict()
        of_task = outline(self.task, "task", limit=MAX_OUTLINED, ignore=lambda node: isinstance(node.value, Optimizer))
        rates = [group["lr"] for group in self.task.learner.optimizer.param_groups]
        return hash_of([script, of_task, rates, list(self.task.model.parameters())])

    def protect_newest(self, reason: str) -> None:
        """Keep the newest checkpoint from ever being pruned."""
        if is_main() and self.checkpointer.saved_step:
            self.checkpointer.add_file(self.checkpointer.saved_step, KEEP, reason + "\n")

    def save_step_zero(self) -> None:
        """Save the untrained task as step 0, unless this launch has done so."""
        if not self.has_step_zero:
            self.has_step_zero = True
            self.synchronize()
            self.save(0)

    def save_after_training(self, step: int) -> None:
        """Write the task into `after_training/`, if it is no longer as the checkpoint of the last step has it.

        A checkpoint is never written twice, because a repeat of the command would then make such a change again.
        """
        state, _ = self._collect(step, saved_parts(self.task))
        is_saved = self._has_saved and self.checkpointer.has_saved({"task": state["task"], "objects": state["objects"]})
        if broadcast_object(is_saved):
            return
        state = map_leaves(lambda leaf: full_tensor(leaf).cpu() if isinstance(leaf, Tensor) else leaf, state)
        if not is_main():
            return
        folder = self.recorder.folder.path / AFTER_TRAINING
        folder.mkdir(exist_ok=True)
        write_state(state, folder)
        log.info("Step %d is already saved, so the task as it is now has been written to %s.", step, folder)

    def point_to_best(self) -> None:
        """Update the `best` link and `status.json`, after a validation of a step that was already saved.

        That step's checkpoint still refers to the previous best one, which is therefore not pruned until the next save.
        """
        progress = self.metrics.progress
        self.checkpointer.update_links(progress.best_step)
        self.recorder.update(Status.of_progress(vars(progress)).replace(saved=self.checkpointer.saved_step))

    def restore(self, step: int) -> None:
        """Load a step's checkpoint. Raises a `Mistake` if the config has changed in a way that cannot apply there."""
        if self.train.steps < step:
            raise Mistake(f"steps={self.train.steps} is fewer than the {step} that this run has done.")
        state = self.checkpointer.continue_from(step, self.task_state.weights())
        saved_by = state["progress"]["launch"]
        for name, message in state["findings"].items():
            cause = f"Step {step} was saved after a finding, so branch from an earlier checkpoint, or start again."
            report(Finding(name, f"{cause} The finding was: {message}"))
        parent = self.recorder.status.parent
        if parent is not None and parent.step == step:
            is_branch_point = True
            changed_keys = self._checked_changes(step, parent.launches)
            lost = self._load_branch_point(state, step, changed_keys)
        else:
            is_branch_point = False
            changed_keys = self._checked_changes(step, saved_by)
            self._load_data(state, step, changed_keys)
            lost = self._load_task(state)
            self.metrics.load_state_dict(state["progress"])
        self._compare_splits(state, step, _changes_data(changed_keys))
        self.script.load_state_dict(state["script"], follow_config=any(map(affects_metrics, changed_keys)))
        self._not_saved = dict(lost)
        self.restored = Restored(step, lost, self.script.suspects, has_per_rank_state=any(state["ranks"]))
        self._report_jump_in_learning_rate(state, step, is_branch_point)
        if step == self.train.steps or self.metrics.is_out_of_patience:
            self._check_changes_are_used(step, saved_by)

    def begin_loop(self) -> None:
        """Restore the loop's variables, and start watching them. Call it from within the user's loop."""
        lost = self.script.begin_loop()
        self.restored.lost.update(lost)
        self._not_saved |= lost

    def load_best(self, step: int) -> bool:
        """Load the best step's task state, unless the current `step` is the best. Returns False if it is damaged."""
        self.checkpointer.wait()
        best_step = self.metrics.progress.best_step
        if best_step is None:
            return True
        best = self.metrics.progress.best
        metric = str(self.metrics.metric)
        log.info("Using the best weights, those of step %d, with %s %.5g.", best_step, metric, best[metric])
        if best_step == step:
            return True
        damage = self.checkpointer.damage_of(best_step)
        if damage:
            log.warning("The weights of step %d are lost, so they cannot be evaluated: %s", best_step, damage)
            return False
        self.task_state.free_optimizer_state()
        self._load_task(self.checkpointer.read(best_step, self.task_state.weights()))
        return True

    def _collect(self, step: int, parts: dict[str, Any]) -> tuple[CheckpointState, Lost]:
        """Return a checkpoint's contents, and the changed values that it cannot hold."""
        progress = {"step": step, **self.metrics.state_dict(), "launch": self.recorder.history.number}
        data = encode(self.train.state_dict(step), "data.train")
        state = self.task_state.state_dict(parts)
        state["data"] = data
        state["progress"] = progress
        state["splits"] = self.splits
        state["script"], lost_outside = self.script.state_dict()
        return state, {f"task.{name}": reason for name, reason in state["lost"].items()} | lost_outside

    def _note_not_saved(self, not_saved: Lost) -> None:
        """Warn of state that is lost from now on. The run is right until it is resumed, so it goes on."""
        if not_saved and not self._not_saved:
            self.protect_newest("This is the last checkpoint that has all of the state.")
        for name in sorted(not_saved.keys() - self._not_saved.keys()):
            log.warning("%s is not saved, so a resume may stop: %s. %s", name, not_saved[name], remedy_for(name))
        self._not_saved |= not_saved

    def _compare_splits(self, state: CheckpointState, step: int, config_changed: bool) -> None:
        """Stop if the data has changed by itself. If the validation set has changed at all, forget the best score."""
        changed = max(all_gather_object(changed_splits(state["splits"], self.splits, self.data)))
        if changed and not config_changed:
            report(data_changed(changed, step))
        names = [name for name in self.data.by_name() if is_within(name, ["data.val"])]
        is_comparable = set(names) == {name for name in state["splits"] if is_within(name, ["data.val"])}
        has_other_validation = set(names) & set(changed) or (config_changed and not is_comparable)
        progress = self.metrics.progress
        if has_other_validation and progress.best:
            log.info(
                "The validation set has changed, so earlier metrics no longer count. Step %d stays saved.",
                progress.best_step,
            )
            self.former_best = progress.best_step
            progress.forget_scores()
            progress.evaluated = 0

    def _load_data(self, state: CheckpointState, step: int, changed_keys: list[str]) -> None:
        saved_processes = self.recorder.history.processes_of(state["progress"]["launch"])
        self.train.load_state_dict(decode(state["data"]), step, _changes_data(changed_keys), saved_processes)

    def _load_task(self, state: CheckpointState) -> Lost:
        """Restore the task, and return the objects that could not be restored."""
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

    def _load_branch_point(self, state: CheckpointState, step: int, changed_keys: list[str]) -> Lost:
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
            progress.forget_scores()  # The parent's metrics are not comparable with the branch's.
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
        log.warning("%s", message)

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
