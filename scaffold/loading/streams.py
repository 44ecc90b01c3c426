"""IterableDatasets, which have no positions.

`StreamReader` reads one in a process. `Stream` finds out whether it splits itself among the workers and among the
ranks. `StreamSource` makes it a training set: passes laid end to end, with a place that a resume returns to.
"""

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import Dataset, get_worker_info

from scaffold.distributed.collectives import all_gather_object, rank, world_size
from scaffold.errors import Failure, Mistake
from scaffold.loading.plan import BatchPlan, Stage
from scaffold.loading.reading import Collate, Loader, LoaderOptions, MicroBatch, collated
from scaffold.seeding import reseed
from scaffold.state.hashing import hash_of
from scaffold.state.objects import rng_state, set_rng_state
from scaffold.state.rngs import RngSet
from scaffold.state.walk import walk

log = logging.getLogger(__name__)
SeedKey = tuple[int | str, ...]
# A step's number, its epoch, its size, the starts of each rank's micro-batches, and this rank's micro-batches.
StepRead = tuple[int, int, int, tuple[tuple[int, ...], ...], list[MicroBatch]]
PEEKS = (2, 256)  # How many samples to compare, first and, if those are the same, then.
# A Hugging Face stream leaves its shuffle buffer out of its state, so only a replay brings it back exactly.
SHUFFLE_BUFFER = "BufferShuffledExamplesIterable"
LONGEST_CHOSEN_REPLAY = 1_000_000  # samples


class Piece(NamedTuple):
    """Samples that are read under one seed."""

    seed_key: SeedKey
    start: int
    size: int
    wanted: bool  # If not, they are another rank's or are being replayed, and are dropped.


class Chunk(NamedTuple):
    micros: list[MicroBatch]
    epoch: int  # the pass that its first sample is from
    sample_digest: str  # of its last sample, by which ranks see whether they still read the same
    position: dict[str, Any] | None = None  # after it; only a worker sends this along


