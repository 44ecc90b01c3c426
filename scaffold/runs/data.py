"""From the `data` section of a config to the batches of each split."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch.utils.data import DataLoader, IterableDataset, Subset

from scaffold.config.check import convert_values
from scaffold.config.lengths import resolve_lengths
from scaffold.config.targets import build_target
from scaffold.distributed import world_size
from scaffold.distributed.collectives import all_gather_object
from scaffold.errors import Mistake
from scaffold.seeding import reseed
from scaffold.training import EvalBatches, TrainBatches
from scaffold.training.evaluation import Split, sets_of

log = logging.getLogger(__name__)

# Attributes that a data object may have been given in the belief that they act, each with what to do instead.
REFUSED_ATTRIBUTES = {
    "batch_sampler": "give data.sampler the indices one by one, and set batch.size",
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
    exact_lengths: dict[str, Fraction] = field(default_factory=dict)  # in steps, by a text such as "3ep"

    def close(self) -> None:
        """End all loader workers."""
        self.train.close()
        for batches in (*sets_of(self.val).values(), *sets_of(self.test).values()):
            batches.close()


def build_source(config: DictConfig) -> Any:
    """The user's data object, which has `train`, `val` and perhaps more; docs/data.md lists it."""
    reseed(config.seed, "data")
    try:
        source = build_target(config.data)
    except FileNotFoundError as error:
        raise Mistake(f"data: {error}") from error
    return SimpleNamespace(**source) if isinstance(source, dict) else source


def build_batches(source: Any, config: DictConfig, device: torch.device) -> Data:
    """Cut the data object's splits into batches. This also gives `config` its lengths in steps, in place."""
    if getattr(source, "train", None) is None or not hasattr(source, "val"):
        absent = "train" if getattr(source, "train", None) is None else "val"
        raise Mistake(f"data has no `{absent}`; it needs `train` and `val`, which may be None, and may have `test`.")
    _check_attributes(source)
    dataset = _checked_dataset(source.train, "train")
    train = TrainBatches(
        dataset,
        config.batch.size,
        steps=0,
        micro=config.batch.micro,
        whole_micros=config.determinism == "exact",
        sampler=_sampler(source),
        collate_fn=getattr(source, "collate_fn", None),
        **_loader_options(source, config, device),
    )
    exact_lengths = resolve_lengths(config, train.order.epoch_length if train.order else None)
    convert_values(config)  # Those that depend on a length could not be converted before.
    train.steps = config.steps
    if config.diagnose.overfit:
        one_batch = _first_batch(train)
        train = replace(train, dataset=one_batch, sampler=range(len(one_batch)))
        return Data(train, build_split(one_batch, "val", source, config, device), None, exact_lengths)
    val = build_split(source.val, "val", source, config, device)
    test = build_split(getattr(source, "test", None), "test", source, config, device)
    return Data(train, val, test, exact_lengths)


def build_split(dataset: Any, name: str, source: Any, config: DictConfig, device: torch.device) -> Split:
    """The batches in which a dataset, or each of a dict of them, is evaluated."""
    if dataset is None:
        return None
    if isinstance(dataset, Mapping) and dataset and all(isinstance(key, str) for key in dataset):
        sets = {key: build_split(item, f"{name}.{key}", source, config, device) for key, item in dataset.items()}
        return {key: batches for key, batches in sets.items() if batches is not None} or None  # type: ignore[misc]
    batch = config.batch
    return EvalBatches(
        _checked_dataset(dataset, name),
        batch.eval or min(batch.micro or batch.size, max(batch.size // world_size(), 1)),
        limit=config.diagnose.eval_batches,
        collate_fn=getattr(source, "eval_collate_fn", getattr(source, "collate_fn", None)),
        name=f"data.{name}",
        **_loader_options(source, config, device),
    )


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


def _sampler(source: Any) -> Any:
    """A sampler that the config leaves `_partial_` is given the training set."""
    sampler: Any = getattr(source, "sampler", None)
    return sampler(source.train) if hasattr(sampler, "func") and not isinstance(sampler, Iterable) else sampler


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
    in_use = [getattr(source, name, None) for name in ("sampler", "collate_fn", "eval_collate_fn")]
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
    """The samples of the first step, as a dataset."""
    if train.order:
        indices, _ = train.order.samples_at(np.arange(min(train.size, train.order.epoch_length)))
        return Subset(train.dataset, indices.tolist())
    uncollated = replace(train, collate_fn=list, device="cpu", steps=1)
    _, batch = next(uncollated.after())
    uncollated.close()
    by_rank = all_gather_object([sample for micro in batch.micros for sample in micro.data])
    return [sample for samples in by_rank for sample in samples]
