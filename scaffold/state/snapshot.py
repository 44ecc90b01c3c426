"""The objects that a task holds, as they were at one moment: how each differs now, and the way back.

A snapshot has a shallow copy of every object that can be reached from the task, and copies of its smaller tensors.
Handles, such as files and loggers, and the entries that the task lists as `unsaved`, are hidden from it.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import is_
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from scaffold.base.markers import SavesOwnState
from scaffold.errors import Mistake
from scaffold.state import objects
from scaffold.state.objects import ARRAY, HANDLE, HOLDER, PLAIN, RNG, VALUE, Items, is_handle, kind_of
from scaffold.state.walk import is_own_code

LIBRARY_CACHES = ("_learners_found", "_frozen_until_then", "_generators_found", "_metrics_to_settle")
MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # in which a module keeps what looks like attributes
COPIED_BYTES = 2**26  # of all tensors and arrays together. Those nearest to the task come first.
MOST_ITEMS_BY_INDEX = 100
ABSENT: Any = object()

# An attribute's name, a dict's key as a tuple of one, or an item's place. A dict's n-th key is at the place -1 - n.
Step = str | tuple[Any] | int
Path = tuple[Step, ...]
# The entries to set and the keys to remove before that; or else all items of a sequence.
Edit = tuple[dict[Any, Any], list[Any]] | list[Any]


@dataclass(slots=True, eq=False)
class Node:
    """One object, and what it held."""

    value: Any
    parent: "Node | None" = None  # on the shortest way from the task
    step: Step = ""
    children: "dict[Step, Node]" = field(default_factory=dict)
    has_contents: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)
    items: Items | None = None
    is_always_edited: bool = False  # It holds something whose changes the snapshot does not follow.
    copy: Any = None  # of a tensor's values or a generator's state
    requires_grad: bool | None = None  # of a tensor that is a leaf
    mark: Any = None  # for the snapshot's owner

    @property
    def path(self) -> Path:
        return tuple(reversed([node.step for node in self.lineage() if node.parent]))

    def lineage(self) -> Iterator["Node"]:
        node: Node | None = self
        while node:
            yield node
            node = node.parent


class Snapshot:
    """`needs_copy` chooses among the tensors. The items of a container with more than `most_items` are not followed."""

    def __init__(self, task: Any, needs_copy: Callable[[Any], bool], most_items: float = float("inf")) -> None:
        self.task = task
        self.root = Node(task)
        self.nodes = {id(task): self.root}
        self.read_lists()
        room = COPIED_BYTES
        queue = [self.root]
        for node in queue:
            value = node.value
            if isinstance(value, Tensor) and value.is_leaf:
                node.requires_grad = value.requires_grad
            if _has_contents(value):
                node.has_contents = True
                self._take_contents(node)
                for step, child in self._held_by(node, most_items):
                    if id(child) not in self.nodes:
                        queue.append(self.nodes.setdefault(id(child), Node(child, node, step)))
                    node.children[step] = self.nodes[id(child)]
            elif kind_of(type(value)) is RNG and not objects.is_global_rng(value):
                node.copy = objects.rng_state(value)
            elif is_dense(value) and value.nbytes <= room and needs_copy(value):
                room -= value.nbytes
                node.copy = value.copy() if type(value) is np.ndarray else value.detach().to("cpu", copy=True)

    def read_lists(self) -> None:
        """Find what the task's `unsaved` and `pickled` lead to now. Steps may have made it, or replaced it."""
        self.hidden: dict[int, set[Any]] = {id(self.task): set(LIBRARY_CACHES)}  # keys, by their holder's id
        for path in listed_as(self.task, "unsaved"):
            holder, key, _ = entry_at(self.task, path)
            self.hidden.setdefault(id(holder), set()).add(key)
        values = {path: entry_at(self.task, path)[2] for path in listed_as(self.task, "pickled")}
        self.pickled = {id(value): path for path, value in values.items() if type(value) not in PLAIN}

    def at(self, path: Path) -> Node:
        node = self.root
        for step in path:
            if step not in node.children:
                raise LookupError(f"the constructor no longer makes {name_of(path)}")
            node = node.children[step]
        return node

    def edits(self, node: Node) -> tuple[Edit | None, Edit | None]:
        """What turns the attributes and the items that an object had into those that it has."""
        attributes = _attributes_in_view(node.value)
        items = None if node.items is None else objects.items_of(node.value)
        hidden = self.hidden.get(id(node.value), ())
        return (
            _edit(node.attributes, attributes, hidden, self.pickled, node.is_always_edited, is_ordered=False),
            _edit(node.items, items, hidden, self.pickled, node.is_always_edited),
        )

    def roll_back(self) -> None:
        """Give each object what it held. A tensor of which there is no copy stays as it is."""
        for node in self.nodes.values():
            value = node.value
            if node.requires_grad is not None and node.requires_grad != value.requires_grad and value.is_leaf:
                value.requires_grad_(node.requires_grad)
            if node.copy is None:
                hidden = self.hidden.get(id(value), ())
                if node.has_contents:
                    edit_attributes(value, _edit(_attributes_in_view(value), node.attributes, hidden, is_ordered=False))
                if node.items is not None:
                    edit_items(value, _edit(objects.items_of(value), node.items, hidden))
            elif kind_of(type(value)) is RNG:
                objects.set_rng_state(value, node.copy)
            elif value.shape == node.copy.shape and value.dtype == node.copy.dtype:
                copy_values(value, node.copy)

    def _take_contents(self, node: Node) -> None:
        node.attributes = _attributes_in_view(node.value)
        items = objects.items_of(node.value)
        node.items = None if items is None else items.copy()

    def _held_by(self, node: Node, most_items: float) -> Iterator[tuple[Step, Any]]:
        """The values that can change, or that hold something which can."""
        hidden = self.hidden.get(id(node.value), ())
        entries: list[tuple[Step, Any]] = list((also_held_by(node.value) | node.attributes).items())
        items = node.items if node.items and len(node.items) <= most_items else ()
        if isinstance(node.value, set | frozenset):  # A member has no place by which another launch could find it.
            node.is_always_edited = any(kind_of(cls) is HOLDER for cls in set(map(type, items)) - {tuple, frozenset})
        elif isinstance(items, dict):
            if _may_change(items.values()):
                # A module numbers its hooks by a count over the whole process.
                lasting = (str,) if str(node.step).endswith("_hooks") else (str, int)
                steps = ((key,) if type(key) in lasting else place for place, key in enumerate(items))
                entries += zip(steps, items.values(), strict=True)
            if _may_change(items):
                entries += ((-1 - place, key) for place, key in enumerate(items))
        elif _may_change(items):
            entries += enumerate(items)
        for step, value in entries:
            cls = type(value)
            if cls in PLAIN or (cls is tuple and PLAIN.issuperset(map(type, value))):
                continue
            if id(value) in self.pickled:
                node.is_always_edited = True
            elif kind_of(cls) is not VALUE and not (hidden and key_of(step) in hidden):
                yield step, value


