"""Opens a run folder and reads its files. Reading runs no code, resolves no interpolation and imports no torch."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scaffold.base.formats import read_record
from scaffold.base.remote import Download, Location, Remote, is_url
from scaffold.config.schema import BUILT_SECTIONS, SECTIONS_WITH_TARGET, with_defaults
from scaffold.errors import Mistake, comma_list
from scaffold.files import is_locked, locked, strict_json, write_text
from scaffold.folder.checkpoints import CheckpointStore
from scaffold.folder.download import OWNER, fetch_records
from scaffold.folder.status import Status

# A run writes these files and folders at the top of its folder.
CONTENTS = [
    "config.yaml",
    "status.json",
    "env.txt",
    "code",
    "metrics.jsonl",
    "tensorboard",
    "images",
    "text",
    "checkpoints",
]
LAUNCH_RECORD = "launch.json"  # Each launch's folder has one.
PARENT_CONFIG = "launches/parent.yaml"  # In a branch, this is the config that its overrides were applied to.
FETCHING = ".fetching"  # A mirror is downloaded into this subfolder before it replaces the run's files.


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keep other launches out of a folder. If nothing else gets written there, remove the lock file at the end."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder / ".lock"))
        except BlockingIOError:
            raise Mistake(f"{folder} is in use by another launch; wait for it, or choose another name.") from None
        except OSError as error:
            raise Mistake(f"Cannot write in {folder}: {error.strerror}.") from error
        try:
            yield
        finally:
            has_only_lock_file = len(list(folder.iterdir())) == 1
            if has_only_lock_file:
                stack.close()
                (folder / ".lock").unlink(missing_ok=True)


@contextmanager
def open_run(address: str | Path, *needs: str) -> Iterator[Location]:
    """Yield the local location of a path or URL, which may name a run, a checkpoint, a folder of runs or a file.

    For a URL, each run's status and config, and the files and folders that `needs` names, are first downloaded into a
    scratch folder that lasts until the block ends. Checkpoints are not: call `fetch_checkpoint` before reading one.
    """
    if not is_url(address):
        yield Location(Path(address).expanduser())
        return
    url = str(address).rstrip("/")
    with tempfile.TemporaryDirectory(prefix="scaffold-") as scratch:
        download = _start_download(url, Path(scratch))
        if not download.sizes:
            raise Mistake(f"There is nothing at {address}")
        with download:
            fetch_records(download, *needs)
            relative_path = url.removeprefix(download.url).lstrip("/")
            yield Location(download.path / relative_path, download)


def _start_download(url: str, scratch: Path) -> Download:
    """List the files at a URL. If it leads into a run's checkpoints, list the whole run, whose records are needed."""

    def download_of(root: str) -> Download:
        folder_name = root.rpartition("/")[2] or "root"
        return Download(Remote(root), scratch / folder_name)

    match = re.fullmatch(r"(?P<run>.*?)/checkpoints/[^/]+(/[^/]+)?", url)
    if match:
        download = download_of(match["run"])
        if "status.json" in download.sizes:  # Other programs have folders named `checkpoints` too.
            return download
    return download_of(url)


