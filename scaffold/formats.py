"""The version of the stored format, and reading the JSON and YAML records of run folders and checkpoints."""

import json
from pathlib import Path
from typing import Any

import yaml

from scaffold.errors import Mistake, one_line

FORMAT = 1


def read_record(path: Path) -> dict[str, Any]:
    """The mapping in a JSON or YAML file, or an empty one if there is no such file."""
    try:
        data = path.read_bytes()
        record = json.loads(data) if path.suffix == ".json" else yaml.load(data, yaml.CSafeLoader)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, yaml.YAMLError) as error:
        raise Mistake(f"{path} is damaged: {one_line(error)}") from error
    if not isinstance(record, dict):
        raise Mistake(f"{path} is damaged: it holds no mapping.")
    return record


def check_format(record: dict[str, Any], path: Path) -> None:
    """Refuse a record that a later release wrote in a format which this code does not know."""
    version = record.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise Mistake(f"{path} has format {version}, newer than this code's {FORMAT}; update scaffold to open it.")
