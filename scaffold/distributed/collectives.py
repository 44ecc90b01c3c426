"""Tells a process its rank, and exchanges values between the ranks.

Every rank must make the same calls to the functions that exchange values, in the same order.
"""

import functools
import inspect
import pickle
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
MAX_PICKLED_BYTES = 2**14  # `broadcast_state` sends a larger tensor without pickling it.
SMALL_OBJECT_BYTES = 2**12  # It holds two metrics of 50 steps.


def has_group() -> bool:
    """Return whether a process group has been initialized."""
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """Return this process's number, counted from 0. It is 0 if there is no process group."""
    return dist.get_rank() if has_group() else 0


def world_size() -> int:
    """Return the number of processes. It is 1 if there is no process group."""
    return dist.get_world_size() if has_group() else 1


def is_main() -> bool:
    """Return whether this process is rank 0."""
    return rank() == 0


def barrier() -> None:
    """Wait until every rank has called this function."""
    if world_size() > 1:
        dist.barrier()


def main_only(target: F) -> F:
    """Make a function, or each public method of a class, do nothing and return None on every rank except 0."""
    if inspect.isclass(target):
        _make_methods_main_only(target)
        return cast(F, target)

    @functools.wraps(target)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if is_main():
            return target(*args, **kwargs)
        return None

    return cast(F, guarded)


def _make_methods_main_only(cls: type) -> None:
    for name in dir(cls):
        if name.startswith("_"):
            continue
        member = inspect.getattr_static(cls, name)
        if isinstance(member, staticmethod | classmethod):
            decorator = type(member)
            setattr(cls, name, decorator(main_only(member.__func__)))
        elif inspect.isfunction(member):
            setattr(cls, name, main_only(member))


@contextmanager
def main_first() -> Iterator[None]:
    """Run the block on rank 0 first, and then on the other ranks. Every rank must enter it."""
    if not is_main():
        barrier()
    try:
        yield
    finally:
        if is_main():
            barrier()


def reduce_scalars(values: Mapping[str, Any], op: str = "mean", weight: float = 1.0) -> dict[str, Any]:
    """Return the "mean" or the "sum" of each value over the ranks, with this rank's values weighted by `weight`.

    A value with one element becomes a float, and any other a float64 tensor on the CPU. Every rank must call it with
    the same keys and shapes, or all ranks raise a ValueError.
    """
    if op not in ("mean", "sum"):
        raise ValueError(f"op={op!r} is neither 'mean' nor 'sum'.")
    device = _collective_device()
    moved = to_device(dict(values), device)  # This comes before the conversion, because MPS has no float64.
    shapes = {}
    parts = []
    for key in sorted(values):
        tensor = torch.as_tensor(moved[key], dtype=torch.float64, device=device).detach()
        shapes[key] = () if tensor.numel() == 1 else tuple(tensor.shape)
        if weight:
            parts.append(tensor.flatten() * weight)
        else:  # A rank with no weight has often divided 0 by 0, and its NaN must not spread.
            parts.append(tensor.new_zeros(tensor.numel()))
    _check_same_shapes(shapes)

    own_weight = torch.tensor([weight], dtype=torch.float64, device=device)
    message = torch.cat([own_weight, *parts])
    if world_size() > 1:
        dist.all_reduce(message)
    total_weight = message[0]
    totals = message[1:]
    if op == "mean":
        totals = totals / total_weight

    results = dict.fromkeys(values)  # This keeps the caller's order of the keys.
    sizes = list(map(len, parts))
    for key, flat in zip(shapes, totals.cpu().split(sizes), strict=True):
        results[key] = flat.view(shapes[key]) if shapes[key] else flat.item()
    return results


def _check_same_shapes(shapes: dict[str, tuple[int, ...]]) -> None:
    """Raise on every rank if their keys or shapes differ, since an all-reduce of unequal sizes would hang."""
    shapes_by_rank = all_gather_object(shapes)
    if all(theirs == shapes for theirs in shapes_by_rank):
        return
    found = [f"rank {sender} has {theirs}" for sender, theirs in enumerate(shapes_by_rank)]
    raise ValueError(f"The ranks' keys or shapes differ: {'; '.join(found)}.")


