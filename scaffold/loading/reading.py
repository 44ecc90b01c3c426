"""Reads micro-batches from a map-style dataset, in this process or in workers, and moves them to the device."""

import functools
import itertools
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset, default_collate, get_worker_info

from scaffold.base import signals
from scaffold.base.torch_adapter import set_worker_info, stop_workers
from scaffold.base.unseeded import new_rngs_seeded, set_key
from scaffold.loading.forked_clients import renew_fsspec_clients
from scaffold.loading.mixture import Mixture
from scaffold.loading.plan import Starts
from scaffold.loading.summaries import Summary, summarize
from scaffold.nested.tree import copied, map_leaves
from scaffold.state.rngs import RngSet

log = logging.getLogger(__name__)
Collate = Callable[[list[Any]], Any]
SeedKey = tuple[int | str, ...]  # what RNGs are seeded from, such as (seed, purpose, step)
CPU = torch.device("cpu")
# MPS has no float64, which is what `default_collate` makes of a Python float.
WIDEST_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}
STEPS_AHEAD = 2  # Together, the workers prefetch at least this many steps.
SUMMARIZED_SAMPLES = 5
MAX_GROUP_SIZE = 8  # requests that a worker answers together. Each tensor that waits in a worker keeps a file open.
_until_worker_ends = ExitStack()


class MicroBatch(NamedTuple):
    """The samples of one forward pass."""

    start: int  # the offset of the first sample in the step's batch, or in the split that is being evaluated
    size: int
    data: Any  # None if `size` is 0
    skipped: int = 0  # how many samples were left out because the dataset returned None; `size` excludes them
    indices: Any = None  # an array with each sample's index in the dataset or, in a stream, its position in the pass


class StepRead(NamedTuple):
    """What a training source has read for one step."""

    step: int
    epoch: int  # the epoch of the step's first sample
    size: int  # the number of samples on all ranks together
    starts: Starts
    micros: list[MicroBatch]  # this rank's micro-batches, not yet moved to the device


class ReadRequest(NamedTuple):
    """A request for one micro-batch of a map-style dataset."""

    seed_key: SeedKey
    start: int
    indices: np.ndarray
    epochs: np.ndarray  # for each index, the value to pass to the dataset's `set_epoch`


class SummaryRequest(NamedTuple):
    """A request for the summaries of a few evenly spaced samples."""

    seed: int


def collated(samples: list[Any], start: int, collate_fn: Collate | None, indices: Any = None) -> MicroBatch:
    """Collate samples into a micro-batch, leaving out those that are None."""
    kept = [sample for sample in samples if sample is not None]
    if not kept:
        data = None
    elif collate_fn is None:
        data = default_collate(kept)
    else:
        # The result may hold the dataset's own tensors, which a task could then change in place. Such a change would
        # reach a worker's dataset too, because torch sends a tensor by sharing its memory.
        data = copied(collate_fn(kept))
    if indices is not None and len(kept) < len(samples):
        indices = indices[[sample is not None for sample in samples]]
    return MicroBatch(start, len(kept), data, len(samples) - len(kept), indices)