class StreamReader(Dataset):
    """Passes over a stream. As a Dataset it takes `(method, *arguments)` for an index, so a worker can serve it."""

    def __init__(self, dataset: Any, collate_fn: Collate | None, seed: int, initial_state: Any) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.seed = seed
        self.stateful = hasattr(dataset, "state_dict")
        self.initial_state = initial_state  # of the dataset, before anything was read
        self.epoch = 0
        self.taken = 0  # samples of this epoch
        self.samples: Iterator[Any] | None = None
        self.per_sample = RngSet()
        self.per_pass = RngSet()
        self._is_prepared = False

    def __getitem__(self, request: tuple[Any, ...]) -> Any:
        method, *arguments = request
        if not self._is_prepared:  # not in the constructor, because only the process that reads may open the stream
            self._is_prepared = True
            self._prepare()
        return getattr(self, method)(*arguments)

    def peek(self, count: int, opening: int | None = None) -> list[str]:
        """A digest of each of the first samples, under seeds that are the same in every process.

        Given an `opening`, the very first is read under that global seed instead, and is left out.
        """
        states = [(generator, rng_state(generator)) for _, generator in self.per_sample.own]
        if opening is None:
            self.per_sample.reseed("peek")
            samples = self._open(0)
        else:
            reseed("opening", opening)
            next(samples := self._open(0), None)
            reseed("peek")
        digests = [hash_of(sample) for sample in islice(samples, count)]
        for generator, state in states:
            set_rng_state(generator, state)
        return digests

    def seeded_rng_names(self) -> list[str]:
        return [name for name, _ in (*self.per_sample.own, *self.per_pass.own)]

    def generator_digests(self) -> set[str]:
        return {hash_of(rng_state(generator)) for _, generator in self.per_sample.own}

    def leave_alone(self, generator_digests: set[str] | None) -> None:
        """Stop seeding the generators that are in these states; given None, all of the stream's own."""
        if generator_digests is None:
            self.per_sample = RngSet()
            self.per_pass = RngSet()
        else:
            self.per_sample.keep_only(lambda generator: hash_of(rng_state(generator)) not in generator_digests)

    def position(self) -> dict[str, Any]:
        place = copy.deepcopy(self.dataset.state_dict()) if self.stateful and self.samples is not None else None
        return {"epoch": self.epoch, "taken": self.taken, "place": place}

    def seek(self, position: dict[str, Any] | None) -> None:
        """Go to a position of a stream that has a `state_dict`; given None, to the start of any stream."""
        self.epoch = position["epoch"] if position else 0
        self.taken = position["taken"] if position else 0
        self.samples = self._open(self.epoch, position["place"]) if position and position["place"] is not None else None

    def read_on(self, pieces: list[Piece]) -> Chunk | None:
        """The next samples, starting another pass whenever one ends. None if a pass has no samples."""
        micros = []
        first_epoch = None
        for piece in pieces:
            self.per_sample.reseed(*piece.seed_key)
            samples: list[Any] = []
            while len(samples) < piece.size:
                if self.samples is None:
                    self.samples = self._open(self.epoch)
                more = list(islice(self.samples, piece.size - len(samples)))
                if more and first_epoch is None:
                    first_epoch = self.epoch
                samples += more
                self.taken += len(more)
                if not self.taken:
                    return None
                if len(samples) < piece.size:
                    self.seek({"epoch": self.epoch + 1, "taken": 0, "place": None})
            if piece.wanted:
                micros.append(collated(samples, piece.start, self.collate_fn))
        return Chunk(micros, first_epoch or 0, hash_of(samples[-1]), self.position() if get_worker_info() else None)

    def restart(self, seed_key: SeedKey) -> None:
        """Begin the one pass of an evaluation."""
        self.per_sample.reseed(*seed_key)
        self.samples = self._open(0)

    def read_to_end(self, piece: Piece) -> Chunk | None:
        """The next samples of the pass that `restart` began, perhaps fewer than asked for. None after its end."""
        self.per_sample.reseed(*piece.seed_key)
        samples = list(islice(self.samples or (), piece.size))
        if not samples:
            self.samples = None
            return None
        return Chunk([collated(samples, piece.start, self.collate_fn)] if piece.wanted else [], 0, hash_of(samples[-1]))

    def _open(self, epoch: int, state: Any = None) -> Iterator[Any]:
        self.per_pass.reseed_own(self.seed, "pass", epoch)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        if self.stateful:
            self.dataset.load_state_dict(copy.deepcopy(self.initial_state) if state is None else state)
        return iter(self.dataset)

    def _prepare(self) -> None:
        if get_worker_info():
            _unshare_epochs(self.dataset)
        self._sort_generators()

    def _sort_generators(self) -> None:
        """Read a few samples, to see what each of the stream's own generators is for.

        One that is drawn from only as a pass begins sets its order. It is seeded for each pass, alike on all ranks
        and workers, since they may split the stream by that order. One that is drawn from after that is seeded
        for each micro-batch. One that is never drawn from is only copied, as Hugging Face does, and is left alone.
        """
        found = RngSet(self.dataset, self.dataset.state_dict if self.stateful else None)
        if found.own:
            original = [rng_state(generator) for _, generator in found.own]
            found.reseed("peek")
            states = [[hash_of(rng_state(generator)) for _, generator in found.own]]
            samples = self._open(0)
            for count in (1, 8):
                list(islice(samples, count))
                states.append([hash_of(rng_state(generator)) for _, generator in found.own])
            for named, state, seeded, after_one, after_more in zip(found.own, original, *states, strict=True):
                set_rng_state(named[1], state)
                if after_more != after_one:
                    self.per_sample.own.append(named)
                elif after_one != seeded:
                    self.per_pass.own.append(named)
        self.per_sample.own += [(f"collate{name}", generator) for name, generator in RngSet(self.collate_fn).own]


def _unshare_epochs(dataset: Any) -> None:
    """A Hugging Face stream keeps its epoch in memory that all workers share, but each of ours is in its own pass."""
    for name, value, _ in walk(dataset, ""):
        if name.endswith("epoch") and hasattr(value, "is_shared") and value.is_shared():
            value.set_(value.clone())


