"""Giving a model its first weights, from a checkpoint or a file: `init_from`."""

import logging
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from scaffold.checkpoint import storage
from scaffold.checkpoint.encoding import decode
from scaffold.checkpoint.weight_files import read_weight_file
from scaffold.distributed.parallel import shard_like
from scaffold.errors import Mistake, listed
from scaffold.patterns import matches, matches_any

log = logging.getLogger(__name__)


def load_initial_weights(model: nn.Module, source: Path, skip: list[str], mesh: DeviceMesh | None = None) -> None:
    """Load a checkpoint's or a file's weights strictly, but for the keys that `skip` names.

    `mesh` is that of a model which is sharded already.
    """
    given = decode(storage.read_weights(source, ema=True, mesh=mesh)) if source.is_dir() else read_weight_file(source)
    wanted = model.state_dict(keep_vars=True)
    given = _with_fitting_prefix(given, wanted)
    for pattern in skip:
        if not any(matches(key, pattern) for key in (*given, *wanted)):
            raise Mistake(f"init_skip: {pattern} matches no key of the model or of {source}.")
    skipped = {key for key in (*given, *wanted) if matches_any(key, skip)}
    given = {key: value for key, value in given.items() if key not in skipped}
    loaded = {id(wanted[key]) for key in given if key in wanted}
    # Of weights that are tied, a safetensors file holds only one.
    wanted = {
        key: value for key, value in wanted.items() if key in given or not (key in skipped or id(value) in loaded)
    }
    if misfits := _describe_misfits(given, wanted):
        raise Mistake(
            f"init_from={source} does not fit the model ({misfits}). Name keys to leave out in init_skip=[…]."
        )
    model.load_state_dict({key: shard_like(value, wanted[key]) for key, value in given.items()}, strict=False)
    log.info("Loaded %d tensors from %s; skipped %s.", len(given), source, listed(sorted(skipped)) or "none")


def _with_fitting_prefix(given: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """If no key fits as it is, drop or add the one prefix, such as DDP's `module.`, with which most do."""
    given = {str(key).replace("_orig_mod.", ""): value for key, value in given.items()}  # torch.compile adds this.
    if given.keys() & wanted.keys():
        return given
    renamings = [{key: key.removeprefix(prefix) for key in given} for prefix in _prefixes(given)]
    renamings += [{key: prefix + key for key in given} for prefix in _prefixes(wanted)]
    fits = [len(wanted.keys() & renaming.values()) for renaming in renamings]
    if not any(fits) or fits.count(max(fits)) > 1:  # Of two that fit alike, such as a student and a teacher, take none.
        return given
    renaming = renamings[fits.index(max(fits))]
    log.info("The file's keys have another prefix than the model's: %s is read as %s.", *next(iter(renaming.items())))
    return {renaming[key]: value for key, value in given.items()}


def _prefixes(state: dict[str, Any]) -> set[str]:
    """The first word of each key, and its first two, each with its dot."""
    split_keys = [key.split(".") for key in state]
    return {".".join(words[:length]) + "." for words in split_keys for length in (1, 2) if len(words) > length}


def _describe_misfits(given: dict[str, Any], wanted: dict[str, Any]) -> str:
    mismatched = []
    for key in given:
        if key not in wanted or nn.parameter.is_lazy(wanted[key]):  # A lazy parameter takes the shape it is given.
            continue
        given_shape = tuple(getattr(given[key], "shape", ()))
        wanted_shape = tuple(getattr(wanted[key], "shape", ()))
        if given_shape != wanted_shape:
            mismatched.append(f"{key} {given_shape} for {wanted_shape}")
    misfits = {
        "missing": [key for key in wanted if key not in given],
        "unexpected": [key for key in given if key not in wanted],
        "mismatched": mismatched,
    }
    return "; ".join(f"{kind}: {listed(keys)}" for kind, keys in misfits.items() if keys)
