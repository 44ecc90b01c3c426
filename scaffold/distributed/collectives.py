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
FIRST_MESSAGE = 256  # numbers. Its size is fixed, because ranks that sent different sizes would hang.


def reduce_scalars(values: Mapping[str, Any], op: str = "mean", weight: float = 1.0) -> dict[str, Any]:
    """The "mean" or "sum" over ranks of each value, with this rank's share weighed by `weight`.

    One element gives a float, more give a tensor. Up to 250 elements take one collective, more take two.
    """
    if op not in ("mean", "sum"):
        raise ValueError(f"op={op!r} is neither 'mean' nor 'sum'.")
    device = _collective_device()
    tensors = {key: torch.as_tensor(values[key], dtype=torch.float64, device=device) for key in sorted(values)}
    shapes = {key: tuple(tensor.shape) if tensor.numel() != 1 else () for key, tensor in tensors.items()}
    sizes = [tensor.numel() for tensor in tensors.values()]

    header = torch.tensor([*_shape_check(shapes), weight], dtype=torch.float64, device=device)
    if weight:
        body = [tensor.detach().flatten() * weight for tensor in tensors.values()]
    else:  # A rank with no weight has often divided 0 by 0, and its NaN must not spread.
        body = [header.new_zeros(size) for size in sizes]
    used = len(header) + sum(sizes)
    message = torch.cat([header, *body, header.new_zeros(max(FIRST_MESSAGE - used, 0))])

    if world_size() > 1:
        dist.all_reduce(message[:FIRST_MESSAGE])
        if not _shapes_agree(message[: len(header) - 1].tolist()):
            found = "; ".join(f"rank {rank} has {theirs}" for rank, theirs in enumerate(all_gather_object(shapes)))
            raise ValueError(f"The ranks' keys or shapes differ: {found}.")
        if used > FIRST_MESSAGE:
            dist.all_reduce(message[FIRST_MESSAGE:])

    total_weight = message[len(header) - 1]
    reduced = message[len(header) : used] / (total_weight if op == "mean" else 1)
    pieces = dict(zip(tensors, reduced.cpu().split(sizes), strict=True))
    return {key: pieces[key].view(shapes[key]) if shapes[key] else pieces[key].item() for key in values}


def all_gather(x: Any, dim: int = 0, *, pad_value: float | None = None) -> Any:
    """`gather` every rank's `x`, in rank order and without gradients, on the device that `x` is on."""
    devices = (leaf.device for leaf in leaves(x).values() if isinstance(leaf, torch.Tensor))
    parts = all_gather_object(to_device(detach(x), "cpu"))
    return gather(parts, next(devices, None), dim, pad_value=pad_value)


def all_gather_object(value: T) -> list[T]:
    """Each rank's picklable `value`, in rank order."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def gather_object(value: T) -> list[T]:
    """On rank 0, each rank's picklable `value`, in rank order; on the other ranks, []."""
    values = [value] * world_size() if is_main() else []
    if world_size() > 1:
        dist.gather_object(value, values or None)
    return values


def broadcast_object(value: T | None) -> T:
    """Rank 0's picklable `value`. What the other ranks pass is ignored."""
    box = [value if is_main() else None]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]  # type: ignore[return-value]


def all_reduce_max(*numbers: int) -> list[int]:
    """The greatest of each number over the ranks. Of booleans, that is whether any rank's is true."""
    if world_size() == 1:
        return list(numbers)
    tensor = torch.tensor(numbers, dtype=torch.int64, device=_collective_device())
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def _shape_check(shapes: dict[str, Any]) -> list[int]:
    """Two 16-bit digests of the keys and shapes, each followed by its square, for `_shapes_agree`."""
    digest = hashlib.sha256(repr(shapes).encode()).digest()
    first = int.from_bytes(digest[:2])
    second = int.from_bytes(digest[2:4])
    return [first, first**2, second, second**2]


def _shapes_agree(sums: list[float]) -> bool:
    """Given the sums over ranks of `_shape_check`: the digests are all equal only if their variance is zero."""
    pairs = zip(sums[::2], sums[1::2], strict=True)
    return all(world_size() * int(squares) == int(total) ** 2 for total, squares in pairs)


def _collective_device() -> torch.device:
    """The CPU if the process group can use it, which spares the accelerator a sync."""
    if world_size() == 1 or "cpu" in dist.get_backend_config():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())
