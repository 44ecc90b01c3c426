"""The batch of each training step, which follows from the seed and the step's number."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from scaffold.distributed import rank, world_size
from scaffold.errors import Mistake
from scaffold.loading.generators import Generators
from scaffold.loading.loader import Collate, DeviceMover, Loader, MicroBatch, ReadRequest
from scaffold.loading.shuffle import shuffled
from scaffold.loading.streams import Stream

GLOBAL_GENERATORS = Generators()
INDICES_AT_ONCE = 16384  # Computing the order for many steps together spreads NumPy's overhead over them.


class Step(int):
    """A step's number, counted from 1."""

    last = False

    def due(self, every: int | None) -> bool:
        """Whether to do now what is done `every` so many steps. The last step does everything."""
        return self.last or (every is not None and self % every == 0)


@dataclass(slots=True)
class Batch:
    """This process's share of a step's samples."""

    micros: list[MicroBatch]
    size: int  # over all processes
    seed: int
    step: int
    updates: int = 0  # how many optimizer updates have used it; each gets random draws of its own
    generators: Generators = GLOBAL_GENERATORS  # what to seed before each forward pass; `Task.step` adds the task's
    stepped: bool = False  # whether `Task.step` has been through it
    after_step: Callable[[Mapping[str, Any]], None] | None = None  # for `Task.step` to call, with its values


def samples_per_rank(batch_size: int, processes: int) -> int:
    """Each process's share of a batch, or a Mistake if the batch does not divide among them."""
    if batch_size % processes:
        smaller = batch_size - batch_size % processes
        sizes = " or ".join(str(size) for size in (smaller, smaller + processes) if size)
        raise Mistake(f"batch.size={batch_size} does not divide among {processes} processes; use {sizes}.")
    return batch_size // processes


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
        self.share = samples_per_rank(self.size, world_size())
        self.spans = self._spans_of(rank())
        self.move = DeviceMover(self.device)
        self.stream = Stream(self.dataset, self.collate_fn) if isinstance(self.dataset, IterableDataset) else None
        self.length = None if self.stream else len(self.dataset)
        self.loader = Loader(self.dataset, self.collate_fn, self.workers, self.move.device)

    def after(self, done: int = 0) -> Iterator[tuple[Step, Batch]]:
        """The steps that follow step `done`, each with its batch."""
        micros = self._read_stream(self.stream, done) if self.stream else self.loader.read(self._requests(done))
        for number in range(done + 1, self.steps + 1):
            step = Step(number)
            step.last = number == self.steps
            on_device = [self.move(next(micros)) for _ in self.spans]
            yield step, Batch(on_device, self.size, self.seed, number)

    def state_dict(self) -> dict[str, Any]:
        """The dataset's length, or a stream's position. Every rank must call it."""
        return {"length": self.length, "stream": self.stream.state_dict() if self.stream else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Refuse a dataset of another length, and take a stream back to its position."""
        if state["length"] != self.length:
            raise Mistake(
                f"data.train has length {self.length}, but this run began with {state['length']}; "
                "put the data back, or start a new run from these weights with init_from=."
            )
        if self.stream:
            self.stream.load_state_dict(state["stream"])

    def close(self) -> None:
        """End the loader's workers."""
        self.loader.close()

    def _spans_of(self, process: int) -> list[range]:
        """For each micro-batch of a process, the places of its samples in a step's batch."""
        micro = self.micro or self.share
        first = process * self.share
        end = first + self.share
        return [range(start, min(start + micro, end)) for start in range(first, end, micro)]

    def _requests(self, done: int) -> Iterator[ReadRequest]:
        places = np.arange(self.spans[0].start, self.spans[-1].stop)
        offset = self.spans[0].start
        steps_at_once = max(INDICES_AT_ONCE // self.share, 1)
        for first_step in range(done + 1, self.steps + 1, steps_at_once):
            steps = np.arange(first_step, min(first_step + steps_at_once, self.steps + 1))
            positions = (steps[:, None] - 1) * self.size + places
            indices = shuffled(positions.ravel(), len(self.dataset), self.seed).reshape(positions.shape)
            for step, step_indices in enumerate(indices, first_step):
                for span in self.spans:
                    micro_indices = step_indices[span.start - offset : span.stop - offset]
                    yield ReadRequest((self.seed, "read", step), span.start, micro_indices)

    def _read_stream(self, stream: Stream, done: int) -> Iterator[MicroBatch]:
        collate = self.collate_fn or default_collate
        # Where all ranks see one stream, each reads the other ranks' samples too, and drops them.
        readers = range(world_size()) if stream.shared else [rank()]
        spans = [span for process in readers for span in self._spans_of(process)]
        # A stream that cannot restore its position is replayed from the first step.
        first_step = done + 1 if stream.stateful else 1
        for step in range(first_step, self.steps + 1):
            micros = []
            for span in spans:
                stream.generators.reseed(self.seed, "read", step, span.start)
                samples = stream.take(len(span))
                if step > done and span in self.spans:
                    micros.append(MicroBatch(span.start, len(span), collate(samples)))
            yield from micros
