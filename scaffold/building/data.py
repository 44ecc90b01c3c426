"""Builds the user's data object from a config, and the batches of each split from that object."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf
from torch.utils.data import DataLoader, IterableDataset, Subset

from scaffold.base.formats import RULES, flatten
from scaffold.base.markers import Handle
from scaffold.config.check import resolved
from scaffold.config.lengths import parse_epochs, parse_percent
from scaffold.config.resolve import build_target, length_in_steps
from scaffold.config.schedule_units import with_epochs_as_whole_run
from scaffold.config.schema import AUTO
from scaffold.distributed.collectives import all_gather_object, world_size
from scaffold.errors import Mistake
from scaffold.loading.batches import plan_of_lists
from scaffold.loading.indexed_source import IndexedSource
from scaffold.loading.mixture import Mixture
from scaffold.loading.plan import BatchPlan, Period, Sizes, split_batch
from scaffold.loading.streams import Stream
from scaffold.seeding import reseed
from scaffold.training import EvalBatches, TrainBatches
from scaffold.training.evaluation import Split, sets_of

log = logging.getLogger(__name__)

# Maps the batch sizes that a config asks for to those that the run uses. A resumed run keeps those of its past steps.
SizesFor = Callable[[Sizes], Sizes]

# The library does not read these attributes of a data object, though a user may expect it to. Each has its remedy.
REJECTED_ATTRIBUTES = {
    "train_batch_sampler": "name it `batch_sampler`",
    "val_batch_sampler": "name it `eval_batch_sampler`",
    "test_batch_sampler": "name it `eval_batch_sampler`",
    "train_sampler": "name it `sampler`",
    "val_sampler": "an evaluation reads every sample, so use a Subset",
    "test_sampler": "an evaluation reads every sample, so use a Subset",
    "eval_sampler": "an evaluation reads every sample, so use a Subset",
    "train_collate_fn": "name it `collate_fn`",
    "val_collate_fn": "name it `eval_collate_fn`",
    "test_collate_fn": "name it `eval_collate_fn`",
}
# The data object may use these for a purpose of its own, so they are only mentioned in the log.
IGNORED_ATTRIBUTES = {
    "batch_size": "batch.size sets it",
    "num_workers": "batch.workers sets it",
    "drop_last": "epochs are concatenated, so every batch is full",
    "train_dataloader": "data.train is read instead",
    "train_loader": "data.train is read instead",
}
SEED_KEY = re.compile(r"(?i)(seeds?|random_state)$")
USED_ATTRIBUTES = ("sampler", "batch_sampler", "eval_batch_sampler", "collate_fn", "eval_collate_fn")


@dataclass
class Data(Handle):
    """The batches of each split. `val` and `test` may also be None, or a dict of several sets by name."""

    train: TrainBatches
    val: Split
    test: Split
    periods: dict[str, Period] = field(default_factory=dict)  # those written like `every.eval=1ep`, by dotted key

    def streams(self) -> list[Stream]:
        """Return the streams that read the IterableDatasets of the training and validation splits."""
        streams = [getattr(self.train.source, "stream", None)]
        for batches in sets_of(self.val).values():
            streams.append(batches.stream)
        return [stream for stream in streams if stream]

    def by_name(self) -> dict[str, TrainBatches | EvalBatches]:
        """Return the batches of each dataset, by a name such as `data.train` or `data.val.clean`."""
        named: dict[str, TrainBatches | EvalBatches] = {"data.train": self.train}
        for batches in (*sets_of(self.val).values(), *sets_of(self.test).values()):
            named[batches.name] = batches
        return named

    def close(self) -> None:
        """Stop the loader workers of every split."""
        for batches in self.by_name().values():
            batches.close()


class ResolvedData(NamedTuple):
    """The batches, with the read-only config in which their lengths have been converted to steps."""

    config: DictConfig
    data: Data


class _StagePlan(NamedTuple):
    """The batch sizes of a run whose config may have `batch.stages`."""

    starts: list[int]  # the first step of each stage in the config
    sizes: Sizes  # the batch sizes that the run uses


def check_batch_fits_processes(config: DictConfig, processes: int) -> None:
    """Raise a Mistake if a batch cannot be divided among this number of processes. The check needs no data."""
    batch = config.batch
    if batch.micro == AUTO and config.distributed.strategy == "fsdp":
        raise Mistake("batch.micro=auto tries the whole model on each GPU, so under FSDP you must give a number.")
    if batch.per_step > 1:
        plan_of_lists(batch.per_step, processes)
        return
    sizes = [batch.size]
    for stage in batch.stages:
        sizes.append(stage.size)
    for size in sizes:
        split_batch(
            size, 1 if batch.micro == AUTO else batch.micro, processes, whole_micros=config.determinism == "exact"
        )


def build_source(config: DictConfig) -> Any:
    """Build the user's data object, which has `train`, `val` and the optional attributes that docs/data.md lists."""
    reseed(config.seed, "data")
    try:
        source = build_target(config.data)
    except FileNotFoundError as error:
        raise Mistake(f"data: {error}") from error
    if isinstance(source, dict):
        return SimpleNamespace(**source)
    return source


