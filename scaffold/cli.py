"""The `scaffold` command. Each subcommand imports what it needs, so that looking at runs costs no torch."""

import argparse
import runpy
import sys
from pathlib import Path

from scaffold.errors import Failure, Mistake
from scaffold.files import strict_json, write_text
from scaffold.reports.diff import diff
from scaffold.reports.records import Record, find_runs, to_csv
from scaffold.reports.summary import Summary
from scaffold.reports.table import run_rows, to_table
from scaffold.runs.folder import RunFolder


def main() -> None:
    if sys.argv[1:2] == ["train"]:  # Its arguments are Hydra's.
        from scaffold.env import project_folder

        del sys.argv[1]
        runpy.run_path(str(project_folder() / "train.py"), run_name="__main__")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # Not every console has every letter.
    args, more = _parser().parse_known_args()
    if more and (args.handler is not _eval or any(each.startswith("-") for each in more)):
        _parser().error(f"unrecognized arguments: {' '.join(more)}")
    args.more = more  # argparse stops collecting overrides at the first option
    try:
        sys.exit(args.handler(args))
    except (Mistake, Failure) as error:
        print(error, file=sys.stderr)
        sys.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("scaffold", description="Train, and look at what was trained.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("train", help="what `python train.py` does")

    runs = commands.add_parser("runs", help="a table of runs")
    runs.add_argument("folders", nargs="*", type=Path, default=[Path("outputs")], metavar="FOLDER")
    runs.add_argument("--sort", metavar="COLUMN")
    runs.add_argument("--descending", action="store_true")
    formats = runs.add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true")
    formats.add_argument("--json", action="store_true")
    runs.set_defaults(handler=_runs)

    compare = commands.add_parser("diff", help="how two runs differ in config, code, packages and results")
    compare.add_argument("folders", nargs=2, metavar="FOLDER")
    compare.set_defaults(handler=lambda args: print(diff(*map(_run_or_winner, args.folders))))

    report = commands.add_parser("report", help="an HTML page on a sweep or a run")
    report.add_argument("folder", type=Path)
    report.add_argument("-o", "--output", type=Path, help="default: FOLDER/report.html")
    report.set_defaults(handler=_report)

    score = commands.add_parser("eval", help="score a checkpoint with its run's own config")
    score.add_argument("folder")
    score.add_argument("overrides", nargs="*")
    score.add_argument("--checkpoint", help="best (the default), latest or a step")
    score.add_argument("--json", action="store_true")
    score.set_defaults(handler=_eval)

    again = commands.add_parser("reproduce", help="rerun from the recorded code, and compare the bits")
    again.add_argument("folder")
    again.set_defaults(handler=_reproduce)
    return parser


def _found(folders: list[Path]) -> list[Record]:
    for folder in folders:
        if not folder.is_dir():
            raise Mistake(f"There is no folder {folder}.")
    return find_runs(folders)


def _runs(args: argparse.Namespace) -> None:
    rows = run_rows(_found(args.folders), args.sort, args.descending)
    if args.csv:
        sys.stdout.buffer.write(to_csv(rows).encode())
    else:
        print(strict_json(rows, indent=1) if args.json else to_table(rows) if rows else "No runs.")


def _report(args: argparse.Namespace) -> None:
    try:
        from scaffold.reports.page import page
    except ModuleNotFoundError as error:
        raise Mistake('A report needs an extra; install it with: pip install ".[report]"') from error
    if not (records := _found([args.folder])):
        raise Mistake(f"There are no runs in {args.folder}.")
    output = args.output or args.folder / "report.html"
    output.parent.mkdir(parents=True, exist_ok=True)
    write_text(output, page(args.folder, records))
    print(output)


def _run_or_winner(path: str) -> RunFolder:
    """Given a sweep, the tools that take one run take its best."""
    folder = RunFolder(Path(path))
    winner = Summary(folder.path).winner() if folder.holds_sweep() else None
    if winner:
        print(f"The sweep's best job is {winner.folder.path}", file=sys.stderr)
    return RunFolder.existing(winner.folder.path if winner else path)


def _eval(args: argparse.Namespace) -> None:
    from scaffold.launch.compose import stored_config
    from scaffold.runs.stored import score

    run = _run_or_winner(args.folder)
    scores = score(run, stored_config(run, args.overrides + args.more), args.checkpoint)
    print(strict_json(scores) if args.json else to_table([{"result": k, "value": v} for k, v in scores.items()]))


def _reproduce(args: argparse.Namespace) -> int:
    from scaffold.launch.reproduce import reproduce

    same, report = reproduce(_run_or_winner(args.folder))
    print(report)
    return 0 if same else 1
