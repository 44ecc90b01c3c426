"""`distributed=fsdp`: each rank holds a part of every parameter, through torch's FSDP2.

Nothing else in the library asks whether that is so, but for checkpoints, which store each rank's part.
"""

import ctypes
import functools
import platform
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.overrides import TorchFunctionMode

from scaffold.base.markers import Handle
from scaffold.base.torch_adapter import refresh_fsdp_dtypes
from scaffold.distributed.collectives import all_reduce_max, rank, world_size
from scaffold.distributed.layout import Layout, make_contiguous
from scaffold.distributed.replicated import (
    Alone,
    Passes,
    Replicated,
    filler_passes,
    no_gradient,
    refuse_sparse_gradients,
)
from scaffold.errors import Mistake
from scaffold.nested.tree import leaves

CAN_REDUCE_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")  # Older versions of torch cannot.
NOTHING = -1  # what a rank needs that has finished its own calls
SMALLEST_SLICED = 2**16  # bytes
M_MMAP_THRESHOLD = -3  # glibc's option for the size from which freed memory goes back to the system at once
# These read no values, so they need no gathering.
SHAPE_QUERIES = {
    *("shape", "ndim", "size", "dim", "numel", "dtype", "device"),
    *("requires_grad", "grad_fn", "is_leaf", "is_meta"),
}
# On a CPU these refuse float32 input beside bf16 weights, and autocast does not step in as it does on CUDA.
NORMS_OF_ONE_DTYPE = nn.LayerNorm | nn.GroupNorm | nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d


