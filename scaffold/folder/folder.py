"""The files of a run folder. Reading them runs no code, resolves nothing and imports no torch."""

import json
import math
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from scaffold.base.formats import read_record
from scaffold.base.remote import Remote, View, address_of, is_url, view_of
from scaffold.config.schema import BUILT, WITH_TARGET, with_defaults
from scaffold.errors import Mistake, comma_list
from scaffold.files import is_locked, locked, strict_json, write_text
from scaffold.folder.checkpoints import MANIFEST, CheckpointStore
from scaffold.folder.status import Status

LAUNCH_RECORD = "launch.json"  # in each launch's folder
# What a run writes at the top of its folder.
CONTENTS = "config.yaml status.json env.txt code metrics.jsonl tensorboard images text checkpoints".split()  # noqa: SIM905
PARENT_CONFIG = "launches/parent.yaml"  # in a branch: the config that its overrides were applied to
OWNER = "mirror.json"  # in a mirror: which launch may write there
FETCHING = ".fetching"  # what is being downloaded into a folder
Code = dict[str, bytes]  # the files of a `code/` folder, by name
LEFT_OUT = "left_out.json"  # in a `code/` folder: the files that are not recorded, each with the reason


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keep other launches out of a folder. If nothing else is written there, the lock file is removed too."""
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
            if len(list(folder.iterdir())) == 1:
                stack.close()
                (folder / ".lock").unlink(missing_ok=True)


@contextmanager
def open_run(address: str | Path, *parts: str) -> Iterator[Path]:
    """A path as it is or, for a URL, a view with `fetch_records` done. Checkpoints come as they are read."""
    if not is_url(address):
        yield Path(address).expanduser()
        return
    root, within = re.findall(r"(.*?)((?:/checkpoints/[^/]+(?:/[^/]+)?)?)/*$", str(address))[0]
    with tempfile.TemporaryDirectory(prefix="scaffold-") as scratch:
        for url, rest in ((root, within), (root + within, "")):  # Other programs have folders of that name too.
            view = View(Remote(url), Path(scratch, url.rpartition("/")[2] or "root"))
            if not rest or "status.json" in view.sizes:
                break
        if not view.sizes:
            raise Mistake(f"There is nothing at {address}")
        with view:
            fetch_records(view, *parts)
            yield view.path / rest.lstrip("/")


def fetch_records(view: View, *parts: str) -> None:
    """Fetch each run's status and config, and the files and folders of these names; "*" is all but the checkpoints.

    Each checkpoint that counts gets an empty folder.
    """

    def is_wanted(name: str) -> bool:
        within = re.match(r"((?:.*/)?)checkpoints/(?:step_\d+/|frozen_)", name)
        if name.endswith(".tmp") or (within and (not within[1] or f"{within[1]}status.json" in view.sizes)):
            return False
        *folders, file = name.split("/")
        is_basic = file in ("status.json", "sweep.json", "config.yaml", OWNER) and not {"launches", "code"} & set(
            folders
        )
        return is_basic or bool({"*", file, *folders} & set(parts))

    view.fetch(filter(is_wanted, view.sizes))
    saved: dict[str, Any] = {}
    for name in view.sizes:
        if match := re.fullmatch(rf"((?:.*/)?)checkpoints/step_(\d+)/{MANIFEST}", name):
            if match[1] not in saved:
                saved[match[1]] = read_record(view.path / match[1] / "status.json").get("saved", math.inf)
            if int(match[2]) <= saved[match[1]]:
                (view.path / name).parent.mkdir(parents=True, exist_ok=True)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        folder, checkpoint = cls.with_checkpoint(path)
        if checkpoint:
            raise Mistake(f"{path} is a checkpoint. Name its run, {folder.path}, or go on from it with branch_from=.")
        return folder

    @classmethod
    def with_checkpoint(cls, path: str | Path) -> "tuple[RunFolder, str | None]":
        """The run at a path. If the path leads on to one of its checkpoints, also the name of that."""
        whole = Path(path).expanduser().absolute()
        folder = cls.around(whole) or cls(whole)
        if not folder.holds_run():
            hint = "it is a sweep, so name one of its jobs" if folder.holds_sweep() else "it has no config.yaml"
            hint = "to start from a file's weights, use init_from=" if whole.is_file() else hint
            raise Mistake(f"{path} is not a run folder: {hint}.")
        return folder, None if folder.path == whole else whole.name

    @classmethod
    def around(cls, checkpoint: Path) -> "RunFolder | None":
        """The run, if the path names one of its checkpoints."""
        run = cls(checkpoint.parent.parent)
        return run if checkpoint.parent.name == "checkpoints" and run.holds_run() else None

    @property
    def address(self) -> str:
        """Its path or, in a view, its URL."""
        return address_of(self.path)

    def size(self) -> int:
        """Its bytes. Hard links count once."""
        if view := view_of(self.path):
            return view.size_of(self.path)
        sizes = {}
        for parent, _, names in os.walk(self.path):
            for name in names:
                with suppress(OSError):
                    found = os.lstat(f"{parent}/{name}")
                    sizes[found.st_ino] = found.st_size
        return sum(sizes.values())

    def holds_run(self) -> bool:
        return (self.path / "config.yaml").exists()

    def holds_sweep(self) -> bool:
        return (self.path / "sweep.json").exists()

    def in_use(self) -> bool:
        """A mirror has no lock to ask, so it may always be."""
        return is_locked(self.path / ".lock") or (self.path / OWNER).exists()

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
    return [f"{kind}: {comma_list(changes)}" for kind, changes in found.items() if changes]


def _versions(code: Code) -> dict[str, str]:
    lines = code.get("packages.txt", b"").decode(errors="replace").splitlines()
    return dict(line.split("==", 1) for line in lines if "==" in line)


def _check_stored_config(config: dict[str, Any], path: Path) -> None:
    if not config:
        raise Mistake(f"{path} is missing.")
    wrong = [section for section in BUILT if not isinstance(config.get(section), dict)]
    wrong += [section for section in WITH_TARGET if section not in wrong and "_target_" not in config[section]]
    if wrong:
        raise Mistake(f"{path} is damaged, in {comma_list(wrong)}. Each folder in launches/ has a copy of its config.")
