"""The one traversal: how a container comes apart, and how one like it is put together.

torch's pytree matches exact types, so it would stop at a dataclass or a subclass of dict.
"""

import copy
import dataclasses
import functools
import json
from collections import UserDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

MAX_DEPTH = 100
Device = torch.device | str | int


class Attribute(str):
    """A key that is reached with a dot."""


class Node(NamedTuple):
    children: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]


KeyPath = tuple[Any, ...]


def format_path(root: str, path: KeyPath) -> str:
    """A path as Python would write it: `outputs[1]["aux"].logits`."""
    return root + "".join(
        f".{key}" if isinstance(key, Attribute) else f"[{json.dumps(key) if isinstance(key, str) else key}]"
        for key in path
    )


def check_depth(root: str, path: KeyPath) -> None:
    if len(path) >= MAX_DEPTH:
        raise ValueError(f"{format_path(root, path[:4])}… holds a cycle, or nests more than {MAX_DEPTH} deep.")


def attributes(value: Any, names: Iterable[str]) -> Node:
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


def map_with_path(fn: Callable[[KeyPath, Any], Any], x: Any, path: KeyPath = ()) -> Any:
    node = split(x)
    if node is None:
        return fn(path, x)
    check_depth("x", path)
    return node.rebuild({key: map_with_path(fn, child, (*path, key)) for key, child in node.children.items()})


def leaves(x: Any) -> dict[KeyPath, Any]:
    found: dict[KeyPath, Any] = {}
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


@recursive
def to_device(x: Any, device: Device, requires_grad: bool = False) -> Any:
    """Move tensors. With `requires_grad`, float and complex ones also record gradients."""
    if not isinstance(x, torch.Tensor):
        return x
    # Only a copy to CUDA is safe without waiting. One to the CPU could be read before it has arrived, and one to MPS
    # could read memory that has been freed: pytorch issue 189690.
    moved = x.to(device, non_blocking=torch.device(device).type == "cuda")
    if requires_grad and not moved.requires_grad and (moved.is_floating_point() or moved.is_complex()):
        return moved.detach().requires_grad_()
    return moved


def paths_on_device(x: Any) -> list[str]:
    return [
        format_path("", path) for path, leaf in leaves(x).items() if isinstance(leaf, torch.Tensor) and not leaf.is_cpu
    ]


def back_to_device(x: Any, paths: list[str], device: Device) -> Any:
    """A structure that has been on the CPU, with the tensors that `paths_on_device` listed on the device again."""
    wanted = set(paths)
    if not wanted:
        return x
    return map_with_path(lambda path, leaf: to_device(leaf, device) if format_path("", path) in wanted else leaf, x)


@recursive
def detach(x: Any) -> Any:
    """Cut tensors from the autograd graph."""
    return x.detach() if isinstance(x, torch.Tensor) else x


@recursive
def copied(x: Any) -> Any:
    """Copy tensors and arrays, so that no later change in place reaches them."""
    if isinstance(x, np.ndarray):
        return x.copy(order="K")
    return x.clone() if isinstance(x, torch.Tensor) else x


@recursive
def to_numpy(x: Any) -> Any:
    """Copy tensors and arrays into new arrays. bfloat16, which NumPy lacks, becomes float32."""
    if isinstance(x, torch.Tensor):
        x = (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    return x.copy() if isinstance(x, np.ndarray) else x


@recursive
def to_tensor(x: Any, device: Device | None = None) -> Any:
    """Turn numeric arrays and numbers into tensors that share no memory with them."""
    if isinstance(x, np.ndarray | np.generic):
        if x.dtype.kind not in "biufc":
            return x
        x = torch.from_numpy(np.array(x, dtype=x.dtype.newbyteorder("="), order="C"))
    return torch.as_tensor(x, device=device) if isinstance(x, torch.Tensor | int | float | complex) else x


def to_float(x: Any) -> Any:
    """Turn numbers, and tensors and arrays of one element, into floats, with one sync for each device."""
    numbers: dict[Any, Any] = {}
    for path, leaf in leaves(x).items():
        if isinstance(leaf, torch.Tensor | np.ndarray):
            if any(size != 1 for size in leaf.shape):
                raise ValueError(f"{format_path('x', path)} has shape {tuple(leaf.shape)}, so it is not one float.")
            numbers[path] = leaf.reshape(())
        elif isinstance(leaf, int | float | np.number | np.bool_):
            numbers[path] = leaf
    found = dict(zip(numbers, floats(list(numbers.values())), strict=True))
    return map_with_path(found.get, x)


def floats(numbers: Sequence[Any]) -> list[float]:
    """Floats from numbers and 0-d tensors, with one sync for each device."""
    numbers = list(numbers)
    indices_by_device = defaultdict(list)
    for index, number in enumerate(numbers):
        if type(number) is not float and isinstance(number, torch.Tensor):  # The first test is the quicker.
            if number.is_cpu:
                numbers[index] = number.item()
            else:
                indices_by_device[number.device].append(index)
    for device, indices in indices_by_device.items():
        widest = torch.float32 if device.type == "mps" else torch.float64
        fetched = torch.stack([numbers[index].to(widest) for index in indices]).tolist()
        for index, number in zip(indices, fetched, strict=True):
            numbers[index] = number
    return list(map(float, numbers))
