"""The micro-batches of each training step, which follow from the seed and the step's number, and of an evaluation."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from scaffold.distributed.collectives import all_gather_object, rank, world_size
from scaffold.errors import Mistake
from scaffold.loading.generators import Generators
from scaffold.loading.orders import MixtureOrder, Order, SamplerOrder, make_order
from scaffold.loading.plan import BatchPlan, Step
from scaffold.loading.reading import Collate, DeviceMover, Loader, LoaderOptions, MicroBatch, Reader, ReadRequest
from scaffold.loading.streams import Piece, Stream, StreamSource, in_turn
from scaffold.nested.tree import copied

log = logging.getLogger(__name__)
GLOBAL_GENERATORS = Generators()
INDICES_AT_ONCE = 16384  # Computing the order for many steps together spreads NumPy's overhead over them.


@dataclass(slots=True)
class Batch:
    """This process's share of a step's samples."""

    micros: list[MicroBatch]
    size: int  # over all processes
    seed: int
    step: int
    updates: int = 0  # how many optimizer updates have used it; each gets random draws of its own
    skipped_updates: int = 0  # how many of those were left out
    skipped: int = 0  # this process's samples that were None. A micro-batch of only those is not among `micros`.
    starts: tuple[tuple[int, ...], ...] = ()  # for each rank, the `start` of each micro-batch that it was dealt
    generators: Generators = GLOBAL_GENERATORS  # what to seed before each forward pass; `Task.step` adds the task's
    stepped: bool = False  # whether `Task.step` has been through it
    after_step: Callable[[Mapping[str, Any]], None] | None = None  # for `Task.step` to call, with its values
    has_lone_loss: bool = False  # whether a pass has returned one number as its loss, which is taken for a mean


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
    sampler: Any = None  # one pass over it is an epoch; by default, a shuffle
    sharded: bool | None = None  # whether a stream gives each rank its own samples; by default, it is found out
    worker_init_fn: Callable[[int], None] | None = None
    whole_micros: bool = False  # whether the micro-batches are the same on any number of processes

    def __post_init__(self) -> None:
        self.plan = BatchPlan(self.size, self.micro, world_size(), self.whole_micros)
        self.move = DeviceMover(self.device)
        options = LoaderOptions(self.workers, self.seed, self.collate_fn, self.move.device, self.worker_init_fn)
        self.source: IndexedSource | StreamSource
        if not isinstance(self.dataset, IterableDataset):
            self.source = IndexedSource(self.dataset, self.sampler, self.plan, options)
        elif self.sampler is None:
            self.source = StreamSource(Stream(self.dataset, "data.train", options, self.sharded), self.plan)
        else:
            raise Mistake("data.sampler needs a data.train with indices, but that is a stream.")

    def after(self, done: int = 0) -> Iterator[tuple[Step, Batch]]:
        """The steps that follow step `done`, each with its batch."""
        starts = tuple(tuple(span.start for span in spans) for spans in self.plan.spans)
        for number, epoch, micros in self.source.read(done, self.steps):
            step = Step(number)
            step.last = number == self.steps
            step.epoch = epoch
            batch = Batch([], self.plan.size, self.seed, number, starts=starts)
            for micro in micros:
                batch.skipped += micro.skipped
                if micro.size:
                    batch.micros.append(self.move(micro))
            yield step, batch

    def state_dict(self, done: int = 0) -> dict[str, Any]:
        """The dataset's length and order, or a stream's place, after step `done`. Every rank must call it."""
        return self.source.state_dict(done)

    def load_state_dict(self, state: dict[str, Any], done: int = 0, data_changed: bool = False) -> None:
        """Go on from the saved place. Unless the config's data has changed, other data is refused."""
        if not self.source.could_continue(state):
            raise Mistake(
                f"data.train has length {self.source.length}, but this run began with {state['length']}; "
                "put the data back, or go on with other data in a new run, with branch_from=."
            )
        self.source.load_state_dict(state, done, data_changed)

    def replay(self, done: int) -> Iterator[None]:
        """Do what it takes to reach the place after step `done`, yielding often so that the caller can give up."""
        return self.source.replay(done)

    def progress(self, done: int) -> dict[str, float]:
        return self.source.progress(done)

    def could_continue(self, state: dict[str, Any]) -> bool:
        return self.source.could_continue(state)

    def start_after(self, done: int) -> None:
        log.info("data.train is other data than before, so it is read from its start.")
        self.source.start_after(done)

    def close(self) -> None:
        """End the loader's workers."""
        self.source.close()


