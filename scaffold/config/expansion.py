"""Refusing a config whose interpolations stand for too many values, before any of them is resolved."""

import re
from typing import Any

from scaffold.errors import Mistake
from scaffold.formats import MOST_VALUES

REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")  # its leading dots, and its key
Path = tuple[str, ...]


def check_interpolations(tree: dict[str, Any]) -> None:
    """Raise a Mistake if a key of a config, as written, expands to more than `MOST_VALUES` values."""
    sizes: dict[Path, int] = {}

    def size_of(path: Path) -> int:
        if path not in sizes:
            sizes[path] = 1  # This ends a cycle, which OmegaConf then reports.
            sizes[path] = 1 + sum(size_of(part) for part in _parts_of(tree, path))
        return sizes[path]

    for key in tree:
        if size_of((str(key),)) > MOST_VALUES:
            raise Mistake(f"{key} has more than the limit of {MOST_VALUES:,} values, with interpolations written out.")


def _parts_of(tree: dict[str, Any], path: Path) -> list[Path]:
    """The items of the section or list at a path, or the keys that the text there refers to."""
    node: Any = tree
    for name in path:
        if isinstance(node, dict):
            node = node.get(name)
        elif isinstance(node, list):
            node = node[int(name)] if name.isdecimal() and int(name) < len(node) else None
    if isinstance(node, dict | list):
        return [(*path, str(name)) for name in (node if isinstance(node, dict) else range(len(node)))]
    references = REFERENCE.findall(node) if isinstance(node, str) else []
    return [(*(path[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", key)) for dots, key in references]
