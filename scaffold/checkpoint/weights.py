"""A model's weights alone, out of a checkpoint or a file."""

import logging
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

from scaffold.checkpoint import storage
from scaffold.checkpoint.encoding import decode
from scaffold.checkpoint.manifest import check_files
from scaffold.errors import Mistake, listed
from scaffold.patterns import matches, matches_any

log = logging.getLogger(__name__)


def scored_weights(checkpoint: Path, ema: bool = True) -> dict[str, Any]:
    """The weights that evaluations score: the averaged ones, if the run keeps an EMA."""
    check_files(checkpoint)
    parts = storage.read(checkpoint)["task"]
    return decode(parts["ema" if ema and "ema" in parts else "model"])


def load_initial_weights(model: nn.Module, source: Path, skip: list[str]) -> None:
    """Load a checkpoint's or a file's weights strictly, but for the keys that `skip` names."""
    given = scored_weights(source) if source.is_dir() else _read_file(source)
    wanted = model.state_dict()
    for pattern in skip:
        if not any(matches(key, pattern) for key in (*given, *wanted)):
            raise Mistake(f"init_skip: {pattern} matches no key of the model or of {source}.")
    skipped = {key for key in (*given, *wanted) if matches_any(key, skip)}
    given = {key: value for key, value in given.items() if key not in skipped}
    wanted = {key: value for key, value in wanted.items() if key not in skipped}
    if misfits := _describe_misfits(given, wanted):
        raise Mistake(
            f"init_from={source} does not fit the model ({misfits}). Name keys to leave out in init_skip=[…]."
        )
    model.load_state_dict(given, strict=False)
    log.info("Loaded %d tensors from %s; skipped %s.", len(given), source, listed(sorted(skipped)) or "none")


def _describe_misfits(given: dict[str, Any], wanted: dict[str, Any]) -> str:
    mismatched = []
    for key in filter(wanted.__contains__, given):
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


def _read_file(source: Path) -> dict[str, Any]:
    if not source.exists():
        raise Mistake(f"init_from={source}: there is no such file or folder.")
    try:
        weights = torch.load(source, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise Mistake(f"init_from={source} is not a state dict that torch.load can read safely.") from error
    if not isinstance(weights, dict):
        raise Mistake(f"init_from={source} holds a {type(weights).__name__}, not a state dict.")
    return decode(weights)