class IndexedSource:
    """A training set with indices. An order says which sample stands at each position, so any step can be reached."""

    def __init__(self, dataset: Any, sampler: Any, plan: BatchPlan, options: LoaderOptions) -> None:
        self.plan = plan
        self.seed = options.seed
        self.spans = plan.spans[rank()]
        self.length = len(dataset)
        self.order = make_order(dataset, sampler, plan, options.seed)
        self.epoch_length = self.order.epoch_length
        self.loader = Loader(Reader(dataset, options.collate_fn), options, options.workers, len(self.spans))
        self._leaps = (0, 0)  # after which step, and how many

    def leap_over_epochs(self, done: int, last: int) -> None:
        """For `scaffold check`: the two steps after `done` each move on by an epoch, if the run goes that far."""
        self._leaps = done, min(max(self.plan.position(last) - self.plan.position(done + 3), 0) // self.epoch_length, 2)

    def replay(self, done: int) -> Iterator[None]:
        return iter(())

    def read_aside(self, done: int, count: int) -> MicroBatch | None:
        """The next step's first samples, under a seed that all ranks share. Call it only before `read`."""
        indices, epochs = self.order.samples_at(self._position(done) + np.arange(min(count, self.plan.size)))
        return next(self.loader.read(iter([ReadRequest((self.seed, "aside"), 0, indices, epochs)])))

    def seeded_generators(self) -> list[str]:
        holders = {".0": "data.train", ".1": "data.collate_fn"}
        names = [holders.get(name[:2], name[:2]) + name[2:] for name, _ in self.loader.reader.generators.own]
        of_sampler = self.order.generators.own if isinstance(self.order, SamplerOrder) else []
        return [*names, *(f"data.sampler{name}" for name, _ in of_sampler)]

    def read(self, done: int, last: int) -> Iterator[tuple[int, int, list[MicroBatch]]]:
        """Each further step's number, its epoch, and this rank's micro-batches."""
        reads = self.loader.read(self._requests(done, last))
        for step in range(done + 1, last + 1):
            epoch = (self._position(step - 1) - self.order.start) // self.epoch_length
            yield step, epoch, [next(reads) for _ in self.spans]

    def progress(self, done: int) -> dict[str, float]:
        return self.order.progress(self._position(done))

    def state_dict(self, done: int) -> dict[str, Any]:
        return {"length": self.length, "stream": None, "order": self.order.state_dict(self._position(done))}

    def could_continue(self, state: dict[str, Any]) -> bool:
        """Whether a saved place means anything in this dataset. A mixture then compares more closely."""
        are_mixtures = isinstance(self.order, MixtureOrder) and "read" in (state.get("order") or {})
        return are_mixtures or state["length"] == self.length

    def load_state_dict(self, state: dict[str, Any], done: int, may_be_another: bool) -> None:
        saved_order = state.get("order") or {"kind": Order.__name__}
        if saved_order["kind"] != type(self.order).__name__:
            log.warning("data.train had another kind of order up to here, so this epoch may repeat or skip samples.")
        self.order.load_state_dict(saved_order)

    def start_after(self, done: int) -> None:
        self.order.start_at(self.plan.position(done))

    def close(self) -> None:
        self.loader.close()

    def _position(self, done: Any) -> Any:
        after, leaps = self._leaps
        if not leaps:
            return self.plan.position(done)
        position = self.plan.position(done) + np.clip(done - after, 0, leaps) * self.epoch_length
        return position if isinstance(done, np.ndarray) else int(position)

    def _requests(self, done: int, last: int) -> Iterator[ReadRequest]:
        offset = self.spans[0].start
        places = np.arange(offset, self.spans[-1].stop)
        # A sampler is not asked for a pass before that is needed, since its weights may still change.
        steps_at_once = 1 if isinstance(self.order, SamplerOrder) else max(INDICES_AT_ONCE // len(places), 1)
        for first_step in range(done + 1, last + 1, steps_at_once):
            steps = np.arange(first_step, min(first_step + steps_at_once, last + 1))
            positions = self._position(steps[:, None] - 1) + places
            indices, epochs = (array.reshape(positions.shape) for array in self.order.samples_at(positions.ravel()))
            for row, step in enumerate(steps.tolist()):
                seed_key = (self.seed, "read", step)
                for span in self.spans:
                    columns = slice(span.start - offset, span.stop - offset)
                    yield ReadRequest(seed_key, span.start, indices[row, columns], epochs[row, columns])


@dataclass
class EvalBatches:
    """A split in order, in micro-batches of `size` that are dealt to the processes in turn.

    A micro-batch whose samples were all None has size 0 and no data. With no dataset, only `summarize` is called.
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
    split: str = "val"  # for a task's methods that ask for it

    def __post_init__(self) -> None:
        self.move = DeviceMover(self.device)
        options = LoaderOptions(self.workers, self.seed, self.collate_fn, self.move.device, self.worker_init_fn)
        self.stream = None
        if isinstance(self.dataset, IterableDataset):
            self.stream = Stream(self.dataset, self.name, options, self.sharded)
        else:
            self.loader = Loader(
                Reader(() if self.dataset is None else self.dataset, self.collate_fn), options, self.workers
            )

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

    def read_aside(self, count: int) -> MicroBatch | None:
        """A few samples from all over an indexed split, under a seed that all ranks share."""
        if self.stream or self.dataset is None:
            return None
        indices = np.unique(np.linspace(0, len(self.dataset) - 1, count).astype(np.int64))
        return next(self.loader.read(iter([ReadRequest((self.seed, "aside"), 0, indices, np.zeros_like(indices))])))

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
