"""The format of one checkpoint. docs/resuming.md describes it."""

import hashlib
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, empty

from scaffold.distributed import is_main, rank
from scaffold.errors import Failure, Mistake, listed
from scaffold.files import replacing, strict_json, sync, write_text
from scaffold.nested.tree import leaves, map_with_path, spell
from scaffold.runs.folder import FORMAT, read_record, require_readable

MANIFEST = "checkpoint.json"
PLAIN = ("model", "ema")  # parts of the task that get a file of their own


class Damaged(Mistake):
    """A checkpoint's files are not the ones that were written."""


def write(state: dict[str, Any], folder: Path, group: "dist.ProcessGroup | None" = None) -> None:
    """Write a checkpoint into an empty folder. If it is sharded, every rank of `group` must call this."""
    digests = {}
    if group is not None:
        digests = _write_shards(state, folder, group)
        state = map_with_path(lambda _, x: _placeholder(x) if isinstance(x, DTensor) else x, state)
    if not is_main():
        return
    task = dict(state["task"])
    files = {f"{name}.pt": task.pop(name) for name in PLAIN if name in task and group is None}
    for name, content in (files | {"training.pt": state | {"task": task}}).items():
        _save(content, folder / name)
        digests[name] = _digest(folder / name)
    write_text(folder / MANIFEST, strict_json({"format": FORMAT, "sha256": digests}, indent=1) + "\n")
    sync(folder)


def verify(folder: Path) -> None:
    try:
        manifest = read_record(folder / MANIFEST)
    except Mistake as error:
        raise Damaged(str(error)) from error
    require_readable(manifest, folder)
    digests = manifest.get("sha256")
    if manifest.get("format") != FORMAT or not isinstance(digests, dict) or "training.pt" not in digests:
        raise Damaged(f"{folder} is damaged: {MANIFEST} is missing or incomplete.")
    for name, digest in digests.items():
        if not (folder / name).is_file():
            raise Damaged(f"{folder} is damaged: {name} is missing.")
        if _digest(folder / name) != digest:
            raise Damaged(f"{folder} is damaged: {name} does not match its checksum.")


def read(folder: Path, mesh: DeviceMesh | None = None) -> dict[str, Any]:
    """A checkpoint's state. What was saved sharded comes back cut for `mesh`, or else whole, on the CPU."""
    state = torch.load(folder / "training.pt", "cpu", weights_only=True)
    if not (folder / "shards").exists():
        plain = [name for name in PLAIN if (folder / f"{name}.pt").exists()]
        state["task"] |= {name: torch.load(folder / f"{name}.pt", "cpu", weights_only=True) for name in plain}
        return state
    return _read_shards(state, folder, mesh)


def add_plain_weights(folder: Path) -> None:
    """Give a sharded checkpoint the `model.pt` that any other has."""
    manifest = read_record(folder / MANIFEST)
    if "model.pt" in manifest["sha256"]:
        return
    task = torch.load(folder / "training.pt", weights_only=True)["task"]
    for name in task.keys() & PLAIN:
        with replacing(folder / f"{name}.pt") as temporary:
            _save(_read_shards({"task": {name: task[name]}}, folder, None)["task"][name], temporary)
        manifest["sha256"][f"{name}.pt"] = _digest(folder / f"{name}.pt")
    write_text(folder / MANIFEST, strict_json(manifest, indent=1) + "\n")


def _save(content: Any, path: Path) -> None:
    try:
        with path.open("wb") as file:  # Given a path instead, torch reports a full disk as "unexpected pos".
            torch.save(content, file)
    except RuntimeError as error:
        raise error.__context__ or error from None
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise Failure(
            f"A state_dict holds {listed(unsafe)}, which a resume could not load; use tensors and plain types."
        )
    sync(path)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _placeholder(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _write_shards(state: dict[str, Any], folder: Path, group: "dist.ProcessGroup") -> dict[str, str]:
    import torch.distributed.checkpoint as dcp  # slow to import, and only FSDP needs it

    shards = {spell("", path): leaf for path, leaf in leaves(state).items() if isinstance(leaf, DTensor)}
    try:
        dcp.save(shards, checkpoint_id=folder / "shards", process_group=group)
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
    mine = [*folder.glob(f"shards/__{rank()}_*"), *(folder.glob("shards/.metadata") if is_main() else ())]
    everyone: list[Any] = [None] * group.size()
    dist.all_gather_object(everyone, {f"shards/{path.name}": _digest(path) for path in mine}, group)
    sync(folder / "shards")
    return {name: digest for digests in everyone for name, digest in digests.items()}


def _read_shards(state: dict[str, Any], folder: Path, mesh: DeviceMesh | None) -> dict[str, Any]:
    import torch.distributed.checkpoint as dcp

    shards: dict[str, torch.Tensor] = {}

    def allocate(path: Any, leaf: Any) -> Any:
        if not (isinstance(leaf, torch.Tensor) and leaf.is_meta):
            return leaf
        if mesh is None:
            room = torch.empty_like(leaf, device="cpu")
        else:
            room = empty(leaf.shape, dtype=leaf.dtype, device_mesh=mesh, placements=[Shard(0)])
        return shards.setdefault(spell("", path), room)

    state = map_with_path(allocate, state)
    with warnings.catch_warnings(action="ignore"):  # It warns that it is loading in a single process.
        dcp.load(shards, checkpoint_id=folder / "shards", no_dist=mesh is None)
    return state
