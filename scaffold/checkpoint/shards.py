"""The `shards/` folder of an FSDP run's checkpoint, which is one of torch's distributed checkpoints."""

import mmap
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, empty

from scaffold.checkpoint.manifest import checksum
from scaffold.distributed import is_main, rank
from scaffold.files import sync
from scaffold.nested.tree import leaves, map_leaves, map_with_path, spell

SHARDS = "shards"
PIECE_BYTES = 2**25  # how much of a model `write_in_pieces` holds at a time, unless one tensor is larger


def placeholder_if_sharded(leaf: Any) -> Any:
    """In training.pt, a meta tensor gives the shape and dtype of each tensor that is in shards/."""
    return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") if isinstance(leaf, DTensor) else leaf


def write_shards(state: dict[str, Any], folder: Path, group: "dist.ProcessGroup") -> dict[str, str]:
    """Write this rank's part of each sharded tensor. Returns the checksums of all ranks' files."""
    import torch.distributed.checkpoint as dcp  # It is slow to import, and only FSDP needs it.

    shards = {spell("", path): leaf for path, leaf in leaves(state).items() if isinstance(leaf, DTensor)}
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


def read_shards(state: dict[str, Any], folder: Path, mesh: DeviceMesh | None, into: Any = None) -> dict[str, Any]:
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
        return tensors.setdefault(spell("", path), tensor)

    state = map_with_path(allocate, state)
    _load_into(tensors, folder, alone=mesh is None)
    return state


def _empty_for(placeholder: Tensor, mesh: DeviceMesh | None) -> Tensor:
    if mesh is None:
        return torch.empty_like(placeholder, device="cpu")
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    return empty(placeholder.shape, dtype=placeholder.dtype, device_mesh=mesh, placements=placements)


def write_in_pieces(part: str, entries: dict[str, Any], folder: Path, file: Path) -> None:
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
                piece[spell("", ("task", part, *path))] = mapped[path]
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
