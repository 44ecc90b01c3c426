"""Provides the micro-batches of training and of evaluation.

`TrainBatches` gets each step's samples from a source: `IndexedSource` for a map-style dataset, or `StreamSource` for an
IterableDataset. The samples depend only on the seed and the step's number. `EvalBatches` reads a split in order.

Throughout `loading/`, `done` is the number of steps that are finished, and `micro` is short for a micro-batch or for
its size. A *stream* is an IterableDataset.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from scaffold.base.markers import Handle
from scaffold.distributed.collectives import all_gather_object, rank, world_size
from scaffold.errors import Mistake
from scaffold.loading.batch import Batch
from scaffold.loading.indexed_source import IndexedSource, ListSource
from scaffold.loading.mixture import Mixture
from scaffold.loading.plan import BatchPlan, Sizes, Step
from scaffold.loading.reading import Collate, DeviceMover, Loader, LoaderOptions, MicroBatch, Reader, ReadRequest
from scaffold.loading.samplers import lists_of
from scaffold.loading.stream_source import StreamSource
from scaffold.loading.streams import Sharded, Stream, sharded_for_split
from scaffold.nested.tree import copied
from scaffold.state.rngs import RngSet


@dataclass
class TrainBatches(Handle):
    """Provides `steps` batches of `size` samples, each split into micro-batches and sharded across the ranks."""

    dataset: Any
    size: int
    steps: int
    _: KW_ONLY
    micro: int | None = None
    workers: int = 0
    seed: int = 0
    collate_fn: Collate | None = None
    device: torch.device | str = "cpu"
    sampler: Any = None  # One pass over it is an epoch. The default is a shuffle.
    sharded: Sharded = None  # whether an IterableDataset gives each rank its own samples; required on several ranks
    worker_init_fn: Callable[[int], None] | None = None
    whole_micros: bool = False  # whether the micro-batches are the same on any number of processes
    stages: Sizes = ()  # pairs of a later step and the batch size from then on, such as [(101, 512)]
    batch_sampler: Any = None  # Each of its lists is a micro-batch, and `size` is then the number of lists in a step.
    salt: str = ""  # for the seeds of the RNGs that the dataset and the sampler hold
    known_epochs: str = ""  # from an earlier launch's `describe_epochs`

    def __post_init__(self) -> None:
        if self.batch_sampler is None:
            sizes = [(1, self.size), *self.stages]
            self.plan = BatchPlan(sizes, self.micro, world_size(), self.whole_micros)
        else:
            self.plan = plan_of_lists(self.size, world_size())
        self.move = DeviceMover(self.device)
        self.source = self._make_source()

    def after(self, done: int = 0) -> Iterator[tuple[Step, Batch]]:
        """Yield each step that follows step `done`, with its batch."""
        for read in self.source.read(done, self.steps):
            step = Step(read.step)
            step.last = read.step == self.steps
            step.epoch = read.epoch
            on_device = []
            skipped = 0
            for micro in read.micros:
                skipped += micro.skipped
                if micro.size:
                    on_device.append(self.move(micro))
            batch = Batch(
                on_device,
                read.size,
                self.seed,
                read.step,
                starts=read.starts,
                skipped=skipped,
                has_own_sizes=self.batch_sampler is not None,
            )
            yield step, batch

    def state_dict(self, done: int = 0) -> dict[str, Any]:
        """Return the position in the data after step `done`. Every rank must call it."""
        return self.source.state_dict(done)

    def load_state_dict(
        self, state: dict[str, Any], done: int = 0, data_changed: bool = False, saved_processes: int = 1
    ) -> None:
        """Continue after step `done` from a saved position, or raise if the dataset's length has changed.

        `data_changed` says whether the config's `data` keys have changed since the save, and `saved_processes` is the
        number of processes that saved the state.
        """
        if not self.source.could_continue(state):
            raise Mistake(
                f"data.train has length {self.source.length}, but this run began with {state['length']}; "
                "put the data back, or go on with other data in a new run, with branch_from=."
            )
        self.source.load_state_dict(state, done, data_changed, saved_processes)

    def describe_epochs(self) -> str:
        """Return the lengths of a batch sampler's epochs, which take a pass each to measure, or else ""."""
        if isinstance(self.source, ListSource):
            return self.source.order.describe_epochs()
        return ""

    def close(self) -> None:
        """Stop the loader's workers."""
        self.source.close()

    def _make_source(self) -> IndexedSource | StreamSource:
        options = LoaderOptions(
            self.workers, self.seed, self.collate_fn, self.move.device, self.worker_init_fn, self.salt
        )
        sharded = sharded_for_split(self.sharded, "train")
        if self.batch_sampler is not None:
            self._check_dataset_takes("data.batch_sampler")
            source = ListSource(self.dataset, self.batch_sampler, self.plan, options)
            source.order.adopt_epochs(self.known_epochs)
            return source
        if self.sampler is not None:
            self._check_dataset_takes("data.sampler")
        if isinstance(self.dataset, IterableDataset):
            stream = Stream(self.dataset, "data.train", options, sharded)
            return StreamSource(stream, self.plan)
        return IndexedSource(self.dataset, self.sampler, self.plan, options)

    def _check_dataset_takes(self, sampler_name: str) -> None:
        if isinstance(self.dataset, IterableDataset):
            raise Mistake(f"{sampler_name} needs a data.train with indices, but that is an IterableDataset.")
        if isinstance(self.dataset, Mixture):
            raise Mistake("data.train is a Mixture, which sets its own order, so it cannot have a sampler too.")