class Stream:
    """The readers of one stream. Every rank must make the same calls.

    There is one reader, unless the stream splits itself by `get_worker_info()`: then each worker has its own.
    """

    def __init__(self, dataset: Any, name: str, options: LoaderOptions, sharded: bool | None) -> None:
        self.dataset = dataset
        self.name = name
        self.options = options
        self.declared_sharded = sharded
        self.initial_state = copy.deepcopy(dataset.state_dict()) if hasattr(dataset, "state_dict") else None
        self.loaders: list[Loader] = []
        self.shared = True  # whether all ranks see one stream, to be dealt out, rather than a shard each
        self.seeded: list[str] = []  # the names of its own generators that are seeded
        self._digest_so_far = ""

    def open(self, readers: int | None = None) -> None:
        """Start the readers, unless they run already. Their number is found out, if a checkpoint does not give it."""
        if self.loaders:
            return
        workers = self.options.workers
        self._start(readers or max(workers, 1))
        if readers is None and workers > 1:
            if self._splits_among_workers():
                log.info(
                    "%s splits itself among the %d workers, so its order depends on that number.", self.name, workers
                )
            else:
                log.info("%s does not split itself by get_worker_info(), so one worker reads it.", self.name)
                self._start(1)
        if world_size() > 1:
            self.shared = self._is_same_on_all_ranks() if self.declared_sharded is None else not self.declared_sharded
        if not self.shared:
            # A generator that starts alike on all ranks may be how they agree on the shards, so it is left alone.
            own = set().union(*self.call_all("generator_digests"))
            self.call_all("leave_alone", set.intersection(*all_gather_object(own)))
        self.seeded = [self.name + name for name in self.call_all("seeded_rng_names")[0]]

    @contextmanager
    def copy_in_workers(self) -> Iterator["Stream"]:
        """The open stream once more, in processes of its own, so that reading it leaves this one as it is."""
        clone = Stream(self.dataset, self.name, self.options._replace(workers=len(self.loaders)), self.declared_sharded)
        clone._start(len(self.loaders))
        try:
            yield clone
        finally:
            clone.close()

    def call_all(self, *request: Any) -> list[Any]:
        """Have each reader call one of its methods. The workers do so side by side."""
        return [next(answers) for answers in [loader.read(iter([request])) for loader in self.loaders]]

    def note(self, sample_digest: str) -> None:
        """Add to what `check_still_shared` compares."""
        self._digest_so_far = hash_of([self._digest_so_far, sample_digest])

    def forget_notes(self) -> None:
        self._digest_so_far = ""

    def check_still_shared(self) -> None:
        """If the stream was taken for the same on all ranks from its first samples, fail unless it has stayed so."""
        if self.shared and self.declared_sharded is None and len(set(all_gather_object(self._digest_so_far))) > 1:
            raise Failure(
                f"{self.name} began alike on all ranks, so it was dealt out, but it now differs between them. "
                "If it gives each rank its own samples, set `sharded` to true on the data, and start again."
            )

    def close(self) -> None:
        for loader in self.loaders:
            loader.close()
        self.loaders = []

    def _start(self, readers: int) -> None:
        self.close()
        in_workers = readers > 1 or self.options.workers > 0
        for number in range(readers):
            reader = StreamReader(self.dataset, self.options.collate_fn, self.options.seed, self.initial_state)
            self.loaders.append(Loader(reader, self.options, workers=int(in_workers), reported_id=(number, readers)))

    def _splits_among_workers(self) -> bool:
        for count in PEEKS:
            first_samples = self.call_all("peek", count)
            if _differ(first_samples):
                return self._repeats(first_samples, count)
        return False

    def _is_same_on_all_ranks(self) -> bool:
        for count in PEEKS:
            first_samples = self.call_all("peek", count)
            if _differ(all_gather_object(first_samples)):
                if all(all_gather_object(self._repeats(first_samples, count))):
                    log.info("%s gives each rank its own samples, so it is not dealt out again.", self.name)
                else:
                    log.warning("Each rank is taken to have its own part of %s; if not, set `sharded`.", self.name)
                return False
        log.info("%s is the same on all ranks, so its samples are dealt out to them.", self.name)
        return True

    def _repeats(self, first_samples: list[list[str]], count: int) -> bool:
        """A stream that differs from itself also differs between processes, whether or not it splits itself."""
        if self.call_all("peek", count) == first_samples:
            return True
        log.warning("%s gives other samples each time that it is read, so no run on it can be repeated.", self.name)
        return False


def in_turn(iterators: Iterable[Iterator[Any]]) -> Iterator[Any]:
    """An item from each iterator in turn. One that gives None has ended, and drops out."""
    active = list(iterators)
    while active:
        for iterator in list(active):
            item = next(iterator)
            if item is None:
                active.remove(iterator)
            else:
                yield item


def _differ(values: list[Any]) -> bool:
    return any(value != values[0] for value in values)


@dataclass
class _ReaderState:
    """What one reader has given. Each of its chunks is one step's samples."""

    chunks: int = 0
    latest_step: int = 0  # counted from the start of this stream
    position: dict[str, Any] | None = None
    answers: Iterator[Chunk | None] | None = None
    upcoming: Chunk | None = None
    is_empty: bool = False
    stages: list[tuple[int, Stage]] = field(default_factory=list)  # each after the first of its chunks in that stage


