"""`scaffold table`: a row for each config, with the mean and the spread of any metrics over its seeds."""

import argparse
import math
import re
import sys
from contextlib import ExitStack
from typing import Any

from tabulate import tabulate

from scaffold.base.formats import cell, columns, to_csv
from scaffold.errors import Mistake, comma_list, did_you_mean
from scaffold.folder.folder import open_run
from scaffold.reports.points import Point, Ranking
from scaffold.reports.records import Record, find_runs

LATEX_ESCAPES = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}"},
    **{"[": "{[}", "*": "{*}"},  # At the start of a row, they would be arguments of the line break before it.
}


def main(arguments: list[str]) -> int:
    """Print the mean and the sample standard deviation over each config's finished runs, best config first."""
    parser = argparse.ArgumentParser("scaffold table", description=main.__doc__)
    parser.add_argument("folders", nargs="+", metavar="FOLDER")
    parser.add_argument("--metric", action="append", metavar="NAME", help="default: the best score, and all test/")
    parser.add_argument("--format", choices=("markdown", "csv", "latex"), default="markdown")
    args = parser.parse_intermixed_args(arguments)

    with ExitStack() as stack:
        records = find_runs([stack.enter_context(open_run(folder, "code")) for folder in args.folders])
        ranking = Ranking.of(records)
        points = [point for point in ranking.points if point.counted]
        if not points:
            raise Mistake(f"There is no finished run in {comma_list(args.folders)}.")
        metrics = _metrics(args.metric, ranking)
        for line in filter(None, [*_omissions(records, points, metrics), ranking.code.warning()]):
            print(cell(line), file=sys.stderr)
    if args.format == "csv":
        sys.stdout.buffer.write(to_csv([_exact_row(point, metrics) for point in points]).encode())
    else:
        print((_latex if args.format == "latex" else _markdown)(points, metrics))
    return 0


def _metrics(asked: list[str] | None, ranking: Ranking) -> list[str]:
    known = columns([run.results() for point in ranking.points for run in point.counted])
    for name in asked or ():
        if name not in known:
            raise Mistake(
                f"No finished run has {name}.{did_you_mean(name, known) or f' There are {comma_list(known, 30)}.'}"
            )
    default = [name for name in (ranking.metric, *known) if name == ranking.metric or name.startswith("test/")]
    return list(dict.fromkeys(asked or [name for name in default if name in known] or known))


def _omissions(records: list[Record], points: list[Point], metrics: list[str]) -> list[str]:
    counted = {run.folder: run for point in points for run in point.counted}
    lines = []
    for record in records:
        if record.folder not in counted:
            reason = "repeats another run's config and seed" if record.status == "finished" else f"is {record.state}"
            lines.append(f"{record.folder.address} {reason}, so it is left out.")
        elif lacking := [name for name in metrics if record.results().get(name) is None]:
            lines.append(
                f"{record.folder.address} has no finite {comma_list(lacking)}, so its row has no mean of that."
            )
    return lines


def _exact_row(point: Point, metrics: list[str]) -> dict[str, Any]:
    row = dict(point.values)
    for name in metrics:
        for word, number in zip(("mean", "std"), point.spread(name), strict=True):
            row[f"{name} {word}"] = None if math.isnan(number) else number
    return row | {"runs": len(point.counted)}


def _rounded(mean: float, std: float) -> list[str]:
    """The spread to two significant digits, and the mean to the same place. With no spread, that has four."""
    if math.isnan(mean):
        return []
    scale, digits = (std, 2) if std > 0 else (mean, 4)
    places = digits - 1 - int(f"{scale:.{digits - 1}e}".partition("e")[2])
    return [f"{round(number, places):.{max(places, 0)}f}" for number in (mean, std) if not math.isnan(number)]


def _markdown(points: list[Point], metrics: list[str]) -> str:
    def text(value: Any) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", _shown(value))

    rows = []
    for point in points:
        figures = [" ± ".join(_rounded(*point.spread(name))) for name in metrics]
        rows.append([*map(text, point.values.values()), *figures, len(point.counted)])
    return tabulate(rows, [*map(text, [*points[0].values, *metrics]), "runs"], "github", disable_numparse=True)


def _latex(points: list[Point], metrics: list[str]) -> str:
    def text(value: Any) -> str:
        return "".join(LATEX_ESCAPES.get(letter, letter) for letter in _shown(value)).replace("--", "-{}-")

    def number(parts: list[str]) -> str:
        return "$" + r" \pm ".join(parts) + "$" if parts else ""

    rows = [[*map(text, [*points[0].values, *metrics]), "runs"]]
    for point in points:
        figures = [number(_rounded(*point.spread(name))) for name in metrics]
        rows.append([*map(text, point.values.values()), *figures, str(len(point.counted))])
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    begin = rf"\begin{{tabular}}{{{'l' * len(points[0].values)}{'r' * (len(metrics) + 1)}}}"
    return "\n".join([begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])


def _shown(value: Any) -> str:
    """A config's value. It is not rounded, since two rows could then read the same."""
    return "null" if value is None else cell(str(value))
