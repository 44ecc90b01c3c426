"""How a run goes on in a later launch.

`ResumePlan` finds what a launch continues: nothing, its folder's own run, or a parent's checkpoint. `RunState` is what
a checkpoint holds of a run, and takes the run back to one under a config that may have changed since. No generator or
loader is among it: those follow from the seed and the step.

A branch begins as a copy of its parent, with the launches up to that checkpoint. So its first launch is a resume like
any other, whose changes are recorded and whose first step is verified. The parent is only read.
"""

import logging
import pkgutil
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from omegaconf import DictConfig, OmegaConf
from torch import nn

from scaffold.checkpoint.checkpointer import Checkpointer, SaveRequest
from scaffold.checkpoint.encoding import decode, encode
from scaffold.checkpoint.format import read_progress
from scaffold.config.changes import accepted_changes, asks_for_more, check_past_steps
from scaffold.config.check import OwnKeys
from scaffold.config.resolve import as_written, find_pins, pinned, timestamped_keys, typed_address, with_pins
from scaffold.config.schema import FREE, UNLESS_SCHEDULER, WITH_RESUME, OnResume, alters_scores, alters_steps, on_resume
from scaffold.distributed.collectives import broadcast_object, is_main, world_size
from scaffold.errors import Mistake, listed
from scaffold.files import sync
from scaffold.folder.checkpoints import MANIFEST, NEXT_STEP, Damaged, copy_checkpoint
from scaffold.folder.folder import CONTENTS, PARENT_CONFIG, RunFolder, opened
from scaffold.folder.status import History, Status
from scaffold.formats import read_record
from scaffold.patterns import matches, matches_any
from scaffold.runs.data import Data
from scaffold.runs.guards import Guards
from scaffold.runs.metric_log import MetricLog
from scaffold.runs.recorder import Recorder
from scaffold.seeding import draw_seed
from scaffold.training import Learner, Step, Task
from scaffold.training.rates import is_scheduler
from scaffold.training.state import TaskState, of_kind, saved_parts

log = logging.getLogger(__name__)
LARGEST_QUIET_JUMP = 0.05  # of the learning rate


