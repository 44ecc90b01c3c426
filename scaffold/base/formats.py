"""Plain data: reading JSON and YAML records, dotted keys, and rows as a table or as CSV."""

import copy
import csv
import io
import json
import math
from pathlib import Path
from typing import Any

import yaml
from tabulate import tabulate

from scaffold.errors import Mistake, one_line

FORMAT = 1
MOST_VALUES = 100_000  # in a config, with every alias and interpolation written out
DEEPEST_NESTING = 32
ConfigChanges = dict[str, list[Any]]  # [old value, new value] by dotted config key


def read_record(path: Path) -> dict[str, Any]:
    """The mapping in a JSON or YAML file, or an empty one if there is no such file."""
    try:
        data = path.read_bytes()
        if path.suffix != ".json":
            check_yaml_expansion(data, path)
        record = json.loads(data) if path.suffix == ".json" else yaml.load(data, yaml.CSafeLoader)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except Mistake:
        raise
    except OSError as error:
        raise Mistake(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise Mistake(f"{path} is damaged: {one_line(error)}") from error
    if not isinstance(record, dict):
        raise Mistake(f"{path} is damaged: it holds no mapping.")
    return record


def check_yaml_expansion(text: str | bytes, path: Path, loader: Any = yaml.CSafeLoader) -> None:
    """Refuse YAML that nests too deep, or whose aliases stand for too many values, without building any of it."""
    values = 0
    unclosed: list[tuple[str | None, int]] = []  # each list's or dict's anchor, and the count at its start
    sizes: dict[str | None, float] = {}  # by anchor
    for event in yaml.parse(text, loader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            sizes[event.anchor] = math.inf  # An alias to it from within would never end.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before = unclosed.pop()
            values += 1
            sizes[anchor] = values - values_before
        elif isinstance(event, yaml.AliasEvent):
            values += int(min(sizes.get(event.anchor, 1), MOST_VALUES + 1))
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if len(unclosed) > DEEPEST_NESTING:
            raise Mistake(f"{path} nests deeper than the limit of {DEEPEST_NESTING} levels.")
        if values > MOST_VALUES:
            raise Mistake(f"{path} has more than the limit of {MOST_VALUES:,} values, with its aliases written out.")


def check_format(record: dict[str, Any], path: Path | str) -> None:
    version = record.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise Mistake(f"{path} has format {version}, newer than this code's {FORMAT}; update scaffold to open it.")


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values of a nested dict by dotted key. Lists and empty dicts count as values."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def unflatten(flat: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return tree


def fill_missing(tree: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    filled = dict(tree)
    for key, default in defaults.items():
        if key not in tree:
            filled[key] = copy.deepcopy(default)
        elif isinstance(tree[key], dict) and isinstance(default, dict):
            filled[key] = fill_missing(tree[key], default)
    return filled


def columns(rows: list[dict[str, Any]]) -> list[str]:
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
