"""Checks that a `load_state_dict` of the user's, or of another library, restores what the `state_dict` had returned.

An object's `state_dict` is taken to be its whole state. If `state_dict` returns something else after loading, the run
stops. Values are compared by `content_hash`, so they may come back in another but equal form.

Before `load_state_dict` is called, `restoring.py` has restored the attributes that Python can see, including any that
the `state_dict` leaves out. So the call is needed only for *hidden state*, which Python cannot see, such as state in C
code. The call can still do harm, by overwriting an attribute that was restored correctly.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from scaffold.errors import comma_list
from scaffold.state import objects
from scaffold.state.changes import Lost
from scaffold.state.content_hash import content_hash
from scaffold.state.objects import DATASET, HOLDER, OPAQUE, VALUE, has_state_dict, kind_of_value
from scaffold.state.walk import MAX_ITEMS, Node, attribute_nodes, traverse

MAX_ENTRY_DEPTH = 4  # Nested dicts are compared key by key down to this depth.
SAMPLED_ITEMS = 1000  # A longer sequence in a state dict is compared by its length and its two ends.
MISSING = "<missing>"  # This stands in for an entry or an attribute that does not exist.

EntryPath = tuple[Any, ...]  # the keys that lead to an entry of a state dict
EntryHashes = dict[EntryPath, int | None]  # None stands for an entry that cannot be compared.


class RestoredAttribute(NamedTuple):
    """An attribute as it was before `load_state_dict`."""

    name: str
    holder: Any
    key: str
    value: Any
    hash_if_changed: int | None  # None unless a step had changed the attribute, and it can be compared


class RoundTrip:
    """Watches one call of `load_state_dict`. Create it before the call, and call `finish` afterwards.

    `name` is the owner's path from the task, which is empty for the task itself. `was_changed(holder, key)` tells
    whether the steps had changed an attribute.
    """

    def __init__(self, name: str, owner: Any, saved: Any, was_changed: Callable[[Any, str], bool]) -> None:
        self.name = name
        self.owner = owner
        self.error: str | None = None  # why the run must stop
        self.lost: Lost = {}
        self._saved = {path: _entry_hash(entry) for path, entry in _entries_of(saved, ())}
        self._attributes = list(_restored_attributes(name, owner, was_changed))
        try:
            self._before = self._current_hashes()
        except Exception:  # The object may be unusable until its hidden state has been loaded.
            self._before = dict.fromkeys(self._saved)

    def finish(self, follow_config: bool) -> None:
        """Set `error` and `lost`. With `follow_config`, the object's settings may differ from the saved ones."""
        overwritten = [attribute.name for attribute in self._attributes if not _keep_restored_value(attribute)]
        after = self._current_hashes()
        wrong = self._wrong_entries(after, follow_config)
        if wrong:
            self.error = self._describe_error(wrong)
        elif after == self._before:  # Otherwise the call had something to restore, and that explains the attributes.
            reason = "the steps had changed it, but `load_state_dict` overwrites it, and `state_dict` leaves it out"
            self.lost = dict.fromkeys(overwritten, reason)

    def _wrong_entries(self, after: EntryHashes, follow_config: bool) -> list[EntryPath]:
        """Return the entries that loading has damaged, or has failed to restore."""
        again = self._current_hashes()
        # All visible state has been restored already. So without hidden state, an entry that never had the saved value
        # is a setting or a label that the constructor now makes differently, and that `load_state_dict` may ignore.
        must_restore_all = not follow_config and _has_hidden_state(self.owner)
        wrong = []
        for path, saved in self._saved.items():
            if saved is None or after[path] is None or after[path] == saved:
                continue
            is_volatile = after[path] != again[path]  # such as a timestamp
            is_no_longer_saved = after[path] == content_hash(MISSING)
            if self._before[path] == saved or (must_restore_all and not is_volatile and not is_no_longer_saved):
                wrong.append(path)
        return wrong

    def _current_hashes(self) -> EntryHashes:
        state = self.owner.state_dict()
        return {path: _entry_hash(_entry_at(state, path)) for path in self._saved}

    def _describe_error(self, wrong: list[EntryPath]) -> str:
        call = f"task.{self.name}".rstrip(".") + ".state_dict()"
        entries = [call + "".join(f"[{key!r}]" for key in path) for path in wrong]
        return (
            f"After loading, {comma_list(entries, 3)} differs from what was saved. Make "
            f"{type(self.owner).__name__}.load_state_dict replace each value with the saved one, or leave the entry "
            "out of `state_dict`."
        )


