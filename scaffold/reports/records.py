"""Find run folders, read each into a `Record`, and number the versions of the code that the runs used."""

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from scaffold.base.formats import flatten, read_record
from scaffold.base.secrecy import masked_by_format, masked_value
from scaffold.config.monitor import mode_from_name
from scaffold.errors import Mistake
from scaffold.folder.code import Code, describe_drift, git_records, hashes_of, load_code
from scaffold.folder.folder import FETCHING, RunFolder
from scaffold.folder.status import Status

STATES = ("running", "finished", "left early", "interrupted", "dropped", "killed", "failed", "damaged")
MAX_DESCRIBED_VERSIONS = 10
KILLED = "killed without a chance to save, as by SIGKILL, a lack of memory or a lost machine"


@dataclass
class Record:
    """A record holds one run's config and status, as read from its folder."""

    folder: RunFolder
    status: str = "damaged"  # as in status.json, or "dropped". A killed run is "interrupted" instead of "running".
    error: str = ""
    config: dict[str, Any] = field(default_factory=dict)  # by dotted key
    stored: Status = field(default_factory=Status)  # the contents of status.json

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """Read a run folder. If it cannot be read, the record's status is "damaged" and its `error` says why."""
        try:
            in_use = folder.in_use()  # Ask this first, so that a run that ends in the meantime does not look killed.
            config = flatten(folder.config())
            stored = folder.status()
            stored.check_complete()
            if not config:
                raise Mistake("config.yaml is missing.")
            config = with_effective_defaults(config)
        except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
            return cls(folder, error=str(error))
        # The step is written only every few seconds, so the last checkpoint may be ahead of it.
        stored = stored.replace(step=max(stored.step, stored.saved))
        is_killed = stored.status == "running" and not in_use
        if (is_killed or stored.status == "interrupted") and _is_dropped(folder, stored.step):
            return cls(folder, "dropped", "", config, stored)
        if is_killed:
            return cls(folder, "interrupted", KILLED, config, stored)
        return cls(folder, stored.status, masked_by_format(stored.error), config, stored)

    @property
    def state(self) -> str:
        """Return one of STATES: the status, with "killed" for a killed run and "left early" after a `break`."""
        if self.status == "finished" and self.stored.loop_left_at is not None:
            return "left early"
        if self.error == KILLED:
            return "killed"
        return self.status

    @property
    def step(self) -> int | None:
        """Return the number of steps done, or None if the folder is damaged."""
        if self.status == "damaged":
            return None
        return self.stored.step

    def batch_sizes(self) -> list[list[int]]:
        """Return a [first step, batch size] pair for each stage of the run. The list is empty for a batch sampler."""
        for launch in self.stored.launches:
            if "sizes" in vars(launch):
                return self.stored.sizes
        # Earlier releases recorded no sizes, because the batch size could not change during a run.
        return [[1, int(self.config["batch.size"])]]

    def last_sign_of_life(self) -> float | None:
        """Return when the run last wrote its status, as a `time.time()` value."""
        if self.stored.updated:
            return self.stored.updated
        path = self.folder.path / "status.json"  # Earlier releases did not record the time in this file.
        if path.exists():
            return path.stat().st_mtime
        return None

    def seconds_left(self) -> float | None:
        """Estimate the time until a running run ends, from the speed of its current launch so far."""
        stored = self.stored
        if self.status != "running" or not stored.updated:
            return None
        launch = stored.launches[-1]
        steps_done = stored.step - launch.step
        if steps_done <= 0:
            return None
        started = datetime.fromisoformat(launch.time).timestamp()
        seconds_per_step = (stored.updated - started) / steps_done
        steps_left = stored.steps - stored.step
        return round(seconds_per_step * steps_left, 1)

    @property
    def code_folders(self) -> dict[Path, str]:
        """Return the `code/` folders of the run's own launches, each with the time at which it was first used."""
        first_used: dict[Path, str] = {}
        for launch in self.stored.own_launches:
            first_used.setdefault(self.folder.path / launch.code, launch.time)
        return first_used

    def value(self, key: str) -> Any:
        """Return the option chosen for a config group, or the value of a dotted config key."""
        return self.stored.choices.get(key, self.config.get(key))

    def shown(self, key: str) -> Any:
        """Return `value(key)` with any secret masked."""
        return masked_value(key, self.value(key))

    def results(self) -> dict[str, Any]:
        """Return the latest metrics, and the metrics of the best step with the prefix `best/`."""
        results = dict(self.stored.metrics)
        for name, value in self.stored.best.items():
            results[f"best/{name}"] = value
        return results


def _is_dropped(job: RunFolder, step: int) -> bool:
    """Return whether the halving of the job's sweep has dropped it, and it has not been continued since."""
    sweep_file = job.path.parent / "sweep.json"
    with suppress(Mistake, AttributeError, OSError):
        status = sweep_file.stat()
        version = status.st_ino, status.st_mtime_ns, status.st_size
        return _dropped_jobs(sweep_file, version).get(job.path.name) == step
    return False


