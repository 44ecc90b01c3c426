"""From a config to a device, a task and its data, and the checks that can be made before the first step."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from scaffold.checkpoint.pretrained import FOLDER_FILES, load_initial_weights, weight_file_in
from scaffold.config.check import convert_values
from scaffold.config.resolve import PERCENT, bind_target, build_target, epochs_of, resolve_lengths, steps_of, typed_path
from scaffold.config.schema import KEYS
from scaffold.distributed.collectives import all_gather_object, world_size
from scaffold.distributed.layout import Layout, move_module
from scaffold.distributed.sharded import ShardedLayout
from scaffold.errors import Mistake, listed, nearest
from scaffold.folder.checkpoints import MANIFEST
from scaffold.folder.folder import RunFolder
from scaffold.loading.batches import IndexedSource, plan_of_lists
from scaffold.loading.no_data import NoData
from scaffold.loading.plan import BatchPlan, Period, Sizes, deal
from scaffold.loading.streams import Stream
from scaffold.patterns import matches, matches_any
from scaffold.seeding import reseed, set_determinism
from scaffold.training import EvalBatches, Learner, Recipe, Task, TrainBatches, evaluate
from scaffold.training.evaluation import (
    Evaluator,
    Split,
    images_in,
    numbers_in,
    sets_of,
    snapshot_before_evaluation,
    undo_evaluation,
)
from scaffold.training.metrics import as_means
from scaffold.training.recipe import PRECISIONS
from scaffold.training.task import check_names, generators_of

log = logging.getLogger(__name__)

SizesFor = Callable[[Sizes], Sizes]  # from the batch sizes that a config asks for, to those that its run has
LAYOUTS = {"ddp": Layout, "fsdp": ShardedLayout}
# Attributes that a data object may have been given in the belief that they act, each with what to do instead.
REFUSED_ATTRIBUTES = {
    "train_batch_sampler": "name it `batch_sampler`",
    **dict.fromkeys(("val_batch_sampler", "test_batch_sampler"), "name it `eval_batch_sampler`"),
    "train_sampler": "name it `sampler`",
    **dict.fromkeys(
        ("val_sampler", "test_sampler", "eval_sampler"), "an evaluation reads every sample, so use a Subset"
    ),
    "train_collate_fn": "name it `collate_fn`",
    **dict.fromkeys(("val_collate_fn", "test_collate_fn"), "name it `eval_collate_fn`"),
}
# These may have a purpose of the data object's own, so they are only warned of.
IGNORED_ATTRIBUTES = {
    "batch_size": "set batch.size",
    "num_workers": "set batch.workers",
    "drop_last": "epochs are laid end to end, so no batch is short",
    "shuffle": "training data is shuffled, unless data.sampler gives another order",
    "pin_memory": "memory is pinned on CUDA",
    **dict.fromkeys(("train_dataloader", "train_loader"), "data.train is read instead"),
}


@dataclass
class Data:
    """The batches of each split. `val` and `test` may also be None, or dicts of them by name."""

    train: TrainBatches
    val: Split
    test: Split
    periods: dict[str, Period] = field(default_factory=dict)  # by dotted key, those that are written in epochs

    def streams(self) -> list[Stream]:
        """Those of the training and validation splits."""
        streams = [getattr(self.train.source, "stream", None), *(each.stream for each in sets_of(self.val).values())]
        return list(filter(None, streams))

    def close(self) -> None:
        self.train.close()
        for batches in (*sets_of(self.val).values(), *sets_of(self.test).values()):
            batches.close()


def layout_of(config: DictConfig) -> Layout:
    distributed: Any = OmegaConf.to_container(config.distributed, resolve=True)
    layout = LAYOUTS[distributed["strategy"]]
    return layout(**{field.name: distributed[field.name] for field in fields(layout)})


def check_batches_can_be_dealt(config: DictConfig, processes: int) -> None:
    """Raise a Mistake if a batch cannot be divided among so many processes. It needs no data."""
    batch = config.batch
    if batch.per_step > 1:
        plan_of_lists(batch.per_step, processes)
        return
    for size in (batch.size, *(stage.size for stage in batch.stages)):
        deal(size, batch.micro, processes, whole_micros=config.determinism == "exact")


def build_source(config: DictConfig) -> Any:
    """The user's data object, which has `train`, `val` and perhaps more; docs/data.md lists it."""
    reseed(config.seed, "data")
    try:
        source = build_target(config.data)
    except FileNotFoundError as error:
        raise Mistake(f"data: {error}") from error
    return SimpleNamespace(**source) if isinstance(source, dict) else source


