"""Reads the checkpoints of earlier releases."""

from typing import Any

from torch import Tensor

from scaffold.distributed.collectives import shard_like
from scaffold.state import objects
from scaffold.state.encoding import decode, fields_of, is_record_class
from scaffold.state.hashing import hash_of
from scaffold.state.snapshot import ABSENT, copy_values


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """A state with each entry that earlier releases did not write. None and 0 stand for what is not known."""
    progress = {"tokens": None, "launch": 0} | state["progress"]
    absent: dict[str, Any] = {"objects": {}, "sharded": [], "lost": {}, "ranks": [[]], "on_device": {}}
    return absent | state | {"progress": progress}


def restore_old_attributes(task: Any, state: dict[str, Any], follow_config: bool) -> None:
    if state.get("attributes"):
        attributes = _from_second_release(vars(task), {"items": decode(state["attributes"])}, task, follow_config)
        vars(task).update(attributes)


def _from_second_release(constructed: Any, saved: Any, task: Any, follow_config: bool) -> Any:
    """A value as the key `attributes` of that release's checkpoints has it. None there is for the constructor's."""
    if not isinstance(saved, dict):
        return constructed if saved is None else saved
    if "value" in saved:
        return saved["value"]
    if "tensor" in saved:
        value = shard_like(saved["tensor"], constructed)
        if type(constructed) is type(value) or isinstance(constructed, Tensor):
            if follow_config and hash_of(value) == saved["initial"]:
                return constructed
            if saved["same"] and (constructed.shape, constructed.dtype) == (value.shape, value.dtype):
                copy_values(constructed, value)
                return constructed
        return value.to(task.recipe.device) if saved["on_device"] else value
    container = constructed if saved.get("empty") is None else saved["empty"]
    if _entries_of(container) is None:
        return constructed
    before = _entries_of(constructed) or {}
    items = {
        key: _from_second_release(before.get(key, ABSENT), item, task, follow_config)
        for key, item in saved["items"].items()
    }
    items = {key: item for key, item in items.items() if item is not ABSENT}
    if constructed is vars(task):
        return items
    if isinstance(container, tuple):
        return tuple.__new__(type(container), items.values())
    if is_record_class(type(container)):
        objects.change_attributes(container, items)
    else:
        objects.refill(container, items if isinstance(container, dict) else list(items.values()))
    return container


def _entries_of(value: Any) -> dict[Any, Any] | None:
    if is_record_class(type(value)):
        return fields_of(value)
    items = objects.items_of(value)
    if isinstance(value, set):
        return {item: item for item in value}
    return dict(enumerate(items)) if isinstance(items, list) else items
