"""Everything that differs in the checkpoints of earlier releases. No other code that loads state knows of them."""

from typing import Any

from torch import Tensor

from scaffold.distributed.collectives import shard_like
from scaffold.state import objects
from scaffold.state.edits import ABSENT
from scaffold.state.encoding import decode, fields_of, is_record_class
from scaffold.state.hashing import hash_of
from scaffold.state.snapshot import copy_values

FINGERPRINT_VERSION = 2  # Releases up to 0.3 wrote no version.


def upgrade_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of a `training.pt` in today's form, whichever release wrote it."""
    state: dict[str, Any] = {"objects": {}, "sharded": [], "lost": {}, "ranks": [[]], "on_device": {}}
    state |= {"next_hook_id": 0, "splits": {}, "script": [], "findings": {}}
    state |= stored
    # None and 0 stand for a token count and a launch number that were not recorded.
    state["progress"] = {"tokens": None, "launch": 0} | state["progress"]
    _upgrade_data_position(state["data"], state["progress"]["step"])
    for part in state["task"].values():
        if isinstance(part, dict) and part.keys() >= {"optimizer", "configured", "scheduler", "scaler"}:
            _upgrade_learner(part)
    return state


def incomparable_results(fingerprint: dict[str, Any]) -> set[str]:
    """Return the keys of a stored fingerprint that may differ from today's even if the step is the same.

    Up to 0.3, the hash of the weights left out modules inside helper objects, and numbered the optimizer's state
    differently after an unfreezing. It was also taken before any line of the loop that follows `task.step`.
    """
    if fingerprint.get("version") == FINGERPRINT_VERSION:
        return set()
    return {"weights", "buffers"}


def _upgrade_learner(state: dict[str, Any]) -> None:
    if "rates" not in state:  # 0.1 had one optimizer, and gave its scheduler rates that included `lr_factors`.
        state["rates"] = [state["lr"]]
        state["scheduler_has_factors"] = True
    state.setdefault("further_optimizers", [])
    state.setdefault("unfrozen_stages", [])
    state.setdefault("requires_grad", {})
    state.setdefault("skips_in_a_row", 0)
    if isinstance(state["scheduler"], dict) and "last_epoch" in state["scheduler"]:
        # Before 0.3, the evaluations that timm's plateau scheduler had seen were not counted, so its own count is used.
        state.setdefault("scores_seen", state["scheduler"]["last_epoch"])


def _upgrade_data_position(data: dict[str, Any], step: int) -> None:
    stream = data["stream"]
    if stream is None:
        order = data.get("order") or {"kind": "Order"}  # 0.1 knew only the plain shuffle.
        data["order"] = {"start": 0} | order
        return
    stream.setdefault("seeds_own_generators", False)  # 0.1 left the dataset's own RNGs alone, which decides its order.
    for rank, saved in enumerate(stream["ranks"]):
        if "readers" not in saved:  # 0.1 had one reader, and saved only its position.
            reader = {"chunks": step, "latest_step": step, "position": saved}
            stream["ranks"][rank] = {"readers": [reader], "identity": None}


def restore_old_attributes(task: Any, state: dict[str, Any], follow_config: bool) -> None:
    """Restore the task's plain attributes from the key `attributes`, which 0.2 wrote in place of `objects`.

    This needs the newly built task, because that format describes each value relative to the constructor's.
    """
    if not state.get("attributes"):
        return
    attributes = vars(task)
    for name, saved in decode(state["attributes"]).items():
        value = _old_value(attributes.get(name, ABSENT), saved, task.recipe.device, follow_config)
        if value is not ABSENT:
            attributes[name] = value


def _old_value(constructed: Any, saved: Any, device: Any, follow_config: bool) -> Any:
    """Return the value that `saved` describes. None stands for the value that the constructor made."""
    if saved is None:
        return constructed
    if not isinstance(saved, dict):
        return saved
    if "value" in saved:
        return saved["value"]
    if "tensor" in saved:
        return _old_tensor(constructed, saved, device, follow_config)

    container = constructed if saved.get("empty") is None else saved["empty"]
    if _entries_of(container) is None:
        return constructed
    constructed_entries = _entries_of(constructed) or {}
    entries = {}
    for key, saved_entry in saved["items"].items():
        value = _old_value(constructed_entries.get(key, ABSENT), saved_entry, device, follow_config)
        if value is not ABSENT:
            entries[key] = value
    return _filled(container, entries)


def _old_tensor(constructed: Any, saved: dict[str, Any], device: Any, follow_config: bool) -> Any:
    value = shard_like(saved["tensor"], constructed)
    if type(constructed) is type(value) or isinstance(constructed, Tensor):
        is_unchanged = hash_of(value) == saved["initial"]
        if follow_config and is_unchanged:
            return constructed
        fits = constructed.shape == value.shape and constructed.dtype == value.dtype
        if saved["same"] and fits:  # The steps had changed it in place.
            copy_values(constructed, value)
            return constructed
    return value.to(device) if saved["on_device"] else value


def _filled(container: Any, entries: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        return tuple.__new__(type(container), entries.values())
    if is_record_class(type(container)):
        objects.change_attributes(container, entries)
    elif isinstance(container, dict):
        objects.refill(container, entries)
    else:
        objects.refill(container, list(entries.values()))
    return container


def _entries_of(value: Any) -> dict[Any, Any] | None:
    """Return a container's contents by the keys that 0.2 used, or None if `value` is not a container."""
    if is_record_class(type(value)):
        return fields_of(value)
    if isinstance(value, set):
        return {item: item for item in value}
    items = objects.items_of(value)
    if isinstance(items, list):
        return dict(enumerate(items))
    return items
