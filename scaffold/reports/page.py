"""The report: one HTML page that needs nothing beside it."""

import base64
import io
import sys
from array import array
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scaffold.base.formats import cell, columns
from scaffold.errors import Mistake
from scaffold.folder.folder import RunFolder
from scaffold.reports.points import Point, Ranking
from scaffold.reports.records import Record

SHOWN = 8  # How many configs, best first, get curves and images.
STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; color: #222; max-width: 1260px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse } th, td { padding: .3em 1em; text-align: left; border-bottom: 1px solid #ddd }
section { display: flex; flex-wrap: wrap; gap: 12px } img { max-width: 100% }
figure { margin: 0; width: 290px; overflow-wrap: anywhere } figure img { width: 100%; image-rendering: pixelated }
"""
BUCKETS = 500  # A longer curve keeps the lowest and the highest point of each, so no spike is lost.


def page(folder: Path, records: list[Record], x: str) -> str:
    """`x` is what the curves are plotted against: step, samples or tokens."""
    ranking = Ranking.of(records)
    points = ranking.points[:SHOWN]
    metric = ranking.metric
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        sections = {
            "Ranking": _table([{"rank": rank, **row} for rank, row in enumerate(ranking.rows(), 1)]),
            "Warning": escape(ranking.code.warning()),
            "Curves: the mean over seeds, in a band of one standard deviation": _curves(points, x),
            f"{metric} against each swept key": "".join(_scatter(key, records, metric) for key in ranking.keys),
            "Latest images": "".join(map(_images, points)),
        }
    body = "".join(f"<h2>{escape(title)}</h2><section>{html}</section>" for title, html in sections.items() if html)
    title = escape(folder.resolve().name)
    head = f'<meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>'
    return f'<!doctype html><html lang="en">{head}<h1>{title}</h1>{body}</html>\n'


def _table(rows: list[dict[str, Any]]) -> str:
    lines = ["".join(f"<th>{escape(name)}</th>" for name in columns(rows))]
    for row in rows:
        lines.append("".join(f"<td>{escape(cell(value))}</td>" for value in row.values()))
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _curves(points: list[Point], x: str) -> str:
    plots: dict[str, Axes] = {}
    for rank, point in enumerate(points):
        for name, curve in mean_curves(point.runs, x).items():
            if name not in plots:
                plots[name] = _axes(x, name)
            marker = "." if len(curve.x) < 30 else ""
            plots[name].plot(curve.x, curve.mean, color=f"C{rank}", marker=marker, label=_label(point)[:50])
            if len(point.runs) > 1:
                plots[name].fill_between(curve.x, curve.low, curve.high, color=f"C{rank}", alpha=0.2, linewidth=0)
    if len(points) > 1:
        for axes in plots.values():
            axes.legend(fontsize=8, frameon=False)
    validation_first = sorted(plots, key=lambda name: (not name.startswith("val/"), name))
    return "".join(_embed(plots[name]) for name in validation_first)


def _scatter(key: str, records: list[Record], metric: str) -> str:
    scored = [record for record in records if record.status == "finished" and record.results().get(metric) is not None]
    if not scored:
        return ""
    values: list[Any] = [record.shown(key) for record in scored]
    scores = np.array([record.results()[metric] for record in scored])
    is_numeric = all(type(value) in (int, float) for value in values) and key != "seed"
    axes = _axes(key, metric)
    axes.scatter(values if is_numeric else [cell(value)[:20] for value in values], scores, alpha=0.7)
    if is_numeric and min(values) > 0 and max(values) >= 10 * min(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    return _embed(axes)


def _images(point: Point) -> str:
    folder = point.runs[0].folder.path
    latest = {}
    for path in sorted((folder / "images").rglob("*.png")):
        if path.resolve().is_relative_to(folder.resolve()):  # A link must not bring another file into the page.
            latest[path.parent.relative_to(folder / "images").as_posix()] = path
    return "".join(
        f"<figure>{_img(path.read_bytes(), 'png', tag)}"
        f"<figcaption>{escape(tag)}, step {escape(path.stem.lstrip('0'))}<br>"
        f"{escape(_label(point))}</figcaption></figure>"
        for tag, path in latest.items()
    )


def _label(point: Point) -> str:
    return " ".join(f"{key}={cell(value)}" for key, value in point.values.items())


def _axes(x: str, title: str) -> Axes:
    return Figure((4.2, 3), layout="constrained").add_subplot(xlabel=x, title=title)


def _embed(axes: Any) -> str:
    picture = io.BytesIO()
    axes.figure.savefig(picture, format="svg")
    return _img(picture.getvalue(), "svg+xml", f"{axes.get_title()} against {axes.get_xlabel()}")


def _img(data: bytes, kind: str, alt: str) -> str:
    return f'<img alt="{escape(alt)}" src="data:image/{kind};base64,{base64.b64encode(data).decode()}">'


class Curve(NamedTuple):
    """A metric's mean over the runs at each step, and the edges of a band of one sample standard deviation."""

    x: np.ndarray  # the steps, or the runs' mean count of samples or tokens there
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean_curves(runs: list[Record], x: str) -> dict[str, Curve]:
    by_metric: dict[str, list[np.ndarray]] = {}
    for run in runs:
        try:
            curves = {name: np.frombuffer(points).reshape(-1, 2) for name, points in _read(run.folder).items()}
            for name, points in curves.items():
                counts = np.interp(points[:, 0], *_counts_by_step(run, curves, x), right=np.nan)
                by_metric.setdefault(name, []).append(np.column_stack([points, counts])[~np.isnan(counts)])
        except Mistake as error:  # It costs only this run's curves.
            print(error, file=sys.stderr)
    return {name: _thinned(_mean_of(runs)) for name, runs in by_metric.items()}


