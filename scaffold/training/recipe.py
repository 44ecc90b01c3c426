"""`Recipe`, the settings that a `Learner` is created from."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from scaffold.base.formats import RULES
from scaffold.distributed.layout import Layout
from scaffold.training import schedules

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Recipe:
    """Says how to train a module. `conf/config.yaml` explains the fields. Vary one with `dataclasses.replace`."""

    optimizer: Callable[..., Any]  # called with the parameters, or with the module if it has an argument `model`
    schedule: Callable[..., Any] = schedules.constant  # called with `step` and `steps`, or with `optimizer`
    steps: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "fp32"
    compile: bool | str = False
    clip_norm: float | None = None
    decay_biases_and_norms: bool = True
    lr_factors: Mapping[str, float] = field(default_factory=dict)
    ema: float | None = None
    exact: bool = False
    parallel: Layout = field(default_factory=Layout)
    monitor_mode: str = "min"
    skip_steps: Collection[int] = ()
    skip_nonfinite: bool = False
    freeze_until: int | None = None
    frozen_names: Collection[str] = ()  # the parameters of the task's model that `freeze_until` unfreezes
    ema_warmup: bool = False
    rules: int = RULES  # lower for a run that an earlier release began
