"""Takes the order of the training samples from the user's sampler or batch sampler."""

import math
import operator
from bisect import bisect_right
from collections.abc import Iterator, Sized
from fractions import Fraction
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from scaffold.distributed.collectives import all_gather_object
from scaffold.errors import Mistake
from scaffold.loading.orders import Order
from scaffold.loading.sampler_pass import SamplerPass, one_pass
from scaffold.state.hashing import hash_of
from scaffold.state.rngs import RngSet

# A sampler counts as endless if one pass gives this many items for each sample of the dataset, plus a fixed margin.
MAX_ITEMS_PER_SAMPLE = 20
INDICES_IN_CHUNK = 2**18
LISTS_IN_CHUNK = 2**15


class IndexList(NamedTuple):
    """One list from a batch sampler."""

    indices: np.ndarray
    epoch: int


class BaseSamplerOrder(Order):
    """Makes each epoch one pass over a sampler, under a seed for that epoch. Every rank must create one."""

    name: str  # for messages
    chunk_length: int

    def __init__(self, sampler: Any, dataset_length: int, seed: int, salt: str = "") -> None:
        self.sampler = sampler
        self.dataset_length = dataset_length
        self.seed = seed
        self.rngs = RngSet(sampler, salt=salt)
        self._latest_pass: tuple[int, SamplerPass] | None = None  # with its epoch
        self.first_chunk_hash = self._hash_of(self._pass(0).chunk(0))
        _check_same_on_all_ranks(self.first_chunk_hash, self.name)
        super().__init__(self._length_of_pass(0), seed)

    def seeded_rng_names(self) -> list[str]:
        return [f"data.sampler{name}" for name, _ in self.rngs.held]

    def _pass(self, epoch: int) -> SamplerPass:
        """Return what the sampler gives in an epoch. Only the latest pass is kept."""
        if self._latest_pass is None or self._latest_pass[0] != epoch:
            seed_key = (self.seed, "sampler", epoch)
            one = SamplerPass(partial(self._begin, epoch), self._convert, self.chunk_length, self.rngs, seed_key)
            if one.length == 0:
                raise Mistake(f"{self.name} gives no indices.")
            self._latest_pass = epoch, one
        return self._latest_pass[1]

    def _length_of_pass(self, epoch: int) -> int:
        return self._pass(epoch).count()

    def _hash_of(self, chunk: Any) -> str:
        return hash_of(chunk)

    def _begin(self, epoch: int) -> Iterator[Any]:
        """Return an iterator over an epoch's items."""
        raise NotImplementedError

    def _convert(self, items: list[Any]) -> Any:
        """Check some of the sampler's items, and return them as a chunk."""
        raise NotImplementedError


class SamplerOrder(BaseSamplerOrder):
    """Concatenates the passes of a sampler, which must all have the same length."""

    name = "data.sampler"
    chunk_length = INDICES_IN_CHUNK

    def samples_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        epochs, offsets = np.divmod(positions - self.start, self.epoch_length)
        numbers, places = np.divmod(offsets, self.chunk_length)
        pieces = []
        for epoch in np.unique(epochs):
            is_in_epoch = epochs == epoch
            for number in np.unique(numbers[is_in_epoch]):
                chunk = self._checked_chunk(int(epoch), int(number))
                pieces.append(chunk[places[is_in_epoch & (numbers == number)]])
        return np.concatenate(pieces), epochs

    def _checked_chunk(self, epoch: int, number: int) -> np.ndarray:
        one = self._pass(epoch)
        chunk = one.chunk(number)
        is_last = (number + 1) * self.chunk_length >= self.epoch_length
        if (is_last or one.length is not None) and one.count() != self.epoch_length:
            expected = f"gave {self.epoch_length} indices in its first pass, and"
            if self.epoch_length > self.chunk_length and isinstance(self.sampler, Sized):
                expected = f"has a `len` of {self.epoch_length}, but gave"
            raise Mistake(
                f"{self.name} {expected} {one.count()} in pass {epoch + 1}; every epoch must have the same length."
            )
        return chunk

    def _length_of_pass(self, epoch: int) -> int:
        """A long pass is not counted if the sampler has a length, since that would delay the first step."""
        if self._pass(epoch).length is None and isinstance(self.sampler, Sized):
            return len(self.sampler)
        return super()._length_of_pass(epoch)

    def _begin(self, epoch: int) -> Iterator[Any]:
        _set_epoch(self.sampler, epoch)
        max_items = MAX_ITEMS_PER_SAMPLE * self.dataset_length + 10**6
        return one_pass(self.sampler, max(max_items, operator.length_hint(self.sampler)), self.name)

    def _convert(self, items: list[Any]) -> np.ndarray:
        if items and isinstance(items[0], list):
            raise Mistake(f"{self.name} gives lists, as a batch sampler does; name it `batch_sampler`.")
        if items and isinstance(items[0], tuple | str):  # The dataset has keys of its own, such as (index, resolution).
            return np.fromiter(items, dtype=object)
        indices = _index_array(items)
        _check_in_range([indices], self.dataset_length, self.name)
        return indices


