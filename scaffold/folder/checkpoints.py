"""The store of a run's checkpoints: their names, the commit, the links, deletion, and each one's manifest."""

import hashlib
import re
import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from scaffold.base.formats import FORMAT, check_format, read_record
from scaffold.base.remote import fetched
from scaffold.errors import Mistake, comma_list
from scaffold.files import strict_json, symlink, sync, write_text

KEEP = "keep"  # A checkpoint that holds a file of this name is never pruned.
FROZEN = "frozen.pt"  # with `checkpoint.frozen=once`: the tensors that the state's key `frozen` lists
MANIFEST = "checkpoint.json"
NEXT_STEP = "next_step.json"  # It is added after the commit, so the manifest leaves it out.
Checksums = dict[str, str]  # by a file's name in its checkpoint


@dataclass(frozen=True)
class CheckpointStore:
    """The `checkpoints` folder. Only rank 0, which holds the run's lock, changes it."""

    folder: Path

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step:08d}"

    def staging_path(self, step: int) -> Path:
        return self.folder / f".writing_{step:08d}"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step_(\d+)", path.name) for path in self.folder.glob("step_*"))
        return sorted(int(match[1]) for match in matches if match)

    def find(self, which: str | int | None, best: int | None) -> Path:
        """The checkpoint `best`, `latest`, `step_00000600` or 600. By default the best, or else the latest."""
        steps = self.steps()
        if not steps:
            raise Mistake(f"{self.folder.parent} has no checkpoint.")
        name = str(("latest" if best is None else "best") if which is None else which)
        if name == "best" and (self.folder / name).is_symlink():  # In a live run, the link is ahead of `best`.
            name = (self.folder / name).readlink().name
        number = str({"best": best, "latest": steps[-1]}.get(name, name.removeprefix("step_")))
        if not number.isdecimal() or int(number) not in steps:
            present = comma_list(map(str, steps), 20)
            raise Mistake(f"{self.folder.parent} has no checkpoint {name}; it has steps {present}.")
        return self.path(int(number))

    def set_aside(self, step: int, reason: str = "damaged") -> None:
        """Rename a checkpoint, so that it no longer counts but is not lost."""
        self.path(step).rename(self.folder / f"{reason}_{step:08d}_{secrets.token_hex(2)}")

    def commit(self, step: int) -> None:
        """Make a fully written checkpoint count, with one atomic rename."""
        self.staging_path(step).rename(self.path(step))
        sync(self.folder)

    def adopt(self, checkpoint: Path, step: int) -> None:
        """Move a whole checkpoint here, in the place of any that this step has."""
        self.folder.mkdir(exist_ok=True)
        if self.path(step).exists():
            self._delete(self.path(step))
        checkpoint.rename(self.path(step))

    def update_links(self, latest: int, best: int | None) -> None:
        for name, step in (("latest", latest), ("best", best)):
            link = self.folder / name
            if link.is_dir() and not link.is_symlink():  # A copy that followed the links has left a real folder.
                self._delete(link)
            if step is None or not self.path(step).exists():
                link.unlink(missing_ok=True)
                continue
            try:
                symlink(self.path(step).name, link)
            except OSError:  # Windows and some mounts refuse links, so a file that holds the name stands in.
                write_text(link, self.path(step).name + "\n")
        sync(self.folder)

    def prune(self, step: int) -> None:
        if self.path(step).exists() and not (self.path(step) / KEEP).exists():
            self._delete(self.path(step))

    def clear_leftovers(self) -> None:
        for path in (*self.folder.glob(".writing_*"), *self.folder.glob(".deleting_*")):
            shutil.rmtree(path, ignore_errors=True)

    def _delete(self, path: Path) -> None:
        # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
        doomed = path.rename(self.folder / f".deleting_{secrets.token_hex(4)}")
        shutil.rmtree(doomed, ignore_errors=True)


class Damaged(Mistake):
    """A checkpoint's files are not the ones that were written."""


def checksum(path: Path) -> str:
    """The SHA-256 of a file. `torch.load` itself accepts tensor data with a flipped bit."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Path, checksums: Checksums) -> None:
    write_text(folder / MANIFEST, strict_json({"format": FORMAT, "sha256": checksums}, indent=1) + "\n")


def read_checksums(folder: Path) -> Checksums:
    path = fetched(folder / MANIFEST)
    try:
        manifest = read_record(path)
    except Mistake as error:
        raise Damaged(str(error)) from error
    check_format(manifest, folder)
    checksums = manifest.get("sha256")
    if manifest.get("format") != FORMAT or not isinstance(checksums, dict) or "training.pt" not in checksums:
        raise Damaged(f"{folder} is damaged: {MANIFEST} is missing or incomplete.")
    return checksums


def check_files(folder: Path, select: Callable[[list[str]], list[str]] = list) -> None:
    """Raise `Damaged` unless each file of a checkpoint, or each that `select` picks, matches its checksum."""
    checksums = read_checksums(folder)
    for name in select(sorted(checksums)):
        if not (path := file_of(folder, name)).is_file():
            raise Damaged(f"{folder} is damaged: {name} is missing.")
        if checksum(path) != checksums[name]:
            raise Damaged(f"{folder} is damaged: {name} does not match its checksum.")


def file_of(checkpoint: Path, name: str) -> Path:
    """Where a checkpoint's file is. In a view of a URL, this fetches it."""
    if name == FROZEN and not fetched(checkpoint / name).exists():
        return fetched(checkpoint.parent.parent / mirrored_name(0, name, read_checksums(checkpoint)[name]))
    return fetched(checkpoint / name)


def mirrored_name(step: int, name: str, digest: str = "") -> str:
    """Of a checkpoint's file, within a mirror. That has no hard links, so frozen weights are named by their digest."""
    return f"checkpoints/frozen_{digest[:16]}.pt" if name == FROZEN else f"checkpoints/step_{step:08d}/{name}"


def step_in(name: str) -> int | None:
    """The step of the checkpoint that a name within a run folder leads into."""
    return int(match[1]) if (match := re.match(r"checkpoints/step_(\d+)/", name)) else None


def copy_checkpoint(source: Path, target: Path, copy: Callable[[Path, Path], object]) -> Checksums:
    """Copy the files that the manifest lists, and the fingerprint. Returns their checksums."""
    checksums = read_checksums(source)
    for name in [*checksums, *[NEXT_STEP] * fetched(source / NEXT_STEP).exists()]:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        copy(file_of(source, name), target / name)
    write_manifest(target, checksums)
    return checksums


def link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # Some mounts have no hard links.
        shutil.copyfile(source, target)
        sync(target)
