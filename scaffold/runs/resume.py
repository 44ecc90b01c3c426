"""`branch_from`: a new folder begins as a copy of another run, as that was at one of its checkpoints.

The copy has the parent's launches up to that checkpoint. So the branch's first launch is a resume like any other,
whose changes are recorded and whose first step is verified. The parent is only read.
"""

import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from omegaconf import DictConfig

from scaffold.checkpoint.checkpointer import CheckpointManager, fall_back_to_sound
from scaffold.checkpoint.format import read_progress
from scaffold.config.changes import Changes, accepted_changes, asks_for_more, check_past_steps
from scaffold.config.check import OwnKeys
from scaffold.config.resolve import apply_pins, as_written, find_pins, pinned, timestamped_keys, typed_path
from scaffold.config.schema import UNLESS_SCHEDULER, alters_scores, alters_steps, on_resume
from scaffold.distributed import is_main
from scaffold.distributed.collectives import broadcast_object
from scaffold.errors import Mistake, listed
from scaffold.files import sync
from scaffold.folder.checkpoints import KEEP, MANIFEST
from scaffold.folder.folder import CONTENTS, RunFolder
from scaffold.formats import read_record
from scaffold.patterns import matches
from scaffold.runs.recorder import RunRecorder
from scaffold.runs.state import RunState
from scaffold.runs.verify import NEXT_STEP
from scaffold.seeding import draw_seed
from scaffold.training import Learner

INHERITED = ("import_paths", "choices", "pins", "timestamped")  # of status.json


def parent_folder(branch_from: Any) -> RunFolder:
    """The run that `branch_from` names, or whose checkpoint it names."""
    path = typed_path(branch_from)
    return RunFolder.existing(path.parents[1] if path.parent.name == "checkpoints" else path)


def has_own_launch(status: dict[str, Any]) -> bool:
    """Whether a run has begun. Until then, a branch holds nothing that copying its parent again would not give."""
    return len(status.get("launches", [])) > status.get("parent", {}).get("launches", 0)


@dataclass(frozen=True)
class Parent:
    """A run, at one of its checkpoints."""

    folder: RunFolder
    step: int
    best_step: int | None
    status: dict[str, Any]  # what the branch's status.json begins with

    @classmethod
    def find(cls, branch_from: Any) -> Self:
        """The checkpoint that `branch_from` names. A run folder stands for its latest."""
        folder = parent_folder(branch_from)
        path = typed_path(branch_from)
        progress = read_progress(folder.checkpoint("latest" if path == folder.path else path.name))
        step = progress["step"]
        theirs = folder.status_or_recovered()
        began_before = [number for number, launch in enumerate(theirs.get("launches", []), 1) if launch["step"] < step]
        if not began_before:
            raise Mistake(f"{folder.path / 'status.json'} has no launch that saved step {step}.")
        saved_by = progress.get("launch") or began_before[-1]
        status = {name: theirs[name] for name in INHERITED if name in theirs}
        status["salt"] = theirs.get("salt", theirs.get("id", ""))
        status["launches"] = theirs["launches"][:saved_by]
        status["parent"] = {"folder": str(folder.path), "id": theirs.get("id"), "step": step, "launches": saved_by}
        return cls(folder, step, progress["best"].get("step"), status)

    def config(self) -> dict[str, Any]:
        """The config under which the checkpoint was saved."""
        return self.folder.whole_config(self.status["parent"]["launches"])

    def copy_into(self, branch: RunFolder, status: dict[str, Any], with_best: bool) -> None:
        """Copy the checkpoint, the curves and the launches' records. The writers cut the curves back themselves."""
        branch.write_status(status | {"status": "running", "step": self.step, "metrics": {}, "best": {}})
        self._clear(branch)
        names = [*self._shared_names(), *(f"launches/{number + 1}" for number in range(len(status["launches"])))]
        for name in names:
            source = self.folder.path / name
            if source.is_dir():
                shutil.copytree(source, branch.path / name, ignore=shutil.ignore_patterns(".*.tmp"), dirs_exist_ok=True)
            elif source.exists():
                shutil.copyfile(source, branch.path / name)
        self._copy_checkpoint(self.step, branch)
        if with_best and self.best_step != self.step and self.best_step in self.folder.checkpoints.steps():
            self._copy_checkpoint(self.best_step, branch)

    def remove_from(self, branch: RunFolder) -> None:
        """Undo `copy_into`."""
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
            shutil.copytree(source, copy, ignore=shutil.ignore_patterns(KEEP, ".*.tmp"))
        except OSError as error:
            if (source / MANIFEST).exists():
                raise
            raise Mistake(f"{source} was pruned by its run while it was being copied; name a newer one.") from error
        if read_record(copy / NEXT_STEP).get("launch") != self.status["parent"]["launches"]:
            (copy / NEXT_STEP).unlink(missing_ok=True)  # It is from a launch that the branch has no record of.
        for path in copy.rglob("*"):
            sync(path)
        branch.checkpoints.commit(step)


