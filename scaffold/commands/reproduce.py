"""Implements `scaffold reproduce`, which reruns a stored run from its recorded code and compares it bitwise."""

import argparse
from typing import Any

import torch

from scaffold.base.formats import read_record
from scaffold.base.pinning import Pin
from scaffold.building.stored import read_whole_checkpoint
from scaffold.checkpoint.format import read_state
from scaffold.commands.programs import project_of, recorded_program
from scaffold.commands.rerun import Rerun, Segment, logged_differences, segments_to
from scaffold.commands.scratch import scratch_folder
from scaffold.errors import comma_list, one_line
from scaffold.folder.code import SOURCE, edited_files, hashes_of, load_code, package_changes
from scaffold.folder.folder import RunFolder
from scaffold.folder.upgrade import has_unrecorded_initial_weights
from scaffold.nested.tree import format_path, leaves
from scaffold.records.library import requirement, version_in
from scaffold.records.sources import current_hashes
from scaffold.reports.opening import open_one_run

# the rows of env.txt to compare
MACHINE_ROWS = ("Platform", "Python", "CPU", "GPU", "CUDA", "cuDNN", "Threads", "ATEN")


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = argparse.ArgumentParser("scaffold reproduce", description=main.__doc__)
    parser.add_argument("folder", metavar="FOLDER", help="a run, a checkpoint or a sweep, as a path or a URL")
    return parser


def main(arguments: list[str]) -> int:
    """Rerun a run up to its newest checkpoint, from its recorded code. Exit with 1 unless it is bitwise identical."""
    args = make_parser().parse_args(arguments)
    with open_one_run(args.folder, "env.txt", "metrics.jsonl") as (run, checkpoint_in_path):
        return _reproduce(run, checkpoint_in_path or "latest")


def _reproduce(run: RunFolder, checkpoint: str) -> int:
    expected = read_whole_checkpoint(run, checkpoint)  # Read it now, because a live run may prune it during the rerun.
    last_step = expected["progress"]["step"]
    segments = segments_to(run, last_step)
    library_changes = _library_changes(run, segments)
    for line in library_changes:
        print(f"Changed since then, {line}")

    with scratch_folder("reproduce-") as scratch:
        copy = Rerun(run, scratch, recorded_program)
        for segment in segments:
            first_step = segment.launch.step + 1
            print(f"Rerunning steps {first_step} to {segment.last_step}, as in launch {segment.number}.", flush=True)
            copy.run_segment(segment)
        rerun = copy.folders[-1]
        _say_if_working_tree_differs(run, segments[-1])
        difference = _first_logged_difference(run, rerun)
        if difference is None:
            difference = _state_difference(expected["task"], last_step, rerun)
        if difference is None:
            print(f"bit-identical: the weights, optimizer state and logged values, through step {last_step}.")
            return 0
        print(f"{difference}\nDrift in the environment:")
        drift = library_changes + _environment_drift(run, rerun)
        for line in drift or ["none found"]:
            print(f"  {line}")
    return 1


def _say_if_working_tree_differs(run: RunFolder, segment: Segment) -> None:
    code_folder = run.path / segment.launch.code
    recorded = hashes_of(load_code(code_folder))
    edited = edited_files(recorded, current_hashes(Pin(str(project_of(code_folder))), recorded))
    if edited:
        print(f"That was the recorded code. The working tree differs from it in {comma_list(edited)}.")
        print("`scaffold verify` tests whether today's code gives the same result.")


def _library_changes(run: RunFolder, segments: list[Segment]) -> list[str]:
    """Return a line for each version of the installed library that the run used, other than the current one."""
    other_versions = set()
    for segment in segments:
        recorded = read_record(run.path / segment.launch.code / SOURCE).get("library")
        if recorded and version_in(recorded) != version_in(requirement()):
            other_versions.add(recorded)
    return [f"the library: {recorded} -> {requirement()}" for recorded in sorted(other_versions)]


def _first_logged_difference(run: RunFolder, rerun: RunFolder) -> str | None:
    """Describe the earliest logged value that differs, ignoring timings. Return None if all agree."""
    differences, _ = logged_differences(run, rerun)
    if not differences:
        return None
    step, name, then, now = differences[0]
    return f"Differs first at step {step}: {name} was {then} and is now {now}."


def _state_difference(expected: dict[str, Any], last_step: int, rerun: RunFolder) -> str | None:
    """Describe the first tensor of the task's state that differs in the rerun. Return None if all agree."""
    reached = rerun.checkpoints.steps()[-1]
    if reached != last_step:
        return f"Differs at step {reached}, where the rerun stopped early."
    state = read_state(rerun.checkpoint(last_step))
    found = leaves(state["task"])
    for path, value in leaves(expected).items():
        if not isinstance(value, torch.Tensor):
            continue
        if path not in found or not torch.equal(value, found[path]):
            return f"Differs by step {last_step}, in {format_path('task', path)}; the logged values agree."
    return None


def _environment_drift(run: RunFolder, rerun: RunFolder) -> list[str]:
    """Return the differences in packages and hardware that may explain why the rerun differs."""
    lines = package_changes(load_code(run.path / "code"), load_code(rerun.path / "code"))
    if has_unrecorded_initial_weights(run):
        lines.append("perhaps the weights of init_from, which the run did not record")
    then = _machine_rows(run)
    now = _machine_rows(rerun)
    lines += [f"was {row}" for row in sorted(then - now)]
    lines += [f"now {row}" for row in sorted(now - then)]
    return lines


def _machine_rows(run: RunFolder) -> set[str]:
    text = (run.path / "env.txt").read_text(encoding="utf-8", errors="replace")
    return {one_line(row) for row in text.splitlines() if row.startswith(MACHINE_ROWS)}
