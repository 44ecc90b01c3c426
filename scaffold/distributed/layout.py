"""How a module is laid out over the processes. `Layout` puts a copy on each, and `sharded.py` has its subclass."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from scaffold.base.markers import Handle
from scaffold.distributed.collectives import world_size
from scaffold.distributed.replicated import Alone, Replicated, broadcast_tensors
from scaffold.errors import Mistake, comma_list

BATCH_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
Buffers = dict[tuple[nn.Module, str], Tensor]  # by the module that holds each, and its name there


@dataclass(frozen=True)
class Layout(Handle):
    """The keys of `conf/distributed` that concern a module. Each process of the world holds a copy of it."""

    blocks: Sequence[str] = ()
    activation_checkpointing: bool = False
    sync_batchnorm: bool = False
    unused_parameters: bool = False
    shard_size: int | None = None
    meta_init: bool = False
    timeout: float = 1800  # seconds

    needs_process_group: ClassVar[bool] = False  # even for one process
    is_sharded: ClassVar[bool] = False  # for checkpoints: whether each rank writes and reads its own part

    def mesh(self, device: torch.device) -> DeviceMesh | None:
        return None

    def build(self, make_model: Callable[[], nn.Module], device: torch.device, dtype: torch.dtype | None) -> nn.Module:
        model = make_model()
        self._check(model, device)
        return model

    def place(self, module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
        """Put `module` on `device`, in place, so that it keeps its type, its methods and its keys."""
        self._wrap_layers(module)
        move_module(module, device)
        if world_size() > 1:
            broadcast_tensors([*module.parameters(), *module.buffers()])

    def strategy_for(self, module: nn.Module, device: torch.device, exact: bool) -> Alone:
        strategy = Alone if world_size() == 1 else Replicated
        return strategy(module, device, exact, self.unused_parameters)

    def blocks_of(self, module: nn.Module) -> list[nn.Module]:
        """The submodules of the classes that `blocks` names, or else the items of its ModuleLists."""
        submodules = list(module.modules())[1:]
        if self.blocks:
            return [submodule for submodule in submodules if type(submodule).__name__ in self.blocks]
        items = [item for submodule in submodules if isinstance(submodule, nn.ModuleList) for item in submodule]
        return [item for item in items if not isinstance(item, nn.ModuleList | nn.ModuleDict)]

    def _check(self, model: nn.Module, device: torch.device) -> None:
        if self.sync_batchnorm and world_size() > 1 and device.type != "cuda":
            raise Mistake("distributed.sync_batchnorm works only on CUDA.")
        classes = sorted({type(module).__name__ for module in model.modules()})
        if absent := set(self.blocks) - set(classes):
            raise Mistake(
                f"distributed.blocks names {comma_list(absent)}, but the model has {comma_list(classes, 20)}."
            )
        if self.activation_checkpointing and not self.blocks_of(model):
            raise Mistake(f"Activation checkpointing needs distributed.blocks, from {comma_list(classes, 20)}.")

    def _wrap_layers(self, module: nn.Module) -> None:
        if self.sync_batchnorm and world_size() > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(module)
        if self.activation_checkpointing:
            for block in self.blocks_of(module):
                block.forward = functools.partial(_checkpointed, block, block.forward)


def move_module(module: nn.Module, device: torch.device) -> None:
    """Put a module on a device, in a layout for which that device's kernels are right."""
    if device.type == "mps":  # BatchNorm's backward is wrong there for channels-last input: pytorch issue 175189.
        make_contiguous(module)
        for norm in module.modules():
            if isinstance(norm, BATCH_NORMS):
                norm.register_forward_pre_hook(_contiguous_input)
    module.to(device)


def make_contiguous(module: nn.Module) -> None:
    for parameter in module.parameters():
        if not (isinstance(parameter, DTensor) or nn.parameter.is_lazy(parameter) or parameter.is_sparse):
            parameter.data = parameter.data.contiguous()


def _contiguous_input(_norm: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(tensor.contiguous() for tensor in inputs)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Activation checkpointing: the block's forward pass runs again in backward, and must then change nothing."""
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
