"""`scaffold reproduce`: rerun a stored run from its recorded code, in a scratch folder, and compare the bits."""

import argparse
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from omegaconf import OmegaConf

from scaffold.base.formats import read_record
from scaffold.base.imports import is_installed
from scaffold.building.pretrained import found_weights, hash_of_weights
from scaffold.building.stored import read_checked, read_checkpoint
from scaffold.checkpoint.format import read_state
from scaffold.commands.scratch import Scratch, scratch_folder
from scaffold.config.resolve import escaped
from scaffold.env import git, source_folder
from scaffold.errors import Failure, Mistake
from scaffold.folder.folder import LEFT_OUT, RunFolder, load_code, package_changes
from scaffold.folder.status import Launch
from scaffold.launch.compose import path_override
from scaffold.nested.tree import format_path, leaves
from scaffold.records.library import requirement, version_in
from scaffold.records.recorder import repository_root
from scaffold.reports.summary import opened_run
from scaffold.runs.loop import EXIT_PAUSED

MACHINE_ROWS = ("Platform", "Python", "CPU", "GPU", "CUDA", "cuDNN", "Threads", "ATEN")  # of env.txt


class Segment(NamedTuple):
    """Steps that one launch did, and that no later launch did again."""

    number: int  # of the launch, from 1
    launch: Launch
    last_step: int


def main(arguments: list[str]) -> int:
    """Rerun a run up to its newest checkpoint, from its recorded code. The exit status is 1 if any bit differs."""
    parser = argparse.ArgumentParser("scaffold reproduce", description=main.__doc__)
    parser.add_argument("folder")
    with opened_run(parser.parse_args(arguments).folder, "env.txt", "metrics.jsonl") as (run, checkpoint):
        return _reproduce(run, checkpoint or "latest")


def _reproduce(run: RunFolder, checkpoint: str) -> int:
    expected = read_checkpoint(run, checkpoint, read_checked)  # now, because a run that is still going may prune it
    last_step = expected["progress"]["step"]
    segments = _segments(run.status_or_recovered().launches, last_step)
    if not segments:
        raise Mistake(f"{run.path / 'status.json'} has no launch that saved step {last_step}.")
    _check_initial_weights(run)
    pins = {read_record(run.path / segment.launch.code / "source.json").get("library") for segment in segments}
    others = [pin for pin in pins if pin and version_in(pin) != version_in(requirement())]
    other_libraries = [f"the library: {pin} -> {requirement()}" for pin in sorted(others)]
    for line in other_libraries:
        print(f"Changed since then, {line}")
    with scratch_folder("reproduce-") as scratch:
        rerun = _rerun(run, segments, scratch)
        difference = _first_logged_difference(run, rerun) or _state_difference(expected["task"], last_step, rerun)
        if difference is None:
            print(f"bit-identical: the weights, optimizer state and logged values, through step {last_step}.")
            return 0
        print(f"{difference}\nDrift in the environment:")
        for line in other_libraries + _environment_drift(run, rerun) or ["none found"]:
            print(f"  {line}")
    return 1


def _check_initial_weights(run: RunFolder) -> None:
    if initial := run.status_or_recovered().initial:
        with suppress(Mistake), found_weights(initial["loaded"]) as weights:
            if hash_of_weights(weights) == initial["digest"]:
                return
        raise Mistake(f"The run began from {initial['loaded']}, by init_from, and those weights are no longer there.")


def _segments(launches: list[Launch], last_step: int) -> list[Segment]:
    """The segments that lead to `last_step`, in order. They are found from the last launch backwards."""
    segments = []
    for number, launch in reversed(list(enumerate(launches, 1))):
        if launch.step < last_step:
            segments.append(Segment(number, launch, last_step))
            last_step = launch.step
    return segments[::-1]


def _rerun(run: RunFolder, segments: list[Segment], scratch: Scratch) -> RunFolder:
    """Rerun each segment. Where the run branched off from a parent, so does the rerun, into a new folder."""
    reruns: dict[Any, RunFolder] = {}  # by the value that `branch_from` had
    for segment in segments:
        print(
            f"Rerunning steps {segment.launch.step + 1} to {segment.last_step}, as in launch {segment.number}.",
            flush=True,
        )
        run.whole_config(segment.number)
        # The recorded code may be older than the schema, so it gets its config as stored, with no newer key added.
        config = read_record(run.launch(segment.number) / "config.yaml")
        rerun = reruns.setdefault(config.get("branch_from"), RunFolder(scratch.path / f"run{len(reruns)}"))
        rerun.path.mkdir(exist_ok=True)
        if initial := run.status_or_recovered().initial:
            config["init_from"] = escaped(initial["loaded"])
        if len(reruns) > 1:
            config["branch_from"] = str(list(reruns.values())[-2].path)
        _rerun_segment(run, segment, config, rerun, scratch)
    return rerun


