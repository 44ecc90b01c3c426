"""Each file of a run folder is deleted, cut short or garbled. Every command must then work, or name the file."""

import os
import random
import shutil
import sys

import pytest

from scaffold import cli, load_model
from scaffold.errors import Mistake
from scaffold.launch import launch
from scaffold.runs.devices import torch_settings_kept
from tests.harness import ROOT, contents
from train import train

SEED = int(os.environ.get("DAMAGE_SEED", 0))


def garble(path, rng):
    data = bytearray(path.read_bytes())
    for _ in range(3 if data else 0):
        data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.choice(b"az09")])
    path.write_bytes(data)


def truncate(path, rng):
    path.write_bytes(path.read_bytes()[: rng.randrange(path.stat().st_size + 1)])


def delete(path, _):
    path.unlink()


def tool(*arguments):
    def run():
        sys.argv = ["scaffold", *map(str, arguments)]
        with pytest.raises(SystemExit) as exit, torch_settings_kept():
            cli.main()
        return exit.value.code

    return run


def call(function, *arguments):
    def run():
        try:
            function(*arguments)
        except Mistake as error:
            print(error)
            return 2
        return 0

    return run


@pytest.mark.slow
@pytest.mark.parametrize("damage", [delete, truncate, garble])
def test_every_command_works_or_names_the_damaged_file(lab, damage, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    args = "name=whole", "steps=6", "every.eval=null", "checkpoint.keep=1", "monitor.metric=null"
    lab.train(*args, "stop_at=3", expect=75)
    lab.train(*args, "stop_at=5", expect=75)
    monkeypatch.chdir(lab.path)
    monkeypatch.setattr(sys, "argv", [])
    whole, run = lab["whole"], lab["a"]
    commands = {
        "runs": tool("runs", run),
        "diff": tool("diff", whole, run),
        "report": tool("report", run, "-o", "page.html"),
        "eval": tool("eval", run),
        "load_model": call(load_model, run),
        "branch": call(launch, train, [f"branch_from={run}", "writers=[]"]),
        "resume": call(launch, train, [f"resume={run}"]),
    }
    rng = random.Random(SEED)
    unnamed = []
    for name in sorted(path.relative_to(whole) for path in contents(whole) if "untracked" not in path.parts):
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(whole, run, symlinks=True)
        damage(run / name, rng)
        for command, function in commands.items():
            code = function()
            said = "".join(capsys.readouterr())
            if code != 0 and name.name not in said:
                unnamed.append((str(name), command, said[-300:]))
    assert unnamed == []


@pytest.mark.slow
def test_reproduce_gives_its_verdict_or_names_the_damaged_file(lab):
    """Each rerun takes seconds, so each file gets only one kind of damage."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git clone")
    lab.train("name=whole", "steps=3", "monitor.metric=null", "writers=[local]")
    rng = random.Random(SEED)
    unnamed = []
    for name in sorted(path.relative_to(lab["whole"]) for path in contents(lab["whole"])):
        if {"untracked", "images"} & set(name.parts):
            continue
        shutil.rmtree(lab["a"], ignore_errors=True)
        shutil.copytree(lab["whole"], lab["a"], symlinks=True)
        damage = rng.choice([delete, truncate, garble])
        damage(lab["a"] / name, rng)
        said = lab.scaffold("reproduce", "outputs/a", expect=None).output
        if "Traceback" in said or not any(word in said for word in ("bit-identical", "Differs", name.name)):
            unnamed.append((str(name), damage.__name__, said[-300:]))
    assert unnamed == []


@pytest.mark.parametrize("command", ["eval", "reproduce", "report"])
def test_an_empty_folder_gets_a_message(lab, command):
    (lab.path / "empty").mkdir()
    assert "empty" in lab.scaffold(command, "empty", expect=2).output