class StreamSource:
    """It has the methods of `IndexedSource`, but no positions: it gives the next samples, whatever the step."""

    length = None
    epoch_length = None
    steps_in = None

    def __init__(self, stream: Stream, plan: BatchPlan) -> None:
        self.stream = stream
        self.plan = plan
        self.stateful = hasattr(stream.dataset, "state_dict")
        self.readers: list[_ReaderState] = []
        self.steps_read = 0
        self.steps_to_replay = 0
        self.steps_before = 0  # of the run, before this stream began. A branch may have gone on to it.
        self.can_replay = True  # from the stream's start to where it is
        self.epoch = 0  # the pass that the latest step began in
        self.identity: str | None = None  # a digest from its first step, by which another stream is told from it
        self.seeds_own_generators = True  # False for a run of the first release, whose order rests on that

    def begin(self, done: int) -> None:
        """Get ready to give the step after `done`. A stream that has been restored, or read from, just goes on."""
        if self.readers:
            return
        self.restart(readers=None)
        if self.stateful:  # The caller has put it where it should be.
            self.readers[0].chunks = done if len(self.readers) == 1 else 0
            self.stream.call_all("seek", {"epoch": 0, "taken": 0, "place": None})
            self.steps_read = done
        else:
            self.steps_to_replay = done

    def replay(self, done: int) -> Iterator[None]:
        """Read up to the saved place, if that is the only way there. It yields after each step's samples."""
        self.begin(done)
        while self.steps_read < self.steps_to_replay:
            self.next_step()
            yield

    def read(self, done: int, last: int) -> Iterator[StepRead]:
        for _ in self.replay(done):
            pass
        for step in range(done + 1, last + 1):
            micros = self.next_step()
            stage = self.plan.at(step)
            yield step, self.epoch, stage.size, stage.starts, micros

    def progress(self, done: int) -> dict[str, float]:
        return {}

    def seeded_rng_names(self) -> list[str]:
        return self.stream.seeded

    def leap_over_epochs(self, done: int, last: int) -> None:
        """A stream's end can be reached only by reading it."""

    def start_after(self, done: int) -> None:
        self.steps_before = done
        self.restart(readers=None)

    def close(self) -> None:
        self.stream.close()

    def next_step(self) -> list[MicroBatch]:
        """The readers take turns. One that has begun another pass waits until the others have ended theirs."""
        stage = self.plan.at(self.steps_before + self.steps_read + 1)
        for number, reader in enumerate(self.readers):
            if len(self.readers) > 1 and (not reader.stages or reader.stages[-1][1] is not stage):
                self._begin_stage(number, stage)
            if reader.upcoming is None and not reader.is_empty:
                if reader.answers is None:
                    reader.answers = self.stream.loaders[number].read(self._requests(number, reader.chunks + 1))
                reader.upcoming = next(reader.answers)
                reader.is_empty = reader.upcoming is None
        ready = [(reader.upcoming, reader) for reader in self.readers if reader.upcoming is not None]
        if not ready:
            raise Mistake(
                f"data.train gives no samples in pass {self.epoch + 1 + bool(self.steps_read)} on rank {rank()}."
            )
        chunk, reader = min(ready, key=lambda pair: (pair[0].epoch, pair[1].latest_step))
        self.steps_read += 1
        reader.chunks += 1
        reader.latest_step = self.steps_read
        reader.position = chunk.position
        reader.upcoming = None
        self.epoch = chunk.epoch
        self.identity = self.identity or chunk.sample_digest
        self.stream.note(chunk.sample_digest)
        return chunk.micros

    def state_dict(self, done: int) -> dict[str, Any]:
        self.begin(0)
        self.stream.check_still_shared()
        readers = []
        for reader, loader in zip(self.readers, self.stream.loaders, strict=True):
            position = reader.position if loader.workers else loader.reader["position",]
            readers.append({"chunks": reader.chunks, "latest_step": reader.latest_step, "position": position})
        own = {"readers": readers, "identity": self.identity}
        place = {
            "shared": self.stream.shared,
            "ranks": [own] if self.stream.shared else all_gather_object(own),
            "seeds_own_generators": self.seeds_own_generators,
        }
        return {"length": None, "stream": place}

    def could_continue(self, state: dict[str, Any]) -> bool:
        return state["length"] is None

    def load_state_dict(self, state: dict[str, Any], done: int, may_be_another: bool) -> None:
        """Return to the saved place. If the stream `may_be_another`, and is, it is read from its start instead."""
        state = state["stream"]
        saved = state["ranks"][rank() % len(state["ranks"])]
        if "readers" not in saved:  # The first release had one reader, and saved only its position.
            saved = {"readers": [{"chunks": done, "latest_step": done, "position": saved}], "identity": None}
        readers = saved["readers"]
        steps = sum(reader["chunks"] for reader in readers)
        self.steps_before = done - steps
        self.seeds_own_generators = state.get("seeds_own_generators", False)
        self.restart(len(readers))
        if may_be_another and not self._begins_with(saved["identity"]):
            log.warning(
                "data.train does not begin as it did, so it is taken for another stream and read from its start."
            )
            self.seeds_own_generators = True
            self.stream.close()
            self.start_after(done)
            return
        shards = 1 if self.stream.shared else world_size()
        if len(state["ranks"]) != shards:
            raise Mistake(
                f"data.train was saved as {len(state['ranks'])} stream(s) and is now {shards}: "
                "a stream that shards itself needs as many processes as before."
            )
        if len(readers) not in (1, self.stream.options.workers):
            log.info("data.train goes on with the %d workers that it began with, which set its order.", len(readers))
        if not self._can_seek(steps):
            self.steps_to_replay = steps
            return
        self.steps_read = steps
        self.can_replay = False
        self.identity = saved["identity"]
        self.readers = [_ReaderState(**reader) for reader in readers]
        for reader, loader in zip(self.readers, self.stream.loaders, strict=True):
            next(loader.read(iter([("seek", reader.position)])))

    def restart(self, readers: int | None) -> None:
        """Go to the stream's start, with so many readers; given None, with as many as it splits itself among."""
        self.stream.open(readers)
        if not self.seeds_own_generators:
            self.stream.call_all("leave_alone", None)
        self.stream.call_all("seek", None)
        self.stream.forget_notes()
        self.readers = [_ReaderState() for _ in self.stream.loaders]
        self.steps_read = 0
        self.identity = None
        self.can_replay = True

    def _begins_with(self, identity: str | None) -> bool:
        self.next_step()
        is_same = all(all_gather_object(self.identity == identity))
        readers = len(self.readers)
        self.stream.close()  # Workers have read ahead.
        self.restart(readers)
        return is_same

    def _can_seek(self, steps: int) -> bool:
        if not self.stateful:
            log.info("data.train has no state_dict, so it is replayed from its start to its place.")
            return False
        if not self._has_shuffle_buffer():
            return True
        if (
            self.plan.position(self.steps_before + steps) - self.plan.position(self.steps_before)
            <= LONGEST_CHOSEN_REPLAY
        ):
            log.info("data.train does not save its shuffle buffer, so it is replayed from its start to its place.")
            return False
        log.warning(
            "data.train does not save its shuffle buffer, and is too far on to be replayed. "
            "The samples that were in the buffer are skipped, so the run does not continue bit for bit."
        )
        return True

    def _has_shuffle_buffer(self) -> bool:
        return any(type(value).__name__ == SHUFFLE_BUFFER for _, value, _ in walk(self.stream.dataset, ""))

    def _begin_stage(self, number: int, stage: Stage) -> None:
        """Several readers cannot know which steps their chunks will be, and have read ahead in the last stage's size.

        So each goes back to the end of the last chunk that was taken from it: by its state, or else by a replay.
        """
        reader = self.readers[number]
        loader = self.stream.loaders[number]
        reader.stages.append((reader.chunks + 1, stage))
        if reader.answers is None:
            return
        must_replay = not self.stateful or (self.can_replay and self._has_shuffle_buffer())
        first_chunk = 1 if must_replay else reader.chunks + 1
        seek = ("seek", None if must_replay else reader.position)
        reader.answers = loader.read(itertools.chain([seek], self._requests(number, first_chunk)))
        for _ in range(first_chunk - 1, reader.chunks + 1):
            next(reader.answers)
        reader.upcoming = None

    def _requests(self, reader: int, first_chunk: int) -> Iterator[tuple[str, list[Piece]]]:
        state = self.readers[reader]
        is_alone = len(self.readers) == 1
        purpose = "read" if is_alone else f"read by {reader}"
        # With several readers, it is not known ahead which of a reader's chunks a resume will replay.
        replayed = self.steps_to_replay if is_alone else state.chunks
        for number in itertools.count(first_chunk):
            if is_alone:
                stage = self.plan.at(self.steps_before + number)
            else:
                stage = [stage for first, stage in state.stages if first <= number][-1]
            # Where all ranks see one stream, each reads the other ranks' samples too, and drops them.
            own_spans = stage.spans[rank()]
            spans = [span for rank_spans in stage.spans for span in rank_spans] if self.stream.shared else own_spans
            key = self.stream.options.seed, purpose, number
            pieces = [
                Piece((*key, span.start), span.start, len(span), span in own_spans and number > replayed)
                for span in spans
            ]
            yield "read_on", pieces