def _counts_by_step(run: Record, curves: dict[str, np.ndarray], x: str) -> tuple[np.ndarray, np.ndarray]:
    """Some steps, and the count of `x` after each. Between them it rises evenly."""
    if x == "tokens":
        if "train/tokens" not in curves:
            raise Mistake(f"{run.folder.address} has not logged train/tokens; a task does if its loss is a Mean.")
        return np.append(0, curves["train/tokens"][:, 0]), np.append(0, curves["train/tokens"][:, 1])
    sizes = [[1, 1]] if x == "step" else run.batch_sizes()
    if not sizes:
        raise Mistake(f"{run.folder.address} has a batch sampler, so its samples are not counted.")
    steps = np.array([*(first - 1 for first, _ in sizes), 2.0**40])
    return steps, np.append(0, np.cumsum(np.diff(steps) * [size for _, size in sizes]))


def _read(folder: RunFolder) -> "dict[str, array[float]]":
    """For each metric, steps and values in turn. Python's own floats would take several times the memory."""
    points: dict[str, array[float]] = {}
    for step, values in folder.logged_rows():
        for name, value in values.items():
            if value is not None and not name.startswith(("perf/", "test/")):
                points.setdefault(name, array("d")).extend((step, value))
    return points


def _mean_of(runs: list[np.ndarray]) -> Curve:
    steps, values, x = np.concatenate(runs).T
    _, places, counts = np.unique(steps, return_inverse=True, return_counts=True)
    mean = np.bincount(places, values) / counts
    std = np.sqrt(np.bincount(places, (values - mean[places]) ** 2) / np.maximum(counts - 1, 1))
    return Curve(np.bincount(places, x) / counts, mean, mean - std, mean + std)


def _thinned(curve: Curve) -> Curve:
    length = len(curve.x)
    if length <= 2 * BUCKETS:
        return curve
    kept = {0, length - 1}
    for bucket in np.array_split(np.arange(length), BUCKETS):
        kept |= {bucket[curve.mean[bucket].argmin()], bucket[curve.mean[bucket].argmax()]}
    return Curve(*(column[sorted(kept)] for column in curve))