def plan_of_lists(per_step: int, processes: int) -> BatchPlan:
    """Return the plan for a batch sampler that gives each step `per_step` lists."""
    if per_step < processes:
        raise Mistake(f"Each of the {processes} processes needs a list of data.batch_sampler; raise batch.per_step.")
    return BatchPlan([(1, per_step)], 1, processes, whole_micros=True)


@dataclass
class EvalBatches(Handle):
    """Provides a split in order, as micro-batches of `size` samples that the ranks take in turn.

    A micro-batch whose samples were all None has size 0 and no data. If `dataset` is None, an evaluation calls only the
    task's `summarize`.
    """

    dataset: Any
    size: int
    _: KW_ONLY
    workers: int = 0
    seed: int = 0
    collate_fn: Collate | None = None
    device: torch.device | str = "cpu"
    limit: int | None = None  # the most micro-batches that each process reads
    sharded: Sharded = None  # whether an IterableDataset gives each rank its own samples; required on several ranks
    worker_init_fn: Callable[[int], None] | None = None
    name: str = "The split"  # for messages
    split: str = "val"  # passed to the task's methods that take a `split`
    batch_sampler: Any = None  # Its lists are the micro-batches, and must contain each index once.
    salt: str = ""  # for the seeds of the RNGs that the dataset holds

    def __post_init__(self) -> None:
        self.move = DeviceMover(self.device)
        options = LoaderOptions(
            self.workers, self.seed, self.collate_fn, self.move.device, self.worker_init_fn, self.salt
        )
        self.before_reading: Callable[[], None] = lambda: None  # A run stops outdated workers here.
        self.stream: Stream | None = None
        self.lists: dict[int, np.ndarray] = {}  # the batch sampler's lists, by the number of samples before each
        if self.batch_sampler is not None:
            self._run_batch_sampler()
        if isinstance(self.dataset, IterableDataset):
            sharded = sharded_for_split(self.sharded, self.split)
            self.stream = Stream(self.dataset, self.name, options, sharded)
            self.stream.require_sharded()  # A test split is not opened until all the training is done.
        else:
            dataset = () if self.dataset is None else self.dataset
            self.loader = Loader(Reader(dataset, self.collate_fn, self.salt), options, self.workers)

    def __iter__(self) -> Iterator[MicroBatch]:
        self.before_reading()
        if self.stream:
            micros = self.stream.read_once(self.size)
        else:
            own_starts = self._starts()[rank() :: world_size()]
            requests = map(self._request, own_starts[: self.limit])
            micros = self.loader.read(requests)
        return map(self.move, islice(micros, self.limit))

    def share(self, part: int, parts: int) -> Iterator[MicroBatch]:
        """Yield every `parts`-th micro-batch, from number `part` on. This is for processes that form no group."""
        if self.stream:
            return map(self.move, islice(self.stream.read_once(self.size), part, None, parts))
        return map(self.move, self.loader.read(map(self._request, self._starts()[part::parts])))

    @property
    def first(self) -> MicroBatch | None:
        """Return a CPU copy of the first micro-batch that has samples, or None. All ranks must make the first call."""
        return copied(self._first)

    def peek_samples(self, count: int) -> MicroBatch | None:
        """Return evenly spaced samples, read under a seed that all ranks share, or None if the split has no indices."""
        if self.stream or self.dataset is None:
            return None
        spaced = np.linspace(0, len(self.dataset) - 1, count)
        indices = np.unique(spaced.astype(np.int64))
        request = ReadRequest((self.seed, "aside"), 0, indices, epochs=np.zeros_like(indices))
        return self.loader.read_one(request)

    def close(self) -> None:
        """Stop the loader's workers."""
        if self.stream:
            self.stream.close()
        else:
            self.loader.close()

    @cached_property
    def _first(self) -> MicroBatch | None:
        # The workers read it, if there are any, because a file that this process opened would be shared by them all.
        if self.stream:
            return self._first_of_stream(self.stream)
        for start in self._starts():
            micro = self.loader.read_one(self._request(start))
            if micro.size:
                return micro
        return None

    def _first_of_stream(self, stream: Stream) -> MicroBatch | None:
        own_first = None
        for micro in stream.read_once(self.size):
            if micro.size:
                own_first = micro
                break
        candidates = [micro for micro in all_gather_object(own_first) if micro is not None]
        return min(candidates, key=attrgetter("start"), default=None)

    def _run_batch_sampler(self) -> None:
        """Fill `lists` from one pass over the batch sampler, which every evaluation then uses."""
        name = f"data.eval_batch_sampler, for {self.name},"
        if isinstance(self.dataset, IterableDataset):
            raise Mistake(f"{name} needs a dataset with indices.")
        length = len(self.dataset)
        RngSet(self.batch_sampler).reseed(self.seed, "eval sampler")
        lists = lists_of(self.batch_sampler, length, name)
        sorted_indices = np.sort(np.concatenate(lists))
        if not np.array_equal(sorted_indices, np.arange(length)):
            raise Mistake(f"{name} must give each of its {length} samples once.")
        start = 0
        for indices in lists:
            self.lists[start] = indices
            start += len(indices)

    def _starts(self) -> Sequence[int]:
        """Return the number of samples before each micro-batch, for all ranks' micro-batches."""
        if self.lists:
            return list(self.lists)
        return range(0, len(self.dataset), self.size)

    def _request(self, start: int) -> ReadRequest:
        if self.lists:
            indices = self.lists[start]
        else:
            stop = min(start + self.size, len(self.dataset))
            indices = np.arange(start, stop)
        return ReadRequest((self.seed, "read-eval"), start, indices, epochs=np.zeros_like(indices))
