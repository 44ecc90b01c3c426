"""Copies a state into reusable CPU memory, so that training can continue while the copy is being written."""

import copy
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from scaffold.distributed.collectives import local_part
from scaffold.nested.tree import KeyPath, leaves, map_with_path

StateT = TypeVar("StateT")


class BufferKey(NamedTuple):
    """A buffer is reused for the tensor at the same path, as long as its shape and dtype stay the same."""

    path: KeyPath
    shape: torch.Size
    dtype: torch.dtype


class SaveBuffers:
    """The CPU tensors that every save reuses."""

    def __init__(self) -> None:
        self.tensors: dict[BufferKey, Tensor] = {}

    def allocate(self, tensors: dict[KeyPath, Tensor]) -> None:
        """Create the buffers for these tensors ahead of the first save."""
        for path, tensor in tensors.items():
            buffer = _new_buffer(tensor)
            buffer.zero_()  # The operating system maps the pages only when they are first written.
            self.tensors[BufferKey(path, tensor.shape, tensor.dtype)] = buffer

    def copy(self, state: StateT) -> StateT:
        """Return a deep copy of the state, which stays valid until the next call."""
        reusable = self.tensors
        self.tensors = {}
        copies: dict[Hashable, Tensor] = {}  # by `_view_identity`, so that tied weights are written once

        def copy_leaf(path: KeyPath, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return copy.deepcopy(leaf)
            if leaf.layout != torch.strided:
                return leaf.detach().to("cpu", copy=True)
            view = _view_identity(leaf)
            if view not in copies:
                key = BufferKey(path, leaf.shape, leaf.dtype)
                buffer = reusable.pop(key, None)
                if buffer is None:
                    buffer = _new_buffer(leaf)
                local_part(buffer).copy_(local_part(leaf), non_blocking=leaf.is_cuda)
                self.tensors[key] = buffer
                copies[view] = buffer
            return copies[view]

        with torch.no_grad():
            copied = map_with_path(copy_leaf, state)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return copied


def distinct_tensors(state: Any) -> dict[KeyPath, Tensor]:
    """Return the plain tensors of a state by path. Tied tensors are listed once, under their first path."""
    seen = set()
    tensors = {}
    for path, leaf in leaves(state).items():
        is_plain = type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_quantized
        if is_plain and _view_identity(leaf) not in seen:
            seen.add(_view_identity(leaf))
            tensors[path] = leaf
    return tensors


def _view_identity(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tensors that are the same view of the same memory."""
    if isinstance(tensor, DTensor):  # A rank's shard may be empty, and then has no address of its own.
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _new_buffer(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        return tensor.detach().to("cpu", copy=True)
    if not tensor.is_cuda:
        return torch.empty_like(tensor, device="cpu")
    with torch.cuda.device(tensor.device):  # A new thread's current device is GPU 0, which pinning would initialize.
        return torch.empty_like(tensor, device="cpu", pin_memory=True)