def _rerun_segment(
    run: RunFolder, segment: Segment, config: dict[str, Any], rerun: RunFolder, scratch: Scratch
) -> None:
    code_folder = run.path / segment.launch.code
    source = read_record(code_folder / "source.json")
    if not all(isinstance(source.get(name), str) for name in ("cwd", "project")):
        raise Mistake(f"{code_folder / 'source.json'} is missing or damaged.")
    tree = scratch.path / f"code{segment.number}"
    _rebuild_code(code_folder, source, tree, scratch)

    def in_tree(path: str) -> Path:
        """A path of the recorded repository, moved into the rebuilt one if that has it."""
        original = Path(os.path.abspath(path))  # noqa: PTH100  # `resolve` would follow links
        if not original.is_relative_to(source["root"]):
            return original
        moved = tree / original.relative_to(source["root"])
        return moved if moved.exists() else original

    config["distributed"]["nproc"] = segment.launch.processes
    config["threads"] = segment.launch.threads
    config["writers"] = {"local": {"_target_": "scaffold.writers.LocalWriter"}}  # No tracker hears of the rerun.
    if config.get("mirror"):
        config["mirror"] = None
    OmegaConf.save(config, rerun.path / "config.yaml")
    if rerun.status().is_written:  # The segment before may have finished the run, which this one then lengthens.
        rerun.write_status(rerun.status().replace(status="interrupted"))

    project = in_tree(source["project"])
    script = in_tree(source.get("script") or str(project / "train.py"))
    if (tree / "outside" / script.name).exists():
        script = tree / "outside" / script.name
    is_clone = project.name != "scaffold" or (project / "pyproject.toml").exists()
    program = [str(script)] if is_clone or script.parent != project else ["-P", "-m", "scaffold", "train"]
    # As in the run, installed packages win over the folders that `_target_`s may name. Modules that git ignores
    # are only in the original folders, which come last.
    first = [*([source["project"]] if is_clone else []), str(tree / "outside")]
    first += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    last = run.status_or_recovered().import_paths
    search_path = [*map(in_tree, first), *filter(is_installed, sys.path), *map(in_tree, last), *first, *last]
    overrides = [path_override("resume", rerun.path), f"stop_at={segment.last_step}"]
    if run.status().chdir:
        overrides.append("hydra.job.chdir=true")
    done = scratch.run(
        [sys.executable, *program, *overrides],
        cwd=Path(source["cwd"]) if Path(source["cwd"]).is_dir() else None,  # Relative data paths lead from there.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, search_path))},
    )
    if done.returncode not in (0, EXIT_PAUSED):
        raise Failure(f"The rerun failed:\n{done.stderr.strip()}")


def _rebuild_code(code_folder: Path, source: dict[str, Any], tree: Path, scratch: Scratch) -> None:
    """Put the recorded commit, diff and untracked files into `tree`. The repository itself is only read."""
    if "root" not in source:
        raise Mistake("This run was not made in a git repository, so its code was not recorded.")
    tree.mkdir()
    if source.get("commit"):
        commands = [
            ("clone", "--shared", "--no-checkout", str(_repository_with_commit(source)), "."),
            ("checkout", "--detach", source["commit"]),
        ]
        if (code_folder / "diff.patch").stat().st_size:
            commands.append(("apply", "--whitespace=nowarn", str(code_folder / "diff.patch")))
        for command in commands:
            if scratch.run(["git", *command], cwd=tree).returncode:
                raise Failure(f"Could not rebuild the code from source.json and diff.patch in {code_folder}.")
    for name, destination in (("untracked", tree), ("outside", tree / "outside")):
        if (code_folder / name).exists():
            shutil.copytree(code_folder / name, destination, dirs_exist_ok=True)
    for name, reason in read_record(code_folder / LEFT_OUT).items():
        today = Path(source["root"], name)
        if today.is_file() and not Path(name).is_absolute() and ".." not in Path(name).parts:
            print(f"{name} was not recorded, since it {reason}; today's file is used.")
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(today, tree / name)


def _repository_with_commit(source: dict[str, Any]) -> Path:
    for folder in (Path(source["root"]), source_folder(), Path.cwd()):
        root = repository_root(folder)
        if root is not None and git(root, "cat-file", "-e", source["commit"]) is not None:
            return root
    origin = source.get("remote") or "its author"
    raise Mistake(f"Commit {source['commit']} is not in this repository; fetch it from {origin}.")


def _first_logged_difference(run: RunFolder, rerun: RunFolder) -> str | None:
    then = run.curves()
    now = rerun.curves()
    differing = [
        (step, name)
        for name in then.keys() & now.keys()
        for step in then[name].keys() & now[name].keys()
        if then[name][step] != now[name][step] and not name.startswith("perf/")
    ]
    if not differing:
        return None
    step, name = min(differing)
    return f"Differs first at step {step}: {name} was {then[name][step]} and is now {now[name][step]}."


def _state_difference(expected: dict[str, Any], last_step: int, rerun: RunFolder) -> str | None:
    reached = rerun.checkpoints.steps()[-1]
    if reached != last_step:
        return f"Differs at step {reached}, where the rerun stopped early."
    found = leaves(read_state(rerun.checkpoint(last_step))["task"])
    for path, value in leaves(expected).items():
        if isinstance(value, torch.Tensor) and not (path in found and torch.equal(value, found[path])):
            return f"Differs by step {last_step}, in {format_path('task', path)}; the logged values agree."
    return None


def _environment_drift(run: RunFolder, rerun: RunFolder) -> list[str]:
    then = _machine_rows(run)
    now = _machine_rows(rerun)
    lines = package_changes(load_code(run.path / "code"), load_code(rerun.path / "code"))
    if run.config()["init_from"] is not None and not run.status_or_recovered().initial:
        lines.append("perhaps the weights of init_from, which the run's release did not record")
    lines += [f"was {row}" for row in sorted(then - now)]
    lines += [f"now {row}" for row in sorted(now - then)]
    return lines


def _machine_rows(run: RunFolder) -> set[str]:
    rows = (run.path / "env.txt").read_text(encoding="utf-8", errors="replace").splitlines()
    return {" ".join(row.split()) for row in rows if row.startswith(MACHINE_ROWS)}
