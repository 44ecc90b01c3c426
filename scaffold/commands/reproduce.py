"""Implements `scaffold reproduce`, which reruns a stored run from its recorded code and compares it bitwise."""

import argparse
import os
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from omegaconf import OmegaConf

from scaffold.base.formats import read_record
from scaffold.base.imports import is_installed
from scaffold.building.pretrained import hash_of_weights, open_weights
from scaffold.building.stored import read_whole_checkpoint
from scaffold.checkpoint.format import read_state
from scaffold.commands.scratch import Scratch, scratch_folder
from scaffold.config.resolve import escaped
from scaffold.env import git, source_folder
from scaffold.errors import Failure, Mistake, one_line
from scaffold.folder.folder import LEFT_OUT, RunFolder, load_code, package_changes
from scaffold.folder.status import Launch
from scaffold.folder.upgrade import has_unrecorded_initial_weights
from scaffold.launch.compose import path_override
from scaffold.nested.tree import format_path, leaves
from scaffold.records.code import repository_root
from scaffold.records.library import requirement, version_in
from scaffold.reports.opening import open_one_run
from scaffold.runs.stopping import EXIT_PAUSED

# the rows of env.txt to compare
MACHINE_ROWS = ("Platform", "Python", "CPU", "GPU", "CUDA", "cuDNN", "Threads", "ATEN")


class Segment(NamedTuple):
    """Describes the steps that one launch did, and that no later launch did again."""

    number: int  # of the launch, counted from 1
    launch: Launch
    last_step: int


class RebuiltCode(NamedTuple):
    """Describes a scratch copy of the code that a launch ran."""

    tree: Path  # the root of the rebuilt repository
    source: dict[str, Any]  # the launch's `source.json`, which has the original paths

    def locate(self, path: str) -> Path:
        """Return the rebuilt copy of a path in the original repository, or the path itself if there is no copy."""
        original = Path(os.path.abspath(path))  # noqa: PTH100  # `resolve` would follow links.
        if not original.is_relative_to(self.source["root"]):
            return original
        copy = self.tree / original.relative_to(self.source["root"])
        if copy.exists():
            return copy
        return original

    @property
    def is_clone(self) -> bool:
        """Return whether the project is a folder of the user's, and not the installed `scaffold` package."""
        project = self.locate(self.source["project"])
        return project.name != "scaffold" or (project / "pyproject.toml").exists()

    def python_arguments(self) -> list[str]:
        """Return the arguments with which Python starts the launch's training script."""
        project = self.locate(self.source["project"])
        script = self.locate(self.source.get("script") or str(project / "train.py"))
        copy_from_outside_git = self.tree / "outside" / script.name
        if copy_from_outside_git.exists():
            script = copy_from_outside_git
        if not self.is_clone and script.parent == project:
            return ["-P", "-m", "scaffold", "train"]
        return [str(script)]

    def python_path(self, import_paths: list[str]) -> str:
        """Return the rerun's PYTHONPATH. `import_paths` are the folders in which the run's `_target_`s may lie."""
        first = []
        if self.is_clone:
            first.append(self.source["project"])
        first.append(str(self.tree / "outside"))
        first += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))

        # As in the run, installed packages take precedence over `import_paths`.
        folders: list[Path | str] = []
        folders += map(self.locate, first)
        folders += [folder for folder in sys.path if is_installed(folder)]
        folders += map(self.locate, import_paths)
        # Modules that git ignores exist only in the original folders, so those come last.
        folders += first + import_paths
        return os.pathsep.join(map(str, folders))


def main(arguments: list[str]) -> int:
    """Rerun a run up to its newest checkpoint, from its recorded code. Exit with 1 unless it is bitwise identical."""
    parser = argparse.ArgumentParser("scaffold reproduce", description=main.__doc__)
    parser.add_argument("folder")
    args = parser.parse_args(arguments)
    with open_one_run(args.folder, "env.txt", "metrics.jsonl") as (run, checkpoint_in_path):
        return _reproduce(run, checkpoint_in_path or "latest")