def build_batches(
    source: Any,
    config: DictConfig,
    device: torch.device,
    sizes_for: SizesFor,
    rules: int = RULES,
    known_epochs: str = "",
) -> ResolvedData:
    """Build the batches of each split, and resolve the config, which needs the length of the training set."""
    _check_splits_exist(source)
    _check_unused_attributes(source)
    train = _build_train_batches(source, config, device, rules, known_epochs)
    stage_starts = []
    if train.batch_sampler is None:
        stage_plan = _plan_stages(train, config, sizes_for)
        stage_starts = stage_plan.starts
        train = _with_sizes(train, stage_plan.sizes)

    train_source: Any = train.source
    written = config
    if rules >= 2:
        written = with_epochs_as_whole_run(config)
    config = resolved(written, train_source.steps_in, stage_starts)
    periods = _exact_periods(written, config.steps, train)
    train.steps = config.steps

    if config.diagnose.overfit:
        train = _repeating_first_batch(train)
        val = build_split(train.dataset, "val", source, config, device, rules)
        test = None
    else:
        val = build_split(source.val, "val", source, config, device, rules)
        test = build_split(getattr(source, "test", None), "test", source, config, device, rules)
    return ResolvedData(config, Data(train, val, test, periods))


def build_split(
    dataset: Any, name: str, source: Any, config: DictConfig, device: torch.device, rules: int = RULES
) -> Split:
    """Build the evaluation batches of a dataset, or a dict of them for a dict of datasets. None stays None."""
    if dataset is None:
        return None
    if _is_dict_of_datasets(dataset):
        sets: dict[str, Any] = {}
        for key, item in dataset.items():
            batches = build_split(item, f"{name}/{key}", source, config, device, rules)
            if batches is not None:
                sets[key] = batches
        return sets or None

    dotted_name = name.replace("/", ".")
    _check_dataset(dataset, dotted_name)
    train_collate_fn = _collate_fn(source, dataset, rules)
    return EvalBatches(
        dataset,
        _eval_batch_size(config),
        limit=config.diagnose.eval_batches,
        collate_fn=getattr(source, "eval_collate_fn", train_collate_fn),
        name=f"data.{dotted_name}",
        split=name,
        batch_sampler=_sampler(source, "eval_batch_sampler", dataset),
        **_loader_options(source, config, device, rules),
    )


def _is_dict_of_datasets(dataset: Any) -> bool:
    """Return whether this maps names to datasets. A mapping with other keys is itself a dataset."""
    if not isinstance(dataset, Mapping) or not dataset:
        return False
    return all(isinstance(key, str) for key in dataset)


