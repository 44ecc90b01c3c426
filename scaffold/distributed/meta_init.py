"""Constructs a model that is too large for one process's memory, for `distributed.meta_init`.

On torch's meta device, a constructor's own initialization would be lost, along with any buffer that it computes. So
every rank runs the constructor on real tensors, but keeps only its slice of each large tensor that is not in use at
that moment. The model gets exactly the weights that it would have had without `meta_init`.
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

from scaffold.distributed.collectives import rank, world_size
from scaffold.nested.tree import leaves

MIN_SLICED_BYTES = 2**16
M_MMAP_THRESHOLD = -3  # glibc's option for the size above which freed memory goes back to the system at once
# These attributes and methods read no values of a tensor, so they work while it is sliced.
METADATA_QUERIES = {
    *("shape", "ndim", "size", "dim", "numel", "dtype", "device"),
    *("requires_grad", "grad_fn", "is_leaf", "is_meta"),
}


class _Slice(NamedTuple):
    """This rank's part of a storage."""

    own_bytes: Tensor
    whole_size: int  # bytes


class SlicedTensors(TorchFunctionMode):
    """A context that slices large tensors, except the latest operation's. All ranks must run the same code in it."""

    def __init__(self) -> None:
        super().__init__()
        self.slices: weakref.WeakKeyDictionary[UntypedStorage, _Slice] = weakref.WeakKeyDictionary()
        self.whole: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        if platform.libc_ver()[0] == "glibc":  # By default, glibc keeps the memory of freed tensors of up to 32 MB.
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2 * MIN_SLICED_BYTES)

    def __torch_function__(self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _name_of(function) in METADATA_QUERIES:
            return function(*args, **kwargs)
        self._gather(leaves((args, kwargs)).values())
        result = function(*args, **kwargs)
        storages = _storages(leaves((args, kwargs, result)).values())
        in_use = set(filter(_is_large, storages))
        if in_use:
            for storage in set(self.whole) - in_use:
                self._slice(storage)
            self.whole = weakref.WeakSet(in_use)
        return result

    def gather_module(self, module: nn.Module) -> None:
        """Make a module's parameters and buffers whole, so that it can be sharded. Call it after the context."""
        self._gather([*module.parameters(), *module.buffers()])

    def gather_rest(self) -> None:
        """Make all remaining tensors whole, such as those in plain attributes. Call it after the context."""
        for storage in list(self.slices):
            self._unslice(storage)

    def _gather(self, values: Iterable[Any]) -> None:
        for storage in _storages(values):
            if storage in self.slices:
                self._unslice(storage)

    def _slice(self, storage: UntypedStorage) -> None:
        """Copy this rank's slice out of a storage, and free the storage."""
        if not storage.resizable():  # A NumPy array shares its memory.
            return
        whole_size = storage.nbytes()
        slice_size = (whole_size + world_size() - 1) // world_size()
        start = rank() * slice_size
        part = _as_bytes(storage)[start : start + slice_size]  # The last rank's part may be shorter.
        own_bytes = torch.zeros(slice_size, dtype=torch.uint8)
        own_bytes[: len(part)] = part
        self.slices[storage] = _Slice(own_bytes, whole_size)
        storage.resize_(0)

    def _unslice(self, storage: UntypedStorage) -> None:
        """Refill a storage from all ranks' slices."""
        own_bytes, whole_size = self.slices.pop(storage)
        storage.resize_(whole_size)
        parts = _as_bytes(storage).split(len(own_bytes))
        for sender, part in enumerate(parts):
            if sender == rank():
                part.copy_(own_bytes[: len(part)])
            dist.broadcast(part, sender)


def _name_of(function: Any) -> str:
    """Return the name of a torch function, or of the tensor attribute that `function` reads."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return function.__self__.__name__
    return name


def _storages(values: Iterable[Any]) -> list[UntypedStorage]:
    """Return the storages of the plain, dense CPU tensors among `values`."""
    storages = []
    for value in values:
        is_plain = type(value) in (Tensor, nn.Parameter)
        if is_plain and value.is_cpu and value.layout == torch.strided:
            storages.append(value.untyped_storage())
    return storages


def _is_large(storage: UntypedStorage) -> bool:
    return storage.nbytes() >= MIN_SLICED_BYTES


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)
