"""Follows what the training loop changes in the datasets, as a curriculum does, for a resume and for the workers."""

import logging
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from scaffold.base.findings import Finding
from scaffold.base.patterns import is_within
from scaffold.building.data import Data
from scaffold.checks.base import Check
from scaffold.distributed.collectives import all_gather_object
from scaffold.errors import comma_list, type_name
from scaffold.loading.reading import epoch_setters
from scaffold.state.changes import Lost
from scaffold.state.objects import is_handle
from scaffold.state.watching import REMOVED, Watcher, is_plain
from scaffold.training import Batch, EvalBatches

log = logging.getLogger(__name__)


class DatasetChanges:
    """Tells what has changed in the datasets since the loop began. Create it before any of them is read."""

    def __init__(self, data: Data, foreign: Collection[int]) -> None:
        self._datasets = {name: batches.dataset for name, batches in data.by_name().items()}
        self._foreign = foreign
        self._changed_by_reading: dict[str, Any] = {}
        self.watch_from_now()

    def watch_from_now(self) -> None:
        """Forget the changes so far."""
        self.watchers = {name: Watcher(dataset, name, self._foreign) for name, dataset in self._datasets.items()}

    def note_changes_by_reading(self) -> None:
        """Call this once a few samples have been read. What has changed by then is a cache, a file or a counter."""
        for watcher in self.watchers.values():
            self._changed_by_reading |= watcher.changes()

    def changes(self) -> tuple[dict[str, Any], Lost, list[str]]:
        """Return the changed values to save, those that are lost, and the names of those that may be a cache.

        A counter of reads is saved. But the number of a cached file would be wrong without that file's contents, so
        nothing is saved of an object in which something has changed that is not plain.
        """
        values: dict[str, Any] = {}
        lost: Lost = {}
        suspects: list[str] = []
        has_cache = any(type(value) not in (int, float) for value in self._changed_by_reading.values())
        for name, watcher in self.watchers.items():
            dataset = self._datasets[name]
            changed = watcher.changes()
            suspects += changed
            if isinstance(dataset, IterableDataset) or any(epoch_setters(dataset)):  # It changes itself.
                continue
            if has_cache:
                changed = {
                    path: each for path, each in changed.items() if not is_within(path, self._changed_by_reading)
                }
            not_plain = [path for path, value in changed.items() if not is_plain(value)]
            owners = {path.rpartition(".")[0] for path in not_plain}
            values |= {path: value for path, value in changed.items() if not is_within(path, owners)}
            for path in not_plain:
                value = changed[path]
                may_be_cache = watcher.was_unset(path) or is_handle(value) or isinstance(value, dict | list)
                if not may_be_cache and value is not REMOVED:
                    lost[path] = f"of a dataset, only small plain values are saved, and not a {type_name(value)}"
        return values, lost, [path for path in suspects if path not in values]


class WorkerCopies(Check):
    """Keeps the workers' copies of the datasets up to date, or finds that this is not possible."""

    def __init__(self, data: Data) -> None:
        self._splits = {name: batches for name, batches in data.by_name().items() if batches.workers}
        self._watchers = {name: Watcher(batches.dataset, name) for name, batches in self._splits.items()}
        for name, batches in self._splits.items():
            if isinstance(batches, EvalBatches):
                batches.before_reading = partial(self._stop_if_changed, name)

    def stop_outdated_training(self) -> bool:
        """Stop the training set's workers if it has been assigned a new value, and return whether it has.

        The next read starts new workers. This is fast enough to call at every step.
        """
        watcher = self._watchers.get("data.train")
        if watcher is None or not watcher.has_changed_entries() or self._is_stream("data.train"):
            return False
        changed = watcher.changed_entries()
        if changed:
            log.debug("%s has changed, so the workers are restarted.", comma_list(changed, 3))
            self._stop("data.train")
        return bool(changed)

    def before_first_batch(self, steps_done: int) -> Iterable[Finding]:
        for name, watcher in self._watchers.items():
            if self._is_stream(name):
                watcher.reset()
            self._stop_if_changed(name)
        return ()

    def after_first_step(self, batch: Batch) -> Iterator[Finding]:
        return self.before_save(batch.step)

    def before_save(self, step: int) -> Iterator[Finding]:
        """Find a change within an array, which is too slow to look for at each step, and any change to a stream."""
        if not self._watchers:
            return
        own = []
        for name, watcher in self._watchers.items():
            if name == "data.train" or self._is_stream(name):
                own += [path for path, array in watcher.changed_arrays().items() if not _may_be_shared(array)]
            if self._is_stream(name):
                own += watcher.changed_entries()
        stale = max(all_gather_object(own))
        if stale:
            yield Finding(
                "stale_workers",
                f"{comma_list(stale, 3)} has changed, but the loader's workers keep the copy that they began with. "
                "Compute it in the dataset's `set_epoch`, or set batch.workers=0.",
            )

    def _is_stream(self, name: str) -> bool:
        return isinstance(self._splits[name].dataset, IterableDataset)

    def _stop_if_changed(self, name: str) -> None:
        if not self._is_stream(name) and self._watchers[name].changes():
            self._stop(name)

    def _stop(self, name: str) -> None:
        self._splits[name].close()
        self._watchers[name] = Watcher(self._splits[name].dataset, name)


def _may_be_shared(array: Any) -> bool:
    """Return whether an array may lie in shared memory, where the workers do see a change."""
    if isinstance(array, np.ndarray):
        return not array.flags.owndata
    return isinstance(array, Tensor) and array.is_shared()
