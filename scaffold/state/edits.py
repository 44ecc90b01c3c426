"""Computes and applies edits, which turn an object's old attributes or items into its new ones.

The comparison is shallow. An entry is unchanged if it is the same object or an equal immutable value.
"""

from collections.abc import Callable, Collection, Iterable
from operator import is_
from typing import Any, NamedTuple

from scaffold.state import objects
from scaffold.state.objects import HANDLE, VALUE, is_handle, kind_of

MAX_ITEMS_EDITED_BY_INDEX = 100  # A longer sequence that has changed is replaced as a whole.
ABSENT: Any = object()


class EntryEdit(NamedTuple):
    """An edit that removes some entries and then sets others. A sequence's keys are its indices."""

    changed: dict[Any, Any]
    removed: list[Any]


Edit = EntryEdit | list[Any]  # A list replaces all items of a sequence.


def diff_attributes(
    old: dict[str, Any],
    new: dict[str, Any],
    hidden: Collection[Any],
    pickled: Collection[int] = (),
    force: bool = False,
) -> EntryEdit | None:
    """Return the edit from the `old` attributes to the `new` ones, or None if they are the same.

    Handles and the `hidden` keys are ignored. An object whose id is in `pickled` always counts as changed. Set
    `force` if the attributes may include such an object.
    """
    if not force and _are_identical(old, new):
        return None
    return _diff_mappings(old, new, hidden, pickled, order_matters=False)


def diff_items(
    old: Any, new: Any, hidden: Collection[Any], pickled: Collection[int] = (), force: bool = False
) -> Edit | None:
    """Return the edit from a container's `old` items to its `new` ones, or None if they are the same.

    `hidden` and `pickled` are as in `diff_attributes`. Set `force` if an item may have changed inside without being
    tracked: a sequence then always counts as changed.
    """
    if not old and not new:
        return None
    if not force and _are_identical(old, new):
        return None
    if isinstance(old, dict):
        return _diff_mappings(old, new, hidden, pickled, order_matters=True)
    if force:
        return list(new)
    return _diff_sequences(old, new, pickled)


def apply_to_items(container: Any, edit: Edit) -> None:
    """Apply an edit to a container, in place. An `EntryEdit` may be given as a plain tuple, as checkpoints store it."""
    if isinstance(edit, list):
        objects.refill(container, edit)
        return
    changed, removed = edit
    items: Any = objects.items_of(container)
    items = items.copy()
    for key in removed:
        items.pop(key, None)
    for key, item in changed.items():
        items[key] = item
    objects.refill(container, items)


def _are_identical(old: Any, new: Any) -> bool:
    """Return whether two lists or dicts hold the very same objects. This is the fast path for what has not changed."""
    if len(old) != len(new) or not all(map(is_, old, new)):
        return False
    return not isinstance(old, dict) or all(map(is_, old.values(), new.values()))


def _diff_sequences(old: list[Any], new: list[Any], pickled: Collection[int]) -> Edit | None:
    if _may_have_handles([*old, *new]) and _is_same(_without_handles(old), _without_handles(new), pickled):
        return None
    if len(old) != len(new) or len(new) > MAX_ITEMS_EDITED_BY_INDEX:
        return list(new)
    changed = {}
    for index, item in enumerate(new):
        if not _is_same(old[index], item, pickled):
            changed[index] = item
    if not changed:
        return None
    if len(changed) == len(new):
        return list(new)
    return EntryEdit(changed, [])


def _diff_mappings(
    old: dict[Any, Any], new: dict[Any, Any], hidden: Collection[Any], pickled: Collection[int], order_matters: bool
) -> EntryEdit | None:
    ignored = {*hidden, *_keys_of_handles(old), *_keys_of_handles(new)}
    if ignored:
        old = _without_keys(old, ignored)
        new = _without_keys(new, ignored)
    if not old and not new:
        return None

    kept_keys = [key for key in old if key in new]
    is_reordered = order_matters and not all(map(is_, kept_keys, new))
    if not kept_keys or is_reordered:
        return EntryEdit(dict(new), list(old))

    changed = {}
    for key, value in new.items():
        if not _is_same(old.get(key, ABSENT), value, pickled):
            changed[key] = value
    removed = [key for key in old if key not in new]
    if not changed and not removed:
        return None
    return EntryEdit(changed, removed)


def _may_have_handles(values: Iterable[Any]) -> bool:
    """Rule out handles by the values' types, which is much faster than calling `is_handle` on each value."""
    classes = set(map(type, values))
    return any(kind_of(cls) is HANDLE or issubclass(cls, Callable) for cls in classes)  # type: ignore[arg-type]


def _keys_of_handles(entries: dict[Any, Any]) -> list[Any]:
    if not _may_have_handles(entries.values()):
        return []
    return [key for key, value in entries.items() if is_handle(value)]


def _without_keys(entries: dict[Any, Any], keys: Collection[Any]) -> dict[Any, Any]:
    return {key: value for key, value in entries.items() if key not in keys}


def _without_handles(items: list[Any]) -> tuple[Any, ...]:
    return tuple(item for item in items if not is_handle(item))


def _is_same(old: Any, new: Any, pickled: Collection[int]) -> bool:
    if old is new:
        return id(new) not in pickled
    cls = type(old)
    if cls is not type(new):
        return False
    if cls is tuple:
        return len(old) == len(new) and all(_is_same(*pair, pickled) for pair in zip(old, new, strict=True))
    return kind_of(cls) is VALUE and bool(old == new) and repr(old) == repr(new)  # `repr` tells -0.0 from 0.0.