@dataclass(frozen=True)
class ResumePlan:
    """What rank 0 finds in the folder, and tells the others. Finding it writes nothing."""

    seed: int
    status: Status
    history: History
    is_finished: bool  # with nothing more asked of it
    parent: "Parent | None"  # if this launch is the first of a branch

    @classmethod
    def find(cls, folder: RunFolder, config: DictConfig, own_keys: OwnKeys, origin: Status, stack: ExitStack) -> Self:
        """Raises a Mistake if this config may not continue that folder. `origin` is what the config counts on.

        A parent at a URL can be read until `stack` is closed.
        """
        if folder.holds_sweep():
            raise Mistake(f"{folder.path} holds a sweep; add -m, or choose another name.")
        status = folder.status_or_recovered()
        if not status.is_written and not folder.launch(1).exists():
            _check_nothing_in_the_way(folder, config)
        parent = None
        stored = {}
        if status.own_launches or (status.parent is None and folder.checkpoints.folder.exists()):
            # The last launch's own copy, so that an edit of `config.yaml` counts as the change that it is.
            last_launch = len(status.launches)
            stored = folder.whole_config(last_launch if folder.config(last_launch) else None)
        elif config.branch_from is not None:
            parent = Parent.find(config.branch_from, stack)
            status = parent.status
            stored = parent.config()

        written = as_written(config)
        if pins := find_pins({"now": written, "then": stored}, status.pins if stored else {}):
            status = status.replace(pins=pins, timestamped=sorted({*status.timestamped, *timestamped_keys(written)}))
            stored = pinned(stored, pins)
        config = with_pins(config, pins)
        if config.seed is None or config.seed < 0:
            config.seed = stored["seed"] if stored else draw_seed()
        changes = {}
        if stored:
            # A run that has died before its first save has nothing that a correction could be at odds with.
            first_step = status.parent.step if status.parent else 0
            is_void = (
                status.status in ("failed", "running")
                and max([status.saved, *folder.checkpoints.steps()]) <= first_step
            )
            is_void = is_void and stored["branch_from"] == as_written(config)["branch_from"]
            starts_branch = parent is not None or (is_void and first_step > 0)
            allowed = (
                set(OnResume) if is_void and not starts_branch else _allowed_changes(stored, config, starts_branch)
            )
            changes = accepted_changes(stored, config, own_keys, folder.path, starts_branch, allowed)
        goes_past_early_end = status.loop_left_at is not None and config.resume is not None
        return cls(
            seed=config.seed,
            status=(status | origin).identified(folder.path),
            history=History(status.launches, changes, world_size(), status.sizes or _first_size(stored)),
            is_finished=status.status == "finished" and not asks_for_more(changes) and not goes_past_early_end,
            parent=parent,
        )

    def applied_to(self, config: DictConfig) -> DictConfig:
        """A copy of a config with the run's seed, and with the values that its first launch pinned."""
        config = with_pins(config, self.status.pins)
        config.seed = self.seed
        return config

    @contextmanager
    def parent_copied_into(self, folder: RunFolder) -> Iterator[None]:
        """A refusal promises an untouched folder, so a branch's copy goes again if the block finds a mistake."""
        if self.parent is None:
            yield
            return
        log.info("Branching from step %d of %s.", self.parent.step, self.parent.folder.address)
        try:
            try:
                self.parent.copy_into(folder, self.status, with_best=not any(map(alters_scores, self.history.changes)))
            except OSError as error:
                raise Mistake(f"Could not copy {self.parent.folder.address} into {folder.path}: {error}") from error
            yield
        except Mistake:
            self.parent.remove_from(folder)
            raise


@dataclass(frozen=True)
class Parent:
    folder: RunFolder
    step: int
    best_step: int | None
    status: Status  # what the branch's begins with

    @classmethod
    def find(cls, branch_from: Any, stack: ExitStack) -> Self:
        """The checkpoint that `branch_from` names. A run folder stands for its latest."""
        folder, which = RunFolder.with_checkpoint(stack.enter_context(opened(typed_address(branch_from), "*")))
        progress = read_progress(folder.checkpoint(which or "latest"))
        step = progress["step"]
        theirs = folder.status_or_recovered()
        began_before = [number for number, launch in enumerate(theirs.launches, 1) if launch.step < step]
        if not began_before:
            raise Mistake(f"{folder.path / 'status.json'} has no launch that saved step {step}.")
        saved_by = progress["launch"] or began_before[-1]
        return cls(folder, step, progress["best"].get("step"), theirs.for_branch(folder.address, step, saved_by))

    def config(self) -> dict[str, Any]:
        return self.folder.whole_config(len(self.status.launches))

    def copy_into(self, branch: RunFolder, status: Status, with_best: bool) -> None:
        """Copy the checkpoint, the curves and the launches' records. The writers cut the curves back themselves."""
        branch.write_status(status.replace(status="running", step=self.step, metrics={}, best={}))
        self._clear(branch)
        for name in [*self._shared_names(), *(f"launches/{number + 1}" for number in range(len(status.launches)))]:
            # Not `copytree`, which would copy a read-only parent's permissions, and hide a full disk among its errors.
            for source in (self.folder.path / name, *(self.folder.path / name).rglob("*")):
                if source.is_file() and source.suffix != ".tmp":
                    target = branch.path / source.relative_to(self.folder.path)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, target)
        shutil.copyfile(self.folder.path / "config.yaml", branch.path / PARENT_CONFIG)
        self._copy_checkpoint(self.step, branch)
        if with_best and self.best_step != self.step and self.best_step in self.folder.checkpoints.steps():
            self._copy_checkpoint(self.best_step, branch)

    def remove_from(self, branch: RunFolder) -> None:
        self._clear(branch)
        (branch.path / "status.json").unlink(missing_ok=True)

    def _shared_names(self) -> list[str]:
        writers = self.config()["writers"].values()
        own_folders = [Path(str(writer.get("save_dir", "."))) for writer in writers]
        inside = [str(path) for path in own_folders if path.parts and not path.anchor and ".." not in path.parts]
        return [name for name in CONTENTS if name not in ("config.yaml", "status.json", "checkpoints")] + inside

    def _clear(self, branch: RunFolder) -> None:
        for name in (*self._shared_names(), "launches", "checkpoints"):
            path = branch.path / name
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def _copy_checkpoint(self, step: int, branch: RunFolder) -> None:
        source = self.folder.checkpoints.path(step)
        copy = branch.checkpoints.staging_path(step)
        try:  # Hard links would let damage to one run's file reach the other's.
            copy_checkpoint(source, copy, shutil.copyfile)
        except (OSError, Damaged) as error:
            if (source / MANIFEST).exists():
                raise
            raise Mistake(f"{source} was pruned by its run while it was being copied; name a newer one.") from error
        if read_record(copy / NEXT_STEP).get("launch") != len(self.status.launches):
            (copy / NEXT_STEP).unlink(missing_ok=True)  # It is from a launch that the branch has no record of.
        for path in copy.rglob("*"):
            sync(path)
        branch.checkpoints.commit(step)


