"""The curves of a report: the mean over a config's runs, thinned to what a plot can show."""

import sys
from array import array
from typing import NamedTuple

import numpy as np

from scaffold.errors import Mistake
from scaffold.runs.folder import RunFolder

BUCKETS = 500  # A longer curve keeps the lowest and the highest point of each, so no spike is lost.


class Curve(NamedTuple):
    """A metric by step: its mean over the runs, and the edges of a band of one standard deviation."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean_curves(folders: list[RunFolder]) -> dict[str, Curve]:
    """The curve of each training and validation metric."""
    by_metric: dict[str, list[np.ndarray]] = {}
    for folder in folders:
        try:
            for name, points in _read(folder).items():
                by_metric.setdefault(name, []).append(np.frombuffer(points).reshape(-1, 2))
        except Mistake as error:  # A damaged file costs only its own curves.
            print(error, file=sys.stderr)
    return {name: _thinned(_mean_of(runs)) for name, runs in by_metric.items()}


def _read(folder: RunFolder) -> "dict[str, array[float]]":
    """For each metric, steps and values in turn. Python's own floats would take several times the memory."""
    points: dict[str, array[float]] = {}
    for step, values in folder.logged_rows():
        for name, value in values.items():
            if value is not None and not name.startswith(("perf/", "test/")):
                points.setdefault(name, array("d")).extend((step, value))
    return points


def _mean_of(runs: list[np.ndarray]) -> Curve:
    all_steps, values = np.concatenate(runs).T
    steps, places, counts = np.unique(all_steps, return_inverse=True, return_counts=True)
    mean = np.bincount(places, values) / counts
    std = np.sqrt(np.bincount(places, (values - mean[places]) ** 2) / counts)
    return Curve(steps, mean, mean - std, mean + std)


def _thinned(curve: Curve) -> Curve:
    length = len(curve.steps)
    if length <= 2 * BUCKETS:
        return curve
    kept = {0, length - 1}
    for bucket in np.array_split(np.arange(length), BUCKETS):
        kept |= {bucket[curve.mean[bucket].argmin()], bucket[curve.mean[bucket].argmax()]}
    return Curve(*(column[sorted(kept)] for column in curve))
