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

from scaffold.distributed.gradients import copy_from_main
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
        return self.strategy == "fsdp"

    def blocks_of(self, module: nn.Module) -> list[nn.Module]:
        """The submodules of the classes that `blocks` names, or else the items of its ModuleLists."""
        inside = list(module.modules())[1:]
        if self.blocks:
            return [each for each in inside if type(each).__name__ in self.blocks]
        lists = [each for each in inside if isinstance(each, nn.ModuleList)]
        return [item for each in lists for item in each if not isinstance(item, nn.ModuleList | nn.ModuleDict)]

    def check(self, model: nn.Module, device: torch.device) -> None:
        if self.sync_batchnorm and world_size() > 1 and device.type != "cuda":
            raise Mistake("distributed.sync_batchnorm works only on CUDA.")
        classes = sorted({type(each).__name__ for each in model.modules()})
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
                fully_shard(unit, mesh=mesh(device), reshard_after_forward=True)
            return
        module.to(device)
        if world_size() > 1:
            copy_from_main([*module.parameters(), *module.buffers()])


def mesh(device: torch.device) -> DeviceMesh:
    return init_device_mesh(device.type, (world_size(),))


def shard_like(value: Any, reference: Any) -> Any:
    """Cut a whole tensor as `reference` is cut. Anything else passes through."""
    if isinstance(reference, DTensor) and type(value) is Tensor and value.shape == reference.shape:
        return distribute_tensor(value, reference.device_mesh, reference.placements, src_data_rank=None)
    return value


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """A tensor put together from its parts. Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