def all_reduce_max(*numbers: int) -> list[int]:
    """Return the maximum of each number over the ranks. For a boolean, that says whether it is true on any rank."""
    if world_size() == 1:
        return list(numbers)
    tensor = torch.tensor(numbers, dtype=torch.int64, device=_collective_device())
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def _collective_device() -> torch.device:
    """Return the CPU if the process group supports it, because that avoids synchronizing with the GPU."""
    if world_size() == 1 or "cpu" in dist.get_backend_config():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def all_gather_object(value: T) -> list[T]:
    """Return every rank's picklable `value`, in rank order."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def all_gather_small_object(value: T) -> list[T]:
    """Do what `all_gather_object` does, with one collective instead of two if every rank's value is small."""
    if world_size() == 1:
        return [value]
    pickled = pickle.dumps(value)
    if len(pickled) > SMALL_OBJECT_BYTES:
        pickled = b""
    padded = bytearray(pickled.ljust(SMALL_OBJECT_BYTES, b"\0"))  # Unpickling ignores the padding.
    message = torch.frombuffer(padded, dtype=torch.uint8).to(_collective_device())
    received = [torch.empty_like(message) for _ in range(world_size())]
    dist.all_gather(received, message)
    pickled_by_rank = [each.cpu().numpy().tobytes() for each in received]
    if not all(each.startswith(pickle.PROTO) for each in pickled_by_rank):
        return all_gather_object(value)
    return list(map(pickle.loads, pickled_by_rank))


def gather_object(value: T) -> list[T]:
    """Return every rank's picklable `value` on rank 0, and an empty list on the other ranks."""
    if not is_main():
        dist.gather_object(value, None)
        return []
    values = [value] * world_size()
    if world_size() > 1:
        dist.gather_object(value, values)
    return values


def broadcast_object(value: T | None) -> T:
    """Return rank 0's picklable `value`. What the other ranks pass is ignored."""
    box = [value if is_main() else None]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]  # type: ignore[return-value]


def broadcast_state(state: Any, place: Callable[[KeyPath, Tensor], Tensor]) -> Any:
    """Return rank 0's nested `state`, which must be on the CPU.

    Large tensors are sent one at a time and are not pickled, because pickling would copy them. The other ranks call
    `place` on each as it arrives, and keep what it returns.
    """
    if world_size() == 1:
        return state
    large = {}
    placeholders = {}
    for path, leaf in leaves(state).items():
        if _is_large_and_dense(leaf):
            large[path] = leaf
            placeholders[path] = torch.empty_like(leaf, device="meta")
    skeleton = map_with_path(placeholders.get, state)  # `get` returns the leaf itself if its path has no entry.
    skeleton, large_paths = broadcast_object((skeleton, list(large)))

    placeholders = leaves(skeleton)
    for path in large_paths:
        if is_main():
            _broadcast_bytes(large[path])
        else:
            received = torch.empty_like(placeholders[path], device="cpu")
            _broadcast_bytes(received)
            large[path] = place(path, received)
    return map_with_path(large.get, skeleton)


def _is_large_and_dense(leaf: Any) -> bool:
    """Return whether a leaf is a plain CPU tensor that fills its whole storage and is too large to pickle."""
    if type(leaf) is not Tensor or leaf.layout != torch.strided:
        return False
    if not leaf.is_cpu or leaf.is_quantized:
        return False
    fills_storage = leaf.untyped_storage().nbytes() == leaf.nbytes
    is_float8 = leaf.is_floating_point() and leaf.itemsize == 1  # torch cannot unpickle these at any size.
    return fills_storage and (leaf.nbytes > MAX_PICKLED_BYTES or is_float8)


def _broadcast_bytes(tensor: Tensor) -> None:
    """Overwrite a tensor's storage with rank 0's. Sending bytes works for every dtype."""
    storage_bytes = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    dist.broadcast(storage_bytes, 0)


