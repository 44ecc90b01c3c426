"""Puts a module on the processes. `Layout` gives each a full copy, and `ShardedLayout` gives each a shard."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from scaffold.base.markers import Handle
from scaffold.distributed.buckets import broadcast_tensors
from scaffold.distributed.collectives import world_size
from scaffold.distributed.replicated import Alone, Replicated
from scaffold.errors import Mistake, comma_list

BATCH_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
Buffers = dict[tuple[nn.Module, str], Tensor]  # keyed by the module that holds the buffer, and its name there


@dataclass(frozen=True)
class Layout(Handle):
    """Gives each process a full copy of a module. The fields are the keys of `conf/distributed` that affect modules."""

    blocks: Sequence[str] = ()
    activation_checkpointing: bool = False
    sync_batchnorm: bool = False
    unused_parameters: bool = False
    shard_size: int | None = None
    meta_init: bool = False
    timeout: float = 1800  # seconds

    needs_process_group: ClassVar[bool] = False  # whether even a single process needs one
    is_sharded: ClassVar[bool] = False  # whether each rank writes and reads its own part of a checkpoint

    def mesh(self, device: torch.device) -> DeviceMesh | None:
        """Return the mesh over which tensors are sharded, or None if they are not."""
        return None

    def build(self, make_model: Callable[[], nn.Module], device: torch.device, dtype: torch.dtype | None) -> nn.Module:
        """Construct the model, and raise if this layout's settings do not fit it."""
        model = make_model()
        self._check(model, device)
        return model

    def place(self, module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
        """Move `module` to `device` and give it rank 0's weights. It keeps its type, its methods and its keys."""
        self._wrap_layers(module)
        move_module(module, device)
        if world_size() > 1:
            broadcast_tensors([*module.parameters(), *module.buffers()])

    def strategy_for(self, module: nn.Module, device: torch.device, exact: bool) -> Alone:
        """Return the strategy that computes the gradients of a module that `place` has prepared."""
        if world_size() == 1:
            return Alone(module, device, exact, self.unused_parameters)
        return Replicated(module, device, exact, self.unused_parameters)

    def blocks_of(self, module: nn.Module) -> list[nn.Module]:
        """Return the submodules whose classes `blocks` names. If it is empty, return the items of all ModuleLists."""
        submodules = list(module.modules())[1:]
        if self.blocks:
            return [submodule for submodule in submodules if type(submodule).__name__ in self.blocks]
        items: list[nn.Module] = []
        for submodule in submodules:
            if isinstance(submodule, nn.ModuleList):
                items.extend(submodule)
        return [item for item in items if not isinstance(item, nn.ModuleList | nn.ModuleDict)]

    def _check(self, model: nn.Module, device: torch.device) -> None:
        if self.sync_batchnorm and world_size() > 1 and device.type != "cuda":
            raise Mistake("distributed.sync_batchnorm works only on CUDA.")
        classes = {type(module).__name__ for module in model.modules()}
        choices = comma_list(sorted(classes), 20)
        absent = set(self.blocks) - classes
        if absent:
            raise Mistake(f"distributed.blocks names {comma_list(absent)}, but the model has {choices}.")
        if self.activation_checkpointing and not self.blocks_of(model):
            raise Mistake(f"Activation checkpointing needs distributed.blocks, from {choices}.")

    def _wrap_layers(self, module: nn.Module) -> None:
        """Apply SyncBatchNorm and activation checkpointing, in place."""
        if self.sync_batchnorm and world_size() > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(module)
        if self.activation_checkpointing:
            for block in self.blocks_of(module):
                block.forward = functools.partial(_checkpointed, block, block.forward)


def move_module(module: nn.Module, device: torch.device) -> None:
    """Move a module to a device, in a memory format for which that device's kernels are correct."""
    if device.type == "mps":  # BatchNorm's backward is wrong there for channels-last input: pytorch issue 175189.
        make_contiguous(module)
        for submodule in module.modules():
            if isinstance(submodule, BATCH_NORMS):
                submodule.register_forward_pre_hook(_contiguous_input)
    module.to(device)


def make_contiguous(module: nn.Module) -> None:
    """Make a module's dense parameters contiguous, in place."""
    for parameter in module.parameters():
        if isinstance(parameter, DTensor) or nn.parameter.is_lazy(parameter) or parameter.is_sparse:
            continue
        parameter.data = parameter.data.contiguous()


def _contiguous_input(_norm: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(tensor.contiguous() for tensor in inputs)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a block's `forward` with activation checkpointing, so that its rerun during backward changes no state."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    args = tuple(map(_without_cache, args))
    kwargs = {name: _without_cache(value) for name, value in kwargs.items()}
    forward = functools.partial(forward, **kwargs)
    if torch.compiler.is_compiling():  # A compiled backward does not repeat side effects.
        return checkpoint(forward, *args, use_reentrant=False)

    # The rerun works on copies of the buffers as they are now, so that BatchNorm counts the batch only once.
    copies = _copy_buffers(block)

    def forward_and_rerun_contexts() -> tuple[AbstractContextManager, AbstractContextManager]:
        return nullcontext(), _using_buffers(copies)

    return checkpoint(forward, *args, use_reentrant=False, context_fn=forward_and_rerun_contexts)


def _without_cache(value: Any) -> Any:
    """Replace the key-value cache that transformers passes to a block by None, since a rerun would append to it."""
    if not _is_transformers_cache(value):
        return value
    if value.get_seq_length():
        raise Mistake("Activation checkpointing cannot recompute a block that is given past keys and values.")
    return None


def _is_transformers_cache(value: Any) -> bool:
    classes = type(value).__mro__
    return any(cls.__name__ == "Cache" and cls.__module__.startswith("transformers.") for cls in classes)


def _copy_buffers(block: nn.Module) -> Buffers:
    copies = {}
    for owner in block.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            copies[owner, name] = buffer.clone()
    return copies


@contextmanager
def _using_buffers(buffers: Buffers) -> Iterator[None]:
    """Give the modules these buffers within the block, and their own again after it."""
    originals = {}
    try:
        for (owner, name), buffer in buffers.items():
            originals[owner, name] = getattr(owner, name)
            setattr(owner, name, buffer)
        yield
    finally:
        for (owner, name), buffer in originals.items():
            setattr(owner, name, buffer)