@functools.lru_cache(maxsize=1)
def _dropped_jobs(sweep_file: Path, _version: tuple[int, ...]) -> Any:
    """Read a sweep's file once for all its jobs, since its size grows with their number."""
    return read_record(sweep_file).get("dropped", {})


def with_effective_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Return a flat config in which a default that has changed between releases counts only if it has an effect."""
    mode = config["monitor.mode"] or mode_from_name(config["monitor.metric"])
    warms_up = bool(config["ema"] and config["ema_warmup"])
    return config | {"monitor.mode": mode, "ema_warmup": warms_up}


def find_runs(roots: Iterable[Path]) -> list[Record]:
    """Read every run in or below these folders. A run that is reached by several paths is read once."""
    folders = {}
    for root in roots:
        for folder in _run_folders(root):
            folders[folder.path.resolve()] = folder
    return [Record.read(folder) for folder in folders.values()]


def differing_keys(records: list[Record]) -> list[str]:
    """Return the config keys, other than `name`, whose values are not the same in all of these runs."""
    configs = [record.config for record in records if record.config]
    all_keys: dict[str, Any] = {}
    for config in configs:
        all_keys |= config
    all_keys.pop("name", None)

    differing = []
    for key in all_keys:
        first_value = configs[0].get(key)
        if any(config.get(key) != first_value for config in configs):
            differing.append(key)
    return differing


def _run_folders(root: Path) -> Iterator[RunFolder]:
    """Yield the run folders in or below `root`. If `root` is a checkpoint, yield the run that it belongs to."""
    run_of_checkpoint = RunFolder.of_checkpoint(root)
    if run_of_checkpoint:
        root = run_of_checkpoint.path
    if not root.is_dir():
        raise Mistake(f"There is no folder {root}.")
    errors: list[OSError] = []
    for parent, subfolders, files in os.walk(root, onerror=errors.append):
        if _looks_like_run(files):
            subfolders.clear()
            yield RunFolder(Path(parent))
        else:
            subfolders[:] = sorted(set(subfolders) - {FETCHING})
    for error in errors:
        print(f"Cannot read {error.filename}: {error.strerror}.", file=sys.stderr)


def _looks_like_run(files: list[str]) -> bool:
    """Return whether a folder with these files is a run, even one that has lost its status.json."""
    if "status.json" in files:
        return True
    return "config.yaml" in files and (".lock" in files or "env.txt" in files)


class CodeVersions:
    """This class numbers each distinct state of the code and the packages, from 1, in the order of the launches."""

    def __init__(self) -> None:
        self.versions: list[Code] = []
        self._numbers: dict[Path, int] = {}  # by `code/` folder
        # By their git records, the versions' numbers, each with the hashes of the files inside the project.
        self._candidates: dict[frozenset[Any], list[tuple[int, dict[str, str]]]] = {}

    def add(self, records: list[Record]) -> None:
        """Give a number to each `code/` folder of these runs that has none yet."""
        first_used: dict[Path, str] = {}
        for record in records:
            first_used |= record.code_folders
        new_folders = first_used.keys() - self._numbers.keys()
        for folder in sorted(new_folders, key=lambda folder: (first_used[folder], folder)):
            code = load_code(folder)
            if code:
                self._numbers[folder] = self._number_of(code)

    def column(self, records: list[Record]) -> dict[str, str]:
        """Return a table cell such as {"code": "1, 2"} with the versions that these runs used.

        Return {} if all the runs added so far used the same version, so that the table has no such column.
        """
        if len(self.versions) < 2:
            return {}
        numbers = set()
        for record in records:
            for folder in record.code_folders:
                if folder in self._numbers:
                    numbers.add(self._numbers[folder])
        return {"code": ", ".join(map(str, sorted(numbers)))}

    def warning(self) -> str:
        """Return a message that says how each version differs from the one before, or "" if there is only one."""
        if len(self.versions) < 2:
            return ""
        sentences = ["The code changed between the jobs, as the column `code` shows."]
        for number, (old, new) in enumerate(pairwise(self.versions[:MAX_DESCRIBED_VERSIONS]), start=2):
            changes = "; ".join(describe_drift(old, new))
            sentences.append(f"Version {number} differs from the one before in {changes}.")
        if len(self.versions) > MAX_DESCRIBED_VERSIONS:
            sentences.append(f"There are {len(self.versions)} versions. `scaffold diff` compares any two runs.")
        return " ".join(sentences)

    def _number_of(self, code: Code) -> int:
        """Return the number of this version of the code, and add the version if it is new."""
        hashes = hashes_of(code)
        candidates = self._candidates.setdefault(frozenset(git_records(code).items()), [])
        for number, known_hashes in candidates:
            if known_hashes.items() <= hashes.items() and not describe_drift(self.versions[number - 1], code):
                return number
        self.versions.append(code)
        in_project = {name: file_hash for name, file_hash in hashes.items() if not Path(name).anchor}
        candidates.append((len(self.versions), in_project))
        return len(self.versions)
