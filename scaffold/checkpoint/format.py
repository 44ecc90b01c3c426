"""Writes and reads the files of one checkpoint, which docs/runs.md describes."""

import mmap
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from scaffold.checkpoint import shards
from scaffold.checkpoint.contents import CheckpointState
from scaffold.checkpoint.shards import SHARDS
from scaffold.checkpoint.upgrade import upgrade_state
from scaffold.distributed import is_main
from scaffold.errors import Failure, comma_list
from scaffold.files import replacing, sync
from scaffold.folder.checkpoints import (
    FROZEN,
    check_files,
    checksum,
    file_of,
    link_or_copy,
    read_checksums,
    weight_files,
    write_manifest,
)

PARTS_WITH_OWN_FILE = ("model", "ema")
TRAINING = "training.pt"  # This file holds all other state.


def write_state(state: CheckpointState, folder: Path, shard_group: "dist.ProcessGroup | None" = None) -> None:
    """Write a state into an empty folder. If it is sharded, every rank of the group must call this."""
    checksums = {}
    if shard_group is not None:
        checksums = shards.write_shards(state, folder, shard_group)
        state = shards.with_placeholders(state)
    if not is_main():
        return

    training = state.copy()
    training["task"] = dict(state["task"])
    files: dict[str, Any] = {}
    for name in PARTS_WITH_OWN_FILE:
        if name in training["task"] and shard_group is None:
            files[f"{name}.pt"] = training["task"].pop(name)
    if "frozen_weights" in training:
        files[FROZEN] = training.pop("frozen_weights")
    if "frozen_from" in training:
        previous = training.pop("frozen_from")
        link_or_copy(previous / FROZEN, folder / FROZEN)
        checksums[FROZEN] = read_checksums(previous)[FROZEN]
    files[TRAINING] = training

    for name, content in files.items():
        _save(content, folder / name)
        checksums[name] = checksum(folder / name)
    write_manifest(folder, checksums)
    sync(folder)


def read_state(folder: Path, mesh: DeviceMesh | None = None, into: Any = None) -> CheckpointState:
    """Return a checkpoint's state, still encoded. `shards.read_shards` explains `mesh` and `into`."""
    state = cast(CheckpointState, upgrade_state(_load(folder / TRAINING)))
    if (folder / SHARDS).exists():
        return shards.read_shards(state, folder, mesh, into)
    for name in PARTS_WITH_OWN_FILE:
        if (folder / f"{name}.pt").exists():
            state["task"][name] = _load(folder / f"{name}.pt")
    for name, tensors in _read_frozen(state, folder).items():
        state["task"][name].update(tensors)
    return state


def read_weights(folder: Path, ema: bool, mesh: DeviceMesh | None = None) -> dict[str, Any]:
    """Return the model's state dict or, with `ema`, the EMA's if there is one. Only the needed files are read."""
    files = read_checksums(folder)
    check_files(folder, lambda _: weight_files(files, ema))
    name = "model"
    if "model.pt" not in files:  # The checkpoint is sharded.
        parts = _load(folder / TRAINING)["task"]
        if ema and "ema" in parts:
            name = "ema"
        return shards.read_part(name, parts[name], folder, mesh)

    if ema and "ema.pt" in files:
        name = "ema"
    weights = _load(folder / f"{name}.pt", memory_mapped=True)
    if FROZEN in files:
        frozen = _read_frozen(_load(folder / TRAINING, memory_mapped=True), folder)
        weights.update(frozen.get(name, {}))
    return weights


def part_keys(folder: Path) -> list[str]:
    """Return the keys of the state dicts in `training.pt`, each after its part's name, as in `critic.0.weight`."""
    check_files(folder, lambda _: [TRAINING])
    keys = []
    for name, state_dict in _load(folder / TRAINING, memory_mapped=True)["task"].items():
        if isinstance(state_dict, dict):
            keys += [f"{name}.{key}" for key in state_dict]
    return keys


def read_part_weights(folder: Path, name: str, mesh: DeviceMesh | None) -> dict[str, Any] | None:
    """Return the state dict of a module other than the model, or None if the checkpoint has none of this name."""
    check_files(folder)
    state = _load(folder / TRAINING, memory_mapped=True)
    weights = state["task"].get(name)
    if weights is None:
        return None
    if (folder / SHARDS).exists():
        return shards.read_part(name, weights, folder, mesh)
    weights.update(_read_frozen(state, folder).get(name, {}))
    return weights


def read_progress(folder: Path) -> dict[str, Any]:
    """Return the `progress` of a checkpoint's state, without reading its tensors."""
    check_files(folder, lambda _: [TRAINING])
    stored = _load(folder / TRAINING, memory_mapped=True)
    return upgrade_state(stored)["progress"]


def add_plain_weights(folder: Path, in_pieces: bool) -> None:
    """Give a sharded checkpoint the `model.pt` and `ema.pt` that other checkpoints have.

    With `in_pieces`, the whole model is never in memory.
    """
    checksums = read_checksums(folder)
    if "model.pt" in checksums:
        return
    parts = _load(folder / TRAINING)["task"]
    for name in parts.keys() & PARTS_WITH_OWN_FILE:
        with replacing(folder / f"{name}.pt") as temporary:
            if in_pieces and hasattr(mmap, "MAP_SHARED"):  # Windows lacks it.
                shards.write_part_in_pieces(name, parts[name], folder, temporary)
            else:
                _save(shards.read_part(name, parts[name], folder, mesh=None), temporary)
        checksums[f"{name}.pt"] = checksum(folder / f"{name}.pt")
    write_manifest(folder, checksums)


def _read_frozen(state: CheckpointState, folder: Path) -> dict[str, dict[str, Any]]:
    """Return, by part, the tensors that the state lists as frozen. `frozen.pt` may also hold outdated ones."""
    if "frozen" not in state:
        return {}
    stored = _load(file_of(folder, FROZEN))
    frozen = {}
    for name, keys in state["frozen"].items():
        if keys:
            frozen[name] = {key: stored[name][key] for key in keys}
    return frozen


def _save(content: Any, path: Path) -> None:
    try:
        with path.open("wb") as file:  # Given a path instead, torch reports a full disk as "unexpected pos".
            torch.save(content, file)
    except RuntimeError as error:  # torch raises this while handling the OSError, which has the real cause.
        raise error.__context__ or error from None
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if unsafe:
        raise Failure(f"A tensor of the task holds {comma_list(unsafe)}, which a resume could not load safely.")
    sync(path)


def _load(path: Path, memory_mapped: bool = False) -> Any:
    return torch.load(path, "cpu", weights_only=True, mmap=memory_mapped)
