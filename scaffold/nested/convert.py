"""Conversions of every leaf. Leaves of other kinds pass through."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from scaffold.nested.tree import leaves, map_with_path, recursive, spell

Device = torch.device | str | int


@recursive
def to_device(x: Any, device: Device, requires_grad: bool = False) -> Any:
    """Move tensors. With `requires_grad`, float and complex ones also record gradients."""
    if not isinstance(x, torch.Tensor):
        return x
    # Only a copy to CUDA is safe without waiting. One to the CPU could be read before it has arrived, and one to MPS
    # could read memory that has been freed: pytorch issue 189690.
    moved = x.to(device, non_blocking=torch.device(device).type == "cuda")
    if requires_grad and not moved.requires_grad and (moved.is_floating_point() or moved.is_complex()):
        return moved.detach().requires_grad_()
    return moved


def paths_on_device(x: Any) -> list[str]:
    """Which tensors of a structure are not on the CPU, for `back_to_device`."""
    return [spell("", path) for path, leaf in leaves(x).items() if isinstance(leaf, torch.Tensor) and not leaf.is_cpu]


def back_to_device(x: Any, paths: list[str], device: Device) -> Any:
    """A structure that has been on the CPU, with the tensors that `paths_on_device` listed on the device again."""
    wanted = set(paths)
    if not wanted:
        return x
    return map_with_path(lambda path, leaf: to_device(leaf, device) if spell("", path) in wanted else leaf, x)


@recursive
def detach(x: Any) -> Any:
    """Cut tensors from the autograd graph."""
    return x.detach() if isinstance(x, torch.Tensor) else x


@recursive
def copied(x: Any) -> Any:
    """Copy tensors and arrays, so that no later change in place reaches them."""
    if isinstance(x, np.ndarray):
        return x.copy(order="K")
    return x.clone() if isinstance(x, torch.Tensor) else x


@recursive
def to_numpy(x: Any) -> Any:
    """Copy tensors and arrays into new arrays. bfloat16, which NumPy lacks, becomes float32."""
    if isinstance(x, torch.Tensor):
        x = (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    return x.copy() if isinstance(x, np.ndarray) else x


@recursive
def to_tensor(x: Any, device: Device | None = None) -> Any:
    """Turn numeric arrays and numbers into tensors that share no memory with them."""
    if isinstance(x, np.ndarray | np.generic):
        if x.dtype.kind not in "biufc":
            return x
        x = torch.from_numpy(np.array(x, dtype=x.dtype.newbyteorder("="), order="C"))
    return torch.as_tensor(x, device=device) if isinstance(x, torch.Tensor | int | float | complex) else x


def to_float(x: Any) -> Any:
    """Turn numbers, and tensors and arrays of one element, into floats, with one sync for each device."""
    numbers: dict[Any, Any] = {}
    for path, leaf in leaves(x).items():
        if isinstance(leaf, torch.Tensor | np.ndarray):
            if any(size != 1 for size in leaf.shape):
                raise ValueError(f"{spell('x', path)} has shape {tuple(leaf.shape)}, so it is not one float.")
            numbers[path] = leaf.reshape(())
        elif isinstance(leaf, int | float | np.number | np.bool_):
            numbers[path] = leaf
    found = dict(zip(numbers, floats(list(numbers.values())), strict=True))
    return map_with_path(found.get, x)


def floats(numbers: Sequence[Any]) -> list[float]:
    """Floats from numbers and 0-d tensors, with one sync for each device."""
    numbers = list(numbers)
    indices_by_device = defaultdict(list)
    for index, number in enumerate(numbers):
        if type(number) is not float and isinstance(number, torch.Tensor):  # The first test is the quicker.
            if number.is_cpu:
                numbers[index] = number.item()
            else:
                indices_by_device[number.device].append(index)
    for device, indices in indices_by_device.items():
        widest = torch.float32 if device.type == "mps" else torch.float64
        fetched = torch.stack([numbers[index].to(widest) for index in indices]).tolist()
        for index, number in zip(indices, fetched, strict=True):
            numbers[index] = number
    return list(map(float, numbers))
