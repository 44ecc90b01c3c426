"""Helpers for several processes. Each also works in one process, with no process group.

`collectives.py` says which rank this is, and exchanges values. `layout.py` places a module, and picks the strategy that
computes its gradients: one of `replicated.py`, or FSDP's in `sharded.py`. `rendezvous.py` is how ranks find each other.
"""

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
