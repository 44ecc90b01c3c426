"""The one traversal: how a container comes apart, and how one like it is put together.

torch's pytree matches exact types, so it would stop at a dataclass or a subclass of dict.
"""

import copy
import dataclasses
import functools
import json
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

MAX_DEPTH = 100


class Attribute(str):
    """A key that is reached with a dot."""


class Node(NamedTuple):
    """A container taken apart: its children by key, and a function that builds one like it from other children."""

    children: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]


Path = tuple[Any, ...]


def spell(root: str, path: Path) -> str:
    """A path as Python would write it: `outputs[1]["aux"].logits`."""
    return root + "".join(
        f".{key}" if isinstance(key, Attribute) else f"[{json.dumps(key) if isinstance(key, str) else key}]"
        for key in path
    )


def check_depth(root: str, path: Path) -> None:
    """Raise a ValueError if a path is so long that the structure probably holds a cycle."""
    if len(path) >= MAX_DEPTH:
        raise ValueError(f"{spell(root, path[:4])}… holds a cycle, or nests more than {MAX_DEPTH} deep.")


def attributes(value: Any, names: Iterable[str]) -> Node:
    """An object as a container of the attributes that `names` lists."""

    def rebuild(children: dict[Any, Any]) -> Any:
        clone = copy.copy(value)  # The constructor would recompute fields, or refuse init=False ones.
        for name, child in children.items():
            object.__setattr__(clone, str(name), child)
        return clone

    return Node({Attribute(name): getattr(value, name) for name in names if hasattr(value, name)}, rebuild)


@functools.singledispatch
def split(value: Any) -> Node | None:
    """A container's children and the way back, or None for a leaf."""
    if dataclasses.is_dataclass(type(value)):
        return attributes(value, [field.name for field in dataclasses.fields(value)])
    return None


@split.register(list)
@split.register(tuple)
def _sequence(value: Any) -> Node:
    if hasattr(value, "_fields"):
        fields = dict(zip(map(Attribute, value._fields), value, strict=True))
        return Node(fields, lambda children: value._make(children.values()))
    return Node(dict(enumerate(value)), lambda children: type(value)(list(children.values())))


@split.register(Mapping)
def _mapping(value: Any) -> Node:
    def rebuild(children: dict[Any, Any]) -> Any:
        if not isinstance(value, dict | UserDict):
            return type(value)(children)
        clone = copy.copy(value)  # keeps a default_factory, a state dict's _metadata and the like
        for key, child in children.items():
            clone[key] = child
        return clone

    return Node(dict(value.items()), rebuild)


@split.register(PackedSequence)
def _packed(value: Any) -> Node:
    def rebuild(children: dict[Any, Any]) -> PackedSequence:
        data = children["data"]  # batch_sizes stays on the CPU; the indices follow the data
        device = data.device if isinstance(data, torch.Tensor) else "cpu"
        orders = (value.sorted_indices, value.unsorted_indices)
        moved = [None if order is None else order.to(device) for order in orders]
        return value._make([data, value.batch_sizes, *moved])

    return Node({Attribute("data"): value.data}, rebuild)


split.register(torch.Size, lambda _: None)


@functools.singledispatch
def gather_rule(value: Any) -> Callable[[list[Any]], Any] | None:
    """The function that `register` was given for merging instances of this value's class, if any."""
    return None


def register(
    cls: type, *, fields: Iterable[str] | None = None, gather: Callable[[list[Any]], Any] | None = None
) -> None:
    """Teach these functions a class.

    `fields` names the attributes to walk into; without it, an instance is a leaf.
    `gather` merges a list of instances; without it, they are gathered field by field.
    """
    names = None if fields is None else tuple(fields)
    split.register(cls, lambda value: None if names is None else attributes(value, names))
    gather_rule.register(cls, lambda _: gather)


def map_with_path(fn: Callable[[Path, Any], Any], x: Any, path: Path = ()) -> Any:
    """A structure like `x`, with `fn(path, leaf)` in the place of each leaf."""
    node = split(x)
    if node is None:
        return fn(path, x)
    check_depth("x", path)
    return node.rebuild({key: map_with_path(fn, child, (*path, key)) for key, child in node.children.items()})


def leaves(x: Any) -> dict[Path, Any]:
    """Every leaf, by its path."""
    found: dict[Path, Any] = {}
    map_with_path(found.setdefault, x)
    return found


def map_leaves(fn: Callable[[Any], Any], x: Any) -> Any:
    """A structure like `x`, with `fn` applied to each leaf."""
    return map_with_path(lambda _, leaf: fn(leaf), x)


def recursive(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Lift a function whose first argument is a leaf to one whose first argument is any structure."""

    @functools.wraps(fn)
    def lifted(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return map_leaves(lambda leaf: fn(leaf, *args, **kwargs), x)

    return lifted