@dataclass(frozen=True)
class RunFolder(Location):
    """Reads the files of the run at `path`. `RunFolder(path)` checks nothing, so the folder may hold no run yet."""

    @classmethod
    def existing(cls, location: Location) -> "RunFolder":
        """Return the run at a location from `open_run`. Raise a Mistake for anything else, even a checkpoint."""
        run, checkpoint = cls.with_checkpoint(location)
        if checkpoint:
            raise Mistake(
                f"{location.path} is a checkpoint. Name its run, {run.path}, or go on from it with branch_from=."
            )
        return run

    @classmethod
    def with_checkpoint(cls, location: Location) -> "tuple[RunFolder, str | None]":
        """Return the run at a location from `open_run`, and the checkpoint's name if the location is a checkpoint."""
        path = location.path.absolute()
        enclosing = cls.of_checkpoint(path)
        if enclosing:
            return cls(enclosing.path, location.download), path.name
        run = cls(path, location.download)
        if run.holds_run():
            return run, None

        if path.is_file():
            hint = "to start from a file's weights, use init_from="
        elif run.holds_sweep():
            hint = "it is a sweep, so name one of its jobs"
        else:
            hint = "it has no config.yaml"
        raise Mistake(f"{location.path} is not a run folder: {hint}.")

    @classmethod
    def of_checkpoint(cls, checkpoint: Path) -> "RunFolder | None":
        """Return the run that a checkpoint belongs to, or None if the path is not a checkpoint of a run."""
        run = cls(checkpoint.parent.parent)
        if checkpoint.parent.name == "checkpoints" and run.holds_run():
            return run
        return None

    def size(self) -> int:
        """Return the folder's size in bytes. Hard links to one file count once."""
        if self.download is not None:
            return self.download.size_of(self.path)
        size_by_inode = {}
        for parent, _, names in os.walk(self.path):
            for name in names:
                try:
                    stat = os.lstat(f"{parent}/{name}")
                except OSError:  # A live run may have deleted the file.
                    continue
                size_by_inode[stat.st_ino] = stat.st_size
        return sum(size_by_inode.values())

    def holds_run(self) -> bool:
        """Return whether the folder holds a single run."""
        return (self.path / "config.yaml").exists()

    def holds_sweep(self) -> bool:
        """Return whether the folder holds a sweep."""
        return (self.path / "sweep.json").exists()

    def in_use(self) -> bool:
        """Return whether a launch may be writing here. A mirror has no lock, so for a mirror this is always true."""
        return is_locked(self.path / ".lock") or (self.path / OWNER).exists()

    def config(self, launch: int | None = None) -> dict[str, Any]:
        """Return the current config, or a launch's, or {} if there is none. Keys that it lacks get their defaults."""
        config = read_record(self._config_path(launch))
        if not config:
            return {}
        return with_defaults(config)

    def whole_config(self, launch: int | None = None) -> dict[str, Any]:
        """Return `config(launch)`, but raise a Mistake that names the file if it is missing or lacks a section."""
        config = self.config(launch)
        _check_stored_config(config, self._config_path(launch))
        return config

    def status(self) -> Status:
        """Return the content of `status.json`, or an empty status if there is no such file."""
        path = self.path / "status.json"
        return Status.from_record(read_record(path), path)

    def status_or_recovered(self) -> Status:
        """Return the status. If a run with checkpoints has lost `status.json`, rebuild it from `launches/`."""
        status = self.status()
        if status.is_written or not self.checkpoints.steps():
            return status
        status = Status()
        number = 1
        while self._config_path(number).exists():
            code = "code"
            if (self.launch(number) / "code").exists():
                code = f"launches/{number}/code"
            path = self.launch(number) / LAUNCH_RECORD
            status = Status.from_launch_record(read_record(path), path, status, code)
            number += 1
        return status

    def write_status(self, status: Status) -> None:
        """Replace `status.json` atomically."""
        write_text(self.path / "status.json", strict_json(status.record(), indent=1) + "\n")

    def launch(self, number: int) -> Path:
        """Return the folder that keeps a launch's config and environment. Launches are counted from 1."""
        return self.path / "launches" / str(number)

    @property
    def checkpoints(self) -> CheckpointStore:
        """Return the store of this run's checkpoints."""
        return CheckpointStore(self.path / "checkpoints")

    def checkpoint(self, which: str | int | None = None) -> Path:
        """Return the path of the checkpoint "best", "latest" or a step. The default is the best, or else the latest."""
        return self.checkpoints.find(which, best=self.status().best.get("step"))

    def logged_rows(self) -> Iterator[tuple[int, dict[str, float | None]]]:
        """Yield the step and the metrics of each line of `metrics.jsonl`. A non-finite value is None."""
        path = self.path / "metrics.jsonl"
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):  # The line is still being written.
                    return
                try:
                    row = json.loads(line)
                    step = int(row.pop("step"))
                    for name, value in row.items():
                        if value is not None:
                            row[name] = float(value)
                except (ValueError, TypeError, KeyError, AttributeError):
                    raise Mistake(f"{path} is damaged in line {number}.") from None
                yield step, row

    def curves(self) -> dict[str, dict[int, float | None]]:
        """Return every logged value, by metric name and then by step."""
        curves: dict[str, dict[int, float | None]] = {}
        for step, values in self.logged_rows():
            for name, value in values.items():
                curves.setdefault(name, {})[step] = value
        return dict(sorted(curves.items()))

    def _config_path(self, launch: int | None) -> Path:
        if launch is None:
            return self.path / "config.yaml"
        return self.launch(launch) / "config.yaml"


def _check_stored_config(config: dict[str, Any], path: Path) -> None:
    if not config:
        raise Mistake(f"{path} is missing.")
    invalid = [section for section in BUILT_SECTIONS if not isinstance(config.get(section), dict)]
    for section in SECTIONS_WITH_TARGET:
        if section not in invalid and "_target_" not in config[section]:
            invalid.append(section)
    if invalid:
        raise Mistake(
            f"{path} is damaged, in {comma_list(invalid)}. Each folder in launches/ has a copy of its config."
        )
