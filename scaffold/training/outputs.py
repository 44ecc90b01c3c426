"""Joins the "outputs" of an evaluation's forward passes, from all ranks and in the dataset's order, for `summarize`.

The type decides how. A tensor has a row for each sample, and a list has an entry for each. A tuple, a dict or a
dataclass holds columns, each of which is joined by the same rule.
"""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from scaffold.distributed.collectives import all_gather_object
from scaffold.errors import Mistake
from scaffold.loading.reading import MicroBatch
from scaffold.nested import gather, map_leaves
from scaffold.nested.tree import back_to_device, gather_rule, paths_on_device, split
from scaffold.state.walk import walk

ARRAY_TYPES = (torch.Tensor, np.ndarray)


class MicroOutputs(NamedTuple):
    """The "outputs" of one micro-batch, kept on the CPU."""

    start: int  # the position of its first sample in the dataset
    samples: int
    value: Any
    on_device: list[str]  # the paths of the tensors that were on the GPU

    @classmethod
    def of(cls, micro: MicroBatch, outputs: Any) -> Self:
        """Copy the outputs. The next pass may reuse a tensor, and one from a loader worker keeps a file open."""
        moved: list[torch.Tensor] = []
        value = map_leaves(partial(_copy_to_cpu, moved), outputs)
        return cls(micro.start, micro.size, value, paths_on_device(outputs) if moved else [])


def _copy_to_cpu(moved: list[torch.Tensor], leaf: Any) -> Any:
    """Return a copy of a tensor or an array, and add a tensor that was on a GPU to `moved`."""
    if not isinstance(leaf, torch.Tensor):
        return leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf
    if leaf.requires_grad:
        leaf = leaf.detach()
    if leaf.is_cpu:
        return leaf.clone()
    moved.append(leaf)
    return leaf.cpu()


def gather_outputs(own: list[MicroOutputs], device: torch.device) -> Any:
    """Return the joined outputs of all ranks, or None if there are none. Every rank must call it.

    Tensors that `forward` returned on the CPU stay there, and the others go to `device`.
    """
    micros: list[MicroOutputs] = []
    for rank_micros in all_gather_object(own):
        micros += rank_micros
    if not micros:
        return None
    micros.sort(key=lambda micro: micro.start)
    values = [back_to_device(micro.value, micro.on_device, device) for micro in micros]
    sizes = [micro.samples for micro in micros]
    try:
        return _join(values, sizes, device)
    except ValueError as error:
        raise Mistake(
            f'The "outputs" of the micro-batches cannot be joined: {error} A list must have an entry for each sample, '
            "and a tuple or a dict must have the same columns each time."
        ) from error


def reorder(outputs: Any, order: list[int]) -> Any:
    """Put outputs from a batch sampler's order into the dataset's, wherever they have an entry for each sample."""
    if isinstance(outputs, ARRAY_TYPES):
        return outputs[order] if _has_rows(outputs, len(order)) else outputs
    if isinstance(outputs, list) and len(outputs) == len(order):
        return [outputs[index] for index in order]
    container = split(outputs)
    if container is None:
        return outputs
    return container.rebuild({key: reorder(child, order) for key, child in container.children.items()})


def _join(values: list[Any], sizes: list[int], device: torch.device) -> Any:
    """Join one value from each micro-batch. `sizes` has the number of samples in each."""
    first = values[0]
    if gather_rule(first) or any(type(value) is not type(first) for value in values):
        return _gather(values, device)
    if type(first) is list:
        _check_is_not_columns(values, sizes)
        return _concatenate(values)
    if isinstance(first, ARRAY_TYPES) and _has_ragged_rows(values, sizes):
        return _concatenate(values)
    if _holds_columns(first):
        return _join_columns(values, sizes, device)
    return _gather(values, device)


def _join_columns(values: list[Any], sizes: list[int], device: torch.device) -> Any:
    containers: list[Any] = [split(value) for value in values]
    keys = containers[0].children.keys()
    if any(container.children.keys() != keys for container in containers):
        return _gather(values, device)  # It raises an error that names the difference.
    columns = {}
    for key in keys:
        column = [container.children[key] for container in containers]
        columns[key] = _join(column, sizes, device)
    return containers[0].rebuild(columns)


def _gather(values: list[Any], device: torch.device) -> Any:
    """An object of the user's own class is sent as it is, so its tensors arrive on the GPU of the rank that made it."""
    for node in walk(values[0]):
        if isinstance(node.value, torch.Tensor) and not node.value.is_cpu:
            return gather(values, device)
    return gather(values)


def _concatenate(values: list[Any]) -> list[Any]:
    entries: list[Any] = []
    for value in values:
        entries.extend(value)
    return entries


def _check_is_not_columns(lists: list[list[Any]], sizes: list[int]) -> None:
    """Catch `[logits, labels]`, which would otherwise reach `summarize` as a long list of tensors."""
    length = len(lists[0])
    if length == 0 or all(size == length for size in sizes):
        return
    for entries, size in zip(lists, sizes, strict=True):
        if len(entries) != length or not all(_has_rows(entry, size) for entry in entries):
            return
    raise ValueError(f"they have a list of {length} columns, which should be a tuple.")


def _has_ragged_rows(arrays: list[Any], sizes: list[int]) -> bool:
    """Return whether the rows differ in shape between micro-batches, as generated tokens do after padding."""
    row_shapes = {array.shape[1:] for array in arrays}
    return len(row_shapes) > 1 and all(map(_has_rows, arrays, sizes))


def _has_rows(value: Any, count: int) -> bool:
    return isinstance(value, ARRAY_TYPES) and value.shape[:1] == (count,)


def _holds_columns(value: Any) -> bool:
    if isinstance(value, Mapping) or type(value) is tuple or dataclasses.is_dataclass(type(value)):
        return True
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    return is_named_tuple and not isinstance(value, PackedSequence)
