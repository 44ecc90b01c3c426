"""Group runs into experiments whose results may be averaged, and rank those experiments.

Runs belong to one experiment, a `Point`, if their configs differ only in the seed and in the keys of `average_over`.
They must also agree in what no config shows: the weights and the data that they started from, the config changes made
at a resume, the edits on the way, the findings that they have allowed, and whether their loops ran to the end.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from scaffold.base.formats import cell, read_record
from scaffold.base.patterns import matches_any
from scaffold.config.schema import FREE, ROUNDING_KEYS, affects_training, on_resume
from scaffold.errors import Mistake
from scaffold.reports.records import CodeVersions, Record, differing_keys

# Under these schedules, the learning rate at a step does not depend on the length of the run.
ENDLESS_SCHEDULES = ("scaffold.training.schedules.constant", "scaffold.training.schedules.stepwise")
CONFIG_GROUPS = ("experiment", "task", "model", "data", "optimizer", "schedule")
STEPS_CHANGED = "steps changed"  # the column that marks a run which no single version of the code would give

Column = dict[Path, str]  # a table cell for each run folder


class Spread(NamedTuple):
    """A metric has this mean and sample standard deviation over several runs. Either is NaN if it is undefined."""

    mean: float
    std: float

    @classmethod
    def of(cls, values: list[Any]) -> Self:
        """Both are NaN if any value is None, because leaving out such a run would make the mean look too good."""
        if not values or None in values:
            return cls(math.nan, math.nan)
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else math.nan)


@dataclass
class Point:
    """A point is one experiment: a group of runs whose results are averaged into one row of a table."""

    values: dict[str, Any]  # what distinguishes this point from the others, by column
    runs: list[Record]
    counted: list[Record]  # the finished runs, one for each seed. An unfinished run has had less training.

    def spread(self, name: str) -> Spread:
        """Return the mean and the standard deviation of a metric over the counted runs."""
        return Spread.of([run.results().get(name) for run in self.counted])


@dataclass
class Ranking:
    """A ranking holds the experiments of a sweep, or of any set of runs, sorted by the monitored metric."""

    points: list[Point]  # the best first
    keys: list[str]  # the config keys in which the runs differ
    marks: dict[str, Column]  # the differences that the configs do not show, by column name
    metric: str  # the monitored metric, as `Record.results` names it
    sign: int  # Multiplying the metric by this makes smaller values better.
    code: CodeVersions

    @classmethod
    def of(cls, records: list[Record], code: CodeVersions | None = None) -> Self:
        """Rank these runs. Pass the same `code` to repeated calls, so that each run's code is read only once."""
        code = code or CodeVersions()
        code.add(records)

        swept: set[str] = set()
        averaged = ["seed"]
        for sweep in {record.folder.path.parent for record in records}:
            averaged += sweep_keys(sweep, "average_over")
            swept.update(sweep_keys(sweep, "keys"))
        keys = _keys_to_show(records, sorted(swept), averaged)
        marks = _hidden_differences(records, averaged)
        points = _group_into_points(records, keys, averaged, marks, code)

        metric, sign = _monitored_metric(records)
        ranking = cls(points, keys, marks, metric, sign, code)
        points.sort(key=ranking._sort_key)
        return ranking

    def rows(self) -> list[dict[str, Any]]:
        """Return a table row for each point: its values, the statuses of its runs, and its metric as "mean ± std".

        A point with no finished run shows the best value so far.
        """
        rows = []
        for point in self.points:
            counts = Counter(map(_status_with_step, point.runs))
            statuses = [f"{counts[status]} {status}" for status in sorted(counts)]
            spread = point.spread(self.metric) if point.counted else self._spread_so_far(point)
            numbers = [cell(number) for number in spread if not math.isnan(number)]
            rows.append({**point.values, "status": ", ".join(statuses), self.metric: " ± ".join(numbers)})
        return rows

    def best_job(self) -> Path | None:
        """Return the folder of the best seed of the best config, or None if no job has finished with the metric."""
        if not self.points:
            return None
        values = {}
        for run in self.points[0].counted:
            value = run.results().get(self.metric)
            if value is not None:
                values[run.folder.path] = self.sign * value
        return min(values, key=values.__getitem__, default=None)

    def _spread_so_far(self, point: Point) -> Spread:
        """A validation that halving has added is not a candidate for the best step, so the latest value counts too."""
        values = []
        for run in point.runs:
            results = run.results()
            known = [results.get(name) for name in (self.metric, self.metric.removeprefix("best/"))]
            best = min((self.sign * value for value in known if value is not None), default=None)
            values.append(None if best is None or run.status == "failed" else self.sign * best)
        return Spread.of(values)

    def _sort_key(self, point: Point) -> tuple[float, ...]:
        """After the clean results come those whose steps were changed on the way, and then the unfinished ones."""
        mean = point.spread(self.metric).mean
        if not math.isnan(mean):
            return bool(point.values.get(STEPS_CHANGED)), 0, self.sign * mean
        mean = self._spread_so_far(point).mean
        if not math.isnan(mean) and not point.counted:
            return 2, -min(run.step or 0 for run in point.runs), self.sign * mean
        return 3, 0, 0


