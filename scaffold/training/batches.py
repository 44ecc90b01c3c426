"""The batch of each training step, which follows from the seed and the step's number."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from scaffold.distributed import rank, world_size
from scaffold.errors import Mistake
from scaffold.seeding import reseed
from scaffold.training.loading import Collate, Loader, Micro, Mover, Request
from scaffold.training.shuffle import shuffled
from scaffold.training.streams import Stream

SHUFFLED_AT_ONCE = 16384


class Step(int):
    """A step's number, counted from 1."""

    last = False

    def due(self, every: int | None) -> bool:
        """Whether to do now what is done `every` so many steps. The last step does everything."""
        return self.last or (every is not None and self % every == 0)


@dataclass(slots=True)
class Batch:
    """This process's share of a step's samples."""

    micros: list[Micro]
    size: int  # over all processes
    seed: int
    step: int
    updates: int = 0  # how many have used it; each gets random draws of its own


def share(size: int, processes: int) -> int:
    """Samples a step for each process."""
    if size % processes:
        below = size - size % processes
        sizes = " or ".join(str(each) for each in (below, below + processes) if each)
        raise Mistake(f"batch.size={size} does not divide among {processes} processes; use {sizes}.")
    return size // processes


@dataclass
class TrainBatches:
    """`steps` batches of `size` samples, each cut into micro-batches and divided among the processes."""

    dataset: Any
    size: int
    steps: int
    _: KW_ONLY
    micro: int | None = None
    workers: int = 0
    seed: int = 0
    collate_fn: Collate | None = None
    device: torch.device | str = "cpu"

    def __post_init__(self) -> None:
        self.share, self.move = share(self.size, world_size()), Mover(self.device)
        self.cuts = self._cuts(rank())
        self.stream = Stream(self.dataset) if isinstance(self.dataset, IterableDataset) else None
        self.length = None if self.stream else len(self.dataset)
        self.loader = Loader(self.dataset, self.collate_fn, self.workers, pin=self.move.stream is not None)

    def after(self, done: int = 0) -> Iterator[tuple[Step, Batch]]:
        """The steps that follow step `done`."""
        micros = self._streamed(self.stream, done) if self.stream else self.loader.read(self._requests(done))
        for number in range(done + 1, self.steps + 1):
            step = Step(number)
            step.last = number == self.steps
            yield step, Batch([self.move(next(micros)) for _ in self.cuts], self.size, self.seed, number)

    def state_dict(self) -> dict[str, Any]:
        """Only a stream has a place to keep. Every rank must call it."""
        return {"length": self.length, "stream": self.stream and self.stream.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["length"] != self.length:
            raise Mistake(
                f"data.train has length {self.length}, but this run began with {state['length']}; "
                "put the data back, or start a new run from these weights with init_from=."
            )
        if self.stream:
            self.stream.load_state_dict(state["stream"])

    def _cuts(self, process: int) -> list[tuple[int, int]]:
        """Where each micro-batch of a process starts and ends in the step's batch."""
        micro, end = self.micro or self.share, (process + 1) * self.share
        return [(start, min(start + micro, end)) for start in range(process * self.share, end, micro)]

    def _requests(self, done: int) -> Iterator[Request]:
        first, stride = rank() * self.share, max(SHUFFLED_AT_ONCE // self.share, 1)
        for before in range(done, self.steps, stride):
            past = np.arange(before, min(before + stride, self.steps))
            positions = past[:, None] * self.size + np.arange(first, first + self.share)
            rows = shuffled(positions.ravel(), len(self.dataset), self.seed).reshape(positions.shape)
            for step, row in enumerate(rows, before + 1):
                for start, end in self.cuts:
                    yield Request((self.seed, "read", step), start, row[start - first : end - first])

    def _streamed(self, stream: Stream, done: int) -> Iterator[Micro]:
        collate = self.collate_fn or default_collate
        cuts = [cut for each in range(world_size()) for cut in self._cuts(each)] if stream.shared else self.cuts
        for step in range((done if stream.stateful else 0) + 1, self.steps + 1):
            mine = []
            for start, end in cuts:
                reseed(self.seed, "read", step, start)
                samples = stream.take(end - start)
                if step > done and (start, end) in self.cuts:
                    mine.append(Micro(start, end - start, collate(samples)))
            yield from mine
