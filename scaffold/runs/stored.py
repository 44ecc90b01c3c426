"""Using a stored run without continuing it. This runs the code that its config names."""

import sys
from pathlib import Path

import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from scaffold.checkpoint import storage
from scaffold.checkpoint.manifest import check_files
from scaffold.checkpoint.weights import scored_weights
from scaffold.config.changes import as_stored
from scaffold.config.check import OwnKeys, checked
from scaffold.config.lengths import resolve_lengths
from scaffold.runs.build import build, build_model
from scaffold.runs.data import build_source, build_split
from scaffold.runs.devices import set_up_torch
from scaffold.runs.folder import RunFolder
from scaffold.runs.state import TaskState
from scaffold.seeding import generators_kept
from scaffold.training.evaluation import Evaluation, evaluate_set, sets_of


def load_model(folder: str | Path, checkpoint: str | int | None = None, ema: bool = True) -> nn.Module:
    """A run's model on the CPU, in eval mode, with the weights of `best`, `latest` or a step.

    If the run keeps an EMA, these are the averaged weights, which are the ones it scored, unless `ema=False`.
    """
    run = RunFolder.existing(folder)
    add_import_paths(run.status().get("import_paths", []))
    config = OmegaConf.create(run.config())
    if "samples_per_epoch" in run.status():  # The model's arguments may count steps.
        resolve_lengths(config, run.status()["samples_per_epoch"])
    needs_data = any(OmegaConf.is_missing(config.model, name) for name in config.model)
    with generators_kept():
        model = build_model(config, build_source(config) if needs_data else None)
    model.load_state_dict(scored_weights(run.checkpoint(checkpoint), ema))
    return model.eval()


def score(
    run: RunFolder, config: DictConfig, own_keys: OwnKeys, checkpoint: str | None, splits: list[str]
) -> tuple[int, dict[str, Evaluation]]:
    """The step of a checkpoint, and its evaluation on each set of these splits, by a prefix such as `val/`."""
    add_import_paths([str(Path.cwd()), *run.status().get("import_paths", [])])
    path = run.checkpoint(checkpoint)
    check_files(path)
    state = storage.read(path)
    follow_config = config.init_from is None and as_stored(config) != run.config()
    config.distributed.strategy = "ddp"  # One process scores it, whatever wrote it.
    config = checked(config, own_keys, processes=1)
    device = set_up_torch(config, torch.get_num_threads())
    source = build_source(config)
    task, data = build(config, device, fresh=False, source=source)
    state.pop("ranks", None)  # Rank 0's state is scored.
    if config.ema is None:  # `ema=null` asks for the raw weights.
        state["task"].pop("ema", None)
    TaskState(task).load_state_dict(state, follow_config)
    evaluations = {}
    for name in splits:
        split = build_split(source.train, name, source, config, device) if name == "train" else getattr(data, name)
        for prefix, batches in sets_of(split).items():
            evaluations[f"{name}/{prefix}"] = evaluate_set(task, batches) or Evaluation({}, None)
            batches.close()
    return state["progress"]["step"], evaluations


def add_import_paths(paths: list[str]) -> None:
    """Let `_target_`s name modules in these folders. They come last, so they shadow nothing."""
    sys.path += [path for path in paths if path not in sys.path]
