"""Which sample stands at position p. Step s has positions (s − 1) × batch.size and on, and epochs lie end to end."""

import math
import operator
from itertools import islice
from typing import Any

import numpy as np

from scaffold.distributed.collectives import all_gather_object
from scaffold.errors import Mistake
from scaffold.loading.generators import Generators
from scaffold.nested.digest import digest
from scaffold.seeding import derive

ROUNDS = 12
LONGEST_PASS_WITHOUT_LENGTH = 20  # times the dataset's length, and a million more


class Order:
    """The default order: each epoch is a shuffle, which is computed and never stored."""

    start = 0  # the position of the first sample. It is later for a branch that has moved on to other data.

    def __init__(self, epoch_length: int, seed: int) -> None:
        self.epoch_length = epoch_length
        self.seed = seed

    def samples_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The dataset's index at each position, and the epoch in which it is read."""
        positions = positions - self.start
        return shuffled(positions, self.epoch_length, self.seed), positions // self.epoch_length

    def start_at(self, position: int) -> None:
        """Begin the first epoch at this position."""
        self.start = position

    def progress(self, position: int) -> dict[str, float]:
        """What to log of how far the data has been read, by name."""
        return {"epoch": (position - self.start) / self.epoch_length}

    def state_dict(self, position: int) -> dict[str, Any]:
        """What a resume at a position needs to know."""
        return {"kind": type(self).__name__, "start": self.start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        self.start_at(state.get("start", 0))


class SamplerOrder(Order):
    """Each epoch is one pass over a torch sampler, drawn under a seed of its own. Every rank must make one."""

    def __init__(self, sampler: Any, dataset_length: int, seed: int) -> None:
        if not hasattr(sampler, "__iter__") or hasattr(sampler, "__next__"):
            raise Mistake(
                f"data.sampler is a {type(sampler).__name__}; it must give a new pass each time it is iterated."
            )
        self.sampler = sampler
        self.dataset_length = dataset_length
        self.seed = seed
        self.generators = Generators(sampler)
        self.drawn_epoch = 0
        self.drawn = self._draw(0)
        if len(self.drawn) == 0:
            raise Mistake("data.sampler gives no indices.")
        if len(set(all_gather_object(digest(self.drawn)))) > 1:
            raise Mistake(
                "data.sampler gives each rank other indices, as a DistributedSampler does. "
                "Give it the whole order: each step's samples are dealt to the ranks for you."
            )
        super().__init__(len(self.drawn), seed)

    def samples_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sampler's index at each of these rising positions, and its epoch."""
        epochs, places = np.divmod(positions - self.start, self.epoch_length)
        return np.concatenate([self._pass(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs)]), epochs

    def _pass(self, epoch: int) -> np.ndarray:
        if epoch != self.drawn_epoch:
            self.drawn_epoch = epoch
            self.drawn = self._draw(int(epoch))
        if len(self.drawn) != self.epoch_length:
            raise Mistake(
                f"data.sampler gave {self.epoch_length} indices in its first pass, and {len(self.drawn)} in pass "
                f"{epoch + 1}; every epoch must be as long."
            )
        return self.drawn

    def _draw(self, epoch: int) -> np.ndarray:
        self.generators.reseed(self.seed, "sampler", epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        most = LONGEST_PASS_WITHOUT_LENGTH * self.dataset_length + 10**6
        most = max(most, operator.length_hint(self.sampler))
        keys = list(islice(self.sampler, most + 1))
        if len(keys) > most:
            raise Mistake(f"data.sampler does not end within {most} indices; make it stop after one epoch.")
        if keys and isinstance(keys[0], list):
            raise Mistake("data.sampler gives lists, as a batch sampler does; give it the indices one by one.")
        if keys and isinstance(keys[0], tuple | str):  # The dataset has keys of its own, such as (index, resolution).
            return np.fromiter(keys, dtype=object)
        indices = np.fromiter(map(operator.index, keys), dtype=np.int64)
        if len(indices) and not 0 <= indices.min() <= indices.max() < self.dataset_length:
            found = f"from {indices.min()} to {indices.max()}"
            raise Mistake(f"data.sampler gives indices {found}, but data.train has length {self.dataset_length}.")
        return indices


def shuffled(positions: np.ndarray, length: int, seed: int) -> np.ndarray:
    """The dataset index at each position. Positions 0 to length − 1 are the first epoch, and so on."""
    epochs, indices = np.divmod(positions.astype(np.uint64), np.uint64(length))
    keys = _mix(epochs + np.uint64(derive(seed, "shuffle")[0] << 32))
    side = np.uint64(math.isqrt(length) // 2 * 2 + 2)  # even, or only half of all orders could come out
    # A Feistel network permutes the cells of a square that is a little larger than the dataset. An index that
    # lands past the dataset's end is permuted again until it is inside, which keeps the whole a permutation.
    outside = np.arange(len(indices))
    while len(outside):
        left, right = np.divmod(indices[outside], side)
        key = keys[outside]
        for turn in range(ROUNDS):
            left, right = right, (left + _mix(key + right + np.uint64(turn << 40)) % side) % side
        indices[outside] = left * side + right
        outside = outside[indices[outside] >= length]
    return indices.astype(np.int64)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer: every bit of the result depends on every bit of `x`."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
