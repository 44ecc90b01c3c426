"""Start a branch: a new run that continues from a checkpoint of another run, its parent (`branch_from=`).

A branch begins as a copy of that checkpoint and of the records of the launches that led to it. Its first launch is
therefore an ordinary resume, whose config changes are recorded and whose first step is verified. The parent is only
read, and only until the branch has started. From then on, the parent may train further or be deleted.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from scaffold.base.formats import read_record
from scaffold.building.origins import check_source_has_finished
from scaffold.checkpoint.format import read_progress
from scaffold.config.resolve import absolute_address
from scaffold.config.schema import with_defaults
from scaffold.errors import Mistake
from scaffold.files import sync
from scaffold.folder.checkpoints import MANIFEST, NEXT_STEP, Damaged, copy_checkpoint
from scaffold.folder.download import fetch_checkpoint
from scaffold.folder.folder import CONTENTS, PARENT_CONFIG, RunFolder, open_run
from scaffold.folder.status import Status
from scaffold.folder.upgrade import parent_config_of_old_branch

log = logging.getLogger(__name__)


def has_started(folder: RunFolder, status: Status) -> bool:
    """Return whether the folder holds a run of its own. If so, a launch continues that run and reads no parent."""
    if status.own_launches:
        return True
    if status.parent is not None:  # The checkpoints are only copies of the parent's, and can be copied again.
        return False
    return folder.checkpoints.folder.exists()


def recorded_parent_config(folder: RunFolder, status: Status) -> dict[str, Any] | None:
    """Return the config that a branch's parent had when the branch started, or None if no branch has started here."""
    if status.parent is None or not has_started(folder, status):
        return None
    config = read_record(folder.path / PARENT_CONFIG)
    if not config:
        config = parent_config_of_old_branch(folder, status)
    return with_defaults(config)


@dataclass(frozen=True)
class Parent:
    """Describes the checkpoint that a new branch starts from, and copies it into the branch's folder."""

    folder: RunFolder
    step: int
    best_steps: list[int]  # the parent's best steps at the time of that checkpoint
    branch_status: Status  # the status that the branch begins with

    @classmethod
    def find(cls, branch_from: Any, stack: ExitStack) -> Self:
        """Find the checkpoint that `branch_from` names. A run folder stands for its latest checkpoint.

        A parent at a URL stays readable until `stack` is closed.
        """
        location = stack.enter_context(open_run(absolute_address(branch_from), "*"))
        folder, checkpoint_name = RunFolder.with_checkpoint(location)
        checkpoint = folder.checkpoint(checkpoint_name or "latest")
        check_source_has_finished("branch_from", checkpoint, absolute_address(branch_from))
        fetch_checkpoint(folder, checkpoint, ["training.pt"])
        progress = read_progress(checkpoint)
        step = progress["step"]
        status = folder.status_or_recovered()

        last_launch_before = 0
        for number, launch in enumerate(status.launches, 1):
            if launch.step < step:
                last_launch_before = number
        if not last_launch_before:
            raise Mistake(f"{folder.path / 'status.json'} has no launch that saved step {step}.")
        saved_by = progress["launch"] or last_launch_before
        branch_status = status.for_branch(folder.address, step, saved_by)
        return cls(folder, step, Status.of_progress(progress).best_steps, branch_status)

    @property
    def saved_by(self) -> int:
        """Return the number of the launch that saved the checkpoint, counted from 1."""
        return len(self.branch_status.launches)

    def config(self) -> dict[str, Any]:
        """Return the config with which the checkpoint was saved."""
        return self.folder.whole_config(self.saved_by)

    @contextmanager
    def copied_into(self, branch: RunFolder, status: Status, with_best: bool) -> Iterator[None]:
        """Copy the checkpoint and its records into the branch's folder. `with_best` copies the best checkpoint too.

        If the block raises a Mistake, the copy is removed again, because bad input must leave a folder untouched.
        """
        log.info("Branching from step %d of %s.", self.step, self.folder.address)
        try:
            self._copy_into(branch, status, with_best)
            yield
        except Mistake:
            self._remove_copies(branch)
            (branch.path / "status.json").unlink(missing_ok=True)
            raise

    def _copy_into(self, branch: RunFolder, status: Status, with_best: bool) -> None:
        try:
            branch.write_status(status.replace(status="running", step=self.step, metrics={}, best={}))
            self._remove_copies(branch)  # A launch that was killed here may have left some.
            self._copy_records(branch)
            self._copy_checkpoint(self.step, branch)
            for step in self.best_steps if with_best else ():
                if step != self.step and step in self.folder.checkpoints.steps():
                    self._copy_checkpoint(step, branch)
        except OSError as error:
            raise Mistake(f"Could not copy {self.folder.address} into {branch.path}: {error}") from error

    def _copy_records(self, branch: RunFolder) -> None:
        """Copy the logged metrics and the records of the launches. Each writer later drops what follows the step."""
        names = self._output_names()
        for number in range(1, self.saved_by + 1):
            names.append(f"launches/{number}")
        for name in names:
            _copy_files(self.folder.path / name, branch.path / name)
        shutil.copyfile(self.folder.path / "config.yaml", branch.path / PARENT_CONFIG)

    def _copy_checkpoint(self, step: int, branch: RunFolder) -> None:
        source = self.folder.checkpoints.path(step)
        target = branch.checkpoints.staging_path(step)
        try:
            fetch_checkpoint(self.folder, source)
            # With hard links, damage to a file of one run would reach the other run.
            copy_checkpoint(source, target, shutil.copyfile)
        except (OSError, Damaged) as error:
            if (source / MANIFEST).exists():
                raise
            raise Mistake(f"{source} was pruned by its run while it was being copied; name a newer one.") from error
        fingerprint = target / NEXT_STEP
        if read_record(fingerprint).get("launch") != self.saved_by:
            fingerprint.unlink(missing_ok=True)  # The branch has no record of the launch that wrote it.
        for path in target.rglob("*"):
            sync(path)
        branch.checkpoints.commit(step)

    def _remove_copies(self, branch: RunFolder) -> None:
        for name in (*self._output_names(), "launches", "checkpoints"):
            path = branch.path / name
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def _output_names(self) -> list[str]:
        """Return the files and folders that a branch inherits unchanged, including each writer's `save_dir`."""
        names = [name for name in CONTENTS if name not in ("config.yaml", "status.json", "checkpoints")]
        for writer in self.config()["writers"].values():
            save_dir = Path(str(writer.get("save_dir", ".")))
            is_subfolder = save_dir.parts and not save_dir.anchor and ".." not in save_dir.parts
            if is_subfolder:
                names.append(str(save_dir))
        return names


def _copy_files(source: Path, target: Path) -> None:
    """Copy a file or a folder, if it exists, without temporary files.

    `shutil.copytree` would copy the permissions of a read-only parent, and hide a full disk in its list of errors.
    """
    for file in (source, *source.rglob("*")):
        if file.is_file() and file.suffix != ".tmp":
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
