"""The settings that a Learner is made from."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from scaffold.distributed.parallel import Parallel
from scaffold.distributed.world import has_group
from scaffold.errors import Mistake
from scaffold.patterns import matches
from scaffold.training import schedules

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def is_scheduler(schedule: Callable[..., Any]) -> bool:
    """Whether `schedule` builds a torch LR scheduler, rather than giving a factor for a step."""
    return "optimizer" in inspect.signature(schedule).parameters


@dataclass(frozen=True)
class Recipe:
    """How modules are trained. `conf/config.yaml` explains the fields; vary one with `dataclasses.replace`."""

    optimizer: Callable[..., torch.optim.Optimizer]  # given the parameters
    schedule: Callable[..., Any] = schedules.constant  # given `step` and `steps`, or else `optimizer`
    steps: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "fp32"
    compile: bool | str = False
    clip_norm: float | None = None
    decay_biases_and_norms: bool = True
    lr_factors: Mapping[str, float] = field(default_factory=dict)
    ema: float | None = None
    exact: bool = False
    parallel: Parallel = field(default_factory=Parallel)

    def prepare(self, module: nn.Module) -> None:
        """Make `module` ready to train, in place: on its device, sharded and compiled as the recipe says."""
        if any(map(nn.parameter.is_lazy, module.parameters())) and (self.ema or has_group()):
            raise Mistake("An EMA or several processes need a lazy module's shapes; call it once in its constructor.")
        module.train()
        self.parallel.place(module, self.device)
        if self.compile:
            # With `dynamic` left to its default, torch would pick kernels by the shapes that this launch has seen.
            module.compile(dynamic=self.compile == "dynamic")

    def make_optimizer(self, module: nn.Module) -> torch.optim.Optimizer:
        """The optimizer, with a parameter group for each pairing of learning rate factor and weight decay."""
        groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                decayed = self.decay_biases_and_norms or parameter.ndim > 1
                groups.setdefault((self._lr_factor(name), decayed), []).append(parameter)
        if not groups:
            raise Mistake(f"{type(module).__name__} has no parameter to train; check `freeze`.")
        options = {"fused": True} if self._should_fuse(module) else {}
        try:
            optimizer = self.optimizer([{"params": parameters} for parameters in groups.values()], **options)
        except ValueError as error:
            raise Mistake(f"optimizer: {error}") from error
        for (factor, decayed), group in zip(groups, optimizer.param_groups, strict=True):
            group["lr"] *= factor
            if not decayed:
                group["weight_decay"] = 0.0
        return optimizer

    def make_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        """The torch LR scheduler, or None if the schedule is a function of the step."""
        if not is_scheduler(self.schedule):
            return None
        inner = getattr(self.schedule, "keywords", {}).get("schedulers")
        if inner:  # SequentialLR and ChainedScheduler take schedulers, which need the optimizer too.
            return self.schedule(optimizer=optimizer, schedulers=[make(optimizer=optimizer) for make in inner])
        return self.schedule(optimizer=optimizer)

    def _lr_factor(self, parameter_name: str) -> float:
        return next((factor for pattern, factor in self.lr_factors.items() if matches(parameter_name, pattern)), 1)

    def _should_fuse(self, module: nn.Module) -> bool:
        """Whether torch has a fused kernel for this optimizer and module, and the config has not chosen a kernel."""
        if getattr(self.optimizer, "keywords", {}).keys() & {"fused", "foreach", "differentiable"}:
            return False
        if any(getattr(submodule, "sparse", False) for submodule in module.modules()):
            return False
        if not all(parameter.is_floating_point() for parameter in module.parameters()):
            return False
        kind = self.optimizer.func if isinstance(self.optimizer, functools.partial) else self.optimizer
        if kind is torch.optim.SGD:
            return not self.parallel.sharded
        return kind in (torch.optim.Adam, torch.optim.AdamW)
