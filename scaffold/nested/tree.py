"""Takes nested containers apart, and builds new ones of the same structure.

torch's pytree is not used, because it matches exact types and would stop at a dataclass or a subclass of dict.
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
COMMON_LEAVES = frozenset({torch.Tensor, np.ndarray, int, float, bool, str, type(None)})
Device = torch.device | str | int
KeyPath = tuple[Any, ...]  # the keys that lead from a structure's root to one of its values


class Attribute(str):
    """A key that is the name of an attribute, and is therefore written with a dot."""


class Node(NamedTuple):
    """A container's children by key, and a function that builds the same kind of container from new children."""

    children: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]


def format_path(root: str, path: KeyPath) -> str:
    """Return a path as Python code, such as `outputs[1]["aux"].logits`."""
    text = root
    for key in path:
        if isinstance(key, Attribute):
            text += f".{key}"
        elif isinstance(key, str):
            text += f"[{json.dumps(key)}]"
        else:
            text += f"[{key}]"
    return text


def check_depth(root: str, path: KeyPath) -> None:
    """Raise if a path is so long that the structure probably contains itself."""
    if len(path) >= MAX_DEPTH:
        raise ValueError(f"{format_path(root, path[:4])}… holds a cycle, or nests more than {MAX_DEPTH} deep.")


def split_attributes(value: Any, names: Iterable[str]) -> Node:
    """Return a Node whose children are those of the named attributes that `value` has."""

    def rebuild(children: dict[Any, Any]) -> Any:
        clone = copy.copy(value)  # The constructor would recompute fields, or reject those with init=False.
        for name, child in children.items():
            object.__setattr__(clone, str(name), child)
        return clone

    children = {}
    for name in names:
        if hasattr(value, name):
            children[Attribute(name)] = getattr(value, name)
    return Node(children, rebuild)


@functools.singledispatch
def split(value: Any) -> Node | None:
    """Return the Node of a container, or None for a leaf."""
    if dataclasses.is_dataclass(type(value)):
        names = [field.name for field in dataclasses.fields(value)]
        return split_attributes(value, names)
    return None


@split.register(list)
@split.register(tuple)
def _split_sequence(value: Any) -> Node:
    if hasattr(value, "_fields"):  # It is a named tuple.
        names = map(Attribute, value._fields)
        fields = dict(zip(names, value, strict=True))
        return Node(fields, lambda children: value._make(children.values()))

    def rebuild(children: dict[Any, Any]) -> Any:
        return type(value)(list(children.values()))

    return Node(dict(enumerate(value)), rebuild)


@split.register(Mapping)
def _split_mapping(value: Any) -> Node:
    def rebuild(children: dict[Any, Any]) -> Any:
        if not isinstance(value, dict | UserDict):
            return type(value)(children)
        clone = copy.copy(value)  # A copy keeps extras, such as a default_factory or a state dict's _metadata.
        for key, child in children.items():
            clone[key] = child
        return clone

    return Node(dict(value.items()), rebuild)


@split.register(PackedSequence)
def _split_packed_sequence(value: Any) -> Node:
    def rebuild(children: dict[Any, Any]) -> PackedSequence:
        data = children["data"]
        device = data.device if isinstance(data, torch.Tensor) else "cpu"
        # `batch_sizes` must stay on the CPU, and the indices must be on the device of the data.
        fields = [data, value.batch_sizes]
        for indices in (value.sorted_indices, value.unsorted_indices):
            fields.append(None if indices is None else indices.to(device))
        return value._make(fields)

    return Node({Attribute("data"): value.data}, rebuild)


split.register(torch.Size, lambda _: None)  # A shape is a tuple, but counts as a leaf.


@functools.singledispatch
def gather_rule(value: Any) -> Callable[[list[Any]], Any] | None:
    """Return the `gather` function that was registered for the value's class, if any."""
    return None


def register(
    cls: type, *, fields: Iterable[str] | None = None, gather: Callable[[list[Any]], Any] | None = None
) -> None:
    """Tell the functions of `scaffold.nested` how to treat a class.

    `fields` names the attributes to traverse; without it, an instance is a leaf.
    `gather` merges a list of instances; without it, they are gathered field by field.
    """
    if fields is None:
        split.register(cls, lambda _: None)
    else:
        names = tuple(fields)
        split.register(cls, lambda value: split_attributes(value, names))
    gather_rule.register(cls, lambda _: gather)


def map_with_path(fn: Callable[[KeyPath, Any], Any], x: Any, path: KeyPath = ()) -> Any:
    """Return a structure like `x`, with each leaf replaced by `fn(path, leaf)`."""
    node = split(x)
    if node is None:
        return fn(path, x)
    check_depth("x", path)
    children = {}
    for key, child in node.children.items():
        children[key] = map_with_path(fn, child, (*path, key))
    return node.rebuild(children)


def leaves(x: Any) -> dict[KeyPath, Any]:
    """Return the leaves of a structure by their paths."""
    found: dict[KeyPath, Any] = {}
    map_with_path(found.setdefault, x)
    return found


def map_leaves(fn: Callable[[Any], Any], x: Any) -> Any:
    """Return a structure like `x`, with `fn` applied to each leaf."""
    try:
        return _map_quickly(fn, x, MAX_DEPTH)
    except _TooDeep:
        leaves(x)  # This raises an error that names the path.
        raise


class _TooDeep(Exception):
    pass


