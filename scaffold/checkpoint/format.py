"""The files of one checkpoint, which docs/runs.md describes.

The tensors of a sharded state are in `shards/`, which is one of torch's distributed checkpoints.
"""

import mmap
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, empty

from scaffold.checkpoint.upgrade import upgrade_state
from scaffold.distributed import is_main, rank
from scaffold.errors import Failure, comma_list
from scaffold.files import replacing, sync
from scaffold.folder.checkpoints import (
    FROZEN,
    check_files,
    checksum,
    file_of,
    link_or_copy,
    read_checksums,
    write_manifest,
)
from scaffold.nested.tree import format_path, leaves, map_leaves, map_with_path

OWN_FILE = ("model", "ema")  # These parts of the task get a file each. All other state is in TRAINING.
TRAINING = "training.pt"
SHARDS = "shards"
PIECE_BYTES = 2**25  # how much of a model `_write_in_pieces` holds at a time, unless one tensor is larger


def write_state(state: dict[str, Any], folder: Path, shard_group: "dist.ProcessGroup | None" = None) -> None:
    """Write an encoded state into an empty folder. If it is sharded, every rank of the group must call this."""
    checksums = {}
    if shard_group is not None:
        checksums = _write_shards(state, folder, shard_group)
        state = map_leaves(_placeholder_if_sharded, state)
    if not is_main():
        return
    state = dict(state)
    parts = dict(state["task"])
    files = {f"{name}.pt": parts.pop(name) for name in OWN_FILE if name in parts and shard_group is None}
    if "frozen_weights" in state:
        files[FROZEN] = state.pop("frozen_weights")
    if previous := state.pop("frozen_from", None):
        link_or_copy(previous / FROZEN, folder / FROZEN)
        checksums[FROZEN] = read_checksums(previous)[FROZEN]
    files[TRAINING] = state | {"task": parts}
    for name, content in files.items():
        _save(content, folder / name)
        checksums[name] = checksum(folder / name)
    write_manifest(folder, checksums)
    sync(folder)


def read_state(folder: Path, mesh: DeviceMesh | None = None, into: Any = None) -> dict[str, Any]:
    """A checkpoint's state, still encoded. `_read_shards` says what `mesh` and `into` do to sharded tensors."""
    state = upgrade_state(_load(folder / TRAINING))
    if (folder / SHARDS).exists():
        return _read_shards(state, folder, mesh, into)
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
        return _read_shards({"task": {name: parts[name]}}, folder, mesh)["task"][name]
    name = "ema" if ema and "ema.pt" in files else "model"
    check_files(folder, lambda _: [f"{name}.pt", *([FROZEN, TRAINING] if FROZEN in files else [])])
    weights = _load(folder / f"{name}.pt", mapped=True)
    if FROZEN in files:
        weights.update(_frozen_entries(_load(folder / TRAINING, mapped=True), folder).get(name, {}))
    return weights


def read_progress(folder: Path) -> dict[str, Any]:
    """The key `progress` of a checkpoint's state, without reading its tensors."""
    check_files(folder, lambda _: [TRAINING])
    return upgrade_state(_load(folder / TRAINING, mapped=True))["progress"]


def add_plain_weights(folder: Path, in_pieces: bool) -> None:
    """Give a sharded checkpoint the `model.pt`, and the `ema.pt`, that any other has."""
    checksums = read_checksums(folder)
    if "model.pt" in checksums:
        return
    parts = _load(folder / TRAINING)["task"]
    for name in parts.keys() & OWN_FILE:
        with replacing(folder / f"{name}.pt") as temporary:
            if in_pieces and hasattr(mmap, "MAP_SHARED"):  # Windows lacks it.
                _write_in_pieces(name, parts[name], folder, temporary)
            else:
                _save(_read_shards({"task": {name: parts[name]}}, folder, None)["task"][name], temporary)
        checksums[f"{name}.pt"] = checksum(folder / f"{name}.pt")
    write_manifest(folder, checksums)


def _frozen_entries(state: dict[str, Any], folder: Path) -> dict[str, dict[str, Any]]:
    """By part, what a state has left to `frozen.pt`. That file may also hold tensors that have changed since."""
    if "frozen" not in state:
        return {}
    stored = _load(file_of(folder, FROZEN))
    return {part: {key: stored[part][key] for key in keys} for part, keys in state["frozen"].items() if keys}


