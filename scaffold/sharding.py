"""Ways to divide and mix sequences."""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


def shard(
    items: Sequence[T], drop_last: bool = False, num_replicas: int | None = None, rank: int | None = None
) -> list[T]:
    """Every `num_replicas`-th item from `rank` on. `drop_last` first cuts the tail, so shards are equal."""
    has_group = dist.is_available() and dist.is_initialized()
    if num_replicas is None:
        num_replicas = dist.get_world_size() if has_group else 1
    if rank is None:
        rank = dist.get_rank() if has_group else 0
    if not 0 <= rank < num_replicas:
        raise ValueError(f"rank={rank} is not one of num_replicas={num_replicas} ranks, counted from 0.")
    end = len(items) - (len(items) % num_replicas if drop_last else 0)
    return list(islice(items, rank, end, num_replicas))


def chunk(items: Sequence[T], n: int) -> list[list[T]]:
    """`n` contiguous pieces; piece k starts at ceil(k * len / n)."""
    if n < 1:
        raise ValueError(f"Cannot cut a sequence into n={n} pieces; n must be at least 1.")
    whole = list(items)
    starts = [(k * len(whole) + n - 1) // n for k in range(n + 1)]
    return [whole[start:end] for start, end in pairwise(starts)]


def interleave(a: Sequence[T], b: Sequence[T]) -> list[T]:
    """The longer sequence (`a` on a tie), with the items of the shorter spread evenly through it."""
    longer, shorter = (a, b) if len(a) >= len(b) else (b, a)
    if len(shorter) == 0:
        return list(longer)
    pieces = zip(chunk(longer, len(shorter)), shorter, strict=True)
    return [item for piece, after in pieces for item in (*piece, after)]
