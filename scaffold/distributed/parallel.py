"""How a module is laid out over the processes: a copy on each, or sharded with FSDP2."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint

from scaffold.distributed.gradients import broadcast_tensors
from scaffold.distributed.world import world_size
from scaffold.errors import Mistake, listed


@dataclass(frozen=True)
class Parallel:
    """The keys of `conf/distributed` that concern a module."""

    strategy: str = "ddp"
    blocks: Sequence[str] = ()
    activation_checkpointing: bool = False
    sync_batchnorm: bool = False
    unused_parameters: bool = False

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

    def place(self, module: nn.Module, device: torch.device) -> None:
        """Put `module` on `device`, in place, so that it keeps its type, its methods and its keys."""
        if self.sync_batchnorm and world_size() > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(module)
        blocks = self.blocks_of(module)
        if self.activation_checkpointing:
            for block in blocks:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        if self.sharded:
            for unit in (*reversed(blocks), module):
                fully_shard(unit, mesh=device_mesh(device), reshard_after_forward=True)
            return
        module.to(device)
        if world_size() > 1:
            broadcast_tensors([*module.parameters(), *module.buffers()])


def device_mesh(device: torch.device) -> DeviceMesh:
    """The mesh over which FSDP shards: all ranks, in one dimension."""
    return init_device_mesh(device.type, (world_size(),))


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
