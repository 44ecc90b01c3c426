"""The micro-batches of an evaluation: each sample exactly once, on any number of processes."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from scaffold.distributed import rank, world_size
from scaffold.distributed.collectives import all_gather_object
from scaffold.loading.loader import DeviceMover, Loader, LoaderOptions
from scaffold.loading.reader import Collate, MicroBatch, Reader, ReadRequest
from scaffold.loading.stream_reader import Piece
from scaffold.loading.streams import Stream, in_turn
from scaffold.nested.convert import copied


@dataclass
class EvalBatches:
    """A split in order, in micro-batches of `size` that are dealt to the processes in turn.

    A micro-batch whose samples were all None has size 0 and no data.
    """

    dataset: Any
    size: int
    _: KW_ONLY
    workers: int = 0
    seed: int = 0
    collate_fn: Collate | None = None
    device: torch.device | str = "cpu"
    limit: int | None = None  # micro-batches for each process
    sharded: bool | None = None  # whether a stream gives each rank its own samples; by default, it is found out
    worker_init_fn: Callable[[int], None] | None = None
    name: str = "The split"  # for messages

    def __post_init__(self) -> None:
        self.move = DeviceMover(self.device)
        options = LoaderOptions(self.workers, self.seed, self.collate_fn, self.move.device, self.worker_init_fn)
        self.stream = None
        if isinstance(self.dataset, IterableDataset):
            self.stream = Stream(self.dataset, self.name, options, self.sharded)
        else:
            self.loader = Loader(Reader(self.dataset, self.collate_fn), options, self.workers)

    def __iter__(self) -> Iterator[MicroBatch]:
        if self.stream:
            micros = self._read_stream(self.stream)
        else:
            starts = range(rank() * self.size, len(self.dataset), world_size() * self.size)
            micros = self.loader.read(map(self._request, starts[: self.limit]))
        return map(self.move, islice(micros, self.limit))

    @property
    def first(self) -> MicroBatch | None:
        """A copy of the first micro-batch that has samples, on the CPU, or None. All ranks ask first together."""
        return copied(self._first)

    def check_pass(self) -> None:
        """After a whole pass, fail if the ranks did not see the one stream that they were taken to."""
        if self.stream and self.limit is None:
            self.stream.check_still_shared()

    def close(self) -> None:
        """End the loader's workers."""
        (self.stream or self.loader).close()

    @cached_property
    def _first(self) -> MicroBatch | None:
        # It is read by the workers, if there are any. A file that this process opened would be shared by them all.
        if self.stream:
            own_first = next((micro for micro in self._read_stream(self.stream) if micro.size), None)
            firsts = [micro for micro in all_gather_object(own_first) if micro is not None]
            return min(firsts, key=lambda micro: micro.start, default=None)
        for start in range(0, len(self.dataset), self.size):
            micro = next(self.loader.read(iter([self._request(start)])))
            if micro.size:
                return micro
        return None

    def _request(self, start: int) -> ReadRequest:
        indices = np.arange(start, min(start + self.size, len(self.dataset)))
        return ReadRequest((self.seed, "read-eval"), start, indices, epochs=np.zeros_like(indices))

    def _read_stream(self, stream: Stream) -> Iterator[MicroBatch]:
        stream.open()
        stream.call_all("restart", (self.seed, "read-eval"))
        stream.forget_notes()
        return self._chunks_of(stream)

    def _chunks_of(self, stream: Stream) -> Iterator[MicroBatch]:
        answers = [loader.read(self._stream_requests(stream, reader)) for reader, loader in enumerate(stream.loaders)]
        for chunk in in_turn(answers):
            stream.note(chunk.sample_digest)
            yield from chunk.micros

    def _stream_requests(self, stream: Stream, reader: int) -> Iterator[tuple[str, Piece]]:
        """The readers' micro-batches are numbered in turn, and so are the ranks' if each has its own."""
        for turn in count(reader, len(stream.loaders)):
            number = turn if stream.shared else turn * world_size() + rank()
            start = number * self.size
            yield (
                "read_to_end",
                Piece((self.seed, "read-eval", start), start, self.size, number % world_size() == rank()),
            )
