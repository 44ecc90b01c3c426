"""`scaffold reproduce`: rerun a stored run from its recorded code, in a scratch folder, and compare the bits."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from omegaconf import OmegaConf

from scaffold.checkpoint import storage
from scaffold.env import git, source_folder
from scaffold.errors import Failure, Mistake
from scaffold.formats import read_record
from scaffold.launch.naming import path_override
from scaffold.nested.tree import leaves, spell
from scaffold.reports.summary import run_or_best_job
from scaffold.runs.drift import load_code, package_changes
from scaffold.runs.folder import RunFolder
from scaffold.runs.provenance import repository_root
from scaffold.runs.stopping import PAUSED

MACHINE_ROWS = ("Platform", "Python", "CPU", "GPU", "CUDA", "cuDNN", "Threads", "ATEN")  # of env.txt


class Stretch(NamedTuple):
    """Steps that one launch did, and that no later launch did again."""

    number: int  # of the launch, from 1
    launch: dict[str, Any]  # its entry in status.json
    last_step: int


def main(arguments: list[str]) -> int:
    """Rerun a run up to its newest checkpoint, from its recorded code. The exit status is 1 if any bit differs."""
    parser = argparse.ArgumentParser("scaffold reproduce", description=main.__doc__)
    parser.add_argument("folder")
    run = run_or_best_job(parser.parse_args(arguments).folder)

    expected = storage.read(run.checkpoint("latest"))  # Read it now, because a run that is still going may prune it.
    last_step = expected["progress"]["step"]
    with tempfile.TemporaryDirectory(prefix="reproduce-") as scratch:
        rerun = RunFolder(Path(scratch, "run"))
        rerun.path.mkdir()
        for stretch in _stretches(run.status()["launches"], last_step):
            first_step = stretch.launch["step"] + 1
            print(f"Rerunning steps {first_step} to {stretch.last_step}, as in launch {stretch.number}.", flush=True)
            _rerun_stretch(run, stretch, rerun)
        difference = _first_logged_difference(run, rerun) or _state_difference(expected["task"], last_step, rerun)
        if difference is None:
            print(f"bit-identical: the weights, optimizer state and logged values, through step {last_step}.")
            return 0
        print(f"{difference}\nDrift in the environment:")
        for line in _environment_drift(run, rerun) or ["none found"]:
            print(f"  {line}")
    return 1


def _stretches(launches: list[dict[str, Any]], last_step: int) -> list[Stretch]:
    """The stretches that lead to `last_step`, in order. They are found from the last launch backwards."""
    stretches = []
    for number, launch in reversed(list(enumerate(launches, 1))):
        if launch["step"] < last_step:
            stretches.append(Stretch(number, launch, last_step))
            last_step = launch["step"]
    return stretches[::-1]


def _rerun_stretch(run: RunFolder, stretch: Stretch, rerun: RunFolder) -> None:
    code_folder = run.path / stretch.launch["code"]
    source = read_record(code_folder / "source.json")
    tree = rerun.path.parent / f"code{stretch.number}"
    _rebuild_code(code_folder, source, tree)

    def in_tree(path: str) -> Path:
        """A path of the recorded repository, moved into the rebuilt one if that has it."""
        original = Path(os.path.abspath(path))  # noqa: PTH100  # `resolve` would follow links
        if not original.is_relative_to(source["root"]):
            return original
        moved = tree / original.relative_to(source["root"])
        return moved if moved.exists() else original

    # The recorded code may be older than the schema, so it gets its config as stored, with no newer key added.
    config = read_record(run.launch(stretch.number) / "config.yaml")
    config["distributed"]["nproc"] = stretch.launch["processes"]
    config["threads"] = stretch.launch["threads"]
    config["writers"] = {"local": {"_target_": "scaffold.writers.LocalWriter"}}  # No tracker hears of the rerun.
    OmegaConf.save(config, rerun.path / "config.yaml")
    if rerun.status():  # The stretch before may have finished the run, which this one then lengthens.
        rerun.write_status(rerun.status() | {"status": "interrupted"})

    project = in_tree(source["project"])
    script = in_tree(source.get("script") or str(project / "train.py"))
    if (tree / "outside" / script.name).exists():
        script = tree / "outside" / script.name
    is_installed = project.name == "scaffold" and not (project / "pyproject.toml").exists()
    program = ["-P", "-m", "scaffold", "train"] if is_installed and script.parent == project else [str(script)]
    import_paths = [str(tree / "outside"), *run.status().get("import_paths", [])]
    import_paths += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    rebuilt_paths = [str(in_tree(path)) for path in ([] if is_installed else [source["project"]]) + import_paths]
    done = subprocess.run(
        [sys.executable, *program, path_override("resume", rerun.path), f"stop_at={stretch.last_step}"],
        cwd=source["cwd"] if Path(source["cwd"]).is_dir() else None,  # Relative data paths lead from there.
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(rebuilt_paths + import_paths)},  # Ignored modules are only there.
        capture_output=True,
        text=True,
    )
    if done.returncode not in (0, PAUSED):
        raise Failure(f"The rerun failed:\n{done.stderr.strip()}")


def _rebuild_code(code_folder: Path, source: dict[str, Any], tree: Path) -> None:
    """Put the recorded commit, diff and untracked files into `tree`. The repository itself is only read."""
    if "root" not in source:
        raise Mistake("This run was not made in a git repository, so its code was not recorded.")
    tree.mkdir()
    if source["commit"]:
        commands = [
            ("clone", "--shared", "--no-checkout", str(_repository_with_commit(source)), "."),
            ("checkout", "--detach", source["commit"]),
        ]
        if (code_folder / "diff.patch").stat().st_size:
            commands.append(("apply", "--whitespace=nowarn", str(code_folder / "diff.patch")))
        for command in commands:
            if git(tree, *command) is None:
                raise Failure(f"Could not rebuild the recorded code: `git {command[0]}` failed.")
    for name, destination in (("untracked", tree), ("outside", tree / "outside")):
        if (code_folder / name).exists():
            shutil.copytree(code_folder / name, destination, dirs_exist_ok=True)


def _repository_with_commit(source: dict[str, Any]) -> Path:
    for folder in (Path(source["root"]), source_folder(), Path.cwd()):
        root = repository_root(folder)
        if root is not None and git(root, "cat-file", "-e", source["commit"]) is not None:
            return root
    origin = source["remote"] or "its author"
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
    found = leaves(storage.read(rerun.checkpoint(last_step))["task"])
    for path, value in leaves(expected).items():
        if isinstance(value, torch.Tensor) and not (path in found and torch.equal(value, found[path])):
            return f"Differs by step {last_step}, in {spell('task', path)}; the logged values agree."
    return None


def _environment_drift(run: RunFolder, rerun: RunFolder) -> list[str]:
    then = _machine_rows(run)
    now = _machine_rows(rerun)
    lines = package_changes(load_code(run.path / "code"), load_code(rerun.path / "code"))
    lines += [f"was {row}" for row in sorted(then - now)]
    lines += [f"now {row}" for row in sorted(now - then)]
    return lines


def _machine_rows(run: RunFolder) -> set[str]:
    rows = (run.path / "env.txt").read_text(encoding="utf-8").splitlines()
    return {" ".join(row.split()) for row in rows if row.startswith(MACHINE_ROWS)}