def build_batches(source: Any, config: DictConfig, device: torch.device, sizes_for: SizesFor) -> Data:
    """Cut the data object's splits into batches. This also resolves `config`, in place."""
    if getattr(source, "train", None) is None or not hasattr(source, "val"):
        absent = "train" if getattr(source, "train", None) is None else "val"
        raise Mistake(f"data has no `{absent}`; it needs `train` and `val`, which may be None, and may have `test`.")
    _check_attributes(source)
    dataset = _checked_dataset(source.train, "train")
    sampler, batch_sampler = (_sampler(source, name, dataset) for name in ("sampler", "batch_sampler"))
    _check_batch_keys(config, sampler, batch_sampler)
    train = TrainBatches(
        dataset,
        config.batch.size if batch_sampler is None else config.batch.per_step,
        steps=0,
        micro=config.batch.micro,
        whole_micros=config.determinism == "exact",
        sampler=sampler,
        batch_sampler=batch_sampler,
        collate_fn=getattr(source, "collate_fn", None),
        **_loader_options(source, config, device),
    )
    if batch_sampler is None:
        train = _with_stages(train, config, sizes_for)
    periods = _resolve(config, train)
    train.steps = config.steps
    if config.diagnose.overfit:
        one_batch = _first_batch(train)
        in_order = range(len(one_batch))
        lists = None if batch_sampler is None else [in_order]
        train = replace(train, dataset=one_batch, sampler=in_order, batch_sampler=lists, stages=())
        return Data(train, build_split(one_batch, "val", source, config, device), None, periods)
    val = build_split(source.val, "val", source, config, device)
    test = build_split(getattr(source, "test", None), "test", source, config, device)
    return Data(train, val, test, periods)


