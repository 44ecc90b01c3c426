"""Recognize a launch that no person typed: a job that Slurm has requeued, or workers that torchrun has restarted.

Such a launch shares only the disk with its first start. So the first start leaves a note of its folder in a file,
which a restart finds before it reads any config, since the config files may have been edited too.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from scaffold.files import write_text
from scaffold.launch.job_names import short_hash

REFUSED = -1  # The first start ended with bad input. A restart must say so again, and not run other code instead.


class FirstStart(NamedTuple):
    """What a restarted launch knows of its first start."""

    folder: Path  # of the run or the sweep
    launches_before: int  # how many launches that folder had recorded by then, or REFUSED


def is_restart() -> bool:
    """Return whether Slurm or torchrun says that it has started this command before."""
    return _is_requeued() or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def find_first_start(overrides: list[str]) -> FirstStart | None:
    """Return the note that an earlier start of this very launch has left, if there was one."""
    notes = [_torchrun_note(overrides)]  # torchrun does not count the restarts for a node that joins or leaves.
    if _is_requeued():
        notes.append(_slurm_note(overrides))
    for note in filter(None, notes):
        with suppress(OSError, ValueError):
            folder, _, launches = note.read_text(encoding="utf-8").partition("\n")
            return FirstStart(Path(folder).absolute(), int(launches or 0))
    return None


def has_place_for_note() -> bool:
    """Return whether this process runs under Slurm or torchrun."""
    return any((_slurm_note([]), _torchrun_note([])))


def note_first_start(overrides: list[str], start: FirstStart, is_main: bool) -> None:
    """Leave the note that `find_first_start` reads. Without the right to write it, a restart goes by the config."""
    notes = [_torchrun_note(overrides)]
    if is_main:
        notes.append(_slurm_note(overrides))
    for note in filter(None, notes):
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            write_text(note, f"{start.folder}\n{start.launches_before}")


def _is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def _slurm_note(overrides: list[str]) -> Path | None:
    if "SLURM_JOB_ID" not in os.environ:
        return None
    return Path("outputs", ".slurm", f"{os.environ['SLURM_JOB_ID']}-{_command_hash(overrides)}")


def _torchrun_note(overrides: list[str]) -> Path | None:
    """Return a file in the log folder of this node's torchrun, which has ATTEMPT/LOCAL_RANK/error.json below it."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if error_file.name != "error.json" or len(error_file.parents) < 3:
        return None
    return error_file.parents[2] / f"scaffold-{error_file.parent.name}-{_command_hash(overrides)}"


def _command_hash(overrides: list[str]) -> str:
    """Tell apart the launches of one job. A script may call `launch` several times, with lists of overrides."""
    typed = sys.orig_argv[-len(sys.argv) :]  # Unlike `sys.argv`, this stays the same when recorded code is run.
    return short_hash([*typed, *(override for override in overrides if override not in typed)])
