"""`gather`: many like structures into one."""

import enum
import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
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
    attributes,
    check_depth,
    format_path,
    gather_rule,
    split,
)

PLAIN = (str, bytes, numbers.Number, np.generic, enum.Enum)


def gather(
    outputs: Iterable[Any],
    target_device: Device | None = None,
    dim: int = 0,
    *,
    pad_value: float | None = None,
    failed: Callable[[Any], bool] | None = None,
) -> Any:
    """Merge like structures, one from each replica or batch, joining their tensors along `dim`.

    `target_device` defaults to the first tensor's; -1 is the CPU. `pad_value` fills tensors whose other
    sizes differ. The first output for which `failed` holds is returned alone.
    """
    outputs = list(outputs)
    if not outputs:
        raise ValueError("There are no outputs to gather.")
    for output in outputs:
        if failed is not None and failed(output):
            return output
    return _Gather("cpu" if target_device == -1 else target_device, dim, pad_value).merge(outputs, ())


@dataclass(frozen=True)
class _Gather:
    device: Device | None
    dim: int
    pad_value: float | None

    def merge(self, items: list[Any], path: KeyPath) -> Any:
        first = items[0]
        _require_same([_kind(item) for item in items], path, "is")
        if rule := gather_rule(first):
            return rule(items)
        if first is None:
            return None
        if isinstance(first, torch.Tensor | np.ndarray):
            return self.join(items, path)
        if isinstance(first, PackedSequence):
            sequences = [sequence for item in items for sequence in unpack_sequence(item)]
            device = first.data.device if self.device is None else self.device
            return pack_sequence([sequence.to(device) for sequence in sequences], enforce_sorted=False)
        if isinstance(first, Distribution):
            return self.distribution(items, path)
        if isinstance(first, list) and all(isinstance(entry, PLAIN) for item in items for entry in item):
            return [entry for item in items for entry in item]
        nodes = [node for item in items if (node := _fields(item))]
        if not nodes:
            return items
        check_depth("outputs[0]", path)
        if isinstance(first, list | tuple):
            _require_same([len(item) for item in items], path, "has length")
        _require_same([sorted(map(repr, node.children)) for node in nodes], path, "has keys")
        merged = {key: self.merge([node.children[key] for node in nodes], (*path, key)) for key in nodes[0].children}
        return nodes[0].rebuild(merged)

    def join(self, items: list[Any], path: KeyPath) -> Any:
        # `torch.tensor([])` is how an empty batch is usually written, whatever the others' shape and dtype.
        present = {index: item for index, item in enumerate(items) if item.shape != (0,)} or {0: items[0]}
        parts = [item if item.ndim else item[None] for item in present.values()]
        dim = self.dim if any(item.ndim for item in present.values()) else 0
        if not -parts[0].ndim <= dim < parts[0].ndim:
            raise ValueError(f"{_at(next(iter(present)), path)} has no dimension {dim}.")
        dim %= parts[0].ndim
        _require_same([part.ndim for part in parts], path, "has ndim", present)
        if self.pad_value is None:
            others = [[*part.shape[:dim], "*", *part.shape[dim + 1 :]] for part in parts]
            _require_same(others, path, "has shape", present, " Pass pad_value= to pad them.")
        else:
            largest = np.max([part.shape for part in parts], 0)
            parts = [self.pad(part, largest, dim) for part in parts]
        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts, dim)
        device = parts[0].device if self.device is None else self.device
        return torch.cat([part.to(device) for part in parts], dim)

    def pad(self, part: Any, shape: np.ndarray, dim: int) -> Any:
        widths = [(0, 0 if axis == dim else int(size - part.shape[axis])) for axis, size in enumerate(shape)]
        if isinstance(part, np.ndarray):
            return np.pad(part, widths, constant_values=self.pad_value or 0)
        return torch.nn.functional.pad(part, [n for pair in reversed(widths) for n in pair], value=self.pad_value)

    def distribution(self, items: list[Any], path: KeyPath) -> Distribution:
        first = items[0]
        batch_dims = len(first.batch_shape)
        within = replace(self, dim=self.dim % batch_dims if batch_dims else 0)
        arguments = {}
        for argument, name in _parameters(first).items():
            values = [getattr(item, name) for item in items]
            here = (*path, Attribute(name))
            if not isinstance(values[0], torch.Tensor | Distribution) or name == "temperature":
                _require_same(values, here, "is")
                arguments[argument] = values[0]
                continue
            if not batch_dims:  # Each is a single sample's, so together they make the batch dimension.
                values = [_with_batch_dimension(value) for value in values]
            arguments[argument] = within.merge(values, here)
        return type(first)(**arguments)


def _with_batch_dimension(value: Any) -> Any:
    return value.expand((1, *value.batch_shape)) if isinstance(value, Distribution) else value[None]


def _parameters(distribution: Distribution) -> dict[str, str]:
    """The constructor arguments that rebuild a distribution, and the attribute that holds each."""
    arguments = set(inspect.signature(type(distribution)).parameters) - {"validate_args"}
    if {"probs", "logits"} <= arguments:  # Keep the one it was made from: converting loses precision.
        arguments.remove("logits" if was_made_from_probs(distribution) else "probs")
    if "scale_tril" in arguments:
        arguments -= {"covariance_matrix", "precision_matrix"}
    return {name: "base_dist" if name == "base_distribution" else name for name in sorted(arguments)}


def _fields(item: Any) -> Node | None:
    node = split(item)
    if node is None and getattr(item, "__dict__", None) and not isinstance(item, PLAIN) and not callable(item):
        return attributes(item, vars(item))
    return node


def _kind(item: Any) -> str:
    if isinstance(item, PLAIN):
        return "a string or number"
    if isinstance(item, torch.Tensor | Mapping):
        return "a tensor" if isinstance(item, torch.Tensor) else "a mapping"
    return "None" if item is None else f"a {type(item).__name__}"


def _at(index: int, path: KeyPath) -> str:
    return format_path("outputs", (index, *path))


def _require_same(
    found: list[Any], path: KeyPath, verb: str, indices: Iterable[int] | None = None, advice: str = ""
) -> None:
    shown = [f"[{', '.join(map(str, value))}]" if isinstance(value, list) else value for value in found]
    (first, expected), *rest = zip(indices or range(len(found)), shown, strict=True)
    for index, value in rest:
        if value != expected:
            raise ValueError(f"{_at(index, path)} {verb} {value}, but {_at(first, path)} {verb} {expected}.{advice}")
