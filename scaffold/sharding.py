"""Split and interleave sequences."""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


def shard(
    items: Sequence[T], drop_last: bool = False, num_replicas: int | None = None, rank: int | None = None
) -> list[T]:
    """Return every `num_replicas`-th item, starting at index `rank`.

    `num_replicas` and `rank` default to those of the process group. With `drop_last`, the last few items are dropped
    so that all shards have the same length.
    """
    has_group = dist.is_available() and dist.is_initialized()
    if num_replicas is None:
        num_replicas = dist.get_world_size() if has_group else 1
    if rank is None:
        rank = dist.get_rank() if has_group else 0
    if not 0 <= rank < num_replicas:
        raise ValueError(f"rank={rank} must be at least 0 and less than num_replicas={num_replicas}.")
    end = len(items)
    if drop_last:
        end -= len(items) % num_replicas
    return list(islice(items, rank, end, num_replicas))


def chunk(items: Sequence[T], n: int) -> list[list[T]]:
    """Split the items into `n` contiguous pieces. Piece k starts at index ceil(k * len(items) / n)."""
    if n < 1:
        raise ValueError(f"Cannot split a sequence into n={n} pieces; n must be at least 1.")
    whole = list(items)
    starts = [(k * len(whole) + n - 1) // n for k in range(n + 1)]
    return [whole[start:end] for start, end in pairwise(starts)]


def interleave(a: Sequence[T], b: Sequence[T]) -> list[T]:
    """Return the longer sequence with the items of the shorter one spread evenly through it. On a tie, `a` leads."""
    longer, shorter = a, b
    if len(b) > len(a):
        longer, shorter = b, a
    if len(shorter) == 0:
        return list(longer)
    pieces = chunk(longer, len(shorter))
    result = []
    for piece, item in zip(pieces, shorter, strict=True):
        result.extend(piece)
        result.append(item)
    return result
