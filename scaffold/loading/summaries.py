"""Summarizes a sample in a few numbers, to tell whether another rank or a later launch reads the same one.

A hash would not do, because another CPU or image decoder gives the same sample with other last digits.
"""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scaffold.nested.tree import split
from scaffold.state.hashing import hash_of
from scaffold.state.snapshot import is_dense

MAX_FIELDS = 32
MAX_DEPTH = 6
MAX_ELEMENTS = 4096  # of each array
TOLERANCE = 1e-3  # as a fraction of an array's mean magnitude

# A field is a hash, or an array's number of elements, its mean magnitude, and a mean that depends on the order.
Field = str | list[float]
Summary = list[Field]


def summarize(sample: Any) -> Summary:
    """Return a field for each array, integer and text in a sample. A lone float is left out, as it may be a timing."""
    return list(islice(_fields_of(sample, MAX_DEPTH), MAX_FIELDS))


def differing_fields(first: Summary, second: Summary) -> set[int]:
    """Return the positions at which two summaries differ by more than rounding."""
    shared = min(len(first), len(second))
    differing = {index for index in range(shared) if not _is_close(first[index], second[index])}
    return differing.union(range(shared, max(len(first), len(second))))


def _is_close(first: Field, second: Field) -> bool:
    if isinstance(first, str) or isinstance(second, str):
        return first == second
    size, magnitude, _ = first
    is_near = [math.isclose(a, b, abs_tol=TOLERANCE * magnitude) for a, b in zip(first[1:], second[1:], strict=True)]
    return size == second[0] and all(is_near)


def _fields_of(value: Any, depth_left: int) -> Iterator[Field]:
    if isinstance(value, str | PurePath):  # The folder of a path may differ between machines.
        yield hash_of(PurePath(value).name)
    elif isinstance(value, int | np.integer | bytes):
        yield hash_of(value)
    elif isinstance(value, float):
        return
    elif (array := _as_array(value)) is not None:
        yield _summarize_array(array)
    elif depth_left and (container := split(value)) is not None:
        for child in container.children.values():
            yield from _fields_of(child, depth_left - 1)


def _as_array(value: Any) -> np.ndarray | None:
    """Return a tensor, an image or a list of numbers as a flat array, and None for anything else."""
    if isinstance(value, Tensor):
        if not is_dense(value) or value.is_quantized or value.is_complex():
            return None
        flat = value.detach().as_subclass(Tensor).reshape(-1)
        return flat[:: _stride(len(flat))].cpu().to(torch.float64).numpy()
    is_list_of_numbers = isinstance(value, list) and all(isinstance(item, int | float) for item in value)
    if is_list_of_numbers or hasattr(value, "__array_interface__"):
        array = np.asarray(value).reshape(-1)
        if array.dtype.kind in "biuf":
            return array[:: _stride(len(array))].astype(np.float64)
    return None


def _stride(length: int) -> int:
    return length // MAX_ELEMENTS | 1  # An odd stride does not keep landing on one column.


def _summarize_array(array: np.ndarray) -> list[float]:
    if not len(array):
        return [0, 0, 0]
    finite = np.where(np.isfinite(array), array, 0)
    by_position = np.linspace(1, -1, len(array)) / len(array)
    return [len(array), float(np.abs(finite).mean()), float(finite @ by_position)]
