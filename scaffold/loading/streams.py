"""Divides the reading of an IterableDataset, called a stream here, among loader workers and ranks.

`stream_reader.py` iterates over the dataset within one process. `stream_source.py` makes a stream a training set.
"""

import copy
import itertools
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from scaffold.base.findings import Finding, report
from scaffold.distributed.collectives import all_gather_object, rank, world_size
from scaffold.errors import Mistake
from scaffold.loading.reading import Loader, LoaderOptions, MicroBatch
from scaffold.loading.stream_reader import Piece, StreamReader

log = logging.getLogger(__name__)
Sharded = bool | Mapping[str, bool] | None  # the data object's `sharded`: one value for all splits, or one for each
SAMPLES_COMPARED = (2, 256)  # between workers. The longer comparison is made only if the short one finds no difference.


def sharded_for_split(sharded: Sharded, split: str) -> bool | None:
    """Return what the data object's `sharded` says about a split. The key "val" also covers the split "val/clean"."""
    value: Any = sharded
    if isinstance(sharded, Mapping):
        group = split.partition("/")[0]
        value = sharded.get(split, sharded.get(group))
    if value not in (True, False, None):
        raise Mistake(f"data.sharded must be true, false or null, or a dict of those by split, not {sharded!r}.")
    return value


def not_repeatable(name: str) -> Finding:
    """Return the finding for a stream that does not give the same samples under the same seeds."""
    return Finding(
        "data_not_repeatable",
        f"{name} gives different samples each time that it is read, so no run could be repeated, and a resume would "
        "skip some samples and repeat others. Give its shuffle a seed that does not come from the clock or the system.",
    )


class Stream:
    """Owns the readers of one IterableDataset. Every rank must make the same calls.

    If the dataset splits itself by `get_worker_info()`, each worker has a reader. Any other dataset has one reader.
    """

    def __init__(self, dataset: Any, name: str, options: LoaderOptions, sharded: bool | None) -> None:
        self.dataset = dataset
        self.name = name
        self.options = options
        self.sharded = sharded  # whether the dataset gives each rank its own samples; None if nobody has said
        self.initial_state = None
        if hasattr(dataset, "state_dict"):
            self.initial_state = copy.deepcopy(dataset.state_dict())
        self.loaders: list[Loader] = []  # one for each reader
        self.seeded_rng_names: list[str] = []

    @property
    def shared(self) -> bool:
        """Return whether all ranks read the same samples, of which each rank keeps its share."""
        return not self.sharded or world_size() == 1

    def require_sharded(self) -> None:
        """Raise if there are several ranks and it is not known whether the dataset shards itself across them."""
        if self.sharded is None and world_size() > 1:
            raise Mistake(
                f"{self.name} is an IterableDataset, so on {world_size()} processes the data object needs `sharded`. "
                "Set `sharded = False` if every rank yields the same samples, or `sharded = True` if each yields only "
                'its own. If the splits differ, write `sharded = {"train": True, "val": False}`.'
            )

    def open(self, readers: int | None = None) -> None:
        """Start the readers, unless they are running. A checkpoint gives their number; without one, it is detected."""
        if self.loaders:
            return
        self.require_sharded()
        if readers is None:
            self._start_as_many_readers_as_needed()
        else:
            self._start_readers(readers)
        if not self.shared:
            self._stop_seeding_common_rngs()
        names = self.call_all("seeded_rng_names")[0]
        self.seeded_rng_names = [self.name + name for name in names]

    def read_once(self, micro_size: int) -> Iterator[MicroBatch]:
        """Begin one pass for an evaluation, and return an iterator over this rank's micro-batches."""
        self.open()
        self.call_all("begin_evaluation", (self.options.seed, "read-eval"))
        return self._evaluation_micros(micro_size)

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of `StreamReader` on each reader, and return the results."""
        request = (method, *arguments)
        # Every request is sent before any answer is awaited, so that the workers run in parallel.
        pending = [loader.read(iter([request])) for loader in self.loaders]
        return [next(answers) for answers in pending]

    @contextmanager
    def copy_in_workers(self) -> Iterator["Stream"]:
        """Yield a copy of this open stream that has its own workers, so that reading it does not affect this one."""
        readers = len(self.loaders) or 1
        clone = Stream(self.dataset, self.name, self.options._replace(workers=readers), self.sharded)
        clone.initial_state = self.initial_state  # The dataset may have been read since.
        clone._start_readers(readers)
        try:
            yield clone
        finally:
            clone.close()

    def close(self) -> None:
        """Stop the readers. `open` starts new ones."""
        for loader in self.loaders:
            loader.close()
        self.loaders = []

    def _start_readers(self, readers: int) -> None:
        self.close()
        options = self.options
        use_workers = readers > 1 or options.workers > 0
        for number in range(readers):
            reader = StreamReader(self.dataset, options.collate_fn, options.seed, self.initial_state, options.salt)
            loader = Loader(reader, options, workers=int(use_workers), reported_id=(number, readers))
            self.loaders.append(loader)

    def _start_as_many_readers_as_needed(self) -> None:
        workers = self.options.workers
        self._start_readers(max(workers, 1))
        if workers <= 1:
            return
        if self._splits_among_workers():
            log.info("%s splits itself among the %d workers, so its order depends on that number.", self.name, workers)
        else:
            log.info("%s does not split itself by get_worker_info(), so one worker reads it.", self.name)
            self._start_readers(1)

    def _splits_among_workers(self) -> bool:
        for count in SAMPLES_COMPARED:
            by_worker = self.call_all("peek", count)
            if all(hashes == by_worker[0] for hashes in by_worker):
                continue
            # A dataset that differs between two reads also differs between workers, even if it does not split itself.
            if self.call_all("peek", count) == by_worker:
                return True
            report(not_repeatable(self.name))
            return False
        return False

    def _stop_seeding_common_rngs(self) -> None:
        """Stop seeding each RNG that starts identically on all ranks, since it may be how they agree on the shards."""
        own_hashes = set().union(*self.call_all("rng_hashes"))
        common_hashes = set.intersection(*all_gather_object(own_hashes))
        self.call_all("stop_seeding", common_hashes)

    def _evaluation_micros(self, micro_size: int) -> Iterator[MicroBatch]:
        """Yield a micro-batch from each reader in turn, until all readers have ended."""
        active = []
        for reader, loader in enumerate(self.loaders):
            active.append(loader.read(self._evaluation_requests(reader, micro_size)))
        while active:
            for answers in list(active):
                micros = next(answers)
                if micros is None:
                    active.remove(answers)
                else:
                    yield from micros

    def _evaluation_requests(self, reader: int, micro_size: int) -> Iterator[tuple[str, Piece]]:
        """Yield one reader's requests. Micro-batches are numbered across the readers, and across the ranks' shards."""
        for turn in itertools.count(reader, len(self.loaders)):
            number = turn
            if not self.shared:
                number = turn * world_size() + rank()
            start = number * micro_size
            seed_key = (self.options.seed, "read-eval", start)
            is_own = number % world_size() == rank()
            yield "read_for_evaluation", Piece(seed_key, start, micro_size, wanted=is_own)
