"""Implements `scaffold replay`, which computes a past step again and shows what happened in it.

A first rerun does the steps exactly as the run did, finds the worst of them, and compares the logged metrics. A second
one starts from a checkpoint of the first, and looks inside that one step, which may change how compiled code rounds.
"""

import argparse
import json
import math
import re
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

from scaffold.base.formats import cell, to_table
from scaffold.base.remote import local_path
from scaffold.checks.step_report import badness
from scaffold.commands.programs import inspectable_program
from scaffold.commands.rerun import Rerun, checkpoint_before, last_known_step, logged_differences
from scaffold.commands.scratch import Scratch, scratch_folder
from scaffold.errors import Failure, Mistake
from scaffold.files import strict_json
from scaffold.folder.folder import RunFolder
from scaffold.reports.opening import open_one_run
from scaffold.runs.inspection import BATCH, REPORT, Request

SAMPLES_SHOWN = 10
MOST_SAVES = 10  # within a range, so that the second rerun is at most that share of it
FEWEST_STEPS_BETWEEN_SAVES = 20
NONFINITE = {
    "input": "The first value that is not finite is in the input.",
    "weights": "The weights of {} were not finite before this step, so replay an earlier one.",
    "output": "The first value that is not finite is in the output of {}.",
    "loss": "The first value that is not finite is the loss.",
    "gradient": "The loss is finite. The first value that is not finite is in the gradient of {}.",
}


class _Worst(NamedTuple):
    """What the first rerun has found."""

    step: int
    loss: float | None
    matches_log: bool | None  # None if there was nothing to compare
    verdict: str  # a sentence on that
    start: tuple[RunFolder, int]  # the nearest checkpoint before the step


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = argparse.ArgumentParser("scaffold replay", description=main.__doc__)
    parser.add_argument("folder", metavar="FOLDER", help="a run, a checkpoint or a sweep, as a path or a URL")
    parser.add_argument("--step", required=True, metavar="N|A:B", help="a step, or a range in which to find the worst")
    parser.add_argument("--pdb", action="store_true", help="start the debugger before the step")
    parser.add_argument("--save", metavar="DIR", help="write the step's batch, and the run as it was before the step")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(arguments: list[str]) -> int:
    """Compute a past step again with the run's recorded code, and show its samples and its modules."""
    args = make_parser().parse_args(arguments)
    save_folder = _new_folder(args.save) if args.save else None

    with open_one_run(args.folder, "metrics.jsonl") as (run, _), scratch_folder("replay-") as scratch:
        first, last = _parse_steps(args.step, run)
        worst = _find_worst(run, first, last, scratch)
        print(worst.verdict, flush=True)
        rerun = Rerun(run, scratch, inspectable_program)
        rerun.start_from(*worst.start)
        request = Request(worst.step, look_inside="report", debugs=args.pdb)
        if save_folder:
            request.keeps_batch = True
            request.saves = [worst.step - 1]
        try:
            rerun.inspect(request)
        except Failure:
            if not args.pdb:
                raise
            return 0  # The person has seen the error, or has left the debugger.
        finally:
            if save_folder and (rerun.answers / BATCH).exists():
                _save(rerun, worst.step, save_folder)
        if not (rerun.answers / REPORT).exists():
            raise Mistake(f"The script ended before step {worst.step}.")
        report = json.loads((rerun.answers / REPORT).read_text())

    if args.json:
        shown = {name: report[name] for name in ("samples", "modules", "first_nonfinite")}
        print(strict_json({"step": worst.step, "loss": worst.loss, "matches_log": worst.matches_log, **shown}))
    else:
        print(_describe(worst, report, is_range=first < last))
    return 0


def _parse_steps(text: str, run: RunFolder) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,13})\s*(?::\s*(\d{1,13})\s*)?", text)
    if not match:
        raise Mistake(f"--step {text}: give a step such as 120, or a range such as 111:120.")
    first, last = int(match[1]), int(match[2] or match[1])
    status = run.status_or_recovered()
    done = last_known_step(run)
    if status.status not in ("finished", "interrupted"):  # Its last steps are not recorded.
        done = max(done, status.steps)
    if not status.launches or not done:
        raise Mistake(f"{run.address} has not done any step.")
    if not 1 <= first <= last <= done:
        raise Mistake(f"--step {text}: the steps of {run.address} go from 1 to {done}.")
    return first, last


