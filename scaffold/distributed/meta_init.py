"""`distributed.meta_init`: building a model that no single process could hold.

On torch's meta device a constructor's own initialization would be lost, and with it any buffer that it computes.
So every rank runs the constructor for real, but keeps only its slice of each large tensor that is not in use at
that moment. The model gets the very weights that it would have had without this.
"""

import ctypes
import platform
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from scaffold.distributed.world import rank, world_size
from scaffold.nested.tree import leaves

SMALLEST_SLICED = 2**16  # bytes
M_MMAP_THRESHOLD = -3  # glibc's option for the size from which freed memory goes back to the system at once
# These read no values, so they need no gathering.
SHAPE_QUERIES = {
    "shape",
    "ndim",
    "dtype",
    "device",
    "requires_grad",
    "grad_fn",
    "is_leaf",
    "is_meta",
    "size",
    "dim",
    "numel",
}


class _Slice(NamedTuple):
    own_bytes: Tensor
    whole_size: int


class SlicedTensors(TorchFunctionMode):
    """Within its `with` block, only the tensors of the latest operation are whole. All ranks must do the same there."""

    def __init__(self) -> None:
        super().__init__()
        self.slices: weakref.WeakKeyDictionary[UntypedStorage, _Slice] = weakref.WeakKeyDictionary()
        self.whole: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        if platform.libc_ver()[0] == "glibc":  # Left to itself, it keeps the memory of freed tensors up to 32 MB.
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2 * SMALLEST_SLICED)

    def __torch_function__(self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if (function.__self__.__name__ if name == "__get__" else name) in SHAPE_QUERIES:  # type: ignore[attr-defined]
            return function(*args, **(kwargs or {}))
        self._gather(leaves((args, kwargs)).values())
        result = function(*args, **(kwargs or {}))
        if in_use := {storage for storage in _storages(leaves((args, kwargs, result)).values()) if _is_large(storage)}:
            for storage in set(self.whole) - in_use:
                self._slice(storage)
            self.whole = weakref.WeakSet(in_use)
        return result

    def gather_module(self, module: nn.Module) -> None:
        """After the block: make a module's own tensors whole again, so that it can be sharded."""
        self._gather([*module.parameters(), *module.buffers()])

    def gather_rest(self) -> None:
        """After the block: make all that is still sliced whole, such as tensors in plain attributes."""
        for storage in list(self.slices):
            self._unslice(storage)

    def _gather(self, values: Iterable[Any]) -> None:
        for storage in _storages(values):
            if storage in self.slices:
                self._unslice(storage)

    def _slice(self, storage: UntypedStorage) -> None:
        if not storage.resizable():  # NumPy has been given its memory.
            return
        own_bytes = torch.zeros(-(-storage.nbytes() // world_size()), dtype=torch.uint8)
        part = _as_bytes(storage)[rank() * len(own_bytes) :][: len(own_bytes)]
        own_bytes[: len(part)] = part
        self.slices[storage] = _Slice(own_bytes, storage.nbytes())
        storage.resize_(0)

    def _unslice(self, storage: UntypedStorage) -> None:
        own_bytes, whole_size = self.slices.pop(storage)
        storage.resize_(whole_size)
        for sender, part in enumerate(_as_bytes(storage).split(len(own_bytes))):
            if sender == rank():
                part.copy_(own_bytes[: len(part)])
            dist.broadcast(part, sender)


def _storages(values: Iterable[Any]) -> list[UntypedStorage]:
    tensors = [value for value in values if type(value) in (Tensor, nn.Parameter)]
    return [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided]


def _is_large(storage: UntypedStorage) -> bool:
    return storage.nbytes() >= SMALLEST_SLICED


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)
