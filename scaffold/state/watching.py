"""Watches objects that are too large or too foreign to be saved as the task is: datasets, and the user's modules.

Only the entries nearest to the root are watched, and only plain values and small arrays are saved and restored. Any
other change is just named.
"""

import operator
from collections.abc import Collection, Mapping
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from scaffold.state.hashing import hash_of
from scaffold.state.objects import PLAIN, Kind
from scaffold.state.outline import first_elements
from scaffold.state.snapshot import copy_values, is_dense
from scaffold.state.walk import MAX_ITEMS, Node, walk

MAX_OBJECTS = 300
MAX_ARRAY_BYTES = 2**23  # A larger array is not saved, and only its first elements are watched.
MAX_SAVED_ITEMS = 10_000
REMOVED = object()


class _Holder(NamedTuple):
    """An object with attributes, a dict or a list."""

    value: Any
    entries: Any  # its live `__dict__`, or the container itself


class Watcher:
    """Tells which entries within `root` have changed since the last `reset`, by names such as `data.train.level`."""

    def __init__(self, root: Any, name: str, foreign: Collection[int] = ()) -> None:
        """The objects whose ids are in `foreign` are saved in another way, and are not looked into."""
        self._holders: dict[str, _Holder] = {}
        self._arrays: dict[str, Any] = {}
        self._foreign = foreign
        if isinstance(root, ModuleType):
            self._add_namespace(root, name, root.__name__)
        else:
            self._add_object(root, name)
        self.reset()

    def reset(self) -> None:
        """Take the present state as the one to compare with."""
        self._before = {name: _first_entries(holder.entries) for name, holder in self._holders.items()}
        self._lengths = {name: len(holder.entries) for name, holder in self._holders.items()}
        self._hashes = {name: _hash_array(array) for name, array in self._arrays.items()}

    def has_changed_entries(self) -> bool:
        """Return whether any entry has been assigned another object. This is fast, as it reads no array."""
        for name, (_, entries) in self._holders.items():
            values = entries if isinstance(entries, list) else entries.values()
            if len(entries) != self._lengths[name] or not all(map(operator.is_, values, self._before[name].values())):
                return True
        return False

    def changed_entries(self) -> dict[str, Any]:
        """Return the value of each changed attribute. A dict or a list that has changed counts as one value."""
        changed: dict[str, Any] = {}
        for name, (value, entries) in self._holders.items():
            before = self._before[name]
            now = _first_entries(entries)
            keys = [key for key in now | before if not _is_same(now.get(key, REMOVED), before.get(key, REMOVED))]
            if value is not entries:
                changed |= {f"{name}.{key}": now.get(key, REMOVED) for key in keys if not key.startswith("__")}
            elif keys or len(entries) != self._lengths[name]:
                changed[name] = value
        return changed

    def changed_arrays(self) -> dict[str, Any]:
        """Return the tensors and arrays that have been changed in place."""
        return {name: array for name, array in self._arrays.items() if _hash_array(array) != self._hashes[name]}

    def changes(self) -> dict[str, Any]:
        """Return the results of `changed_entries` and `changed_arrays` together."""
        return self.changed_arrays() | self.changed_entries()

    def was_unset(self, name: str) -> bool:
        """Return whether an attribute was None or absent at the last `reset`."""
        holder_name, _, key = name.rpartition(".")
        return name not in self._arrays and self._before.get(holder_name, {}).get(key) is None

    def has(self, name: str) -> bool:
        """Return whether there is a value at a name."""
        return self.value_of(name) is not REMOVED

    def value_of(self, name: str) -> Any:
        """Return what is at a name now."""
        holder_name, _, key = name.rpartition(".")
        holder = self._holders.get(holder_name)
        if holder is not None and holder.value is not holder.entries:
            return holder.entries.get(key, REMOVED)
        if name in self._holders:
            return self._holders[name].value
        return self._arrays.get(name, REMOVED)

    def restore(self, values: Mapping[str, Any]) -> None:
        """Put saved values back, in place where possible. A name that the code no longer has is left out."""
        for name, value in values.items():
            holder_name, _, key = name.rpartition(".")
            holder = self._holders.get(holder_name)
            if not _fill(self.value_of(name), value) and holder is not None and holder.value is not holder.entries:
                if isinstance(holder.value, type):
                    setattr(holder.value, key, value)
                else:
                    holder.entries[key] = value

    def _add_namespace(self, namespace: Any, name: str, module_name: str) -> None:
        """Watch a module's or a class's variables, and those of the classes that the module defines."""
        self._holders[name] = _Holder(namespace, vars(namespace))
        for key, value in list(vars(namespace).items()):
            if key.startswith("__") or type(value) in PLAIN or isinstance(value, ModuleType | FunctionType):
                continue
            if not isinstance(value, type):
                self._add_object(value, f"{name}.{key}")
            elif value.__module__ == module_name and isinstance(namespace, ModuleType):
                self._add_namespace(value, f"{name}.{key}", module_name)

    def _add_object(self, root: Any, name: str) -> None:
        for node in islice(walk(root, name, enter=self._is_watched, follow_globals=False), MAX_OBJECTS):
            value = node.value
            if id(value) in self._foreign:
                continue
            if is_dense(value):
                self._arrays[node.name] = value
            elif isinstance(value, dict | list):
                self._holders[node.name] = _Holder(value, value)
            elif self._is_watched(node) and type(value).__dictoffset__:
                self._holders[node.name] = _Holder(value, object.__getattribute__(value, "__dict__"))

    def _is_watched(self, node: Node) -> bool:
        value = node.value
        if id(value) in self._foreign or isinstance(value, FunctionType | ModuleType | type):
            return False
        if isinstance(value, dict | list | tuple):
            return len(value) <= MAX_ITEMS  # A longer one has an item for each sample.
        return node.kind in (Kind.HOLDER, Kind.DATASET)


def is_plain(value: Any, depth_left: int = 3) -> bool:
    """Return whether a value is a number, text or None, a small array on the CPU, or a container of plain values."""
    if type(value) in PLAIN or isinstance(value, np.number):
        return True
    if type(value) in (Tensor, np.ndarray):
        return is_dense(value) and getattr(value, "is_cpu", True) and value.nbytes <= MAX_ARRAY_BYTES
    if type(value) not in (dict, list, tuple) or len(value) > MAX_SAVED_ITEMS or not depth_left:
        return False
    items = [*value, *value.values()] if isinstance(value, dict) else value
    # Arrays do not count as items, because a container of them is usually a cache.
    return all(not isinstance(item, Tensor | np.ndarray) and is_plain(item, depth_left - 1) for item in items)


def _first_entries(entries: Any) -> dict[Any, Any]:
    if isinstance(entries, list):
        return dict(enumerate(entries[:MAX_SAVED_ITEMS]))
    return dict(islice(entries.items(), MAX_SAVED_ITEMS))


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in PLAIN and first == second)


def _hash_array(array: Any) -> str:
    return hash_of(array if array.nbytes <= MAX_ARRAY_BYTES else first_elements(array))


def _fill(target: Any, value: Any) -> bool:
    """Give a container or an array the contents of `value`, and return whether that was possible."""
    if type(target) is not type(value):
        return False
    if isinstance(target, list):
        target[:] = value
    elif isinstance(target, dict):
        target.clear()
        target.update(value)
    elif is_dense(target) and target.shape == value.shape and target.dtype == value.dtype:
        copy_values(target, value)
    else:
        return False
    return True
