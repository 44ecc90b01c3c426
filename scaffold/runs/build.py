"""From a checked config to a task and its data."""

import functools
import inspect
import logging
import math
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from scaffold.distributed import world_size
from scaffold.distributed.parallel import Parallel
from scaffold.errors import Mistake, listed, nearest
from scaffold.patterns import matches, matches_any
from scaffold.runs.weights import initialize
from scaffold.seeding import reseed
from scaffold.training import EvalBatches, Learner, Recipe, Task, TrainBatches, evaluate
from scaffold.training.evaluation import forward, numbers_in
from scaffold.training.metrics import as_means
from scaffold.writers import Writer, Writers

log = logging.getLogger(__name__)


@dataclass
class Data:
    train: TrainBatches
    val: EvalBatches
    test: EvalBatches | None

    def close(self) -> None:
        for split in filter(None, (self.train, self.val, self.test)):
            split.loader.close()  # type: ignore[attr-defined]


def build(config: DictConfig, device: torch.device, fresh: bool) -> tuple[Task, Data]:
    """Only a `fresh` run reads `init_from`: any other is about to load a checkpoint."""
    source = build_source(config)
    data = _batches(source, config, device)
    model = build_model(config, source)
    if fresh and config.init_from is not None:
        initialize(model, Path(config.init_from).expanduser(), list(config.init_skip))
    names = [name for name, _ in model.named_parameters()]
    for key in ("freeze", "lr_factors"):
        for pattern in config[key]:
            if not any(matches(name, pattern) for name in names):
                advice = nearest(pattern, names) or f" They are {listed(names)}."
                raise Mistake(f"{key}: {pattern} matches no parameter of the model.{advice}")
    for name, parameter in model.named_parameters():
        if matches_any(name, config.freeze):
            parameter.requires_grad_(False)
    recipe = _recipe(config, device, data.train.steps)
    recipe.parallel.check(model, device)
    reseed(config.seed, "task", device=device)
    task = _factory(config.task)(model=model, recipe=recipe, **_from_data(config, "task", source))
    _place_the_rest(task, device)
    return task, data


def _place_the_rest(task: Task, device: torch.device) -> None:
    """Move the modules that no learner has: a teacher, a loss, a metric."""
    learners = task.parts(Learner).values()
    trained = {parameter for learner in learners for parameter in learner.module.parameters()}
    loose = {name: [each] for name, each in vars(task).items() if isinstance(each, nn.Parameter)}
    for name, module in task.parts(nn.Module).items():
        if all(module is not learner.module for learner in learners):
            loose[name] = list(module.to(device).parameters())
    for name, parameters in loose.items():
        if any(each.requires_grad and each not in trained for each in parameters):
            log.warning("Nothing trains the task's %s: move it into the model, give it a Learner, or freeze it.", name)


def build_source(config: DictConfig) -> Any:
    """The object with `train`, `val` and perhaps `test` and `collate_fn`."""
    reseed(config.seed, "data")
    try:
        source = _instantiate(config.data)
    except FileNotFoundError as error:
        raise Mistake(f"data: {error}") from error
    return SimpleNamespace(**source) if isinstance(source, dict) else source


def build_model(config: DictConfig, source: Any) -> nn.Module:
    reseed(config.seed, "model")
    model = _factory(config.model)(**_from_data(config, "model", source))
    if not isinstance(model, nn.Module):
        raise Mistake(f"model._target_ must build an nn.Module, not a {type(model).__name__}.")
    return model


def build_writers(config: DictConfig, folder: Path, marks: dict[str, int], step: int) -> Writers:
    """The writers, taken back to where they were at `step`. A `save_dir` is relative to the run folder."""
    writers: dict[str, Writer] = {}
    for name, node in config.writers.items():
        make, save_dir = _factory(node), folder / node.get("save_dir", ".")
        writers[name] = make(save_dir=save_dir) if "save_dir" in inspect.signature(make).parameters else make()
        if save_dir.resolve().is_relative_to(folder.resolve()):  # Files elsewhere may be other runs' too.
            writers[name].rewind(marks.get(name, 0), step)
    return Writers(writers)


