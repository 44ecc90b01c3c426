"""Reads the steps of a training set that is an IterableDataset, and returns to a saved place in it on a resume.

When a pass over the dataset ends, the next one begins. A resume gets to the saved place through the dataset's
`load_state_dict` if it can. If it cannot, it *replays* the dataset: it reads from the start and drops the samples.
"""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from scaffold.base.findings import Finding, report
from scaffold.distributed.collectives import all_gather_object, rank, world_size
from scaffold.errors import Mistake
from scaffold.loading.plan import BatchPlan, Stage
from scaffold.loading.reading import MicroBatch, StepRead
from scaffold.loading.stream_reader import Chunk, Piece, Position
from scaffold.loading.streams import Stream
from scaffold.state.walk import walk

log = logging.getLogger(__name__)
# A Hugging Face dataset leaves its shuffle buffer out of its state, so only a replay restores it exactly.
SHUFFLE_BUFFER_CLASS = "BufferShuffledExamplesIterable"
MAX_SAMPLES_REPLAYED_FOR_BUFFER = 1_000_000


@dataclass
class _ReaderState:
    """Tracks what the loop has taken from one reader. Each of a reader's chunks is the samples of one step."""

    chunks: int = 0  # how many the loop has taken
    latest_step: int = 0  # the step that took the latest chunk, counted from the start of this stream
    position: Position | None = None  # after that chunk
    answers: Iterator[Chunk | None] | None = None
    upcoming: Chunk | None = None  # received from the reader, but not yet taken
    is_empty: bool = False
    stage_from_chunk: dict[int, Stage] = field(default_factory=dict)  # used only if there are several readers

    def stage_of(self, chunk_number: int) -> Stage | None:
        """Return the stage whose batch size a chunk has, or None before the reader's first stage."""
        for first_chunk, stage in reversed(self.stage_from_chunk.items()):
            if first_chunk <= chunk_number:
                return stage
        return None


