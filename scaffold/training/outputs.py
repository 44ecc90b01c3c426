"""Joining the "outputs" of an evaluation's micro-batches into those of the whole split."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from scaffold.distributed.collectives import all_gather_object
from scaffold.loading.reader import MicroBatch
from scaffold.nested import gather, to_device
from scaffold.nested.convert import back_to_device, copied, paths_on_device
from scaffold.nested.reachable import reachable
from scaffold.nested.tree import gather_rule, split

log = logging.getLogger(__name__)


class MicroOutputs(NamedTuple):
    """The "outputs" of one forward pass, kept on the CPU until the split has ended."""

    start: int  # its place in the split
    samples: int
    value: Any
    on_device: list[str]

    @classmethod
    def of(cls, micro: MicroBatch, outputs: Any) -> Self:
        """It takes a copy, since the next pass may reuse a tensor, and one from a loader worker holds a file open."""
        return cls(micro.start, micro.size, copied(to_device(outputs, "cpu")), paths_on_device(outputs))


def gather_outputs(own: list[MicroOutputs], device: torch.device) -> Any:
    """Every rank's outputs, joined in the order of the split; None if there are none. Every rank must call it.

    Tensors that `forward` returned on the CPU stay there, and the others go to `device`.
    """
    micros = [micro for rank_micros in all_gather_object(own) for micro in rank_micros]
    micros.sort(key=lambda micro: micro.start)
    if not micros:
        return None
    values = [back_to_device(micro.value, micro.on_device, device) for micro in micros]
    return _join(values, [micro.samples for micro in micros], device)


def _join(values: list[Any], sizes: list[int], device: torch.device) -> Any:
    """As `gather` does, but what has an entry for each sample and cannot be stacked becomes one list of them."""
    first = values[0]
    if gather_rule(first) or any(type(value) is not type(first) for value in values):
        return _gather(values, device)
    if _is_per_sample(values, sizes):
        return [entry for value in values for entry in value]
    node = split(first) if isinstance(first, Mapping) or type(first) in (list, tuple) or _is_record(first) else None
    children = [split(value).children for value in values] if node else []  # type: ignore[union-attr]
    is_plain_list = isinstance(first, list) and all(isinstance(entry, str | int | float) for entry in first)
    if node is None or is_plain_list or any(other.keys() != node.children.keys() for other in children):
        return _gather(values, device)
    return node.rebuild({key: _join([other[key] for other in children], sizes, device) for key in node.children})


def _gather(values: list[Any], device: torch.device) -> Any:
    """An object of the user's own class is sent whole, so its tensors arrive on the GPU of the rank that made them."""
    is_on_gpu = any(isinstance(part, torch.Tensor) and not part.is_cpu for _, part in reachable(values[0], ""))
    return gather(values, device if is_on_gpu else None)


def _is_per_sample(values: list[Any], sizes: list[int]) -> bool:
    first = values[0]
    if isinstance(first, torch.Tensor | np.ndarray):  # such as generated ids, padded to each micro-batch's longest
        is_uneven = len({value.shape[1:] for value in values}) > 1
        return is_uneven and [value.shape[:1] for value in values] == [(size,) for size in sizes]
    if type(first) not in (list, tuple):
        return False
    if len({len(value) for value in values}) > 1:  # Columns would be as many in each micro-batch.
        return True
    if [len(value) for value in values] != sizes:
        return False
    pairs = [(entry, size) for value, size in zip(values, sizes, strict=True) for entry in value]
    if type(first) is tuple:  # A tuple is of columns, unless it holds what no column is.
        return all(isinstance(entry, Mapping | str) and not _could_be_column(entry, size) for entry, size in pairs)
    if all(_could_be_column(entry, size) for entry, size in pairs):
        log.warning(
            'The "outputs" hold a list of %d items that each have %d rows, as many as a micro-batch has samples. '
            "It is taken for a list of columns. Return a tuple for columns, or stack the samples into one tensor.",
            *(sizes[0], sizes[0]),
        )
        return False
    return True


def _could_be_column(entry: Any, samples: int) -> bool:
    if isinstance(entry, Mapping):
        return all(_could_be_column(value, samples) for value in entry.values())
    if isinstance(entry, torch.Tensor | np.ndarray):
        return entry.shape[:1] == (samples,)
    return isinstance(entry, list) and len(entry) == samples


def _is_record(value: Any) -> bool:
    is_named_tuple = hasattr(value, "_fields") and not isinstance(value, torch.nn.utils.rnn.PackedSequence)
    return is_named_tuple or hasattr(value, "__dataclass_fields__")
