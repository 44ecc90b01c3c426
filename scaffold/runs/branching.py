"""`branch_from`: a new folder begins as a copy of another run, as that was at one of its checkpoints.

The copy has the parent's launches up to that checkpoint. So the branch's first launch is a resume like any other,
whose changes are recorded and whose first step is verified. The parent is only read.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from scaffold.checkpoint import storage
from scaffold.checkpoint.directory import KEEP
from scaffold.checkpoint.manifest import MANIFEST
from scaffold.config.hydra_values import typed_path
from scaffold.errors import Mistake
from scaffold.files import sync
from scaffold.formats import read_record
from scaffold.runs.folder import CONTENTS, RunFolder
from scaffold.runs.verification import NEXT_STEP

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
        progress = storage.read_progress(folder.checkpoint("latest" if path == folder.path else path.name))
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
