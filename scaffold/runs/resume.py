"""What a launch continues: nothing, its folder's own run, or a parent's checkpoint.

A branch begins as a copy of its parent, with the launches up to that checkpoint. So its first launch is a resume like
any other, whose changes are recorded and whose first step is verified. The parent is only read.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hydra.utils import get_object
from omegaconf import DictConfig

from scaffold.checkpoint.format import read_progress
from scaffold.config.changes import accepted_changes, asks_for_more
from scaffold.config.check import OwnKeys
from scaffold.config.resolve import as_written, find_pins, pinned, timestamped_keys, typed_path, with_pins
from scaffold.config.schema import FREE, UNLESS_SCHEDULER, WITH_RESUME, OnResume, alters_scores
from scaffold.distributed.collectives import world_size
from scaffold.errors import Mistake, listed
from scaffold.files import sync
from scaffold.folder.checkpoints import KEEP, MANIFEST, NEXT_STEP
from scaffold.folder.folder import CONTENTS, RunFolder
from scaffold.folder.status import History, Status
from scaffold.formats import read_record
from scaffold.seeding import draw_seed
from scaffold.training.optimizers import is_scheduler

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResumePlan:
    """What rank 0 finds in the folder, and tells the others. Finding it writes nothing."""

    seed: int
    status: Status
    history: History
    is_finished: bool  # with nothing more asked of it
    parent: "Parent | None"  # if this launch is the first of a branch

    @classmethod
    def find(cls, folder: RunFolder, config: DictConfig, own_keys: OwnKeys, origin: Status) -> Self:
        """Raises a Mistake if this config may not continue that folder. `origin` is what the config counts on."""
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
            parent = Parent.find(config.branch_from)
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
            starts_branch = parent is not None
            allowed = _allowed_changes(stored, config, starts_branch)
            changes = accepted_changes(stored, config, own_keys, folder.path, starts_branch, allowed)
        goes_past_early_end = status.loop_left_at is not None and config.resume is not None
        return cls(
            seed=config.seed,
            status=(status | origin).identified(folder.path),
            history=History(status.launches, changes, world_size()),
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
        log.info("Branching from step %d of %s.", self.parent.step, self.parent.folder.path)
        try:
            self.parent.copy_into(folder, self.status, with_best=not any(map(alters_scores, self.history.changes)))
            yield
        except Mistake:
            self.parent.remove_from(folder)
            raise


@dataclass(frozen=True)
class Parent:
    """A run, at one of its checkpoints."""

    folder: RunFolder
    step: int
    best_step: int | None
    status: Status  # what the branch's begins with

    @classmethod
    def find(cls, branch_from: Any) -> Self:
        """The checkpoint that `branch_from` names. A run folder stands for its latest."""
        folder = parent_folder(branch_from)
        path = typed_path(branch_from)
        progress = read_progress(folder.checkpoint("latest" if path == folder.path else path.name))
        step = progress["step"]
        theirs = folder.status_or_recovered()
        began_before = [number for number, launch in enumerate(theirs.launches, 1) if launch.step < step]
        if not began_before:
            raise Mistake(f"{folder.path / 'status.json'} has no launch that saved step {step}.")
        saved_by = progress["launch"] or began_before[-1]
        return cls(folder, step, progress["best"].get("step"), theirs.for_branch(folder.path, step, saved_by))

    def config(self) -> dict[str, Any]:
        """The config under which the checkpoint was saved."""
        return self.folder.whole_config(len(self.status.launches))

    def copy_into(self, branch: RunFolder, status: Status, with_best: bool) -> None:
        """Copy the checkpoint, the curves and the launches' records. The writers cut the curves back themselves."""
        branch.write_status(status.replace(status="running", step=self.step, metrics={}, best={}))
        self._clear(branch)
        for name in [*self._shared_names(), *(f"launches/{number + 1}" for number in range(len(status.launches)))]:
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
        if read_record(copy / NEXT_STEP).get("launch") != len(self.status.launches):
            (copy / NEXT_STEP).unlink(missing_ok=True)  # It is from a launch that the branch has no record of.
        for path in copy.rglob("*"):
            sync(path)
        branch.checkpoints.commit(step)


def parent_folder(branch_from: Any) -> RunFolder:
    """The run that `branch_from` names, or whose checkpoint it names."""
    path = typed_path(branch_from)
    return RunFolder.existing(path.parents[1] if path.parent.name == "checkpoints" else path)


def _allowed_changes(stored: dict[str, Any], config: DictConfig, starts_branch: bool) -> set[OnResume]:
    if config.resume is None and not starts_branch:
        return {FREE}
    schedules = (stored["schedule"]["_target_"], config.schedule._target_)
    if starts_branch or not any(is_scheduler(get_object(schedule)) for schedule in schedules):
        return {FREE, WITH_RESUME, UNLESS_SCHEDULER}
    return {FREE, WITH_RESUME}


def _check_nothing_in_the_way(folder: RunFolder, config: DictConfig) -> None:
    in_the_way = [name for name in CONTENTS if (folder.path / name).exists()]
    is_config_to_run = in_the_way == ["config.yaml"] and config.resume is not None
    if in_the_way and not is_config_to_run:
        raise Mistake(f"{folder.path} is no run folder, and a run would overwrite its {listed(in_the_way)}.")
