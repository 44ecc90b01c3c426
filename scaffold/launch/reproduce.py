"""Rerun a stored run from its recorded code, in a scratch folder, and compare the bits."""

import os
import shutil
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from scaffold.env import git, source_folder
from scaffold.errors import Failure, Mistake
from scaffold.launch.crew import override
from scaffold.nested.tree import leaves, spell
from scaffold.runs import storage
from scaffold.runs.checkpoints import Checkpoints, find
from scaffold.runs.drift import load_code, package_changes
from scaffold.runs.folder import RunFolder, read_record
from scaffold.runs.run import PAUSED

MACHINE = ("Platform", "Python", "CPU", "GPU", "CUDA", "cuDNN", "Threads", "ATEN")  # rows of env.txt


def reproduce(run: RunFolder) -> tuple[bool, str]:
    """Whether the rerun has the same bits at the run's newest checkpoint, and a report."""
    end = int(find(run.path, "latest").name.removeprefix("step_"))
    expected = storage.read(find(run.path, "latest"))["task"]  # now, as a run still going may prune it
    with tempfile.TemporaryDirectory(prefix="reproduce-") as scratch:
        again = RunFolder(Path(scratch, "run"))
        again.path.mkdir()
        for number, launch, until in _stretches(run.status()["launches"], end):
            print(f"Rerunning steps {launch['step'] + 1} to {until}, as in launch {number}.", flush=True)
            _rerun(run, number, launch, until, again)
        found = _first_difference(run, again, end, expected)
        if found is None:
            return True, f"bit-identical: the weights, optimizer state and logged values, through step {end}."
        drifted = package_changes(load_code(run.path / "code"), load_code(again.path / "code"))
        then, now = (_machine(each) for each in (run, again))
        drifted += [f"was {row}" for row in sorted(then - now)] + [f"now {row}" for row in sorted(now - then)]
    return False, "\n".join([found, "Drift in the environment:", *(f"  {each}" for each in drifted or ["none found"])])


def _stretches(launches: list[dict[str, Any]], end: int) -> list[tuple[int, dict[str, Any], int]]:
    """The launches whose steps still count, with the last step of each."""
    kept: list[tuple[int, dict[str, Any]]] = []
    for number, launch in enumerate(launches, 1):
        if launch["step"] < end:
            kept = [each for each in kept if each[1]["step"] < launch["step"]] + [(number, launch)]
    stops = [after["step"] for _, (_, after) in pairwise(kept)] + [end]
    return [(number, launch, stop) for (number, launch), stop in zip(kept, stops, strict=True)]


def _rerun(run: RunFolder, number: int, launch: dict[str, Any], until: int, again: RunFolder) -> None:
    source = read_record(run.path / launch["code"] / "source.json")
    tree = again.path.parent / f"code{number}"
    _rebuild(run.path / launch["code"], source, tree)

    def moved(path: str) -> Path:
        inside = Path(path).is_relative_to(source["root"]) and (tree / Path(path).relative_to(source["root"])).exists()
        return tree / Path(path).relative_to(source["root"]) if inside else Path(path)

    config = read_record(run.launch(number) / "config.yaml")
    config["distributed"]["nproc"], config["threads"] = launch["processes"], launch["threads"]
    config["writers"] = {"local": {"_target_": "scaffold.writers.LocalWriter"}}  # No tracker hears of this.
    OmegaConf.save(config, again.path / "config.yaml")
    if again.status():  # The last stretch may have finished it, and this one be a lengthening.
        again.write_status(again.status() | {"status": "interrupted"})
    script = moved(source["project"]) / "train.py"
    paths = [
        str(tree / "outside"),
        *run.status().get("import_paths", []),
        *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)),
    ]
    installed = script.parent.name == "scaffold" and not (script.parent / "pyproject.toml").exists()
    done = subprocess.run(
        [
            sys.executable,
            *(["-P", "-m", "scaffold", "train"] if installed else [script]),
            override("resume", again.path),
            f"stop_at={until}",
        ],
        cwd=source["cwd"] if Path(source["cwd"]).is_dir() else None,  # where its relative data paths lead
        env=os.environ | {"PYTHONPATH": os.pathsep.join(str(moved(os.path.abspath(each))) for each in paths)},  # noqa: PTH100
        capture_output=True,
        text=True,
    )
    if done.returncode not in (0, PAUSED):
        raise Failure(f"The rerun failed:\n{done.stderr.strip()}")


def _rebuild(code: Path, source: dict[str, Any], tree: Path) -> None:
    """The recorded commit, diff and untracked files. The repository itself is only read."""
    if "root" not in source:
        raise Mistake("This run was not made in a git repository, so its code was not recorded.")
    tree.mkdir()
    if commit := source["commit"]:
        tops = (git(Path(each), "rev-parse", "--show-toplevel") for each in (source["root"], source_folder(), "."))
        holders = [
            top.rstrip("\n")
            for top in tops
            if top and git(Path(top.rstrip("\n")), "cat-file", "-e", commit) is not None
        ]
        if not holders:
            raise Mistake(
                f"Commit {commit} is not in this repository; fetch it from {source['remote'] or 'its author'}."
            )
        steps = [("clone", "--shared", "--no-checkout", holders[0], "."), ("checkout", "--detach", commit)]
        if (code / "diff.patch").stat().st_size:
            steps.append(("apply", "--whitespace=nowarn", str(code / "diff.patch")))
        for arguments in steps:
            if git(tree, *arguments) is None:
                raise Failure(f"Could not rebuild the recorded code: `git {arguments[0]}` failed.")
    for name, place in (("untracked", tree), ("outside", tree / "outside")):
        if (code / name).exists():
            shutil.copytree(code / name, place, dirs_exist_ok=True)


def _first_difference(run: RunFolder, again: RunFolder, end: int, expected: dict[str, Any]) -> str | None:
    ours, theirs = run.curves(), again.curves()
    differing = [
        (step, name, value, theirs[name][step])
        for name in ours.keys() & theirs.keys()
        for step, value in ours[name].items()
        if not name.startswith("perf/") and theirs[name].get(step, value) != value
    ]
    if differing:
        return "Differs first at step {}: {} was {} and is now {}.".format(*min(differing, key=lambda each: each[:2]))
    reached = Checkpoints(again.path / "checkpoints").steps()[-1]
    if reached != end:
        return f"Differs at step {reached}, where the rerun stopped early."
    found = leaves(storage.read(find(again.path, end))["task"])
    for path, value in leaves(expected).items():
        if isinstance(value, torch.Tensor) and not (path in found and torch.equal(value, found[path])):
            return f"Differs by step {end}, in {spell('task', path)}; the logged values agree."
    return None


def _machine(run: RunFolder) -> set[str]:
    rows = (run.path / "env.txt").read_text(encoding="utf-8").splitlines()
    return {" ".join(row.split()) for row in rows if row.startswith(MACHINE)}
