"""Reading micro-batches from an indexed dataset, in this process or in workers, and moving them to the device."""

import functools
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset, default_collate, get_worker_info

from scaffold.base import signals
from scaffold.base.torch_adapter import set_worker_info, stop_workers
from scaffold.loading.orders import Mixture
from scaffold.nested.tree import copied, map_leaves
from scaffold.state.rngs import RngSet

Collate = Callable[[list[Any]], Any]
CPU = torch.device("cpu")
# MPS has no float64, which is what `default_collate` makes of a Python float.
WIDEST_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}
STEPS_AHEAD = 2  # The workers have at least so many steps' requests between them.
LARGEST_GROUP = 8  # requests that a worker answers together. Each tensor that waits in a worker holds a file open.


class MicroBatch(NamedTuple):
    """The samples of one forward pass."""

    start: int  # the place of its first sample in the step's batch, or in the split being evaluated
    size: int
    data: Any  # None if `size` is 0
    skipped: int = 0  # further samples, for which the dataset returned None


class ReadRequest(NamedTuple):
    seed_key: tuple[int | str, ...]
    start: int
    indices: np.ndarray
    epochs: np.ndarray  # for each index, what to give the dataset's `set_epoch`


def collated(samples: list[Any], start: int, collate_fn: Collate | None) -> MicroBatch:
    kept = [sample for sample in samples if sample is not None]
    data = (collate_fn or default_collate)(kept) if kept else None
    if collate_fn is not None:
        # It may hold the dataset's own tensors, which a task may then change in place. That reaches a worker's
        # dataset too, because torch sends a tensor by sharing its memory.
        data = copied(data)
    return MicroBatch(start, len(kept), data, len(samples) - len(kept))


class Reader(Dataset):
    """Reads one micro-batch. Its random draws follow from the request, whichever process serves it."""

    # Splits may be views of one dataset. So the epochs that have been set hold only until another reader reads.
    _latest_reader = 0

    def __init__(self, dataset: Any, collate_fn: Collate | None) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.generators = RngSet([dataset, collate_fn])
        self.sources = dataset.datasets if isinstance(dataset, Mixture) else [dataset]
        self.source_starts = [0, *dataset.cumulative_sizes[:-1]] if isinstance(dataset, Mixture) else [0]
        self.epoch_setters = [list(_epoch_setters(source)) for source in self.sources]
        self.epochs_set: dict[int, int] = {}  # by source
        # A TensorDataset, or a Subset of one, is indexed once for each micro-batch instead of once for each sample.
        self.tensors = None
        self.subset_rows = None
        while type(dataset) is Subset:
            rows = np.asarray(dataset.indices)
            self.subset_rows = rows if self.subset_rows is None else rows[self.subset_rows]
            dataset = dataset.dataset
        is_plain = collate_fn is None and not any(self.epoch_setters)
        if is_plain and type(dataset).__getitem__ is TensorDataset.__getitem__:
            self.tensors = dataset.tensors

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker looks for the generators itself: those of a class or a module are new objects there.
        return Reader, (self.dataset, self.collate_fn)

    def __getitem__(self, request: ReadRequest) -> MicroBatch:
        seed_key, start, indices, _ = request
        if self.tensors is not None:
            rows = torch.from_numpy(indices if self.subset_rows is None else self.subset_rows[indices])
            columns = [tensor.index_select(0, rows) if tensor.is_cpu else tensor[rows] for tensor in self.tensors]
            return MicroBatch(start, len(indices), columns)
        if len(self.sources) > 1 or self.epoch_setters[0]:
            return collated(self._read_in_groups(request), start, self.collate_fn)
        self.generators.reseed(*seed_key, start)
        return collated(_read(self.dataset, indices.tolist()), start, self.collate_fn)

    def _read_in_groups(self, request: ReadRequest) -> list[Any]:
        """Read the samples of each source and epoch together, and return them in the request's order."""
        seed_key, start, indices, epochs = request
        if len(self.sources) > 1:
            sources = np.searchsorted(self.source_starts, indices, side="right") - 1
        else:  # A sampler's indices need not be numbers.
            sources = np.zeros_like(epochs)
        groups: dict[tuple[int, int], list[int]] = {}
        for place, group in enumerate(zip(sources.tolist(), epochs.tolist(), strict=True)):
            groups.setdefault(group, []).append(place)
        samples: list[Any] = [None] * len(indices)
        for (source, epoch), places in groups.items():
            self._set_epoch(source, epoch, seed=seed_key[0])
            self.generators.reseed(*seed_key, start + places[0])
            own_indices = indices[places] - self.source_starts[source] if source else indices[places]
            for place, sample in zip(places, _read(self.sources[source], own_indices.tolist()), strict=True):
                samples[place] = sample
        return samples

    def _set_epoch(self, source: int, epoch: int, seed: int | str) -> None:
        if Reader._latest_reader != id(self):
            Reader._latest_reader = id(self)
            self.epochs_set = {}
        if self.epoch_setters[source] and self.epochs_set.get(source) != epoch:
            self.epochs_set[source] = epoch
            self.generators.reseed(seed, "set_epoch", source, epoch)  # What it draws is the same in every worker.
            for set_epoch in self.epoch_setters[source]:
                set_epoch(epoch)


