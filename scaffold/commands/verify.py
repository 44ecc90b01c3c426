"""Implements `scaffold verify`, which tests whether today's code and packages still give a stored run's results."""

import argparse
import functools
import time
from collections.abc import Iterator
from typing import Any

from scaffold.base.formats import read_record
from scaffold.building.stored import read_whole_checkpoint
from scaffold.checkpoint.upgrade import incomparable_results
from scaffold.checks.fingerprint import RESULTS
from scaffold.commands.divergence import Divergence, Side, look_inside, search_steps
from scaffold.commands.programs import current_program, inspectable_program
from scaffold.commands.rerun import Segment, checkpoint_before, last_known_step, logged_differences
from scaffold.commands.scratch import Scratch, scratch_folder
from scaffold.env import packages
from scaffold.errors import Failure, Mistake, comma_list
from scaffold.folder.checkpoints import NEXT_STEP
from scaffold.folder.code import load_code, package_changes
from scaffold.folder.folder import RunFolder
from scaffold.reports.opening import open_one_run
from scaffold.runs.inspection import Request
from scaffold.state.hashing import hash_of

SECONDS_BETWEEN_COMPARISONS = 5  # of the logs, while all steps are being rerun


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = argparse.ArgumentParser("scaffold verify", description=main.__doc__)
    parser.add_argument("folder", metavar="FOLDER", help="a run, a checkpoint or a sweep, as a path or a URL")
    parser.add_argument("--all", action="store_true", help="rerun every step, and compare all that was logged")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(arguments: list[str]) -> int:
    """Redo the step after each of a run's checkpoints with today's code. Exit with 1 unless it is bitwise identical."""
    args = make_parser().parse_args(arguments)

    with open_one_run(args.folder, "metrics.jsonl") as (run, _), scratch_folder("verify-") as scratch:
        last_step = last_known_step(run)
        if not last_step:
            raise Mistake(f"{run.address} has not done any step.")
        covered: list[int] = []
        found = Divergence()
        for start, segment, fingerprint in [] if args.all else _known_steps(run):
            covered.append(segment.last_step)
            found = _redo(run, start, segment, fingerprint, scratch)
            if found.step is not None:
                break
        steps = f"step(s) {comma_list(map(str, covered), 20)} of {last_step}"
        if not covered:  # Without --all, the first logged step stands in for a known one.
            end = last_step if args.all else min((step for step, _ in run.logged_rows() if step), default=last_step)
            found = _rerun_from_start(run, end, scratch)
            covered = list(range(1, end + 1))
            steps = f"steps 1 to {end} of {last_step}"
        changed_packages = _changed_packages(run)

    if args.json:
        print(found.as_json(covered=covered))
    elif found.step is None:
        print(f"Today's code gives bitwise identical results at {steps}.")
        if len(covered) < last_step:
            print("An edit may act only at other steps, or in the evaluation. --all reruns everything.")
    elif found.what is None:
        cause = f"These packages have changed: {comma_list(changed_packages)}." if changed_packages else ""
        print(f"Step {found.step} differs from the run, but so it does with the recorded code.")
        print(cause or "The data or the machine may have changed, or a kernel is not deterministic.")
    else:
        print(found.describe())
    return 0 if found.step is None else 1


def _known_steps(run: RunFolder) -> Iterator[tuple[int, Segment, dict[str, Any]]]:
    """Yield each checkpoint that has a fingerprint, the launch that took that fingerprint, and the fingerprint."""
    launches = run.status_or_recovered().launches
    for start in run.checkpoints.steps():
        path = run.checkpoints.path(start) / NEXT_STEP
        run.fetch(path)
        fingerprint = read_record(path)
        number = fingerprint.get("launch", 0)
        if not start or number not in range(1, len(launches) + 1) or not fingerprint.keys() >= set(RESULTS):
            continue
        if checkpoint_before(run, start + 1) == start:
            yield start, Segment(number, launches[number - 1], fingerprint.get("step", start + 1)), fingerprint


def _redo(run: RunFolder, start: int, segment: Segment, stored: dict[str, Any], scratch: Scratch) -> Divergence:
    step = segment.last_step
    print(f"Redoing step {step}.", flush=True)
    recorded, current = Side(run, inspectable_program), Side(run, current_program)
    rerun = current.rerun_from(start, scratch)
    rerun.inspect(Request(step, losses=(step, step), fingerprints=True), last=segment)
    answer = rerun.answered_steps().get(step)
    if answer is None:
        raise Mistake(f"Today's script ends before step {step}.")
    if all(answer["fingerprint"][key] == stored[key] for key in set(RESULTS) - incomparable_results(stored)):
        return Divergence()
    return look_inside(recorded, current, start, step, scratch, segment)


def _rerun_from_start(run: RunFolder, end: int, scratch: Scratch) -> Divergence:
    """Compare the logged values and the last checkpoint. The recorded code then shows where a difference begins."""
    print(f"Rerunning steps 1 to {end}.", flush=True)
    recorded, current = Side(run, inspectable_program), Side(run, current_program)
    saved = checkpoint_before(run, end + 1)
    rerun = current.rerun_from(0, scratch)

    @functools.lru_cache(maxsize=1)
    def has_other_loss(_period: int) -> bool:
        return any(each.name.endswith("loss") for each in logged_differences(run, rerun.folders[-1])[0])

    failure = None
    try:
        rerun.inspect(
            Request(end, saves=[saved] if saved else []),
            should_stop=lambda: has_other_loss(int(time.monotonic() / SECONDS_BETWEEN_COMPARISONS)),
        )
    except Failure as error:
        failure = error
    logged, compared = logged_differences(run, rerun.folders[-1])
    is_saved = saved in rerun.folders[-1].checkpoints.steps()
    has_other_state = is_saved and len({_hash_of_weights(each, saved) for each in (run, rerun.folders[-1])}) > 1
    if not logged and not has_other_state:
        if failure is not None:
            raise failure
        if not compared and not is_saved:
            raise Mistake(f"{run.address} has no checkpoint and no logged value to compare with.")
        return Divergence()

    losses = [each.step for each in logged if each.name.endswith("loss")]
    bound = max(min([*losses, end]), 1)
    found = search_steps(recorded, current, 0, bound, scratch)
    if found.step is not None:
        return found
    return _difference_in_log(recorded, rerun.folders[-1], bound, has_other_state, scratch)


def _difference_in_log(
    recorded: Side, today: RunFolder, end: int, has_other_state: bool, scratch: Scratch
) -> Divergence:
    """Both versions of the code do the same steps. Tell an edited metric from one that never repeats, as a timing."""
    again = recorded.rerun_from(0, scratch)
    again.inspect(Request(end))
    unrepeatable = logged_differences(recorded.run, again.folders[-1])[0]
    losses = [each for each in unrepeatable if each.name.endswith("loss")]
    if losses or has_other_state:
        return Divergence(losses[0].step if losses else end, difference=None)
    ignored = {each.name for each in unrepeatable}
    edited = [each for each in logged_differences(recorded.run, today)[0] if each.name not in ignored]
    return Divergence.in_log(edited[0]) if edited else Divergence()


def _hash_of_weights(run: RunFolder, step: int) -> str:
    return hash_of(read_whole_checkpoint(run, step)["task"].get("model"))


def _changed_packages(run: RunFolder) -> list[str]:
    today = "".join(f"{name}=={version}\n" for name, version in packages().items())
    recorded = load_code(run.path / run.status_or_recovered().latest_code)
    return package_changes(recorded, {"packages.txt": today.encode()})
