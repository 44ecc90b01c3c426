"""Implements `scaffold table`, which prints each config's mean and standard deviation over its seeds."""

import argparse
import math
import re
import sys
from typing import Any

from tabulate import tabulate

from scaffold.base.formats import cell, columns, to_csv
from scaffold.errors import Mistake, comma_list, did_you_mean
from scaffold.reports.opening import open_all_runs
from scaffold.reports.points import Point, Ranking
from scaffold.reports.records import Record

MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|\b_|_\b")  # An underscore inside a word needs no escape.
LATEX_ESCAPES = {
    "&": r"\&",
    "%": r"\%",
    "$": r"\$",
    "#": r"\#",
    "_": r"\_",
    "{": r"\{",
    "}": r"\}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    # At the start of a row, LaTeX would read these two as arguments of the preceding line break.
    "[": "{[}",
    "*": "{*}",
}


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = argparse.ArgumentParser("scaffold table", description=main.__doc__)
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help="runs or sweeps, as paths or URLs")
    parser.add_argument(
        "--metric", action="append", metavar="NAME", help="may be repeated; default: the monitored and the test metrics"
    )
    parser.add_argument("--format", choices=("markdown", "csv", "latex"), default="markdown", help="default: markdown")
    return parser


def main(arguments: list[str]) -> int:
    """Print the mean and the sample standard deviation over each config's finished runs, best config first."""
    args = make_parser().parse_intermixed_args(arguments)

    with open_all_runs(args.folders, "code") as records:
        ranking = Ranking.of(records)
        points = [point for point in ranking.points if point.counted]
        if not points:
            raise Mistake(f"There is no finished run in {comma_list(args.folders)}.")
        metrics = _choose_metrics(args.metric, ranking)
        notes = _describe_omissions(records, points, metrics)
        code_warning = ranking.code.warning()
        if code_warning:
            notes.append(code_warning)
    for note in notes:
        print(cell(note), file=sys.stderr)

    if args.format == "csv":
        rows = [_unrounded_row(point, metrics) for point in points]
        sys.stdout.buffer.write(to_csv(rows).encode())
    elif args.format == "latex":
        print(_latex_table(points, metrics))
    else:
        print(_markdown_table(points, metrics))
    return 0


def _counted_runs(points: list[Point]) -> list[Record]:
    """Return the runs that the means are taken over."""
    runs = []
    for point in points:
        runs += point.counted
    return runs


def _choose_metrics(asked: list[str] | None, ranking: Ranking) -> list[str]:
    """Return the metrics that were asked for. By default, return the monitored and the test metrics, or else all."""
    known = columns([run.results() for run in _counted_runs(ranking.points)])
    if asked:
        for name in asked:
            if name not in known:
                advice = did_you_mean(name, known) or f" There are {comma_list(known, 30)}."
                raise Mistake(f"No finished run has {name}.{advice}")
        return list(dict.fromkeys(asked))
    default = [name for name in known if name.startswith("test/")]
    if ranking.metric in known:
        default.insert(0, ranking.metric)
    return default or known


def _describe_omissions(records: list[Record], points: list[Point], metrics: list[str]) -> list[str]:
    """Return a line for each run that the table leaves out, or that lacks one of the metrics."""
    counted_folders = {run.folder for run in _counted_runs(points)}
    lines = []
    for record in records:
        address = record.folder.address
        if record.folder in counted_folders:
            results = record.results()
            lacking = [name for name in metrics if results.get(name) is None]
            if lacking:
                lines.append(f"{address} has no finite {comma_list(lacking)}, so its row has no mean of that.")
        elif record.status == "finished":
            lines.append(f"{address} repeats another run's config and seed, so it is left out.")
        else:
            lines.append(f"{address} is {record.state}, so it is left out.")
    return lines


def _unrounded_row(point: Point, metrics: list[str]) -> dict[str, Any]:
    row = dict(point.values)
    for name in metrics:
        mean, std = point.spread(name)
        row[f"{name} mean"] = _none_if_nan(mean)
        row[f"{name} std"] = _none_if_nan(std)
    row["runs"] = len(point.counted)
    return row


def _none_if_nan(number: float) -> float | None:
    return None if math.isnan(number) else number


def _rounded(mean: float, std: float) -> list[str]:
    """Round the standard deviation to two significant digits, and the mean to the same decimal place.

    If the standard deviation is zero or NaN, the mean gets four significant digits. A NaN is left out of the result.
    """
    if math.isnan(mean):
        return []
    places = _decimal_places(mean, significant_digits=4)
    if std > 0:
        places = _decimal_places(std, significant_digits=2)
    texts = []
    for number in (mean, std):
        if not math.isnan(number):
            texts.append(f"{round(number, places):.{max(places, 0)}f}")
    return texts


def _decimal_places(number: float, significant_digits: int) -> int:
    """Return the `ndigits` for `round` that leaves a number with that many significant digits."""
    # The exponent is read after rounding, because 0.0996 becomes 0.10 and so needs one place fewer.
    scientific = f"{number:.{significant_digits - 1}e}"
    exponent = int(scientific.partition("e")[2])
    return significant_digits - 1 - exponent


def _markdown_table(points: list[Point], metrics: list[str]) -> str:
    header = [_markdown_text(name) for name in [*points[0].values, *metrics, "runs"]]
    rows = []
    for point in points:
        row = [_markdown_text(value) for value in point.values.values()]
        for name in metrics:
            mean, std = point.spread(name)
            row.append(" ± ".join(_rounded(mean, std)))
        row.append(str(len(point.counted)))
        rows.append(row)
    return tabulate(rows, header, "github", disable_numparse=True)


def _markdown_text(value: Any) -> str:
    return MARKDOWN_SPECIAL.sub(r"\\\g<0>", _config_text(value))


def _latex_table(points: list[Point], metrics: list[str]) -> str:
    config_columns = list(points[0].values)
    alignment = "l" * len(config_columns) + "r" * (len(metrics) + 1)
    header = [_latex_text(name) for name in [*config_columns, *metrics, "runs"]]
    lines = [r"\begin{tabular}{" + alignment + "}", r"\toprule", _latex_row(header), r"\midrule"]
    for point in points:
        row = [_latex_text(value) for value in point.values.values()]
        for name in metrics:
            mean, std = point.spread(name)
            row.append(_latex_number(mean, std))
        row.append(str(len(point.counted)))
        lines.append(_latex_row(row))
    lines += [r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines)


def _latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex_number(mean: float, std: float) -> str:
    texts = _rounded(mean, std)
    if not texts:
        return ""
    return "$" + r" \pm ".join(texts) + "$"


def _latex_text(value: Any) -> str:
    text = _config_text(value).translate(str.maketrans(LATEX_ESCAPES))
    return text.replace("--", "-{}-")  # LaTeX would join two hyphens into a dash.


def _config_text(value: Any) -> str:
    """Return a config value as text. It is not rounded, because two different rows could then look the same."""
    if value is None:
        return "null"
    return cell(str(value))