def _map_quickly(fn: Callable[[Any], Any], x: Any, depth_left: int) -> Any:
    """Do what `map_with_path` does without the paths, and with shortcuts for the types that batches mostly hold."""
    cls = type(x)
    if cls in COMMON_LEAVES:
        return fn(x)
    node = None
    if cls is not list and cls is not dict:
        node = split(x)
        if node is None:
            return fn(x)
    if depth_left == 0:
        raise _TooDeep
    if cls is list:
        return [_map_quickly(fn, child, depth_left - 1) for child in x]
    children = {}
    for key, child in (x if node is None else node.children).items():
        children[key] = _map_quickly(fn, child, depth_left - 1)
    return children if node is None else node.rebuild(children)


def recursive(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function whose first argument is a leaf into one whose first argument is any structure."""

    @functools.wraps(fn)
    def lifted(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return map_leaves(lambda leaf: fn(leaf, *args, **kwargs), x)

    return lifted


@recursive
def to_device(x: Any, device: Device, requires_grad: bool = False) -> Any:
    """Move the tensors to a device. With `requires_grad`, the float and complex ones also record gradients."""
    if not isinstance(x, torch.Tensor):
        return x
    # Only a copy to CUDA can be non-blocking. A copy to the CPU could be read before it has arrived, and a copy to MPS
    # could read memory that has been freed: pytorch issue 189690.
    is_to_cuda = torch.device(device).type == "cuda"
    moved = x.to(device, non_blocking=is_to_cuda)
    if not requires_grad or moved.requires_grad:
        return moved
    if moved.is_floating_point() or moved.is_complex():
        return moved.detach().requires_grad_()
    return moved


def paths_on_device(x: Any) -> list[str]:
    """Return the paths, as text, of the tensors that are not on the CPU."""
    paths = []
    for path, leaf in leaves(x).items():
        if isinstance(leaf, torch.Tensor) and not leaf.is_cpu:
            paths.append(format_path("", path))
    return paths


def back_to_device(x: Any, paths: list[str], device: Device) -> Any:
    """Move the tensors that `paths_on_device` listed back to a device, after the structure has been on the CPU."""
    wanted = set(paths)
    if not wanted:
        return x

    def move_if_wanted(path: KeyPath, leaf: Any) -> Any:
        if format_path("", path) in wanted:
            return to_device(leaf, device)
        return leaf

    return map_with_path(move_if_wanted, x)


@recursive
def detach(x: Any) -> Any:
    """Detach the tensors from the autograd graph."""
    if isinstance(x, torch.Tensor):
        return x.detach()
    return x


@recursive
def copied(x: Any) -> Any:
    """Copy the tensors and arrays, so that later in-place changes do not affect them."""
    if isinstance(x, np.ndarray):
        return x.copy(order="K")
    if isinstance(x, torch.Tensor):
        return x.clone()
    return x


@recursive
def to_numpy(x: Any) -> Any:
    """Copy the tensors and arrays into new arrays. bfloat16, which NumPy lacks, becomes float32."""
    if isinstance(x, torch.Tensor):
        if x.dtype == torch.bfloat16:
            x = x.float()
        x = x.numpy(force=True)
    if isinstance(x, np.ndarray):
        return x.copy()
    return x


@recursive
def to_tensor(x: Any, device: Device | None = None) -> Any:
    """Turn numeric arrays and numbers into tensors that share no memory with them."""
    if isinstance(x, np.ndarray | np.generic):
        is_numeric = x.dtype.kind in "biufc"  # boolean, signed, unsigned, float or complex
        if not is_numeric:
            return x
        native_dtype = x.dtype.newbyteorder("=")  # torch supports only this machine's byte order.
        x = torch.from_numpy(np.array(x, dtype=native_dtype, order="C"))
    if isinstance(x, torch.Tensor | int | float | complex):
        return torch.as_tensor(x, device=device)
    return x


def to_float(x: Any) -> Any:
    """Turn numbers, and tensors and arrays of one element, into floats. It synchronizes once with each device."""
    numbers: dict[KeyPath, Any] = {}
    for path, leaf in leaves(x).items():
        if isinstance(leaf, torch.Tensor | np.ndarray):
            if any(size != 1 for size in leaf.shape):
                raise ValueError(f"{format_path('x', path)} has shape {tuple(leaf.shape)}, so it is not one float.")
            numbers[path] = leaf.reshape(())
        elif isinstance(leaf, int | float | np.number | np.bool_):
            numbers[path] = leaf
    converted = floats(list(numbers.values()))
    float_by_path = dict(zip(numbers, converted, strict=True))
    return map_with_path(float_by_path.get, x)  # `get` returns the leaf itself if its path has no entry.


def floats(numbers: Sequence[Any]) -> list[float]:
    """Turn numbers and 0-d tensors into floats. It synchronizes once with each device."""
    numbers = list(numbers)
    indices_by_device = defaultdict(list)
    for index, number in enumerate(numbers):
        if type(number) is float or not isinstance(number, torch.Tensor):  # The first test is only a faster way out.
            continue
        if number.is_cpu:
            numbers[index] = number.item()
        else:
            indices_by_device[number.device].append(index)
    for device, indices in indices_by_device.items():
        widest = torch.float32 if device.type == "mps" else torch.float64
        stacked = torch.stack([numbers[index].to(widest) for index in indices])
        for index, number in zip(indices, stacked.tolist(), strict=True):
            numbers[index] = number
    return list(map(float, numbers))
