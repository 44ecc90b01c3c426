"""`scaffold eval`: score a checkpoint."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scaffold.base.formats import to_table
from scaffold.base.remote import local_path
from scaffold.building.stored import score
from scaffold.errors import Mistake
from scaffold.files import replacing, strict_json
from scaffold.launch.compose import Composer, as_job, path_override
from scaffold.nested import map_leaves, to_device, to_tensor
from scaffold.reports.summary import opened_run
from scaffold.training.evaluation import Evaluation, numbers_in


def main(arguments: list[str]) -> int:
    """Score a checkpoint on the validation and test splits, with its run's own config and any overrides."""
    parser = argparse.ArgumentParser("scaffold eval", description=main.__doc__)
    parser.add_argument("folder")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--checkpoint", help="best (the default), latest or a step")
    parser.add_argument("--split", choices=("train", "val", "test"), help="default: val and test")
    parser.add_argument("--outputs", metavar="FILE", help="save the first split's outputs, for torch.load")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args(arguments)

    outputs = args.outputs and local_path(args.outputs, "--outputs")
    splits = [args.split] if args.split else ["val", "test"]
    with opened_run(args.folder) as (run, checkpoint):
        composer = Composer()
        composer.asks_mirrors = False
        config = as_job(composer.compose([*args.overrides, path_override("resume", run.path)]), run.path)
        step, evaluations = score(run, config, composer.own_keys, args.checkpoint or checkpoint, splits)
    if not evaluations:
        raise Mistake(f"The data has no {' or '.join(splits)} split to score.")
    scores: dict[str, float] = {"step": step}
    for prefix, evaluation in evaluations.items():
        scores |= numbers_in(evaluation.results, prefix)
    if outputs:
        _save_outputs(evaluations, outputs)
    rows = [{"result": name, "value": value} for name, value in scores.items()]
    print(strict_json(scores) if args.json else to_table(rows))
    return 0


def _save_outputs(evaluations: dict[str, Evaluation], path: Path) -> None:
    """Save what `summarize` was given for the first split. For a dict of sets, that is a dict by name."""
    split = next(iter(evaluations)).partition("/")[0]
    by_set = {
        prefix.removeprefix(split).strip("/"): evaluation.outputs
        for prefix, evaluation in evaluations.items()
        if prefix.startswith(f"{split}/")
    }
    if all(outputs is None for outputs in by_set.values()):
        raise Mistake('There is nothing to save: the task\'s `forward` returns no "outputs".')
    content = map_leaves(_loadable, by_set.get("", by_set))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary, temporary.open("wb") as file:
            torch.save(content, file)
    except OSError as error:
        raise Mistake(f"Cannot write {path}: {error.strerror}.") from error


def _loadable(leaf: Any) -> Any:
    """`torch.load` refuses NumPy's types, and would need the GPU for a tensor that was saved on one."""
    return to_tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) else to_device(leaf, "cpu")