def _status_with_step(run: Record) -> str:
    if run.status in ("dropped", "interrupted"):
        return f"{run.status} at step {run.step}"
    return run.status


def sweep_keys(folder: Path, field: str) -> list[str]:
    """Return the config keys in a field of the folder's sweep.json, "keys" or "average_over", or [] if it has none."""
    path = folder / "sweep.json"
    keys = read_record(path).get(field, [])
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise Mistake(f"{path} is damaged, in {field}.")
    return keys


def _monitored_metric(records: list[Record]) -> tuple[str, int]:
    """Return `Ranking.metric` and `Ranking.sign`, from the first run whose config can be read."""
    config: dict[str, Any] = {}
    for record in records:
        if record.config:
            config = record.config
            break
    sign = -1 if config.get("monitor.mode") == "max" else 1
    if not config.get("monitor.metric"):
        return "score", sign
    return f"best/{config['monitor.metric']}", sign


def _group_into_points(
    records: list[Record], keys: list[str], averaged: list[str], marks: dict[str, Column], code: CodeVersions
) -> list[Point]:
    """Make a point of each group of runs that agree in all `marks`, and in all `keys` that are not `averaged`."""
    point_keys = [key for key in keys if key not in averaged]

    def marks_of(run: Record) -> dict[str, str]:
        return {name: column[run.folder.path] for name, column in marks.items()}

    groups = _group_by(records, lambda run: (_values(run, point_keys), marks_of(run)))
    # The runs of one point can have training sets of different sizes: with folds, or a split that follows the seed.
    show_samples = any(map(_has_mixed_dataset_sizes, groups))

    points = []
    for runs in groups:
        values = {key: runs[0].shown(key) for key in point_keys}
        values |= marks_of(runs[0])
        values |= code.column(runs)
        if show_samples:
            sizes = {cell(run.stored.samples_per_epoch) for run in runs}
            values["samples"] = ", ".join(sorted(sizes))
        points.append(Point(values, runs, _finished_without_repeats(runs, keys)))
    return points


def _has_mixed_dataset_sizes(runs: list[Record]) -> bool:
    sizes = {run.stored.samples_per_epoch for run in runs}
    sizes.discard(None)
    return len(sizes) > 1


def _finished_without_repeats(runs: list[Record], keys: list[str]) -> list[Record]:
    """Return the finished runs. Of several with the same seed and the same values of `keys`, keep the first."""
    finished = [run for run in runs if run.status == "finished"]
    groups = _group_by(finished, lambda run: _values(run, ["seed", *keys]))
    return [repeats[0] for repeats in groups]


def _keys_to_show(records: list[Record], swept: list[str], averaged: list[str]) -> list[str]:
    """Return the swept keys, followed by any other config key in which the runs differ.

    A config group, such as `optimizer`, stands for all the keys that its options set.
    """
    if not swept:
        swept = _differing_config_groups(records)

    # Runs with the same swept values should have the same config.
    point_keys = [key for key in swept if key not in averaged]
    differing = []
    for runs in _group_by(records, lambda run: _values(run, point_keys)):
        differing += differing_keys(runs)
    # All runs should agree outside the swept keys, unless a preset was swept, which can set any key.
    if "experiment" not in swept and "debug" not in swept:
        differing += [key for key in differing_keys(records) if not matches_any(key, swept)]

    timestamped: set[str] = set()
    for record in records:
        timestamped.update(record.stored.timestamped)

    keys = list(swept)
    for key in differing:
        if key in keys or key in timestamped or on_resume(key) is FREE:
            continue
        if key == "seed" or not matches_any(key, averaged):
            keys.append(key)
    return keys


