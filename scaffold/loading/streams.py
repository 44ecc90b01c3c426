"""IterableDatasets: which workers read one, and whether it splits itself among them and among the ranks."""

import copy
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from scaffold.distributed import world_size
from scaffold.distributed.collectives import all_gather_object
from scaffold.errors import Failure
from scaffold.loading.loader import Loader, LoaderOptions
from scaffold.loading.stream_reader import StreamReader
from scaffold.nested.digest import digest

log = logging.getLogger(__name__)
PEEKS = (2, 256)  # How many samples to compare, first and, if those are the same, then.


class Stream:
    """The readers of one stream. Every rank must make the same calls.

    There is one reader, unless the stream splits itself by `get_worker_info()`: then each worker has its own.
    """

    def __init__(self, dataset: Any, name: str, options: LoaderOptions, sharded: bool | None) -> None:
        self.dataset = dataset
        self.name = name
        self.options = options
        self.declared_sharded = sharded
        self.initial_state = copy.deepcopy(dataset.state_dict()) if hasattr(dataset, "state_dict") else None
        self.loaders: list[Loader] = []
        self.shared = True  # whether all ranks see one stream, to be dealt out, rather than a shard each
        self._digest_so_far = ""

    def open(self, readers: int | None = None) -> None:
        """Start the readers, unless they run already. Their number is found out, if a checkpoint does not give it."""
        if self.loaders:
            return
        workers = self.options.workers
        self._start(readers or max(workers, 1))
        if readers is None and workers > 1:
            if self._splits_among_workers():
                log.info(
                    "%s splits itself among the %d workers, so its order depends on that number.", self.name, workers
                )
            else:
                log.info("%s does not split itself by get_worker_info(), so one worker reads it.", self.name)
                self._start(1)
        if world_size() == 1:
            return
        self.shared = self._is_same_on_all_ranks() if self.declared_sharded is None else not self.declared_sharded
        if not self.shared:
            # A generator that starts alike on all ranks may be how they agree on the shards, so it is left alone.
            own = set().union(*self.call_all("generator_digests"))
            self.call_all("leave_alone", set.intersection(*all_gather_object(own)))

    def call_all(self, *request: Any) -> list[Any]:
        """Have each reader call one of its methods. The workers do so side by side."""
        return [next(answers) for answers in [loader.read(iter([request])) for loader in self.loaders]]

    def note(self, sample_digest: str) -> None:
        """Add to what `check_still_shared` compares."""
        self._digest_so_far = digest([self._digest_so_far, sample_digest])

    def forget_notes(self) -> None:
        """Compare only what is read from here on."""
        self._digest_so_far = ""

    def check_still_shared(self) -> None:
        """If the stream was taken for the same on all ranks from its first samples, fail unless it has stayed so."""
        if self.shared and self.declared_sharded is None and len(set(all_gather_object(self._digest_so_far))) > 1:
            raise Failure(
                f"{self.name} began alike on all ranks, so it was dealt out, but it now differs between them. "
                "If it gives each rank its own samples, set `sharded` to true on the data, and start again."
            )

    def close(self) -> None:
        """End the workers."""
        for loader in self.loaders:
            loader.close()
        self.loaders = []

    def _start(self, readers: int) -> None:
        self.close()
        in_workers = readers > 1 or self.options.workers > 0
        for number in range(readers):
            reader = StreamReader(self.dataset, self.options.collate_fn, self.options.seed, self.initial_state)
            self.loaders.append(Loader(reader, self.options, workers=int(in_workers), poses_as=(number, readers)))

    def _splits_among_workers(self) -> bool:
        for count in PEEKS:
            first_samples = self.call_all("peek", count)
            if _differ(first_samples):
                return self._repeats(first_samples, count)
        return False

    def _is_same_on_all_ranks(self) -> bool:
        for count in PEEKS:
            first_samples = self.call_all("peek", count)
            if _differ(all_gather_object(first_samples)):
                if all(all_gather_object(self._repeats(first_samples, count))):
                    log.info("%s gives each rank its own samples, so it is not dealt out again.", self.name)
                else:
                    log.warning("Each rank is taken to have its own part of %s; if not, set `sharded`.", self.name)
                return False
        log.info("%s is the same on all ranks, so its samples are dealt out to them.", self.name)
        return True

    def _repeats(self, first_samples: list[list[str]], count: int) -> bool:
        """A stream that differs from itself also differs between processes, whether or not it splits itself."""
        if self.call_all("peek", count) == first_samples:
            return True
        log.warning("%s gives other samples each time that it is read, so no run on it can be repeated.", self.name)
        return False


def in_turn(iterators: Iterable[Iterator[Any]]) -> Iterator[Any]:
    """An item from each iterator in turn. One that gives None has ended, and drops out."""
    active = list(iterators)
    while active:
        for iterator in list(active):
            item = next(iterator)
            if item is None:
                active.remove(iterator)
            else:
                yield item


def _differ(values: list[Any]) -> bool:
    return any(value != values[0] for value in values)