def module_sizes(task: Task) -> dict[str, tuple[int, int]]:
    """Each module's parameters: all, and trainable."""
    held = {name: list(module.parameters()) for name, module in task.parts(nn.Module).items()}
    return {
        name: (sum(each.numel() for each in found), sum(each.numel() for each in found if each.requires_grad))
        for name, found in held.items()
    }


def rehearse(task: Task, data: Data, metric: str | None) -> None:
    """Find out before the first step whether there is anything to evaluate, and anything to monitor."""
    if data.val.first is None:
        raise Mistake("data.val is empty.")
    with task.evaluating():
        means = as_means(forward(task, data.val, data.val.move(data.val.first)), 1)
    produced = [f"{split}/{name}" for split in ("val", "train") for name in means]
    if metric is not None and metric not in produced:  # It may be one that takes the whole split.
        produced += [name for name in numbers_in(evaluate(task, data.val) or {}, "val/") if name not in produced]
    if metric is not None and metric not in produced:
        raise Mistake(f"monitor.metric={metric} is not produced by the task, which gives {listed(produced, 20)}.")


def _batches(source: Any, config: DictConfig, device: torch.device) -> Data:
    splits = {name: getattr(source, name, None) for name in ("train", "val", "test")}
    for name, dataset in splits.items():
        if dataset is None and name != "test":
            raise Mistake(f"data has no `{name}`; it needs `train` and `val`, and may have `test`.")
        if isinstance(dataset, DataLoader):
            raise Mistake(f"data.{name} is a DataLoader; give its Dataset, and set the `batch` keys instead.")
        if dataset is not None and not isinstance(dataset, IterableDataset) and len(dataset) == 0:
            raise Mistake(f"data.{name} is empty.")
    train: Any = splits["train"]
    batch, streamed = config.batch, isinstance(train, IterableDataset)
    if streamed and config.steps is None:
        raise Mistake("data.train is a stream, which has no length to count epochs by; set steps=.")
    if streamed and batch.workers:
        log.info("Streams are read in the training process, so batch.workers does not apply to them.")
    steps = config.steps or math.ceil(config.epochs * len(train) / batch.size)
    if config.diagnose.overfit:
        train = list(islice(train, batch.size)) if streamed else Subset(train, range(min(batch.size, len(train))))
        splits |= {"val": train, "test": None}
    shared: dict[str, Any] = {"workers": batch.workers, "seed": config.seed, "device": device}
    shared["collate_fn"] = getattr(source, "collate_fn", None)
    size = min(batch.micro or batch.size, batch.size // world_size())
    scoring = shared | {"limit": config.diagnose.eval_batches}
    return Data(
        TrainBatches(train, batch.size, steps, micro=batch.micro, **shared),
        EvalBatches(splits["val"], size, **scoring),
        None if splits["test"] is None else EvalBatches(splits["test"], size, **scoring),
    )


def _recipe(config: DictConfig, device: torch.device, steps: int) -> Recipe:
    distributed: Any = OmegaConf.to_container(config.distributed, resolve=True)
    return Recipe(
        optimizer=_factory(config.optimizer),
        schedule=_factory(config.schedule),
        steps=steps,
        device=device,
        lr_factors=dict(config.lr_factors),
        exact=config.determinism == "exact",
        parallel=Parallel(**{each.name: distributed[each.name] for each in fields(Parallel)}),
        **{key: config[key] for key in ("precision", "compile", "clip_norm", "decay_biases_and_norms", "ema")},
    )


def _from_data(config: DictConfig, key: str, source: Any) -> dict[str, Any]:
    names = [str(name) for name in config[key] if OmegaConf.is_missing(config[key], name)]
    for name in names:
        if not hasattr(source, name):
            raise Mistake(f"{key}.{name} has no value, and the data has no `{name}` to give it one.")
    return {name: getattr(source, name) for name in names}


def _factory(node: DictConfig) -> "functools.partial[Any]":
    """The node's target with its arguments bound, as a plain partial: Hydra's own is slow to call."""
    bound = _instantiate(node, _partial_=True)
    return functools.partial(bound.func, *bound.args, **bound.keywords)


def _instantiate(node: DictConfig, **options: Any) -> Any:
    try:  # Converted, because an OmegaConf list in an optimizer's state would make its checkpoint unloadable.
        return instantiate(node, _convert_="all", **options)
    except InstantiationException as error:
        raise error.__cause__ or error from None