def _save(content: Any, path: Path) -> None:
    try:
        with path.open("wb") as file:  # Given a path instead, torch reports a full disk as "unexpected pos".
            torch.save(content, file)
    except RuntimeError as error:
        raise error.__context__ or error from None
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise Failure(f"A tensor of the task holds {comma_list(unsafe)}, which a resume could not load safely.")
    sync(path)


def _load(path: Path, mapped: bool = False) -> Any:
    return torch.load(path, "cpu", weights_only=True, mmap=mapped)


def _placeholder_if_sharded(leaf: Any) -> Any:
    """In training.pt, a meta tensor gives the shape and dtype of each tensor that is in shards/."""
    return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") if isinstance(leaf, DTensor) else leaf


def _write_shards(state: dict[str, Any], folder: Path, group: "dist.ProcessGroup") -> dict[str, str]:
    """Write this rank's part of each sharded tensor. Returns the checksums of all ranks' files."""
    import torch.distributed.checkpoint as dcp  # It is slow to import, and only FSDP needs it.

    shards = {format_path("", path): leaf for path, leaf in leaves(state).items() if isinstance(leaf, DTensor)}
    try:
        dcp.save(shards, checkpoint_id=folder / SHARDS, process_group=group)
    except dcp.CheckpointException as error:
        cause, _traceback = next(iter(error.failures.values()))
        raise cause from None
    own_files = list(folder.glob(f"{SHARDS}/__{rank()}_*"))
    if is_main():
        own_files += folder.glob(f"{SHARDS}/.metadata")
    own_checksums = {f"{SHARDS}/{path.name}": checksum(path) for path in own_files}
    sync(folder / SHARDS)
    # This comes last: once rank 0 has heard from every rank, it renames the folder.
    by_rank: list[Any] = [None] * group.size()
    dist.all_gather_object(by_rank, own_checksums, group)
    return {name: digest for checksums in by_rank for name, digest in checksums.items()}


def _read_shards(state: dict[str, Any], folder: Path, mesh: DeviceMesh | None, into: Any = None) -> dict[str, Any]:
    """`state`, with each placeholder replaced by its tensor: cut for `mesh`, or else whole, on the CPU.

    Where `into` has a fitting sharded tensor at the same path, that one is filled, and no second one is made.
    """
    tensors: dict[str, Tensor] = {}
    existing = leaves(into)

    def allocate(path: Any, leaf: Any) -> Any:
        if not _is_placeholder(leaf):
            return leaf
        tensor = existing.get(path)
        if not (isinstance(tensor, DTensor) and (tensor.shape, tensor.dtype) == (leaf.shape, leaf.dtype)):
            tensor = _empty_for(leaf, mesh)
        return tensors.setdefault(format_path("", path), tensor)

    state = map_with_path(allocate, state)
    _load_into(tensors, folder, alone=mesh is None)
    return state


def _empty_for(placeholder: Tensor, mesh: DeviceMesh | None) -> Tensor:
    if mesh is None:
        return torch.empty_like(placeholder, device="cpu")
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    return empty(placeholder.shape, dtype=placeholder.dtype, device_mesh=mesh, placements=placements)


def _write_in_pieces(part: str, entries: dict[str, Any], folder: Path, file: Path) -> None:
    """Make `file` the whole state dict of a part of the task, without ever holding it.

    torch writes the file with holes for the tensors, which are then filled through a memory map.
    """
    blanks = map_leaves(lambda leaf: torch.empty_like(leaf, device="cpu") if _is_placeholder(leaf) else leaf, entries)
    with torch.serialization.skip_data():
        torch.save(blanks, file)
    remaining = [(path, leaf) for path, leaf in leaves(entries).items() if isinstance(leaf, Tensor)]
    while remaining:
        with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
            mapped = leaves(torch.load(file, mmap=True, weights_only=True))  # anew, so that filled pages are let go
        piece: dict[str, Tensor] = {}
        while remaining and sum(tensor.nbytes for tensor in piece.values()) < PIECE_BYTES:
            path, leaf = remaining.pop()
            if leaf.is_meta:
                piece[format_path("", ("task", part, *path))] = mapped[path]
            else:
                mapped[path].copy_(leaf)
        _load_into(piece, folder, alone=True)
    sync(file)


def _is_placeholder(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_meta


def _load_into(tensors: dict[str, Tensor], folder: Path, alone: bool) -> None:
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):  # It warns that it is loading in a single process.
        dcp.load(tensors, checkpoint_id=folder / SHARDS, no_dist=alone)
