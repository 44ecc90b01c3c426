"""Serving a reader's requests, in this process or in workers, and moving micro-batches to the device."""

import functools
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, get_worker_info

from scaffold import signals
from scaffold.loading.reader import Collate, MicroBatch
from scaffold.nested import map_leaves
from scaffold.torch_adapter import set_worker_info, stop_workers

CPU = torch.device("cpu")
# MPS has no float64, which is what `default_collate` makes of a Python float.
WIDEST_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}
STEPS_AHEAD = 2  # The workers have at least so many steps' requests between them.
LARGEST_GROUP = 8  # requests that a worker answers together. Each tensor that waits in a worker holds a file open.


class LoaderOptions(NamedTuple):
    """How a split is to be read."""

    workers: int
    seed: int
    collate_fn: Collate | None
    device: torch.device
    worker_init_fn: Callable[[int], None] | None


class Loader:
    """Answers requests with `reader[request]`, in order. Its workers live until `close`, across epochs.

    A stream's worker `poses_as` (its number, how many there are), since each has a loader to itself.
    """

    def __init__(
        self,
        reader: Any,
        options: LoaderOptions,
        workers: int,
        requests_per_step: int = 1,
        poses_as: tuple[int, int] | None = None,
    ) -> None:
        self.reader = reader
        self.options = options
        self.workers = workers
        self.requests_per_step = requests_per_step
        self.poses_as = poses_as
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
        """End the workers."""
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
            worker_init_fn=functools.partial(_set_up_worker, os.getpid(), self.options.worker_init_fn, self.poses_as),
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
    parent_pid: int, worker_init_fn: Callable[[int], None] | None, poses_as: tuple[int, int] | None, worker: int
) -> None:
    """Have `get_worker_info()` tell the user's code what it would under a DataLoader of the user's own."""
    signals.die_with_parent(parent_pid)  # torch would take the adoptive parent of an orphan for its own.
    signals.outlast_signals(worker)
    info: Any = get_worker_info()
    number, workers = poses_as or (worker, info.num_workers)
    set_worker_info(id=number, num_workers=workers, seed=info.seed + number - worker, dataset=info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(number)