def listed_as(task: Any, list_name: str) -> tuple[str, ...]:
    paths = getattr(task, list_name)
    return (paths,) if isinstance(paths, str) else tuple(paths)


def entry_at(task: Any, path: str) -> tuple[Any, Any, Any]:
    """The holder, the key and the value that a path such as `model.cache` leads to; None for what is not there."""
    holder: Any = None
    key: Any = None
    value = task
    for word in path.split("."):
        holder, key = value, word
        if isinstance(holder, list | tuple) and word.isdecimal():
            value = holder[int(word)] if int(word) < len(holder) else None
        elif isinstance(holder, Mapping):
            key = int(word) if word.isdecimal() and word not in holder else word
            value = holder.get(key)
        else:
            value = getattr(holder, word, None)
    if isinstance(holder, nn.Module):
        holder = next((table for table in map(vars(holder).get, MODULE_TABLES) if table and key in table), holder)
    return holder, key, value


def check_lists(task: Any) -> None:
    for list_name in ("unsaved", "pickled"):
        for path in listed_as(task, list_name):
            if isinstance(entry_at(task, path)[0], list | tuple):
                raise Mistake(f"The task's `{list_name}` has {path}, which is an item of a list; name the whole list.")


def key_of(step: Step) -> Any:
    return step[0] if isinstance(step, tuple) else step


def name_of(path: Iterable[Step]) -> str:
    """A path as a task would list it: `model.blocks.0.cache`."""
    return ".".join(str(key_of(step)) for step in path if step not in MODULE_TABLES)


def is_dense(value: Any) -> bool:
    """Whether it is a tensor or an array whose values can be read and written as they lie."""
    if type(value) is np.ndarray:
        return value.flags.writeable and not value.dtype.hasobject
    return isinstance(value, Tensor) and objects.memory_of(value) != id(value)


def copy_values(target: Any, source: Any) -> None:
    """A tensor that cannot be written to, such as an expanded one, cannot have been changed either."""
    if type(target) is np.ndarray:
        np.copyto(target, source)
    elif not (is_dense(target) and 0 in target.stride() and target.numel() > 1) and not target.is_inference():
        target.detach().copy_(source)


def edit_attributes(value: Any, edit: Edit | None) -> None:
    if isinstance(edit, tuple):
        objects.change_attributes(value, *edit)


def edit_items(value: Any, edit: Edit | None) -> None:
    if isinstance(edit, list):
        objects.refill(value, edit)
    elif edit is not None:
        changed, removed = edit
        items: Any = objects.items_of(value)
        items = items.copy()
        for key in removed:
            items.pop(key, None)
        for key, item in changed.items():
            items[key] = item
        objects.refill(value, items)


