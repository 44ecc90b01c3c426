"""A sweep's answer: `summary.csv`, and its configs ranked over their seeds."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scaffold.files import locked, strict_json, write_text
from scaffold.patterns import matches_any
from scaffold.reports.records import Record, differing_keys, to_csv
from scaffold.reports.table import cell, to_table
from scaffold.runs.folder import FORMAT, FREE, RunFolder, read_record


@dataclass
class Point:
    """The runs that differ only in their seed."""

    values: dict[str, Any]
    runs: list[Record]

    @property
    def scored(self) -> list[tuple[float, Record]]:
        """Only finished runs count: one cut short would be ranked on less training."""
        return [(each.score, each) for each in self.runs if each.status == "finished" and each.score is not None]

    @property
    def mean(self) -> float:
        return statistics.fmean(score for score, _ in self.scored) if self.scored else math.nan

    @property
    def std(self) -> float:
        return statistics.stdev(score for score, _ in self.scored) if len(self.scored) > 1 else math.nan

    def row(self, metric: str) -> dict[str, Any]:
        states = Counter(each.status for each in self.runs)
        score = " ± ".join(cell(each) for each in (self.mean, self.std) if not math.isnan(each))
        return {
            **self.values,
            "status": ", ".join(f"{n} {state}" for state, n in sorted(states.items())),
            metric: score,
        }


def swept_keys(folder: Path, records: list[Record]) -> list[str]:
    """The swept keys, and any other that differs because a later launch of the sweep changed it."""
    swept = read_record(folder / "sweep.json").get("keys", [])
    if {"experiment", "debug"} & set(swept):  # A preset may account for any difference.
        return swept
    return swept + [key for key in differing_keys(records) if not matches_any(key, [*swept, *FREE])]


def monitored(records: list[Record]) -> tuple[str, int]:
    """The metric, and the sign that makes smaller better."""
    config = next((each.config for each in records if each.config), {})
    return str(config.get("monitor.metric") or "score"), -1 if config.get("monitor.mode") == "max" else 1


def ranked(records: list[Record], keys: list[str]) -> list[Point]:
    points: dict[str, Point] = {}
    for record in records:
        values = {key: record.value(key) for key in keys if key != "seed"}
        points.setdefault(repr(values), Point(values, [])).runs.append(record)
    sign = monitored(records)[1]
    return sorted(points.values(), key=lambda point: sign * point.mean if point.scored else math.inf)


class Summary:
    """Reads a job again only when it has changed, so that a long sweep does not slow down."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.known: dict[Path, tuple[int, Record]] = {}

    def add_keys(self, keys: list[str]) -> None:
        """Mark the folder as a sweep over these keys, and over any that an earlier launch swept."""
        known = read_record(self.folder / "sweep.json").get("keys", [])
        write_text(self.folder / "sweep.json", strict_json({"format": FORMAT, "keys": sorted({*known, *keys})}) + "\n")

    def records(self) -> list[Record]:
        records = []
        for path in sorted(self.folder.glob("*/status.json")):
            changed = path.stat().st_mtime_ns
            if path not in self.known or self.known[path][0] != changed or self.known[path][1].status != "finished":
                self.known[path] = changed, Record.read(RunFolder(path.parent))
            records.append(self.known[path][1])
        return records

    def write(self) -> None:
        with locked(self.folder / ".summary.lock", wait=True):  # Parallel jobs take turns.
            records = self.records()
            keys = swept_keys(self.folder, records)
            rows = [
                {"job": each.folder.path.name, "status": each.status, "step": each.step}
                | {key: each.value(key) for key in keys}
                | each.results()
                for each in records
            ]
            write_text(self.folder / "summary.csv", to_csv(rows))

    def has_failures(self) -> bool:
        return any(each.status == "failed" for each in self.records())

    def points(self) -> list[Point]:
        records = self.records()
        return ranked(records, swept_keys(self.folder, records))

    def winner(self) -> Record | None:
        """The best seed of the best config."""
        scored = next((point.scored for point in self.points()), [])
        sign = monitored(self.records())[1]
        return min(scored, key=lambda each: sign * each[0])[1] if scored else None

    def ranking(self) -> str:
        metric = monitored(self.records())[0]
        lines = [to_table([point.row(metric) for point in self.points()]), ""]
        if winner := self.winner():
            lines.append(f"Best checkpoint: {winner.folder.path / 'checkpoints' / 'best'}")
        return "\n".join([*lines, f"Every job:       {self.folder / 'summary.csv'}"])
