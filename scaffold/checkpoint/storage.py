"""The files of one checkpoint. docs/resuming.md describes the format."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, empty

from scaffold.checkpoint.manifest import checksum, read_checksums, write_manifest
from scaffold.distributed import is_main, rank
from scaffold.errors import Failure, listed
from scaffold.files import replacing, sync
from scaffold.nested.tree import leaves, map_leaves, map_with_path, spell

OWN_FILE = ("model", "ema")  # These parts of the task get a file each. All other state is in training.pt.


def write(state: dict[str, Any], folder: Path, shard_group: "dist.ProcessGroup | None" = None) -> None:
    """Write an encoded state into an empty folder. If it is sharded, every rank of the group must call this."""
    checksums = {}
    if shard_group is not None:
        checksums = _write_shards(state, folder, shard_group)
        state = map_leaves(_placeholder_if_sharded, state)
    if not is_main():
        return
    parts = dict(state["task"])
    files = {f"{name}.pt": parts.pop(name) for name in OWN_FILE if name in parts and shard_group is None}
    files["training.pt"] = state | {"task": parts}
    for name, content in files.items():
        _save(content, folder / name)
        checksums[name] = checksum(folder / name)
    write_manifest(folder, checksums)
    sync(folder)


def read(folder: Path, mesh: DeviceMesh | None = None) -> dict[str, Any]:
    """A checkpoint's state, still encoded. Sharded tensors come back cut for `mesh`, or else whole, on the CPU."""
    state = _load(folder / "training.pt")
    if (folder / "shards").exists():
        return _read_shards(state, folder, mesh)
    for name in OWN_FILE:
        if (folder / f"{name}.pt").exists():
            state["task"][name] = _load(folder / f"{name}.pt")
    return state


def add_plain_weights(folder: Path) -> None:
    """Give a sharded checkpoint the `model.pt`, and the `ema.pt`, that any other has."""
    checksums = read_checksums(folder)
    if "model.pt" in checksums:
        return
    parts = _load(folder / "training.pt")["task"]
    for name in parts.keys() & OWN_FILE:
        whole = _read_shards({"task": {name: parts[name]}}, folder, None)["task"][name]
        with replacing(folder / f"{name}.pt") as temporary:
            _save(whole, temporary)
        checksums[f"{name}.pt"] = checksum(folder / f"{name}.pt")
    write_manifest(folder, checksums)


def _save(content: Any, path: Path) -> None:
    try:
        with path.open("wb") as file:  # Given a path instead, torch reports a full disk as "unexpected pos".
            torch.save(content, file)
    except RuntimeError as error:
        raise error.__context__ or error from None
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise Failure(f"A tensor of the task holds {listed(unsafe)}, which a resume could not load safely.")
    sync(path)


def _load(path: Path) -> Any:
    return torch.load(path, "cpu", weights_only=True)


def _placeholder_if_sharded(leaf: Any) -> Any:
    """In training.pt, a meta tensor gives the shape and dtype of each tensor that is in shards/."""
    return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta") if isinstance(leaf, DTensor) else leaf


def _write_shards(state: dict[str, Any], folder: Path, group: "dist.ProcessGroup") -> dict[str, str]:
    """Write this rank's part of each sharded tensor. Returns the checksums of all ranks' files."""
    import torch.distributed.checkpoint as dcp  # It is slow to import, and only FSDP needs it.

    shards = {spell("", path): leaf for path, leaf in leaves(state).items() if isinstance(leaf, DTensor)}
    try:
        dcp.save(shards, checkpoint_id=folder / "shards", process_group=group)
    except dcp.CheckpointException as error:
        cause, _traceback = next(iter(error.failures.values()))
        raise cause from None
    own_files = list(folder.glob(f"shards/__{rank()}_*"))
    if is_main():
        own_files += folder.glob("shards/.metadata")
    by_rank: list[Any] = [None] * group.size()
    dist.all_gather_object(by_rank, {f"shards/{path.name}": checksum(path) for path in own_files}, group)
    sync(folder / "shards")
    return {name: digest for checksums in by_rank for name, digest in checksums.items()}


def _read_shards(state: dict[str, Any], folder: Path, mesh: DeviceMesh | None) -> dict[str, Any]:
    """`state`, with each placeholder replaced by its tensor from shards/."""
    import torch.distributed.checkpoint as dcp

    shards: dict[str, torch.Tensor] = {}

    def allocate(path: Any, leaf: Any) -> Any:
        if not (isinstance(leaf, torch.Tensor) and leaf.is_meta):
            return leaf
        if mesh is None:
            tensor = torch.empty_like(leaf, device="cpu")
        else:
            tensor = empty(leaf.shape, dtype=leaf.dtype, device_mesh=mesh, placements=[Shard(0)])
        return shards.setdefault(spell("", path), tensor)

    state = map_with_path(allocate, state)
    with warnings.catch_warnings(action="ignore"):  # It warns that it is loading in a single process.
        dcp.load(shards, checkpoint_id=folder / "shards", no_dist=mesh is None)
    return state
