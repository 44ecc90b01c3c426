"""Says which sample is at each position of a run. This file has the default order, which is a shuffle.

`samplers.py` and `mixture.py` have the other orders. Checkpoints store the class name of an order.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from scaffold.seeding import derive

FEISTEL_ROUNDS = 12


class Order:
    """Shuffles each epoch. The shuffle is computed for the positions that are asked for, and is never stored."""

    start = 0  # the position of the first sample; it is above 0 for a branch that has switched to other data

    def __init__(self, epoch_length: int, seed: int) -> None:
        self.epoch_length = epoch_length
        self.seed = seed

    def samples_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the dataset index at each position, and the epoch in which it is read."""
        positions = positions - self.start
        indices = shuffled(positions, self.epoch_length, self.seed)
        return indices, positions // self.epoch_length

    def start_at(self, position: int) -> None:
        """Make the first epoch begin at `position`."""
        self.start = position

    def length_of(self, epochs: Any) -> Any:
        """Return the number of positions in the first `epochs` epochs. Both numbers may be fractions."""
        return epochs * self.epoch_length

    def epochs_in(self, length: int) -> Fraction:
        """Return the number of epochs in the first `length` positions."""
        return Fraction(length, self.epoch_length)

    def epoch_at(self, position: int) -> int:
        """Return the epoch that a position is in, counted from 0."""
        return (position - self.start) // self.epoch_length

    def progress(self, position: int) -> dict[str, float]:
        """Return the metrics that say how many epochs have been read before `position`."""
        epochs = self.epochs_in(position - self.start)
        return {"epoch": float(epochs)}

    def seeded_rng_names(self) -> list[str]:
        """Return the names of the user's RNGs that this order seeds."""
        return []

    def state_dict(self, position: int) -> dict[str, Any]:
        """Return what a resume at `position` needs."""
        return {"kind": type(self).__name__, "start": self.start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a saved state, which another kind of order may have written."""
        self.start_at(state["start"])


def shuffled(positions: np.ndarray, length: int, seed: int) -> np.ndarray:
    """Return the dataset index at each position. Positions 0 to length − 1 are the first epoch, and so on.

    A Feistel network permutes the cells of a square that is a little larger than the dataset. An index that lands past
    the dataset's end is permuted again until it is inside, so that the result is still a permutation.
    """
    epochs, indices = np.divmod(positions.astype(np.uint64), np.uint64(length))
    shuffle_seed = derive(seed, "shuffle")[0]
    keys = _mix(epochs + np.uint64(shuffle_seed << 32))
    # The side is even, because an odd side could produce only half of all permutations.
    side = np.uint64(math.isqrt(length) // 2 * 2 + 2)
    pending = np.arange(len(indices))
    while len(pending):
        indices[pending] = _permute_square(indices[pending], side, keys[pending])
        pending = pending[indices[pending] >= length]
    return indices.astype(np.int64)


def _permute_square(cells: np.ndarray, side: np.uint64, keys: np.ndarray) -> np.ndarray:
    """Apply the Feistel network to cells of a square. Each key selects a permutation."""
    left, right = np.divmod(cells, side)
    for round_number in range(FEISTEL_ROUNDS):
        round_keys = keys + np.uint64(round_number << 40)
        shift = _remainder(_mix(round_keys + right), side)
        left, right = right, _remainder(left + shift, side)
    return left * side + right


def _remainder(x: np.ndarray, divisor: np.uint64) -> np.ndarray:
    """Return `x % divisor` in a fifth of the time, since NumPy vectorizes only the division."""
    return x - x // divisor * divisor


def _mix(x: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finalizer, which makes every bit of the result depend on every bit of `x`."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