def _read(dataset: Any, indices: list[Any]) -> list[Any]:
    if read_many := getattr(dataset, "__getitems__", None):
        return read_many(indices)
    return [dataset[index] for index in indices]


def _epoch_setters(dataset: Any) -> Iterator[Callable[[int], None]]:
    """The dataset's `set_epoch`. torch's own wrappers have none, so for them, those of the datasets inside."""
    if hasattr(dataset, "set_epoch"):
        yield dataset.set_epoch
    elif isinstance(dataset, Subset):
        yield from _epoch_setters(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for inner in dataset.datasets:
            yield from _epoch_setters(inner)


class LoaderOptions(NamedTuple):
    workers: int
    seed: int
    collate_fn: Collate | None
    device: torch.device
    worker_init_fn: Callable[[int], None] | None


class Loader:
    """Answers requests with `reader[request]`, in order. Its workers live until `close`, across epochs.

    Each of a stream's workers has a loader to itself, so it gets its `reported_id`: its number, and out of how many.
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
        """An answer for each request. Calling it again abandons the earlier requests."""
        if not self.workers:
            return map(self.reader.__getitem__, requests)
        self._sampler.requests = requests
        groups = self._start_workers() if self._data_loader is None else iter(self._data_loader)
        return itertools.chain.from_iterable(groups)

    def close(self) -> None:
        self._stop_workers()
        self._data_loader = None

    def _start_workers(self) -> Iterator[list[Any]]:
        """Returns their answers to the current requests, in the groups in which a worker gives them."""
        # The loop takes a whole step's answers at once. If they came from all workers, all would begin their next
        # request together and then idle together. So a worker gets several of a step's requests in one group.
        ahead_per_worker = STEPS_AHEAD * self.requests_per_step / self.workers
        group_size = min(max(int(ahead_per_worker), 1), self.requests_per_step, LARGEST_GROUP)
        self._data_loader = DataLoader(
            self.reader,
            batch_size=group_size,
            sampler=self._sampler,
            collate_fn=list,
            num_workers=self.workers,
            prefetch_factor=max(math.ceil(ahead_per_worker / group_size), 2),
            persistent_workers=True,
            pin_memory=self.options.device.type == "cuda",
            worker_init_fn=functools.partial(
                _set_up_worker, os.getpid(), self.options.worker_init_fn, self.reported_id
            ),
            multiprocessing_context="fork" if sys.platform == "linux" else None,
            generator=torch.Generator().manual_seed(self.options.seed),  # or it would draw from the global one
        )
        with signals.blocked():  # A stop signal must not reach a worker before it has come to ignore them.
            groups = iter(self._data_loader)
        self._stop_workers = Finalize(self, stop_workers, (groups,), exitpriority=0)
        return groups


class DeviceMover:
    """Copies micro-batches to the device. On CUDA, it does so while earlier steps still compute."""

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self.cuda_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def __call__(self, micro: MicroBatch) -> MicroBatch:
        if self.device == CPU:
            return micro
        moved = map_leaves(self._move, micro)
        if self.cuda_stream is not None:
            torch.cuda.current_stream(self.device).wait_stream(self.cuda_stream)
        return moved

    def _move(self, leaf: Any) -> Any:
        is_dense_on_cpu = isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.layout == torch.strided
        if self.cuda_stream is not None and is_dense_on_cpu:
            with torch.cuda.stream(self.cuda_stream):
                # An expanded view cannot be pinned. A copy of it can, and keeps a channels-last layout.
                packed = leaf.clone() if 0 in leaf.stride() else leaf
                moved = packed.pin_memory().to(self.device, non_blocking=True)
            # Without this, the allocator could hand its memory out again while a step still reads it.
            moved.record_stream(torch.cuda.current_stream(self.device))
            return moved
        if self.device.type == "mps" and isinstance(leaf, torch.Tensor):
            return leaf.to(self.device, WIDEST_ON_MPS.get(leaf.dtype))
        if callable(getattr(leaf, "to", None)):  # any other tensor, or an object such as a batch of graphs
            return leaf.to(self.device)
        return leaf


class _SwappableSampler:
    """A sampler whose requests can be replaced while the workers live on."""

    requests: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.requests


def _set_up_worker(
    parent_pid: int, worker_init_fn: Callable[[int], None] | None, reported_id: tuple[int, int] | None, worker: int
) -> None:
    """Have `get_worker_info()` tell the user's code what it would under a DataLoader of the user's own."""
    signals.die_with_parent(parent_pid)  # torch would take the adoptive parent of an orphan for its own.
    signals.outlast_signals(worker)
    info: Any = get_worker_info()
    number, workers = reported_id or (worker, info.num_workers)
    set_worker_info(id=number, num_workers=workers, seed=info.seed + number - worker, dataset=info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(number)
