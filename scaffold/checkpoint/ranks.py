"""Stores the state that differs between ranks, such as a queue of each rank's own samples.

A checkpoint holds rank 0's state, and for each other rank only the entries in which it differs.
"""

import logging
from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from scaffold.checkpoint.contents import CheckpointState, RankDifferences
from scaffold.distributed.collectives import broadcast_object, gather_object, rank, world_size
from scaffold.errors import comma_list
from scaffold.nested import detach, map_leaves, to_device
from scaffold.nested.tree import KeyPath, leaves
from scaffold.state.hashing import hash_of

log = logging.getLogger(__name__)
WHOLE_ENTRY = None  # the key of the only hash of an entry that is not compared key by key


def gather_rank_differences(state: CheckpointState, synchronized_parts: Collection[str]) -> list[RankDifferences]:
    """Return each rank's differences from rank 0, on rank 0, and an empty list elsewhere. Every rank must call this.

    `synchronized_parts` names the parts whose tensors the library keeps identical on all ranks.
    """
    if world_size() == 1:
        return [[]]
    entries: dict[KeyPath, Any] = {}
    for section in ("objects", "task", "on_device"):
        for name, value in state[section].items():
            entries[section, name] = value
    hashes = {path: _hash_entry(path, value, synchronized_parts) for path, value in entries.items()}
    main_hashes = broadcast_object(hashes)

    # None marks an entry that only rank 0 has.
    differences: RankDifferences = [(path, None) for path in main_hashes.keys() - hashes.keys()]
    for path, own in hashes.items():
        main = main_hashes.get(path, {})
        if own == main:
            continue
        if WHOLE_ENTRY in own or own.keys() != main.keys():
            differences.append((path, entries[path]))
            continue
        for key in own:
            if own[key] != main[key]:
                differences.append(((*path, key), entries[path][key]))

    # A sharded tensor cannot be stored for one rank alone, so an entry that holds one keeps rank 0's value.
    differences = [entry for entry in differences if not _holds_sharded_tensor(entry)]
    return gather_object(to_device(detach(differences), "cpu"))


def apply_rank_differences(state: CheckpointState) -> None:
    """Turn a checkpoint's state into this rank's, in place."""
    by_rank = state["ranks"]
    if any(by_rank) and len(by_rank) != world_size():
        _report_changed_world_size(by_rank)
    for path, value in by_rank[rank() % len(by_rank)]:
        *parent_keys, key = path
        parent: Any = state
        for parent_key in parent_keys:
            parent = parent[parent_key]
        is_only_on_rank_0 = value is None and len(parent_keys) == 1
        if is_only_on_rank_0:
            parent.pop(key, None)
        else:
            parent[key] = value


def _hash_entry(path: KeyPath, value: Any, synchronized_parts: Collection[str]) -> dict[Any, str]:
    """Hash a state dict key by key, so that one differing buffer does not cause a whole module to be stored again."""
    section, name = path
    ignored_type: type = DTensor
    if section == "task" and name in synchronized_parts:
        ignored_type = Tensor
    if section == "task" and isinstance(value, dict):
        return {key: _hash_without(ignored_type, item) for key, item in value.items()}
    return {WHOLE_ENTRY: _hash_without(ignored_type, value)}


def _hash_without(ignored_type: type, value: Any) -> str:
    def none_if_ignored(leaf: Any) -> Any:
        return None if isinstance(leaf, ignored_type) else leaf

    return hash_of(map_leaves(none_if_ignored, value))


def _holds_sharded_tensor(value: Any) -> bool:
    return any(type(leaf) is DTensor for leaf in leaves(value).values())


def _report_changed_world_size(by_rank: list[RankDifferences]) -> None:
    names = set()
    for differences in by_rank:
        for path, _ in differences:
            names.add(".".join(map(str, path[1:])))
    if world_size() < len(by_rank):
        outcome = f"the state of ranks {world_size()} and up is dropped"
    else:
        outcome = f"ranks {len(by_rank)} and up start from copies of the lower ranks' state"
    message = (
        f"{comma_list(sorted(names))} differed between the {len(by_rank)} ranks that saved it. "
        f"There are now {world_size()} ranks, so {outcome}."
    )
    log.warning("%s", message)
