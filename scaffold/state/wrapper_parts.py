"""Takes a wrapper tensor (`nested/wrappers.py`) apart and rebuilds it, without running any code of its class."""

from typing import Any, TypedDict

import torch
from torch import Tensor

from scaffold.base.torch_adapter import make_wrapper_tensor
from scaffold.nested.wrappers import plain_tensors
from scaffold.state import objects


class WrapperParts(TypedDict):
    """Everything that defines a wrapper tensor, besides its class. Checkpoints store these keys."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    requires_grad: bool
    attributes: dict[str, Any]  # These include the inner tensors.


def split_wrapper(wrapper: Tensor) -> WrapperParts:
    """Return a wrapper tensor's parts. The inner tensors are not copied."""
    return WrapperParts(
        shape=tuple(wrapper.shape),
        strides=wrapper.stride(),
        offset=int(wrapper.storage_offset()),
        dtype=wrapper.dtype,
        requires_grad=wrapper.requires_grad and wrapper.is_leaf,
        attributes=objects.attributes_of(wrapper),
    )


def build_wrapper(cls: Any, parts: WrapperParts) -> Tensor:
    """Undo `split_wrapper`. The result is on the device of its inner tensors, some of which may stay on the CPU."""
    device = torch.device("cpu")
    for tensor in plain_tensors(parts["attributes"]):
        if not tensor.is_cpu:
            device = tensor.device
    wrapper = make_wrapper_tensor(
        cls,
        parts["shape"],
        strides=parts["strides"],
        storage_offset=parts["offset"],
        dtype=parts["dtype"],
        device=device,
        requires_grad=parts["requires_grad"],
    )
    objects.change_attributes(wrapper, parts["attributes"])
    return wrapper
