"""From a checked config to a task and its data."""

import logging
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from scaffold.checkpoint.manifest import MANIFEST
from scaffold.checkpoint.weight_files import FOLDER_FILES, weight_file_in
from scaffold.checkpoint.weights import load_initial_weights
from scaffold.config.hydra_values import typed_path
from scaffold.config.schema import KEYS
from scaffold.config.targets import bind_target
from scaffold.distributed.meta_init import SlicedTensors
from scaffold.distributed.parallel import Parallel, move_module
from scaffold.errors import Mistake, listed, nearest
from scaffold.patterns import matches, matches_any
from scaffold.runs.data import Data, build_batches, build_source
from scaffold.runs.folder import RunFolder
from scaffold.seeding import reseed
from scaffold.training import EvalBatches, Learner, Recipe, Task, evaluate
from scaffold.training.evaluation import eval_forward, first_on_device, illustrate, images_in, numbers_in, sets_of
from scaffold.training.metrics import as_means
from scaffold.training.recipe import PRECISIONS
from scaffold.training.task import generators_of

log = logging.getLogger(__name__)


def build(config: DictConfig, device: torch.device, fresh: bool, source: Any = None) -> tuple[Task, Data]:
    """The task and its data. Only a `fresh` run reads `init_from`: any other is about to load a checkpoint."""
    source = build_source(config) if source is None else source
    data = build_batches(source, config, device)
    if data.val is None:
        _monitor_without_validation(config)
    recipe = _recipe(config, device, data.train.steps)
    if recipe.parallel.meta_init:
        model = _build_sharded_model(config, source, recipe)
    else:
        model = build_model(config, source)
        recipe.parallel.check(model, device)
    if fresh and config.init_from is not None:
        mesh = recipe.parallel.mesh(device) if recipe.parallel.meta_init else None
        load_initial_weights(model, _weights_path(config.init_from), list(config.init_skip), mesh)
    _check_parameter_patterns(model, config)
    recipe = replace(recipe, frozen_names=_freeze(model, list(config.freeze)))
    reseed(config.seed, "task", device=device)
    task = bind_target(config.task)(model=model, recipe=recipe, **_arguments_from_data(config, "task", source))
    _place_untrained_modules(task, device)
    generators_of(task)  # They are looked for now, when every launch's task is in the same state.
    return task, data


def build_model(config: DictConfig, source: Any) -> nn.Module:
    """The model on the CPU, initialized from the seed. `source` is the data object, for arguments left as ???."""
    reseed(config.seed, "model")
    model = bind_target(config.model)(**_arguments_from_data(config, "model", source))
    if not isinstance(model, nn.Module):
        raise Mistake(f"model._target_ must build an nn.Module, not a {type(model).__name__}.")
    return model


def check_before_training(task: Task, data: Data, metric: str | None) -> None:
    """Evaluate one micro-batch, so that an empty split, a wrong picture or metric shows before the first step."""
    _check_embeddings_repeat(task)
    sets = sets_of(data.val)
    produced = []
    for prefix, batches in sets.items():
        first = first_on_device(batches)
        with task.evaluating():
            names = list(as_means(eval_forward(task, batches, first), 1))
            _check_pictures(task, batches)
        produced += [f"val/{prefix}{name}" for name in names] + [f"train/{name}" for name in names]
    if metric is None or metric in produced or not sets:
        return
    # It may be one that `summarize` computes from the whole split.
    produced = list(dict.fromkeys([*produced, *numbers_in(evaluate(task, data.val) or {}, "val/")]))
    if metric not in produced:
        raise Mistake(f"monitor.metric={metric} is not produced by the task, which gives {listed(produced, 20)}.")


def module_sizes(task: Task) -> dict[str, tuple[int, int]]:
    """How many parameters each module of the task has: all, and trainable."""
    sizes = {}
    for name, module in task.parts(nn.Module).items():
        total = sum(parameter.numel() for parameter in module.parameters())
        trainable = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
        sizes[name] = total, trainable
    return sizes


def _build_sharded_model(config: DictConfig, source: Any, recipe: Recipe) -> nn.Module:
    with SlicedTensors() as sliced:
        model = build_model(config, source)
    recipe.parallel.check(model, recipe.device)
    recipe.parallel.place(model, recipe.device, PRECISIONS[recipe.precision], before_sharding=sliced.gather_module)
    sliced.gather_rest()
    return model


def _freeze(model: nn.Module, patterns: list[str]) -> set[str]:
    """Returns the names of the parameters that it has frozen."""
    frozen = set()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and matches_any(name, patterns):
            parameter.requires_grad = False
            frozen.add(name)
    return frozen


