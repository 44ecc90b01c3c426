"""Finds the keys that an interpolation such as `${model.width}` refers to, without resolving it."""

import re
from typing import Any

KeyPath = tuple[Any, ...]  # the dict keys and list indices that lead from the top of a config to a value
REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(?P<dots>\.*)(?P<key>[\w.\[\]-]+)\s*[,}]")


def referenced_paths(text: str, path: KeyPath) -> list[KeyPath]:
    """Return the paths, as strings, of the keys that `text` refers to. `path` is where the text is in the config."""
    paths = []
    for match in REFERENCE.finditer(text):
        start: KeyPath = ()
        if match["dots"]:  # The reference is relative, and each dot goes up one level.
            start = path[: -len(match["dots"])]
        names = re.findall(r"[\w-]+", match["key"])
        paths.append((*map(str, start), *names))
    return paths


def dotted(path: KeyPath) -> str:
    """Return the path as a dotted key, such as `batch.stages.0.size`."""
    return ".".join(map(str, path))


def value_at(config: Any, path: KeyPath) -> Any:
    """Return the value at a path that exists, in a DictConfig or in nested dicts and lists."""
    node = config
    for name in path:
        node = node[name]
    return node
