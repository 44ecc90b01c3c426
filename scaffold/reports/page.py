"""Build the report: one self-contained HTML page with a ranking, curves and images."""

import base64
import io
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scaffold.base.formats import cell, columns
from scaffold.reports.curves import Curve, mean_curves, take_tables
from scaffold.reports.points import Point, Ranking
from scaffold.reports.records import Record

PLOTTED_CONFIGS = 8  # Only this many of the best configs get curves and images.
STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; color: #222; max-width: 1260px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse } th, td { padding: .3em 1em; text-align: left; border-bottom: 1px solid #ddd }
section { display: flex; flex-wrap: wrap; gap: 12px } img { max-width: 100% }
figure { margin: 0; width: 290px; overflow-wrap: anywhere } figure img { width: 100%; image-rendering: pixelated }
"""


def page(folder: Path, records: list[Record], x: str) -> str:
    """Return the HTML of the report on these runs. The curves are plotted against `x`: step, samples or tokens."""
    ranking = Ranking.of(records)
    best_points = ranking.points[:PLOTTED_CONFIGS]
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        curves = [mean_curves(point.runs, x) for point in best_points]
        heat_maps = ""
        for point, point_curves in zip(best_points, curves, strict=True):
            for name, table in take_tables(point_curves).items():
                heat_maps += _heat_map(name, table, _label(point)[:50])
        curve_plots = _curve_plots(best_points, curves, x)
        scatter_plots = [_scatter_plot(records, key, ranking.metric) for key in ranking.keys]
    sections = {
        "Ranking": _ranking_table(ranking),
        "Warning": escape(ranking.code.warning()),
        "Curves: the mean over seeds, in a band of one standard deviation": curve_plots,
        "Tables and long vectors: the latest mean over seeds": heat_maps,
        f"{ranking.metric} against each swept key": "".join(scatter_plots),
        "Latest images": "".join(map(_latest_images, best_points)),
    }
    body = ""
    for heading, html in sections.items():
        if html:
            body += f"<h2>{escape(heading)}</h2><section>{html}</section>"
    title = escape(folder.resolve().name)
    head = f'<meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>'
    return f'<!doctype html><html lang="en">{head}<h1>{title}</h1>{body}</html>\n'


def _ranking_table(ranking: Ranking) -> str:
    rows = [{"rank": rank, **row} for rank, row in enumerate(ranking.rows(), start=1)]
    html = _table_row("th", columns(rows))
    for row in rows:
        texts = [cell(value) for value in row.values()]
        html += _table_row("td", texts)
    return f"<table>{html}</table>"


def _table_row(tag: str, texts: list[str]) -> str:
    cells = "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
    return f"<tr>{cells}</tr>"


def _curve_plots(points: list[Point], curves: list[dict[str, Curve]], x: str) -> str:
    """Return one plot for each metric, with a curve for each point. The validation metrics come first."""
    plots: dict[str, Axes] = {}
    for rank, point in enumerate(points):
        color = f"C{rank}"
        label = _label(point)[:50]
        for name, curve in curves[rank].items():
            if name not in plots:
                plots[name] = _new_plot(x, title=name)
            axes = plots[name]
            marker = "." if len(curve.x) < 30 else ""
            axes.plot(curve.x, curve.mean, color=color, marker=marker, label=label)
            if len(point.runs) > 1:
                axes.fill_between(curve.x, curve.low, curve.high, color=color, alpha=0.2, linewidth=0)

    html = ""
    for name in sorted(plots, key=lambda name: (not name.startswith("val/"), name)):
        if len(points) > 1:
            plots[name].legend(fontsize=8, frameon=False)
        html += _plot_as_img(plots[name])
    return html


def _heat_map(name: str, table: np.ndarray, label: str) -> str:
    axes = _new_plot(label, title=name)
    image = axes.imshow(table, aspect="auto", interpolation="nearest")
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.figure.colorbar(image)
    return _plot_as_img(axes, alt=f"{name} {label}".strip())


def _scatter_plot(records: list[Record], key: str, metric: str) -> str:
    """Return a plot of each finished run's metric against its value of a config key, or "" if no run has the metric."""
    key_values = []
    metric_values = []
    for record in records:
        metric_value = record.results().get(metric)
        if record.status == "finished" and metric_value is not None:
            key_values.append(record.shown(key))
            metric_values.append(metric_value)
    if not metric_values:
        return ""

    axes = _new_plot(key, title=metric)
    are_numbers = all(type(value) in (int, float) for value in key_values)
    if key == "seed" or not are_numbers:
        categories = [cell(value)[:20] for value in key_values]
        axes.scatter(categories, metric_values, alpha=0.7)
        return _plot_as_img(axes)

    axes.scatter(key_values, metric_values, alpha=0.7)
    smallest = min(key_values)
    if smallest > 0 and max(key_values) >= 10 * smallest:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    return _plot_as_img(axes)


def _latest_images(point: Point) -> str:
    """Return a figure with the last image of each tag that the point's first run logged."""
    run_folder = point.runs[0].folder.path
    images_folder = run_folder / "images"
    latest = {}
    for path in sorted(images_folder.rglob("*.png")):
        # A symbolic link must not bring a file from outside the run into the page.
        if path.resolve().is_relative_to(run_folder.resolve()):
            tag = path.parent.relative_to(images_folder).as_posix()
            latest[tag] = path

    html = ""
    for tag, path in latest.items():
        image = _img(path.read_bytes(), "png", alt=tag)
        step = path.stem.lstrip("0")
        caption = f"{escape(tag)}, step {escape(step)}<br>{escape(_label(point))}"
        html += f"<figure>{image}<figcaption>{caption}</figcaption></figure>"
    return html


def _label(point: Point) -> str:
    return " ".join(f"{key}={cell(value)}" for key, value in point.values.items())


def _new_plot(xlabel: str, title: str) -> Axes:
    figure = Figure((4.2, 3), layout="constrained")
    return figure.add_subplot(xlabel=xlabel, title=title)


def _plot_as_img(axes: Any, alt: str = "") -> str:
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg")
    return _img(svg.getvalue(), "svg+xml", alt=alt or f"{axes.get_title()} against {axes.get_xlabel()}")


def _img(data: bytes, image_type: str, alt: str) -> str:
    """Return an <img> element that has the image's bytes inside it."""
    encoded = base64.b64encode(data).decode()
    return f'<img alt="{escape(alt)}" src="data:image/{image_type};base64,{encoded}">'
