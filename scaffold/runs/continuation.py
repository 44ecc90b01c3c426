"""What a launch finds in its folder, and whether it may go on from there. Nothing is written yet."""

import secrets
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from scaffold.config.changes import Changes, accepted_changes, asks_for_more
from scaffold.config.check import OwnKeys
from scaffold.config.hydra_values import apply_pins, find_pins, pinned, timestamped_keys
from scaffold.config.values import as_written
from scaffold.errors import Mistake, listed
from scaffold.runs.branching import Parent, has_own_launch
from scaffold.runs.folder import CONTENTS, RunFolder
from scaffold.seeding import draw_seed


@dataclass
class Continuation:
    """What rank 0 finds out, and tells the others."""

    seed: int
    status: dict[str, Any]
    changes: Changes  # in the config, since the last launch
    finished: bool  # with nothing more asked of it
    parent: Parent | None  # if this launch is the first of a branch


def inspect_folder(folder: RunFolder, config: DictConfig, own_keys: OwnKeys, origin: dict[str, Any]) -> Continuation:
    """Refuse a folder that this config may not continue. This pins the config's values, and sets an open seed."""
    if folder.holds_sweep():
        raise Mistake(f"{folder.path} holds a sweep; add -m, or choose another name.")
    status = folder.status_or_recovered()
    if "format" not in status and not folder.launch(1).exists():
        _check_nothing_in_the_way(folder, config)
    has_begun = has_own_launch(status) or ("parent" not in status and folder.checkpoints.folder.exists())
    parent = Parent.find(config.branch_from) if config.branch_from is not None and not has_begun else None
    if parent:
        status = parent.status
        stored = parent.config()
    else:
        stored = _last_config(folder, status) if has_begun else {}

    written = as_written(config)
    pins = find_pins({"now": written, "then": stored}, status.get("pins", {}) if stored else {})
    if pins:
        timestamped = sorted({*status.get("timestamped", []), *timestamped_keys(written)})
        status = status | {"pins": pins, "timestamped": timestamped}
        apply_pins(config, pins)
        stored = pinned(stored, pins)
    if config.seed is None or config.seed < 0:
        config.seed = stored["seed"] if stored else draw_seed()
    changes = accepted_changes(stored, config, own_keys, folder.path, starts_branch=bool(parent)) if stored else {}
    goes_past_early_end = status.get("loop_left_at") is not None and config.resume is not None
    return Continuation(
        seed=config.seed,
        status=_with_identity({"launches": []} | status | origin, folder),
        changes=changes,
        finished=status.get("status") == "finished" and not asks_for_more(changes) and not goes_past_early_end,
        parent=parent,
    )


def _check_nothing_in_the_way(folder: RunFolder, config: DictConfig) -> None:
    in_the_way = [name for name in CONTENTS if (folder.path / name).exists()]
    is_config_to_run = in_the_way == ["config.yaml"] and config.resume is not None
    if in_the_way and not is_config_to_run:
        raise Mistake(f"{folder.path} is no run folder, and a run would overwrite its {listed(in_the_way)}.")


def _last_config(folder: RunFolder, status: dict[str, Any]) -> dict[str, Any]:
    """The last launch's own copy, so that an edit of `config.yaml` counts as the change that it is."""
    last_launch = len(status.get("launches", []))
    return folder.whole_config(last_launch if folder.config(last_launch) else None)


def _with_identity(status: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """A new run gets an id, by which trackers know it. So does a copy: a folder with another path and inode."""
    place = {"path": str(folder.path.resolve()), "inode": folder.path.stat().st_ino}
    is_copy = all(status.get("place", place).get(name) != value for name, value in place.items())
    if "id" in status and not is_copy:
        return status | {"place": place}
    new_id = secrets.token_hex(8)
    return {"salt": status.get("id", new_id)} | status | {"id": new_id, "place": place}
