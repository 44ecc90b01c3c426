"""From indices to collated samples on the device, read in this process or in workers."""

import sys
from collections.abc import Callable, Iterator
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from scaffold import signals
from scaffold.loading.generators import Generators
from scaffold.nested import map_leaves
from scaffold.torch_adapter import stop_workers

Collate = Callable[[list[Any]], Any]
CPU = torch.device("cpu")


class MicroBatch(NamedTuple):
    """The samples of one forward pass."""

    start: int  # the place of its first sample in the step's batch, or in the split being evaluated
    size: int
    data: Any


class ReadRequest(NamedTuple):
    """Which samples make a micro-batch, and how to seed the generators before reading them."""

    seed_key: tuple[int | str, ...]
    start: int
    indices: np.ndarray


class Reader(Dataset):
    """Reads one micro-batch. Its random draws follow from the request, whichever process serves it."""

    def __init__(self, dataset: Any, collate_fn: Collate | None) -> None:
        self.dataset = dataset
        self.collate = collate_fn or default_collate
        self.generators = Generators([dataset, collate_fn])
        # A TensorDataset, or a Subset of one, is indexed once for each micro-batch instead of once for each sample.
        self.tensors = None
        self.subset_rows = None
        while type(dataset) is Subset:
            rows = np.asarray(dataset.indices)
            self.subset_rows = rows if self.subset_rows is None else rows[self.subset_rows]
            dataset = dataset.dataset
        if collate_fn is None and type(dataset).__getitem__ is TensorDataset.__getitem__:
            self.tensors = dataset.tensors

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker looks for the generators itself: those of a class or a module are new objects there.
        return Reader, (self.dataset, None if self.collate is default_collate else self.collate)

    def __getitem__(self, request: ReadRequest) -> MicroBatch:
        seed_key, start, indices = request
        if self.tensors is not None:
            rows = torch.from_numpy(indices if self.subset_rows is None else self.subset_rows[indices])
            columns = [tensor.index_select(0, rows) if tensor.is_cpu else tensor[rows] for tensor in self.tensors]
            return MicroBatch(start, len(indices), columns)
        self.generators.reseed(*seed_key, start)
        if read_many := getattr(self.dataset, "__getitems__", None):
            samples = read_many(indices.tolist())
        else:
            samples = [self.dataset[index] for index in indices.tolist()]
        return MicroBatch(start, len(indices), self.collate(samples))


class Loader:
    """Serves read requests in order. Its workers live until `close`, across epochs and evaluations."""

    def __init__(self, dataset: Any, collate_fn: Collate | None, workers: int, device: torch.device) -> None:
        self.reader = Reader(dataset, collate_fn)
        self.workers = workers
        self.pin_memory = device.type == "cuda"
        self._sampler = _SwappableSampler()
        self._data_loader: DataLoader | None = None
        self._stop_workers: Callable[[], object] = lambda: None

    def read(self, requests: Iterator[ReadRequest]) -> Iterator[MicroBatch]:
        """A micro-batch for each request. Calling it again abandons the earlier requests."""
        if not self.workers:
            return map(self.reader.__getitem__, requests)
        self._sampler.requests = requests
        if self._data_loader is not None:
            return iter(self._data_loader)
        self._data_loader = DataLoader(
            self.reader,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            num_workers=self.workers,
            persistent_workers=True,
            pin_memory=self.pin_memory,
            worker_init_fn=signals.outlast_signals,
            multiprocessing_context="fork" if sys.platform == "linux" else None,
            generator=torch.Generator(),  # Without one of its own, it would draw from the global generator.
        )
        with signals.blocked():  # A stop signal must not reach a worker before it has come to ignore them.
            micros = iter(self._data_loader)
        self._stop_workers = Finalize(self, stop_workers, (micros,), exitpriority=0)
        return micros

    def close(self) -> None:
        """End the workers."""
        self._stop_workers()
        self._data_loader = None


class DeviceMover:
    """Copies micro-batches to the device. On CUDA, it does so while earlier steps still compute."""

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self.cuda_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def __call__(self, micro: MicroBatch) -> MicroBatch:
        """The micro-batch on the device."""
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
                moved = leaf.contiguous().pin_memory().to(self.device, non_blocking=True)
            # Without this, the allocator could hand its memory out again while a step still reads it.
            moved.record_stream(torch.cuda.current_stream(self.device))
            return moved
        if callable(getattr(leaf, "to", None)):  # any other tensor, or an object such as a batch of graphs
            return leaf.to(self.device)
        return leaf


class _SwappableSampler:
    """A sampler whose requests can be replaced while the workers live on."""

    requests: Iterator[ReadRequest]

    def __iter__(self) -> Iterator[ReadRequest]:
        return self.requests


def _unchanged(micro: Any) -> Any:
    return micro