@dataclass
class Continuation:
    """What rank 0 finds out, and tells the others."""

    seed: int
    status: dict[str, Any]
    changes: Changes  # in the config, since the last launch
    finished: bool  # with nothing more asked of it
    parent: Parent | None  # if this launch is the first of a branch


def inspect_folder(folder: RunFolder, config: DictConfig, own_keys: OwnKeys, origin: dict[str, Any]) -> Continuation:
    """Refuse a folder that this config may not continue. This pins the config's values, and sets an open seed."""
    if folder.holds_sweep():
        raise Mistake(f"{folder.path} holds a sweep; add -m, or choose another name.")
    status = folder.status_or_recovered()
    if "format" not in status and not folder.launch(1).exists():
        _check_nothing_in_the_way(folder, config)
    has_begun = has_own_launch(status) or ("parent" not in status and folder.checkpoints.folder.exists())
    parent = Parent.find(config.branch_from) if config.branch_from is not None and not has_begun else None
    if parent:
        status = parent.status
        stored = parent.config()
    else:
        stored = _last_config(folder, status) if has_begun else {}

    written = as_written(config)
    pins = find_pins({"now": written, "then": stored}, status.get("pins", {}) if stored else {})
    if pins:
        timestamped = sorted({*status.get("timestamped", []), *timestamped_keys(written)})
        status = status | {"pins": pins, "timestamped": timestamped}
        apply_pins(config, pins)
        stored = pinned(stored, pins)
    if config.seed is None or config.seed < 0:
        config.seed = stored["seed"] if stored else draw_seed()
    changes = accepted_changes(stored, config, own_keys, folder.path, starts_branch=bool(parent)) if stored else {}
    goes_past_early_end = status.get("loop_left_at") is not None and config.resume is not None
    return Continuation(
        seed=config.seed,
        status=_with_identity({"launches": []} | status | origin, folder),
        changes=changes,
        finished=status.get("status") == "finished" and not asks_for_more(changes) and not goes_past_early_end,
        parent=parent,
    )


def _check_nothing_in_the_way(folder: RunFolder, config: DictConfig) -> None:
    in_the_way = [name for name in CONTENTS if (folder.path / name).exists()]
    is_config_to_run = in_the_way == ["config.yaml"] and config.resume is not None
    if in_the_way and not is_config_to_run:
        raise Mistake(f"{folder.path} is no run folder, and a run would overwrite its {listed(in_the_way)}.")


def _last_config(folder: RunFolder, status: dict[str, Any]) -> dict[str, Any]:
    """The last launch's own copy, so that an edit of `config.yaml` counts as the change that it is."""
    last_launch = len(status.get("launches", []))
    return folder.whole_config(last_launch if folder.config(last_launch) else None)


