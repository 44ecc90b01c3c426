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
from pathlib import Path
from typing import Any, Self

from omegaconf import DictConfig, OmegaConf

from scaffold.base.formats import read_record
from scaffold.checkpoint.format import read_progress
from scaffold.config.changes import accepted_changes, asks_for_more
from scaffold.config.check import OwnKeys
from scaffold.config.resolve import as_written, find_pins, pinned, timestamped_keys, typed_address, with_pins
from scaffold.config.schema import FREE, UNLESS_SCHEDULER, WITH_RESUME, OnResume, affects_metrics
from scaffold.distributed.collectives import world_size
from scaffold.errors import Mistake, comma_list
from scaffold.files import sync
from scaffold.folder.checkpoints import MANIFEST, NEXT_STEP, Damaged, copy_checkpoint
from scaffold.folder.folder import CONTENTS, PARENT_CONFIG, RunFolder, open_run
from scaffold.folder.status import History, Status
from scaffold.seeding import draw_seed
from scaffold.training.rates import is_scheduler

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResumePlan:
    """What rank 0 finds in the folder, and tells the others. LossReduction it writes nothing."""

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
                self.parent.copy_into(
                    folder, self.status, with_best=not any(map(affects_metrics, self.history.changes))
                )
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
        folder, which = RunFolder.with_checkpoint(stack.enter_context(open_run(typed_address(branch_from), "*")))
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
        raise Mistake(f"{folder.path} is no run folder, and a run would overwrite its {comma_list(in_the_way)}.")
