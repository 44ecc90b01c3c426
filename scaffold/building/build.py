"""Builds the model and the task that a config describes, and resolves the config on the way."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from scaffold.base.formats import RULES
from scaffold.base.patterns import matches, matches_any
from scaffold.base.remote import Location
from scaffold.building.data import Data, SizesFor, build_batches, seeds_in
from scaffold.building.device import layout_of
from scaffold.building.model_settings import ModelSettings
from scaffold.building.pretrained import load_initial_weights, load_other_trained_modules
from scaffold.config.resolve import bind_target, writable_copy
from scaffold.config.schema import KEYS
from scaffold.distributed.layout import move_module
from scaffold.errors import Mistake, comma_list, did_you_mean
from scaffold.folder.status import Status
from scaffold.loading.no_data import NoData
from scaffold.seeding import reseed
from scaffold.training import EvalBatches, Learner, Recipe, Task
from scaffold.training.parts import Parts, of_type
from scaffold.training.recipe import PRECISIONS
from scaffold.training.stepper import stepper_of
from scaffold.training.task import check_names

log = logging.getLogger(__name__)
DEFAULT_METRIC = KEYS["monitor.metric"].default


class Built(NamedTuple):
    """What `build` returns."""

    config: DictConfig  # resolved and read-only: `steps`, all lengths, `batch.stages` and `monitor.metric` are final
    task: Task
    data: Data
    for_loading: Status  # the fields from which `load_model` knows how to build the model


class BuiltTask(NamedTuple):
    """What `build_task` returns."""

    task: Task
    changes_model: bool  # whether its constructor has changed a setting of the model


def build(
    config: DictConfig,
    device: torch.device,
    source: Any,
    weights: Location | None = None,
    sizes_for: SizesFor = list,
    rules: int = RULES,
    known_epochs: str = "",
) -> Built:
    """Build the task and its batches from a checked config, which is not changed.

    `source` is the data object from `build_source`. `weights` is the file that `init_from` names, for a new run.
    `sizes_for` lets a resumed run keep the batch sizes of the steps that it has already trained, and `rules` the
    rules that it began with. `known_epochs` spares it from measuring a batch sampler's epochs again.
    """
    config, data = build_batches(source, config, device, sizes_for, rules, known_epochs)
    if data.val is None:
        if isinstance(source, NoData) and _monitors_custom_val_metric(config):
            # The task makes its own samples, so it can compute that metric without a validation set.
            data.val = EvalBatches(None, 1, seed=config.seed, device=device)
        else:
            config = _config_without_validation(config)
    task, changes_model = build_task(config, device, source, weights, rules)
    from_data = _arguments_from_data(config, "model", source)
    numbers = {name: value for name, value in from_data.items() if type(value) in (bool, int, float)}
    return Built(config, task, data, Status(numbers_from_data=numbers, task_changes_model=changes_model))


def build_task(
    config: DictConfig, device: torch.device, source: Any, weights: Location | None = None, rules: int = RULES
) -> BuiltTask:
    """Build the model and then the task around it, from a resolved config."""
    recipe = _recipe(config, device)
    model = recipe.parallel.build(lambda: build_model(config, source), device, PRECISIONS[recipe.precision])
    if weights:
        load_initial_weights(model, weights, list(config.init_skip))
    _check_parameter_patterns(model, config)
    frozen_names = _freeze(model, list(config.freeze))
    recipe = replace(recipe, frozen_names=frozen_names, rules=rules)

    reseed(config.seed, "task", device=device)
    make_task = bind_target(config.task)
    settings = ModelSettings(model)
    task = make_task(model=model, recipe=recipe, **_arguments_from_data(config, "task", source))
    check_names(task)
    if weights:
        load_other_trained_modules(_other_trained_modules(task), weights, list(config.init_skip))
    _place_untrained_modules(task, device)
    salt = seeds_in(config, "model", "task") if rules >= 2 else ""
    stepper_of(task).find_rngs(salt)  # Find the RNGs now, while the task is in the same state in every launch.
    return BuiltTask(task, settings.have_changed())


def build_model(config: DictConfig, source: Any) -> nn.Module:
    """Build the model on the CPU, initialized from the seed. The data object `source` fills arguments left as ???."""
    reseed(config.seed, "model")
    make_model = bind_target(config.model)
    model = make_model(**_arguments_from_data(config, "model", source))
    if not isinstance(model, nn.Module):
        raise Mistake(f"model._target_ must build an nn.Module, not a {type(model).__name__}.")
    return model


def module_sizes(task: Task) -> dict[str, tuple[int, int]]:
    """Return the total and the trainable number of parameters of each of the task's modules, by name."""
    modules = of_type(Parts.of(task).by_name, nn.Module)
    sizes = {}
    for name, module in modules.items():
        total = sum(parameter.numel() for parameter in module.parameters())
        trainable = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
        sizes[name] = total, trainable
    return sizes