def _reproduce(run: RunFolder, checkpoint: str) -> int:
    expected = read_whole_checkpoint(run, checkpoint)  # Read it now, because a live run may prune it during the rerun.
    last_step = expected["progress"]["step"]
    segments = _segments(run.status_or_recovered().launches, last_step)
    if not segments:
        raise Mistake(f"{run.path / 'status.json'} has no launch that saved step {last_step}.")
    _check_initial_weights(run)
    library_changes = _library_changes(run, segments)
    for line in library_changes:
        print(f"Changed since then, {line}")

    with scratch_folder("reproduce-") as scratch:
        rerun = _rerun(run, segments, scratch)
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


def _segments(launches: list[Launch], last_step: int) -> list[Segment]:
    """Return the segments that lead to `last_step`, in order. They are found from the last launch backwards."""
    segments = []
    for number in range(len(launches), 0, -1):
        launch = launches[number - 1]
        if launch.step < last_step:
            segments.append(Segment(number, launch, last_step))
            last_step = launch.step
    segments.reverse()
    return segments


def _check_initial_weights(run: RunFolder) -> None:
    """Raise a Mistake if the weights that the run loaded by `init_from` are gone, or have changed."""
    initial = run.status_or_recovered().initial
    if not initial:
        return
    try:
        with open_weights(initial["loaded"]) as weights:
            is_unchanged = hash_of_weights(weights) == initial["digest"]
    except Mistake:
        is_unchanged = False
    if not is_unchanged:
        raise Mistake(f"The run began from {initial['loaded']}, by init_from, and those weights are no longer there.")


def _library_changes(run: RunFolder, segments: list[Segment]) -> list[str]:
    """Return a line for each version of the installed library that the run used, other than the current one."""
    other_versions = set()
    for segment in segments:
        recorded = read_record(run.path / segment.launch.code / "source.json").get("library")
        if recorded and version_in(recorded) != version_in(requirement()):
            other_versions.add(recorded)
    return [f"the library: {recorded} -> {requirement()}" for recorded in sorted(other_versions)]


def _rerun(run: RunFolder, segments: list[Segment], scratch: Scratch) -> RunFolder:
    """Rerun each segment, and return the last one's folder. Where the run branched, the rerun does, in a new folder."""
    reruns: dict[Any, RunFolder] = {}  # by the value that `branch_from` had
    for segment in segments:
        first_step = segment.launch.step + 1
        print(f"Rerunning steps {first_step} to {segment.last_step}, as in launch {segment.number}.", flush=True)
        config = _config_for_rerun(run, segment)
        new_folder = RunFolder(scratch.path / f"run{len(reruns)}")
        rerun = reruns.setdefault(config.get("branch_from"), new_folder)
        if len(reruns) > 1:
            parent = list(reruns.values())[-2]
            config["branch_from"] = str(parent.path)
        rerun.path.mkdir(exist_ok=True)
        OmegaConf.save(config, rerun.path / "config.yaml")
        _rerun_segment(run, segment, rerun, scratch)
    return rerun


def _config_for_rerun(run: RunFolder, segment: Segment) -> dict[str, Any]:
    """Return a launch's config, with its processes and threads, and with nothing that writes to a tracker or mirror."""
    run.whole_config(segment.number)  # This raises a Mistake if the file is missing or damaged.
    # The recorded code may not know today's keys, so it gets the config as stored, without their defaults.
    config = read_record(run.launch(segment.number) / "config.yaml")
    initial = run.status_or_recovered().initial
    if initial:
        config["init_from"] = escaped(initial["loaded"])
    config["distributed"]["nproc"] = segment.launch.processes
    config["threads"] = segment.launch.threads
    config["writers"] = {"local": {"_target_": "scaffold.writers.LocalWriter"}}
    if config.get("mirror"):
        config["mirror"] = None
    return config


