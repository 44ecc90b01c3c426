"""Remembers the objects that a task holds, in order to see later how they have changed, or to roll them back.

A snapshot has a shallow copy of every object that can be reached from the task, and copies of as many tensors as fit in
`MAX_COPIED_BYTES`. It ignores handles, such as files and loggers, and the entries that the task lists in `unsaved`.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from scaffold.base.markers import SavesOwnState
from scaffold.base.ownership import is_user_code
from scaffold.errors import Mistake
from scaffold.state import edits, objects
from scaffold.state.edits import Edit, EntryEdit
from scaffold.state.objects import HOLDER, MODULE_TABLES, PLAIN, RNG, VALUE, Items, kind_of, kind_of_value
from scaffold.state.packed_weights import WeightFormat, is_packed_weight
from scaffold.state.walk import traverse

MAX_COPIED_BYTES = 2**26  # This limits all tensors and arrays together. Those nearest to the task are copied first.

# Checkpoints store paths, so this form must not change. A `str` is an attribute's name, a tuple of one is a dict's key,
# and an `int` is an item's index. The index -1 - n stands for a dict's n-th key itself.
PathElement = str | tuple[Any] | int
ObjectPath = tuple[PathElement, ...]


@dataclass(slots=True, eq=False)
class TrackedObject:
    """One object, and what it held when the snapshot was taken."""

    value: Any
    parent: "TrackedObject | None" = None  # its holder on the shortest path from the task
    element: PathElement = ""  # where the parent holds it
    children: "dict[PathElement, TrackedObject]" = field(default_factory=dict)
    max_items: float = math.inf  # If it has more items than this, the snapshot does not look inside them.
    has_contents: bool = False  # whether its attributes and items are tracked
    attributes: dict[str, Any] = field(default_factory=dict)
    items: Items | None = None
    holds_untracked: bool = False  # whether it holds something that can change without the snapshot seeing it
    copy: Any = None  # a tensor's values or an RNG's state
    requires_grad: bool | None = None  # only for a leaf tensor
    device: torch.device | None = None  # only for a tensor
    weight_format: WeightFormat | None = None  # only for a packed weight
    summary: Any = None  # `changes.py` sets this for tensors and opaque objects.

    @property
    def path(self) -> ObjectPath:
        """Return the shortest path from the task to this object."""
        elements = [tracked.element for tracked in self.lineage() if tracked.parent]
        return tuple(reversed(elements))

    def lineage(self) -> Iterator["TrackedObject"]:
        """Yield this object, its parent, and so on up to the task."""
        tracked: TrackedObject | None = self
        while tracked:
            yield tracked
            tracked = tracked.parent

    def has_toggled_requires_grad(self) -> bool:
        """Return whether this is a leaf tensor that has been frozen or unfrozen since the snapshot."""
        return self.requires_grad is not None and self.requires_grad != self.value.requires_grad and self.value.is_leaf

    def has_moved(self) -> bool:
        """Return whether this is a tensor that has been moved to another device in place, as by `module.to`."""
        if self.device is None or self.device == self.value.device:
            return False
        return self.device.type != "meta" and not self.value.is_meta


class Snapshot:
    """The objects that a task holds at one moment.

    `needs_copy` selects the tensors and arrays whose values are copied. In a container with more than `max_items`
    items, the snapshot sees items being added or replaced, but does not look inside them. Nor does it look inside the
    objects whose ids are in `foreign`. The items of a container share its limit equally, so the cost is bounded for
    nested containers too.
    """

    def __init__(
        self, task: Any, needs_copy: Callable[[Any], bool], max_items: float = math.inf, foreign: Collection[int] = ()
    ) -> None:
        self._foreign = foreign
        self.task = task
        self.root = TrackedObject(task, max_items=max_items)
        self.tracked = {id(task): self.root}  # by the object's id
        self.hidden: dict[int, set[Any]] = {}  # the keys to ignore, by the id of their holder
        self.pickled: dict[int, str] = {}  # the paths in the task's `pickled`, by the id of their object
        self._class_variables: dict[type, dict[str, Any]] = {}
        self.resolve_listed_paths()

        bytes_left = MAX_COPIED_BYTES
        for tracked in traverse(self.root, self._track_contents):
            value = tracked.value
            if kind_of(type(value)) is HOLDER:
                continue
            if isinstance(value, Tensor) and value.is_leaf:
                tracked.requires_grad = value.requires_grad
            if isinstance(value, Tensor):
                tracked.device = value.device
            if is_packed_weight(value):
                tracked.weight_format = WeightFormat(value)
            if kind_of(type(value)) is RNG and not objects.is_global_rng(value):
                tracked.copy = objects.rng_state(value)
            elif is_dense(value) and value.nbytes <= bytes_left and needs_copy(value):
                bytes_left -= value.nbytes
                tracked.copy = _copy_on_cpu(value)

    def resolve_listed_paths(self) -> None:
        """Look up the paths in the task's `unsaved` and `pickled`. Steps may have replaced their objects."""
        self.hidden = {}
        for path in listed_as(self.task, "unsaved"):
            entry = entry_at(self.task, path)
            self.hide(entry.holder, entry.key)
        self.pickled = {}
        for path in listed_as(self.task, "pickled"):
            value = entry_at(self.task, path).value
            if type(value) not in PLAIN:
                self.pickled[id(value)] = path

    def hide(self, holder: Any, key: Any) -> None:
        """Ignore one attribute or item, until the next call of `resolve_listed_paths`."""
        self.hidden.setdefault(id(holder), set()).add(key)

    def hidden_keys(self, holder: Any) -> Collection[Any]:
        """Return the keys of the holder's attributes and items that are ignored."""
        return self.hidden.get(id(holder), ())

    def at(self, path: ObjectPath) -> TrackedObject:
        """Return the object that was at a path when the snapshot was taken, or raise a LookupError."""
        tracked = self.root
        for element in path:
            if element not in tracked.children:
                raise LookupError(f"the constructor no longer creates {name_of(path)}")
            tracked = tracked.children[element]
        return tracked

    def attribute_edit(self, tracked: TrackedObject) -> EntryEdit | None:
        """Return how an object's attributes have changed since the snapshot, or None if they have not."""
        current = _tracked_attributes(tracked.value)
        hidden = self.hidden_keys(tracked.value)
        return edits.diff_attributes(tracked.attributes, current, hidden, self.pickled, tracked.holds_untracked)

    def item_edit(self, tracked: TrackedObject) -> Edit | None:
        """Return how a container's items have changed since the snapshot, or None if they have not."""
        if tracked.items is None:
            return None
        current = objects.items_of(tracked.value)
        hidden = self.hidden_keys(tracked.value)
        return edits.diff_items(tracked.items, current, hidden, self.pickled, tracked.holds_untracked)

    def indirect_children(self, value: Any) -> dict[str, Any]:
        """Return the objects that a value leads to besides its attributes, such as its class's variables.

        Changes inside these objects are tracked, but the replacement of one by another object is not.
        """
        cls = type(value)
        if cls in self._class_variables:
            return self._class_variables[cls]
        if isinstance(value, SavesOwnState):
            return value.tracked_objects()
        if isinstance(value, torch.jit.ScriptModule):
            return dict(value.state_dict(keep_vars=True))
        self._class_variables[cls] = _user_class_variables(cls)
        return self._class_variables[cls]

    def roll_back(self) -> None:
        """Give each object the contents that it had. A tensor that was not copied keeps its current values."""
        for tracked in self.tracked.values():
            value = tracked.value
            if tracked.weight_format:
                tracked.weight_format.restore()
            if tracked.device and tracked.has_moved():
                objects.move_in_place(value, tracked.device)
            if tracked.has_toggled_requires_grad():
                value.requires_grad_(tracked.requires_grad)
            if tracked.has_contents:
                self._roll_back_contents(tracked)
            elif tracked.copy is None:
                continue
            elif kind_of(type(value)) is RNG:
                objects.set_rng_state(value, tracked.copy)
            elif value.shape == tracked.copy.shape and value.dtype == tracked.copy.dtype:
                copy_values(value, tracked.copy)

    def _roll_back_contents(self, tracked: TrackedObject) -> None:
        value = tracked.value
        hidden = self.hidden_keys(value)
        attribute_edit = edits.diff_attributes(_tracked_attributes(value), tracked.attributes, hidden)
        if attribute_edit is not None:
            objects.change_attributes(value, attribute_edit.changed, attribute_edit.removed)
        if tracked.items is not None:
            item_edit = edits.diff_items(objects.items_of(value), tracked.items, hidden)
            if item_edit is not None:
                edits.apply_to_items(value, item_edit)

    def _track_contents(self, tracked: TrackedObject) -> list[TrackedObject]:
        """Remember what an object holds, and return those of its children that were not tracked yet."""
        value = tracked.value
        # A lazy module changes its own class in its first call, which cannot be undone.
        if kind_of_value(value) is not HOLDER or isinstance(value, nn.modules.lazy.LazyModuleMixin):
            return []
        tracked.has_contents = True
        tracked.attributes = _tracked_attributes(value)
        items = objects.items_of(value)
        if items is not None:
            tracked.items = items.copy()

        new_children = []
        for element, child in self._mutable_entries(tracked):
            tracked_child = self.tracked.get(id(child))
            if tracked_child is None:
                tracked_child = TrackedObject(child, tracked, element)
                self.tracked[id(child)] = tracked_child
                new_children.append(tracked_child)
            tracked.children[element] = tracked_child
        shares = len(new_children) if tracked.items and tracked.element not in MODULE_TABLES else 1
        for child in new_children:
            child.max_items = tracked.max_items / shares
        return new_children

    def _mutable_entries(self, tracked: TrackedObject) -> Iterator[tuple[PathElement, Any]]:
        """Yield the entries of an object that can change, or that hold something which can."""
        attributes = self.indirect_children(tracked.value) | tracked.attributes
        entries: list[tuple[PathElement, Any]] = list(attributes.items())
        if tracked.items and (len(tracked.items) <= tracked.max_items or tracked.element in MODULE_TABLES):
            if isinstance(tracked.value, set | frozenset):
                # A member of a set has no index by which another launch could find it.
                tracked.holds_untracked = _has_mutable_members(tracked.items)
            elif isinstance(tracked.items, dict):
                entries += _dict_entries(tracked.items, tracked.element)
            elif _any_may_change(tracked.items):
                entries += enumerate(tracked.items)

        hidden = self.hidden_keys(tracked.value)
        for element, child in entries:
            cls = type(child)
            if cls in PLAIN or (cls is tuple and PLAIN.issuperset(map(type, child))) or id(child) in self._foreign:
                continue
            if id(child) in self.pickled:
                tracked.holds_untracked = True
            elif kind_of(cls) is not VALUE and not (hidden and key_of(element) in hidden):
                yield element, child


