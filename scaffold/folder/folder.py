"""The files of a run folder. Reading them runs no code, resolves nothing and imports no torch."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from scaffold.config.schema import BUILT, WITH_TARGET, with_defaults
from scaffold.errors import Mistake, listed
from scaffold.files import is_locked, locked, strict_json, write_text
from scaffold.folder.checkpoints import CheckpointStore
from scaffold.folder.status import Status
from scaffold.formats import read_record

LAUNCH_RECORD = "launch.json"  # in each launch's folder
# What a run writes at the top of its folder.
CONTENTS = "config.yaml status.json env.txt code metrics.jsonl tensorboard images text checkpoints".split()  # noqa: SIM905
Code = dict[str, bytes]  # the files of a `code/` folder, by name
LEFT_OUT = "left_out.json"  # in a `code/` folder: the files that are not recorded, each with the reason


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keep other launches out of a folder. If nothing else is written there, the lock file is removed too."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / ".lock"))
        except BlockingIOError:
            raise Mistake(f"{folder} is in use by another launch; wait for it, or choose another name.") from None
        try:
            yield
        finally:
            if len(list(folder.iterdir())) == 1:
                stack.close()
                (folder / ".lock").unlink(missing_ok=True)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        folder = cls(Path(path).expanduser().absolute())
        if not folder.holds_run():
            hint = "it is a sweep, so name one of its jobs" if folder.holds_sweep() else "it has no config.yaml"
            raise Mistake(f"{path} is not a run folder: {hint}.")
        return folder

    def holds_run(self) -> bool:
        return (self.path / "config.yaml").exists()

    def holds_sweep(self) -> bool:
        return (self.path / "sweep.json").exists()

    def in_use(self) -> bool:
        return is_locked(self.path / ".lock")

    def config(self, launch: int | None = None) -> dict[str, Any]:
        """The current config, or that of a launch; {} if there is none. Keys newer than the run get their defaults."""
        config = read_record((self.path if launch is None else self.launch(launch)) / "config.yaml")
        return with_defaults(config) if config else {}

    def whole_config(self, launch: int | None = None) -> dict[str, Any]:
        """As `config`, or a Mistake that names the file if nothing could be built from it."""
        config = self.config(launch)
        _check_stored_config(config, (self.path if launch is None else self.launch(launch)) / "config.yaml")
        return config

    def status(self) -> Status:
        return Status.from_record(read_record(self.path / "status.json"), self.path / "status.json")

    def status_or_recovered(self) -> Status:
        """As `status`. If a run that has saved has lost that file, it is put together from the launches' records."""
        status = self.status()
        if status.is_written or not self.checkpoints.steps():
            return status
        status = Status()
        for number in takewhile(lambda number: (self.launch(number) / "config.yaml").exists(), count(1)):
            path = self.launch(number) / LAUNCH_RECORD
            code = f"launches/{number}/code" if (self.launch(number) / "code").exists() else "code"
            status = Status.from_launch_record(read_record(path), path, status, code)
        return status

    def write_status(self, status: Status) -> None:
        write_text(self.path / "status.json", strict_json(status.record(), indent=1) + "\n")

    def launch(self, number: int) -> Path:
        """Where the config and environment of a launch are kept, counted from 1."""
        return self.path / "launches" / str(number)

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.path / "checkpoints")

    def checkpoint(self, which: str | int | None = None) -> Path:
        """The checkpoint `best`, `latest` or a step. By default the best, or else the latest."""
        return self.checkpoints.find(which, best=self.status().best.get("step"))

    def logged_rows(self) -> Iterator[tuple[int, dict[str, float | None]]]:
        path = self.path / "metrics.jsonl"
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):  # It is still being written.
                    return
                try:
                    row = json.loads(line)
                    step = int(row.pop("step"))
                    yield step, {name: None if value is None else float(value) for name, value in row.items()}
                except (ValueError, TypeError, KeyError, AttributeError):
                    raise Mistake(f"{path} is damaged in line {number}.") from None

    def curves(self) -> dict[str, dict[int, float | None]]:
        curves: dict[str, dict[int, float | None]] = {}
        for step, values in self.logged_rows():
            for name, value in values.items():
                curves.setdefault(name, {})[step] = value
        return dict(sorted(curves.items()))


def load_code(folder: Path) -> Code:
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def package_changes(old: Code, new: Code) -> list[str]:
    if ("packages.txt" in old) != ("packages.txt" in new):
        return ["unknown, since packages.txt is missing"]
    old_versions = _versions(old)
    new_versions = _versions(new)
    return [
        f"{name} {old_versions.get(name, 'absent')} -> {new_versions.get(name, 'absent')}"
        for name in sorted(old_versions | new_versions)
        if old_versions.get(name) != new_versions.get(name)
    ]


def changed_files(old: Code, new: Code) -> list[str]:
    names = (old | new).keys() - {"packages.txt", "source.json"}
    return sorted(name for name in names if old.get(name) != new.get(name))


def describe_drift(old: Code, new: Code) -> list[str]:
    # These two folders hold only the modules that had been imported, which depends on what the launch did first.
    unpaired = {name for name in old.keys() ^ new.keys() if name.startswith(("outside/", "ignored/"))}
    files = [name for name in changed_files(old, new) if name not in unpaired]
    found = {"code": files, "packages": package_changes(old, new)}
    return [f"{kind}: {listed(changes)}" for kind, changes in found.items() if changes]


def _versions(code: Code) -> dict[str, str]:
    lines = code.get("packages.txt", b"").decode(errors="replace").splitlines()
    return dict(line.split("==", 1) for line in lines if "==" in line)


def _check_stored_config(config: dict[str, Any], path: Path) -> None:
    if not config:
        raise Mistake(f"{path} is missing.")
    wrong = [section for section in BUILT if not isinstance(config.get(section), dict)]
    wrong += [section for section in WITH_TARGET if section not in wrong and "_target_" not in config[section]]
    if wrong:
        raise Mistake(f"{path} is damaged, in {listed(wrong)}. Each folder in launches/ has a copy of its config.")
