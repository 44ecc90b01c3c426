"""Looks inside *wrapper tensors*: subclasses that have no memory of their own, and hold other tensors instead.

Quantized weights and optimizer states are often of this kind. Such a class implements only the operators that it needs,
so code that copies or compares values exactly must work on the tensors inside.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from scaffold.nested.tree import leaves


def is_wrapper(value: Any) -> bool:
    """Return whether a value is a wrapper tensor. Sharded and nested tensors, which have their own rules, are not."""
    if not isinstance(value, Tensor) or type(value).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    if isinstance(value, DTensor) or value.layout != torch.strided or value.is_meta:
        return False
    # Without memory, a tensor's address is only its offset.
    return hasattr(value, "__tensor_flatten__") or value.data_ptr() == value.storage_offset() * value.itemsize


def plain_tensors(value: Any) -> list[Tensor]:
    """Return the tensors of a structure, with each wrapper tensor replaced by those that hold its values."""
    tensors = []
    for leaf in leaves(value).values():
        if is_wrapper(leaf):
            tensors += plain_tensors(_contents_of(leaf))
        elif isinstance(leaf, Tensor):
            tensors.append(leaf)
    return tensors


def _contents_of(wrapper: Any) -> Any:
    if hasattr(wrapper, "__tensor_flatten__"):
        names, _ = wrapper.__tensor_flatten__()
        return [getattr(wrapper, name) for name in names]
    return object.__getstate__(wrapper)  # This has the `__dict__` and the slots.
