"""The settings that a Learner is made from."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import nn

from scaffold.distributed.collectives import has_group
from scaffold.distributed.layout import Layout
from scaffold.errors import Mistake, comma_list
from scaffold.training import schedules
from scaffold.training.optimizers import Updater, make_updaters
from scaffold.training.rates import is_scheduler, make_scheduler

log = logging.getLogger(__name__)
PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Recipe:
    """How modules are trained. `conf/config.yaml` explains the fields; vary one with `dataclasses.replace`."""

    optimizer: Callable[..., Any]  # given the parameters or, as `model`, the module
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
    parallel: Layout = field(default_factory=Layout)
    monitor_mode: str = "min"
    skip_steps: Collection[int] = ()
    skip_nonfinite: bool = False
    freeze_until: int | None = None
    frozen_names: Collection[str] = ()  # the parameters of the task's model that `freeze_until` unfreezes
    ema_warmup: bool = False

    def prepare(self, module: nn.Module) -> None:
        """Make `module` ready to train, in place: on its device, sharded and compiled as the recipe says.

        It is put in training mode, but for a frozen part or a single layer that its constructor has put in eval mode.
        """
        if any(map(nn.parameter.is_lazy, module.parameters())) and (self.ema or has_group()):
            raise Mistake("An EMA or several processes need a lazy module's shapes; call it once in its constructor.")
        _warn_of_half_precision(module)
        _enter_training_mode(module, self.frozen_names if self.freeze_until is not None else ())
        self.parallel.place(module, self.device, PRECISIONS[self.precision])
        if self.compile:
            _compile(module, dynamic=self.compile == "dynamic")

    def make_optimizer(self, module: nn.Module) -> torch.optim.Optimizer:
        """The optimizer of a module's trainable parameters, for use without a Learner. Its rates have their factors."""
        trainable = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        [updater] = updaters_for(module, trainable, self)
        for group, factor in zip(updater.optimizer.param_groups, updater.factors, strict=True):
            group["lr"] *= factor
        return updater.optimizer

    def make_scheduler(self, optimizer: torch.optim.Optimizer) -> Any:
        """The torch or timm scheduler, or None if the schedule is a function of the step."""
        return make_scheduler(self.schedule, optimizer, self.monitor_mode) if is_scheduler(self.schedule) else None


def updaters_for(module: nn.Module, parameters: dict[str, nn.Parameter], recipe: Recipe) -> list[Updater]:
    return make_updaters(module, parameters, recipe.optimizer, recipe.lr_factors, recipe.decay_biases_and_norms)


def _enter_training_mode(module: nn.Module, frozen_for_now: Collection[str]) -> None:
    resting: list[nn.Module] = []
    if module.training:
        named = module.named_parameters()
        trained = {weight for name, weight in named if weight.requires_grad or name in frozen_for_now}
        resting = list(_resting_in(module, trained))
        resting_ids = set(map(id, resting))
        woken = [name for name, part in module.named_children() if not part.training and id(part) not in resting_ids]
        if woken:
            log.info(
                "%s arrives in eval mode, but has weights to train, so it is put in training mode.", comma_list(woken)
            )
    elif any(part.training for part in module.modules()):
        log.info("%s arrives partly in eval mode, and is put in training mode as a whole.", type(module).__name__)
    module.train()
    for submodule in resting:
        submodule.eval()


def _resting_in(module: nn.Module, trained: set[nn.Parameter]) -> Iterator[nn.Module]:
    """The parts that were put in eval mode on purpose. A pretrained model that is to be trained only arrives in it."""

    def is_pretrained(child: nn.Module) -> bool:
        weights = [weight for weight in child.parameters() if weight in trained and not nn.parameter.is_lazy(weight)]
        return bool(weights and list(child.children())) or any(weight.ndim > 1 for weight in weights)

    in_eval_mode = [child for child in module.children() if not child.training]
    has_pretrained = any(map(is_pretrained, in_eval_mode))  # Then a norm or a dropout beside it is of that model too.
    for child in module.children():
        if child.training:
            yield from _resting_in(child, trained)
        elif not has_pretrained or (list(child.parameters()) and trained.isdisjoint(child.parameters())):
            yield child


def _warn_of_half_precision(module: nn.Module) -> None:
    dtypes = {parameter.dtype for parameter in module.parameters() if parameter.requires_grad}
    for dtype in dtypes & {torch.bfloat16, torch.float16}:
        log.warning(
            "%s is trained with %s weights, which round small updates away. Give it float32 weights, with "
            "+model.dtype=float32 for a transformers model, and set precision=bf16 for speed.",
            *(type(module).__name__, str(dtype).removeprefix("torch.")),
        )


def _compile(module: nn.Module, dynamic: bool) -> None:
    """`torch.compile` in place, without its two silent ways of running eagerly.

    `dynamic` is never left to torch, which would go by the shapes that a launch has seen.
    """
    if type(module).forward.__module__.startswith("torch."):  # torch starts no trace in its own code, as in Sequential.
        module.forward = MethodType(_forward_of_class, module)
    module.compile(dynamic=dynamic)
    logging.getLogger("torch._dynamo.convert_frame").addFilter(_warn_of_recompile_limit)


def _forward_of_class(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _warn_of_recompile_limit(record: logging.LogRecord) -> bool:
    """torch's own note of this does not reach the run's log, nor say what follows from it."""
    if "recompile_limit" in record.getMessage():
        log.warning(
            "torch.compile has reached its limit of recompilations, so steps of any further shape run uncompiled, "
            "and may round differently after a resume. Set compile=dynamic, or pad to fewer shapes."
        )
    return True
