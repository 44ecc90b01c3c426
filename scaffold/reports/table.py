"""Rows, each a dict by column, as a table for a terminal or as CSV."""

import csv
import io
from typing import Any

from tabulate import tabulate


def columns(rows: list[dict[str, Any]]) -> list[str]:
    """Every column that any row has, in the order in which they first appear."""
    return list(dict.fromkeys(name for row in rows for name in row))


def cell(value: Any) -> str:
    """A value for reading, with nothing in it that a terminal would obey."""
    if value is None:
        return ""
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else ascii(text)


def to_table(rows: list[dict[str, Any]]) -> str:
    """Aligned columns. An `error` column, which is long, comes last."""
    names = sorted(columns(rows), key=lambda name: name == "error")
    body = [[cell(row.get(name)) for name in names] for row in rows]
    return tabulate(body, [cell(name) for name in names], disable_numparse=True)


def to_csv(rows: list[dict[str, Any]]) -> str:
    """CSV, in which text that a spreadsheet would take for a formula has a leading apostrophe."""
    names = columns(rows)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_not_a_formula, names))
    for row in rows:
        writer.writerow(_not_a_formula(row.get(name)) for name in names)
    return text.getvalue()


def _not_a_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
