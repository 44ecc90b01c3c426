"""Hashes a value by its contents alone, to tell whether it has come back from a checkpoint in an equal form.

Unlike with `hashing.py`, a list equals a deque or a tuple, 1 equals 1.0, a NumPy array equals a tensor, and the order
of a dict is ignored.
"""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from scaffold.state import objects
from scaffold.state.hashing import hash_of
from scaffold.state.objects import ARRAY, HOLDER, RNG, VALUE, has_state_dict, kind_of_value
from scaffold.state.snapshot import is_dense

MAX_ELEMENTS_AS_LIST = 16  # A tensor or an array of up to this size equals a list of the same numbers.


def content_hash(value: Any) -> int | None:
    """Return a hash that is valid within this process, or None if the value cannot be compared."""
    try:
        return _ContentHasher().hash(value)
    except (_Incomparable, RecursionError):
        return None


class _Incomparable(Exception):
    """Raised for a value whose contents are hidden, sharded, or restored by a `load_state_dict` of their own."""


class _ContentHasher:
    """Hashes one value."""

    def __init__(self) -> None:
        self._hashes: dict[int, int] = {}  # by id, so that shared objects are hashed once, and cycles end
        self._hashed: list[Any] = []  # This keeps the objects alive, so that their ids are not reused.

    def hash(self, value: Any) -> int:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, torch.device):  # A run may be resumed or evaluated on another device.
            return 0
        kind = kind_of_value(value)
        if kind is VALUE or isinstance(value, int | float | str | bytes):
            return hash(repr(value))
        if has_state_dict(type(value)) or isinstance(value, nn.Parameter | DTensor):
            raise _Incomparable
        if kind is ARRAY:
            return self._hash_array(value)
        if kind is RNG:
            return hash(hash_of(objects.rng_state(value)))
        if callable(value):
            return id(value)
        if kind is not HOLDER:
            raise _Incomparable
        if id(value) not in self._hashes:
            self._hashed.append(value)
            self._hashes[id(value)] = 0
            self._hashes[id(value)] = self._hash_contents(value)
        return self._hashes[id(value)]

    def _hash_array(self, array: Any) -> int:
        if isinstance(array, np.ndarray):
            if array.size <= MAX_ELEMENTS_AS_LIST:
                return self.hash(array.tolist())
            if array.dtype.kind in "biufc" and array.dtype.isnative and array.itemsize <= 8:
                array = torch.from_numpy(np.require(array, requirements=("C", "W")))
        elif is_dense(array) and array.numel() <= MAX_ELEMENTS_AS_LIST and not array.is_quantized:
            return self.hash(array.tolist())
        return hash(hash_of(array))

    def _hash_contents(self, holder: Any) -> int:
        attributes = objects.attributes_of(holder)
        items = objects.items_of(holder)
        if isinstance(items, dict):
            attributes = items  # This leaves out a defaultdict's factory and a state dict's `_metadata`.
        elif isinstance(holder, set | frozenset):
            return hash(frozenset(map(self.hash, holder)))
        elif items is not None:
            return hash(tuple(map(self.hash, items)))
        pairs = [(self.hash(key), self.hash(value)) for key, value in attributes.items()]
        return hash(frozenset(pairs))