def _first_size(stored: dict[str, Any]) -> list[list[int]]:
    """For a run of an earlier release, whose batch size never changed."""
    size = OmegaConf.select(OmegaConf.create({"batch": {}} | stored), "batch.size", throw_on_resolution_failure=False)
    return [[1, int(size)]] if size else []


def _allowed_changes(stored: dict[str, Any], config: DictConfig, starts_branch: bool) -> set[OnResume]:
    if config.resume is None and not starts_branch:
        return {FREE}
    schedules = (stored.get("schedule", {}).get("_target_", ""), config.schedule._target_)
    if starts_branch or not any(map(_names_scheduler, schedules)):
        return {FREE, WITH_RESUME, UNLESS_SCHEDULER}
    return {FREE, WITH_RESUME}


def _names_scheduler(target: str) -> bool:
    try:
        return is_scheduler(pkgutil.resolve_name(target))
    except (ImportError, AttributeError, ValueError):  # A stored schedule may have moved; then its new name decides.
        return False


def _check_nothing_in_the_way(folder: RunFolder, config: DictConfig) -> None:
    in_the_way = [name for name in CONTENTS if (folder.path / name).exists()]
    is_config_to_run = in_the_way == ["config.yaml"] and config.resume is not None
    if in_the_way and not is_config_to_run:
        raise Mistake(f"{folder.path} is no run folder, and a run would overwrite its {listed(in_the_way)}.")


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
        if may_be_other_data and data_changed and not self.train.could_continue(state["data"]):
            self.train.start_after(step)
        else:
            self.train.load_state_dict(decode(state["data"]), step, data_changed)
        self.lost = self._load_task(state)
        self.metrics.load_state_dict(state["progress"])

    def _load_task(self, state: dict[str, Any]) -> list[str]:
        # A tensor that the constructor makes, and no step changes, may copy a setting, so it follows a changed config.
        # With `init_from` it may copy those weights instead, which only the first launch loads.
        history = self.recorder.history
        saved_by = state["progress"]["launch"]
        has_changed = any(map(alters_scores, history.changed_keys_since(saved_by)))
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
        if not has_best or any(map(alters_scores, changed_keys)):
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
        if unused := [key for key in changed_keys if alters_steps(key) and key not in ("steps", "epochs")]:
            raise Mistake(
                f"No step is left to use {listed(unused)} as changed after step {step}. "
                "Lengthen the run too, or go back to an earlier checkpoint with branch_from=."
            )
