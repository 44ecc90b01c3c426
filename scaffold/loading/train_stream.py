"""A stream as the training set: passes laid end to end, with a place that a resume returns to."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from scaffold.distributed import rank, world_size
from scaffold.distributed.collectives import all_gather_object
from scaffold.errors import Mistake
from scaffold.loading.plan import BatchPlan
from scaffold.loading.reading import MicroBatch
from scaffold.loading.streams import Chunk, Piece, Stream
from scaffold.nested.reachable import reachable

log = logging.getLogger(__name__)
# A Hugging Face stream leaves its shuffle buffer out of its state, so only a replay brings it back exactly.
SHUFFLE_BUFFER = "BufferShuffledExamplesIterable"
LONGEST_CHOSEN_REPLAY = 1_000_000  # samples


@dataclass
class _ReaderState:
    """What one reader has given. Each of its chunks is one step's samples."""

    chunks: int = 0
    latest_step: int = 0  # counted from the start of this stream
    position: dict[str, Any] | None = None
    answers: Iterator[Chunk | None] | None = None
    upcoming: Chunk | None = None
    is_empty: bool = False


class StreamSource:
    """It has the methods of `IndexedSource`, but no positions: it gives the next samples, whatever the step."""

    length = None
    epoch_length = None

    def __init__(self, stream: Stream, plan: BatchPlan) -> None:
        self.stream = stream
        self.plan = plan
        self.stateful = hasattr(stream.dataset, "state_dict")
        self.readers: list[_ReaderState] = []
        self.steps_read = 0
        self.steps_to_replay = 0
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
        else:
            self.steps_to_replay = done

    def replay(self, done: int) -> Iterator[None]:
        """Read up to the saved place, if that is the only way there. It yields after each step's samples."""
        self.begin(done)
        while self.steps_read < self.steps_to_replay:
            self.next_step()
            yield

    def read(self, done: int, last: int) -> Iterator[tuple[int, int, list[MicroBatch]]]:
        for _ in self.replay(done):
            pass
        for step in range(done + 1, last + 1):
            micros = self.next_step()
            yield step, self.epoch, micros

    def progress(self, done: int) -> dict[str, float]:
        return {}

    def start_after(self, done: int) -> None:
        self.restart(readers=None)

    def close(self) -> None:
        self.stream.close()

    def next_step(self) -> list[MicroBatch]:
        """The readers take turns. One that has begun another pass waits until the others have ended theirs."""
        for number, reader in enumerate(self.readers):
            if reader.upcoming is None and not reader.is_empty:
                if reader.answers is None:
                    reader.answers = self.stream.loaders[number].read(self._requests(number))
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
        self.seeds_own_generators = state.get("seeds_own_generators", False)
        self.restart(len(readers))
        if may_be_another and not self._begins_with(saved["identity"]):
            log.warning(
                "data.train does not begin as it did, so it is taken for another stream and read from its start."
            )
            self.seeds_own_generators = True
            self.stream.close()
            self.restart(readers=None)
            return
        shards = 1 if self.stream.shared else world_size()
        if len(state["ranks"]) != shards:
            raise Mistake(
                f"data.train was saved as {len(state['ranks'])} stream(s) and is now {shards}: "
                "a stream that shards itself needs as many processes as before."
            )
        if len(readers) not in (1, self.stream.options.workers):
            log.info("data.train goes on with the %d workers that it began with, which set its order.", len(readers))
        steps = sum(reader["chunks"] for reader in readers)
        if not self._can_seek(steps):
            self.steps_to_replay = steps
            return
        self.steps_read = steps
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
        if all(type(value).__name__ != SHUFFLE_BUFFER for _, value in reachable(self.stream.dataset, "")):
            return True
        if self.plan.position(steps) <= LONGEST_CHOSEN_REPLAY:
            log.info("data.train does not save its shuffle buffer, so it is replayed from its start to its place.")
            return False
        log.warning(
            "data.train does not save its shuffle buffer, and is too far on to be replayed. "
            "The samples that were in the buffer are skipped, so the run does not continue bit for bit."
        )
        return True

    def _requests(self, reader: int) -> Iterator[tuple[str, list[Piece]]]:
        # Where all ranks see one stream, each reads the other ranks' samples too, and drops them.
        own_spans = self.plan.spans[rank()]
        spans = [span for rank_spans in self.plan.spans for span in rank_spans] if self.stream.shared else own_spans
        purpose = "read" if len(self.readers) == 1 else f"read by {reader}"
        for number in count(self.readers[reader].chunks + 1):
            key = self.stream.options.seed, purpose, number
            # With several readers, it is not known ahead which of a reader's chunks will be replayed.
            is_replayed = len(self.readers) == 1 and number <= self.steps_to_replay
            pieces = [
                Piece((*key, span.start), span.start, len(span), span in own_spans and not is_replayed)
                for span in spans
            ]
            yield "read_on", pieces