class StreamSource:
    """An IterableDataset as a training set. It has the methods of `IndexedSource`, but can only read forwards."""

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
        self.steps_before = 0  # the run's steps before this stream began; above 0 for a branch that switched to it
        self.can_replay = True  # False once a `state_dict` was loaded, because a replay may then end elsewhere
        self.epoch = 0  # the pass that the latest step began in
        self.identity: str | None = None  # the hash of the first step's last sample, which tells streams apart
        self.seeds_own_generators = True  # False for a stored run that began without seeding the dataset's own RNGs

    def read(self, done: int, last: int) -> Iterator[StepRead]:
        """Yield this rank's micro-batches for each step after `done`, up to `last`."""
        for _ in self.replay(done):
            pass
        for step in range(done + 1, last + 1):
            micros = self._read_step()
            stage = self.plan.at(step)
            yield StepRead(step, self.epoch, stage.size, stage.starts, micros)

    def replay(self, done: int) -> Iterator[None]:
        """Read up to the saved place if a replay is needed. Yield after each step, so that the caller can stop."""
        self._ensure_started(done)
        while self.steps_read < self.steps_to_replay:
            self._read_step()
            yield

    def progress(self, done: int) -> dict[str, float]:
        """Return no metrics, because the length of an epoch is unknown."""
        return {}

    def seeded_rng_names(self) -> list[str]:
        """Return the names of the RNGs in the dataset and the collate function that get seeded."""
        return self.stream.seeded_rng_names

    def leap_over_epochs(self, done: int, last: int) -> None:
        """Do nothing, because the end of a pass can be reached only by reading it."""

    def start_after(self, done: int) -> None:
        """Begin the dataset's first pass after step `done`, for a branch that switches to this data."""
        self.steps_before = done
        self._rewind(readers=None)

    def close(self) -> None:
        """Stop the readers."""
        self.stream.close()

    def state_dict(self, done: int) -> dict[str, Any]:
        """Return the place of each reader. Every rank must call it."""
        self._ensure_started(0)
        readers = []
        for reader, loader in zip(self.readers, self.stream.loaders, strict=True):
            position = reader.position
            if not loader.workers:  # A reader in this process does not read ahead, and sends no position along.
                position = loader.read_one(("position",))
            readers.append({"chunks": reader.chunks, "latest_step": reader.latest_step, "position": position})
        own = {"readers": readers, "identity": self.identity}
        ranks = [own] if self.stream.shared else all_gather_object(own)
        saved = {"shared": self.stream.shared, "ranks": ranks, "seeds_own_generators": self.seeds_own_generators}
        return {"length": None, "stream": saved}

    def could_continue(self, state: dict[str, Any]) -> bool:
        """Return whether an IterableDataset saved this state."""
        return state["length"] is None

    def load_state_dict(self, state: dict[str, Any], done: int, data_changed: bool, saved_processes: int) -> None:
        """Return to the saved place. If `data_changed` has made this another dataset, read it from its start."""
        saved = state["stream"]
        shards = saved["ranks"]
        own = shards[rank() % len(shards)]
        steps = sum(reader["chunks"] for reader in own["readers"])
        self.steps_before = done - steps
        self.seeds_own_generators = saved["seeds_own_generators"]
        declared_sharded = self.stream.sharded
        # One process always saves `shared` as True, which says nothing about what the dataset does on several.
        is_known = saved_processes > 1 or not saved["shared"]
        if declared_sharded is None and is_known:
            self.stream.sharded = not saved["shared"]
        readers = len(own["readers"])
        self._rewind(readers)

        if data_changed and not self._begins_with(own["identity"]):
            log.info("data.train begins differently, so it is taken for another stream and read from its start.")
            self.seeds_own_generators = True
            self.stream.sharded = declared_sharded
            self.stream.close()
            self.start_after(done)
            return

        self._check_number_of_shards(len(shards))
        if readers not in (1, self.stream.options.workers):
            log.info("data.train goes on with the %d workers that it began with, which set its order.", readers)
        if self._must_replay(steps):
            self.steps_to_replay = steps
        else:
            self._seek(own, steps)

    def _check_number_of_shards(self, saved_shards: int) -> None:
        shards = 1 if self.stream.shared else world_size()
        if saved_shards != shards:
            raise Mistake(
                f"data.train was saved as {saved_shards} shard(s) and now has {shards}. The data's `sharded` must not "
                "change, and an IterableDataset that shards itself needs as many processes as before."
            )

    def _must_replay(self, steps: int) -> bool:
        """Decide whether a resume replays `steps` steps or loads the dataset's state, and log the reason."""
        if not self.stateful:
            log.info("data.train has no state_dict, so it is replayed from its start to its place.")
            return True
        if not self._has_shuffle_buffer():
            return False
        samples = self.plan.position(self.steps_before + steps) - self.plan.position(self.steps_before)
        if samples <= MAX_SAMPLES_REPLAYED_FOR_BUFFER:
            log.info("data.train does not save its shuffle buffer, so it is replayed from its start to its place.")
            return True
        message = (
            "data.train does not save its shuffle buffer, and has been read too far to be replayed, so a resume would "
            "skip the samples that were in the buffer. Shuffle only the order of its files, or shuffle them beforehand."
        )
        report(Finding("state_lost", message))
        return False

    def _seek(self, saved: dict[str, Any], steps: int) -> None:
        """Put each reader at the position that this rank's saved state gives."""
        self.steps_read = steps
        self.can_replay = False
        self.identity = saved["identity"]
        self.readers = [_ReaderState(**reader) for reader in saved["readers"]]
        for reader, loader in zip(self.readers, self.stream.loaders, strict=True):
            loader.read_one(("seek", reader.position))

    def _ensure_started(self, done: int) -> None:
        """Prepare to read the step after `done`, unless a state has been loaded or reading has begun."""
        if self.readers:
            return
        self._rewind(readers=None)
        if not self.stateful:
            self.steps_to_replay = done
            return
        # The caller is responsible for having put a dataset with a `state_dict` at the right place.
        self.steps_read = done
        if len(self.readers) == 1:
            self.readers[0].chunks = done

    def _rewind(self, readers: int | None) -> None:
        """Go to the start of the dataset, with this number of readers. With None, `Stream.open` chooses the number."""
        self.stream.open(readers)
        if not self.seeds_own_generators:
            self.stream.call_all("seed_only_global_rngs")
        self.stream.call_all("seek", None)
        self.readers = [_ReaderState() for _ in self.stream.loaders]
        self.steps_read = 0
        self.identity = None
        self.can_replay = True

    def _begins_with(self, identity: str | None) -> bool:
        """Return whether the first step has the saved identity on every rank, and go back to the start."""
        self._read_step()
        is_same = all(all_gather_object(self.identity == identity))
        self.stream.close()  # The workers have read ahead.
        self._rewind(len(self.readers))
        return is_same

    def _has_shuffle_buffer(self) -> bool:
        nodes = walk(self.stream.dataset, "")
        return any(type(node.value).__name__ == SHUFFLE_BUFFER_CLASS for node in nodes)

    def _read_step(self) -> list[MicroBatch]:
        """Return the next step's micro-batches, from the reader whose turn it is."""
        stage = self.plan.at(self.steps_before + self.steps_read + 1)
        for number, reader in enumerate(self.readers):
            if len(self.readers) > 1 and reader.stage_of(reader.chunks + 1) is not stage:
                self._begin_stage(number, stage)
            self._receive_chunk(number)
        reader, chunk = self._whose_turn()
        self.steps_read += 1
        reader.chunks += 1
        reader.latest_step = self.steps_read
        reader.position = chunk.position
        reader.upcoming = None
        self.epoch = chunk.epoch
        if self.identity is None:
            self.identity = chunk.last_sample_hash
        return chunk.micros

    def _receive_chunk(self, number: int) -> None:
        """Wait for a reader's next chunk, unless that has already arrived or the reader has no samples."""
        reader = self.readers[number]
        if reader.upcoming is not None or reader.is_empty:
            return
        if reader.answers is None:
            requests = self._requests(number, reader.chunks + 1)
            reader.answers = self.stream.loaders[number].read(requests)
        reader.upcoming = next(reader.answers)
        reader.is_empty = reader.upcoming is None

    def _whose_turn(self) -> tuple[_ReaderState, Chunk]:
        """Return the reader that has waited longest, and its chunk. A reader in a later pass waits for the others."""
        ready = [(reader, reader.upcoming) for reader in self.readers if reader.upcoming is not None]
        if not ready:
            empty_pass = self.epoch + 1  # counted from 1
            if self.steps_read:
                empty_pass += 1
            raise Mistake(f"data.train gives no samples in pass {empty_pass} on rank {rank()}.")

        def priority(candidate: tuple[_ReaderState, Chunk]) -> tuple[int, int]:
            reader, chunk = candidate
            return chunk.epoch, reader.latest_step

        return min(ready, key=priority)

    def _begin_stage(self, number: int, stage: Stage) -> None:
        """Switch one of several readers to a new batch size.

        Such a reader cannot know which steps its chunks will become, so it has read ahead with the old size. It goes
        back to the end of the last chunk that was taken from it, by loading the dataset's state or else by a replay.
        """
        reader = self.readers[number]
        reader.stage_from_chunk[reader.chunks + 1] = stage
        if reader.answers is None:
            return
        must_replay = not self.stateful or (self.can_replay and self._has_shuffle_buffer())
        if must_replay:
            position = None
            chunks_to_replay = reader.chunks
        else:
            position = reader.position
            chunks_to_replay = 0
        first_chunk = reader.chunks + 1 - chunks_to_replay
        requests = itertools.chain([("seek", position)], self._requests(number, first_chunk))
        reader.answers = self.stream.loaders[number].read(requests)
        for _ in range(1 + chunks_to_replay):  # The first answer is that to the seek.
            next(reader.answers)
        reader.upcoming = None

    def _requests(self, number: int, first_chunk: int) -> Iterator[tuple[str, list[Piece], bool]]:
        """Yield a request for each chunk of one reader, from `first_chunk` on. Chunks are counted from 1."""
        reader = self.readers[number]
        is_only_reader = len(self.readers) == 1
        if is_only_reader:
            purpose = "read"
            last_dropped = self.steps_to_replay
        else:
            purpose = f"read by {number}"
            # Which of this reader's chunks a resume will replay is not known ahead, so those are collated too.
            last_dropped = reader.chunks
        for chunk_number in itertools.count(first_chunk):
            stage = reader.stage_of(chunk_number) or self.plan.at(self.steps_before + chunk_number)
            seed_key = (self.stream.options.seed, purpose, chunk_number)
            pieces = self._pieces(stage, seed_key, is_dropped=chunk_number <= last_dropped)
            with_hash = chunk_number == first_chunk  # Only the first chunk can become the `identity`.
            yield "read_step", pieces, with_hash

    def _pieces(self, stage: Stage, seed_key: tuple[int | str, ...], is_dropped: bool) -> list[Piece]:
        """Return the micro-batches that this rank must read for one step."""
        own_spans = stage.spans[rank()]
        spans = own_spans
        if self.stream.shared:  # Each rank must read the other ranks' samples too, to get past them.
            spans = list(itertools.chain.from_iterable(stage.spans))
        pieces = []
        for span in spans:
            wanted = span in own_spans and not is_dropped
            pieces.append(Piece((*seed_key, span.start), span.start, len(span), wanted))
        return pieces