def build_split(dataset: Any, name: str, source: Any, config: DictConfig, device: torch.device) -> Split:
    if dataset is None:
        return None
    if isinstance(dataset, Mapping) and dataset and all(isinstance(key, str) for key in dataset):
        sets = {key: build_split(item, f"{name}/{key}", source, config, device) for key, item in dataset.items()}
        return {key: batches for key, batches in sets.items() if batches is not None} or None  # type: ignore[misc]
    batch = config.batch
    return EvalBatches(
        _checked_dataset(dataset, name.replace("/", ".")),
        batch.eval or min(batch.micro or batch.size, max(batch.size // world_size(), 1)),
        limit=config.diagnose.eval_batches,
        collate_fn=getattr(source, "eval_collate_fn", getattr(source, "collate_fn", None)),
        name=f"data.{name}".replace("/", "."),
        split=name,
        batch_sampler=_sampler(source, "eval_batch_sampler", dataset),
        **_loader_options(source, config, device),
    )


def _with_stages(train: TrainBatches, config: DictConfig, sizes_for: SizesFor) -> TrainBatches:
    """A stage may begin after so many epochs, whose steps rest on the stages before it."""
    asked = [(1, config.batch.size)]

    def planned() -> BatchPlan:
        return replace(train.plan, sizes=sizes_for(asked))

    def to_steps(epochs: Fraction) -> Any:
        return planned().steps_to(epochs * (train.source.epoch_length or 0))

    for stage in config.batch.stages:
        if isinstance(stage.from_step, str):
            length = steps_of("batch.stages", stage.from_step, config, to_steps if train.source.epoch_length else None)
            stage.from_step = max(math.ceil(length), 1) + 1
            if stage.from_step == asked[-1][0]:  # In a short run, rounding may leave a stage no step.
                asked.pop()
        if stage.from_step <= asked[-1][0]:
            raise Mistake(
                f"batch.stages must begin after step 1 and rise, but {stage.from_step} follows {asked[-1][0]}."
            )
        asked.append((stage.from_step, stage.size))
    (_, size), *stages = sizes_for(asked)
    return replace(train, size=size, stages=stages) if stages or size != train.size else train


def _resolve(config: DictConfig, train: TrainBatches) -> dict[str, Period]:
    """Give `config` its lengths in steps. Returns the periods that were in epochs or percent, which are not rounded."""
    keys = ["checkpoint.keep_every", *(f"every.{name!s}" for name in config.every)]
    texts = {key: str(OmegaConf.select(config, key, throw_on_resolution_failure=False)) for key in keys}
    source: Any = train.source
    resolve_lengths(config, source.steps_in)
    convert_values(config)  # Those that depend on a length could not be converted before.
    periods = {key: source.period_of(epochs) for key, text in texts.items() if (epochs := epochs_of(text))}
    shares = {key: steps_of(key, text, config, None) for key, text in texts.items() if PERCENT.fullmatch(text)}
    return periods | {key: Period(steps) for key, steps in shares.items() if steps}


def _loader_options(source: Any, config: DictConfig, device: torch.device) -> dict[str, Any]:
    sharded = getattr(source, "sharded", None)
    if sharded not in (True, False, None):
        raise Mistake(f"data.sharded must be true, false or null, not {sharded!r}.")
    return {
        "workers": config.batch.workers,
        "seed": config.seed,
        "device": device,
        "sharded": sharded,
        "worker_init_fn": getattr(source, "worker_init_fn", None),
    }


def _sampler(source: Any, name: str, dataset: Any) -> Any:
    """One that the config leaves `_partial_`, or that is a function, is given the dataset."""
    sampler: Any = getattr(source, name, None)
    is_factory = hasattr(sampler, "func") if name == "sampler" else callable(sampler)
    return (
        sampler(dataset) if is_factory and (isinstance(sampler, type) or not isinstance(sampler, Iterable)) else sampler
    )


def _check_batch_keys(config: DictConfig, sampler: Any, batch_sampler: Any) -> None:
    if batch_sampler is None and config.batch.per_step > 1:
        raise Mistake("batch.per_step counts the lists of a data.batch_sampler, but there is none; set batch.size.")
    if batch_sampler is not None and config.batch.stages:
        raise Mistake("batch.stages has no effect under data.batch_sampler, whose lists set the sizes.")
    if batch_sampler is not None and sampler is not None and getattr(batch_sampler, "sampler", None) is not sampler:
        raise Mistake("data.sampler has no effect beside data.batch_sampler, which sets the order.")


def _checked_dataset(dataset: Any, name: str) -> Any:
    if isinstance(dataset, DataLoader):
        raise Mistake(f"data.{name} is a DataLoader; give its Dataset, and set the `batch` keys instead.")
    if name == "train" and isinstance(dataset, Mapping) and any(isinstance(key, str) for key in dataset):
        raise Mistake("data.train is a dict; to train on several datasets, make a scaffold.training.Mixture of them.")
    if isinstance(dataset, IterableDataset):
        return dataset
    if not hasattr(dataset, "__len__"):
        raise Mistake(f"data.{name} is a {type(dataset).__name__}; it must have a length, or be an IterableDataset.")
    if len(dataset) == 0:
        raise Mistake(f"data.{name} is empty.")
    return dataset


def _check_attributes(source: Any) -> None:
    in_use = [
        getattr(source, name, None)
        for name in ("sampler", "batch_sampler", "eval_batch_sampler", "collate_fn", "eval_collate_fn")
    ]
    for name, advice in (REFUSED_ATTRIBUTES | IGNORED_ATTRIBUTES).items():
        value = getattr(source, name, None)
        if value is None or any(value is used for used in in_use):
            continue
        if name in REFUSED_ATTRIBUTES:
            raise Mistake(f"data.{name} would have no effect; {advice}.")
        log.warning("data.%s has no effect on loading; %s.", name, advice)
    if not hasattr(source, "collate_fn") and hasattr(source.train, "collate_fn"):
        log.warning("data.train.collate_fn has no effect; make it the data's own `collate_fn`.")


def _first_batch(train: TrainBatches) -> Any:
    if isinstance(train.source, IndexedSource):
        indices, _ = train.source.order.samples_at(np.arange(min(train.size, train.source.epoch_length)))
        return Subset(train.dataset, indices.tolist())
    uncollated = replace(train, collate_fn=list, device="cpu", steps=1)
    _, batch = next(uncollated.after())
    uncollated.close()
    by_rank = all_gather_object([sample for micro in batch.micros for sample in micro.data])
    return [sample for samples in by_rank for sample in samples]


def build(
    config: DictConfig, device: torch.device, fresh: bool, sizes_for: SizesFor = list, source: Any = None
) -> tuple[Task, Data]:
    """The task and its data. Only a `fresh` run reads `init_from`: any other is about to load a checkpoint."""
    source = build_source(config) if source is None else source
    data = build_batches(source, config, device, sizes_for)
    if data.val is None and isinstance(source, NoData) and _ranks_by_own_score(config):
        data.val = EvalBatches(None, 1, seed=config.seed, device=device)
    elif data.val is None:
        _monitor_without_validation(config)
    recipe = _recipe(config, device, data.train.steps)
    model = recipe.parallel.build(lambda: build_model(config, source), device, PRECISIONS[recipe.precision])
    if fresh and config.init_from is not None:
        load_initial_weights(model, _weights_path(config.init_from), list(config.init_skip))
    _check_parameter_patterns(model, config)
    recipe = replace(recipe, frozen_names=_freeze(model, list(config.freeze)))
    reseed(config.seed, "task", device=device)
    task = bind_target(config.task)(model=model, recipe=recipe, **_arguments_from_data(config, "task", source))
    check_names(task)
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
    if any(batches.dataset is not None for batches in sets_of(data.val).values()):
        before = snapshot_before_evaluation(task)
        _try_evaluation(task, data, metric)
        undo_evaluation(before)


def _try_evaluation(task: Task, data: Data, metric: str | None) -> None:
    sets = sets_of(data.val)
    produced = []
    for prefix, batches in sets.items():
        evaluator = Evaluator(task, batches)
        first = evaluator.first()
        with task.evaluating():
            names = list(as_means(evaluator.forward(first), 1))
            _check_pictures(evaluator)
        produced += [f"val/{prefix}{name}" for name in names] + [f"train/{name}" for name in names]
    if metric is None or metric in produced or not sets:
        return
    # It may be one that `summarize` computes from the whole split.
    produced = list(dict.fromkeys([*produced, *numbers_in(evaluate(task, data.val) or {}, "val/")]))
    if metric not in produced:
        raise Mistake(f"monitor.metric={metric} is not produced by the task, which gives {listed(produced, 20)}.")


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


def _check_pictures(evaluator: Evaluator) -> None:
    try:
        pictures = evaluator.illustrate()
    except AttributeError as error:
        if error.obj is not evaluator.task and error.obj is not None:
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


def set_up_torch(config: DictConfig, threads: int, local_rank: int = 0, processes: int = 1) -> torch.device:
    """Set torch's determinism, threads and current device as the config says. Returns the device."""
    set_determinism(config.determinism)
    # Kernels round by their thread count, which launchers vary with the number of processes.
    torch.set_num_threads(config.threads or (1 if config.determinism == "exact" else threads))
    torch.autograd.set_detect_anomaly(config.diagnose.anomaly)
    if config.tf32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        torch.backends.cuda.matmul.allow_tf32 = True
    device = choose_device(config.device, local_rank, processes, layout_of(config).needs_process_group)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@contextmanager
def torch_settings_kept() -> Iterator[None]:
    """Undo `set_up_torch` afterwards, for a process that lives on, as a notebook's does."""
    cudnn = torch.backends.cudnn
    threads = torch.get_num_threads()
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    switches = cudnn.deterministic, cudnn.benchmark
    matmul = torch.backends.cuda.matmul
    precision = matmul.fp32_precision  # Reading `allow_tf32` raises once the user has set this.
    try:
        with torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled()):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(is_deterministic, warn_only=warn_only)
        cudnn.deterministic, cudnn.benchmark = switches
        if matmul.fp32_precision != precision:
            matmul.allow_tf32 = precision == "tf32"
            matmul.fp32_precision = precision


def choose_device(name: str, local_rank: int, processes: int, needs_group: bool = False) -> torch.device:
    can_use_mps = processes == 1 and not needs_group  # It has no collectives.
    if name == "auto":
        name = _best_device_type(can_use_mps)
    if name == "mps" and not can_use_mps:
        raise Mistake("device=mps works with neither several processes nor distributed=fsdp; use device=cpu.")
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if not torch.get_device_module(device).is_available():
        raise Mistake(f"device={name}, but this torch finds no such GPU; use device=auto or device=cpu.")
    index = (0 if _has_own_gpus(processes) else local_rank) + (device.index or 0)
    count = torch.get_device_module(device).device_count()
    if index >= count:
        raise Mistake(f"device={name} means GPU {index} for local rank {local_rank}, but there are only {count}.")
    return torch.device(device.type, index)


def gpu_name(device: torch.device) -> str | None:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return None if device.type == "cpu" else device.type


def _has_own_gpus(processes: int) -> bool:
    """Whether each rank is a Slurm task that is shown only its own GPUs, by --gpus-per-task or --gpu-bind."""
    env = os.environ
    binding = env.get("SLURM_TRES_BIND", "") + env.get("SLURM_TRES_PER_TASK", "")
    is_bound = "SLURM_GPUS_PER_TASK" in env or "SLURM_GPU_BIND" in env or "gpu" in binding
    is_unbound = "none" in env.get("SLURM_GPU_BIND", "") + binding
    return is_bound and not is_unbound and env.get("SLURM_STEP_NUM_TASKS") == str(processes)


def _best_device_type(can_use_mps: bool) -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if can_use_mps and torch.backends.mps.is_available() else "cpu"
