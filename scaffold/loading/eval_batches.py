"""The micro-batches of an evaluation: each sample exactly once, on any number of processes."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from scaffold.distributed import rank, world_size
from scaffold.distributed.collectives import all_gather_object
from scaffold.loading.loader import Collate, DeviceMover, Loader, MicroBatch, ReadRequest
from scaffold.loading.streams import Stream


@dataclass
class EvalBatches:
    """A split in order, in micro-batches of `size` that are dealt to the processes in turn."""

    dataset: Any
    size: int
    _: KW_ONLY
    workers: int = 0
    seed: int = 0
    collate_fn: Collate | None = None
    device: torch.device | str = "cpu"
    limit: int | None = None  # micro-batches for each process

    def __post_init__(self) -> None:
        self.move = DeviceMover(self.device)
        self.stream = Stream(self.dataset, self.collate_fn) if isinstance(self.dataset, IterableDataset) else None
        self.loader = Loader(self.dataset, self.collate_fn, self.workers, self.move.device)

    def __iter__(self) -> Iterator[MicroBatch]:
        if self.stream:
            micros = self._read_stream(self.stream, self.stream.shared)
        else:
            starts = range(rank() * self.size, len(self.dataset), world_size() * self.size)
            micros = self.loader.read(map(self._request, starts[: self.limit]))
        return map(self.move, islice(micros, self.limit))

    @cached_property
    def first(self) -> MicroBatch | None:
        """The split's first micro-batch, on the CPU and on every rank; None if it is empty. Every rank must ask."""
        if self.stream:
            firsts = all_gather_object(next(self._read_stream(self.stream, self.stream.shared), None))
            return next((micro for micro in firsts if micro is not None), None)
        return self.loader.reader[self._request(0)] if len(self.dataset) else None

    def close(self) -> None:
        """End the loader's workers."""
        self.loader.close()

    def _request(self, start: int) -> ReadRequest:
        indices = np.arange(start, min(start + self.size, len(self.dataset)))
        return ReadRequest((self.seed, "read-eval"), start, indices)

    def _read_stream(self, stream: Stream, shared: bool) -> Iterator[MicroBatch]:
        collate = self.collate_fn or default_collate
        stream.generators.reseed(self.seed, "read-eval")
        stream_samples = stream.one_pass()
        for number in count() if shared else count(rank(), world_size()):
            start = number * self.size
            stream.generators.reseed(self.seed, "read-eval", start)
            samples = list(islice(stream_samples, self.size))
            if not samples:
                return
            if number % world_size() == rank():
                yield MicroBatch(start, len(samples), collate(samples))