def _with_identity(status: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """A new run gets an id, by which trackers know it. So does a copy: a folder with another path and inode."""
    place = {"path": str(folder.path.resolve()), "inode": folder.path.stat().st_ino}
    is_copy = all(status.get("place", place).get(name) != value for name, value in place.items())
    if "id" in status and not is_copy:
        return status | {"place": place}
    new_id = secrets.token_hex(8)
    return {"salt": status.get("id", new_id)} | status | {"id": new_id, "place": place}


def step_to_continue_after(recorder: RunRecorder, config: DictConfig) -> int:
    """That of the newest sound checkpoint, or 0 for a new run. Every rank must call it."""
    folder = recorder.folder
    step = fall_back_to_sound(folder.checkpoints, shared_disk=config.distributed.strategy == "fsdp")
    saved = recorder.status.get("saved")
    if saved and not step:
        raise Mistake(
            f"{folder.path} was saved at step {saved}, but has no checkpoint. To start over, choose another name."
        )
    return step


def restore(
    run_state: RunState, step: int, checkpoints: CheckpointManager, recorder: RunRecorder, config: DictConfig
) -> dict[str, Any]:
    """Load a step's checkpoint into the run, and return its state. Every rank must call it."""
    if run_state.train.steps < step:
        raise Mistake(f"steps={run_state.train.steps} is fewer than the {step} that this run has done.")
    state = checkpoints.read(step, run_state.task_state.weights())
    parent = recorder.status.get("parent", {})
    is_branch_point = step == parent.get("step")
    saved_by = parent["launches"] if is_branch_point else state["progress"].get("launch", 0)
    changed_keys = recorder.changed_keys_since(saved_by)
    if {"skip_steps", "freeze_until"} & set(changed_keys):
        earlier = broadcast_object(recorder.folder.whole_config(saved_by or 1) if is_main() else None)
        order = run_state.train.order
        check_past_steps(earlier, config, step, order.epoch_length if order else None)

    learners = run_state.task_state.task.parts(Learner)
    has_new_schedule = is_branch_point and any(on_resume(key) is UNLESS_SCHEDULER for key in changed_keys)
    if has_new_schedule:
        for name in learners.keys() & state["task"].keys():
            state["task"][name]["scheduler"] = None
    data_changed = any(matches(key, "data") for key in changed_keys)
    run_state.load_state_dict(state, follows_config(state, recorder, config), data_changed, is_branch_point)
    checkpoints.continue_from(step, state)
    if has_new_schedule:
        for learner in learners.values():
            learner.restart_schedule(step)

    progress = run_state.progress
    if is_branch_point:  # A branch that differs from its parent is ranked by its own scores.
        has_best = broadcast_object(progress.best_step in checkpoints.directory.steps())
        if not has_best or any(map(alters_scores, changed_keys)):
            progress.best = {}
            progress.stale = 0
    return state


def follows_config(state: dict[str, Any], recorder: RunRecorder, config: DictConfig) -> bool:
    """Whether a tensor that the task's constructor makes, and no step changes, is to follow a changed config.

    It may copy a setting. With `init_from` it may copy those weights, which only the first launch loads.
    """
    launch = state["progress"].get("launch", 0)
    has_changed = any(map(alters_scores, recorder.changed_keys_since(launch)))
    return config.init_from is None and (has_changed or recorder.processes_changed_since(launch))


def check_changes_are_used(recorder: RunRecorder, step: int, saved_by: int) -> None:
    """For a run that has no step left to do: refuse to label it with values that no step has used."""
    changed_keys = recorder.changed_keys_since(saved_by) if saved_by else recorder.changes
    if unused := [key for key in changed_keys if alters_steps(key) and key not in ("steps", "epochs")]:
        raise Mistake(
            f"No step is left to use {listed(unused)} as changed after step {step}. "
            "Lengthen the run too, or go back to an earlier checkpoint with branch_from=."
        )
