"""Reads JSON and YAML files, converts between nested dicts and dotted keys, and formats rows as a table or CSV."""

import copy
import csv
import io
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from tabulate import tabulate

from scaffold.errors import Mistake, one_line

FORMAT = 1  # the version of the files in a run folder
# A run keeps the rules that it began with, so that it resumes exactly. Rules 1 are those of releases 0.1 to 0.3.
# CHANGELOG.md lists what differs, and each place in the source compares with this number.
RULES = 2
MAX_VALUES = 100_000  # the limit for a config, once every alias and interpolation is expanded
MAX_NESTING = 32
ConfigChanges = dict[str, list[Any]]  # [old value, new value] by dotted config key


def read_record(path: Path) -> dict[str, Any]:
    """Return the dict in a JSON or YAML file, or {} if there is no such file. Raise a Mistake if it is damaged."""
    try:
        data = path.read_bytes()
        if path.suffix == ".json":
            record = json.loads(data)
        else:
            check_yaml_expansion(data, path)
            record = yaml.load(data, yaml.CSafeLoader)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except Mistake:  # A Mistake is a ValueError, which would be caught below.
        raise
    except OSError as error:
        raise Mistake(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise Mistake(f"{path} is damaged: {one_line(error)}") from error
    if not isinstance(record, dict):
        raise Mistake(f"{path} is damaged: it holds no mapping.")
    return record


class _OpenCollection(NamedTuple):
    """A YAML list or dict whose end the parser has not reached yet."""

    anchor: str | None
    values_before: int


def check_yaml_expansion(text: str | bytes, path: Path) -> None:
    """Raise a Mistake if YAML text nests too deeply, or if its aliases expand to too many values.

    Loading such a file could exhaust the memory or the stack, so this only counts the parser's events.
    """
    values = 0
    unclosed: list[_OpenCollection] = []
    sizes: dict[str | None, float] = {}  # the number of values under each anchor
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append(_OpenCollection(event.anchor, values))
            sizes[event.anchor] = math.inf  # An alias inside the collection that it names would expand forever.
        elif isinstance(event, yaml.CollectionEndEvent):
            collection = unclosed.pop()
            values += 1
            sizes[collection.anchor] = values - collection.values_before
        elif isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor, 1)
            values += int(min(size, MAX_VALUES + 1))
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if len(unclosed) > MAX_NESTING:
            raise Mistake(f"{path} nests deeper than the limit of {MAX_NESTING} levels.")
        if values > MAX_VALUES:
            raise Mistake(f"{path} has more than the limit of {MAX_VALUES:,} values, with its aliases written out.")


def check_format(record: dict[str, Any], path: Path | str) -> None:
    """Raise a Mistake if a record was written in a newer format than this release can read."""
    version = record.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise Mistake(f"{path} has format {version}, newer than this code's {FORMAT}; update scaffold to open it.")


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of a nested dict by dotted key. Lists and empty dicts count as values."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def unflatten(flat: dict[str, Any]) -> dict[str, Any]:
    """Return the nested dict that has these values at these dotted keys."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return tree


def fill_missing(tree: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return a nested dict with the values of `tree`, and those of `defaults` for the keys that `tree` lacks."""
    filled = dict(tree)
    for key, default in defaults.items():
        if key not in tree:
            filled[key] = copy.deepcopy(default)
        elif isinstance(tree[key], dict) and isinstance(default, dict):
            filled[key] = fill_missing(tree[key], default)
    return filled


def columns(rows: list[dict[str, Any]]) -> list[str]:
    """Return the keys of all rows, in the order in which they first appear."""
    merged: dict[str, Any] = {}
    for row in rows:
        merged.update(row)
    return list(merged)


def cell(value: Any) -> str:
    """Format a value for display. Control characters are escaped, so that a terminal does not act on them."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.5g}"
    text = str(value)
    if text.isprintable():
        return text
    return ascii(text)


def to_table(rows: list[dict[str, Any]]) -> str:
    """Format rows as aligned columns. An `error` column comes last, because its text is long."""
    names = sorted(columns(rows), key=lambda name: name == "error")
    header = [cell(name) for name in names]
    body = []
    for row in rows:
        body.append([cell(row.get(name)) for name in names])
    return tabulate(body, header, disable_numparse=True)


def to_csv(rows: list[dict[str, Any]]) -> str:
    """Format rows as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    names = columns(rows)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(escape_formula, names))
    for row in rows:
        writer.writerow(escape_formula(row.get(name)) for name in names)
    return text.getvalue()


def escape_formula(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
