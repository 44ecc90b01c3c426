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
        """Make `module` ready to train, in place."""
        if any(map(nn.parameter.is_lazy, module.parameters())) and (self.ema or has_group()):
            raise Mistake("An EMA or several processes need a lazy module's shapes; call it once in its constructor.")
        module.train()
        self.parallel.place(module, self.device)
        if self.compile:  # Left to guess, torch picks kernels by the shapes that this launch has seen so far.
            module.compile(dynamic=self.compile == "dynamic")

    def make_optimizer(self, module: nn.Module) -> torch.optim.Optimizer:
        groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                factor = next((each for pattern, each in self.lr_factors.items() if matches(name, pattern)), 1)
                groups.setdefault((factor, self.decay_biases_and_norms or parameter.ndim > 1), []).append(parameter)
        if not groups:
            raise Mistake(f"{type(module).__name__} has no parameter to train; check `freeze`.")
        try:
            optimizer = self.optimizer([{"params": each} for each in groups.values()], **self._fused(module))
        except ValueError as error:
            raise Mistake(f"optimizer: {error}") from error
        for (factor, decayed), group in zip(groups, optimizer.param_groups, strict=True):
            group["lr"] *= factor
            if not decayed:
                group["weight_decay"] = 0.0
        return optimizer

    def make_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        if not is_scheduler(self.schedule):
            return None
        parts = getattr(self.schedule, "keywords", {}).get("schedulers")  # SequentialLR, ChainedScheduler
        chained = {"schedulers": [part(optimizer=optimizer) for part in parts]} if parts else {}
        return self.schedule(optimizer=optimizer, **chained)

    def _fused(self, module: nn.Module) -> dict[str, bool]:
        """Ask for the fused kernel where torch has one and the config has not chosen."""
        chosen = getattr(self.optimizer, "keywords", {}).keys() & {"fused", "foreach", "differentiable"}
        kind = self.optimizer.func if isinstance(self.optimizer, functools.partial) else self.optimizer
        has_kernel = kind in (torch.optim.Adam, torch.optim.AdamW) or (
            kind is torch.optim.SGD and not self.parallel.sharded
        )
        dense = not any(getattr(each, "sparse", False) for each in module.modules())
        real = all(each.is_floating_point() for each in module.parameters())
        return {"fused": True} if has_kernel and dense and real and not chosen else {}
