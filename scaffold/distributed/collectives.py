"""Values in from every rank, one answer out on every rank. Every rank must make the same calls."""

import hashlib
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from scaffold.distributed.world import is_main, world_size
from scaffold.nested import detach, gather, to_device
from scaffold.nested.tree import leaves

T = TypeVar("T")
SLOTS = 256  # Ranks that disagree must still send equal sizes, or the collective would hang.


def reduce_scalars(values: Mapping[str, Any], op: str = "mean", weight: float = 1.0) -> dict[str, Any]:
    """The "mean" or "sum" over ranks of each value, with this rank's share weighed by `weight`.

    One element gives a float, more give a tensor. Up to 250 elements take one collective, more take two.
    """
    if op not in ("mean", "sum"):
        raise ValueError(f"op={op!r} is neither 'mean' nor 'sum'.")
    device = _backend_device()
    tensors = {key: torch.as_tensor(values[key], dtype=torch.float64, device=device) for key in sorted(values)}
    shapes = {key: tuple(value.shape) if value.numel() != 1 else () for key, value in tensors.items()}
    digest = hashlib.sha256(repr(shapes).encode()).digest()
    marks = [int.from_bytes(digest[:2]), int.from_bytes(digest[2:4])]
    head = torch.tensor([*marks, *(mark**2 for mark in marks), weight], dtype=torch.float64, device=device)
    # A rank with no weight has often divided 0 by 0, and its NaN must not spread.
    body = [
        value.detach().flatten() * weight if weight else head.new_zeros(value.numel()) for value in tensors.values()
    ]
    used = len(head) + sum(map(len, body))
    flat = torch.cat([head, *body, head.new_zeros(max(SLOTS - used, 0))])
    if world_size() > 1:
        dist.all_reduce(flat[:SLOTS])
        sums = list(map(int, flat[:4].tolist()))
        if any(world_size() * sums[i + 2] != sums[i] ** 2 for i in (0, 1)):  # the marks vary between ranks
            found = "; ".join(f"rank {rank} has {each}" for rank, each in enumerate(from_all(shapes)))
            raise ValueError(f"The ranks' keys or shapes differ: {found}.")
        if used > SLOTS:
            dist.all_reduce(flat[SLOTS:])
    result = flat[len(head) : used] / (flat[4] if op == "mean" else 1)
    pieces = dict(zip(tensors, result.cpu().split(list(map(len, body))), strict=True))
    return {key: pieces[key].view(shapes[key]) if shapes[key] else pieces[key].item() for key in values}


def all_gather(x: Any, dim: int = 0, *, pad_value: float | None = None) -> Any:
    """`gather` every rank's `x`, in rank order and without gradients, on the device that `x` is on."""
    device = next((leaf.device for leaf in leaves(x).values() if isinstance(leaf, torch.Tensor)), None)
    return gather(from_all(to_device(detach(x), "cpu")), device, dim, pad_value=pad_value)


def from_all(value: T) -> list[T]:
    """Each rank's picklable `value`."""
    found = [value] * world_size()
    if len(found) > 1:
        dist.all_gather_object(found, value)
    return found


def from_main(value: T) -> T:
    """Rank 0's picklable `value`."""
    box = [value if is_main() else None]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]  # type: ignore[return-value]


def highest(*numbers: int) -> list[int]:
    """The greatest of each number over the ranks."""
    if world_size() == 1:
        return list(numbers)
    tensor = torch.tensor(numbers, dtype=torch.int64, device=_backend_device())
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def _backend_device() -> torch.device:
    """The CPU if the group can use it, which spares the accelerator a sync."""
    if world_size() == 1 or "cpu" in dist.get_backend_config():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())
