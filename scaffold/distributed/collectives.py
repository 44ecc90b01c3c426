"""Which process this is, and values in from every rank with one answer out on each. Every rank makes the same calls."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from scaffold.nested import detach, gather, map_leaves, to_device
from scaffold.nested.tree import KeyPath, leaves, map_with_path

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
LARGEST_PICKLED = 2**14  # bytes of a tensor
FIRST_MESSAGE = 256  # numbers. Its size is fixed, because ranks that sent different sizes would hang.


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """This process's number, from 0; also 0 with no process group."""
    return dist.get_rank() if has_group() else 0


def world_size() -> int:
    """The number of processes; 1 with no process group."""
    return dist.get_world_size() if has_group() else 1


def is_main() -> bool:
    """Whether this is rank 0."""
    return rank() == 0


def barrier() -> None:
    """Wait until every rank has called it."""
    if world_size() > 1:
        dist.barrier()


def main_only(target: F) -> F:
    """Make a function, or each public method of a class, do nothing and return None off rank 0."""
    if inspect.isclass(target):
        for name in dir(target):
            member = inspect.getattr_static(target, name)
            if name.startswith("_"):
                continue
            if isinstance(member, staticmethod | classmethod):
                setattr(target, name, type(member)(main_only(member.__func__)))
            elif inspect.isfunction(member):
                setattr(target, name, main_only(member))
        return cast(F, target)

    @functools.wraps(target)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs) if is_main() else None

    return cast(F, guarded)


@contextmanager
def main_first() -> Iterator[None]:
    """Rank 0 runs the block before the others do. Every rank must enter it."""
    if not is_main():
        barrier()
    try:
        yield
    finally:
        if is_main():
            barrier()


def reduce_scalars(values: Mapping[str, Any], op: str = "mean", weight: float = 1.0) -> dict[str, Any]:
    """The "mean" or "sum" over ranks of each value, with this rank's share weighed by `weight`.

    One element gives a float, more give a tensor. Up to 250 elements take one collective, more take two.
    """
    if op not in ("mean", "sum"):
        raise ValueError(f"op={op!r} is neither 'mean' nor 'sum'.")
    device = _collective_device()
    moved = to_device(dict(values), device)  # first, because MPS has no float64
    tensors = {key: torch.as_tensor(moved[key], dtype=torch.float64, device=device) for key in sorted(values)}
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


def all_gather(x: Any, dim: int = 0, *, pad_value: float | None = None, grad: bool = False) -> Any:
    """`gather` every rank's `x`, in rank order, on the device that `x` is on.

    With `grad`, each part gets the sum of all ranks' gradients for it. Every rank must then call backward too.
    """
    devices = (leaf.device for leaf in leaves(x).values() if isinstance(leaf, torch.Tensor))
    parts = _parts_with_gradients(x) if grad else all_gather_object(to_device(detach(x), "cpu"))
    return gather(parts, next(devices, None), dim, pad_value=pad_value)


def all_gather_object(value: T) -> list[T]:
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def gather_object(value: T) -> list[T]:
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


def broadcast_state(state: Any, place: Callable[[KeyPath, torch.Tensor], torch.Tensor]) -> Any:
    """Rank 0's nested `state`, which is on the CPU.

    Large tensors are sent as they are, since pickling would copy them. The other ranks `place` each as it arrives.
    """
    if world_size() == 1:
        return state
    large = {path: leaf for path, leaf in leaves(state).items() if _is_large_and_dense(leaf)}
    outlines = {path: torch.empty_like(tensor, device="meta") for path, tensor in large.items()}
    state, paths = broadcast_object((map_with_path(outlines.get, state), list(large)))
    outlines = leaves(state)
    for path in paths:
        tensor = large[path] if is_main() else torch.empty_like(outlines[path], device="cpu")
        dist.broadcast(torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()), 0)  # as bytes, for any dtype
        if not is_main():
            large[path] = place(path, tensor)
    return map_with_path(large.get, state)


def all_reduce_max(*numbers: int) -> list[int]:
    """The greatest of each number over the ranks. Of booleans, that is whether any rank's is true."""
    if world_size() == 1:
        return list(numbers)
    tensor = torch.tensor(numbers, dtype=torch.int64, device=_collective_device())
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


class _Exchange(torch.autograd.Function):
    """From this rank's tensor to every rank's. Their shapes are given, and may differ."""

    @staticmethod
    def forward(context: Any, own: torch.Tensor, shapes: list[torch.Size]) -> tuple[torch.Tensor, ...]:
        longest = max(shape.numel() for shape in shapes)
        padded = torch.cat([own.flatten(), own.new_zeros(longest - own.numel())])
        parts = [torch.empty_like(padded) for _ in shapes]
        dist.all_gather(parts, padded)
        return tuple(part[: shape.numel()].view(shape).clone() for part, shape in zip(parts, shapes, strict=True))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        summed = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(summed)
        own = summed.split([gradient.numel() for gradient in gradients])[rank()]
        return own.view(gradients[rank()].shape), None


def _parts_with_gradients(x: Any) -> list[Any]:
    """Each rank's `x`. Floating-point tensors travel on their device and stay in the graph; the rest is pickled."""
    if world_size() == 1:
        return [x]

    def outline(leaf: Any) -> Any:
        is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        return torch.empty_like(leaf, device="meta") if is_float else to_device(leaf, "cpu")

    outlines = all_gather_object(map_leaves(outline, x))
    floats_by_rank = [
        {path: leaf for path, leaf in leaves(part).items() if getattr(leaf, "is_meta", False)} for part in outlines
    ]
    kinds = [{path: leaf.dtype for path, leaf in floats.items()} for floats in floats_by_rank]
    if any(other != kinds[0] for other in kinds):
        raise ValueError(f"The ranks' tensors differ in their keys or dtypes: {kinds}.")
    own = leaves(x)
    exchanged = {
        path: _Exchange.apply(own[path], [floats[path].shape for floats in floats_by_rank]) for path in kinds[0]
    }

    def filled(sender: int) -> Any:
        return map_with_path(
            lambda path, leaf: exchanged[path][sender] if path in exchanged else leaf, outlines[sender]
        )

    return [filled(sender) for sender in range(world_size())]


def _is_large_and_dense(leaf: Any) -> bool:
    is_plain = type(leaf) is torch.Tensor and leaf.layout == torch.strided and leaf.is_cpu and not leaf.is_quantized
    return is_plain and leaf.untyped_storage().nbytes() == leaf.nbytes > LARGEST_PICKLED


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


def shard_like(value: Any, reference: Any) -> Any:
    """This rank's shard of a whole tensor, if `reference` is sharded. Anything else passes through."""
    if isinstance(reference, DTensor) and type(value) is Tensor and value.shape == reference.shape:
        return distribute_tensor(value, reference.device_mesh, reference.placements, src_data_rank=None)
    return value


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """A tensor put together from its parts. Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
