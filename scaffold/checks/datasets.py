"""Checks that every rank and every loader worker sees the same dataset."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from scaffold.base.findings import Finding
from scaffold.building.data import Data
from scaffold.checks.base import Check
from scaffold.distributed.collectives import all_gather_object, world_size
from scaffold.errors import comma_list
from scaffold.state.hashing import hash_of
from scaffold.state.outline import outline
from scaffold.state.walk import Node
from scaffold.training import Batch, TrainBatches
from scaffold.training.evaluation import sets_of

SAMPLES_COMPARED = 8
VALUES_COMPARED_BETWEEN_RANKS = 20_000
VALUES_WATCHED_FOR_WORKERS = 300


class SameDataCheck(Check):
    """Finds an indexed dataset that differs between the ranks, as after an unseeded split."""

    def __init__(self, data: Data) -> None:
        self.data = data

    def before_first_batch(self, steps_done: int) -> Iterator[Finding]:
        if world_size() == 1:
            return
        train: Any = self.data.train
        yield from _compare(
            "data.train", train.dataset, lambda: train.source.peek_samples(steps_done, SAMPLES_COMPARED)
        )
        for batches in sets_of(self.data.val).values():
            yield from _compare(batches.name, batches.dataset, partial(batches.peek_samples, SAMPLES_COMPARED))


def _compare(name: str, dataset: Any, read_samples: Callable[[], Any]) -> Iterator[Finding]:
    if dataset is None or isinstance(dataset, IterableDataset):
        return
    contents = outline(dataset, name, limit=VALUES_COMPARED_BETWEEN_RANKS)
    hashes = all_gather_object(hash_of([len(dataset), *contents.values()]))
    if len(set(hashes)) == 1:
        return
    # What the datasets hold may differ harmlessly, as by a path, so samples decide. But a sample may carry something
    # that differs every time, such as a timing, and then only the lengths can be compared.
    samples = hash_of(read_samples())
    is_repeatable = samples == hash_of(read_samples())
    if not all(all_gather_object(is_repeatable)):
        samples = ""
    by_rank = all_gather_object((len(dataset), samples))
    for rank, found in enumerate(by_rank):
        if found != by_rank[0]:
            yield Finding(
                "data_differs_between_ranks",
                f"{name} differs between ranks 0 and {rank}, so samples are lost or leak between the splits. Every "
                "rank must build the same whole dataset: sort what comes from a set or a folder, and seed any split.",
            )
            return


class StaleWorkersCheck(Check):
    """Finds a training set that was changed after the loader's workers took their copies of it."""

    def __init__(self, train: TrainBatches) -> None:
        self.train = train
        self._as_workers_have_it: dict[str, str] = {}

    def before_first_batch(self, steps_done: int) -> Iterable[Finding]:
        dataset = self.train.dataset
        if self.train.workers and not isinstance(dataset, IterableDataset) and not hasattr(dataset, "set_epoch"):
            self._as_workers_have_it = self._outline()
        return ()

    def after_first_step(self, batch: Batch) -> Iterable[Finding]:
        return self.before_save(batch.step)

    def before_save(self, step: int) -> Iterator[Finding]:
        if not self._as_workers_have_it:
            return
        now = self._outline()
        changed = [name for name, text in self._as_workers_have_it.items() if now.get(name, text) != text]
        if changed:
            yield Finding(
                "stale_workers",
                f"{comma_list(changed, 3)} has changed, but the loader's workers keep the copy that they began with. "
                "Compute it in the dataset's `set_epoch`, keep it on the task, or set batch.workers=0.",
            )

    def _outline(self) -> dict[str, str]:
        return outline(self.train.dataset, "data.train", limit=VALUES_WATCHED_FOR_WORKERS, ignore=_may_be_shared)


def _may_be_shared(node: Node) -> bool:
    """Return whether a value may lie in shared memory, where the workers do see a change."""
    if isinstance(node.value, np.ndarray):
        return not node.value.flags.owndata
    if isinstance(node.value, Tensor):
        return not node.value.is_sparse and node.value.is_shared()
    return type(node.value).__module__.startswith("multiprocessing.")
