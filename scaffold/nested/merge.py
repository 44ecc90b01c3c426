"""Implements `gather`, which merges several nested structures of the same form into one."""

import enum
import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from scaffold.base.torch_adapter import was_made_from_probs
from scaffold.nested.tree import (
    Attribute,
    Device,
    KeyPath,
    Node,
    check_depth,
    format_path,
    gather_rule,
    split,
    split_attributes,
)

SCALARS = (str, bytes, numbers.Number, np.generic, enum.Enum)


def gather(
    outputs: Iterable[Any],
    target_device: Device | None = None,
    dim: int = 0,
    *,
    pad_value: float | None = None,
    failed: Callable[[Any], bool] | None = None,
) -> Any:
    """Merge structures of the same form, one from each replica or batch, by concatenating their tensors along `dim`.

    `target_device` defaults to the first tensor's device, and -1 is the CPU. With `pad_value`, tensors whose other
    sizes differ are padded. If `failed` is true for any output, the first such output is returned instead.
    """
    outputs = list(outputs)
    if not outputs:
        raise ValueError("There are no outputs to gather.")
    if failed is not None:
        for output in outputs:
            if failed(output):
                return output
    if target_device == -1:
        target_device = "cpu"
    return _Merger(target_device, dim, pad_value).merge(outputs, ())