class Reader(Dataset):
    """Reads one micro-batch for each request. The request sets the seed, so any process gives the same result."""

    # Two splits may be views of one dataset, so the epoch that a reader has set holds only until another reader reads.
    _latest_reader_id = 0

    def __init__(self, dataset: Any, collate_fn: Collate | None, salt: str = "") -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.rngs = RngSet([dataset, collate_fn], salt=salt)
        self._has_read = False
        self.sources = [dataset]
        self.source_starts = [0]
        if isinstance(dataset, Mixture):
            self.sources = dataset.datasets
            self.source_starts += dataset.cumulative_sizes[:-1]
        self.epoch_setters = [list(epoch_setters(source)) for source in self.sources]
        self.epoch_by_source: dict[int, int] = {}  # what `set_epoch` was last called with

        # A TensorDataset, or a Subset of one, is indexed once for each micro-batch instead of once for each sample.
        inner, self.subset_rows = _unwrap_subsets(dataset)
        self.tensors = None
        is_plain = collate_fn is None and not any(self.epoch_setters)
        if is_plain and type(inner).__getitem__ is TensorDataset.__getitem__:
            self.tensors = inner.tensors

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker must find the RNGs itself, because those of a class or a module are new objects there.
        return Reader, (self.dataset, self.collate_fn, self.rngs.salt)

    def __getitem__(self, request: ReadRequest | SummaryRequest) -> Any:
        if isinstance(request, SummaryRequest):
            return self._summarize_samples(request.seed)
        _, start, indices, _ = request
        if self.tensors is not None:
            return MicroBatch(start, len(indices), self._select_rows(self.tensors, indices), 0, indices)
        return collated(self._read(request), start, self.collate_fn, indices)

    def _read(self, request: ReadRequest) -> list[Any]:
        seed_key, start, indices, _ = request
        if len(self.sources) > 1 or self.epoch_setters[0]:
            samples = self._read_by_source_and_epoch(request)
        else:
            self.rngs.reseed(*seed_key, start)
            samples = _read_samples(self.dataset, indices.tolist())
        if self._has_read:
            return samples
        # A dataset may create its RNG when it is first read. Then that is seeded too, and the samples are read again.
        self._has_read = True
        known = self.rngs
        self.rngs = RngSet([self.dataset, self.collate_fn], salt=known.salt)
        known_ids = {id(rng) for _, rng in known.held}
        late = [(name, rng) for name, rng in self.rngs.held if id(rng) not in known_ids]
        self.rngs.held = known.held + late
        return self._read(request) if late else samples

    def _summarize_samples(self, seed: int) -> list[Summary]:
        indices = np.unique(np.linspace(0, len(self.dataset) - 1, SUMMARIZED_SAMPLES).astype(np.int64))
        try:
            samples = self._read(ReadRequest((seed, "aside"), 0, indices, epochs=np.zeros_like(indices)))
        except Exception as error:  # A sampler's keys need not be numbers, and it may avoid samples that are broken.
            log.debug("The samples cannot be summarized: %r", error)
            return []
        return list(map(summarize, samples))

    def _select_rows(self, tensors: tuple[torch.Tensor, ...], indices: np.ndarray) -> list[torch.Tensor]:
        if self.subset_rows is not None:
            indices = self.subset_rows[indices]
        rows = torch.from_numpy(indices)
        columns = []
        for tensor in tensors:
            if tensor.is_cpu:
                columns.append(tensor.index_select(0, rows))
            else:
                columns.append(tensor[rows])
        return columns

    def _read_by_source_and_epoch(self, request: ReadRequest) -> list[Any]:
        """Read the samples of each source and epoch together, and return them in the request's order."""
        seed_key, start, indices, epochs = request
        if len(self.sources) > 1:
            sources = np.searchsorted(self.source_starts, indices, side="right") - 1
        else:  # A sampler's indices need not be numbers, so they cannot be searched.
            sources = np.zeros_like(epochs)
        offsets_by_group: dict[tuple[int, int], list[int]] = {}
        groups = zip(sources.tolist(), epochs.tolist(), strict=True)
        for offset, group in enumerate(groups):
            offsets_by_group.setdefault(group, []).append(offset)

        samples: list[Any] = [None] * len(indices)
        for (source, epoch), offsets in offsets_by_group.items():
            self._set_epoch(source, epoch, seed=seed_key[0])
            self.rngs.reseed(*seed_key, start + offsets[0])
            source_indices = indices[offsets]
            if source > 0:
                source_indices = source_indices - self.source_starts[source]
            group_samples = _read_samples(self.sources[source], source_indices.tolist())
            for offset, sample in zip(offsets, group_samples, strict=True):
                samples[offset] = sample
        return samples

    def _set_epoch(self, source: int, epoch: int, seed: int | str) -> None:
        """Call a source's `set_epoch`, unless the source is already in that epoch."""
        if Reader._latest_reader_id != id(self):
            Reader._latest_reader_id = id(self)
            self.epoch_by_source = {}
        setters = self.epoch_setters[source]
        if not setters or self.epoch_by_source.get(source) == epoch:
            return
        self.epoch_by_source[source] = epoch
        self.rngs.reseed(seed, "set_epoch", source, epoch)  # `set_epoch` gets the same random numbers in every worker.
        for set_epoch in setters:
            set_epoch(epoch)