def _monitor_without_validation(config: DictConfig) -> None:
    metric = config.monitor.metric
    if metric == KEYS["monitor.metric"].default and config.monitor.patience is None:
        log.info("There is no validation split, so no checkpoint is ranked as the best.")
        config.monitor.metric = None
    elif metric is not None and not metric.startswith("train/"):
        raise Mistake(f"monitor.metric={metric}, but data.val is None; set monitor.metric=null, or train/loss.")


def _check_embeddings_repeat(task: Task) -> None:
    """On MPS an embedding's gradients are added in any order, and torch does not say so: pytorch issue 195404."""
    if task.recipe.device.type != "mps":
        return
    layers = [layer for learner in task.parts(Learner).values() for layer in learner.module.modules()]
    if not any(isinstance(layer, nn.Embedding) and layer.weight.requires_grad for layer in layers):
        return
    cause = "On MPS, an nn.Embedding's gradients differ from run to run"
    if task.recipe.exact:
        raise Mistake(f"{cause}, so determinism=exact cannot hold; use device=cpu.")
    if torch.are_deterministic_algorithms_enabled():
        log.warning("%s, so the bits will not repeat. Use device=cpu, or accept that with determinism=fast.", cause)


def _check_pictures(task: Task, batches: EvalBatches) -> None:
    try:
        pictures = illustrate(task, batches)
    except AttributeError as error:
        if error.obj is not task and error.obj is not None:
            raise
        log.warning("`illustrate` fails before the first step, which is fine if a step sets what it lacks: %s", error)
        return
    images_in(pictures)
    numbers_in(pictures)


def _weights_path(init_from: str) -> Path:
    """The file or checkpoint that `init_from` names. A run folder stands for its best checkpoint."""
    path = typed_path(init_from)
    if not path.is_dir() or (path / MANIFEST).exists():
        return path
    if RunFolder(path).checkpoints.steps() or RunFolder(path).holds_run():
        return RunFolder(path).checkpoint()
    if file := weight_file_in(path):
        return file
    raise Mistake(f"init_from={init_from} has no checkpoint, and no {FOLDER_FILES[0]}; name a file in it.")


def _check_parameter_patterns(model: nn.Module, config: DictConfig) -> None:
    names = [name for name, _ in model.named_parameters()]
    for key in ("freeze", "lr_factors"):
        for pattern in config[key]:
            if not any(matches(name, pattern) for name in names):
                advice = nearest(pattern, names) or f" They are {listed(names)}."
                raise Mistake(f"{key}: {pattern} matches no parameter of the model.{advice}")


def _recipe(config: DictConfig, device: torch.device, steps: int) -> Recipe:
    distributed: Any = OmegaConf.to_container(config.distributed, resolve=True)
    return Recipe(
        optimizer=bind_target(config.optimizer),
        schedule=bind_target(config.schedule),
        steps=steps,
        device=device,
        precision=config.precision,
        compile=config.compile,
        clip_norm=config.clip_norm,
        decay_biases_and_norms=config.decay_biases_and_norms,
        lr_factors=dict(config.lr_factors),
        ema=config.ema,
        exact=config.determinism == "exact",
        parallel=Parallel(**{field.name: distributed[field.name] for field in fields(Parallel)}),
        monitor_mode=config.monitor.mode,
        skip_steps=frozenset(config.skip_steps),
        skip_nonfinite=config.on_nonfinite == "skip",
        freeze_until=config.freeze_until,
    )


def _arguments_from_data(config: DictConfig, section: str, source: Any) -> dict[str, Any]:
    """For each argument that a section leaves as ???, the data object's attribute of that name."""
    names = [str(name) for name in config[section] if OmegaConf.is_missing(config[section], name)]
    for name in names:
        if not hasattr(source, name):
            raise Mistake(f"{section}.{name} has no value, and the data has no `{name}` to give it one.")
    return {name: getattr(source, name) for name in names}


def _place_untrained_modules(task: Task, device: torch.device) -> None:
    """Move the modules that no learner has, such as a teacher or a metric, and warn if one looks trainable."""
    learners = task.parts(Learner).values()
    trained = {parameter for learner in learners for parameter in learner.module.parameters()}
    for optimizer in task.parts(torch.optim.Optimizer).values():  # The task steps these itself.
        trained.update(parameter for group in optimizer.param_groups for parameter in group["params"])
    others = {name: [value] for name, value in vars(task).items() if isinstance(value, nn.Parameter)}
    for name, module in task.parts(nn.Module).items():
        if all(module is not learner.module for learner in learners):
            move_module(module, device)
            others[name] = list(module.parameters())
    for name, parameters in others.items():
        if any(parameter.requires_grad and parameter not in trained for parameter in parameters):
            log.warning("Nothing trains the task's %s: move it into the model, give it a Learner, or freeze it.", name)