class ListedEntry(NamedTuple):
    """The place that a path in the task's `unsaved` or `pickled` leads to. What does not exist is None."""

    holder: Any
    key: Any
    value: Any


def listed_as(task: Any, list_name: str) -> tuple[str, ...]:
    """Return the paths in the task's `unsaved` or `pickled`, which may also be a single string."""
    paths = getattr(task, list_name)
    if isinstance(paths, str):
        return (paths,)
    return tuple(paths)


def entry_at(task: Any, path: str) -> ListedEntry:
    """Follow a path such as `model.cache` from the task."""
    entry = ListedEntry(None, None, task)
    for word in path.split("."):
        entry = _entry_in(entry.value, word)
    if isinstance(entry.holder, nn.Module):
        for table_name in MODULE_TABLES:
            table = vars(entry.holder).get(table_name)
            if table and entry.key in table:
                return entry._replace(holder=table)
    return entry


def check_listed_paths(task: Any) -> None:
    """Raise a Mistake if the task's `unsaved` or `pickled` names a single item of a list."""
    for list_name in ("unsaved", "pickled"):
        for path in listed_as(task, list_name):
            if isinstance(entry_at(task, path).holder, list | tuple):
                raise Mistake(f"The task's `{list_name}` has {path}, which is an item of a list; name the whole list.")


