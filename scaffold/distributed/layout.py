"""How a module is laid out over the processes: a copy on each, or sharded with FSDP2."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint

from scaffold.distributed.collectives import world_size
from scaffold.distributed.replicated import broadcast_tensors
from scaffold.errors import Mistake, listed

BATCH_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
# On a CPU these refuse float32 input beside bf16 weights, and autocast does not step in as it does on CUDA.
NORMS_OF_ONE_DTYPE = nn.LayerNorm | nn.GroupNorm | nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d
Buffers = dict[tuple[nn.Module, str], Tensor]  # by the module that holds each, and its name there


@dataclass(frozen=True)
class Parallel:
    """The keys of `conf/distributed` that concern a module."""

    strategy: str = "ddp"
    blocks: Sequence[str] = ()
    activation_checkpointing: bool = False
    sync_batchnorm: bool = False
    unused_parameters: bool = False
    shard_size: int | None = None
    meta_init: bool = False
    timeout: float = 1800  # seconds

    @property
    def sharded(self) -> bool:
        """Whether each rank holds only a part of the parameters."""
        return self.strategy == "fsdp"

    def blocks_of(self, module: nn.Module) -> list[nn.Module]:
        """The submodules of the classes that `blocks` names, or else the items of its ModuleLists."""
        submodules = list(module.modules())[1:]
        if self.blocks:
            return [submodule for submodule in submodules if type(submodule).__name__ in self.blocks]
        items = [item for submodule in submodules if isinstance(submodule, nn.ModuleList) for item in submodule]
        return [item for item in items if not isinstance(item, nn.ModuleList | nn.ModuleDict)]

    def check(self, model: nn.Module, device: torch.device) -> None:
        """Raise a Mistake if these settings do not fit the model or the device."""
        if self.sync_batchnorm and world_size() > 1 and device.type != "cuda":
            raise Mistake("distributed.sync_batchnorm works only on CUDA.")
        classes = sorted({type(module).__name__ for module in model.modules()})
        if absent := set(self.blocks) - set(classes):
            raise Mistake(f"distributed.blocks names {listed(absent)}, but the model has {listed(classes, 20)}.")
        if self.activation_checkpointing and not self.blocks_of(model):
            raise Mistake(f"Activation checkpointing needs distributed.blocks, from {listed(classes, 20)}.")

    def mesh(self, device: torch.device) -> DeviceMesh:
        """The ranks over which FSDP shards: all in a row or, with `shard_size`, a row for each copy of the model."""
        copies = world_size() // (self.shard_size or world_size())
        return _device_mesh(device.type, copies, self.timeout, dist.group.WORLD)

    def place(
        self,
        module: nn.Module,
        device: torch.device,
        dtype: torch.dtype | None = None,
        before_sharding: Callable[[nn.Module], None] = lambda unit: None,
    ) -> None:
        """Put `module` on `device`, in place, so that it keeps its type, its methods and its keys.

        FSDP gathers the parameters as `dtype`.
        """
        if isinstance(module, FSDPModule):  # `meta_init` has placed it already.
            return
        if self.sync_batchnorm and world_size() > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(module)
        if self.activation_checkpointing:
            for block in self.blocks_of(module):
                recompute_in_backward(block)
        if not self.sharded:
            move_module(module, device)
            if world_size() > 1:
                broadcast_tensors([*module.parameters(), *module.buffers()])
            return
        for unit, policy in self._units_of(module, dtype):
            before_sharding(unit)
            _make_contiguous(unit)  # FSDP refuses channels-last weights.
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


def move_module(module: nn.Module, device: torch.device) -> None:
    """Put a module on a device, in a layout for which that device's kernels are right."""
    if device.type == "mps":  # BatchNorm's backward is wrong there for channels-last input: pytorch issue 175189.
        _make_contiguous(module)
        for norm in module.modules():
            if isinstance(norm, BATCH_NORMS):
                norm.register_forward_pre_hook(_contiguous_input)
    module.to(device)


def _make_contiguous(module: nn.Module) -> None:
    for parameter in module.parameters():
        if not (isinstance(parameter, DTensor) or nn.parameter.is_lazy(parameter) or parameter.is_sparse):
            parameter.data = parameter.data.contiguous()


def _contiguous_input(_norm: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(tensor.contiguous() for tensor in inputs)


def _input_in_weights_dtype(norm: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(tensor.to(norm.weight.dtype) for tensor in inputs[:1]) + inputs[1:]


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


def shard_like(value: Any, reference: Any) -> Any:
    """This rank's shard of a whole tensor, if `reference` is sharded. Anything else passes through."""
    if isinstance(reference, DTensor) and type(value) is Tensor and value.shape == reference.shape:
        return distribute_tensor(value, reference.device_mesh, reference.placements, src_data_rank=None)
    return value


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """A tensor put together from its parts. Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def recompute_in_backward(block: nn.Module) -> None:
    """Have a block keep only its inputs for backward, in place."""
    block.forward = functools.partial(_checkpointed, block, block.forward)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    args = tuple(map(_without_cache, args))
    forward = functools.partial(forward, **{name: _without_cache(value) for name, value in kwargs.items()})
    if torch.compiler.is_compiling():  # A compiled backward repeats no side effect.
        return checkpoint(forward, *args, use_reentrant=False)
    # The second pass works on copies of the buffers as they are now, so BatchNorm counts the batch only once.
    copies = {place: buffer.clone() for place, buffer in _buffers_of(block).items()}
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), _holding(copies)))


def _without_cache(value: Any) -> Any:
    """transformers passes each block a cache of keys and values, to which a second pass would append again."""
    if not any(
        kind.__name__ == "Cache" and kind.__module__.startswith("transformers.") for kind in type(value).__mro__
    ):
        return value
    if value.get_seq_length():
        raise Mistake("Activation checkpointing cannot recompute a block that is given past keys and values.")
    return None


def _buffers_of(block: nn.Module) -> Buffers:
    return {(owner, name): buffer for owner in block.modules() for name, buffer in owner.named_buffers(recurse=False)}


@contextmanager
def _holding(buffers: Buffers) -> Iterator[None]:
    originals = {(owner, name): getattr(owner, name) for owner, name in buffers}
    try:
        for (owner, name), buffer in buffers.items():
            setattr(owner, name, buffer)
        yield
    finally:
        for (owner, name), buffer in originals.items():
            setattr(owner, name, buffer)
