"""Runs as rows."""

import csv
import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scaffold.errors import Mistake
from scaffold.runs.folder import RunFolder, flatten


@dataclass
class Record:
    """What a run folder says of itself."""

    folder: RunFolder
    status: str = "damaged"
    step: int | None = None
    config: dict[str, Any] = field(default_factory=dict)  # by dotted key
    choices: dict[str, Any] = field(default_factory=dict)  # the option taken in each config group
    metrics: dict[str, float | None] = field(default_factory=dict)
    best: dict[str, Any] = field(default_factory=dict)
    error: str = ""

    @classmethod
    def read(cls, folder: RunFolder) -> "Record":
        try:
            in_use = folder.in_use()  # asked first, so that a run that ends meanwhile does not look killed
            config, status = flatten(folder.config()), folder.status()
            state = status["status"] if in_use or status["status"] != "running" else "interrupted"
            metrics, best = ({key: _number(each) for key, each in status[name].items()} for name in ("metrics", "best"))
            if not config:
                raise Mistake("config.yaml is missing.")
            choices = dict(status.get("choices", {}))
            return cls(folder, str(state), int(status["step"]), config, choices, metrics, best, status.get("error", ""))
        except KeyError as error:
            return cls(folder, error=f"status.json is missing, or has no {error}.")
        except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
            return cls(folder, error=str(error))

    def value(self, key: str) -> Any:
        """A swept key's value: a group's option, or a config value."""
        return self.choices[key] if key in self.choices else self.config.get(key)

    @property
    def score(self) -> float | None:
        return self.best.get(str(self.config.get("monitor.metric")))

    def results(self) -> dict[str, Any]:
        return {**self.metrics, **{f"best/{name}": value for name, value in self.best.items()}}


def run_folders(root: Path) -> Iterator[RunFolder]:
    """The run folders at or below `root`."""
    for parent, children, files in os.walk(root):
        children.sort()
        if "status.json" in files or ("config.yaml" in files and (".lock" in files or "env.txt" in files)):
            children.clear()
            yield RunFolder(Path(parent))


def find_runs(roots: Iterable[Path]) -> list[Record]:
    return [Record.read(folder) for root in roots for folder in run_folders(root)]


def differing_keys(records: list[Record]) -> list[str]:
    configs = [each.config for each in records if each.config]
    keys = dict.fromkeys(key for config in configs for key in config if key != "name")
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]


def columns(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def to_csv(rows: list[dict[str, Any]]) -> str:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    names, text = columns(rows), io.StringIO()
    csv.writer(text).writerows([map(inert, names), *([inert(row.get(name)) for name in names] for row in rows)])
    return text.getvalue()


def _number(value: Any) -> Any:
    if value is not None and not isinstance(value, int | float):
        raise ValueError(f"status.json has {value!r} where a number belongs.")
    return value
