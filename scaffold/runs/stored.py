"""Using a stored run without continuing it. This runs the code that its config names."""

import sys
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from scaffold.checkpoint import storage
from scaffold.checkpoint.manifest import check_files
from scaffold.checkpoint.weights import scored_weights
from scaffold.config.changes import as_stored
from scaffold.config.check import OwnKeys, checked
from scaffold.runs.build import build, build_model
from scaffold.runs.data import build_source
from scaffold.runs.devices import set_up_torch
from scaffold.runs.folder import RunFolder
from scaffold.runs.state import TaskState
from scaffold.seeding import generators_kept
from scaffold.training import evaluate
from scaffold.training.evaluation import numbers_in


def load_model(folder: str | Path, checkpoint: str | int | None = None, ema: bool = True) -> nn.Module:
    """A run's model on the CPU, in eval mode, with the weights of `best`, `latest` or a step.

    If the run keeps an EMA, these are the averaged weights, which are the ones it scored, unless `ema=False`.
    """
    run = RunFolder.existing(folder)
    add_import_paths(run.status().get("import_paths", []))
    config = OmegaConf.create(run.config())
    needs_data = any(OmegaConf.is_missing(config.model, name) for name in config.model)
    with generators_kept():
        model = build_model(config, build_source(config) if needs_data else None)
    model.load_state_dict(scored_weights(run.checkpoint(checkpoint), ema))
    return model.eval()


def score(run: RunFolder, config: DictConfig, own_keys: OwnKeys, checkpoint: str | None) -> dict[str, Any]:
    """The step of a checkpoint, and its numbers on the validation and test splits."""
    add_import_paths([str(Path.cwd()), *run.status().get("import_paths", [])])
    path = run.checkpoint(checkpoint)
    check_files(path)
    config.distributed.strategy = "ddp"  # One process scores it, whatever wrote it.
    config = checked(config, own_keys, processes=1)
    task, data = build(config, set_up_torch(config, torch.get_num_threads()), fresh=False)
    state = storage.read(path)
    state.pop("ranks", None)  # Rank 0's state is scored.
    TaskState(task).load_state_dict(state, follow_config=config.init_from is None and as_stored(config) != run.config())
    scores = {"step": state["progress"]["step"]}
    for split, batches in (("val", data.val), ("test", data.test)):
        if batches is not None:
            scores |= numbers_in(evaluate(task, batches) or {}, f"{split}/")
    data.close()
    return scores


def add_import_paths(paths: list[str]) -> None:
    """Let `_target_`s name modules in these folders. They come last, so they shadow nothing."""
    sys.path += [path for path in paths if path not in sys.path]
