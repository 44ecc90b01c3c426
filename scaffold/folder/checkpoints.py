"""Stores a run's checkpoints: it names, commits, links and deletes them, and checks each against its manifest."""

import hashlib
import re
import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from scaffold.base.formats import FORMAT, check_format, read_record
from scaffold.errors import Mistake, comma_list
from scaffold.files import is_safe_name, strict_json, symlink, sync, write_text

KEEP = "keep"  # A checkpoint that holds a file of this name is a milestone, and is never pruned.
FROZEN = "frozen.pt"  # With `checkpoint.frozen=once`, this holds the tensors that the state's key `frozen` lists.
MANIFEST = "checkpoint.json"  # This lists the checkpoint's files with their checksums.
NEXT_STEP = "next_step.json"  # The next step's fingerprint is added after the commit, so the manifest leaves it out.
Checksums = dict[str, str]  # by a file's name in its checkpoint


@dataclass(frozen=True)
class CheckpointStore:
    """Manages a run's `checkpoints` folder. Only rank 0, which holds the run's lock, changes the folder."""

    folder: Path

    def path(self, step: int) -> Path:
        """Return the folder of a step's checkpoint."""
        return self.folder / f"step_{step:08d}"

    def staging_path(self, step: int) -> Path:
        """Return the folder in which a step's checkpoint is written before `commit`."""
        return self.folder / f".writing_{step:08d}"

    def steps(self) -> list[int]:
        """Return the steps of the committed checkpoints, oldest first."""
        steps = []
        for path in self.folder.glob("step_*"):
            match = re.fullmatch(r"step_(\d+)", path.name)
            if match:
                steps.append(int(match[1]))
        return sorted(steps)

    def find(self, which: str | int | None, best: int | None) -> Path:
        """Return the checkpoint that `which` names: "best", "latest", "step_00000600" or 600.

        `best` is the step of the best checkpoint, if there is one. `which=None` means the best, or else the latest.
        """
        steps = self.steps()
        if not steps:
            raise Mistake(f"{self.folder.parent} has no checkpoint.")
        if which is None:
            which = "latest" if best is None else "best"
        name = str(which)
        best_link = self.folder / "best"
        if name == "best" and best_link.is_symlink():  # In a live run, the link is updated before the status is.
            name = best_link.readlink().name

        step_by_alias = {"best": best, "latest": steps[-1]}
        number = str(step_by_alias.get(name, name.removeprefix("step_")))
        if not number.isdecimal() or int(number) not in steps:
            present = comma_list(map(str, steps), 20)
            raise Mistake(f"{self.folder.parent} has no checkpoint {name}; it has steps {present}.")
        return self.path(int(number))

    def set_aside(self, step: int, reason: str = "damaged") -> None:
        """Rename a checkpoint, so that the run ignores it but its files are not lost."""
        self.path(step).rename(self.folder / f"{reason}_{step:08d}_{secrets.token_hex(2)}")

    def commit(self, step: int) -> None:
        """Turn a fully written staging folder into a checkpoint, with one atomic rename."""
        self.staging_path(step).rename(self.path(step))
        sync(self.folder)

    def adopt(self, checkpoint: Path, step: int) -> None:
        """Move a complete checkpoint into this store, replacing any checkpoint of the same step."""
        self.folder.mkdir(exist_ok=True)
        self.delete(step)
        checkpoint.rename(self.path(step))

    def update_links(self, latest: int, best: int | None) -> None:
        """Point the links `latest` and `best` at these steps. Remove a link whose checkpoint does not exist."""
        self._update_link(self.folder / "latest", latest)
        self._update_link(self.folder / "best", best)
        sync(self.folder)

    def protect(self, step: int, reason: str) -> None:
        """Keep a checkpoint, if it exists, from ever being pruned."""
        if self.path(step).exists():
            write_text(self.path(step) / KEEP, reason + "\n")

    def prune(self, step: int) -> None:
        """Delete a checkpoint, unless it is a milestone."""
        if not (self.path(step) / KEEP).exists():
            self.delete(step)

    def delete(self, step: int) -> None:
        """Delete a checkpoint, if it exists."""
        if self.path(step).exists():
            self._delete(self.path(step))

    def clear_leftovers(self) -> None:
        """Delete the folders that a killed launch was still writing or deleting."""
        leftovers = [*self.folder.glob(".writing_*"), *self.folder.glob(".deleting_*")]
        for path in leftovers:
            shutil.rmtree(path, ignore_errors=True)

    def _update_link(self, link: Path, step: int | None) -> None:
        if link.is_dir() and not link.is_symlink():  # A copy of the run that followed links has left a real folder.
            self._delete(link)
        if step is None or not self.path(step).exists():
            link.unlink(missing_ok=True)
            return
        target = self.path(step).name
        try:
            symlink(target, link)
        except OSError:  # Windows and some mounts do not allow links, so a text file holds the name instead.
            write_text(link, target + "\n")

    def _delete(self, path: Path) -> None:
        # Rename first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
        renamed = path.rename(self.folder / f".deleting_{secrets.token_hex(4)}")
        shutil.rmtree(renamed, ignore_errors=True)


