"""Helpers for training on several processes. Each also works in a single process, with no process group."""

from scaffold.distributed.collectives import (
    all_gather,
    barrier,
    is_main,
    main_first,
    main_only,
    rank,
    reduce_scalars,
    world_size,
)

__all__ = ["all_gather", "barrier", "is_main", "main_first", "main_only", "rank", "reduce_scalars", "world_size"]
