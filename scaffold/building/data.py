"""From a config to the user's data object, and from that to the batches of each split."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf
from torch.utils.data import DataLoader, IterableDataset, Subset

from scaffold.base.markers import Handle
from scaffold.config.check import convert_values
from scaffold.config.resolve import (
    PERCENT,
    build_target,
    epochs_of,
    resolve_lengths,
    steps_of,
)
from scaffold.distributed.collectives import all_gather_object, world_size
from scaffold.errors import Mistake
from scaffold.loading.batches import IndexedSource, plan_of_lists
from scaffold.loading.plan import BatchPlan, Period, Sizes, split_batch
from scaffold.loading.streams import Stream
from scaffold.seeding import reseed
from scaffold.training import EvalBatches, TrainBatches
from scaffold.training.evaluation import (
    Split,
    sets_of,
)

log = logging.getLogger(__name__)

SizesFor = Callable[[Sizes], Sizes]  # from the batch sizes that a config asks for, to those that its run has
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
class Data(Handle):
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


def check_batch_fits_processes(config: DictConfig, processes: int) -> None:
    """Raise a Mistake if a batch cannot be divided among so many processes. It needs no data."""
    batch = config.batch
    if batch.per_step > 1:
        plan_of_lists(batch.per_step, processes)
        return
    for size in (batch.size, *(stage.size for stage in batch.stages)):
        split_batch(size, batch.micro, processes, whole_micros=config.determinism == "exact")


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