@dataclass(frozen=True)
class _Merger:
    """Holds the options of one `gather`. In its methods, `items` has each output's value at `path`."""

    device: Device | None
    dim: int
    pad_value: float | None

    def merge(self, items: list[Any], path: KeyPath) -> Any:
        first = items[0]
        _require_same(list(map(_kind, items)), path, "is")
        rule = gather_rule(first)
        if rule:
            return rule(items)
        if first is None:
            return None
        if isinstance(first, torch.Tensor | np.ndarray):
            return self.merge_arrays(items, path)
        if isinstance(first, PackedSequence):
            return self.merge_packed_sequences(items)
        if isinstance(first, Distribution):
            return self.merge_distributions(items, path)
        if isinstance(first, list):
            entries = list(chain.from_iterable(items))
            if all(isinstance(entry, SCALARS) for entry in entries):
                return entries
        return self.merge_containers(items, path)

    def merge_containers(self, items: list[Any], path: KeyPath) -> Any:
        """Merge containers child by child. Items that have no children are returned as a list."""
        nodes = list(filter(None, map(_split_any_object, items)))
        if not nodes:
            return items
        check_depth("outputs[0]", path)
        if isinstance(items[0], list | tuple):
            _require_same(list(map(len, items)), path, "has length")
        keys = [sorted(map(repr, node.children)) for node in nodes]
        _require_same(keys, path, "has keys")
        merged = {}
        for key in nodes[0].children:
            children = [node.children[key] for node in nodes]
            merged[key] = self.merge(children, (*path, key))
        return nodes[0].rebuild(merged)

    def merge_arrays(self, items: list[Any], path: KeyPath) -> Any:
        """Concatenate tensors or NumPy arrays. Those with no dimensions are stacked."""
        # `torch.tensor([])` is the usual way to write an empty batch, whatever the others' shape and dtype. Skip those.
        indices = [index for index, item in enumerate(items) if item.shape != (0,)]
        indices = indices or [0]
        parts = []
        dim = 0
        for index in indices:
            item = items[index]
            if item.ndim:
                dim = self.dim
                parts.append(item)
            else:
                parts.append(item[None])

        ndim = parts[0].ndim
        if not -ndim <= dim < ndim:
            raise ValueError(f"{_location(indices[0], path)} has no dimension {dim}.")
        dim %= ndim
        _require_same([part.ndim for part in parts], path, "has ndim", indices)
        if self.pad_value is None:
            shapes = [_shape_without(part, dim) for part in parts]
            _require_same(shapes, path, "has shape", indices, advice=" Pass pad_value= to pad them.")
        else:
            largest = np.max([part.shape for part in parts], axis=0)
            parts = [self.pad(part, largest, dim) for part in parts]

        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts, dim)
        return torch.cat(self.on_target_device(parts), dim)

    def merge_packed_sequences(self, items: list[PackedSequence]) -> PackedSequence:
        sequences = []
        for item in items:
            sequences += unpack_sequence(item)
        return pack_sequence(self.on_target_device(sequences), enforce_sorted=False)

    def merge_distributions(self, items: list[Any], path: KeyPath) -> Distribution:
        """Build a distribution from the concatenated parameters of `items`."""
        first = items[0]
        batch_dims = len(first.batch_shape)
        # The parameters also have event dimensions, so a negative `dim` must count from the last batch dimension.
        dim = self.dim % batch_dims if batch_dims else 0
        parameter_merger = replace(self, dim=dim)
        arguments = {}
        for argument in _constructor_arguments(first):
            attribute = "base_dist" if argument == "base_distribution" else argument
            values = [getattr(item, attribute) for item in items]
            value_path = (*path, Attribute(attribute))
            is_batched = isinstance(values[0], torch.Tensor | Distribution) and attribute != "temperature"
            if not is_batched:
                _require_same(values, value_path, "is")
                arguments[argument] = values[0]
                continue
            if not batch_dims:  # Each item is for a single sample, so together they make the batch dimension.
                values = list(map(_with_batch_dimension, values))
            arguments[argument] = parameter_merger.merge(values, value_path)
        return type(first)(**arguments)

    def on_target_device(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        device = tensors[0].device if self.device is None else self.device
        return [tensor.to(device) for tensor in tensors]

    def pad(self, part: Any, shape: np.ndarray, dim: int) -> Any:
        """Pad a tensor or an array at the end of each dimension except `dim`, up to `shape`."""
        missing = (shape - part.shape).tolist()
        missing[dim] = 0
        widths = [(0, count) for count in missing]
        if isinstance(part, np.ndarray):
            return np.pad(part, widths, constant_values=self.pad_value or 0)
        flat_widths = list(chain.from_iterable(reversed(widths)))  # torch takes the last dimension first.
        return torch.nn.functional.pad(part, flat_widths, value=self.pad_value)


def _with_batch_dimension(value: Any) -> Any:
    if isinstance(value, Distribution):
        return value.expand((1, *value.batch_shape))
    return value[None]


def _constructor_arguments(distribution: Distribution) -> list[str]:
    """Return the names of the constructor arguments that are needed to rebuild a distribution."""
    signature = inspect.signature(type(distribution))
    arguments = set(signature.parameters) - {"validate_args"}
    if {"probs", "logits"} <= arguments:  # Keep the one that it was made from, because converting loses precision.
        arguments.remove("logits" if was_made_from_probs(distribution) else "probs")
    if "scale_tril" in arguments:
        arguments -= {"covariance_matrix", "precision_matrix"}
    return sorted(arguments)


def _split_any_object(item: Any) -> Node | None:
    """Do what `split` does, but also treat an ordinary object as a container of its attributes."""
    node = split(item)
    if node is not None:
        return node
    if isinstance(item, SCALARS) or callable(item) or not getattr(item, "__dict__", None):
        return None
    return split_attributes(item, vars(item))


def _kind(item: Any) -> str:
    """Describe an item's type for a message. Only items with the same description can be merged."""
    if item is None:
        return "None"
    if isinstance(item, SCALARS):
        return "a string or number"
    if isinstance(item, torch.Tensor):
        return "a tensor"
    if isinstance(item, Mapping):
        return "a mapping"
    return f"a {type(item).__name__}"


def _shape_without(part: Any, dim: int) -> list[int | str]:
    """Return a shape with "*" in place of the size of `dim`."""
    shape = list(part.shape)
    shape[dim] = "*"
    return shape


def _location(index: int, path: KeyPath) -> str:
    return format_path("outputs", (index, *path))


def _require_same(
    found: list[Any], path: KeyPath, verb: str, indices: Sequence[int] | None = None, advice: str = ""
) -> None:
    """Raise unless all of `found` are equal. `indices` says which outputs they are from, if some were left out."""
    indices = indices or range(len(found))
    expected = _list_as_text(found[0])
    for index, value in zip(indices[1:], found[1:], strict=True):
        shown = _list_as_text(value)
        if shown != expected:
            location = _location(index, path)
            first_location = _location(indices[0], path)
            raise ValueError(f"{location} {verb} {shown}, but {first_location} {verb} {expected}.{advice}")


def _list_as_text(value: Any) -> Any:
    """Return a list as text without quotes around its entries, and any other value as it is."""
    if not isinstance(value, list):
        return value
    entries = ", ".join(map(str, value))
    return f"[{entries}]"