def _eval_batch_size(config: DictConfig) -> int:
    """Return `batch.eval` or, by default, the size of a training micro-batch."""
    batch = config.batch
    if batch.eval:
        return batch.eval
    per_process = max(batch.size // world_size(), 1)
    return min(batch.micro or batch.size, per_process)


def _build_train_batches(
    source: Any, config: DictConfig, device: torch.device, rules: int, known_epochs: str
) -> TrainBatches:
    """Build the training batches with one batch size and no steps. `build_batches` sets the stages and the length."""
    dataset = source.train
    _check_dataset(dataset, "train")
    sampler = _sampler(source, "sampler", dataset)
    batch_sampler = _sampler(source, "batch_sampler", dataset)
    _check_batch_keys(config, sampler, batch_sampler)
    has_own_order = sampler is not None or batch_sampler is not None or isinstance(dataset, IterableDataset)
    if getattr(source, "shuffle", None) is False and not has_own_order and rules >= 2:
        if isinstance(dataset, Mixture):
            raise Mistake("data.shuffle is false, but a Mixture is always shuffled. Use a ConcatDataset instead.")
        sampler = range(len(dataset))
    size = config.batch.size
    if batch_sampler is not None:
        size = config.batch.per_step
    return TrainBatches(
        dataset,
        size,
        steps=0,
        micro=config.batch.micro,
        whole_micros=config.determinism == "exact",
        sampler=sampler,
        batch_sampler=batch_sampler,
        known_epochs=known_epochs,
        collate_fn=_collate_fn(source, dataset, rules),
        **_loader_options(source, config, device, rules),
    )


def _plan_stages(train: TrainBatches, config: DictConfig, sizes_for: SizesFor) -> _StagePlan:
    """Compute the first step of each of `batch.stages`, and the batch sizes of the whole run.

    A stage may begin after a number of epochs. How many steps those take depends on the stages before it.
    """
    asked = [(1, config.batch.size)]
    epoch_length = train.source.epoch_length

    def to_steps(epochs: Fraction) -> Any:
        plan_so_far: BatchPlan = replace(train.plan, sizes=sizes_for(asked))
        return plan_so_far.steps_to(epochs * (epoch_length or 0))

    starts = []
    for stage in config.batch.stages:
        start = stage.from_step
        previous_start, _ = asked[-1]
        if isinstance(start, str):
            steps_before = length_in_steps("batch.stages", start, config, to_steps if epoch_length else None)
            start = max(math.ceil(steps_before), 1) + 1
            if start == previous_start:  # In a short run, rounding may leave the previous stage with no step.
                asked.pop()
                previous_start, _ = asked[-1]
        if start <= previous_start:
            raise Mistake(f"batch.stages must begin after step 1 and rise, but {start} follows {previous_start}.")
        starts.append(start)
        asked.append((start, stage.size))
    return _StagePlan(starts, sizes_for(asked))


def _with_sizes(train: TrainBatches, sizes: Sizes) -> TrainBatches:
    _, first_size = sizes[0]
    stages = list(sizes[1:])
    if not stages and first_size == train.size:
        return train
    return replace(train, size=first_size, stages=stages)


def _exact_periods(written: DictConfig, steps: int, train: TrainBatches) -> dict[str, Period]:
    """Return the periods that the config gives in epochs or in percent, by dotted key, for a run of `steps` steps.

    The resolved config has them rounded up. A `Period` is exact, so that rounding errors do not add up over the run.
    """
    keys = ["checkpoint.keep_every"]
    for name in written.every:
        keys.append(f"every.{name!s}")
    train_source: Any = train.source
    periods = {}
    for key in keys:
        text = str(OmegaConf.select(written, key, throw_on_resolution_failure=False))
        epochs = parse_epochs(text)
        fraction = parse_percent(text)
        if epochs:
            periods[key] = train_source.period_of(epochs)
        elif fraction and steps:
            periods[key] = Period(steps * fraction)
    return periods


def _loader_options(source: Any, config: DictConfig, device: torch.device, rules: int) -> dict[str, Any]:
    """Return the arguments that `TrainBatches` and `EvalBatches` share."""
    return {
        "workers": config.batch.workers,
        "seed": config.seed,
        "device": device,
        "sharded": getattr(source, "sharded", None),
        "worker_init_fn": getattr(source, "worker_init_fn", None),
        "salt": seeds_in(config, "data") if rules >= 2 else "",
    }


def seeds_in(config: DictConfig, *sections: str) -> str:
    """Return the values of the keys in these sections that are named like a seed, as text, or "" if there are none.

    The library seeds the RNGs that the user's objects hold. With this text in those seeds, such a key keeps its effect.
    """
    seeds = []
    for section in sections:
        for key in sorted(flatten({section: OmegaConf.to_container(config[section])})):
            if SEED_KEY.search(key):
                seeds.append(f"{key}={OmegaConf.select(config, key)}")
    return "".join(seeds)


def _collate_fn(source: Any, dataset: Any, rules: int) -> Any:
    """Return the data object's `collate_fn` or, if it has no such attribute, the dataset's own."""
    while isinstance(dataset, Subset) and not hasattr(dataset, "collate_fn"):
        dataset = dataset.dataset
    of_dataset = getattr(dataset, "collate_fn", None) if rules >= 2 else None
    return getattr(source, "collate_fn", of_dataset)


def _sampler(source: Any, name: str, dataset: Any) -> Any:
    """Return the data object's sampler of this name, or None. A factory, as `_partial_` makes, gets the dataset."""
    sampler: Any = getattr(source, name, None)
    if isinstance(sampler, Iterable) and not isinstance(sampler, type):
        return sampler
    is_factory = callable(sampler)
    if name == "sampler":  # Only a partial is a factory for this one, and a plain function is passed on as it is.
        is_factory = hasattr(sampler, "func")
    if is_factory:
        return sampler(dataset)
    return sampler


def _check_splits_exist(source: Any) -> None:
    advice = "it needs `train` and `val`, which may be None, and may have `test`."
    if getattr(source, "train", None) is None:
        raise Mistake(f"data has no `train`; {advice}")
    if not hasattr(source, "val"):
        raise Mistake(f"data has no `val`; {advice}")


def _check_batch_keys(config: DictConfig, sampler: Any, batch_sampler: Any) -> None:
    """Raise a Mistake if a `batch` key or a sampler would be ignored."""
    if batch_sampler is None:
        if config.batch.per_step > 1:
            raise Mistake("batch.per_step counts the lists of a data.batch_sampler, but there is none; set batch.size.")
        return
    if config.batch.stages:
        raise Mistake("batch.stages has no effect with data.batch_sampler, whose lists set the batch sizes.")
    if sampler is not None and getattr(batch_sampler, "sampler", None) is not sampler:
        raise Mistake("data.sampler has no effect with data.batch_sampler, which sets the order.")


def _check_dataset(dataset: Any, name: str) -> None:
    if isinstance(dataset, DataLoader):
        raise Mistake(f"data.{name} is a DataLoader; give its Dataset, and set the `batch` keys instead.")
    if name == "train" and isinstance(dataset, Mapping) and any(isinstance(key, str) for key in dataset):
        raise Mistake("data.train is a dict; to train on several datasets, make a scaffold.training.Mixture of them.")
    if isinstance(dataset, IterableDataset):
        return
    if not hasattr(dataset, "__len__"):
        raise Mistake(f"data.{name} is a {type(dataset).__name__}; it must have a length, or be an IterableDataset.")
    if len(dataset) == 0:
        raise Mistake(f"data.{name} is empty.")


def _check_unused_attributes(source: Any) -> None:
    """Raise a Mistake, or log a note, if the data object has a loader setting under a name that is not read."""
    used_values = [getattr(source, name, None) for name in USED_ATTRIBUTES]
    for name, advice in (REJECTED_ATTRIBUTES | IGNORED_ATTRIBUTES).items():
        value = getattr(source, name, None)
        is_used_by_another_name = any(value is used for used in used_values)
        if value is None or is_used_by_another_name:
            continue
        if name in REJECTED_ATTRIBUTES:
            raise Mistake(f"data.{name} would have no effect; {advice}.")
        log.info("data.%s has no effect on loading; %s.", name, advice)


def _repeating_first_batch(train: TrainBatches) -> TrainBatches:
    """Return training batches in which every step has the samples of the first step, for `diagnose.overfit`."""
    samples = _samples_of_first_batch(train)
    in_order = range(len(samples))
    batch_sampler = None
    if train.batch_sampler is not None:
        batch_sampler = [in_order]
    return replace(train, dataset=samples, sampler=in_order, batch_sampler=batch_sampler, stages=())


def _samples_of_first_batch(train: TrainBatches) -> Any:
    """Return the first step's samples, of all ranks, as a dataset."""
    if isinstance(train.source, IndexedSource):
        count = min(train.size, train.source.epoch_length)
        indices, _ = train.source.order.samples_at(np.arange(count))
        return Subset(train.dataset, indices.tolist())

    # An IterableDataset has no indices, so each rank reads its share of one batch and keeps the samples.
    uncollated = replace(train, collate_fn=list, device="cpu", steps=1)
    _, batch = next(uncollated.after())
    uncollated.close()
    own_samples = []
    for micro in batch.micros:
        own_samples.extend(micro.data)
    all_samples = []
    for samples in all_gather_object(own_samples):
        all_samples.extend(samples)
    return all_samples
