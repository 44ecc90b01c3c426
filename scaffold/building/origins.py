"""What a new run begins from, beside its config: weights and data. Tables average only runs that agree in these."""

import logging
import random
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf
from torch.utils.data import IterableDataset

from scaffold.base.formats import flatten
from scaffold.base.remote import address_of
from scaffold.base.secrecy import environment_variables
from scaffold.building.pretrained import found_weights, hash_of_weights
from scaffold.config.resolve import as_written, typed_address, with_stand_in_lengths
from scaffold.config.schema import affects_training
from scaffold.errors import Mistake
from scaffold.folder.status import Status
from scaffold.seeding import generators_kept, reseed
from scaffold.state.hashing import hash_of
from scaffold.state.snapshot import is_dense
from scaffold.state.walk import walk

log = logging.getLogger(__name__)
VALUES_OF_AN_ARRAY = 256
MOST_ARRAYS = 16  # Each may be a file that is mapped into memory.
SHORTEST_TEXT = 300  # A shorter one may be a path, which can differ between machines.


@contextmanager
def initial_weights(config: DictConfig, status: Status) -> Iterator[Path | None]:
    """Those that `init_from` names. A run that was killed before its first save takes what it took before."""
    if config.init_from is None:
        yield None
        return
    named = typed_address(config.init_from)
    with ExitStack() as stack:
        try:
            address = status.initial["loaded"] if status.initial.get("named") == named else named
            weights = stack.enter_context(found_weights(address))
        except Mistake:
            weights = stack.enter_context(found_weights(named))
            log.warning("%s, from which this run began before, is gone.", address)
        yield weights


def record_of_weights(config: DictConfig, weights: Path | None) -> dict[str, str]:
    if weights is None:
        return {}
    named = typed_address(config.init_from)
    return {"named": named, "loaded": address_of(weights), "digest": hash_of_weights(weights)}


def hash_of_data(config: DictConfig, source: Any) -> str:
    """Of the training set's length, and of a few values of each array and list in it. Call it right after its build.

    It is empty if the data follows from the seed, as a random split does, since runs then differ by design.
    """
    with generators_kept():
        after_build = _generator_states()
        reseed(config.seed, "data")
        has_drawn = after_build != _generator_states()
    dataset: Any = getattr(source, "train", None)
    if has_drawn or _refers_to_seed(config) or isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return ""
    arrays: list[Any] = []
    items = []
    for name, value, _ in islice(walk(dataset, ""), 2000):
        if type(value) is torch.Tensor and is_dense(value) and value.is_contiguous():
            arrays.append(value.view(-1))
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            arrays.append(value.flat)
        elif isinstance(value, str) and len(value) >= SHORTEST_TEXT:
            arrays.append(value)
        elif isinstance(value, int | float | str) and re.search(r"\.\d+\b", name):  # It lies within a list.
            items.append(PurePath(str(value)).name)
    return hash_of(
        [len(dataset), items, *(each[:: len(each) // VALUES_OF_AN_ARRAY | 1] for each in arrays[:MOST_ARRAYS])]
    )


def hash_of_env_numbers(config: DictConfig) -> str:
    """Of those that training takes from the environment. Texts are left out: they may be paths, or secrets."""
    keys = [key for key, text in flatten(as_written(config)).items() if environment_variables(text) and key != "seed"]
    values = {key: OmegaConf.select(config, key) for key in keys if affects_training(key)}
    numbers = {key: value for key, value in values.items() if isinstance(value, int | float)}
    return hash_of(numbers)[:6] if numbers else ""


def _refers_to_seed(config: DictConfig) -> bool:
    if "${" not in str(as_written(config)["data"]):
        return False
    ours, other = with_stand_in_lengths(config), with_stand_in_lengths(config)
    other.seed += 1
    return OmegaConf.to_container(ours.data, resolve=True) != OmegaConf.to_container(other.data, resolve=True)


def _generator_states() -> str:
    return hash_of([torch.get_rng_state(), np.random.get_state(), random.getstate()])
