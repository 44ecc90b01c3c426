"""The files of a run folder. Reading them runs no code, resolves nothing and imports no torch."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from scaffold.errors import Mistake
from scaffold.files import is_locked, locked, strict_json, write_text

FORMAT = 1
CONTENTS = "config.yaml status.json env.txt code metrics.jsonl tensorboard images text checkpoints".split()  # noqa: SIM905
# These config keys may differ between any launches of a run.
FREE = (
    *("name", "stop_on_failure", "batch.workers", "every", "writers", "checkpoint"),
    *("diagnose.anomaly", "diagnose.profile", "distributed.[!s]*", "distributed.strategy"),
)


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config by dotted key. Lists stay whole."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def read_record(path: Path) -> dict[str, Any]:
    """The mapping in a JSON or YAML file, or an empty one if there is no such file."""
    try:
        data = path.read_bytes()
        record = json.loads(data) if path.suffix == ".json" else yaml.load(data, yaml.CSafeLoader)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, yaml.YAMLError) as error:
        raise Mistake(f"{path} is damaged: {' '.join(str(error).split())}") from error
    if not isinstance(record, dict):
        raise Mistake(f"{path} is damaged: it holds no mapping.")
    return record


def require_readable(record: dict[str, Any], path: Path) -> None:
    if isinstance(version := record.get("format"), int) and version > FORMAT:
        raise Mistake(f"{path} has format {version}, newer than this code's {FORMAT}; update scaffold to open it.")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other launches out of a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / ".lock"))
        except BlockingIOError:
            raise Mistake(f"{folder} is in use by another launch; wait for it, or choose another name.") from None
        try:
            yield
        finally:
            if len(list(folder.iterdir())) == 1:  # Nothing came of this launch, so it leaves nothing.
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

    def config(self) -> dict[str, Any]:
        return read_record(self.path / "config.yaml")

    def status(self) -> dict[str, Any]:
        status = read_record(self.path / "status.json")
        require_readable(status, self.path / "status.json")
        return status

    def write_status(self, status: dict[str, Any]) -> None:
        write_text(self.path / "status.json", strict_json({"format": FORMAT, **status}, indent=1) + "\n")

    def launch(self, number: int) -> Path:
        """Where the config and environment of a launch are kept, counted from 1."""
        return self.path / "launches" / str(number)

    def curves(self) -> dict[str, dict[int, float | None]]:
        """Each metric's value by step. A line that is still being written is left out."""
        path = self.path / "metrics.jsonl"
        curves: dict[str, dict[int, float | None]] = {}
        for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
            row = json.loads(line)
            for name in row.keys() - {"step"}:
                curves.setdefault(name, {})[row["step"]] = row[name]
        return dict(sorted(curves.items()))