def key_of(element: PathElement) -> Any:
    """Return the attribute name, dict key or index that a path element stands for."""
    if isinstance(element, tuple):
        return element[0]
    return element


def name_of(path: Iterable[PathElement]) -> str:
    """Return a path as a task would list it, such as `model.blocks.0.cache`."""
    return ".".join(str(key_of(element)) for element in path if element not in MODULE_TABLES)


def is_dense(value: Any) -> bool:
    """Return whether a value is a tensor or an array whose memory can be read and written directly."""
    if type(value) is np.ndarray:
        return value.flags.writeable and not value.dtype.hasobject
    return isinstance(value, Tensor) and objects.memory_of(value) != id(value)


def copy_values(target: Any, source: Any) -> None:
    """Copy values into a tensor or an array. A read-only tensor is skipped, since it cannot have changed either."""
    if type(target) is np.ndarray:
        np.copyto(target, source)
        return
    is_expanded = is_dense(target) and 0 in target.stride() and target.numel() > 1
    if not is_expanded and not target.is_inference():
        target.detach().copy_(source)


def _copy_on_cpu(array: Any) -> Any:
    if type(array) is np.ndarray:
        return array.copy()
    return array.detach().to("cpu", copy=True)


def _entry_in(holder: Any, word: str) -> ListedEntry:
    if isinstance(holder, list | tuple | deque) and word.isdecimal():
        if int(word) >= len(holder):
            return ListedEntry(holder, word, None)
        return ListedEntry(holder, word, holder[int(word)])
    if isinstance(holder, Mapping):
        key: Any = word
        if word.isdecimal() and word not in holder:
            key = int(word)
        return ListedEntry(holder, key, holder.get(key))
    return ListedEntry(holder, word, getattr(holder, word, None))


