"""The one traversal of Python objects, such as a task or a dataset. (`nested/tree.py` is for batches.)

`traverse` visits objects nearest first, and `objects.py` defines what an object holds. Most callers want `walk`, which
has a bounded cost and gives each value the name that a user would write.

The names and the order that `walk` gives must not change. They go into the seed of each RNG that it finds, and into the
hash of a run's data.
"""

import logging
import math
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

from scaffold.base.ownership import is_user_code
from scaffold.state import objects
from scaffold.state.objects import MODULE_TABLES, VALUE, Items, Kind, is_object_array, kind_of, kind_of_value

MAX_ITEMS = 100  # This limits each container, which may have an item for every sample.
MAX_OBJECTS = 200_000
# These are visited once for each reference to them. Python shares equal numbers and strings by chance.
ATOMS = (type(None), int, float, complex, str, bytes, range, np.generic, np.ndarray, Tensor)
LEAVES = (*ATOMS, bytearray, type, types.ModuleType, logging.Logger)  # `walk` yields these, but does not look inside.

Entry = tuple[Any, Any]  # a key, and the value under it


class Node(NamedTuple):
    """A value that `walk` has found."""

    name: str  # such as `model.blocks.0.rate`
    value: Any
    kind: Kind


class HasValue(Protocol):
    @property
    def value(self) -> Any: ...


NodeT = TypeVar("NodeT", bound=HasValue)


def traverse(
    root: NodeT, children_of: Callable[[NodeT], Iterable[NodeT]], max_objects: float = math.inf
) -> Iterator[NodeT]:
    """Yield `root` and the nodes that it leads to, breadth first. Except for `ATOMS`, each value is visited once."""
    seen: dict[int, Any] = {}  # This keeps the objects alive, so that their ids are not reused.
    queue = deque([root])
    while queue and len(seen) < max_objects:
        node = queue.popleft()
        value = node.value
        if id(value) in seen:
            continue
        yield node
        if not _is_atom(type(value)) or is_object_array(value):
            seen[id(value)] = value
        queue.extend(children_of(node))


def walk(
    root: Any,
    name: str = "",
    *,
    stop_at: tuple[type, ...] = (),
    enter: Callable[[Node], bool] | None = None,
    follow_globals: bool = True,
    follow_sets: bool = False,
    max_items: int = MAX_ITEMS,
) -> Iterator[Node]:
    """Yield `root` and each value that it holds, directly or not, nearest first. No property is run.

    The walk follows attributes, items, closures and partials. In the user's code it also follows class variables.

    Args:
        name: The name of the root, with which the other names begin.
        stop_at: Instances of these classes are neither yielded nor entered.
        enter: If this returns False for a node, the node is yielded but not entered.
        follow_globals: Follow the global variables that the user's functions use.
        follow_sets: Follow the members of sets and the keys of dicts. A set's order differs between processes, so leave
            this off if the names or the order of the nodes go into a seed or a hash.
        max_items: Follow only this many items of a container, unless its first item is a dataset or a module.
    """

    def children_of(node: Node) -> Iterator[Node]:
        value = node.value
        if _is_leaf(type(value)) and not is_object_array(value):
            return
        if enter and not enter(node):
            return
        entries = _item_entries(value, max_items, follow_sets)
        entries += _attribute_entries(value)
        named = [(f"{node.name}.{key}", child) for key, child in entries]
        if follow_globals and type(value) is types.FunctionType and is_user_code(value.__module__):
            named += _globals_used_by(value)
        for child_name, child in named:
            if not isinstance(child, stop_at):
                yield Node(child_name, child, kind_of_value(child))

    if not isinstance(root, stop_at):
        yield from traverse(Node(name, root, kind_of_value(root)), children_of, MAX_OBJECTS)