class ListOrder(BaseSamplerOrder):
    """Concatenates the passes of a batch sampler. Each position holds one list, and passes may differ in length."""

    name = "data.batch_sampler"
    chunk_length = LISTS_IN_CHUNK

    def __init__(self, sampler: Any, dataset_length: int, seed: int, salt: str = "") -> None:
        super().__init__(sampler, dataset_length, seed, salt)
        self.epoch_ends = [self.epoch_length]  # grows as later epochs are needed

    def describe_epochs(self) -> str:
        """Return the sampler's hash and the length of each epoch that has been measured, for `adopt_epochs`."""
        lengths = [end - start for start, end in pairwise([0, *self.epoch_ends])]
        return " ".join(map(str, [self.first_chunk_hash, *lengths]))

    def adopt_epochs(self, description: str) -> None:
        """Use the lengths that an earlier launch has measured, if this sampler begins as that launch's did."""
        sampler_hash, *lengths = description.split(" ")
        if sampler_hash == self.first_chunk_hash and lengths[:1] == [str(self.epoch_length)]:
            self.epoch_ends = list(accumulate(map(int, lengths)))

    def list_at(self, position: int) -> IndexList:
        """Return the list of indices at a position."""
        epoch = self.epoch_at(position)
        one = self._pass(epoch)
        offset = position - self.start - self.length_of(epoch)
        one.chunk(offset // self.chunk_length)
        if one.length is not None:  # A sampler that was changed in the middle of this epoch may have fewer lists now.
            offset %= one.length
        number, place = divmod(offset, self.chunk_length)
        return IndexList(one.chunk(number)[place], epoch)

    def samples_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices in the list at the first of `positions`, and the epoch of each."""
        indices, epoch = self.list_at(int(positions[0]))
        return indices, np.full(len(indices), epoch)

    def length_of(self, epochs: Any) -> Any:
        while len(self.epoch_ends) < math.ceil(epochs):
            self._measure_next_epoch()
        whole_epochs = math.floor(epochs)
        length = 0
        if whole_epochs:
            length = self.epoch_ends[whole_epochs - 1]
        if whole_epochs == epochs:
            return length
        next_epoch_length = self.epoch_ends[whole_epochs] - length
        return length + (epochs - whole_epochs) * next_epoch_length

    def epochs_in(self, length: int) -> Fraction:
        while self.epoch_ends[-1] < length:
            self._measure_next_epoch()
        whole_epochs = bisect_right(self.epoch_ends, length)
        epoch_start = self.length_of(whole_epochs)
        if length <= epoch_start:
            return Fraction(whole_epochs)
        epoch_length = self.epoch_ends[whole_epochs] - epoch_start
        return whole_epochs + Fraction(length - epoch_start, epoch_length)

    def epoch_at(self, position: int) -> int:
        epochs_read = self.epochs_in(position - self.start + 1)
        return math.ceil(epochs_read) - 1

    def state_dict(self, position: int) -> dict[str, Any]:
        """Also save where each epoch ended, so that a resume need not run the sampler for past epochs."""
        state = super().state_dict(position)
        epochs_begun = self.epoch_at(position - 1) + 1
        state["epoch_ends"] = self.epoch_ends[:epochs_begun]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Use the saved ends of the epochs, even if the sampler has changed since."""
        super().load_state_dict(state)
        if state["kind"] != ListOrder.__name__:
            return
        saved_ends = state["epoch_ends"]
        if saved_ends != self.epoch_ends[: len(saved_ends)]:
            self.epoch_ends = list(saved_ends)

    def _measure_next_epoch(self) -> None:
        length = self._length_of_pass(len(self.epoch_ends))
        self.epoch_ends.append(self.epoch_ends[-1] + length)

    def _hash_of(self, chunk: Any) -> str:
        return _hash_of_lists(chunk)

    def _begin(self, epoch: int) -> Iterator[np.ndarray]:
        _set_epoch(self.sampler, epoch)
        _set_epoch(getattr(self.sampler, "sampler", None), epoch)
        return _non_empty_lists(self.sampler, self.dataset_length, self.name)

    def _convert(self, items: list[np.ndarray]) -> list[np.ndarray]:
        _check_in_range(items, self.dataset_length, self.name)
        return items


def lists_of(sampler: Any, dataset_length: int, name: str) -> list[np.ndarray]:
    """Return the non-empty lists of one pass over a batch sampler. Every rank must call it."""
    lists = list(_non_empty_lists(sampler, dataset_length, name))
    if not lists:
        raise Mistake(f"{name} gives no indices.")
    _check_in_range(lists, dataset_length, name)
    _check_same_on_all_ranks(_hash_of_lists(lists), name)
    return lists


def _non_empty_lists(sampler: Any, dataset_length: int, name: str) -> Iterator[np.ndarray]:
    max_items = MAX_ITEMS_PER_SAMPLE * dataset_length + 10**4
    try:
        for item in one_pass(sampler, max_items, name):
            indices = _index_array(item)
            if len(indices):
                yield indices
    except TypeError as error:
        raise Mistake(f"{name} must give lists of indices: {error}") from error


def _set_epoch(sampler: Any, epoch: int) -> None:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)


def _index_array(indices: Any) -> np.ndarray:
    return np.fromiter(map(operator.index, indices), np.int64)


def _hash_of_lists(lists: list[np.ndarray]) -> str:
    lengths = np.array(list(map(len, lists)))
    return hash_of([np.concatenate(lists), lengths])


def _check_in_range(arrays: list[np.ndarray], length: int, name: str) -> None:
    if not any(map(len, arrays)):
        return
    indices = np.concatenate(arrays)
    lowest = indices.min()
    highest = indices.max()
    if lowest < 0 or highest >= length:
        raise Mistake(f"{name} gives indices from {lowest} to {highest}, but the dataset has {length} samples.")


def _check_same_on_all_ranks(indices_hash: str, name: str) -> None:
    if len(set(all_gather_object(indices_hash))) > 1:
        raise Mistake(
            f"{name} gives each rank different indices, as a DistributedSampler does. "
            "Make it give all indices on every rank: each step's samples are sharded across the ranks for you."
        )
