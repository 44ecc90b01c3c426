"""LossReduction run folders, reading each into a record, and telling apart the versions of the code that they ran."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from scaffold.base.formats import flatten
from scaffold.base.secrecy import masked_by_form, masked_value
from scaffold.errors import Mistake
from scaffold.folder.folder import FETCHING, Code, RunFolder, describe_drift, load_code
from scaffold.folder.status import Status

STATES = ("running", "finished", "left early", "interrupted", "killed", "failed", "damaged")
KILLED = "killed without a chance to save, as by SIGKILL, a lack of memory or a lost machine"


@dataclass
class Record:
    folder: RunFolder
    status: str = "damaged"  # as stored, but a run that was killed is "interrupted"
    error: str = ""
    config: dict[str, Any] = field(default_factory=dict)  # by dotted key
    stored: Status = field(default_factory=Status)

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """A folder's record. One that cannot be read has the status "damaged", and the reason as its `error`."""
        try:
            in_use = folder.in_use()  # asked first, so that a run that ends meanwhile does not look killed
            config = flatten(folder.config())
            stored = folder.status()
            stored.check_complete()
            if not config:
                raise Mistake("config.yaml is missing.")
        except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
            return cls(folder, error=str(error))
        stored = stored.replace(step=max(stored.step, stored.saved))  # The step is noted only every few seconds.
        if stored.status == "running" and not in_use:
            return cls(folder, "interrupted", KILLED, config, stored)
        return cls(folder, stored.status, masked_by_form(stored.error), config, stored)

    @property
    def state(self) -> str:
        """One of STATES: the status, but with a kill told from a stop, and a `break` from the end."""
        if self.status == "finished" and self.stored.loop_left_at is not None:
            return "left early"
        return "killed" if self.error == KILLED else self.status

    @property
    def step(self) -> int | None:
        return None if self.status == "damaged" else self.stored.step

    def batch_sizes(self) -> list[list[int]]:
        """As `Status.sizes`. In the earlier releases the size never changed."""
        is_recorded = any("sizes" in vars(launch) for launch in self.stored.launches)
        return self.stored.sizes if is_recorded else [[1, int(self.config["batch.size"])]]

    def last_sign_of_life(self) -> float | None:
        """By `time.time`. Earlier releases did not record it."""
        path = self.folder.path / "status.json"
        return self.stored.updated or (path.stat().st_mtime if path.exists() else None)

    def seconds_left(self) -> float | None:
        """At the pace of its launch so far."""
        stored = self.stored
        if self.status != "running" or not stored.updated or stored.step <= stored.launches[-1].step:
            return None
        launch = stored.launches[-1]
        pace = (stored.updated - datetime.fromisoformat(launch.time).timestamp()) / (stored.step - launch.step)
        return round(pace * (stored.steps - stored.step), 1)

    @property
    def code_folders(self) -> dict[Path, str]:
        """Those of its own launches, each with the time of the first launch that used it."""
        return {self.folder.path / launch.code: launch.time for launch in reversed(self.stored.own_launches)}

    def value(self, key: str) -> Any:
        """A swept key's value: a group's option, or a config value."""
        return self.stored.choices.get(key, self.config.get(key))

    def shown(self, key: str) -> Any:
        return masked_value(key, self.value(key))

    def results(self) -> dict[str, Any]:
        """The latest metrics, and those of the best step under `best/`."""
        return {**self.stored.metrics, **{f"best/{name}": value for name, value in self.stored.best.items()}}


def find_runs(roots: Iterable[Path]) -> list[Record]:
    folders = {folder.path.resolve(): folder for root in roots for folder in _run_folders(root)}  # each once
    return list(map(Record.read, folders.values()))


def differing_keys(records: list[Record]) -> list[str]:
    configs = [record.config for record in records if record.config]
    keys = dict.fromkeys(key for config in configs for key in config if key != "name")
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]


def _run_folders(root: Path) -> Iterator[RunFolder]:
    if run := RunFolder.around(root):
        root = run.path
    if not root.is_dir():
        raise Mistake(f"There is no folder {root}.")
    unreadable: list[OSError] = []
    for parent, children, files in os.walk(root, onerror=unreadable.append):
        children[:] = sorted(set(children) - {FETCHING})
        if "status.json" in files or ("config.yaml" in files and (".lock" in files or "env.txt" in files)):
            children.clear()
            yield RunFolder(Path(parent))
    for error in unreadable:
        print(f"Cannot read {error.filename}: {error.strerror}.", file=sys.stderr)


class CodeVersions:
    """Numbers each distinct state of the code and the packages, from 1, in the order of the launches."""

    def __init__(self) -> None:
        self.versions: list[Code] = []
        self._numbers: dict[Path, int] = {}  # by `code/` folder

    def add(self, records: list[Record]) -> None:
        times = {folder: time for record in records for folder, time in record.code_folders.items()}
        for folder in sorted(times.keys() - self._numbers.keys(), key=lambda folder: (times[folder], folder)):
            if code := load_code(folder):
                self._numbers[folder] = self._number_of(code)

    def column(self, records: list[Record]) -> dict[str, str]:
        """Such as {"code": "1, 2"}: the versions that these runs have used. It is {} if there is only one in all."""
        numbers = {self._numbers[path] for record in records for path in record.code_folders if path in self._numbers}
        return {"code": ", ".join(map(str, sorted(numbers)))} if len(self.versions) > 1 else {}

    def warning(self) -> str:
        changes = [
            f"Version {number} differs from the one before in {'; '.join(describe_drift(old, new))}."
            for number, (old, new) in enumerate(pairwise(self.versions), 2)
        ]
        return " ".join(["The code changed between the jobs, as the column `code` shows.", *changes]) if changes else ""

    def _number_of(self, code: Code) -> int:
        for number, known in enumerate(self.versions, 1):
            if not describe_drift(known, code):
                return number
        self.versions.append(code)
        return len(self.versions)
