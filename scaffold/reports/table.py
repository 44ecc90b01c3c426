"""`scaffold runs`."""

from typing import Any

from tabulate import tabulate

from scaffold.errors import Mistake, listed, nearest
from scaffold.reports.records import Record, columns, differing_keys


def run_rows(records: list[Record], sort: str | None = None, descending: bool = False) -> list[dict[str, Any]]:
    """A row for each run: its status, the config keys that differ among them, and its metrics."""
    keys = differing_keys(records)
    rows: list[dict[str, Any]] = [
        {"run": str(each.folder.path), "status": each.status, "step": each.step}
        | {key: each.config.get(key) for key in keys}
        | each.results()
        | ({"error": each.error} if each.error else {})
        for each in records
    ]
    if sort is None:
        return rows
    if sort not in columns(rows):
        raise Mistake(
            f"There is no column {sort}.{nearest(sort, columns(rows)) or f' There are {listed(columns(rows), 30)}.'}"
        )
    present = [row for row in rows if row.get(sort) is not None]
    numeric = all(isinstance(row[sort], int | float) for row in present)
    present.sort(key=lambda row: row[sort] if numeric else str(row[sort]), reverse=descending)
    return present + [row for row in rows if row.get(sort) is None]


def cell(value: Any) -> str:
    """A value for reading, with nothing in it that a terminal would obey."""
    text = "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else ascii(text)


def to_table(rows: list[dict[str, Any]]) -> str:
    names = sorted(columns(rows), key=lambda name: name == "error")
    return tabulate(
        [[cell(row.get(name)) for name in names] for row in rows], list(map(cell, names)), disable_numparse=True
    )