def sample_of(root: Any, values_per_level: int) -> Iterator[Any]:
    """Yield some of the values that `root` holds, level by level, at a cost that does not grow with its size.

    The containers of a level share `values_per_level` equally, and each gives at least its first item.
    """
    seen = {id(root)}
    level = [root]
    while level:
        share = max(values_per_level // len(level), 1)
        next_level = []
        for holder in level:
            items = objects.items_of(holder, share) or ()
            children = [*items, *items.values()] if isinstance(items, dict) else list(items)
            children += [child for _, child in _attribute_entries(holder)]
            for child in children:
                if _is_leaf(type(child)) or id(child) in seen:
                    continue
                yield child
                if kind_of_value(child) is Kind.HOLDER:
                    seen.add(id(child))
                    next_level.append(child)
        level = next_level


def attribute_nodes(node: Node) -> Iterator[Node]:
    """Yield a node for each of an object's own attributes. Use this with `traverse` to stay out of containers."""
    for name, value in objects.attributes_of(node.value).items():
        yield Node(f"{node.name}.{name}", value, kind_of_value(value))


@objects.once_per_class
def _is_atom(cls: type) -> bool:
    return issubclass(cls, ATOMS)


@objects.once_per_class
def _is_leaf(cls: type) -> bool:
    return issubclass(cls, LEAVES)


def _item_entries(container: Any, max_items: int, follow_sets: bool) -> list[Entry]:
    is_set = isinstance(container, set | frozenset)
    if is_set and not follow_sets:
        return []
    items = _first_items(container, max_items)
    if not items:
        return []
    if isinstance(items, dict):
        return _dict_entries(items, follow_sets)
    if is_set or isinstance(container, np.ndarray):
        # Numbers and strings are left out here, because the data hashes of stored runs do not include them.
        return _without_plain_values(enumerate(items))
    return list(enumerate(items))


def _first_items(container: Any, max_items: int) -> Items | None:
    """Return all items of a container of datasets or modules, and only the first `max_items` of any other."""
    items = objects.items_of(container, max_items)
    if not items or len(items) < max_items:
        return items
    values = items.values() if isinstance(items, dict) else items
    if isinstance(next(iter(values)), Dataset | nn.Module):
        return objects.items_of(container, MAX_OBJECTS)
    return items


def _dict_entries(items: dict[Any, Any], with_keys: bool) -> list[Entry]:
    entries: list[Entry] = []
    for index, (key, item) in enumerate(items.items()):
        if isinstance(key, str | int):
            entries.append((key, item))
        else:
            entries.append((index, item))
    if with_keys:
        for index, key in _without_plain_values(enumerate(items)):
            entries.append((f"keys.{index}", key))
    return entries


def _without_plain_values(entries: Iterable[Entry]) -> list[Entry]:
    return [(key, value) for key, value in entries if kind_of(type(value)) is not VALUE]


def _attribute_entries(value: Any) -> Iterable[Entry]:
    """Return an object's attributes as a user would name them, together with the user's class variables."""
    cls = type(value)
    if cls is dict or cls is list or cls is tuple:
        return ()
    attributes = objects.attributes_of(value)
    if cls is types.FunctionType:
        return _function_entries(value, attributes)

    found: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if is_user_code(base.__module__):
            found.update(vars(base))
        for name in objects.fields_declared_by(base):
            if name in attributes:
                found[name] = attributes.pop(name)
    found = {name: child for name, child in found.items() if not _is_internal(name, child)}
    found.update(attributes)
    if isinstance(value, nn.Module):
        found = _with_tables_flattened(found)
    return found.items()


def _is_internal(name: str, value: Any) -> bool:
    """Return whether a class variable or a field is Python's own, such as `__module__` or a defaultdict's factory."""
    if name.startswith("__"):
        return name != "__self__" and type(value) is not types.FunctionType
    return name == "default_factory"


def _with_tables_flattened(attributes: dict[str, Any]) -> dict[str, Any]:
    """List a module's submodules, parameters and buffers as attributes, and drop its many empty tables of hooks."""
    for table in MODULE_TABLES:
        attributes.update(attributes.pop(table, {}))
    flattened = {}
    for name, child in attributes.items():
        is_empty_table = isinstance(child, dict | set) and not child
        if not is_empty_table:
            flattened[name] = child
    return flattened


def _function_entries(function: types.FunctionType, attributes: dict[str, Any]) -> list[Entry]:
    """Return a function's defaults, the variables of its closure by name, and its other attributes."""
    entries: list[Entry] = [("__defaults__", attributes.pop("__defaults__"))]
    cells = attributes.pop("__closure__") or ()
    for variable, cell in zip(function.__code__.co_freevars, cells, strict=True):
        for content in objects.attributes_of(cell).values():  # An empty cell has none.
            entries.append((variable, content))
    entries += attributes.items()
    return entries


def _globals_used_by(function: types.FunctionType) -> Iterator[Entry]:
    """Yield each global variable that a function or its inner functions use, named as `module.variable`."""
    module = function.__module__.replace("__mp_main__", "__main__")  # A spawned worker renames the main script.
    for code in objects.code_objects_in(function.__code__):
        for variable in code.co_names:
            if variable in function.__globals__:
                yield f"{module}.{variable}", function.__globals__[variable]
