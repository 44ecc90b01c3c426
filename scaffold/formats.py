"""The version of the stored format, and reading the JSON and YAML records of run folders and checkpoints."""

import json
import math
from pathlib import Path
from typing import Any

import yaml

from scaffold.errors import Mistake, one_line

FORMAT = 1
MOST_VALUES = 100_000  # in a config, with every alias and interpolation written out
DEEPEST_NESTING = 32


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


def check_format(record: dict[str, Any], path: Path) -> None:
    """Refuse a record that a later release wrote in a format which this code does not know."""
    version = record.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise Mistake(f"{path} has format {version}, newer than this code's {FORMAT}; update scaffold to open it.")
