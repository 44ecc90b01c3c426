"""Tells which files belong to a run, on its disk and in its mirror. Another run may be named under it, as `a/decay`."""

import os
import re
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from scaffold.files import is_temporary
from scaffold.folder.checkpoints import MANIFEST
from scaffold.folder.download import OWNER

UPLOADING = ".uploading"  # The checkpoints that are being uploaded are hard-linked into this subfolder of the run.
FIRST_CONFIG = "launches/1/config.yaml"
# The status is sent last, and checkpoints one by one. The rest only has a meaning on one disk.
NOT_A_RECORD = re.compile(
    r"status\.json|mirror\.json|\.(lock|uploading|fetching|fetched|visible-\w+)"
    r"|checkpoints/(latest|best|(step|damaged|abandoned|\.writing|\.deleting)_[0-9a-f_]+)"
)


class Stat(NamedTuple):
    """Identifies the version of a file that has no checksum."""

    size: int
    modified_ns: int


class LocalFile(NamedTuple):
    """Describes a file to upload."""

    path: Path
    version: Any  # changes whenever the file does: a `Stat`, or a checksum


Files = dict[str, LocalFile]  # by name in the store


def records_of(run: Path) -> Files:
    """Return the run's files and the user's, except its checkpoints and its status."""
    return _files_below(run, run, ())


def additions_to(checkpoint: Path, listed: Iterable[str]) -> Files:
    """Return the files of a checkpoint that its manifest does not list, such as the next step's fingerprint."""
    return _files_below(checkpoint.parent.parent, checkpoint, {checkpoint / name for name in (*listed, MANIFEST)})


def other_runs_among(names: Iterable[str]) -> tuple[str, ...]:
    """Return the prefixes of the runs and the sweeps that lie below the top of a mirror's listing."""
    runs = set()
    sweeps = set()
    for name in names:
        if match := re.fullmatch(rf"(.+/)({OWNER}|{FIRST_CONFIG})", name):
            runs.add(match[1])
        elif name.endswith("/sweep.json"):
            sweeps.add(name.removesuffix("sweep.json"))
    return (*runs, *(sweep for sweep in sweeps if any(run.startswith(sweep) for run in runs)))


def _files_below(run: Path, top: Path, skipped: Container[Path]) -> Files:
    files: Files = {}
    try:
        entries = list(os.scandir(top))
    except FileNotFoundError:  # The run has just deleted the folder.
        return files
    for entry in entries:
        path = Path(entry.path)
        name = path.relative_to(run).as_posix()
        if path in skipped or entry.is_symlink() or is_temporary(name) or NOT_A_RECORD.fullmatch(name):
            continue
        if entry.is_dir() and not _holds_other_run(path):
            files |= _files_below(run, path, skipped)
        elif entry.is_file():
            try:
                stat = entry.stat()
            except FileNotFoundError:
                continue
            files[name] = LocalFile(path, Stat(stat.st_size, stat.st_mtime_ns))
    return files


def _holds_other_run(folder: Path) -> bool:
    if (folder / FIRST_CONFIG).exists():
        return True
    first_entries = ("sweep.json", "status.json", "launches", ".fetching")
    return (folder / ".lock").exists() and any((folder / name).exists() for name in first_entries)