def all_gather(x: Any, dim: int = 0, *, pad_value: float | None = None, grad: bool = False) -> Any:
    """Merge every rank's `x` in rank order, as `scaffold.nested.gather` does, on the device that `x` is on.

    With `grad`, each rank's `x` gets the sum of all ranks' gradients for it. Every rank must then call backward too.
    """
    if grad:
        parts = _all_gather_with_gradients(x)
    else:
        on_cpu = to_device(detach(x), "cpu")
        parts = all_gather_object(on_cpu)
    return gather(parts, _device_of_first_tensor(x), dim, pad_value=pad_value)


def _device_of_first_tensor(x: Any) -> torch.device | None:
    for leaf in leaves(x).values():
        if isinstance(leaf, Tensor):
            return leaf.device
    return None


def _all_gather_with_gradients(x: Any) -> list[Any]:
    """Return each rank's `x`. Floating-point tensors stay on their device and in the graph; the rest is pickled."""
    if world_size() == 1:
        return [x]
    skeletons = all_gather_object(map_leaves(_placeholder_if_float, x))
    placeholders_by_rank = list(map(_placeholders_in, skeletons))
    _check_same_dtypes(placeholders_by_rank)

    own_leaves = leaves(x)
    received_by_rank: list[dict[KeyPath, Tensor]] = [{} for _ in skeletons]
    for path in placeholders_by_rank[0]:
        shapes = [placeholders[path].shape for placeholders in placeholders_by_rank]
        tensors = _AllGather.apply(own_leaves[path], shapes)
        for received, tensor in zip(received_by_rank, tensors, strict=True):
            received[path] = tensor

    parts = []
    for received, skeleton in zip(received_by_rank, skeletons, strict=True):
        parts.append(map_with_path(received.get, skeleton))
    return parts


def _placeholder_if_float(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.is_floating_point():
        return torch.empty_like(leaf, device="meta")
    return to_device(leaf, "cpu")


def _placeholders_in(skeleton: Any) -> dict[KeyPath, Tensor]:
    placeholders = {}
    for path, leaf in leaves(skeleton).items():
        if getattr(leaf, "is_meta", False):
            placeholders[path] = leaf
    return placeholders


def _check_same_dtypes(tensors_by_rank: list[dict[KeyPath, Tensor]]) -> None:
    dtypes_by_rank = []
    for tensors in tensors_by_rank:
        dtypes_by_rank.append({path: tensor.dtype for path, tensor in tensors.items()})
    if any(dtypes != dtypes_by_rank[0] for dtypes in dtypes_by_rank):
        raise ValueError(f"The ranks' tensors differ in their keys or dtypes: {dtypes_by_rank}.")


class _AllGather(torch.autograd.Function):
    """Takes this rank's tensor and returns every rank's, with gradients. Their shapes are given, and may differ."""

    @staticmethod
    def forward(context: Any, own: Tensor, shapes: list[torch.Size]) -> tuple[Tensor, ...]:
        longest = max(shape.numel() for shape in shapes)
        padding = own.new_zeros(longest - own.numel())
        padded = torch.cat([own.flatten(), padding])
        received = [torch.empty_like(padded) for _ in shapes]
        dist.all_gather(received, padded)
        tensors = []
        for flat, shape in zip(received, shapes, strict=True):
            unpadded = flat[: shape.numel()]
            tensors.append(unpadded.view(shape).clone())
        return tuple(tensors)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        flat_gradients = list(map(torch.flatten, gradients))
        summed = torch.cat(flat_gradients)
        dist.all_reduce(summed)
        by_rank = summed.split(list(map(len, flat_gradients)))
        own_shape = gradients[rank()].shape
        return by_rank[rank()].view(own_shape), None


def shard_like(value: Any, reference: Any) -> Any:
    """Return this rank's shard of a full tensor, if `reference` is a DTensor of its shape, and else `value` itself."""
    if isinstance(reference, DTensor) and type(value) is Tensor and value.shape == reference.shape:
        return distribute_tensor(value, reference.device_mesh, reference.placements, src_data_rank=None)
    return value


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor. Any other tensor is returned as it is."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """Gather the shards of a DTensor, which every rank must do. Any other tensor is returned as it is."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