def _find_worst(run: RunFolder, first: int, last: int, scratch: Scratch) -> _Worst:
    """Rerun the steps, and go on to the next logged one, whose mean they are part of."""
    start = checkpoint_before(run, first)
    logged = [step for step, values in run.logged_rows() if any(name.startswith("train/") for name in values)]
    end = min((step for step in logged if step >= last), default=last)
    origin = f"the checkpoint of step {start}" if start else "the start"
    print(f"Replaying {end - start} step(s), from {origin} to step {end}.", flush=True)

    between_saves = max(FEWEST_STEPS_BETWEEN_SAVES, math.ceil((last - first) / MOST_SAVES))
    saves = [step for step in range(first - 1, last, between_saves) if step > start]
    rerun = Rerun(run, scratch, inspectable_program)
    rerun.start_from(run, start)
    failure = None
    try:
        rerun.inspect(Request(end, losses=(first, last), saves=saves))
    except Failure as error:
        failure = error
    losses = {step: line["loss"] for step, line in rerun.answered_steps().items()}
    if failure is not None and first <= rerun.latest_step() <= last:
        losses.setdefault(rerun.latest_step(), math.nan)  # That step has raised the error.
    if not losses:
        raise failure or Mistake(f"The script ended before step {first}.")
    step = max(losses, key=lambda step: badness(losses[step]))

    starts = [(run, start)]
    starts += [(folder, saved) for folder in rerun.folders for saved in folder.checkpoints.steps() if saved < step]
    return _Worst(
        step, losses[step], *_compare_logs(rerun, failure, end in logged), max(starts, key=lambda pair: pair[1])
    )


def _compare_logs(rerun: Rerun, failure: Failure | None, has_logged_end: bool) -> tuple[bool | None, str]:
    differences, compared = logged_differences(rerun.run, rerun.folders[-1])
    if differences:
        step, name, then, now = differences[0]
        return False, (
            f"The replay does not match the run: at step {step}, {name} was {then} and is now {now}. "
            "The data, a package or the machine may have changed, or a kernel is not deterministic."
        )
    if failure is not None and has_logged_end:
        return False, (
            "The replay does not match the run: it fails in steps that the run has completed. "
            "The data, a package or the machine may have changed."
        )
    if compared:
        return True, f"The replay matches the run in all {compared} logged values on the way."
    error = rerun.run.status_or_recovered().error.partition(" To find")[0]
    if error and error in str(failure):
        return True, "The replay ends with the same error as the run."
    return None, "The run has logged nothing for these steps, so the replay cannot be compared with it."


def _describe(worst: _Worst, report: dict[str, Any], is_range: bool) -> str:
    heading = f"Step {worst.step} is the worst" if is_range else f"Step {worst.step}"
    lines = ["", f"{heading}: its loss is {cell(worst.loss) or 'unknown'}."]
    if worst.loss is None:
        lines.append("It has computed no loss, as happens in a step that skip_steps lists.")
    if report["nonfinite_in"]:
        lines.append(NONFINITE[report["nonfinite_in"]].format(report["first_nonfinite"] or "the model"))

    samples = report["samples"]
    lines += ["", to_table(samples[:SAMPLES_SHOWN])]
    if len(samples) > SAMPLES_SHOWN:
        lines.append(f"and {len(samples) - SAMPLES_SHOWN} more samples, which --json lists")
    if report["is_per_micro_batch"]:
        lines.append("The task cannot compute one sample alone, so each has the loss of its micro-batch.")
    lines += ["", to_table([{"module": name, **row} for name, row in report["groups"].items()])]
    return "\n".join(lines)


def _new_folder(text: str) -> Path:
    folder = local_path(text, "--save")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Mistake(f"--save {text}: that is not an empty folder. Choose a new one.")
    return folder


def _save(rerun: Rerun, step: int, target: Path) -> None:
    """Write the copy of the run, with only the checkpoint before the step, and the step's batch."""
    copy = rerun.folders[-1]
    for saved in copy.checkpoints.steps():
        if saved != step - 1:
            copy.checkpoints.delete(saved)
    copy.checkpoints.update_links(step - 1, None)
    copy.write_status(copy.status().replace(status="interrupted", step=step - 1, saved=step - 1, best={}))
    shutil.copytree(copy.path, target, symlinks=True, dirs_exist_ok=True)
    shutil.copyfile(rerun.answers / BATCH, target / BATCH)
    print(f"Wrote {target / BATCH} and {RunFolder(target).checkpoints.path(step - 1)}", file=sys.stderr)
