"""Implements `scaffold runs`, which lists what is running, how far it is, and why each run has ended."""

import argparse
import shutil
import sys
import textwrap
import time
from datetime import datetime
from typing import Any

from scaffold.base.formats import cell, columns, to_csv, to_table
from scaffold.base.secrecy import masked_value
from scaffold.errors import Mistake, comma_list, did_you_mean
from scaffold.files import strict_json
from scaffold.reports.opening import open_all_runs
from scaffold.reports.records import STATES, Record, differing_keys

Row = dict[str, Any]  # one run's values, by column
Cells = dict[str, str]  # one run's text for the terminal, by column
# These widths are in characters.
MAX_CELL_WIDTH = 24  # A run's name may be wider.
MAX_HOST_WIDTH = 14
MIN_NAME_WIDTH = 20  # A name is never shortened to less.
SECONDS_BY_UNIT = {"d": 86400, "h": 3600, "min": 60}
SIZE_UNITS = ("B", "kB", "MB", "GB", "TB")


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = argparse.ArgumentParser("scaffold runs", description=main.__doc__)
    parser.add_argument(
        "folders", nargs="*", default=["outputs"], metavar="FOLDER", help="where to look; default: outputs"
    )
    parser.add_argument("--status", action="append", choices=STATES, help="list only these runs; may be repeated")
    parser.add_argument("--sort", metavar="COLUMN", help="sort by a column, such as best/val/loss")
    parser.add_argument("--descending", action="store_true", help="with --sort, put the largest first")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true", help="print the result as CSV")
    formats.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(arguments: list[str]) -> int:
    """Print a row for each run, within the terminal's width. --csv and --json have every column."""
    args = make_parser().parse_intermixed_args(arguments)

    with open_all_runs(args.folders) as records:
        if args.status:
            records = [record for record in records if record.status in args.status or record.state in args.status]
        config_keys = differing_keys(records)
        rows = [_row(record, config_keys) for record in records]
    if args.sort is not None and rows:
        rows = _sort_rows(rows, args.sort, args.descending)

    if args.csv:
        sys.stdout.buffer.write(to_csv(rows).encode())
    elif args.json:
        print(strict_json(rows, indent=1))
    elif rows:
        best_metrics = list(dict.fromkeys(f"best/{record.config.get('monitor.metric')}" for record in records))
        width = shutil.get_terminal_size((120, 24)).columns
        print(_format_for_terminal(rows, args.sort, best_metrics + config_keys, width))
    else:
        print("No runs.")
    return 0


def _row(record: Record, config_keys: list[str]) -> Row:
    stored = record.stored
    row: Row = {"run": record.folder.address, "status": record.status, "step": record.step}
    if stored.has_failed_verification:
        row["verified"] = False
    if stored.allowed:
        row["allowed"] = ", ".join(stored.allowed)
    for key in config_keys:
        row[key] = masked_value(key, record.config.get(key))
    row |= record.results()
    row |= {
        "run/state": record.state,
        "run/steps": stored.steps or None,
        "run/seconds_left": record.seconds_left(),
        "run/last_seen": _iso_time(record.last_sign_of_life()),
        "run/host": stored.launches[-1].host if stored.launches else "",
        "run/bytes": record.folder.size(),
        "run/stopped_by": stored.stopped_by,
    }
    if record.error:
        row["error"] = record.error
    return row


def _iso_time(timestamp: float | None) -> str | None:
    if not timestamp:
        return None
    local_time = datetime.fromtimestamp(timestamp).astimezone()
    return local_time.isoformat(timespec="seconds")


def _sort_rows(rows: list[Row], column: str, descending: bool) -> list[Row]:
    """Sort by a column: as numbers if it holds only numbers, and otherwise as text. Rows without a value go last."""
    known = columns(rows)
    if column not in known:
        advice = did_you_mean(column, known) or f" There are {comma_list(known, 30)}."
        raise Mistake(f"There is no column {column}.{advice}")
    with_value = [row for row in rows if row.get(column) is not None]
    without_value = [row for row in rows if row.get(column) is None]
    if all(isinstance(row[column], int | float) for row in with_value):
        with_value.sort(key=lambda row: row[column], reverse=descending)
    else:
        with_value.sort(key=lambda row: str(row[column]), reverse=descending)
    return with_value + without_value