def _read_samples(dataset: Any, indices: list[Any]) -> list[Any]:
    read_many = getattr(dataset, "__getitems__", None)
    if read_many:
        return read_many(indices)
    return [dataset[index] for index in indices]


def _unwrap_subsets(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """Return the dataset inside any nested Subsets, and the rows that they select, or None if there is no Subset."""
    rows = None
    while type(dataset) is Subset:
        inner_rows = np.asarray(dataset.indices)
        rows = inner_rows if rows is None else inner_rows[rows]
        dataset = dataset.dataset
    return dataset, rows


def epoch_setters(dataset: Any) -> Iterator[Callable[[int], None]]:
    """Yield the dataset's `set_epoch`. For torch's wrappers, which have none, yield those of the datasets inside."""
    if hasattr(dataset, "set_epoch"):
        yield dataset.set_epoch
    elif isinstance(dataset, Subset):
        yield from epoch_setters(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for inner in dataset.datasets:
            yield from epoch_setters(inner)


class LoaderOptions(NamedTuple):
    """The user's settings that every loader of a split shares."""

    workers: int
    seed: int
    collate_fn: Collate | None
    device: torch.device
    worker_init_fn: Callable[[int], None] | None
    salt: str = ""  # for the seeds of the RNGs that the dataset holds


class Loader:
    """Answers requests with `reader[request]`, in order. Its workers live across epochs, until `close`.

    With workers, it wraps a torch DataLoader, whose sampler yields the requests. Without workers, it calls the reader
    directly.

    Each worker of an IterableDataset has a Loader to itself. `reported_id` is then the `id` and the `num_workers` that
    `get_worker_info()` gives in that worker.
    """

    def __init__(
        self,
        reader: Any,
        options: LoaderOptions,
        workers: int,
        requests_per_step: int = 1,
        reported_id: tuple[int, int] | None = None,
    ) -> None:
        self.reader = reader
        self.options = options
        self.workers = workers
        self.requests_per_step = requests_per_step
        self.reported_id = reported_id
        self._sampler = _SwappableSampler()
        self._data_loader: DataLoader | None = None
        self._stop_workers: Callable[[], object] = lambda: None

    def read(self, requests: Iterator[Any]) -> Iterator[Any]:
        """Return an iterator over the answers to `requests`. Another call abandons the requests of this one."""
        if not self.workers:
            return map(self.reader.__getitem__, requests)
        self._sampler.requests = requests
        groups = self._start_workers() if self._data_loader is None else iter(self._data_loader)
        return itertools.chain.from_iterable(groups)

    def read_one(self, request: Any) -> Any:
        """Return the answer to one request. Like `read`, this abandons earlier requests."""
        return next(self.read(iter([request])))

    def summarize_samples(self) -> list[Summary]:
        """Summarize a few samples of a map-style dataset. With workers, one is started for just that.

        A file that this process opened would be shared by all later workers.
        """
        reported_id = (0, self.workers)
        with closing(Loader(self.reader, self.options, min(self.workers, 1), reported_id=reported_id)) as loader:
            return loader.read_one(SummaryRequest(self.options.seed))

    def close(self) -> None:
        """Stop the workers. The next `read` starts new ones."""
        self._stop_workers()
        self._data_loader = None

    def _start_workers(self) -> Iterator[list[Any]]:
        """Start the workers, and return an iterator over their answers, in the groups in which they send them."""
        # The loop takes a whole step's answers at once. If those came from all workers, all would begin their next
        # request together and then be idle together. So each worker gets several of a step's requests as one group.
        ahead_per_worker = STEPS_AHEAD * self.requests_per_step / self.workers
        group_size = max(int(ahead_per_worker), 1)
        group_size = min(group_size, self.requests_per_step, MAX_GROUP_SIZE)
        groups_ahead = max(math.ceil(ahead_per_worker / group_size), 2)
        set_up_worker = functools.partial(_set_up_worker, os.getpid(), self.options.worker_init_fn, self.reported_id)
        self._data_loader = DataLoader(
            self.reader,
            batch_size=group_size,
            sampler=self._sampler,
            collate_fn=list,
            num_workers=self.workers,
            prefetch_factor=groups_ahead,
            persistent_workers=True,
            pin_memory=self.options.device.type == "cuda",
            worker_init_fn=set_up_worker,
            multiprocessing_context="fork" if sys.platform == "linux" else None,
            generator=torch.Generator().manual_seed(self.options.seed),  # Without it, the global RNG would advance.
        )
        with signals.blocked():  # A stop signal must not reach a worker before the worker ignores such signals.
            groups = iter(self._data_loader)
        self._stop_workers = Finalize(self, stop_workers, (groups,), exitpriority=0)
        return groups


class _SwappableSampler:
    """A sampler whose requests can be replaced while the workers keep running."""

    requests: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.requests


def _set_up_worker(
    parent_pid: int, worker_init_fn: Callable[[int], None] | None, reported_id: tuple[int, int] | None, worker: int
) -> None:
    """Set a worker's signal handling, and make `get_worker_info()` give what it would in the user's own DataLoader."""
    signals.die_with_parent(parent_pid)  # torch would mistake the process that adopts an orphan for its parent.
    signals.ignore_stop_signals_in_worker(worker)
    info: Any = get_worker_info()
    number, workers = reported_id or (worker, info.num_workers)
    seed = info.seed + number - worker
    set_worker_info(id=number, num_workers=workers, seed=seed, dataset=info.dataset.dataset)
    _until_worker_ends.enter_context(new_rngs_seeded())  # A spawned worker has not inherited this.
    set_key((seed, "worker"))
    renew_fsspec_clients(info.dataset)
    if worker_init_fn is not None:
        worker_init_fn(number)


class DeviceMover:
    """Copies micro-batches to the device. On CUDA, the copy overlaps with the computation of earlier steps."""

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self.cuda_stream = None
        if self.device.type == "cuda":
            self.cuda_stream = torch.cuda.Stream(self.device)

    def __call__(self, micro: MicroBatch) -> MicroBatch:
        if self.device == CPU:
            return micro
        moved = micro._replace(data=map_leaves(self._move, micro.data))
        if self.cuda_stream is not None:
            torch.cuda.current_stream(self.device).wait_stream(self.cuda_stream)
        return moved

    def _move(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            if self.cuda_stream is not None and leaf.is_cpu and leaf.layout == torch.strided:
                return self._copy_on_side_stream(leaf)
            if self.device.type == "mps":
                return leaf.to(self.device, WIDEST_ON_MPS.get(leaf.dtype))
        if callable(getattr(leaf, "to", None)):  # This is any other tensor, or an object such as a batch of graphs.
            return leaf.to(self.device)
        return leaf

    def _copy_on_side_stream(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(self.cuda_stream):
            if 0 in tensor.stride():  # An expanded view cannot be pinned. Its clone can, and stays channels-last.
                tensor = tensor.clone()
            moved = tensor.pin_memory().to(self.device, non_blocking=True)
        # Without this, the allocator could reuse the memory while a step is still reading it.
        moved.record_stream(torch.cuda.current_stream(self.device))
        return moved
