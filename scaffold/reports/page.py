"""`scaffold report`: one HTML page that needs nothing beside it."""

import base64
import io
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scaffold.reports.records import Record, columns
from scaffold.reports.summary import Point, monitored, ranked, swept_keys
from scaffold.reports.table import cell

SHOWN = 8  # configs, best first, that get curves and images
STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; color: #222; max-width: 1260px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse } th, td { padding: .3em 1em; text-align: left; border-bottom: 1px solid #ddd }
section { display: flex; flex-wrap: wrap; gap: 12px } img { max-width: 100% }
figure { margin: 0; width: 290px; overflow-wrap: anywhere } figure img { width: 100%; image-rendering: pixelated }
"""


def page(folder: Path, records: list[Record]) -> str:
    keys, (metric, _) = swept_keys(folder, records), monitored(records)
    points = ranked(records, keys)
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        sections = {
            "Ranking": _table(points, metric),
            "Curves: the mean over seeds, in a band of one standard deviation": _curves(points[:SHOWN]),
            f"Best {metric} against each swept key": "".join(_against(key, records, metric) for key in keys),
            "Latest images": "".join(map(_images, points[:SHOWN])),
        }
    body = "".join(f"<h2>{escape(title)}</h2><section>{html}</section>" for title, html in sections.items() if html)
    title = escape(folder.resolve().name)
    head = f'<meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>'
    return f'<!doctype html><html lang="en">{head}<h1>{title}</h1>{body}</html>\n'


def _table(points: list[Point], metric: str) -> str:
    rows = [{"rank": rank, **point.row(metric)} for rank, point in enumerate(points, 1)]
    head = "".join(f"<th>{escape(name)}</th>" for name in columns(rows))
    body = ("".join(f"<td>{escape(cell(value))}</td>" for value in row.values()) for row in rows)
    return "<table>" + "".join(f"<tr>{cells}</tr>" for cells in (head, *body)) + "</table>"


def _curves(points: list[Point]) -> str:
    plots: dict[str, Axes] = {}
    for rank, point in enumerate(points):
        curves = []
        for run in point.runs:
            with suppress(ValueError, KeyError, AttributeError):  # A damaged file costs only its own curves.
                curves.append(run.folder.curves())
        for name in {name for each in curves for name in each if not name.startswith(("perf/", "test/"))}:
            steps = sorted({step for each in curves for step, value in each.get(name, {}).items() if value is not None})
            values = np.array([[each.get(name, {}).get(step) for step in steps] for each in curves], dtype=float)
            mean, std = np.nanmean(values, 0), np.nanstd(values, 0)
            axes = plots[name] = plots.get(name) or _axes("step", name)
            axes.plot(steps, mean, color=f"C{rank}", marker="." if len(steps) < 30 else "", label=_label(point)[:50])
            axes.fill_between(steps, mean - std, mean + std, color=f"C{rank}", alpha=0.2, linewidth=0)
    for axes in plots.values() if len(points) > 1 else ():
        axes.legend(fontsize=8, frameon=False)
    return "".join(_embed(plots[name]) for name in sorted(plots, key=lambda name: (not name.startswith("val/"), name)))


def _against(key: str, records: list[Record], metric: str) -> str:
    scored = [each for each in records if each.status == "finished" and each.score is not None]
    values: list[Any] = [each.value(key) for each in scored]
    if not values:
        return ""
    axes = _axes(key, metric)
    numeric = all(type(each) in (int, float) for each in values) and key != "seed"
    axes.scatter(
        values if numeric else [cell(each)[:20] for each in values],
        np.array([each.score for each in scored]),
        alpha=0.7,
    )
    if numeric and min(values) > 0 and max(values) >= 10 * min(values):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    return _embed(axes)


def _images(point: Point) -> str:
    root = point.runs[0].folder.path / "images"
    inside = (
        path
        for path in sorted(root.rglob("*.png"))
        if path.resolve().is_relative_to(point.runs[0].folder.path.resolve())
    )
    latest = {path.parent.relative_to(root).as_posix(): path for path in inside}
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
    axes.figure.savefig(picture := io.BytesIO(), format="svg")
    return _img(picture.getvalue(), "svg+xml", f"{axes.get_title()} against {axes.get_xlabel()}")


def _img(data: bytes, kind: str, alt: str) -> str:
    return f'<img alt="{escape(alt)}" src="data:image/{kind};base64,{base64.b64encode(data).decode()}">'