def _freeze(model: nn.Module, patterns: list[str]) -> set[str]:
    """Freeze the trainable parameters that match a pattern, and return their names."""
    frozen = set()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and matches_any(name, patterns):
            parameter.requires_grad = False
            frozen.add(name)
    return frozen


def _monitors_custom_val_metric(config: DictConfig) -> bool:
    metric = config.monitor.metric or ""
    return metric.startswith("val/") and metric != DEFAULT_METRIC


def _config_without_validation(config: DictConfig) -> DictConfig:
    """Return the config for data with no validation split. Raise a Mistake if the user's `monitor` keys need one."""
    metric = config.monitor.metric
    if metric is None or metric.startswith("train/"):
        return config
    if metric != DEFAULT_METRIC or config.monitor.patience is not None:
        raise Mistake(f"monitor.metric={metric}, but data.val is None; set monitor.metric=null, or train/loss.")
    log.info("There is no validation split, so nothing is evaluated, and no checkpoint is ranked as the best.")
    unmonitored = writable_copy(config)
    unmonitored.monitor.metric = None
    OmegaConf.set_readonly(unmonitored, True)
    return unmonitored


def _check_parameter_patterns(model: nn.Module, config: DictConfig) -> None:
    """Raise a Mistake if a pattern in `freeze` or `lr_factors` matches no parameter."""
    names = [name for name, _ in model.named_parameters()]
    for key in ("freeze", "lr_factors"):
        for pattern in config[key]:
            if not any(matches(name, pattern) for name in names):
                advice = did_you_mean(pattern, names) or f" Its parameters are {comma_list(names)}."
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
        ema_warmup=config.ema_warmup is not False,
    )


def _arguments_from_data(config: DictConfig, section: str, source: Any) -> dict[str, Any]:
    """Return, for each argument that a section leaves as ???, the data object's attribute of the same name."""
    arguments = {}
    for key in config[section]:
        if not OmegaConf.is_missing(config[section], key):
            continue
        name = str(key)
        if not hasattr(source, name):
            raise Mistake(f"{section}.{name} has no value, and the data has no attribute `{name}` to take one from.")
        arguments[name] = getattr(source, name)
    return arguments


def _place_untrained_modules(task: Task, device: torch.device) -> None:
    """Move the modules that no learner trains, such as a teacher or a metric, to the device.

    A module inside a helper object stays where it is, because the helper may feed it tensors on the CPU. So does one
    that the constructor has put on a GPU of its choice.
    """
    parts = Parts.of(task).by_name
    learners = of_type(parts, Learner).values()
    for module in of_type(parts, nn.Module).values():
        is_trained = any(module is learner.module for learner in learners)
        tensors = [*module.parameters(), *module.buffers()]
        is_placed = any(tensor.device.type == "cuda" and tensor.device != device for tensor in tensors)
        if not is_trained and not is_placed:
            move_module(module, device)


def _other_trained_modules(task: Task) -> dict[str, nn.Module]:
    """Return the modules that a learner trains besides the model, such as a GAN's critic, by their checkpoint's key."""
    parts = Parts.of(task)
    trained = {learner.module for learner in parts.learners.values()} - {task.model}
    return {name: module for name, module in of_type(parts.by_name, nn.Module).items() if module in trained}
