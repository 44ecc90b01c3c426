"""Using a stored run without continuing it. This runs the code that its config names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

from scaffold.checkpoint import storage
from scaffold.checkpoint.encoding import decode
from scaffold.checkpoint.manifest import Damaged, check_files
from scaffold.config.changes import as_stored
from scaffold.config.check import OwnKeys, as_one_process, checked
from scaffold.config.lengths import resolve_lengths
from scaffold.errors import Mistake, one_line
from scaffold.runs.build import build, build_model
from scaffold.runs.data import build_source, build_split
from scaffold.runs.devices import set_up_torch
from scaffold.runs.folder import RunFolder
from scaffold.runs.state import TaskState
from scaffold.runs.surroundings import offline_if_possible, surroundings_of
from scaffold.seeding import generators_kept
from scaffold.training.evaluation import Evaluation, evaluate_set, sets_of

T = TypeVar("T")


def load_model(folder: str | Path, checkpoint: str | int | None = None, ema: bool = True) -> nn.Module:
    """A run's model on the CPU, in eval mode, with the weights of `best`, `latest` or a step.

    If the run keeps an EMA, these are the averaged weights, which are the ones it scored, unless `ema=False`.
    """
    run = RunFolder.existing(folder)
    config = OmegaConf.create(run.whole_config())
    weights = read_checkpoint(run, checkpoint, lambda path: decode(storage.read_weights(path, ema)))
    with surroundings_of(run, config), generators_kept():
        if "samples_per_epoch" in run.status():  # The model's arguments may count steps.
            resolve_lengths(config, run.status()["samples_per_epoch"])
        needs_data = any(OmegaConf.is_missing(config.model, name) for name in config.model)
        model = offline_if_possible(lambda: build_model(config, build_source(config) if needs_data else None))
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise Mistake(f"The checkpoint does not fit the model: {one_line(error)[:400]}") from error
    return model.eval()


def score(
    run: RunFolder, config: DictConfig, own_keys: OwnKeys, checkpoint: str | None, splits: list[str]
) -> tuple[int, dict[str, Evaluation]]:
    """The step of a checkpoint, and its evaluation on each set of these splits, by a prefix such as `val/`."""
    state = read_checkpoint(run, checkpoint, read_checked)
    follow_config = config.init_from is None and as_stored(config) != run.config()
    with surroundings_of(run, config):
        as_one_process(config)
        config = checked(config, own_keys, processes=1)
        device = set_up_torch(config, torch.get_num_threads())
        source = offline_if_possible(lambda: build_source(config))
        task, data = offline_if_possible(lambda: build(config, device, fresh=False, source=source))
        state.pop("ranks", None)  # Rank 0's state is scored.
        if config.ema is None:  # `ema=null` asks for the raw weights.
            state["task"].pop("ema", None)
            state.get("on_device", {}).pop("ema", None)
        TaskState(task).load_state_dict(state, follow_config)
        evaluations = {}
        for name in splits:
            split = build_split(source.train, name, source, config, device) if name == "train" else getattr(data, name)
            for prefix, batches in sets_of(split).items():
                evaluations[f"{name}/{prefix}"] = evaluate_set(task, batches) or Evaluation({}, None)
                batches.close()
    return state["progress"]["step"], evaluations


def read_checkpoint(run: RunFolder, which: str | int | None, read: Callable[[Path], T]) -> T:
    """What `read` makes of a checkpoint. If a live run prunes it meanwhile, `best` or `latest` is looked up again."""
    for _ in range(5):
        path = run.checkpoint(which)
        try:
            content = read(path)
        except (Damaged, OSError, RuntimeError):
            if path.exists():
                raise
        else:
            if path.exists():  # If not, a file that was gone may have been taken for one that never was.
                return content
    raise Mistake(f"{run.path} prunes its checkpoints faster than they can be read; raise checkpoint.keep, or wait.")


def read_checked(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's state, once its files have been found sound."""
    check_files(checkpoint)
    return storage.read(checkpoint)
