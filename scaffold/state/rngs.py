"""Seeding the random generators that a dataset, a transform, a task or a model holds, along with the global ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from scaffold.base.markers import Handle
from scaffold.nested import map_leaves
from scaffold.seeding import derive, reseed
from scaffold.state.hashing import hash_of
from scaffold.state.objects import RNG, is_global_rng, kind_of, rng_state, set_rng_state
from scaffold.state.walk import walk

LARGEST_STATE = 2**16  # elements. A tensor with more is not a generator's state.


class RngSet(Handle):
    """The global generators, and those within reach of an object. They are looked for once, here.

    `saved_state` gives what checkpoints hold of the object. A generator whose state is in it is left alone.
    """

    def __init__(
        self, holder: Any = None, saved_state: Callable[[], Any] | None = None, stop_at: tuple[type, ...] = ()
    ) -> None:
        # Each with a name, which goes into its seed. Generators that start alike share a name, so that they stay
        # alike: that is how the transforms of an image and of its mask are often made to draw the same.
        self.own: list[tuple[str, Any]] = []
        names_by_state: dict[str, str] = {}
        for name, value, _ in walk(holder, stop_at=stop_at):
            if _is_own_generator(value) and not (saved_state and _shows_in(saved_state, value)):
                self.own.append((names_by_state.setdefault(hash_of(rng_state(value)), name), value))

    def keep_only(self, condition: Callable[[Any], bool]) -> None:
        self.own = [(name, generator) for name, generator in self.own if condition(generator)]

    def reseed(self, *key: int | str, device: torch.device | None = None) -> None:
        """Seed every generator from a key such as (seed, purpose, step)."""
        reseed(*key, device=device)
        self.reseed_own(*key)

    def reseed_own(self, *key: int | str) -> None:
        for name, generator in self.own:
            _seed(generator, derive(*key, name)[0])


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


def _is_own_generator(value: Any) -> bool:
    return kind_of(type(value)) is RNG and not is_global_rng(value)


def _shows_in(saved_state: Callable[[], Any], generator: Any) -> bool:
    """Whether the saved state changes with the generator's. That holds however its owner has spelled the state."""

    def drop_weights(leaf: Any) -> Any:
        return None if isinstance(leaf, torch.Tensor) and leaf.numel() > LARGEST_STATE else leaf

    original = rng_state(generator)
    digests = set()
    for seed in (1, 2):
        _seed(generator, seed)
        digests.add(hash_of(map_leaves(drop_weights, saved_state())))
    set_rng_state(generator, original)
    return len(digests) > 1
