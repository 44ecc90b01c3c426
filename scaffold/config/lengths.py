"""Lengths in epochs, such as `3ep`, and `${steps}`. They are known only once the data has been built."""

import copy
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from omegaconf import DictConfig, OmegaConf

from scaffold.config.schema import KEYS
from scaffold.config.types import Steps
from scaffold.errors import Mistake

EPOCHS = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*ep\s*", re.IGNORECASE)
NO_STEPS_INSIDE = ("data", "writers", "hydra", "resume", "branch_from")  # There, "3ep" is text.


def resolve_lengths(config: DictConfig, samples_per_epoch: int | None) -> dict[str, Fraction]:
    """Turn each length in epochs into steps, rounded up, and set `steps`, in place.

    Returns the exact number of steps for each such text. `samples_per_epoch` is None for a stream.
    """
    exact = {}
    for key, node, name, epochs in list(_lengths_in_epochs(config)):
        if samples_per_epoch is None:
            raise Mistake(f"{key}={node[name]}, but data.train is a stream, which has no length; count in steps.")
        steps = epochs * samples_per_epoch / config.batch.size
        exact[node[name]] = steps
        node[name] = math.ceil(steps)
    if config.steps is None and samples_per_epoch is None:
        raise Mistake("data.train is a stream, which has no length to count epochs by; set steps=.")
    if config.steps is None:
        config.steps = math.ceil(config.epochs * samples_per_epoch / config.batch.size)
    return exact


def with_stand_in_lengths(config: DictConfig) -> DictConfig:
    """A copy with the lengths that it would have if an epoch were 1000 steps, to check or compare it without data."""
    config = copy.deepcopy(config)
    for _, node, name, epochs in list(_lengths_in_epochs(config)):
        node[name] = math.ceil(1000 * epochs)
    plain = dict(config.items_ex(resolve=False))
    if "steps" in plain and plain["steps"] is None and plain.get("epochs") is not None:
        config.steps = math.ceil(1000 * plain["epochs"]) if _is_positive(plain["epochs"]) else 1000
    return config


def _lengths_in_epochs(node: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any, Fraction]]:
    """Each value that is written as epochs: its dotted key, its section, its name there, and the number."""
    typed: Any = OmegaConf.to_container(node, resolve=False)
    for name, value in typed.items() if isinstance(typed, dict) else enumerate(typed):
        key = f"{prefix}{name}"
        counts_no_steps = key in NO_STEPS_INSIDE or (key in KEYS and not isinstance(KEYS[key].type, Steps))
        if counts_no_steps:
            continue
        if isinstance(value, dict | list):
            yield from _lengths_in_epochs(node[name], f"{key}.")
        elif isinstance(value, str) and (match := EPOCHS.fullmatch(value)):
            yield key, node, name, Fraction(match[1])


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