def _differing_config_groups(records: list[Record]) -> list[str]:
    """Return the config groups in which the runs chose different options. `experiment` stands for all the others."""
    all_choices = [record.stored.choices for record in records if record.stored.choices]
    groups = []
    for group in CONFIG_GROUPS:
        options = {str(choices.get(group)) for choices in all_choices}
        if len(options) > 1:
            groups.append(group)
    if "experiment" in groups:
        return ["experiment"]
    return groups


def _hidden_differences(records: list[Record], averaged: list[str]) -> dict[str, Column]:
    """Return a column for each kind of difference that these runs have and that their configs do not show."""
    # An averaged key, such as a fold, may explain a difference in the data or the environment. The seed does not.
    explaining_keys = [key for key in averaged if key != "seed"]

    def averaged_values(run: Record) -> list[Any]:
        return _values(run, explaining_keys)

    def requested_data(run: Record) -> Any:
        data_config = {key: value for key, value in run.config.items() if key.startswith("data.")}
        return data_config, averaged_values(run)

    def environment_hash(run: Record) -> str:
        return run.stored.numbers_digest

    columns = {
        "began from": _mismatches(records, requested=_requested_start, actual=_actual_start),
        "training data": _mismatches(records, requested=requested_data, actual=_actual_data),
        "environment": _mismatches(records, requested=averaged_values, actual=environment_hash),
        "changed": {run.folder.path: _changes_at_resumes(run) for run in records},
        STEPS_CHANGED: {run.folder.path: _changes_of_steps(run) for run in records},
        "allowed": {run.folder.path: ", ".join(run.stored.allowed) for run in records},
        "loop": {run.folder.path: _loop_note(run) for run in records},
    }
    return {name: column for name, column in columns.items() if any(column.values())}


def _mismatches(records: list[Record], requested: Callable[[Record], Any], actual: Callable[[Record], str]) -> Column:
    """Find runs that requested the same thing but got different things, and return what each of those runs got.

    The cell of every other run is empty. `actual` returns "" if it does not know what a run got.
    """
    column: Column = {}
    for runs in _group_by(records, requested):
        got = {run.folder.path: actual(run) for run in runs}
        known = set(got.values()) - {""}
        if len(known) > 1:
            column |= got
        else:
            column |= dict.fromkeys(got, "")
    return column


def _requested_start(run: Record) -> Any:
    """Return what the user named with `branch_from` or `init_from`."""
    parent = run.stored.parent
    if parent:
        return parent.folder, run.config.get("branch_from")
    return run.stored.initial.get("named")


def _actual_start(run: Record) -> str:
    """Describe the checkpoint or the weights that the run started from."""
    parent = run.stored.parent
    if parent:
        return f"step {parent.step} of {str(parent.id)[:6]}"
    initial = run.stored.initial
    if initial:
        return f"init_from {Path(initial['loaded']).name} #{initial['digest'][:6]}"
    return ""


def _actual_data(run: Record) -> str:
    """Describe the training data by its size and its hash."""
    data_hash = run.stored.data_digest
    if not data_hash:
        return ""
    return f"{run.stored.samples_per_epoch} samples #{data_hash[:6]}"


def _changes_at_resumes(run: Record) -> str:
    """Describe the config changes that affected training after the run began, as in "steps=4 until step 4"."""
    harmless_keys = list(ROUNDING_KEYS)
    if run.config.get("schedule._target_") in ENDLESS_SCHEDULES:
        harmless_keys += ["steps", "epochs"]
    first_step = 0
    if run.stored.parent:
        first_step = run.stored.parent.step

    changes = []
    # The changes made at a branch's first launch are skipped, because its config shows them.
    for launch in run.stored.own_launches[1:]:
        if launch.step <= first_step:
            continue
        for key, (old_value, _) in launch.changes.items():
            if affects_training(key) and key not in harmless_keys:
                changes.append(f"{key}={old_value} until step {launch.step}")
    return ", ".join(changes)


def _changes_of_steps(run: Record) -> str:
    """Say where an edit has changed the run's steps."""
    steps = run.stored.steps_with_other_results
    if not steps:
        return ""
    return f"after step {', '.join(map(str, steps))}"


def _loop_note(run: Record) -> str:
    if run.state == "left early":
        return "left early"
    return ""


def _values(run: Record, keys: list[str]) -> list[Any]:
    return [run.value(key) for key in keys]


def _group_by(records: list[Record], key: Callable[[Record], Any]) -> list[list[Record]]:
    """Group the runs by `key`. Keys are compared by `repr`, since config values need not be hashable."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(repr(key(record)), []).append(record)
    return list(groups.values())
