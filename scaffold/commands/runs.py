"""`scaffold runs`: what is running, how far it is, and why a run has ended."""

import argparse
import shutil
import sys
import textwrap
import time
from contextlib import ExitStack
from datetime import datetime
from itertools import takewhile
from typing import Any

from scaffold.base.formats import cell, columns, to_csv, to_table
from scaffold.base.secrecy import masked_value
from scaffold.errors import Mistake, comma_list, did_you_mean
from scaffold.files import strict_json
from scaffold.folder.folder import open_run
from scaffold.reports.records import STATES, Record, differing_keys, find_runs

Row = dict[str, Any]
WIDEST_CELL = 24  # letters, but for a run's name
NARROWEST_NAME = 20


def main(arguments: list[str]) -> int:
    """Print a row for each run, within the terminal's width. --csv and --json have every column."""
    parser = argparse.ArgumentParser("scaffold runs", description=main.__doc__)
    parser.add_argument("folders", nargs="*", default=["outputs"], metavar="FOLDER")
    parser.add_argument("--status", action="append", choices=STATES, help="only such runs; it may be given again")
    parser.add_argument("--sort", metavar="COLUMN")
    parser.add_argument("--descending", action="store_true")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true")
    formats.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args(arguments)

    with ExitStack() as stack:
        records = find_runs([stack.enter_context(open_run(folder)) for folder in args.folders])
        records = [record for record in records if not args.status or {record.status, record.state} & {*args.status}]
        keys = differing_keys(records)
        rows = [_row(record, keys) for record in records]
    if args.sort is not None and rows:
        rows = _sorted(rows, args.sort, args.descending)
    if args.csv:
        sys.stdout.buffer.write(to_csv(rows).encode())
    elif args.json:
        print(strict_json(rows, indent=1))
    elif rows:
        scores = [f"best/{record.config.get('monitor.metric')}" for record in records]
        print(_view(rows, args.sort, [*scores, *keys], shutil.get_terminal_size((120, 24)).columns))
    else:
        print("No runs.")
    return 0


def _row(record: Record, keys: list[str]) -> Row:
    row: Row = {"run": record.folder.address, "status": record.status, "step": record.step}
    if record.stored.has_unfaithful_resume:
        row["verified"] = False
    row |= {key: masked_value(key, record.config.get(key)) for key in keys}
    row |= record.results()
    seen = record.last_sign_of_life()
    row |= {
        "run/state": record.state,
        "run/steps": record.stored.steps or None,
        "run/seconds_left": record.seconds_left(),
        "run/last_seen": seen and datetime.fromtimestamp(seen).astimezone().isoformat(timespec="seconds"),
        "run/host": record.stored.launches[-1].host if record.stored.launches else "",
        "run/bytes": record.folder.size(),
        "run/stopped_by": record.stored.stopped_by,
    }
    return row | ({"error": record.error} if record.error else {})


def _sorted(rows: list[Row], column: str, descending: bool) -> list[Row]:
    if column not in columns(rows):
        advice = did_you_mean(column, columns(rows)) or f" There are {comma_list(columns(rows), 30)}."
        raise Mistake(f"There is no column {column}.{advice}")
    with_value = [row for row in rows if row.get(column) is not None]
    is_numeric = all(isinstance(row[column], int | float) for row in with_value)
    with_value.sort(key=lambda row: row[column] if is_numeric else str(row[column]), reverse=descending)
    return with_value + [row for row in rows if row.get(column) is None]


def _view(rows: list[Row], sort: str | None, further: list[str], width: int) -> str:
    """The columns that fit, of which the `further` ones are the first to go. Below them is why runs have ended."""
    paths = [row["run"].split("/") for row in rows]
    shared = sum(takewhile(bool, (len(set(parts)) == 1 for parts in zip(*(path[:-1] for path in paths), strict=False))))
    names = [cell("/".join(path[shared:])) for path in paths]
    needed = [name for name in ("verified", sort) if name and name not in ("run", "status", "step")]
    cells = [_cells(row) | {name: _cut(cell(row.get(name)), WIDEST_CELL) for name in needed + further} for row in rows]
    table = {name: [row[name] for row in cells] for name in cells[0] if any(row[name] for row in cells)}
    name_width = min(max(5, *map(len, names)), max(NARROWEST_NAME, width // 3))
    room = width - name_width
    for name in sorted(table, key=lambda name: name not in ("status", "step", *needed)):
        used = 2 + max(len(cell(name)) + 2, *map(len, table[name]))  # as tabulate lays it out
        if used <= room:
            room -= used
        else:
            del table[name]
    table = {"run": [_cut(name, name_width + room) for name in names], **table}
    lines = [to_table([dict(zip(table, values, strict=True)) for values in zip(*table.values(), strict=True)]), ""]
    for name, row in zip(table["run"], rows, strict=True):
        if cause := row.get("error") or (row["run/stopped_by"] and f"saved and stopped by {row['run/stopped_by']}"):
            lines.append(textwrap.fill(f"{name}: {cell(cause)}", width, subsequent_indent="  ", max_lines=3))
    return "\n".join(lines).rstrip()


def _cells(row: Row) -> dict[str, str]:
    steps, seen, size = row["run/steps"], row["run/last_seen"], row["run/bytes"]
    unit = min(len(str(size)) - 1, 14) // 3
    return {
        "status": row["run/state"],
        "step": f"{row['step']}/{steps}" if steps else cell(row["step"]),
        "left": _duration(row["run/seconds_left"]),
        "seen": f"{_duration(time.time() - datetime.fromisoformat(seen).timestamp())} ago" if seen else "",
        "host": _cut(cell(row["run/host"].partition(".")[0]), 14),
        "size": f"{size / 1000**unit:.0f} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}",
    }


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, length = next((each for each in (("d", 86400), ("h", 3600), ("min", 60)) if seconds >= 2 * each[1]), ("s", 1))
    return f"{max(seconds, 0) / length:.0f} {unit}"


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2]}…{text[len(text) - (width - 1) // 2 :]}"