def independent_copy(state: Any, depth: int = 0) -> Any:
    """Copy the containers and arrays at the top of a state dict.

    An unpacked state dict may hold its owner's own list, which a `load_state_dict` that clears and refills would empty.
    """
    if isinstance(state, np.ndarray):
        return state.copy(order="K")
    if type(state) is Tensor:
        return state.detach().clone().requires_grad_(state.requires_grad)
    if not isinstance(state, dict | list | deque | set):
        return state
    copied = copy.copy(state)
    if isinstance(copied, dict) and _is_compared_by_key(copied, depth):
        for key, entry in state.items():  # type: ignore[union-attr]
            copied[key] = independent_copy(entry, depth + 1)
    return copied


def _keep_restored_value(attribute: RestoredAttribute) -> bool:
    """Undo the replacement of an attribute by an equal copy, since other objects may share the original.

    Return False if the steps had changed the attribute, and it now has a different value.
    """
    current = objects.attributes_of(attribute.holder).get(attribute.key, MISSING)
    is_replaced = current is not attribute.value
    if not is_replaced and attribute.hash_if_changed is None:
        return True
    current_hash = content_hash(current)
    if is_replaced and current_hash is not None:
        restored_hash = attribute.hash_if_changed or content_hash(attribute.value)
        if current_hash == restored_hash and objects.kind_of(type(attribute.value)) is not VALUE:
            objects.change_attributes(attribute.holder, {attribute.key: attribute.value})
    return current_hash is None or attribute.hash_if_changed in (None, current_hash)


def _restored_attributes(name: str, owner: Any, was_changed: Callable[[Any, str], bool]) -> Iterator[RestoredAttribute]:
    """Yield the attributes of an object, and of the plain objects that it holds as attributes."""

    def helper_objects(node: Node) -> Iterator[Node]:
        return (child for child in attribute_nodes(node) if _is_plain_object(child))

    for node in traverse(Node(name, owner, HOLDER), helper_objects):
        for key, value in objects.attributes_of(node.value).items():
            attribute_name = f"{node.name}.{key}".lstrip(".")
            is_visited_itself = _is_plain_object(Node(attribute_name, value, kind_of_value(value)))
            if was_changed(node.value, key) and not is_visited_itself:
                yield RestoredAttribute(attribute_name, node.value, key, value, content_hash(value))
            else:
                yield RestoredAttribute(attribute_name, node.value, key, value, None)


def _is_plain_object(node: Node) -> bool:
    """Return whether a value is only its attributes: no container, no function, and nothing with a `state_dict`."""
    is_container = objects.items_of(node.value, limit=0) is not None
    return (
        node.kind is HOLDER and not is_container and not callable(node.value) and not has_state_dict(type(node.value))
    )


def _has_hidden_state(owner: Any) -> bool:
    """Return whether an object holds state that only its `load_state_dict` can restore, and must restore at once."""

    def children_of(node: Node) -> Iterator[Node]:
        saves_itself = node.value is not owner and has_state_dict(type(node.value))
        if node.kind is not HOLDER or saves_itself:
            return
        yield from attribute_nodes(node)
        items = objects.items_of(node.value, MAX_ITEMS) or []
        if isinstance(items, dict):
            items = list(items.values())
        for item in items:
            yield Node(node.name, item, kind_of_value(item))

    kinds = set()
    for node in traverse(Node("", owner, kind_of_value(owner)), children_of):
        if node.value is owner or not callable(node.value):  # A class or a builtin function is opaque, but stateless.
            kinds.add(node.kind)
    # A streaming dataset may apply a loaded position only when it is next iterated over.
    return OPAQUE in kinds and DATASET not in kinds


def _is_compared_by_key(state: Any, depth: int) -> bool:
    return isinstance(state, Mapping) and 0 < len(state) <= MAX_ITEMS and depth < MAX_ENTRY_DEPTH


def _entries_of(state: Any, path: EntryPath) -> Iterator[tuple[EntryPath, Any]]:
    if _is_compared_by_key(state, len(path)):
        for key, entry in state.items():
            yield from _entries_of(entry, (*path, key))
    elif path or not isinstance(state, Mapping) or state:  # An empty state dict has no entry to compare.
        yield path, state


def _entry_at(state: Any, path: EntryPath) -> Any:
    for key in path:
        if not isinstance(state, Mapping) or key not in state:
            return MISSING
        state = state[key]
    return state


def _entry_hash(entry: Any) -> int | None:
    if isinstance(entry, bytes):  # It may be a pickle, whose bytes can differ for equal objects.
        return None
    if isinstance(entry, list | tuple | deque) and len(entry) > SAMPLED_ITEMS:
        items = list(entry)
        entry = [len(items), items[: SAMPLED_ITEMS // 2], items[-SAMPLED_ITEMS // 2 :]]
    return content_hash(entry)
