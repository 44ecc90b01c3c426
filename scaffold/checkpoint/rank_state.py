"""State that differs between ranks, such as a queue or a teacher's BatchNorm statistics.

A checkpoint holds rank 0's state and, for each other rank, the entries in which that rank's differs.
"""

import logging
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from scaffold.distributed import rank, world_size
from scaffold.distributed.collectives import broadcast_object, gather_object
from scaffold.errors import listed
from scaffold.nested import detach, map_leaves, to_device
from scaffold.nested.digest import digest
from scaffold.nested.tree import Path, leaves

log = logging.getLogger(__name__)
Differences = list[tuple[Path, Any]]  # one rank's own values, each with the keys that lead to it


def gather_differences(state: dict[str, Any], kept_alike: set[str]) -> list[Differences]:
    """On rank 0, each rank's differences from it; elsewhere []. Every rank must call it.

    `kept_alike` names the parts of the task whose tensors the library keeps the same on all ranks.
    """
    if world_size() == 1:
        return [[]]
    entries: dict[Path, Any] = {
        (section, name): value
        for section in ("attributes", "task", "on_device")
        for name, value in state[section].items()
    }
    digests = {}
    for path, value in entries.items():
        left_out = Tensor if path[0] == "task" and path[1] in kept_alike else DTensor
        # A state dict is compared key by key, so that one buffer of a large module does not bring the rest along.
        pieces = value if path[0] == "task" and isinstance(value, dict) else {None: value}
        digests[path] = {key: _digest_without(left_out, piece) for key, piece in pieces.items()}
    main_digests = broadcast_object(digests)

    differences: Differences = [(path, None) for path in main_digests.keys() - digests.keys()]
    for path, own in digests.items():
        main = main_digests.get(path, {})
        if own != main and (None in own or own.keys() != main.keys()):
            differences.append((path, entries[path]))
        elif own != main:
            differences += [((*path, key), entries[path][key]) for key in own if own[key] != main[key]]
    # A sharded tensor cannot be stored for one rank alone, so an entry that holds one stays rank 0's.
    differences = [entry for entry in differences if not any(type(leaf) is DTensor for leaf in leaves(entry).values())]
    return gather_object(to_device(detach(differences), "cpu"))


def apply_differences(state: dict[str, Any]) -> None:
    """Turn a checkpoint's state into this rank's, in place."""
    by_rank: list[Differences] = state.get("ranks") or [[]]
    if any(by_rank) and len(by_rank) != world_size():
        names = sorted({".".join(map(str, path[1:])) for differences in by_rank for path, _ in differences})
        if world_size() < len(by_rank):
            outcome = f"the state of ranks {world_size()} and up is dropped"
        else:
            outcome = f"ranks {len(by_rank)} and up start from copies of theirs"
        message = "%s differed between the %d ranks that saved it. Of today's %d, each rank gets its own, and %s."
        log.warning(message, listed(names), len(by_rank), world_size(), outcome)
    for (*parents, key), value in by_rank[rank() % len(by_rank)]:
        node = state
        for parent in parents:
            node = node[parent]
        node[key] = value
        if value is None and len(parents) == 1:  # Only rank 0 has this part or attribute.
            del node[key]


def _digest_without(left_out: type, value: Any) -> str:
    return digest(map_leaves(lambda leaf: None if isinstance(leaf, left_out) else leaf, value))