def _has_contents(value: Any) -> bool:
    kind = kind_of(type(value))
    if kind is ARRAY:
        return type(value) is np.ndarray and value.dtype == object
    # A lazy module changes its own class in its first call, which cannot be undone.
    return kind is HOLDER and not isinstance(value, nn.modules.lazy.LazyModuleMixin)


def _attributes_in_view(value: Any) -> dict[str, Any]:
    """An object's attributes, but for those that are torch's or this library's to keep."""
    cls = type(value)
    if cls is dict or cls is list or cls is tuple:
        return {}
    attributes = objects.attributes_of(value)
    if not _keeps_own_books(cls):
        return attributes
    if isinstance(value, Optimizer):  # Its `state_dict` lacks a counter such as Lookahead's.
        return {name: each for name, each in attributes.items() if type(each) in PLAIN and not name.startswith("_")}
    if inspect.isfunction(value):
        return attributes if is_own_code(value.__module__) else {}
    return {}


@objects.once_per_class
def _keeps_own_books(cls: type) -> bool:
    with_state_dict = (SavesOwnState, Optimizer, LRScheduler, torch.amp.GradScaler, torch.jit.ScriptModule)
    return issubclass(cls, (*with_state_dict, FunctionType))


def also_held_by(value: Any) -> dict[str, Any]:
    """What it leads to beside its attributes. A change within these counts, but they are never replaced."""
    if isinstance(value, SavesOwnState):
        return value.tracked_objects()
    if isinstance(value, torch.jit.ScriptModule):
        return dict(value.state_dict(keep_vars=True))
    return _class_variables(type(value))


@objects.once_per_class
def _class_variables(cls: type) -> dict[str, Any]:
    variables = [item for base in reversed(cls.__mro__) if is_own_code(base.__module__) for item in vars(base).items()]
    return {name: value for name, value in variables if not (name.startswith("_") or hasattr(type(value), "__get__"))}


def _may_change(values: Iterable[Any]) -> bool:
    return any(kind_of(cls) is not VALUE for cls in set(map(type, values)))


def _may_have_handles(values: Iterable[Any]) -> bool:
    return any(kind_of(cls) is HANDLE or issubclass(cls, Callable) for cls in set(map(type, values)))  # type: ignore[arg-type]


def _edit(
    old: Any,
    new: Any,
    hidden: Collection[Any],
    pickled: Collection[int] = (),
    is_always_edited: bool = False,
    is_ordered: bool = True,
) -> Edit | None:
    """What turns one object's attributes or items into others; None if they are the same."""
    if not old and not new:
        return None
    is_mapping = isinstance(old, dict)
    is_same = len(old) == len(new) and all(map(is_, old, new))
    if is_same and not is_always_edited and (not is_mapping or all(map(is_, old.values(), new.values()))):
        return None
    if is_mapping:
        return _edit_of_mapping(old, new, hidden, pickled, is_ordered)
    if is_always_edited:
        return list(new)
    if _may_have_handles([*old, *new]) and _is_same(_without_handles(old), _without_handles(new), pickled):
        return None
    if len(old) == len(new) <= MOST_ITEMS_BY_INDEX:
        changed = {place: item for place, item in enumerate(new) if not _is_same(old[place], item, pickled)}
        if len(changed) < len(new):
            return (changed, []) if changed else None
    return list(new)


def _edit_of_mapping(
    old: dict[Any, Any], new: dict[Any, Any], hidden: Collection[Any], pickled: Collection[int], is_ordered: bool
) -> Edit | None:
    if _may_have_handles([*old.values(), *new.values()]):
        hidden = {*hidden, *(key for entries in (old, new) for key, value in entries.items() if is_handle(value))}
    if hidden:
        old, new = ({key: value for key, value in entries.items() if key not in hidden} for entries in (old, new))
    kept = [key for key in old if key in new]
    if not kept or (is_ordered and not all(map(is_, kept, new))):
        return (dict(new), list(old)) if old or new else None
    changed = {key: value for key, value in new.items() if not _is_same(old.get(key, ABSENT), value, pickled)}
    removed = [key for key in old if key not in new]
    return (changed, removed) if changed or removed else None


def _without_handles(items: list[Any]) -> tuple[Any, ...]:
    return tuple(item for item in items if not is_handle(item))


def _is_same(old: Any, new: Any, pickled: Collection[int]) -> bool:
    cls = type(old)
    if old is new or cls is not type(new):
        return old is new and id(new) not in pickled
    if cls is tuple:
        return len(old) == len(new) and all(_is_same(*pair, pickled) for pair in zip(old, new, strict=True))
    return kind_of(cls) is VALUE and bool(old == new) and repr(old) == repr(new)  # -0.0 equals 0.0.
