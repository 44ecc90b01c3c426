"""Identifies the inputs of a new run that its config does not show: initial weights, data and environment variables.

Tables average only runs that agree in these. The hashes are stored and compared between runs, so changing how one is
computed would stop new runs from being averaged with old ones.
"""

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

from scaffold.base.findings import Finding, report
from scaffold.base.formats import flatten
from scaffold.base.remote import Location
from scaffold.base.secrecy import environment_variables
from scaffold.building.pretrained import hash_of_weights, open_weights
from scaffold.config.resolve import absolute_address, as_written, with_stand_in_lengths
from scaffold.config.schema import affects_training
from scaffold.errors import Mistake
from scaffold.folder.folder import RunFolder
from scaffold.folder.status import Status
from scaffold.seeding import generators_kept, reseed
from scaffold.state.hashing import hash_of
from scaffold.state.objects import is_object_array
from scaffold.state.snapshot import is_dense
from scaffold.state.walk import walk

log = logging.getLogger(__name__)
# The hash of a dataset reads only a small part of it.
MAX_OBJECTS = 2000
MAX_ARRAYS = 16  # Each one may be a memory-mapped file.
VALUES_PER_ARRAY = 256
MIN_TEXT_LENGTH = 300  # A shorter string may be a path, which can differ between machines.
LIST_INDEX = re.compile(r"\.\d+\b")  # in a name that `walk` gives, such as `.files.3`

launched_by_this_script: set[Path] = set()  # `launch` adds each run folder when it returns.


@contextmanager
def initial_weights(config: DictConfig, status: Status) -> Iterator[Location | None]:
    """Yield a local path to the weights that `init_from` names, or None if it is not set.

    A run that was killed before its first save gets the weights that it loaded before, even if `init_from` names a
    run whose best checkpoint has changed since.
    """
    if config.init_from is None:
        yield None
        return
    named = absolute_address(config.init_from)
    address = named
    if status.initial.get("named") == named:
        address = status.initial["loaded"]
    with ExitStack() as stack:
        try:
            weights = stack.enter_context(open_weights(address))
        except Mistake:
            weights = stack.enter_context(open_weights(named))
            log.warning("%s, from which this run began before, is gone.", address)
        if address == named:
            check_source_has_finished("init_from", weights.path, named)
        yield weights


def check_source_has_finished(key: str, checkpoint: Path, typed: str) -> None:
    """Report a run that stands for its best or latest checkpoint, but has only been paused, and would train on.

    People stop a run on purpose in order to start from it. But no person has decided that after a time limit, or
    between two stages of one script.
    """
    run = RunFolder.of_checkpoint(checkpoint) or RunFolder.of_checkpoint(checkpoint.parent)
    if run is None or re.search(r"[/\\]step_\d+\b", typed):
        return
    status = run.status()
    is_earlier_stage = key == "init_from" and run.path.resolve() in launched_by_this_script
    if status.status == "interrupted" and (is_earlier_stage or status.stopped_by == "max_minutes"):
        message = (
            f"{key}={typed} has only been paused, at step {status.step} of {status.steps}. Finish that run first, or "
            "name one of its checkpoints by its step, as in checkpoints/step_00000100."
        )
        report(Finding("unfinished_source", message))


def record_of_weights(config: DictConfig, weights: Location | None) -> dict[str, str]:
    """Return what `status.json` records about the initial weights: where they came from, and their hash."""
    if weights is None:
        return {}
    named = absolute_address(config.init_from)
    return {"named": named, "loaded": weights.address, "digest": hash_of_weights(weights)}


def hash_of_data(config: DictConfig, source: Any) -> str:
    """Return a hash of the training set's length and of a few values from each array and list in it.

    Call it immediately after `build_source`. Return "" for a dataset with no length, and for data that depends on the
    seed, such as a random split, since runs with different seeds are then meant to differ.
    """
    if _build_used_rng(config) or _data_refers_to_seed(config):
        return ""
    dataset: Any = getattr(source, "train", None)
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return ""

    arrays: list[Any] = []
    list_items = []
    # The hashes of stored runs do not cover what lies inside a NumPy array of objects.
    nodes = walk(dataset, "", enter=lambda node: not is_object_array(node.value))
    for node in islice(nodes, MAX_OBJECTS):
        value = node.value
        if type(value) is torch.Tensor and is_dense(value) and value.is_contiguous():
            arrays.append(value.view(-1))
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            arrays.append(value.flat)
        elif isinstance(value, str) and len(value) >= MIN_TEXT_LENGTH:
            arrays.append(value)
        elif isinstance(value, int | float | str) and LIST_INDEX.search(node.name):
            list_items.append(PurePath(str(value)).name)  # The folder of a path can differ between machines.

    excerpts = []
    for array in arrays[:MAX_ARRAYS]:
        stride = (len(array) // VALUES_PER_ARRAY) | 1  # `| 1` makes the stride odd, and so at least 1.
        excerpts.append(array[::stride])
    return hash_of([len(dataset), list_items, *excerpts])


def hash_of_env_numbers(config: DictConfig) -> str:
    """Return a hash of the numeric values that affect training and come from environment variables, or "" if none do.

    Pass the resolved config. Strings are left out, because they may be paths or secrets.
    """
    numbers = {}
    for key, text in flatten(as_written(config)).items():
        if key == "seed" or not environment_variables(text) or not affects_training(key):
            continue
        value = OmegaConf.select(config, key)
        if isinstance(value, int | float):
            numbers[key] = value
    if not numbers:
        return ""
    return hash_of(numbers)[:6]


def _build_used_rng(config: DictConfig) -> bool:
    """Return whether the global RNGs have advanced since `build_source` seeded them."""
    with generators_kept():
        after_build = _hash_of_rng_states()
        reseed(config.seed, "data")
        return after_build != _hash_of_rng_states()


def _data_refers_to_seed(config: DictConfig) -> bool:
    """Return whether another seed would change a value in the `data` section, through an interpolation."""
    if "${" not in str(as_written(config)["data"]):
        return False
    this_seed = with_stand_in_lengths(config)
    other_seed = with_stand_in_lengths(config)
    other_seed.seed += 1
    return OmegaConf.to_container(this_seed.data, resolve=True) != OmegaConf.to_container(other_seed.data, resolve=True)


def _hash_of_rng_states() -> str:
    return hash_of([torch.get_rng_state(), np.random.get_state(), random.getstate()])
