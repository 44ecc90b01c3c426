"""The order of the samples: epochs laid end to end, each a shuffle that is computed and never stored."""

import math

import numpy as np

from scaffold.seeding import derive

ROUNDS = 12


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
