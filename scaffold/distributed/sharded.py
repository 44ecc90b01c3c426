"""FSDP"""

import ctypes
import platform
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.overrides import TorchFunctionMode

from scaffold.distributed.collectives import all_reduce_max, rank, world_size
from scaffold.errors import Mistake
from scaffold.nested.tree import leaves

CAN_REDUCE_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")  # Older versions of torch cannot.
NOTHING = -1  # what a rank needs that has finished its own calls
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


def no_gradient(name: str) -> Mistake:
    """The error for a parameter that got no gradient, where that is not allowed."""
    return Mistake(f"{name} got no gradient; freeze it, or set distributed.unused_parameters=true.")


class ShardedUsage:
    """Under FSDP, notes which parameters each rank's backward reaches.

    Left alone, FSDP reduces whichever gradients a rank has, and so mixes them up if the ranks have different ones.
    """

    def __init__(self, module: Any, parameters: dict[str, nn.Parameter], allow_unused: bool) -> None:
        self.parameters = parameters
        self.allow_unused = allow_unused
        self.used: set[str] = set()
        self.hooks = []
        self._watched: set[str] = set()
        if CAN_REDUCE_UNUSED:
            module.set_reduce_scatter_unused_params(True)
        for prefix, unit in module.named_modules():
            if isinstance(unit, FSDPModule):  # FSDP's own hook comes first, so this one sees the whole parameters.
                self.hooks.append(unit.register_forward_pre_hook(partial(self._watch, prefix)))  # type: ignore[attr-defined]

    def finish(self, has_samples: bool) -> None:
        """After a step's last backward: drop the zero gradients of what no rank has used. Every rank must call it."""
        used = [has_samples and name in self.used for name in self.parameters]
        missed = [has_samples and name not in self.used for name in self.parameters]
        self.used = set()
        anywhere = all_reduce_max(*used, *missed)
        for place, (name, parameter) in enumerate(self.parameters.items()):
            if not anywhere[place]:
                parameter.grad = None
            elif anywhere[len(used) + place] and not self.allow_unused:
                raise no_gradient(name)
            elif anywhere[len(used) + place] and not CAN_REDUCE_UNUSED:
                raise Mistake(f"{name} got no gradient on some ranks, which FSDP allows only in a newer torch.")

    def _watch(self, prefix: str, unit: nn.Module, _inputs: Any) -> None:
        if len(self._watched) == len(self.parameters):
            return
        for name, whole in unit.named_parameters(prefix):
            is_gathered = name in self.parameters and whole is not self.parameters[name]
            if is_gathered and name not in self._watched and whole.requires_grad:
                self._watched.add(name)
                self.hooks.append(whole.register_post_accumulate_grad_hook(partial(self._note_use, name)))

    def _note_use(self, name: str, _parameter: Any) -> None:
        self.used.add(name)


class OnDemandGatherer:
    """Gathers the units of one sharded module. Every rank makes the same calls of its methods."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.is_active = False
        # The last of those asked for is served first. A rank may wait for an inner unit while it holds the outer
        # one, so inner units come last. Earlier ones come after later ones, so that ranks which lag catch up.
        named = [(name, unit) for name, unit in root.named_modules() if isinstance(unit, FSDPModule) and name]
        named.reverse()
        self.units: list[Any] = [unit for _, unit in sorted(named, key=lambda item: item[0].count("."))]
        root.gather_root = lambda: None
        register_fsdp_forward_method(root, "gather_root")

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within the block, any method of the module works without gradients, as often as each rank likes."""
        if self.is_active:
            yield
            return
        with ExitStack() as hooks:
            for number, unit in enumerate(self.units):
                hooks.enter_context(unit.register_forward_pre_hook(partial(self._wait_for, number), prepend=True))
            self.root.set_reshard_after_forward(False, recurse=False)
            self.root.gather_root()  # What is in no block stays whole, since any method may use it.
            self.is_active = True
            try:
                yield
                self.serve_other_ranks()
            finally:
                self.is_active = False
                self.root.set_reshard_after_forward(True, recurse=False)
                self.root.reshard()

    def serve_other_ranks(self) -> None:
        """Join in the gathers of the other ranks, until they have all come here too."""
        self._wait_for(NOTHING)

    def _wait_for(self, wanted: int, *_hook_arguments: Any) -> None:
        while (served := all_reduce_max(wanted)[0]) != wanted:
            self.units[served].unshard()
            self.units[served].reshard()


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
