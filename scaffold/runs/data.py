"""From the `data` section of a config to the batches of each split."""

import logging
import math
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
from omegaconf import DictConfig
from torch.utils.data import DataLoader, IterableDataset, Subset

from scaffold.config.targets import build_target
from scaffold.distributed import world_size
from scaffold.errors import Mistake
from scaffold.seeding import reseed
from scaffold.training import EvalBatches, TrainBatches

log = logging.getLogger(__name__)


@dataclass
class Data:
    """The batches of each split."""

    train: TrainBatches
    val: EvalBatches
    test: EvalBatches | None

    def close(self) -> None:
        """End all loader workers."""
        self.train.close()
        self.val.close()
        if self.test is not None:
            self.test.close()


def build_source(config: DictConfig) -> Any:
    """The user's data object, which has `train`, `val` and perhaps `test` and `collate_fn`."""
    reseed(config.seed, "data")
    try:
        source = build_target(config.data)
    except FileNotFoundError as error:
        raise Mistake(f"data: {error}") from error
    return SimpleNamespace(**source) if isinstance(source, dict) else source


def build_batches(source: Any, config: DictConfig, device: torch.device) -> Data:
    """Cut the data object's splits into batches, as the `batch` keys say."""
    train = _split(source, "train")
    val = _split(source, "val")
    test = _split(source, "test", required=False)
    batch = config.batch
    is_stream = isinstance(train, IterableDataset)
    if is_stream and config.steps is None:
        raise Mistake("data.train is a stream, which has no length to count epochs by; set steps=.")
    if is_stream and batch.workers:
        log.info("Streams are read in the training process, so batch.workers does not apply to them.")
    steps = config.steps or math.ceil(config.epochs * len(train) / batch.size)
    if config.diagnose.overfit:
        train = list(islice(train, batch.size)) if is_stream else Subset(train, range(min(batch.size, len(train))))
        val = train
        test = None
    options: dict[str, Any] = {
        "workers": batch.workers,
        "seed": config.seed,
        "device": device,
        "collate_fn": getattr(source, "collate_fn", None),
    }
    eval_size = min(batch.micro or batch.size, batch.size // world_size())
    limit = config.diagnose.eval_batches
    return Data(
        train=TrainBatches(train, batch.size, steps, micro=batch.micro, **options),
        val=EvalBatches(val, eval_size, limit=limit, **options),
        test=None if test is None else EvalBatches(test, eval_size, limit=limit, **options),
    )


def _split(source: Any, name: str, required: bool = True) -> Any:
    dataset = getattr(source, name, None)
    if dataset is None and required:
        raise Mistake(f"data has no `{name}`; it needs `train` and `val`, and may have `test`.")
    if isinstance(dataset, DataLoader):
        raise Mistake(f"data.{name} is a DataLoader; give its Dataset, and set the `batch` keys instead.")
    if dataset is not None and not isinstance(dataset, IterableDataset) and len(dataset) == 0:
        raise Mistake(f"data.{name} is empty.")
    return dataset
