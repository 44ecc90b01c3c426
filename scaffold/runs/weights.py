"""A model's weights, out of a run folder, a checkpoint or a file."""

import logging
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

from scaffold.errors import Mistake, listed
from scaffold.patterns import matches, matches_any
from scaffold.runs import storage
from scaffold.runs.checkpoints import find

log = logging.getLogger(__name__)


def scored_weights(checkpoint: Path, ema: bool = True) -> dict[str, Any]:
    """The weights that evaluations score: the averaged ones, if the run keeps an EMA."""
    storage.verify(checkpoint)
    parts = storage.read(checkpoint)["task"]
    return parts["ema" if ema and "ema" in parts else "model"]


def initialize(model: nn.Module, source: Path, skip: list[str]) -> None:
    """Load `init_from` strictly, but for the keys that `skip` names."""
    given, wanted = _read(source), model.state_dict()
    for pattern in skip:
        if not any(matches(key, pattern) for key in (*given, *wanted)):
            raise Mistake(f"init_skip: {pattern} matches no key of the model or of {source}.")
    skipped = {key for key in (*given, *wanted) if matches_any(key, skip)}
    given, wanted = ({key: each[key] for key in each if key not in skipped} for each in (given, wanted))
    shapes = {
        key: [tuple(getattr(each[key], "shape", ())) for each in (given, wanted)] for key in given if key in wanted
    }
    problems = {
        "missing": [key for key in wanted if key not in given],
        "unexpected": [key for key in given if key not in wanted],
        "mismatched": [f"{key} {a} for {b}" for key, (a, b) in shapes.items() if a != b],
    }
    if found := "; ".join(f"{kind}: {listed(keys)}" for kind, keys in problems.items() if keys):
        raise Mistake(f"init_from={source} does not fit the model ({found}). Name keys to leave out in init_skip=[…].")
    model.load_state_dict(given, strict=False)
    log.info("Loaded %d tensors from %s; skipped %s.", len(given), source, listed(sorted(skipped)) or "none")


def _read(source: Path) -> dict[str, Any]:
    if source.is_dir():
        return scored_weights(source if (source / storage.MANIFEST).exists() else find(source))
    if not source.exists():
        raise Mistake(f"init_from={source}: there is no such file or folder.")
    try:
        weights = torch.load(source, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise Mistake(f"init_from={source} is not a state dict that torch.load can read safely.") from error
    if not isinstance(weights, dict):
        raise Mistake(f"init_from={source} holds a {type(weights).__name__}, not a state dict.")
    return weights
