"""Nested dicts, addressed by dotted keys such as `batch.size`."""

import copy
from typing import Any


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
    """The nested dict that has these values by dotted key."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return tree


def fill_missing(tree: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A copy of `tree` that also has each key of `defaults` that it lacked, at any depth."""
    filled = dict(tree)
    for key, default in defaults.items():
        if key not in tree:
            filled[key] = copy.deepcopy(default)
        elif isinstance(tree[key], dict) and isinstance(default, dict):
            filled[key] = fill_missing(tree[key], default)
    return filled
