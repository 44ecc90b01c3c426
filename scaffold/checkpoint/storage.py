"""The files of one checkpoint. docs/resuming.md describes the format."""

import mmap
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from scaffold.checkpoint.manifest import check_files, checksum, read_checksums, write_manifest
from scaffold.checkpoint.shards import SHARDS, placeholder_if_sharded, read_shards, write_in_pieces, write_shards
from scaffold.distributed import is_main
from scaffold.errors import Failure, listed
from scaffold.files import replacing, sync
from scaffold.nested.tree import map_leaves

OWN_FILE = ("model", "ema")  # These parts of the task get a file each. All other state is in TRAINING.
TRAINING = "training.pt"
FROZEN = "frozen.pt"  # with `checkpoint.frozen=once`: the tensors that the state's key `frozen` lists


def write(state: dict[str, Any], folder: Path, shard_group: "dist.ProcessGroup | None" = None) -> None:
    """Write an encoded state into an empty folder. If it is sharded, every rank of the group must call this."""
    checksums = {}
    if shard_group is not None:
        checksums = write_shards(state, folder, shard_group)
        state = map_leaves(placeholder_if_sharded, state)
    if not is_main():
        return
    state = dict(state)
    parts = dict(state["task"])
    files = {f"{name}.pt": parts.pop(name) for name in OWN_FILE if name in parts and shard_group is None}
    if "frozen_weights" in state:
        files[FROZEN] = state.pop("frozen_weights")
    if previous := state.pop("frozen_from", None):
        _link_or_copy(previous / FROZEN, folder / FROZEN)
        checksums[FROZEN] = read_checksums(previous)[FROZEN]
    files[TRAINING] = state | {"task": parts}
    for name, content in files.items():
        _save(content, folder / name)
        checksums[name] = checksum(folder / name)
    write_manifest(folder, checksums)
    sync(folder)


def read(folder: Path, mesh: DeviceMesh | None = None, into: Any = None) -> dict[str, Any]:
    """A checkpoint's state, still encoded. `read_shards` says what `mesh` and `into` do to sharded tensors."""
    state = _load(folder / TRAINING)
    if (folder / SHARDS).exists():
        return read_shards(state, folder, mesh, into)
    for name in OWN_FILE:
        if (folder / f"{name}.pt").exists():
            state["task"][name] = _load(folder / f"{name}.pt")
    for name, entries in _frozen_entries(state, folder).items():
        state["task"][name].update(entries)
    return state


def read_weights(folder: Path, ema: bool, mesh: DeviceMesh | None = None) -> dict[str, Any]:
    """The model's state dict, or the EMA's if there is one. Only the files that it needs are checked and read."""
    files = read_checksums(folder)
    if "model.pt" not in files:
        check_files(folder)
        parts = _load(folder / TRAINING)["task"]
        name = "ema" if ema and "ema" in parts else "model"
        return read_shards({"task": {name: parts[name]}}, folder, mesh)["task"][name]
    name = "ema" if ema and "ema.pt" in files else "model"
    check_files(folder, lambda _: [f"{name}.pt", *([FROZEN, TRAINING] if FROZEN in files else [])])
    weights = _load(folder / f"{name}.pt", mapped=True)
    if FROZEN in files:
        weights.update(_frozen_entries(_load(folder / TRAINING, mapped=True), folder).get(name, {}))
    return weights


def read_progress(folder: Path) -> dict[str, Any]:
    """The key `progress` of a checkpoint's state, without reading its tensors."""
    check_files(folder, lambda _: [TRAINING])
    return _load(folder / TRAINING, mapped=True)["progress"]


def add_plain_weights(folder: Path, in_pieces: bool) -> None:
    """Give a sharded checkpoint the `model.pt`, and the `ema.pt`, that any other has."""
    checksums = read_checksums(folder)
    if "model.pt" in checksums:
        return
    parts = _load(folder / TRAINING)["task"]
    for name in parts.keys() & OWN_FILE:
        with replacing(folder / f"{name}.pt") as temporary:
            if in_pieces and hasattr(mmap, "MAP_SHARED"):  # Windows lacks it.
                write_in_pieces(name, parts[name], folder, temporary)
            else:
                _save(read_shards({"task": {name: parts[name]}}, folder, None)["task"][name], temporary)
        checksums[f"{name}.pt"] = checksum(folder / f"{name}.pt")
    write_manifest(folder, checksums)


def _frozen_entries(state: dict[str, Any], folder: Path) -> dict[str, dict[str, Any]]:
    """By part, what a state has left to `frozen.pt`. That file may also hold tensors that have changed since."""
    if "frozen" not in state:
        return {}
    stored = _load(folder / FROZEN)
    return {part: {key: stored[part][key] for key in keys} for part, keys in state["frozen"].items() if keys}


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # Some mounts have no hard links.
        shutil.copyfile(source, target)
        sync(target)


def _save(content: Any, path: Path) -> None:
    try:
        with path.open("wb") as file:  # Given a path instead, torch reports a full disk as "unexpected pos".
            torch.save(content, file)
    except RuntimeError as error:
        raise error.__context__ or error from None
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise Failure(f"A tensor of the task holds {listed(unsafe)}, which a resume could not load safely.")
    sync(path)


def _load(path: Path, mapped: bool = False) -> Any:
    return torch.load(path, "cpu", weights_only=True, mmap=mapped)
