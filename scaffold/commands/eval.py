"""Implements `scaffold eval`, which evaluates a checkpoint."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scaffold.base.formats import to_table
from scaffold.base.remote import local_path
from scaffold.building.stored import evaluate_splits
from scaffold.commands.columns import as_columns, write_columns
from scaffold.commands.settings import Settings
from scaffold.errors import Mistake
from scaffold.files import replacing, strict_json
from scaffold.nested import map_leaves, to_device, to_tensor
from scaffold.reports.opening import open_one_run
from scaffold.training.evaluation import Evaluation
from scaffold.training.results import numbers_in

OTHER_FORMATS = (".json", ".jsonl", ".npy", ".npz", ".parquet", ".safetensors", ".tsv", ".txt", ".xlsx")


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = argparse.ArgumentParser("scaffold eval", description=main.__doc__)
    parser.add_argument("folder", metavar="FOLDER", help="a run, a checkpoint or a sweep, as a path or a URL")
    parser.add_argument(
        "overrides", nargs="*", metavar="OVERRIDE", help="a config value to change, such as batch.eval=64"
    )
    parser.add_argument("--checkpoint", help="best (the default), latest or a step")
    parser.add_argument("--split", choices=("train", "val", "test"), help="default: val and test")
    parser.add_argument("--outputs", metavar="FILE", help="save the first split's outputs, as .pt or .csv")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(arguments: list[str]) -> int:
    """Evaluate a checkpoint on the validation and test splits, with its run's own config and any overrides."""
    args = make_parser().parse_intermixed_args(arguments)

    outputs_path = None
    if args.outputs:
        outputs_path = local_path(args.outputs, "--outputs")
        if outputs_path.suffix.lower() in OTHER_FORMATS:
            raise Mistake(f"--outputs writes a .csv file or a torch file, such as .pt, but not {outputs_path.suffix}.")
    splits = ["val", "test"]
    if args.split:
        splits = [args.split]

    with open_one_run(args.folder, takes_best_fold=False) as (run, checkpoint_in_path):
        settings = Settings.of(run, args.overrides)
        with settings.restored(args.checkpoint or checkpoint_in_path, splits) as stored:
            evaluations = evaluate_splits(stored, splits)
    if not evaluations:
        raise Mistake(f"The data has no {' or '.join(splits)} split to evaluate.")

    metrics: dict[str, float] = {} if settings.weights else {"step": stored.step}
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
    if path.suffix.lower() == ".csv":
        if "" not in outputs_by_dataset:
            raise Mistake("The split has several datasets, whose outputs do not fit one CSV file. Name a .pt file.")
        write_columns([as_columns(content, None, "outputs")], path)
        return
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
