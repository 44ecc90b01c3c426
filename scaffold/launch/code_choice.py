"""Choose the code that a launch runs, as the key `code` says, and restart the script on recorded code if need be.

A launch begins on the files in the working tree. If it must run a record that differs from them, the process replaces
itself by the record's archive (`base/pinning.py`), with the same arguments and the same working directory.
"""

import atexit
import hashlib
import multiprocessing.spawn
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import NoReturn

from scaffold.base.imports import in_notebook
from scaffold.base.pinning import Pin, environment_to_run, is_started_by_archive, share
from scaffold.errors import Mistake, comma_list
from scaffold.folder.code import ARCHIVE, edited_files, load_code
from scaffold.folder.folder import RunFolder, open_run
from scaffold.mirror.mirror import mirror_url
from scaffold.records.code import (
    check_nothing_needed_is_missing,
    is_recorded_here,
    open_archive,
    snapshot_code,
    store_code,
)
from scaffold.records.earlier_code import is_from_earlier_release, with_current_library
from scaffold.records.sources import current_hashes, imported_files
from scaffold.reports.records import Record
from scaffold.writers.console import say

RESTARTS = "SCAFFOLD_RESTARTS"  # the environment variable that counts them
MOST_RESTARTS = 3  # one for an edit during the start, one for the record, and one for a rank that has other files
_temporary_folders: list[Path] = []


def count_launches(folder: Path) -> int:
    """Return how many launches a run, or all the jobs of a sweep, have recorded."""
    return sum(len(record.stored.launches) for record in _runs_in(folder))


def find_recorded_code(folder: Path, mirror: str | None, other_address: str | None, is_typed: bool) -> Path | None:
    """Return the `code/` folder that the run or sweep in `folder` continues with, or None if nothing is recorded.

    If `folder` has no launch yet, look in the mirror, and then at `other_address`, which is the URL in `resume=` or
    the parent in `branch_from=`. `is_typed` means that the user has asked for `code=recorded`.
    """
    found = _code_to_continue(folder, is_typed)
    if found is None and mirror:
        found = _code_at(mirror_url(mirror, folder), is_typed)
        if found is not None and not is_typed and not is_recorded_here(load_code(found)):
            found = None  # It may be another project's, which the job finds out.
    if found is None and other_address and is_typed:
        found = _code_at(other_address, is_typed)
    if found is not None and not is_typed and is_from_earlier_release(found):
        return None  # An earlier release recorded it, so the redone step decides.
    return found


def archive_to_run(pin: Pin, code_folder: Path | None) -> Path | None:
    """Return the archive to restart on, or None if this process has the code in `code_folder`, or there is none."""
    if code_folder is None:
        return None
    if is_from_earlier_release(code_folder):
        if is_started_by_archive():
            return None
        return temporary_archive(with_current_library(code_folder, pin))  # Only this library can continue the run now.

    recorded = open_archive(code_folder, pin.root)
    hashes = recorded.hashes()
    edited = edited_files(hashes, current_hashes(pin, hashes))
    if not edited:
        return None
    check_nothing_needed_is_missing(recorded, load_code(code_folder))
    if in_notebook() or not recorded.start["script"]:
        raise Mistake(
            f"{comma_list(edited)} changed since the run's last launch, and recorded code runs only as a script. "
            "Undo the edit, or launch with code=current."
        )
    say(f"Running the recorded code. The working tree differs from it in {comma_list(edited)}.", error=True)
    return code_folder / ARCHIVE


def restart_on(archive: Path, pin: Pin) -> NoReturn:
    """Replace this process by one that runs the archive's script on the archive's files."""
    count = int(os.environ.get(RESTARTS, 0)) if is_started_by_archive() else 0
    if count >= MOST_RESTARTS:
        raise Mistake("The runs that this script launches have different recorded code. Resume them one by one.")
    environment = environment_to_run(str(archive.absolute()), pin.root, sys.orig_argv, map(str, _temporary_folders))
    environment[RESTARTS] = str(count + 1)
    command = multiprocessing.spawn.get_command_line()
    interpreter = [sys.executable, *command[1 : command.index("-c")]]  # with options such as -O
    if getattr(sys.stdout, "write_through", False):
        interpreter.append("-u")
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(sys.executable, [*interpreter, str(archive), *sys.argv[1:]], environment)


def restart_if_edited_during_start(pin: Pin) -> None:
    """Restart if a file was saved after Python had started, since the pin may then differ from what it imported."""
    started = _start_time()
    for path in map(Path, imported_files()):
        if path.exists() and started < path.stat().st_mtime < time.time():
            restart_on(temporary_archive(pin), pin)


def store_for_sweep(pin: Pin, sweep_folder: Path) -> None:
    """Store the code that a sweep's jobs run. Jobs that an earlier launch has left in a queue keep theirs."""
    code = snapshot_code(pin)
    version = hashlib.sha256(repr(sorted(code.items())).encode()).hexdigest()[:12]
    folder = sweep_folder / ".code" / version
    if (folder / ARCHIVE).exists():
        share(pin, str(folder / ARCHIVE))
    else:
        store_code(code, pin, folder)


def temporary_archive(pin: Pin) -> Path:
    """Store a pin outside any run folder."""
    folder = temporary_code_folder()
    store_code(snapshot_code(pin), pin, folder)
    return folder / ARCHIVE


def temporary_code_folder() -> Path:
    """Return a path for a `code/` folder. This process removes it at its exit, or else the one that replaces it."""
    folder = Path(tempfile.mkdtemp(prefix="scaffold-code-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    _temporary_folders.append(folder)
    return folder / "code"


def _runs_in(folder: Path) -> list[Record]:
    paths = [folder]
    if RunFolder(folder).holds_sweep():
        paths = [status.parent for status in folder.glob("*/status.json")]
    records = [Record.read(RunFolder(path)) for path in paths if RunFolder(path).holds_run()]
    for record in records:
        if record.status == "damaged":
            record.stored = record.folder.status_or_recovered()
    return records


def _code_to_continue(folder: Path, is_typed: bool) -> Path | None:
    """Return the code of the latest launch. In a sweep, `code=recorded` is meant for the jobs that are under way."""
    runs = [record for record in _runs_in(folder) if record.stored.launches]
    under_way = [record for record in runs if record.status != "finished" and record.stored.saved]
    if is_typed and under_way:
        runs = under_way
    if not runs:
        return None
    latest = max(runs, key=lambda record: (record.stored.launches[-1].time, record.stored.updated))
    return latest.folder.path / latest.stored.latest_code


def _code_at(address: str, is_typed: bool) -> Path | None:
    try:
        with open_run(address, "code") as location:
            run = RunFolder.of_checkpoint(location.path) or location
            found = _code_to_continue(run.path, is_typed)
            if found is None or location.download is None:
                return found
            return Path(shutil.copytree(found, temporary_code_folder()))
    except Mistake:  # The mirror may hold nothing yet. If it is broken, the job reports that.
        return None


def _start_time() -> float:
    """Return the `time.time()` at which this process started. Except on Linux, it may be a little later than that."""
    if sys.platform != "linux":
        return time.time() - time.process_time()
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age + 0.02  # The ticks are coarse, and Python reads no file of the user's that early.
