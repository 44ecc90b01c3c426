"""Implements `distributed=fsdp`, in which each rank holds a shard of every parameter, through torch's FSDP2.

The rest of the library does not check whether FSDP is in use, except for checkpoints, which store each rank's shard.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from scaffold.base.markers import Handle
from scaffold.base.torch_adapter import refresh_fsdp_dtypes
from scaffold.distributed.buckets import no_gradient_error
from scaffold.distributed.collectives import all_reduce_max, world_size
from scaffold.distributed.layout import Layout, make_contiguous
from scaffold.distributed.meta_init import SlicedTensors
from scaffold.distributed.replicated import (
    Alone,
    Passes,
    Replicated,
    check_no_sparse_gradients,
    filler_micros,
    run_fillers,
)
from scaffold.distributed.sharded_evaluation import OnDemandGatherer
from scaffold.errors import Mistake

CAN_REDUCE_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")  # Older versions of torch cannot.
# On a CPU, these raise on float32 input with bf16 weights, and autocast does not convert it as it does on CUDA.
NORMS_OF_ONE_DTYPE = nn.LayerNorm | nn.GroupNorm | nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d


class _Unit(NamedTuple):
    """A module whose parameters FSDP gathers together."""

    module: nn.Module
    precision: MixedPrecisionPolicy


class ShardedLayout(Layout):
    """Shards a module with FSDP. Each block is one unit, and the parameters outside all blocks are another."""

    needs_process_group: ClassVar[bool] = True
    is_sharded: ClassVar[bool] = True

    def mesh(self, device: torch.device) -> DeviceMesh:
        """Return a mesh with all ranks in one row or, with `shard_size`, a row for each copy of the model."""
        copies = world_size() // (self.shard_size or world_size())
        return _device_mesh(device.type, copies, self.timeout, dist.group.WORLD)

    def build(self, make_model: Callable[[], nn.Module], device: torch.device, dtype: torch.dtype | None) -> nn.Module:
        """Construct the model. With `meta_init`, also shard it, so that no rank ever holds all of it."""
        if not self.meta_init:
            return super().build(make_model, device, dtype)
        with SlicedTensors() as sliced:
            model = make_model()
        self._check(model, device)
        self._shard(model, device, dtype, sliced)
        sliced.gather_rest()
        return model

    def place(self, module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
        """Shard `module` in place, unless `build` has. If `dtype` is bfloat16, the parameters are gathered as that."""
        if not isinstance(module, FSDPModule):
            self._shard(module, device, dtype, sliced=None)

    def strategy_for(self, module: nn.Module, device: torch.device, exact: bool) -> Alone:
        return Sharded(module, device, exact, self.unused_parameters)

    def _shard(
        self, module: nn.Module, device: torch.device, dtype: torch.dtype | None, sliced: SlicedTensors | None
    ) -> None:
        self._wrap_layers(module)
        for unit in self._units_of(module, dtype):
            if sliced is not None:
                sliced.gather_module(unit.module)
            make_contiguous(unit.module)  # FSDP raises on channels-last weights.
            fully_shard(unit.module, mesh=self.mesh(device), reshard_after_forward=True, mp_policy=unit.precision)
        if dtype == torch.bfloat16 and device.type == "cpu":
            for submodule in module.modules():
                if isinstance(submodule, NORMS_OF_ONE_DTYPE) and submodule.weight is not None:
                    submodule.register_forward_pre_hook(_input_in_weights_dtype)

    def _units_of(self, module: nn.Module, dtype: torch.dtype | None) -> list[_Unit]:
        """Return the units to shard, with the inner ones first."""
        blocks = self.blocks_of(module)
        if self.meta_init and not blocks and isinstance(module, nn.Sequential):
            blocks = [layer for layer in module if list(layer.parameters())]
        modules = [*reversed(blocks), module]
        unchanged = MixedPrecisionPolicy()
        if dtype != torch.bfloat16:
            return [_Unit(each, unchanged) for each in modules]

        # A norm with running statistics needs weights of the same dtype as those, which stay float32.
        norms = list(filter(_has_running_statistics, module.modules()))
        units = [_Unit(norm, unchanged) for norm in norms]
        # Inputs are left to autocast, as under DDP, because a time step or a rotary table must not be rounded.
        mixed = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for each in modules:
            if each not in norms:
                units.append(_Unit(each, mixed))
        return units


class Sharded(Replicated):
    """The strategy under FSDP, which reduces the gradients in each backward pass. Only the buffers are replicated."""

    def __init__(self, module: nn.Module, device: torch.device, exact: bool, allow_unused: bool) -> None:
        super().__init__(module, device, exact, allow_unused)
        self.gatherer = OnDemandGatherer(module)

    def follow_freezing(self) -> None:
        Alone.follow_freezing(self)
        refresh_fsdp_dtypes(self.module)
        if world_size() > 1:
            check_no_sparse_gradients(self.module)
            self.usage = _ParameterUsage(self.module, self.trainable, self.allow_unused)
            self.hooks = self.usage.hooks

    def compute_gradients(self, passes: Passes) -> None:
        if world_size() == 1:
            Alone.compute_gradients(self, passes)
            return
        self._take_gradients()
        fillers = filler_micros(passes, self.device)
        for micro in passes.micros:
            passes.backward(passes.forward(micro))
        run_fillers(passes, fillers)
        self.usage.finish(has_samples=bool(passes.micros))
        # FSDP averages the gradients over the ranks instead of summing them, so the count is averaged too.
        count = torch.ones((), device=self.device) * passes.count / world_size()
        dist.all_reduce(count)
        self._rescale(self._local_gradients(), count, passes)

    def average_after_backward(self, when: Callable[[], bool] | None) -> None:
        """Do nothing, because FSDP averages the gradients in every backward pass."""

    def average_unless_done(self) -> None:
        """Do nothing, because FSDP has already averaged the gradients."""

    def evaluating(self) -> AbstractContextManager[None]:
        return self.gatherer.active()

    def end_evaluation_pass(self) -> None:
        self.gatherer.serve_other_ranks()


class _ParameterUsage(Handle):
    """Records which parameters get a gradient on this rank.

    By default, FSDP reduces whichever gradients a rank has, so it mixes them up if the ranks have different ones.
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
            if isinstance(unit, FSDPModule):  # FSDP's own hook runs first, so ours sees the gathered parameters.
                hook = partial(self._watch, prefix)
                self.hooks.append(unit.register_forward_pre_hook(hook))  # type: ignore[attr-defined]

    def finish(self, has_samples: bool) -> None:
        """Drop the zero gradients of parameters that no rank used. Every rank must call it after its last backward."""
        used_here = []
        unused_here = []
        for name in self.parameters:
            used_here.append(has_samples and name in self.used)
            unused_here.append(has_samples and name not in self.used)
        self.used = set()
        on_any_rank = all_reduce_max(*used_here, *unused_here)
        used_somewhere = on_any_rank[: len(used_here)]
        unused_somewhere = on_any_rank[len(used_here) :]

        for index, (name, parameter) in enumerate(self.parameters.items()):
            if not used_somewhere[index]:
                parameter.grad = None
            elif unused_somewhere[index] and not self.allow_unused:
                raise no_gradient_error(name)
            elif unused_somewhere[index] and not CAN_REDUCE_UNUSED:
                raise Mistake(f"{name} got no gradient on some ranks, which FSDP allows only in a newer torch.")

    def _watch(self, prefix: str, unit: nn.Module, _inputs: Any) -> None:
        """Put a gradient hook on each gathered parameter of a unit that has none yet."""
        if len(self._watched) == len(self.parameters):
            return
        for name, parameter in unit.named_parameters(prefix):
            if name not in self.parameters or name in self._watched:
                continue
            is_gathered = parameter is not self.parameters[name]
            if is_gathered and parameter.requires_grad:
                self._watched.add(name)
                hook = partial(self._record_use, name)
                self.hooks.append(parameter.register_post_accumulate_grad_hook(hook))

    def _record_use(self, name: str, _parameter: Any) -> None:
        self.used.add(name)


@functools.lru_cache(maxsize=1)
def _device_mesh(device_type: str, copies: int, timeout: float, _default_group: Any) -> DeviceMesh:
    """Return a mesh with a row for each copy of the model.

    The mesh is cached, because each two-dimensional mesh creates process groups. `_default_group` is an argument only
    so that a new default group gets a new mesh.
    """
    if copies == 1:
        return init_device_mesh(device_type, (world_size(),))
    # The groups are created here because `init_device_mesh` would give them torch's default timeout.
    ranks = torch.arange(world_size()).view(copies, -1)
    group_timeout = timedelta(seconds=timeout)
    replicate_group, _ = dist.new_subgroups_by_enumeration(ranks.T.tolist(), group_timeout)
    shard_group, _ = dist.new_subgroups_by_enumeration(ranks.tolist(), group_timeout)
    groups = [replicate_group, shard_group]
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=("replicate", "shard"))


def _has_running_statistics(module: nn.Module) -> bool:
    return getattr(module, "running_mean", None) is not None


def _input_in_weights_dtype(norm: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if not inputs:  # The input was passed by keyword.
        return inputs
    return inputs[0].to(norm.weight.dtype), *inputs[1:]
