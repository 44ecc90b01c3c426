"""Helpers for several processes. Each also works in one, with no process group."""

from scaffold.distributed.collectives import all_gather, reduce_scalars
from scaffold.distributed.world import barrier, is_main, main_first, main_only, rank, world_size

__all__ = ["all_gather", "barrier", "is_main", "main_first", "main_only", "rank", "reduce_scalars", "world_size"]
