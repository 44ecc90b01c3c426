"""Writes and reads a checkpoint's `shards/`, a `torch.distributed.checkpoint` with all sharded tensors.

In `training.pt`, each sharded tensor is replaced by a *placeholder*: a meta tensor with its shape and dtype.
"""

import mmap
import warnings
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, empty

from scaffold.distributed import is_main, rank
from scaffold.files import sync
from scaffold.folder.checkpoints import checksum
from scaffold.nested.tree import KeyPath, format_path, leaves, map_leaves, map_with_path

SHARDS = "shards"
PIECE_BYTES = 2**25  # `write_part_in_pieces` holds this much of a model at a time, unless one tensor is larger.
StateT = TypeVar("StateT")


def write_shards(state: Any, folder: Path, group: "dist.ProcessGroup") -> dict[str, str]:
    """Write this rank's shard of each sharded tensor, and return the checksums of all ranks' files."""
    import torch.distributed.checkpoint as dcp  # It is slow to import, and only FSDP needs it.

    sharded = {}
    for path, leaf in leaves(state).items():
        if isinstance(leaf, DTensor):
            sharded[format_path("", path)] = leaf
    try:
        dcp.save(sharded, checkpoint_id=folder / SHARDS, process_group=group)
    except dcp.CheckpointException as error:
        cause, _traceback = next(iter(error.failures.values()))
        raise cause from None

    own_files = list(folder.glob(f"{SHARDS}/__{rank()}_*"))
    if is_main():
        own_files += folder.glob(f"{SHARDS}/.metadata")
    own_checksums = {f"{SHARDS}/{file.name}": checksum(file) for file in own_files}
    sync(folder / SHARDS)

    # The gather must come last: once rank 0 has heard from every rank, it renames the folder.
    by_rank: list[Any] = [None] * group.size()
    dist.all_gather_object(by_rank, own_checksums, group)
    all_checksums = {}
    for checksums in by_rank:
        all_checksums.update(checksums)
    return all_checksums


def with_placeholders(state: StateT) -> StateT:
    """Return the state with a placeholder for each sharded tensor."""

    def placeholder_if_sharded(leaf: Any) -> Any:
        if isinstance(leaf, DTensor):
            return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")
        return leaf

    return map_leaves(placeholder_if_sharded, state)


def read_shards(state: StateT, folder: Path, mesh: DeviceMesh | None, into: Any = None) -> StateT:
    """Return the state with each placeholder replaced by its tensor: sharded over `mesh`, or else whole, on the CPU.

    Where `into` has a matching sharded tensor at the same path, that tensor is filled, which avoids a second copy.
    """
    existing = leaves(into)
    tensors: dict[str, Tensor] = {}

    def allocate(path: KeyPath, leaf: Any) -> Any:
        if not _is_placeholder(leaf):
            return leaf
        tensor = existing.get(path)
        if not isinstance(tensor, DTensor) or tensor.shape != leaf.shape or tensor.dtype != leaf.dtype:
            tensor = _empty_for(leaf, mesh)
        return tensors.setdefault(format_path("", path), tensor)

    state = map_with_path(allocate, state)
    _load_into(tensors, folder, single_process=mesh is None)
    return state


def read_part(name: str, placeholders: dict[str, Any], folder: Path, mesh: DeviceMesh | None) -> dict[str, Any]:
    """Return the state dict of one of the task's parts, as `read_shards` would."""
    state = read_shards({"task": {name: placeholders}}, folder, mesh)
    return state["task"][name]


def write_part_in_pieces(name: str, placeholders: dict[str, Any], folder: Path, file: Path) -> None:
    """Write the unsharded state dict of one of the task's parts to `file`, without ever holding all of it in memory.

    torch writes the file with holes for the tensors, which are then filled through a memory map.
    """

    def empty_if_placeholder(leaf: Any) -> Any:
        return _empty_for(leaf, None) if _is_placeholder(leaf) else leaf

    blanks = map_leaves(empty_if_placeholder, placeholders)
    with torch.serialization.skip_data():
        torch.save(blanks, file)

    remaining = {path: leaf for path, leaf in leaves(placeholders).items() if isinstance(leaf, Tensor)}
    while remaining:
        # Mapping the file again for each piece releases the pages that have been filled.
        with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
            mapped = leaves(torch.load(file, mmap=True, weights_only=True))
        piece: dict[str, Tensor] = {}
        piece_bytes = 0
        while remaining and piece_bytes < PIECE_BYTES:
            path, leaf = remaining.popitem()
            if leaf.is_meta:
                piece[format_path("", ("task", name, *path))] = mapped[path]
                piece_bytes += mapped[path].nbytes
            else:
                mapped[path].copy_(leaf)
        _load_into(piece, folder, single_process=True)
    sync(file)


def _is_placeholder(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_meta


def _empty_for(placeholder: Tensor, mesh: DeviceMesh | None) -> Tensor:
    if mesh is None:
        return torch.empty_like(placeholder, device="cpu")
    replicated = [Replicate()] * (mesh.ndim - 1)
    return empty(placeholder.shape, dtype=placeholder.dtype, device_mesh=mesh, placements=[*replicated, Shard(0)])


def _load_into(tensors: dict[str, Tensor], folder: Path, single_process: bool) -> None:
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):  # torch warns that it is loading in a single process.
        dcp.load(tensors, checkpoint_id=folder / SHARDS, no_dist=single_process)
