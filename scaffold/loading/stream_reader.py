"""Iterates over an IterableDataset within one process, which is either the training process or a loader worker."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset, get_worker_info

from scaffold.base.unseeded import was_created_unseeded
from scaffold.loading.reading import Collate, MicroBatch, SeedKey, collated
from scaffold.loading.summaries import Summary, summarize
from scaffold.seeding import reseed
from scaffold.state.hashing import hash_of
from scaffold.state.objects import rng_state, set_rng_state
from scaffold.state.rngs import RngSet
from scaffold.state.walk import walk

# A reader's place in the dataset, as checkpoints store it. "epoch" is the pass, "taken" is the number of samples read
# in that pass, and "place" is the dataset's `state_dict`, or None at the start of a pass or if it has none.
Position = dict[str, Any]


class Piece(NamedTuple):
    """A request for the samples of one micro-batch, which are read under one seed."""

    seed_key: SeedKey
    start: int
    size: int
    wanted: bool  # False if the samples are read and dropped, because they are another rank's or are being replayed


class Chunk(NamedTuple):
    """What a reader returns for one training step."""

    micros: list[MicroBatch]
    epoch: int  # the pass that the first sample is from
    last_sample_hash: str | None  # None unless it was asked for
    position: Position | None  # after the chunk. Only a worker sends it, because a worker reads ahead.


class StreamReader(Dataset):
    """Reads passes over an IterableDataset.

    It is a Dataset whose index is `(method name, *arguments)`, so that a DataLoader worker can run its methods.
    """

    def __init__(self, dataset: Any, collate_fn: Collate | None, seed: int, initial_state: Any, salt: str = "") -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.seed = seed
        self.stateful = hasattr(dataset, "state_dict")
        self.initial_state = initial_state  # the dataset's `state_dict` before anything was read
        self.epoch = 0
        self.taken = 0  # the number of samples read in this epoch
        self.samples: Iterator[Any] | None = None  # the open pass
        self.sample_rngs = RngSet(salt=salt)  # seeded before each micro-batch
        self.pass_rngs = RngSet(salt=salt)  # seeded before each pass
        self._is_prepared = False

    def __getitem__(self, request: tuple[Any, ...]) -> Any:
        method, *arguments = request
        if not self._is_prepared:  # The constructor cannot do this: only the process that reads may open the dataset.
            self._is_prepared = True
            if get_worker_info():
                _unshare_epochs(self.dataset)
            self._find_rngs()
        return getattr(self, method)(*arguments)

    def read_step(self, pieces: list[Piece], with_hash: bool) -> Chunk | None:
        """Read one training step, and start another pass whenever one ends. Return None if a pass has no samples."""
        micros = []
        first_epoch = None
        for piece in pieces:
            self.sample_rngs.reseed(*piece.seed_key)
            samples: list[Any] = []
            positions: list[int] = []
            while len(samples) < piece.size:
                more = self._take(piece.size - len(samples))
                if not self.taken:
                    return None
                if more and first_epoch is None:
                    first_epoch = self.epoch
                samples += more
                positions += range(self.taken - len(more), self.taken)
                if len(samples) < piece.size:
                    self._go_to_pass(self.epoch + 1)
            if piece.wanted:
                micros.append(collated(samples, piece.start, self.collate_fn, np.array(positions)))
        last_sample_hash = hash_of(samples[-1]) if with_hash else None
        position = self.position() if get_worker_info() else None
        return Chunk(micros, first_epoch or 0, last_sample_hash, position)

    def begin_evaluation(self, seed_key: SeedKey) -> None:
        """Begin the single pass of an evaluation."""
        self.sample_rngs.reseed(*seed_key)
        self.samples = self._open(0)

    def read_for_evaluation(self, piece: Piece) -> list[MicroBatch] | None:
        """Return a list of the next micro-batch, which may be short, or None once the evaluation's pass has ended.

        The list is empty if the piece is not wanted.
        """
        self.sample_rngs.reseed(*piece.seed_key)
        samples = list(islice(self.samples or (), piece.size))
        if not samples:
            self.samples = None
            return None
        if not piece.wanted:
            return []
        return [collated(samples, piece.start, self.collate_fn)]

    def position(self) -> Position:
        """Return this reader's place in the dataset."""
        dataset_state = None
        if self.stateful and self.samples is not None:
            dataset_state = copy.deepcopy(self.dataset.state_dict())
        return {"epoch": self.epoch, "taken": self.taken, "place": dataset_state}

    def seek(self, position: Position | None) -> None:
        """Go to a position in a dataset that has a `state_dict`. None is the start, and works for any dataset."""
        if not position:
            self._go_to_pass(0)
            return
        self._go_to_pass(position["epoch"])
        self.taken = position["taken"]
        if position["place"] is not None:
            self.samples = self._open(self.epoch, position["place"])

    def peek(self, count: int, opening_seed: int | None = None) -> list[str]:
        """Return the hashes of the first `count` samples, read under seeds that are the same in every process.

        With `opening_seed`, the pass begins under that global seed instead, and its very first sample is left out.
        """
        rngs = _rngs_in(self.sample_rngs)
        states = list(map(rng_state, rngs))
        if opening_seed is None:
            self.sample_rngs.reseed("peek")
            samples = self._open(0)
        else:
            reseed("opening", opening_seed)
            samples = self._open(0)
            next(samples, None)
            reseed("peek")
        hashes = list(map(hash_of, islice(samples, count)))
        for rng, state in zip(rngs, states, strict=True):
            set_rng_state(rng, state)
        return hashes

    def summarize_first(self, count: int) -> list[Summary]:
        """Return the summaries of the first samples, read under seeds that are the same in every process."""
        self.sample_rngs.reseed("peek")
        return list(map(summarize, islice(self._open(0), count)))

    def seeded_rng_names(self) -> list[str]:
        """Return the names of the dataset's and the collate function's RNGs that get seeded."""
        seeded = self.sample_rngs.held + self.pass_rngs.held
        return [name for name, _ in seeded]

    def rng_hashes(self) -> set[str]:
        """Return the hashes of the states of the RNGs that are seeded before each micro-batch.

        One that the dataset has created without a seed is left out, since it is meant to differ between the ranks.
        """
        return {_hash_of_rng(rng) for rng in _rngs_in(self.sample_rngs) if not was_created_unseeded(rng)}

    def stop_seeding(self, rng_hashes: set[str]) -> None:
        """Stop seeding those RNGs before each micro-batch whose states have these hashes."""
        self.sample_rngs.keep_only(lambda rng: _hash_of_rng(rng) not in rng_hashes)

    def seed_only_global_rngs(self) -> None:
        """Stop seeding any RNG that the dataset or the collate function holds."""
        self.sample_rngs = RngSet()
        self.pass_rngs = RngSet()

    def _take(self, count: int) -> list[Any]:
        """Return up to `count` more samples of the current pass."""
        if self.samples is None:
            self.samples = self._open(self.epoch)
        samples = list(islice(self.samples, count))
        self.taken += len(samples)
        return samples

    def _go_to_pass(self, epoch: int) -> None:
        """Make the next read open the pass `epoch`."""
        self.epoch = epoch
        self.taken = 0
        self.samples = None

    def _open(self, epoch: int, state: Any = None) -> Iterator[Any]:
        """Return an iterator over the pass `epoch`, from its start or from a `state_dict` of the dataset."""
        self.pass_rngs.reseed_held(self.seed, "pass", epoch)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        if self.stateful:
            if state is None:
                state = copy.deepcopy(self.initial_state)
            self.dataset.load_state_dict(state)
        return iter(self.dataset)

    def _find_rngs(self) -> None:
        """Find the RNGs that the dataset and the collate function hold, and decide when to seed each."""
        saved_state = self.dataset.state_dict if self.stateful else None
        found = RngSet(self.dataset, saved_state)
        if found.held:
            self._classify_rngs(found)
        for name, rng in RngSet(self.collate_fn).held:
            self.sample_rngs.held.append((f"collate{name}", rng))

    def _classify_rngs(self, found: RngSet) -> None:
        """Read a few samples to see when the dataset uses each of its RNGs.

        - An RNG that is used only as a pass begins sets the order. It is seeded before each pass, identically on all
          ranks and workers, because they may divide the dataset among themselves by that order.
        - An RNG that is still used after the first sample is seeded before each micro-batch.
        - An RNG that never advances is only being copied, as Hugging Face does, and is not seeded.
        """
        rngs = _rngs_in(found)
        original_states = list(map(rng_state, rngs))
        found.reseed("peek")
        at_start = list(map(_hash_of_rng, rngs))
        samples = self._open(0)
        list(islice(samples, 1))
        after_first = list(map(_hash_of_rng, rngs))
        list(islice(samples, 8))
        after_more = list(map(_hash_of_rng, rngs))

        for index, named_rng in enumerate(found.held):
            set_rng_state(rngs[index], original_states[index])
            if after_more[index] != after_first[index]:
                self.sample_rngs.held.append(named_rng)
            elif after_first[index] != at_start[index]:
                self.pass_rngs.held.append(named_rng)


def _rngs_in(rng_set: RngSet) -> list[Any]:
    return [rng for _, rng in rng_set.held]


def _hash_of_rng(rng: Any) -> str:
    return hash_of(rng_state(rng))


def _unshare_epochs(dataset: Any) -> None:
    """Give this worker its own copy of a Hugging Face dataset's epoch.

    Hugging Face keeps the epoch in memory that all workers share, but our workers can be in different passes.
    """
    for node in walk(dataset, ""):
        value = node.value
        if node.name.endswith("epoch") and hasattr(value, "is_shared") and value.is_shared():
            value.set_(value.clone())
