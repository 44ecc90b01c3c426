"""Seeds the RNGs that a dataset, a transform, a task or a model holds, along with the global RNGs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from scaffold.base.markers import Handle
from scaffold.nested import map_leaves
from scaffold.seeding import derive, reseed
from scaffold.state.hashing import hash_of
from scaffold.state.objects import RNG, is_global_rng, rng_state, set_rng_state
from scaffold.state.walk import walk

MAX_STATE_ELEMENTS = 2**16  # A larger tensor is not an RNG's state.


class RngSet(Handle):
    """The global RNGs, together with those that an object holds. The constructor searches for the latter once.

    `saved_state` returns what checkpoints store of the object. An RNG whose state is part of that is never seeded.
    `salt` goes into the seeds of the object's RNGs. It stands for the seeds that the config has given the object.
    """

    def __init__(
        self,
        holder: Any = None,
        saved_state: Callable[[], Any] | None = None,
        stop_at: tuple[type, ...] = (),
        salt: str = "",
    ) -> None:
        self.salt = salt
        # Each RNG has a name, which goes into its seed. RNGs that start in the same state share a name, so that they
        # stay in step. The transforms of an image and of its mask often rely on that.
        self.held: list[tuple[str, Any]] = []
        names_by_state: dict[str, str] = {}
        for node in walk(holder, stop_at=stop_at):
            if node.kind is not RNG or is_global_rng(node.value):
                continue
            if saved_state and _is_part_of(saved_state, node.value):
                continue
            state_hash = hash_of(rng_state(node.value))
            name = names_by_state.setdefault(state_hash, node.name)
            self.held.append((name, node.value))

    def keep_only(self, condition: Callable[[Any], bool]) -> None:
        """Stop seeding the object's RNGs for which `condition` is false."""
        self.held = [(name, rng) for name, rng in self.held if condition(rng)]

    def reseed(self, *key: int | str, device: torch.device | None = None) -> None:
        """Seed every RNG from a key such as (seed, purpose, step)."""
        reseed(*key, device=device)
        if self.held:
            self.reseed_held(*key)

    def reseed_held(self, *key: int | str) -> None:
        """Seed the object's RNGs, and leave the global ones alone."""
        for name, rng in self.held:
            _seed(rng, derive(*key, name + self.salt)[0])


def _seed(rng: Any, seed: int) -> None:
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = type(rng.bit_generator)(seed).state
    elif isinstance(rng, torch.Generator):
        rng.manual_seed(seed)
    else:
        rng.seed(seed)


def _is_part_of(saved_state: Callable[[], Any], rng: Any) -> bool:
    """Return whether the saved state changes when the RNG is reseeded. This works in whatever form it is saved."""
    original = rng_state(rng)
    hashes = set()
    for seed in (1, 2):
        _seed(rng, seed)
        without_weights = map_leaves(_none_if_large, saved_state())
        hashes.add(hash_of(without_weights))
    set_rng_state(rng, original)
    return len(hashes) > 1


def _none_if_large(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor) and leaf.numel() > MAX_STATE_ELEMENTS:
        return None
    return leaf
