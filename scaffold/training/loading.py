"""From indices to collated samples on the device, in this process or in workers."""

import sys
from collections.abc import Callable, Iterator
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from scaffold import signals
from scaffold.nested import map_leaves
from scaffold.seeding import reseed

Collate = Callable[[list[Any]], Any]
Key = tuple[int | str, ...]
CPU = torch.device("cpu")


class Micro(NamedTuple):
    """The samples of one forward pass."""

    start: int  # the place of its first sample in the step's batch, or in the split being evaluated
    size: int
    data: Any


class Request(NamedTuple):
    key: Key
    start: int
    indices: np.ndarray


class Reader(Dataset):
    """Reads one micro-batch. Its random draws follow from the request, whichever process serves it."""

    def __init__(self, dataset: Any, collate_fn: Collate | None) -> None:
        self.dataset, self.collate = dataset, collate_fn or default_collate
        self.tensors, self.rows = None, None
        while type(dataset) is Subset:
            subset = np.asarray(dataset.indices)
            dataset, self.rows = dataset.dataset, subset if self.rows is None else subset[self.rows]
        if collate_fn is None and type(dataset).__getitem__ is TensorDataset.__getitem__:
            self.tensors = dataset.tensors

    def __getitem__(self, request: Request) -> Micro:
        key, start, indices = request
        if self.tensors is not None:
            rows = torch.from_numpy(indices if self.rows is None else self.rows[indices])
            columns = [each.index_select(0, rows) if each.is_cpu else each[rows] for each in self.tensors]
            return Micro(start, len(indices), columns)
        reseed(*key, start)
        if read_many := getattr(self.dataset, "__getitems__", None):
            samples = read_many(indices.tolist())
        else:
            samples = [self.dataset[index] for index in indices.tolist()]
        return Micro(start, len(indices), self.collate(samples))


class Loader:
    """Serves requests in order. Its workers live until `close`, across epochs and evaluations."""

    def __init__(self, dataset: Any, collate_fn: Collate | None, workers: int, pin: bool) -> None:
        self.reader, self.sampler = Reader(dataset, collate_fn), _Requests()
        self.workers, self.pin = workers, pin
        self.loader: DataLoader | None = None
        self.end_workers: Callable[[], object] = lambda: None

    def read(self, requests: Iterator[Request]) -> Iterator[Micro]:
        if not self.workers:
            return map(self.reader.__getitem__, requests)
        self.sampler.requests = requests
        if self.loader is not None:
            return iter(self.loader)
        self.loader = DataLoader(
            self.reader,
            batch_size=None,
            sampler=self.sampler,
            collate_fn=_unchanged,
            num_workers=self.workers,
            persistent_workers=True,
            pin_memory=self.pin,
            worker_init_fn=signals.outlast_signals,
            multiprocessing_context="fork" if sys.platform == "linux" else None,
            generator=torch.Generator(),  # or else it would draw from the global one
        )
        with signals.blocked():  # until the workers have come to ignore them
            micros = iter(self.loader)
        self.end_workers = Finalize(self, _end_workers, (micros,), exitpriority=0)
        return micros

    def close(self) -> None:
        self.end_workers()
        self.loader = None


class Mover:
    """Copies micro-batches to the device. On CUDA, it does so while earlier steps still compute."""

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self.stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def __call__(self, micro: Micro) -> Micro:
        if self.device == CPU:
            return micro
        moved = map_leaves(self._move, micro)
        if self.stream is not None:
            torch.cuda.current_stream(self.device).wait_stream(self.stream)
        return moved

    def _move(self, leaf: Any) -> Any:
        if self.stream is None or not (isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.layout == torch.strided):
            return leaf.to(self.device) if callable(getattr(leaf, "to", None)) else leaf  # a graph batch, say
        with torch.cuda.stream(self.stream):
            leaf = leaf.contiguous().pin_memory().to(self.device, non_blocking=True)
        leaf.record_stream(torch.cuda.current_stream(self.device))  # or its memory could be reused while in use
        return leaf


class _Requests:
    """A sampler whose contents can be swapped while the workers live on."""

    requests: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.requests


def _unchanged(micro: Any) -> Any:
    return micro


def _end_workers(micros: Any) -> None:
    """Left to Python's exit, the workers would be sent a SIGTERM that they ignore, and be waited for forever."""
    micros._shutdown_workers()
    for worker in micros._workers:
        worker.kill()
