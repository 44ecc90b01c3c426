"""The micro-batches of each training step, which follow from the seed and the step's number, and of an evaluation."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from functools import cached_property
from itertools import count, islice, pairwise
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import IterableDataset

from scaffold.distributed import rank, world_size
from scaffold.distributed.collectives import all_gather_object
from scaffold.errors import Mistake
from scaffold.loading.generators import Generators
from scaffold.loading.orders import Mixture, MixtureOrder, Order, SamplerOrder
from scaffold.loading.reading import Collate, DeviceMover, Loader, LoaderOptions, MicroBatch, Reader, ReadRequest
from scaffold.loading.streams import Piece, Stream, in_turn
from scaffold.loading.train_stream import TrainStream
from scaffold.nested.reachable import reachable
from scaffold.nested.tree import copied

log = logging.getLogger(__name__)
GLOBAL_GENERATORS = Generators()
INDICES_AT_ONCE = 16384  # Computing the order for many steps together spreads NumPy's overhead over them.


class Period(int):
    """A number of steps that need not be whole, such as an epoch's. As an int, it is rounded up."""

    exact: Fraction

    def __new__(cls, exact: Fraction) -> Self:
        """A period of `exact` steps."""
        period = super().__new__(cls, math.ceil(exact))
        period.exact = Fraction(exact)
        return period


class Step(int):
    """A step's number, counted from 1."""

    last = False
    epoch = 0  # the pass over the data that its first sample is from, counted from 0

    def due(self, every: int | None) -> bool:
        """Whether to do now what is done `every` so many steps. The last step does everything."""
        if type(every) is Period:  # It is due on each step that completes one, so rounding does not add up.
            return self.last or self // every.exact > (self - 1) // every.exact
        return self.last or (every is not None and self % every == 0)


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


