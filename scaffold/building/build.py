"""From a config and its data to a task, and the checks that can be made before the first step."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from scaffold.base.patterns import matches, matches_any
from scaffold.building.data import Data, SizesFor, build_batches
from scaffold.building.device import layout_of
from scaffold.building.pretrained import load_initial_weights
from scaffold.config.resolve import (
    bind_target,
)
from scaffold.config.schema import KEYS
from scaffold.distributed.layout import move_module
from scaffold.errors import Mistake, comma_list, did_you_mean
from scaffold.loading.no_data import NoData
from scaffold.seeding import reseed
from scaffold.training import EvalBatches, Learner, Recipe, Task
from scaffold.training.recipe import PRECISIONS
from scaffold.training.task import check_names, generators_of

log = logging.getLogger(__name__)


def build(
    config: DictConfig, device: torch.device, source: Any, weights: Path | None = None, sizes_for: SizesFor = list
) -> tuple[Task, Data]:
    """The task and its batches, from the data object. `weights` are those of `init_from`, for a new run."""
    data = build_batches(source, config, device, sizes_for)
    if data.val is None and isinstance(source, NoData) and _ranks_by_own_score(config):
        data.val = EvalBatches(None, 1, seed=config.seed, device=device)
    elif data.val is None:
        _monitor_without_validation(config)
    return build_task(config, device, source, weights), data


def build_task(config: DictConfig, device: torch.device, source: Any, weights: Path | None = None) -> Task:
    recipe = _recipe(config, device)
    model = recipe.parallel.build(lambda: build_model(config, source), device, PRECISIONS[recipe.precision])
    if weights:
        load_initial_weights(model, weights, list(config.init_skip))
    _check_parameter_patterns(model, config)
    recipe = replace(recipe, frozen_names=_freeze(model, list(config.freeze)))
    reseed(config.seed, "task", device=device)
    task = bind_target(config.task)(model=model, recipe=recipe, **_arguments_from_data(config, "task", source))
    check_names(task)
    _place_untrained_modules(task, device)
    generators_of(task)  # They are looked for now, when every launch's task is in the same state.
    return task


def build_model(config: DictConfig, source: Any) -> nn.Module:
    """The model on the CPU, initialized from the seed. `source` is the data object, for arguments left as ???."""
    reseed(config.seed, "model")
    model = bind_target(config.model)(**_arguments_from_data(config, "model", source))
    if not isinstance(model, nn.Module):
        raise Mistake(f"model._target_ must build an nn.Module, not a {type(model).__name__}.")
    return model


def module_sizes(task: Task) -> dict[str, tuple[int, int]]:
    sizes = {}
    for name, module in task.parts(nn.Module).items():
        total = sum(parameter.numel() for parameter in module.parameters())
        trainable = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
        sizes[name] = total, trainable
    return sizes


def _freeze(model: nn.Module, patterns: list[str]) -> set[str]:
    frozen = set()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and matches_any(name, patterns):
            parameter.requires_grad = False
            frozen.add(name)
    return frozen


def _ranks_by_own_score(config: DictConfig) -> bool:
    metric = config.monitor.metric or ""
    return metric.startswith("val/") and metric != KEYS["monitor.metric"].default


def _monitor_without_validation(config: DictConfig) -> None:
    metric = config.monitor.metric
    if metric == KEYS["monitor.metric"].default and config.monitor.patience is None:
        log.info("There is no validation split, so nothing is evaluated, and no checkpoint is ranked as the best.")
        config.monitor.metric = None
    elif metric is not None and not metric.startswith("train/"):
        raise Mistake(f"monitor.metric={metric}, but data.val is None; set monitor.metric=null, or train/loss.")


def _check_parameter_patterns(model: nn.Module, config: DictConfig) -> None:
    names = [name for name, _ in model.named_parameters()]
    for key in ("freeze", "lr_factors"):
        for pattern in config[key]:
            if not any(matches(name, pattern) for name in names):
                advice = did_you_mean(pattern, names) or f" They are {comma_list(names)}."
                raise Mistake(f"{key}: {pattern} matches no parameter of the model.{advice}")


def _recipe(config: DictConfig, device: torch.device) -> Recipe:
    return Recipe(
        optimizer=bind_target(config.optimizer),
        schedule=bind_target(config.schedule),
        steps=config.steps,
        device=device,
        precision=config.precision,
        compile=config.compile,
        clip_norm=config.clip_norm,
        decay_biases_and_norms=config.decay_biases_and_norms,
        lr_factors=dict(config.lr_factors),
        ema=config.ema,
        exact=config.determinism == "exact",
        parallel=layout_of(config),
        monitor_mode=config.monitor.mode,
        skip_steps=frozenset(config.skip_steps),
        skip_nonfinite=config.on_nonfinite == "skip",
        freeze_until=config.freeze_until,
        ema_warmup=config.ema_warmup,
    )


def _arguments_from_data(config: DictConfig, section: str, source: Any) -> dict[str, Any]:
    """For each argument that a section leaves as ???, the data object's attribute of that name."""
    names = [str(name) for name in config[section] if OmegaConf.is_missing(config[section], name)]
    for name in names:
        if not hasattr(source, name):
            raise Mistake(f"{section}.{name} has no value, and the data has no `{name}` to give it one.")
    return {name: getattr(source, name) for name in names}


def _place_untrained_modules(task: Task, device: torch.device) -> None:
    """Move the modules that no learner has, such as a teacher or a metric."""
    learners = task.parts(Learner).values()
    for module in task.parts(nn.Module).values():
        if all(module is not learner.module for learner in learners):
            move_module(module, device)
