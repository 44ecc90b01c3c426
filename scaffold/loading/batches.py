"""The micro-batches of each training step, which follow from the seed and the step's number, and of an evaluation."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, count, islice, tee
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from scaffold.base.markers import Handle
from scaffold.distributed.collectives import all_gather_object, rank, world_size
from scaffold.errors import Mistake
from scaffold.loading.batch import Batch
from scaffold.loading.orders import DrawnOrder, ListOrder, MixtureOrder, Order, SamplerOrder, lists_of, make_order
from scaffold.loading.plan import BatchPlan, Period, Sizes, Step
from scaffold.loading.reading import Collate, DeviceMover, Loader, LoaderOptions, MicroBatch, Reader, ReadRequest
from scaffold.loading.streams import Piece, StepRead, Stream, StreamSource, in_turn
from scaffold.nested.tree import copied
from scaffold.state.rngs import RngSet

log = logging.getLogger(__name__)
INDICES_AT_ONCE = 16384  # Computing the order for many steps together spreads NumPy's overhead over them.


@dataclass
class TrainBatches(Handle):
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
    stages: Sizes = ()  # later sizes, each after the step that it holds from, such as [(101, 512)]
    batch_sampler: Any = None  # Each of its lists is a micro-batch, and `size` is then the number of those in a step.

    def __post_init__(self) -> None:
        sizes = [(1, self.size), *self.stages]
        gives_lists = self.batch_sampler is not None
        if gives_lists:
            self.plan = plan_of_lists(self.size, world_size())
        else:
            self.plan = BatchPlan(sizes, self.micro, world_size(), self.whole_micros)
        self.move = DeviceMover(self.device)
        options = LoaderOptions(self.workers, self.seed, self.collate_fn, self.move.device, self.worker_init_fn)
        sampler = self.batch_sampler if gives_lists else self.sampler
        self.source: IndexedSource | StreamSource
        if not isinstance(self.dataset, IterableDataset):
            self.source = (ListSource if gives_lists else IndexedSource)(self.dataset, sampler, self.plan, options)
        elif sampler is None:
            self.source = StreamSource(Stream(self.dataset, "data.train", options, self.sharded), self.plan)
        else:
            raise Mistake(
                f"data.{'batch_' * gives_lists}sampler needs a data.train with indices, but that is a stream."
            )

    def after(self, done: int = 0) -> Iterator[tuple[Step, Batch]]:
        """The steps that follow step `done`, each with its batch."""
        for number, epoch, size, starts, micros in self.source.read(done, self.steps):
            step = Step(number)
            step.last = number == self.steps
            step.epoch = epoch
            on_device = []
            skipped = 0
            for micro in micros:
                skipped += micro.skipped
                if micro.size:
                    on_device.append(self.move(micro))
            batch = Batch(
                on_device,
                size,
                self.seed,
                number,
                starts=starts,
                skipped=skipped,
                has_own_sizes=self.batch_sampler is not None,
            )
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

    def close(self) -> None:
        """End the loader's workers."""
        self.source.close()


def plan_of_lists(per_step: int, processes: int) -> BatchPlan:
    if per_step < processes:
        raise Mistake(f"Each of the {processes} processes needs a list of data.batch_sampler; raise batch.per_step.")
    return BatchPlan([(1, per_step)], 1, processes, whole_micros=True)


