"""Takes the order of the training samples from the user's sampler or batch sampler."""

import math
import operator
from bisect import bisect_right
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from scaffold.distributed.collectives import all_gather_object
from scaffold.errors import Mistake
from scaffold.loading.orders import Order
from scaffold.state.hashing import hash_of
from scaffold.state.rngs import RngSet

# A sampler counts as endless if one pass gives this many items for each sample of the dataset, plus a fixed margin.
MAX_ITEMS_PER_SAMPLE = 20


class IndexList(NamedTuple):
    """One list from a batch sampler."""

    indices: np.ndarray
    epoch: int


class BaseSamplerOrder(Order):
    """Makes each epoch one pass over a sampler, under a seed for that epoch. Every rank must create one."""

    def __init__(self, sampler: Any, dataset_length: int, seed: int, salt: str = "") -> None:
        self.sampler = sampler
        self.dataset_length = dataset_length
        self.seed = seed
        self.rngs = RngSet(sampler, salt=salt)
        self._cached_epoch = -1
        self._cached_pass: Any = None
        super().__init__(len(self._pass(0)), seed)

    def seeded_rng_names(self) -> list[str]:
        return [f"data.sampler{name}" for name, _ in self.rngs.held]

    def _pass(self, epoch: int) -> Any:
        """Return what the sampler gives in an epoch. Only the latest pass is kept."""
        if epoch != self._cached_epoch:
            self.rngs.reseed(self.seed, "sampler", epoch)
            self._cached_pass = self._run_sampler(epoch, is_first=self._cached_pass is None)
            self._cached_epoch = epoch
        return self._cached_pass

    def _run_sampler(self, epoch: int, is_first: bool) -> Any:
        """Iterate over the sampler once. The first pass is also compared between the ranks."""
        raise NotImplementedError


class SamplerOrder(BaseSamplerOrder):
    """Concatenates the passes of a sampler, which must all have the same length."""

    def samples_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        epochs, offsets = np.divmod(positions - self.start, self.epoch_length)
        indices_by_epoch = []
        for epoch in np.unique(epochs):
            whole_pass = self._pass(int(epoch))
            indices_by_epoch.append(whole_pass[offsets[epochs == epoch]])
        return np.concatenate(indices_by_epoch), epochs

    def _run_sampler(self, epoch: int, is_first: bool) -> np.ndarray:
        name = "data.sampler"
        _set_epoch(self.sampler, epoch)
        max_items = MAX_ITEMS_PER_SAMPLE * self.dataset_length + 10**6
        max_items = max(max_items, operator.length_hint(self.sampler))
        keys = list(_one_pass(self.sampler, max_items, name))
        if not is_first and len(keys) != self.epoch_length:
            raise Mistake(
                f"{name} gave {self.epoch_length} indices in its first pass, and {len(keys)} in pass {epoch + 1}; "
                "every epoch must have the same length."
            )
        if isinstance(keys[0], list):
            raise Mistake(f"{name} gives lists, as a batch sampler does; name it `batch_sampler`.")
        if isinstance(keys[0], tuple | str):  # The dataset has keys of its own, such as (index, resolution).
            indices = np.fromiter(keys, dtype=object)
        else:
            indices = _index_array(keys)
            _check_in_range(indices, self.dataset_length, name)
        if is_first:
            _check_same_on_all_ranks(indices, name)
        return indices


class ListOrder(BaseSamplerOrder):
    """Concatenates the passes of a batch sampler. Each position holds one list, and passes may differ in length."""

    def __init__(self, sampler: Any, dataset_length: int, seed: int, salt: str = "") -> None:
        super().__init__(sampler, dataset_length, seed, salt)
        self.epoch_ends = [self.epoch_length]  # grows as later epochs are needed

    def list_at(self, position: int) -> IndexList:
        """Return the list of indices at a position."""
        epoch = self.epoch_at(position)
        lists = self._pass(epoch)
        offset = position - self.start - self.length_of(epoch)
        # A sampler that was changed in the middle of this epoch may have fewer lists now.
        return IndexList(lists[offset % len(lists)], epoch)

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
        lists = self._pass(len(self.epoch_ends))
        self.epoch_ends.append(self.epoch_ends[-1] + len(lists))

    def _run_sampler(self, epoch: int, is_first: bool) -> list[np.ndarray]:
        _set_epoch(self.sampler, epoch)
        _set_epoch(getattr(self.sampler, "sampler", None), epoch)
        return lists_of(self.sampler, self.dataset_length, "data.batch_sampler", compare_ranks=is_first)


def lists_of(sampler: Any, dataset_length: int, name: str, compare_ranks: bool = True) -> list[np.ndarray]:
    """Return the non-empty lists of one pass over a batch sampler. With `compare_ranks`, every rank must call it."""
    max_items = MAX_ITEMS_PER_SAMPLE * dataset_length + 10**4
    lists = []
    try:
        for item in _one_pass(sampler, max_items, name):
            indices = _index_array(item)
            if len(indices):
                lists.append(indices)
    except TypeError as error:
        raise Mistake(f"{name} must give lists of indices: {error}") from error
    if not lists:
        raise Mistake(f"{name} gives no indices.")
    all_indices = np.concatenate(lists)
    _check_in_range(all_indices, dataset_length, name)
    if compare_ranks:
        lengths = np.array(list(map(len, lists)))
        _check_same_on_all_ranks([all_indices, lengths], name)
    return lists


def _set_epoch(sampler: Any, epoch: int) -> None:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)


def _one_pass(sampler: Any, max_items: int, name: str) -> Iterator[Any]:
    """Yield the sampler's items. Raise if it can be iterated only once, is empty, or has more than `max_items`."""
    if not hasattr(sampler, "__iter__") or hasattr(sampler, "__next__"):
        raise Mistake(f"{name} is a {type(sampler).__name__}; it must give a new pass each time it is iterated.")
    items = iter(sampler)
    first = list(islice(items, 1))
    if not first:
        raise Mistake(f"{name} gives no indices.")
    yield from first
    yield from islice(items, max_items - 1)
    surplus = list(islice(items, 1))
    if surplus:
        raise Mistake(f"{name} does not end within {max_items} items; make it stop after one epoch.")


def _index_array(indices: Any) -> np.ndarray:
    return np.fromiter(map(operator.index, indices), np.int64)


def _check_in_range(indices: np.ndarray, length: int, name: str) -> None:
    lowest = indices.min()
    highest = indices.max()
    if lowest < 0 or highest >= length:
        raise Mistake(f"{name} gives indices from {lowest} to {highest}, but the dataset has {length} samples.")


def _check_same_on_all_ranks(indices: Any, name: str) -> None:
    hashes = all_gather_object(hash_of(indices))
    if len(set(hashes)) > 1:
        raise Mistake(
            f"{name} gives each rank different indices, as a DistributedSampler does. "
            "Make it give all indices on every rank: each step's samples are sharded across the ranks for you."
        )
