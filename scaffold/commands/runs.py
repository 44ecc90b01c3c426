"""`scaffold runs`: a table of runs."""

import argparse
import sys
from pathlib import Path
from typing import Any

from scaffold.errors import Mistake, listed, nearest
from scaffold.files import strict_json
from scaffold.formats import columns, to_csv, to_table
from scaffold.reports.records import Record, differing_keys, find_runs
from scaffold.secrecy import masked_value


def main(arguments: list[str]) -> int:
    """Print a row for each run: its status, the config keys that differ among the runs, and its metrics."""
    parser = argparse.ArgumentParser("scaffold runs", description=main.__doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=[Path("outputs")], metavar="FOLDER")
    parser.add_argument("--sort", metavar="COLUMN")
    parser.add_argument("--descending", action="store_true")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true")
    formats.add_argument("--json", action="store_true")
    args = parser.parse_args(arguments)

    records = find_runs(args.folders)
    keys = differing_keys(records)
    rows = [_row(record, keys) for record in records]
    if args.sort is not None:
        rows = _sorted(rows, args.sort, args.descending)
    if args.csv:
        sys.stdout.buffer.write(to_csv(rows).encode())
    elif args.json:
        print(strict_json(rows, indent=1))
    else:
        print(to_table(rows) if rows else "No runs.")
    return 0


def _row(record: Record, keys: list[str]) -> dict[str, Any]:
    row: dict[str, Any] = {"run": str(record.folder.path), "status": record.status, "step": record.step}
    if record.stored.has_unfaithful_resume:
        row["verified"] = False
    row |= {key: masked_value(key, record.config.get(key)) for key in keys}
    row |= record.results()
    if record.error:
        row["error"] = record.error
    return row


def _sorted(rows: list[dict[str, Any]], column: str, descending: bool) -> list[dict[str, Any]]:
    if column not in columns(rows):
        advice = nearest(column, columns(rows)) or f" There are {listed(columns(rows), 30)}."
        raise Mistake(f"There is no column {column}.{advice}")
    with_value = [row for row in rows if row.get(column) is not None]
    is_numeric = all(isinstance(row[column], int | float) for row in with_value)
    with_value.sort(key=lambda row: row[column] if is_numeric else str(row[column]), reverse=descending)
    return with_value + [row for row in rows if row.get(column) is None]