def _tracked_attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes, except those that torch or this library saves through a `state_dict`."""
    cls = type(value)
    if cls is dict or cls is list or cls is tuple:
        return {}
    attributes = objects.attributes_of(value)
    if not _has_untracked_attributes(cls):
        return attributes
    if isinstance(value, Optimizer):  # Its `state_dict` may lack a counter, such as Lookahead's.
        return {name: each for name, each in attributes.items() if type(each) in PLAIN and not name.startswith("_")}
    if cls is FunctionType and is_user_code(value.__module__):
        return attributes
    return {}


@objects.once_per_class
def _has_untracked_attributes(cls: type) -> bool:
    with_state_dict = (SavesOwnState, Optimizer, LRScheduler, torch.amp.GradScaler, torch.jit.ScriptModule)
    return cls is FunctionType or issubclass(cls, with_state_dict)


def _user_class_variables(cls: type) -> dict[str, Any]:
    """Return the public variables that the user's classes in the MRO define, without methods and properties."""
    variables = {}
    for base in reversed(cls.__mro__):
        if not is_user_code(base.__module__):
            continue
        for name, value in vars(base).items():
            is_descriptor = hasattr(type(value), "__get__")
            if not name.startswith("_") and not is_descriptor:
                variables[name] = value
    return variables


def _dict_entries(items: dict[Any, Any], own_element: PathElement) -> Iterator[tuple[PathElement, Any]]:
    """Yield a dict's values and keys, each with a path element that is the same in another launch."""
    # A module numbers its hooks with a counter that is global to the process, so those keys differ between launches.
    ints_are_stable = not str(own_element).endswith("_hooks")
    if _any_may_change(items.values()):
        for index, (key, value) in enumerate(items.items()):
            if type(key) is str or (type(key) is int and ints_are_stable):
                yield (key,), value
            else:
                yield index, value
    if _any_may_change(items):
        for index, key in enumerate(items):
            yield -1 - index, key


def _any_may_change(values: Iterable[Any]) -> bool:
    classes = set(map(type, values)) - PLAIN
    return bool(classes) and any(kind_of(cls) is not VALUE for cls in classes)


def _has_mutable_members(members: Iterable[Any]) -> bool:
    classes = set(map(type, members)) - {tuple, frozenset}
    return any(kind_of(cls) is HOLDER for cls in classes)
