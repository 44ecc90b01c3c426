"""`scaffold eval`: score a checkpoint."""

import argparse

from scaffold.files import strict_json
from scaffold.launch.compose import Composer, as_job
from scaffold.reports.summary import run_or_best_job
from scaffold.reports.table import to_table
from scaffold.runs.stored import score


def main(arguments: list[str]) -> int:
    """Score a checkpoint on the validation and test splits, with its run's own config and any overrides."""
    parser = argparse.ArgumentParser("scaffold eval", description=main.__doc__)
    parser.add_argument("folder")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--checkpoint", help="best (the default), latest or a step")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args(arguments)

    run = run_or_best_job(args.folder)
    composer = Composer()
    overrides = composer.start_from(run, args.overrides)
    config = as_job(composer.compose(overrides), run.path)
    scores = score(run, config, composer.own_keys, args.checkpoint)
    rows = [{"result": name, "value": value} for name, value in scores.items()]
    print(strict_json(scores) if args.json else to_table(rows))
    return 0
