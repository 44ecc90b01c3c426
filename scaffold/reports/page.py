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

from scaffold.errors import Mistake
from scaffold.folder.folder import RunFolder
from scaffold.formats import cell, columns
from scaffold.reports.records import Record
from scaffold.reports.summary import Point, Summary, monitored

SHOWN = 8  # How many configs, best first, get curves and images.
STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; color: #222; max-width: 1260px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse } th, td { padding: .3em 1em; text-align: left; border-bottom: 1px solid #ddd }
section { display: flex; flex-wrap: wrap; gap: 12px } img { max-width: 100% }
figure { margin: 0; width: 290px; overflow-wrap: anywhere } figure img { width: 100%; image-rendering: pixelated }
"""
BUCKETS = 500  # A longer curve keeps the lowest and the highest point of each, so no spike is lost.


def page(folder: Path, records: list[Record]) -> str:
    summary = Summary(folder)
    keys = summary.keys(records)
    metric, _ = monitored(records)
    points = summary.points(records)
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        sections = {
            "Ranking": _table(points, metric),
            "Warning": escape(summary.code.warning()),
            "Curves: the mean over seeds, in a band of one standard deviation": _curves(points[:SHOWN]),
            f"Best {metric} against each swept key": "".join(_scatter(key, records, metric) for key in keys),
            "Latest images": "".join(map(_images, points[:SHOWN])),
        }
    body = "".join(f"<h2>{escape(title)}</h2><section>{html}</section>" for title, html in sections.items() if html)
    title = escape(folder.resolve().name)
    head = f'<meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>'
    return f'<!doctype html><html lang="en">{head}<h1>{title}</h1>{body}</html>\n'


def _table(points: list[Point], metric: str) -> str:
    rows = [{"rank": rank, **point.row(metric)} for rank, point in enumerate(points, 1)]
    lines = ["".join(f"<th>{escape(name)}</th>" for name in columns(rows))]
    for row in rows:
        lines.append("".join(f"<td>{escape(cell(value))}</td>" for value in row.values()))
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _curves(points: list[Point]) -> str:
    plots: dict[str, Axes] = {}
    for rank, point in enumerate(points):
        for name, curve in mean_curves([run.folder for run in point.runs]).items():
            if name not in plots:
                plots[name] = _axes("step", name)
            marker = "." if len(curve.steps) < 30 else ""
            plots[name].plot(curve.steps, curve.mean, color=f"C{rank}", marker=marker, label=_label(point)[:50])
            if len(point.runs) > 1:
                plots[name].fill_between(curve.steps, curve.low, curve.high, color=f"C{rank}", alpha=0.2, linewidth=0)
    if len(points) > 1:
        for axes in plots.values():
            axes.legend(fontsize=8, frameon=False)
    validation_first = sorted(plots, key=lambda name: (not name.startswith("val/"), name))
    return "".join(_embed(plots[name]) for name in validation_first)


def _scatter(key: str, records: list[Record], metric: str) -> str:
    scored = [record for record in records if record.status == "finished" and record.score is not None]
    if not scored:
        return ""
    values: list[Any] = [record.shown(key) for record in scored]
    scores = np.array([record.score for record in scored])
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
    """A metric by step: its mean over the runs, and the edges of a band of one standard deviation."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean_curves(folders: list[RunFolder]) -> dict[str, Curve]:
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
