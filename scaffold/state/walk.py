"""What can be reached from an arbitrary object, such as a dataset or a task, at a cost that has a bound."""

import functools
import inspect
import logging
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from scaffold.base.imports import is_installed
from scaffold.state.objects import Kind, kind_of

MOST_ITEMS = 100  # of one container, which may have an item for each sample
MOST_OBJECTS = 200_000
ATOMS = (type(None), int, float, complex, str, bytes, range, np.generic, np.ndarray, torch.Tensor)
OPAQUE = (*ATOMS, type, types.ModuleType, logging.Logger)  # These are yielded, but not looked into.


class Node(NamedTuple):
    name: str
    value: Any
    kind: Kind


def walk(
    root: Any,
    name: str = "",
    *,
    stop_at: tuple[type, ...] = (),
    enter: Callable[[Node], bool] | None = None,
    follow_globals: bool = True,
    max_items: int = MOST_ITEMS,
) -> Iterator[Node]:
    """Each value that `root` holds, directly or not, with a name such as `model.blocks.0.rate`; the nearest first.

    It follows attributes, items, closures and partials, and, in the user's own code, class variables and the
    global variables that functions use. It runs no property. Instances of the classes in `stop_at` are left out.
    """
    seen: dict[int, Any] = {}  # It holds the objects, so that their ids are not used again.
    queue = deque([(name, root)])
    while queue and len(seen) < MOST_OBJECTS:
        name, value = queue.popleft()
        if isinstance(value, stop_at) or id(value) in seen:
            continue
        node = Node(name, value, kind_of(type(value)))
        yield node
        if not isinstance(value, ATOMS):
            seen[id(value)] = value
        if isinstance(value, OPAQUE) or (enter and not enter(node)):
            continue
        queue.extend((f"{name}.{key}", child) for key, child in _children(value, max_items))
        if follow_globals and inspect.isfunction(value) and is_own_code(value.__module__):
            queue.extend(_globals_used_by(value))


def _children(value: Any, max_items: int) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        for place, (key, item) in enumerate(_first_items(dict.items(value), dict.values(value), max_items)):
            yield key if isinstance(key, str | int) else place, item
    elif isinstance(value, list | tuple | deque):
        yield from enumerate(_first_items(value, value, max_items))
    elif isinstance(value, functools.partial):
        yield from {"func": value.func, "args": value.args, "keywords": value.keywords}.items()
    elif isinstance(value, types.MethodType | types.BuiltinMethodType):
        yield "__self__", value.__self__
    elif inspect.isfunction(value):
        yield "__defaults__", value.__defaults__
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                yield variable, cell.cell_contents
    yield from _attributes(value).items()


def _first_items(items: Any, values: Any, max_items: int) -> Any:
    """All items of a container of datasets or modules, and only the first few of any other."""
    holds_parts = isinstance(next(iter(values), None), Dataset | torch.nn.Module)
    return islice(items, MOST_OBJECTS if holds_parts else max_items)


def _attributes(value: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for cls in reversed(type(value).__mro__):
        if is_own_code(cls.__module__):
            found.update(vars(cls))
        for key, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if inspect.ismemberdescriptor(member):
                with suppress(AttributeError):  # The slot is empty.
                    found[key] = member.__get__(value)
    found = {key: child for key, child in found.items() if not key.startswith("__") or inspect.isfunction(child)}
    with suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    if isinstance(value, torch.nn.Module):  # It keeps these three in dicts of their own, and hooks in others.
        for key in ("_modules", "_parameters", "_buffers"):
            found.update(found.pop(key, {}))
        found = {key: child for key, child in found.items() if not (isinstance(child, dict | set) and not child)}
    return found


def _globals_used_by(function: Any) -> Iterator[tuple[str, Any]]:
    module = function.__module__.replace("__mp_main__", "__main__")  # A spawned worker renames the main script.
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
        for variable in code.co_names:
            if variable in function.__globals__:
                yield f"{module}.{variable}", function.__globals__[variable]


@functools.cache
def is_own_code(module: str | None) -> bool:
    """Whether a module is the user's, rather than a part of Python, of an installed package or of this library."""
    package, _, rest = str(module).partition(".")
    if package == "scaffold":
        return rest.startswith(("tasks.", "models.", "datasets."))
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return bool(file or module == "__main__") and not is_installed(file)