def deal(size: int, micro: int | None, processes: int, whole_micros: bool) -> list[list[range]]:
    """For each rank, the places in a step's batch of the samples of each of its micro-batches.

    With `whole_micros` the batch is cut first, so the micro-batches are the same on any number of processes.
    Otherwise each rank gets an even share, and cuts it into as many micro-batches as the others.
    """
    if whole_micros:
        spans = _cut(range(size), micro or size)
        if len(spans) < processes:
            raise Mistake(
                f"determinism=exact gives each process whole micro-batches, but batch.size={size} makes only "
                f"{len(spans)} for {processes} processes; set batch.micro to {max(size // processes, 1)} or less."
            )
        return [spans[share.start : share.stop] for share in _even_parts(range(len(spans)), processes)]
    if size < processes:
        raise Mistake(f"batch.size={size} is fewer samples than there are processes, {processes}.")
    shares = _even_parts(range(size), processes)
    if size % processes == 0:
        return [_cut(share, micro or len(share)) for share in shares]
    micros = math.ceil(len(shares[0]) / micro) if micro else 1
    return [_even_parts(share, min(micros, len(share))) for share in shares]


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
    whole_micros: bool = False  # see `deal`

    def __post_init__(self) -> None:
        spans_by_rank = deal(self.size, self.micro, world_size(), self.whole_micros)
        self.spans = spans_by_rank[rank()]
        self.starts = tuple(tuple(span.start for span in spans) for spans in spans_by_rank)
        self.move = DeviceMover(self.device)
        options = LoaderOptions(self.workers, self.seed, self.collate_fn, self.move.device, self.worker_init_fn)
        self.stream = None
        self.order = None
        if isinstance(self.dataset, IterableDataset):
            if self.sampler is not None:
                raise Mistake("data.sampler needs a data.train with indices, but that is a stream.")
            self.stream = TrainStream(Stream(self.dataset, "data.train", options, self.sharded), spans_by_rank)
        else:
            self.order = self._make_order()
            reader = Reader(self.dataset, self.collate_fn)
            self.loader = Loader(reader, options, self.workers, requests_per_step=len(self.spans))

    def after(self, done: int = 0) -> Iterator[tuple[Step, Batch]]:
        """The steps that follow step `done`, each with its batch."""
        for _ in self.replay(done):
            pass
        reads = self.loader.read(self._requests(self.order, done)) if self.order else iter(())
        for number in range(done + 1, self.steps + 1):
            micros = self.stream.next_step() if self.stream else [next(reads) for _ in self.spans]
            step = Step(number)
            step.last = number == self.steps
            if self.order:
                step.epoch = ((number - 1) * self.size - self.order.start) // self.order.epoch_length
            elif self.stream:
                step.epoch = self.stream.epoch
            batch = Batch([], self.size, self.seed, number, starts=self.starts)
            for micro in micros:
                batch.skipped += micro.skipped
                if micro.size:
                    batch.micros.append(self.move(micro))
            yield step, batch

    def replay(self, done: int) -> Iterator[None]:
        """Bring a stream to the place after step `done`. It yields often, so that the caller can give up."""
        if self.stream:
            self.stream.begin(done)
            yield from self.stream.replay()

    def progress(self, done: int) -> dict[str, float]:
        """How many epochs have been read after a step: in all, and of each source of a mixture."""
        return self.order.progress(done * self.size) if self.order else {}

    def state_dict(self, done: int = 0) -> dict[str, Any]:
        """The dataset's length and order, or a stream's place, after step `done`. Every rank must call it."""
        if self.stream:
            return {"length": None, "stream": self.stream.state_dict()}
        order = self.order.state_dict(done * self.size) if self.order else None
        return {"length": len(self.dataset), "stream": None, "order": order}

    def load_state_dict(self, state: dict[str, Any], done: int = 0, data_changed: bool = False) -> None:
        """Go on from the saved place. Unless the config's data has changed, other data is refused."""
        if self.stream and state["stream"]:
            self.stream.load_state_dict(state["stream"], done, may_be_another=data_changed)
            return
        if not self.could_continue(state):
            length = None if self.stream else len(self.dataset)
            raise Mistake(
                f"data.train has length {length}, but this run began with {state['length']}; "
                "put the data back, or go on with other data in a new run, with branch_from=."
            )
        if self.order:
            saved_order = state.get("order") or {"kind": Order.__name__}
            if saved_order["kind"] != type(self.order).__name__:
                log.warning(
                    "data.train had another kind of order up to here, so this epoch may repeat or skip samples."
                )
            self.order.load_state_dict(saved_order)

    def could_continue(self, state: dict[str, Any]) -> bool:
        """Whether a saved place means anything in this dataset. Streams and mixtures then compare more closely."""
        if isinstance(self.order, MixtureOrder) and "read" in (state.get("order") or {}):
            return True
        return state["length"] == (None if self.stream else len(self.dataset))

    def start_after(self, done: int) -> None:
        """Have the step after `done` read this dataset from its start."""
        log.info("data.train is other data than before, so it is read from its start.")
        if self.stream:
            self.stream.restart(readers=None)
        elif self.order:
            self.order.start_at(done * self.size)

    def close(self) -> None:
        """End the loader's workers."""
        (self.stream.stream if self.stream else self.loader).close()

    def _make_order(self) -> Order:
        is_mixture = isinstance(self.dataset, Mixture)
        if is_mixture and self.sampler is not None:
            raise Mistake("data.train is a Mixture, which sets its own order, so it cannot have a data.sampler too.")
        if is_mixture:
            return MixtureOrder(self.dataset, self.size, self.seed)
        if self.sampler is not None:
            return SamplerOrder(self.sampler, len(self.dataset), self.seed)
        inner = (name for name, value in reachable(self.dataset, "data.train") if isinstance(value, Mixture))
        if name := next((name for name in inner if name.startswith("data.train.") and "__" not in name), None):
            raise Mistake(f"{name} is a Mixture, whose weights act only if it is data.train itself; wrap its sources.")
        return Order(len(self.dataset), self.seed)

    def _requests(self, order: Order, done: int) -> Iterator[ReadRequest]:
        offset = self.spans[0].start
        places = np.arange(offset, self.spans[-1].stop)
        # A sampler is not asked for a pass before that is needed, since its weights may still change.
        steps_at_once = 1 if self.sampler is not None else max(INDICES_AT_ONCE // len(places), 1)
        for first_step in range(done + 1, self.steps + 1, steps_at_once):
            steps = np.arange(first_step, min(first_step + steps_at_once, self.steps + 1))
            positions = (steps[:, None] - 1) * self.size + places
            indices, epochs = (array.reshape(positions.shape) for array in order.samples_at(positions.ravel()))
            for row, step in enumerate(steps.tolist()):
                seed_key = (self.seed, "read", step)
                for span in self.spans:
                    columns = slice(span.start - offset, span.stop - offset)
                    yield ReadRequest(seed_key, span.start, indices[row, columns], epochs[row, columns])


def _cut(places: range, length: int) -> list[range]:
    return [places[start : start + length] for start in range(0, len(places), length)]


def _even_parts(places: range, parts: int) -> list[range]:
    """The first parts are longer by one, if they cannot all be as long."""
    length, remainder = divmod(len(places), parts)
    edges = [part * length + min(part, remainder) for part in range(parts + 1)]
    return [places[start:stop] for start, stop in pairwise(edges)]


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