def _format_for_terminal(rows: list[Row], sort_column: str | None, optional_columns: list[str], width: int) -> str:
    """Return a table of the columns that fit in `width`, followed by the reasons for which runs have ended."""
    important_columns = ["verified", "allowed"]
    if sort_column and sort_column not in ("run", "status", "step"):
        important_columns.append(sort_column)
    cells_by_run = []
    for row in rows:
        cells = _basic_cells(row)
        for column in important_columns + optional_columns:
            cells[column] = _shorten(cell(row.get(column)), MAX_CELL_WIDTH)
        cells_by_run.append(cells)

    names = _short_names(rows)
    longest_name = max(len("run") + 2, *map(len, names))
    name_width = min(longest_name, max(MIN_NAME_WIDTH, width // 3))
    column_widths = _fitting_columns(cells_by_run, ["status", "step", *important_columns], width - name_width)
    name_width = width - sum(column_widths.values())  # The names get whatever room is left.

    table = []
    endings = []
    for name, row, cells in zip(names, rows, cells_by_run, strict=True):
        shown_name = _shorten(name, name_width)
        shown_cells = {column: text for column, text in cells.items() if column in column_widths}
        table.append({"run": shown_name} | shown_cells)
        ending = _why_ended(row)
        if ending:
            endings.append(textwrap.fill(f"{shown_name}: {cell(ending)}", width, subsequent_indent="  ", max_lines=3))
    return "\n".join([to_table(table), "", *endings]).rstrip()


def _short_names(rows: list[Row]) -> list[str]:
    """Return each run's address without the leading folders that all the runs share."""
    paths = [row["run"].split("/") for row in rows]
    parent_paths = [path[:-1] for path in paths]
    shared = 0
    for folders in zip(*parent_paths, strict=False):
        if len(set(folders)) > 1:
            break
        shared += 1
    return [cell("/".join(path[shared:])) for path in paths]


def _fitting_columns(cells_by_run: list[Cells], first: list[str], room: int) -> dict[str, int]:
    """Choose the non-empty columns that fit in `room`, and return their widths. Those in `first` get room first."""
    widths = {}
    for column in sorted(cells_by_run[0], key=lambda column: column not in first):
        longest_cell = max(len(cells[column]) for cells in cells_by_run)
        # tabulate pads a header by two characters, and puts two more between columns.
        column_width = max(len(cell(column)) + 2, longest_cell) + 2
        if longest_cell > 0 and column_width <= room:
            widths[column] = column_width
            room -= column_width
    return widths


def _why_ended(row: Row) -> str:
    if row.get("error"):
        return row["error"]
    if row["status"] == "dropped":
        return "dropped by halving"
    if row["run/stopped_by"]:
        return f"saved and stopped by {row['run/stopped_by']}"
    return ""


def _basic_cells(row: Row) -> Cells:
    step = cell(row["step"])
    if row["run/steps"]:
        step = f"{row['step']}/{row['run/steps']}"
    seen = ""
    if row["run/last_seen"]:
        seen_at = datetime.fromisoformat(row["run/last_seen"]).timestamp()
        seen = f"{_format_duration(time.time() - seen_at)} ago"
    host = row["run/host"].partition(".")[0]
    return {
        "status": row["run/state"],
        "step": step,
        "left": _format_duration(row["run/seconds_left"]),
        "seen": seen,
        "host": _shorten(cell(host), MAX_HOST_WIDTH),
        "size": _format_size(row["run/bytes"]),
    }


def _format_duration(seconds: float | None) -> str:
    """Return a duration in the largest unit of which it has at least two."""
    if seconds is None:
        return ""
    for unit, length in SECONDS_BY_UNIT.items():
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def _format_size(size: int) -> str:
    digits = len(str(size))
    power = min((digits - 1) // 3, len(SIZE_UNITS) - 1)
    return f"{size / 1000**power:.0f} {SIZE_UNITS[power]}"


def _shorten(text: str, width: int) -> str:
    """Replace the middle of a text with an ellipsis, if the text is longer than `width`."""
    if len(text) <= width:
        return text
    head_length = width // 2
    tail_length = (width - 1) // 2
    return f"{text[:head_length]}…{text[len(text) - tail_length :]}"
