"""Helpers for several processes. Each also works in one process, with no process group.

`world.py` says which rank this is, and `collectives.py` exchanges values. `gradients.py` is data-parallel
training, which `exact.py` makes independent of the number of ranks. `parallel.py` places a module, with
`recompute.py` for activation checkpointing and, under FSDP, `meta_init.py`, `on_demand.py` and `unused.py`.
`rendezvous.py` is how the ranks find each other, and `network.py` picks the interface that they talk through.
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
