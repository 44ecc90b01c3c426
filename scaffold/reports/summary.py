"""A sweep's answer: `summary.csv`, and its configs ranked over their seeds."""

import math
import statistics
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scaffold.config.schema import FREE, on_resume
from scaffold.errors import Mistake, listed
from scaffold.files import locked, strict_json, write_text
from scaffold.folder.folder import RunFolder
from scaffold.formats import FORMAT, cell, read_record, to_csv, to_table
from scaffold.patterns import matches_any
from scaffold.reports.records import CodeVersions, Record, differing_keys


@dataclass
class Point:
    """The runs that differ only in their seed, and in the keys that `average_over` names."""

    values: dict[str, Any]  # of the swept keys
    runs: list[Record]

    @property
    def scores(self) -> dict[Path, float]:
        """By run folder. Only finished runs count: one that was cut short would be ranked on less training."""
        return {run.folder.path: run.score for run in self.runs if run.status == "finished" and run.score is not None}

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores.values()) if self.scores else math.nan

    @property
    def std(self) -> float:
        return statistics.stdev(self.scores.values()) if len(self.scores) > 1 else math.nan

    def row(self, metric: str) -> dict[str, Any]:
        statuses = Counter(run.status for run in self.runs)
        return {
            **self.values,
            "status": ", ".join(f"{count} {status}" for status, count in sorted(statuses.items())),
            metric: " ± ".join(cell(number) for number in (self.mean, self.std) if not math.isnan(number)),
        }


def monitored(records: list[Record]) -> tuple[str, int]:
    """The monitored metric, and the sign that makes smaller better."""
    config = next((record.config for record in records if record.config), {})
    return str(config.get("monitor.metric") or "score"), -1 if config.get("monitor.mode") == "max" else 1


def run_or_best_job(path: str) -> RunFolder:
    """The run at a path. Given a sweep, the commands that take one run take its best job, and say so."""
    best_job = Summary(Path(path)).best_job() if RunFolder(Path(path)).holds_sweep() else None
    if best_job:
        print(f"The sweep's best job is {best_job}", file=sys.stderr)
    return RunFolder.existing(best_job or path)


class Summary:
    """The jobs of a sweep's folder. A finished one is read only once, so that a long sweep does not slow down."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.code = CodeVersions()
        self._finished: dict[tuple[Path, int], Record] = {}  # by status.json, and the time it was last changed

    def add_keys(self, keys: list[str], average_over: list[str]) -> None:
        """Mark the folder as a sweep over these keys, and over any that an earlier launch swept."""
        all_keys = sorted({*self._listed("keys"), *keys})
        if unknown := [key for key in average_over if key not in all_keys]:
            raise Mistake(
                f"average_over names {listed(unknown)}, but the sweep is over {listed(all_keys) or 'no key'}."
            )
        content = {"format": FORMAT, "keys": all_keys, "average_over": average_over}
        write_text(self.folder / "sweep.json", strict_json(content) + "\n")

    def keys(self, records: list[Record]) -> list[str]:
        """The swept keys, and any other that differs because a later launch of the sweep changed it."""
        swept = self._listed("keys")
        averaged = self._averaged_keys()
        differing = [key for runs in _grouped(records, swept, averaged) for key in differing_keys(runs)]
        sweeps_presets = "experiment" in swept or "debug" in swept
        if not sweeps_presets:  # A preset may account for any difference between its jobs and others.
            differing += [key for key in differing_keys(records) if not matches_any(key, swept)]
        timestamped = {key for record in records for key in record.stored.timestamped}
        others = [key for key in differing if on_resume(key) is not FREE and key not in timestamped]
        others = [key for key in others if key == "seed" or not matches_any(key, averaged)]
        return list(dict.fromkeys(swept + others))

    def records(self) -> list[Record]:
        records = []
        for path in sorted(self.folder.glob("*/status.json")):
            version = path, path.stat().st_mtime_ns
            record = self._finished.get(version) or Record.read(RunFolder(path.parent))
            if record.status == "finished":
                self._finished[version] = record
            records.append(record)
        return records

    def write(self) -> None:
        with locked(self.folder / ".summary.lock", wait=True):
            records = self.records()
            keys = self.keys(records)
            self.code.add(records)
            rows = []
            for record in records:
                row: dict[str, Any] = {"job": record.folder.path.name, "status": record.status, "step": record.step}
                rows.append(
                    row | {key: record.shown(key) for key in keys} | self.code.column([record]) | record.results()
                )
            write_text(self.folder / "summary.csv", to_csv(rows))

    def has_failures(self) -> bool:
        return any(record.status == "failed" for record in self.records())

    def points(self, records: list[Record]) -> list[Point]:
        """The configs of these runs, with the best mean score first."""
        self.code.add(records)
        averaged = self._averaged_keys()
        keys = [key for key in self.keys(records) if key not in averaged]
        points = [
            Point({key: runs[0].shown(key) for key in keys} | self.code.column(runs), runs)
            for runs in _grouped(records, keys, averaged)
        ]
        _, sign = monitored(records)
        return sorted(points, key=lambda point: sign * point.mean if point.scores else math.inf)

    def best_job(self) -> Path | None:
        """The folder of the best seed of the best config, if any job has finished."""
        scores = next((point.scores for point in self.points(self.records())), {})
        _, sign = monitored(self.records())
        return min(scores, key=lambda folder: sign * scores[folder], default=None)

    def ranking(self) -> str:
        metric, _ = monitored(self.records())
        lines = [to_table([point.row(metric) for point in self.points(self.records())]), ""]
        if warning := self.code.warning():
            lines += [f"Warning: {cell(warning)}", ""]
        if best_job := self.best_job():
            lines.append(f"Best checkpoint: {best_job / 'checkpoints' / 'best'}")
        lines.append(f"Every job:       {self.folder / 'summary.csv'}")
        return "\n".join(lines)

    def _averaged_keys(self) -> list[str]:
        return ["seed", *self._listed("average_over")]

    def _listed(self, field: str) -> list[str]:
        keys = read_record(self.folder / "sweep.json").get(field, [])
        if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
            raise Mistake(f"{self.folder / 'sweep.json'} is damaged, in {field}.")
        return keys


def _grouped(records: list[Record], keys: list[str], averaged: list[str]) -> list[list[Record]]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        values = [record.value(key) for key in keys if key not in averaged]
        groups.setdefault(repr(values), []).append(record)
    return list(groups.values())