class ShardedLayout(Layout):
    """The parameters of each block, and those outside any, are gathered together when they are needed."""

    needs_process_group: ClassVar[bool] = True
    is_sharded: ClassVar[bool] = True

    def mesh(self, device: torch.device) -> DeviceMesh:
        """All ranks in a row or, with `shard_size`, a row for each copy of the model."""
        copies = world_size() // (self.shard_size or world_size())
        return _device_mesh(device.type, copies, self.timeout, dist.group.WORLD)

    def build(self, make_model: Callable[[], nn.Module], device: torch.device, dtype: torch.dtype | None) -> nn.Module:
        if not self.meta_init:
            return super().build(make_model, device, dtype)
        with _SlicedTensors() as sliced:
            model = make_model()
        self._check(model, device)
        self._shard(model, device, dtype, before_each_unit=sliced.gather_module)
        sliced.gather_rest()
        return model

    def place(self, module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
        """The parameters are gathered as `dtype`."""
        if not isinstance(module, FSDPModule):  # With `meta_init`, building the model has sharded it.
            self._shard(module, device, dtype, before_each_unit=lambda unit: None)

    def strategy_for(self, module: nn.Module, device: torch.device, exact: bool) -> Alone:
        return Sharded(module, device, exact, self.unused_parameters)

    def _shard(
        self, module: nn.Module, device: torch.device, dtype: Any, before_each_unit: Callable[[nn.Module], None]
    ) -> None:
        self._wrap_layers(module)
        for unit, policy in self._units_of(module, dtype):
            before_each_unit(unit)
            make_contiguous(unit)  # FSDP refuses channels-last weights.
            fully_shard(unit, mesh=self.mesh(device), reshard_after_forward=True, mp_policy=policy)
        if dtype == torch.bfloat16 and device.type == "cpu":
            for norm in module.modules():
                if isinstance(norm, NORMS_OF_ONE_DTYPE) and norm.weight is not None:
                    norm.register_forward_pre_hook(_input_in_weights_dtype)

    def _units_of(self, module: nn.Module, dtype: torch.dtype | None) -> list[tuple[nn.Module, MixedPrecisionPolicy]]:
        """The modules whose parameters are gathered together, inner ones first, each with its precision."""
        blocks = self.blocks_of(module)
        if self.meta_init and not blocks and isinstance(module, nn.Sequential):
            blocks = [layer for layer in module if list(layer.parameters())]
        if dtype != torch.bfloat16:
            return [(unit, MixedPrecisionPolicy()) for unit in (*reversed(blocks), module)]
        # A norm with running statistics needs weights of their dtype, which stays float32.
        norms = [inner for inner in module.modules() if getattr(inner, "running_mean", None) is not None]
        # Inputs are left to autocast, as under DDP: a time step or a rotary table must not be rounded.
        mixed = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        others = [unit for unit in (*reversed(blocks), module) if unit not in norms]
        return [(norm, MixedPrecisionPolicy()) for norm in norms] + [(unit, mixed) for unit in others]


class Sharded(Replicated):
    """FSDP reduces the gradients in each backward pass. Only the buffers are replicated."""

    def __init__(self, module: nn.Module, device: torch.device, exact: bool, allow_unused: bool) -> None:
        super().__init__(module, device, exact, allow_unused)
        self.gatherer = _OnDemandGatherer(module)

    def follow_freezing(self) -> None:
        Alone.follow_freezing(self)
        refresh_fsdp_dtypes(self.module)
        if world_size() > 1:
            refuse_sparse_gradients(self.module)
            self.usage = _Usage(self.module, self.trainable, self.allow_unused)
            self.hooks = self.usage.hooks

    def compute_gradients(self, passes: Passes) -> None:
        if world_size() == 1:
            Alone.compute_gradients(self, passes)
            return
        self._take_gradients()
        fillers = filler_passes(passes, self.device)
        for micro in passes.micros:
            passes.backward(passes.forward(micro))
        for micro in fillers:
            passes.backward(passes.forward(micro, counts=False), counts=False)
        self.usage.finish(has_samples=bool(passes.micros))
        # FSDP averages the gradients over the ranks instead of summing them, so the count is averaged too.
        count = torch.ones((), device=self.device) * passes.count / world_size()
        dist.all_reduce(count)
        self._rescale(self._local_gradients(), count, passes)

    def average_after_backward(self, when: Callable[[], bool] | None) -> None:
        """FSDP does so anyway."""

    def average_unless_done(self) -> None:
        """FSDP has done so."""

    def evaluating(self) -> AbstractContextManager[None]:
        return self.gatherer.active()

    def end_evaluation_pass(self) -> None:
        self.gatherer.serve_other_ranks()


class _Usage(Handle):
    """Notes which parameters each rank's backward reaches.

    Left alone, FSDP reduces whichever gradients a rank has, and so mixes them up if the ranks have different ones.
    """

    def __init__(self, module: Any, parameters: dict[str, nn.Parameter], allow_unused: bool) -> None:
        self.parameters = parameters
        self.allow_unused = allow_unused
        self.used: set[str] = set()
        self.hooks: list[Any] = []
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


class _OnDemandGatherer(Handle):
    """Evaluating when the ranks call the model in different ways, as they do in `generate()`.

    FSDP gathers a unit's parameters in a collective, and counts on all ranks to reach the same units in the same order.
    Here each rank says which unit it needs next, and all ranks gather it together, whether they need it or not.
    """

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
        self._wait_for(NOTHING)

    def _wait_for(self, wanted: int, *_hook_arguments: Any) -> None:
        while (served := all_reduce_max(wanted)[0]) != wanted:
            self.units[served].unshard()
            self.units[served].reshard()


class _Slice(NamedTuple):
    own_bytes: Tensor
    whole_size: int


class _SlicedTensors(TorchFunctionMode):
    """`meta_init`: within its block, only the tensors of the latest operation are whole. All ranks do the same there.

    On torch's meta device a constructor's own initialization would be lost, and with it any buffer that it computes.
    So every rank runs the constructor for real, but keeps only its slice of each large tensor that is not in use at
    that moment. The model gets the very weights that it would have had without this.
    """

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


@functools.lru_cache(maxsize=1)
def _device_mesh(device_type: str, copies: int, timeout: float, _of_group: Any) -> DeviceMesh:
    """It is kept, because each mesh of two dimensions makes process groups of its own."""
    if copies == 1:
        return init_device_mesh(device_type, (world_size(),))
    ranks = torch.arange(world_size()).view(copies, -1)
    groups = [  # `init_device_mesh` would give them torch's default timeout.
        dist.new_subgroups_by_enumeration(lines.tolist(), timedelta(seconds=timeout))[0] for lines in (ranks.T, ranks)
    ]
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=("replicate", "shard"))


def _input_in_weights_dtype(norm: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(tensor.to(norm.weight.dtype) for tensor in inputs[:1]) + inputs[1:]