class Damaged(Mistake):
    """A checkpoint's files are not the ones that were written."""


def checksum(path: Path) -> str:
    """Return the SHA-256 of a file. It is needed because `torch.load` accepts tensor data with a flipped bit."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Path, checksums: Checksums) -> None:
    """Write a checkpoint's list of files and checksums."""
    manifest = {"format": FORMAT, "sha256": checksums}
    write_text(folder / MANIFEST, strict_json(manifest, indent=1) + "\n")


def read_checksums(folder: Path) -> Checksums:
    """Return the checksums in a checkpoint's manifest. Raise `Damaged` if the manifest is missing or invalid."""
    try:
        manifest = read_record(folder / MANIFEST)
    except Mistake as error:
        raise Damaged(str(error)) from error
    check_format(manifest, folder)
    checksums = manifest.get("sha256")
    if manifest.get("format") != FORMAT or not isinstance(checksums, dict) or "training.pt" not in checksums:
        raise Damaged(f"{folder} is damaged: {MANIFEST} is missing or incomplete.")
    if not all(map(is_safe_name, checksums)):
        raise Damaged(f"{folder} is damaged: {MANIFEST} names a file outside the checkpoint.")
    return checksums


def check_files(folder: Path, select: Callable[[list[str]], list[str]] = list) -> None:
    """Raise `Damaged` unless each file of a checkpoint, or each file that `select` picks, matches its checksum."""
    checksums = read_checksums(folder)
    for name in select(sorted(checksums)):
        path = file_of(folder, name)
        if not path.is_file():
            raise Damaged(f"{folder} is damaged: {name} is missing.")
        if checksum(path) != checksums[name]:
            raise Damaged(f"{folder} is damaged: {name} does not match its checksum.")


def weight_files(checksums: Checksums, ema: bool) -> list[str]:
    """Return the names of the files that are needed to read the model's weights, or the EMA's if there is one."""
    if "model.pt" not in checksums:  # The weights exist only as shards, mixed with the rest of the state.
        return sorted(checksums)
    names = ["model.pt"]
    if ema and "ema.pt" in checksums:
        names = ["ema.pt"]
    if FROZEN in checksums:
        names += [FROZEN, "training.pt"]  # training.pt says which tensors of frozen.pt are still current.
    return names


def file_of(checkpoint: Path, name: str) -> Path:
    """Return the path of a checkpoint's file. A mirror keeps the frozen weights beside its checkpoints."""
    path = checkpoint / name
    if name != FROZEN or path.exists():
        return path
    run_folder = checkpoint.parent.parent
    return run_folder / mirrored_name(0, FROZEN, read_checksums(checkpoint)[FROZEN])


def mirrored_name(step: int, name: str, file_hash: str = "") -> str:
    """Return the name that a checkpoint's file has in a mirror.

    A mirror has no hard links, so the checkpoints share their frozen weights through a file that is named by its hash.
    """
    if name == FROZEN:
        return f"checkpoints/frozen_{file_hash[:16]}.pt"
    return f"checkpoints/step_{step:08d}/{name}"


def step_in(name: str) -> int | None:
    """Return the step in a name such as `checkpoints/step_00000600/model.pt`, or None for any other name."""
    match = re.match(r"checkpoints/step_(\d+)/", name)
    if match is None:
        return None
    return int(match[1])


def copy_checkpoint(source: Path, target: Path, copy: Callable[[Path, Path], object]) -> Checksums:
    """Copy the files that the manifest lists, and the next step's fingerprint. Return the manifest's checksums."""
    checksums = read_checksums(source)
    names = list(checksums)
    if (source / NEXT_STEP).exists():
        names.append(NEXT_STEP)
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        copy(file_of(source, name), target / name)
    write_manifest(target, checksums)
    return checksums


def link_or_copy(source: Path, target: Path) -> None:
    """Make `target` a hard link to `source`, or a copy on a mount that has no hard links."""
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)
        sync(target)