class IndexedSource:
    """A training set with indices. An order says which sample stands at each position, so any step can be reached."""

    def __init__(self, dataset: Any, sampler: Any, plan: BatchPlan, options: LoaderOptions) -> None:
        self.plan = plan
        self.seed = options.seed
        self.length = len(dataset)
        self.order = make_order(dataset, sampler, plan, options.seed, gives_lists=isinstance(self, ListSource))
        self.epoch_length = self.order.epoch_length
        most_micros = max(len(stage.spans[rank()]) for stage in plan.stages)
        self.loader = Loader(Reader(dataset, options.collate_fn), options, options.workers, most_micros)
        self._leaps = (0, 0)  # after which step, and how many

    def steps_in(self, epochs: Any, before: int | None = None) -> Any:
        """The steps of the run's first so many epochs or, given a step, of the last so many up to it; not rounded."""
        if before is None:
            return self.plan.steps_to(self.order.length_of(epochs))
        earlier = self.order.epochs_in(self.plan.position(before)) - epochs
        return before - self.steps_in(earlier) if earlier > 0 else self.steps_in(epochs)

    def period_of(self, epochs: Fraction) -> Period:
        return Period(self.steps_in(epochs), lambda done: self.order.epochs_in(self.plan.position(done)) // epochs)

    def leap_over_epochs(self, done: int, last: int) -> None:
        """For `scaffold check`: the two steps after `done` each move on by an epoch, if the run goes that far."""
        self._leaps = done, min(max(self.plan.position(last) - self.plan.position(done + 3), 0) // self.epoch_length, 2)

    def replay(self, done: int) -> Iterator[None]:
        return iter(())

    def peek_samples(self, done: int, count: int) -> MicroBatch | None:
        """The next step's first samples, under a seed that all ranks share. Call it only before `read`."""
        places = np.arange(min(count, self.plan.at(done + 1).size))
        indices, epochs = self.order.samples_at(self._position(done) + places)
        return next(self.loader.read(iter([ReadRequest((self.seed, "aside"), 0, indices, epochs)])))

    def seeded_rng_names(self) -> list[str]:
        holders = {".0": "data.train", ".1": "data.collate_fn"}
        names = [holders.get(name[:2], name[:2]) + name[2:] for name, _ in self.loader.reader.generators.own]
        of_sampler = self.order.generators.own if isinstance(self.order, DrawnOrder) else []
        return [*names, *(f"data.sampler{name}" for name, _ in of_sampler)]

    def read(self, done: int, last: int) -> Iterator[StepRead]:
        reads = self.loader.read(self._requests(done, last))
        own = rank()
        for step in range(done + 1, last + 1):
            stage = self.plan.at(step)
            epoch = self.order.epoch_at(self._position(step - 1))
            yield step, epoch, stage.size, stage.starts, [next(reads) for _ in stage.spans[own]]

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

    def _position(self, done: int) -> int:
        after, leaps = self._leaps
        return self.plan.position(done) + (leaps and min(max(done - after, 0), leaps) * self.epoch_length)

    def _requests(self, done: int, last: int) -> Iterator[ReadRequest]:
        while done < last:
            stage = self.plan.at(done + 1)
            spans = stage.spans[rank()]
            offset = spans[0].start
            places = np.arange(offset, spans[-1].stop)
            # A sampler is not asked for a pass before that is needed, since its weights may still change.
            is_one_by_one = isinstance(self.order, SamplerOrder) or self._leaps[1]
            at_once = 1 if is_one_by_one else max(INDICES_AT_ONCE // len(places), 1)
            steps = range(done + 1, int(min(done + at_once, last, self.plan.end_of_stage(done + 1))) + 1)
            positions = self._position(done) + stage.size * np.arange(len(steps))[:, None] + places
            indices, epochs = (array.reshape(positions.shape) for array in self.order.samples_at(positions.ravel()))
            for row, step in enumerate(steps):
                seed_key = (self.seed, "read", step)
                for span in spans:
                    columns = slice(span.start - offset, span.stop - offset)
                    yield ReadRequest(seed_key, span.start, indices[row, columns], epochs[row, columns])
            done = steps[-1]


class ListSource(IndexedSource):
    """A training set with a batch sampler. The plan deals its lists, and a step has as many samples as those."""

    order: ListOrder

    def read(self, done: int, last: int) -> Iterator[StepRead]:
        for_loader, for_loop = tee(map(self._step, range(done + 1, last + 1)))
        reads = self.loader.read(request for *_, requests in for_loader for request in requests)
        for step, epoch, size, starts, requests in for_loop:
            yield step, epoch, size, starts, [next(reads) for _ in requests]

    def _step(self, step: int) -> tuple[int, int, int, Any, list[ReadRequest]]:
        stage = self.plan.at(step)
        lists = list(self.order.lists_at(self._position(step - 1), stage.size))
        edges = [0, *accumulate(len(indices) for indices, _ in lists)]
        requests = [
            ReadRequest((self.seed, "read", step), start, indices, np.full(len(indices), epoch))
            for start, (indices, epoch) in zip(edges, lists, strict=False)
        ]
        starts = tuple(tuple(edges[place] for place in places) for places in stage.starts)
        return step, lists[0][1], edges[-1], starts, [requests[place] for place in stage.starts[rank()]]


@dataclass
class EvalBatches(Handle):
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
    batch_sampler: Any = None  # Its lists, which must have each index once, are then the micro-batches.

    def __post_init__(self) -> None:
        self.move = DeviceMover(self.device)
        options = LoaderOptions(self.workers, self.seed, self.collate_fn, self.move.device, self.worker_init_fn)
        self.stream = None
        self.lists: dict[int, np.ndarray] = {}  # those of the batch sampler, by how many samples come before each
        if self.batch_sampler is not None:
            self._draw_lists()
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
            starts = self._starts()[rank() :: world_size()]
            micros = self.loader.read(map(self._request, starts[: self.limit]))
        return map(self.move, islice(micros, self.limit))

    @property
    def first(self) -> MicroBatch | None:
        """A copy of the first micro-batch that has samples, on the CPU, or None. All ranks ask first together."""
        return copied(self._first)

    def peek_samples(self, count: int) -> MicroBatch | None:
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
        for start in self._starts():
            micro = next(self.loader.read(iter([self._request(start)])))
            if micro.size:
                return micro
        return None

    def _draw_lists(self) -> None:
        name = f"data.eval_batch_sampler, for {self.name},"
        if isinstance(self.dataset, IterableDataset):
            raise Mistake(f"{name} needs a dataset with indices.")
        RngSet(self.batch_sampler).reseed(self.seed, "eval sampler")
        lists = lists_of(self.batch_sampler, len(self.dataset), name)
        if not np.array_equal(np.sort(np.concatenate(lists)), np.arange(len(self.dataset))):
            raise Mistake(f"{name} must give each of its {len(self.dataset)} samples once.")
        self.lists = dict(zip(accumulate(map(len, lists), initial=0), lists, strict=False))

    def _starts(self) -> Sequence[int]:
        return list(self.lists) or range(0, len(self.dataset), self.size)

    def _request(self, start: int) -> ReadRequest:
        indices = self.lists[start] if self.lists else np.arange(start, min(start + self.size, len(self.dataset)))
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