def _rerun_segment(run: RunFolder, segment: Segment, rerun: RunFolder, scratch: Scratch) -> None:
    """Resume the run in `rerun` with the segment's code, up to the segment's last step."""
    code = _rebuild_code(run.path / segment.launch.code, scratch.path / f"code{segment.number}", scratch)
    status = rerun.status()
    if status.is_written:  # The previous segment may have finished the run, which this segment then extends.
        rerun.write_status(status.replace(status="interrupted"))

    overrides = [path_override("resume", rerun.path), f"stop_at={segment.last_step}"]
    if run.status().chdir:
        overrides.append("hydra.job.chdir=true")
    original_cwd = Path(code.source["cwd"])  # Relative data paths start from there.
    python_path = code.python_path(run.status_or_recovered().import_paths)
    result = scratch.run(
        [sys.executable, *code.python_arguments(), *overrides],
        cwd=original_cwd if original_cwd.is_dir() else None,
        env=os.environ | {"PYTHONPATH": python_path},
    )
    if result.returncode not in (0, EXIT_PAUSED):
        raise Failure(f"The rerun failed:\n{result.stderr.strip()}")


def _rebuild_code(code_folder: Path, tree: Path, scratch: Scratch) -> RebuiltCode:
    """Put the recorded commit, diff and untracked files into `tree`. The user's repository is only read."""
    source = read_record(code_folder / "source.json")
    if not isinstance(source.get("cwd"), str) or not isinstance(source.get("project"), str):
        raise Mistake(f"{code_folder / 'source.json'} is missing or damaged.")
    if "root" not in source:
        raise Mistake("This run was not made in a git repository, so its code was not recorded.")
    tree.mkdir()
    if source.get("commit"):
        _check_out(code_folder, source, tree, scratch)
    if (code_folder / "untracked").exists():
        shutil.copytree(code_folder / "untracked", tree, dirs_exist_ok=True)
    if (code_folder / "outside").exists():
        shutil.copytree(code_folder / "outside", tree / "outside", dirs_exist_ok=True)

    for name, reason in read_record(code_folder / LEFT_OUT).items():
        current_file = Path(source["root"], name)
        is_inside_repository = not Path(name).is_absolute() and ".." not in Path(name).parts
        if is_inside_repository and current_file.is_file():
            print(f"{name} was not recorded, since it {reason}; today's file is used.")
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(current_file, tree / name)
    return RebuiltCode(tree, source)


def _check_out(code_folder: Path, source: dict[str, Any], tree: Path, scratch: Scratch) -> None:
    """Check out the recorded commit in `tree`, and apply the recorded diff."""
    commands = [
        ["git", "clone", "--shared", "--no-checkout", str(_repository_with_commit(source)), "."],
        ["git", "checkout", "--detach", source["commit"]],
    ]
    patch = code_folder / "diff.patch"
    if patch.stat().st_size > 0:
        commands.append(["git", "apply", "--whitespace=nowarn", str(patch)])
    for command in commands:
        if scratch.run(command, cwd=tree).returncode != 0:
            raise Failure(f"Could not rebuild the code from source.json and diff.patch in {code_folder}.")


def _repository_with_commit(source: dict[str, Any]) -> Path:
    """Return a repository that has the recorded commit: the run's own, this project's or the current directory's."""
    for folder in (Path(source["root"]), source_folder(), Path.cwd()):
        root = repository_root(folder)
        if root is not None and git(root, "cat-file", "-e", source["commit"]) is not None:
            return root
    origin = source.get("remote") or "its author"
    raise Mistake(f"Commit {source['commit']} is not in this repository; fetch it from {origin}.")


def _first_logged_difference(run: RunFolder, rerun: RunFolder) -> str | None:
    """Describe the earliest logged value that differs, ignoring timings. Return None if all agree."""
    then = run.curves()
    now = rerun.curves()
    differing = []
    for name in then.keys() & now.keys():
        if name.startswith("perf/"):
            continue
        for step in then[name].keys() & now[name].keys():
            if then[name][step] != now[name][step]:
                differing.append((step, name))
    if not differing:
        return None
    step, name = min(differing)
    return f"Differs first at step {step}: {name} was {then[name][step]} and is now {now[name][step]}."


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
