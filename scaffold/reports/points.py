"""Which runs are one experiment, so that they may be averaged, and the ranking of those experiments.

They are if their configs differ only in the seed and in the keys of `average_over`, and they agree in what no config
shows: the weights and the data that they began from, changes on the way, and whether their loops ran to the end.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from scaffold.base.formats import cell, read_record
from scaffold.base.patterns import matches_any
from scaffold.config.schema import FREE, affects_training, on_resume
from scaffold.errors import Mistake
from scaffold.reports.records import CodeVersions, Record, differing_keys

ONLY_ROUNDING = ("device", "threads", "compile", "tf32", "determinism")  # is what a change of these alters
ENDLESS_SCHEDULES = ("scaffold.training.schedules.constant", "scaffold.training.schedules.stepwise")
GROUPS = ("experiment", "task", "model", "data", "optimizer", "schedule")
Marks = dict[str, dict[Path, str]]  # by column and run folder


@dataclass
class Point:
    values: dict[str, Any]  # what sets it apart from the others
    runs: list[Record]
    counted: list[Record]  # the finished ones, each seed once. One that was cut short has had less training.

    def spread(self, name: str) -> tuple[float, float]:
        """The mean and the sample standard deviation of a result. Leaving out a run that lacks it would flatter."""
        values: list[Any] = [run.results().get(name) for run in self.counted]
        if not values or None in values:
            return math.nan, math.nan
        return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else math.nan


@dataclass
class Ranking:
    points: list[Point]  # the best first
    keys: list[str]  # of the config, in which the runs differ
    marks: Marks
    metric: str  # as `Record.results` names it
    sign: int  # that makes smaller better
    code: CodeVersions

    @classmethod
    def of(cls, records: list[Record], code: CodeVersions | None = None) -> Self:
        code = code or CodeVersions()
        code.add(records)
        sweeps = {record.folder.path.parent for record in records}
        averaged = ["seed", *(key for sweep in sweeps for key in sweep_keys(sweep, "average_over"))]
        keys = _differing(records, sorted({key for sweep in sweeps for key in sweep_keys(sweep, "keys")}), averaged)
        shown = [key for key in keys if key not in averaged]
        marks = _marks(records, [key for key in averaged if key != "seed"])
        groups = _grouped(records, lambda run: _values(run, shown) + [each[run.folder.path] for each in marks.values()])
        has_mixed_lengths = any(len({run.stored.samples_per_epoch for run in runs} - {None}) > 1 for runs in groups)
        points = []
        for runs in groups:
            values = {key: runs[0].shown(key) for key in shown}
            values |= {name: each[runs[0].folder.path] for name, each in marks.items()} | code.column(runs)
            if has_mixed_lengths:  # as with folds, or with a split that follows the seed
                values["samples"] = ", ".join(sorted({cell(run.stored.samples_per_epoch) for run in runs}))
            finished = [run for run in runs if run.status == "finished"]
            by_seed = _grouped(finished, lambda run: _values(run, ["seed", *keys]))
            points.append(Point(values, runs, [same[0] for same in by_seed]))
        config = next((record.config for record in records if record.config), {})
        metric = f"best/{config['monitor.metric']}" if config.get("monitor.metric") else "score"
        sign = -1 if config.get("monitor.mode") == "max" else 1
        points.sort(key=lambda point: math.inf if math.isnan(mean := point.spread(metric)[0]) else sign * mean)
        return cls(points, keys, marks, metric, sign, code)

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for point in self.points:
            statuses = sorted(Counter(run.status for run in point.runs).items())
            status = ", ".join(f"{count} {status}" for status, count in statuses)
            score = " ± ".join(cell(number) for number in point.spread(self.metric) if not math.isnan(number))
            rows.append({**point.values, "status": status, self.metric: score})
        return rows

    def best_job(self) -> Path | None:
        """The folder of the best seed of the best config, if any job has finished."""
        runs = [run for point in self.points[:1] for run in point.counted]
        scores = {run.folder.path: score for run in runs if (score := run.results().get(self.metric)) is not None}
        return min(scores, key=lambda folder: self.sign * scores[folder], default=None)


def sweep_keys(folder: Path, field: str) -> list[str]:
    keys = read_record(folder / "sweep.json").get(field, [])
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise Mistake(f"{folder / 'sweep.json'} is damaged, in {field}.")
    return keys


def _differing(records: list[Record], swept: list[str], averaged: list[str]) -> list[str]:
    """The swept keys, and any other that differs. Another option of a group stands for all that it sets."""
    if not swept:
        choices = [record.stored.choices for record in records if record.stored.choices]
        groups = [group for group in GROUPS if len({str(each.get(group)) for each in choices}) > 1]
        swept = groups[:1] if "experiment" in groups else groups
    fixed = [key for key in swept if key not in averaged]
    differing = [key for runs in _grouped(records, lambda run: _values(run, fixed)) for key in differing_keys(runs)]
    if "experiment" not in swept and "debug" not in swept:  # A preset may account for any difference between jobs.
        differing += [key for key in differing_keys(records) if not matches_any(key, swept)]
    timestamped = {key for record in records for key in record.stored.timestamped}
    others = [key for key in differing if on_resume(key) is not FREE and key not in timestamped]
    others = [key for key in others if key == "seed" or not matches_any(key, averaged)]
    return list(dict.fromkeys(swept + others))


def _marks(records: list[Record], averaged: list[str]) -> Marks:
    """A column for each kind of difference that the configs do not show, if there is any of that kind."""
    marks = {
        "began from": _where_they_differ(records, _named_start, _start),
        "training data": _where_they_differ(records, lambda run: [_named_data(run), _values(run, averaged)], _data),
        "environment": _where_they_differ(
            records, lambda run: _values(run, averaged), lambda run: run.stored.numbers_digest
        ),
        "changed": {run.folder.path: _changes(run) for run in records},
        "loop": {run.folder.path: "left early" * (run.state == "left early") for run in records},
    }
    return {name: each for name, each in marks.items() if any(each.values())}


def _where_they_differ(
    records: list[Record], asked: Callable[[Record], Any], got: Callable[[Record], str]
) -> dict[Path, str]:
    """What each run got, if others that asked for the same got something else. "" stands for not known."""
    marks: dict[Path, str] = {}
    for runs in _grouped(records, asked):
        has_several = len(set(map(got, runs)) - {""}) > 1
        marks |= {run.folder.path: got(run) * has_several for run in runs}
    return marks


def _named_start(run: Record) -> Any:
    parent = run.stored.parent
    return (parent.folder, run.config.get("branch_from")) if parent else run.stored.initial.get("named")


def _start(run: Record) -> str:
    if parent := run.stored.parent:
        return f"step {parent.step} of {str(parent.id)[:6]}"
    initial = run.stored.initial
    return f"init_from {Path(initial['loaded']).name} #{initial['digest'][:6]}" if initial else ""


def _named_data(run: Record) -> Any:
    return {key: value for key, value in run.config.items() if key.startswith("data.")}


def _data(run: Record) -> str:
    digest = run.stored.data_digest
    return f"{run.stored.samples_per_epoch} samples #{digest[:6]}" if digest else ""


def _changes(run: Record) -> str:
    """Those of a branch's first launch are in its config."""
    launches = [launch for launch in run.stored.own_launches[1:] if launch.step > getattr(run.stored.parent, "step", 0)]
    changes = [(key, old, launch.step) for launch in launches for key, (old, _) in launch.changes.items()]
    harmless = (*ONLY_ROUNDING, *["steps", "epochs"] * (run.config.get("schedule._target_") in ENDLESS_SCHEDULES))
    changes = [change for change in changes if affects_training(change[0]) and change[0] not in harmless]
    return ", ".join(f"{key}={old} until step {step}" for key, old, step in changes)


def _values(run: Record, keys: list[str]) -> list[Any]:
    return [run.value(key) for key in keys]


def _grouped(records: list[Record], values: Callable[[Record], Any]) -> list[list[Record]]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(repr(values(record)), []).append(record)
    return list(groups.values())
