"""The files of a run folder. Reading them runs no code, resolves nothing and imports no torch."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scaffold.checkpoint.directory import CheckpointDirectory
from scaffold.config.schema import with_defaults
from scaffold.errors import Mistake
from scaffold.files import is_locked, locked, strict_json, write_text
from scaffold.formats import FORMAT, check_format, read_record

# What a run writes at the top of its folder.
CONTENTS = "config.yaml status.json env.txt code metrics.jsonl tensorboard images text checkpoints".split()  # noqa: SIM905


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
    """The folder of a run, which need not exist yet."""

    path: Path

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        """The run at a path that the user gave, or a Mistake if there is none."""
        folder = cls(Path(path).expanduser().absolute())
        if not folder.holds_run():
            hint = "it is a sweep, so name one of its jobs" if folder.holds_sweep() else "it has no config.yaml"
            raise Mistake(f"{path} is not a run folder: {hint}.")
        return folder

    def holds_run(self) -> bool:
        """Whether it has a run's config."""
        return (self.path / "config.yaml").exists()

    def holds_sweep(self) -> bool:
        """Whether its subfolders are the jobs of a sweep."""
        return (self.path / "sweep.json").exists()

    def in_use(self) -> bool:
        """Whether a launch holds its lock."""
        return is_locked(self.path / ".lock")

    def config(self, launch: int | None = None) -> dict[str, Any]:
        """The current config, or that of a launch; {} if there is none. Keys newer than the run get their defaults."""
        config = read_record((self.path if launch is None else self.launch(launch)) / "config.yaml")
        return with_defaults(config) if config else {}

    def status(self) -> dict[str, Any]:
        """The contents of `status.json`, or {} if there is none."""
        status = read_record(self.path / "status.json")
        check_format(status, self.path / "status.json")
        return status

    def write_status(self, status: dict[str, Any]) -> None:
        """Replace `status.json`, atomically."""
        write_text(self.path / "status.json", strict_json({"format": FORMAT, **status}, indent=1) + "\n")

    def launch(self, number: int) -> Path:
        """Where the config and environment of a launch are kept, counted from 1."""
        return self.path / "launches" / str(number)

    @property
    def checkpoints(self) -> CheckpointDirectory:
        """Its `checkpoints` folder."""
        return CheckpointDirectory(self.path / "checkpoints")

    def checkpoint(self, which: str | int | None = None) -> Path:
        """The checkpoint `best`, `latest` or a step. By default the best, or else the latest."""
        return self.checkpoints.find(which, best=self.status().get("best", {}).get("step"))

    def curves(self) -> dict[str, dict[int, float | None]]:
        """Each metric's value by step."""
        path = self.path / "metrics.jsonl"
        if not path.exists():
            return {}
        *lines, _unfinished_line = path.read_bytes().split(b"\n")
        curves: dict[str, dict[int, float | None]] = {}
        for row in map(json.loads, lines):
            for name in row.keys() - {"step"}:
                curves.setdefault(name, {})[row["step"]] = row[name]
        return dict(sorted(curves.items()))
