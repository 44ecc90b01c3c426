"""Implements `scaffold eval`, which evaluates a checkpoint."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scaffold.base.formats import to_table
from scaffold.base.remote import local_path
from scaffold.building.stored import evaluate_checkpoint
from scaffold.errors import Mistake
from scaffold.files import replacing, strict_json
from scaffold.launch.compose import Composer, enter_job_config, path_override
from scaffold.nested import map_leaves, to_device, to_tensor
from scaffold.reports.opening import open_one_run
from scaffold.training.evaluation import Evaluation
from scaffold.training.results import numbers_in


def main(arguments: list[str]) -> int:
    """Evaluate a checkpoint on the validation and test splits, with its run's own config and any overrides."""
    parser = argparse.ArgumentParser("scaffold eval", description=main.__doc__)
    parser.add_argument("folder")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--checkpoint", help="best (the default), latest or a step")
    parser.add_argument("--split", choices=("train", "val", "test"), help="default: val and test")
    parser.add_argument("--outputs", metavar="FILE", help="save the first split's outputs, for torch.load")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args(arguments)

    outputs_path = None
    if args.outputs:
        outputs_path = local_path(args.outputs, "--outputs")
    splits = ["val", "test"]
    if args.split:
        splits = [args.split]

    with open_one_run(args.folder) as (run, checkpoint_in_path):
        # Compose the config as a resume would, but from this copy of the run even if its mirror is ahead.
        composer = Composer()
        composer.asks_mirrors = False
        composed = composer.compose([*args.overrides, path_override("resume", run.path)])
        config = enter_job_config(composed, run.path)
        checkpoint = args.checkpoint or checkpoint_in_path
        step, evaluations = evaluate_checkpoint(run, config, composer.own_keys, checkpoint, splits)
    if not evaluations:
        raise Mistake(f"The data has no {' or '.join(splits)} split to evaluate.")

    metrics: dict[str, float] = {"step": step}
    for prefix, evaluation in evaluations.items():
        metrics |= numbers_in(evaluation.results, prefix)
    if outputs_path:
        _save_outputs(evaluations, outputs_path)
    if args.json:
        print(strict_json(metrics))
    else:
        print(to_table([{"result": name, "value": value} for name, value in metrics.items()]))
    return 0


def _save_outputs(evaluations: dict[str, Evaluation], path: Path) -> None:
    """Save the outputs that `summarize` got for the first split. A split of several datasets gives a dict by name."""
    first_split = next(iter(evaluations)).partition("/")[0]
    outputs_by_dataset = {}
    for prefix, evaluation in evaluations.items():
        split, _, dataset = prefix.partition("/")
        if split == first_split:
            outputs_by_dataset[dataset.strip("/")] = evaluation.outputs
    if all(outputs is None for outputs in outputs_by_dataset.values()):
        raise Mistake('There is nothing to save: the task\'s `forward` returns no "outputs".')

    content = outputs_by_dataset.get("", outputs_by_dataset)  # A split's only dataset has the empty name.
    content = map_leaves(_to_loadable, content)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary, temporary.open("wb") as file:
            torch.save(content, file)
    except OSError as error:
        raise Mistake(f"Cannot write {path}: {error.strerror}.") from error


def _to_loadable(leaf: Any) -> Any:
    """Convert a value so that `torch.load` can read it anywhere: it rejects NumPy's types, and there may be no GPU."""
    if isinstance(leaf, np.ndarray | np.generic):
        return to_tensor(leaf)
    return to_device(leaf, "cpu")
