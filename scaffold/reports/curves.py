"""Read the logged metrics of several runs, and average them into one curve for each metric."""

import re
import sys
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from scaffold.errors import Mistake
from scaffold.folder.folder import RunFolder
from scaffold.reports.records import Record

BUCKETS = 500  # A long curve is split into this many buckets, and keeps only the lowest and highest point of each.
BEYOND_ANY_STEP = 2.0**40
CELL = re.compile(r"(.*?)((?:/\d{1,9})+)", re.DOTALL)  # the name of one number of a vector or a table, as in `recall/3`
MAX_VECTOR_CURVES = 10


class Curve(NamedTuple):
    """A curve holds a metric's mean over the runs at each step, and a band of one sample standard deviation."""

    x: np.ndarray  # the steps, or the runs' mean count of samples or tokens at those steps
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class _Series(NamedTuple):
    """A series holds one value for each of some steps of a run."""

    steps: np.ndarray
    values: np.ndarray


def mean_curves(runs: list[Record], x: str) -> dict[str, Curve]:
    """Return the curve of each metric that these runs logged. `x` is "step", "samples" or "tokens"."""
    tables_by_metric: dict[str, list[np.ndarray]] = {}
    for run in runs:
        try:
            tables = _tables_of(run, x)
        except Mistake as error:  # Leave out only this run's curves.
            print(error, file=sys.stderr)
            continue
        for name, table in tables.items():
            tables_by_metric.setdefault(name, []).append(table)
    return {name: _downsample(_average(tables)) for name, tables in tables_by_metric.items()}


def take_tables(curves: dict[str, Curve]) -> dict[str, np.ndarray]:
    """Remove the curves of the cells of tables and long vectors, and return the latest values of each as a 2-d array.

    A cell that was never finite is NaN. Further dimensions become rows.
    """
    cells_by_table: dict[str, dict[tuple[int, ...], str]] = {}
    for name in curves:
        match = CELL.fullmatch(name)
        if match:
            index = tuple(map(int, match[2].split("/")[1:]))
            cells_by_table.setdefault(match[1], {})[index] = name

    tables = {}
    for table_name, cells in cells_by_table.items():
        if len(cells) <= MAX_VECTOR_CURVES and all(len(index) == 1 for index in cells):
            continue
        rows = _ranks_of(index[:-1] for index in cells)
        columns = _ranks_of(index[-1] for index in cells)
        table = np.full((len(rows), len(columns)), np.nan)
        for index, name in cells.items():
            means = curves.pop(name).mean
            if len(means):
                table[rows[index[:-1]], columns[index[-1]]] = means[-1]
        tables[table_name] = table
    return tables


def _ranks_of(values: Iterable[Any]) -> dict[Any, int]:
    return {value: rank for rank, value in enumerate(sorted(set(values)))}


def _tables_of(run: Record, x: str) -> dict[str, np.ndarray]:
    """Return an N×3 array for each of the run's metrics, with the columns step, value and position on the x axis."""
    metrics = _read_metrics(run.folder)
    if not metrics:
        return {}
    axis = _x_axis(run, metrics, x)
    tables = {}
    for name, series in metrics.items():
        positions = np.interp(series.steps, axis.steps, axis.values, right=np.nan)
        table = np.column_stack([series.steps, series.values, positions])
        tables[name] = table[~np.isnan(positions)]  # After the last logged token count, the position is unknown.
    return tables


def _x_axis(run: Record, metrics: dict[str, _Series], x: str) -> _Series:
    """Return the number of steps, samples or tokens done after certain steps. In between, it grows linearly."""
    if x == "tokens":
        if "train/tokens" not in metrics:
            raise Mistake(f"{run.folder.address} has not logged train/tokens; a task does if its loss is a Mean.")
        tokens = metrics["train/tokens"]
        return _Series(np.append(0, tokens.steps), np.append(0, tokens.values))
    if x == "step":
        ends = np.array([0, BEYOND_ANY_STEP])
        return _Series(ends, ends)

    stages = run.batch_sizes()
    if not stages:
        raise Mistake(f"{run.folder.address} has a batch sampler, so its samples are not counted.")
    first_steps, sizes = np.array(stages).T
    boundaries = np.append(first_steps - 1, BEYOND_ANY_STEP)
    samples_per_stage = np.diff(boundaries) * sizes
    return _Series(boundaries, np.append(0, np.cumsum(samples_per_stage)))


def _read_metrics(folder: RunFolder) -> dict[str, _Series]:
    """Read metrics.jsonl, leaving out timings, test metrics and values that are not finite."""
    # Each array holds steps and values in turn. Lists of Python floats would take several times the memory.
    buffers: dict[str, array[float]] = {}
    for step, values in folder.logged_rows():
        for name, value in values.items():
            if value is not None and not name.startswith(("perf/", "test/")):
                buffers.setdefault(name, array("d")).extend((step, value))
    metrics = {}
    for name, buffer in buffers.items():
        numbers = np.frombuffer(buffer)
        metrics[name] = _Series(steps=numbers[0::2], values=numbers[1::2])
    return metrics


def _average(tables: list[np.ndarray]) -> Curve:
    """Average the rows that have the same step, over the tables that `_tables_of` gave for one metric."""
    steps, values, positions = np.concatenate(tables).T
    _, step_index, counts = np.unique(steps, return_inverse=True, return_counts=True)
    x = np.bincount(step_index, weights=positions) / counts
    mean = np.bincount(step_index, weights=values) / counts
    squared_errors = (values - mean[step_index]) ** 2
    variance = np.bincount(step_index, weights=squared_errors) / np.maximum(counts - 1, 1)
    std = np.sqrt(variance)
    return Curve(x, mean, low=mean - std, high=mean + std)


def _downsample(curve: Curve) -> Curve:
    """Reduce a long curve to about 2 × BUCKETS points, without losing its spikes or its ends."""
    length = len(curve.x)
    if length <= 2 * BUCKETS:
        return curve
    kept = {0, length - 1}
    for bucket in np.array_split(np.arange(length), BUCKETS):
        values = curve.mean[bucket]
        kept.add(bucket[values.argmin()])
        kept.add(bucket[values.argmax()])
    indices = sorted(kept)
    return Curve(curve.x[indices], curve.mean[indices], curve.low[indices], curve.high[indices])
