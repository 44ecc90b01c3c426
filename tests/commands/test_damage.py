"""Each file of a run folder is deleted, cut short or garbled. Every command must then be right, or name the file."""

import json
import os
import random
import re
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import yaml

from scaffold import load_model
from scaffold.base.formats import flatten
from scaffold.building.device import restoring_torch_settings
from scaffold.commands import cli
from scaffold.errors import Mistake
from scaffold.launch import launch
from tests.harness import ROOT, bits, contents, weights
from train import train

SEED = int(os.environ.get("DAMAGE_SEED", 0))
NOT_NEEDED_TO_REPRODUCE = {
    ".lock",
    "train.log",
    "env.txt",
    "commit.txt",
    "packages.txt",
    "launch.json",
    "next_step.json",
}


def garble(path, rng):
    data = bytearray(path.read_bytes())
    for _ in range(3 if data else 0):
        data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.choice(b"az09")])
    path.write_bytes(data)


def truncate(path, rng):
    path.write_bytes(path.read_bytes()[: rng.randrange(path.stat().st_size + 1)])


def delete(path, _):
    path.unlink()


def damages_for(names):
    """The files that most commands parse get every kind of damage. The others get one, which DAMAGE_SEED rotates."""
    kinds = [delete, truncate, garble]
    for number, name in enumerate(names):
        if str(name) in ("status.json", "config.yaml", "metrics.jsonl") or name.name == "checkpoint.json":
            yield from ((name, kind) for kind in kinds)
        else:
            yield name, kinds[(number + SEED) % len(kinds)]


def tool(*arguments):
    sys.argv = ["scaffold", *map(str, arguments)]
    with (
        Path("printed").open("w") as file,
        redirect_stdout(file),
        pytest.raises(SystemExit) as exit,
        restoring_torch_settings(),
    ):
        cli.main()
    print(printed := Path("printed").read_text())
    return exit.value.code, printed


def listing(run):
    """Every column of `scaffold runs`, but for the two that measure the files themselves."""
    code, printed = tool("runs", run, "--json")
    assert tool("runs", run)[0] == code
    return code or [row | {"run/last_seen": None, "run/bytes": None} for row in json.loads(printed)]


def report(run):
    """The page's text, and what its pictures show."""
    code, _ = tool("report", run, "-o", "page.html")
    return code or re.sub(r'src="[^"]*"', "", Path("page.html").read_text())


def trained_on(*overrides):
    return bits(weights(launch(train, overrides).folder))


def has_become_another(path, original):
    """Whether the damage has left a well-formed record with other values, which nothing can tell from an edit."""
    read = {  # A reader takes a torn last line of a .jsonl file for one that is still being written.
        ".json": json.loads,
        ".txt": str,
        ".yaml": yaml.safe_load,
        ".jsonl": lambda text: list(map(json.loads, text.split("\n")[:-1])),
    }
    try:
        return read[path.suffix](path.read_text(errors="replace")) != read[path.suffix](original.read_text())
    except (KeyError, OSError, ValueError, yaml.YAMLError):
        return False


def edited_keys(path, original):
    """Such as "every.log=": how a message begins that refuses the value of a key."""
    if path.suffix != ".yaml":
        return []
    now, before = (flatten(yaml.safe_load(file.read_text(errors="replace")) or {}) for file in (path, original))
    return [f"{key}=" for key in now if now[key] != before.get(key)]


@pytest.mark.slow
def test_every_command_gives_its_usual_result_or_names_the_damaged_file(lab, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    args = "name=whole", "steps=6", "every.eval=null", "checkpoint.keep=1", "monitor.metric=null"
    lab.train(*args, "stop_at=3", expect=75)
    lab.train(*args, "stop_at=5", expect=75)
    monkeypatch.chdir(lab.path)
    monkeypatch.setattr(sys, "argv", [])
    whole, run = lab["whole"], lab["a"]
    commands = {
        "runs": lambda: listing(run),
        "diff": lambda: tool("diff", whole, run),
        "report": lambda: report(run),
        "eval": lambda: tool("eval", run),
        "load_model": lambda: bits(load_model(run).state_dict()),
        "branch": lambda: trained_on(f"branch_from={run}", "writers=[]"),
        "resume": lambda: trained_on(f"resume={run}"),
    }

    def outcomes():
        """What each command gives, and what it says."""
        for name, command in commands.items():
            try:
                result = command()
            except Mistake as error:
                result = None
                print(error)
            yield name, result, "".join(capsys.readouterr())

    shutil.copytree(whole, run, symlinks=True)
    usual = {name: result for name, result, _ in outcomes()}
    assert None not in usual.values()
    rng = random.Random(SEED)
    unnamed = []
    names = sorted(path.relative_to(whole) for path in contents(whole) if "untracked" not in path.parts)
    for name, damage in damages_for(names):
        shutil.rmtree(run)
        shutil.copytree(whole, run, symlinks=True)
        damage(run / name, rng)
        is_edit = has_become_another(run / name, whole / name)
        causes = [name.name, *(edited_keys(run / name, whole / name) if is_edit else [])]
        for command, result, said in outcomes():
            is_refused = result in (None, 2) or (isinstance(result, tuple) and result[0] != 0)
            if result != usual[command] and not any(map(said.count, causes)) and (is_refused or not is_edit):
                unnamed.append((str(name), damage.__name__, command, said[-300:]))
    assert not unnamed, "\n".join(map(str, unnamed))


@pytest.mark.slow
def test_reproduce_finds_identical_results_or_names_the_damaged_file(lab):
    """Each rerun takes seconds, so each file gets only one kind of damage."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git clone")
    lab.train("name=whole", "steps=3", "monitor.metric=null", "writers=[local]")
    rng = random.Random(SEED)
    unnamed = []
    names = sorted(path.relative_to(lab["whole"]) for path in contents(lab["whole"]))
    names = [name for name in names if not {"untracked", "images"} & set(name.parts)]
    not_needed = [name for name in names if name.name in NOT_NEEDED_TO_REPRODUCE]
    shutil.copytree(lab["whole"], lab["a"], symlinks=True)
    for name in not_needed:  # These share one rerun.
        rng.choice([delete, truncate, garble])(lab["a"] / name, rng)
    assert "bit-identical" in lab.scaffold("reproduce", "outputs/a").output

    for name in names:
        if name in not_needed:
            continue
        shutil.rmtree(lab["a"], ignore_errors=True)
        shutil.copytree(lab["whole"], lab["a"], symlinks=True)
        damage = rng.choice([delete, truncate, garble])
        damage(lab["a"] / name, rng)
        done = lab.scaffold("reproduce", "outputs/a", expect=None)
        allowed = {0: "bit-identical", 2: name.name}  # by exit status
        if has_become_another(lab["a"] / name, lab["whole"] / name):
            allowed[1] = "Differs"
        if "Traceback" in done.output or done.code not in allowed or allowed[done.code] not in done.output:
            unnamed.append((str(name), damage.__name__, done.output[-300:]))
    assert not unnamed, "\n".join(map(str, unnamed))


@pytest.mark.parametrize("command", ["eval", "reproduce", "report"])
def test_an_empty_folder_gets_a_message(lab, command):
    (lab.path / "empty").mkdir()
    assert "empty" in lab.scaffold(command, "empty", expect=2).output
