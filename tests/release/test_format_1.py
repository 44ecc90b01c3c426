"""The two promises, against the first release: its programs keep working, and what it stored opens."""

import json
import shutil
import subprocess

import pytest
import torch

import scaffold
from tests.harness import LAB, ROOT, Process, bits, logged, status, weights

RELEASE = "b6bfdcf"
TEXT = "data.path=text.txt"
EXPERIMENTS = {
    "default": "steps=12",
    "ddp": "steps=12 distributed.nproc=2",
    "gan, with an EMA": "steps=12 experiment=gan",
    "char_lm": f"steps=12 experiment=char_lm {TEXT} task.sample_length=5",
    "fsdp": "steps=12 model=mlp distributed=fsdp distributed.nproc=2 ema=0.9",
}
SHORT = "every={log:2,eval:4,save:3}", "threads=1"


def test_a_run_stored_in_format_1_gives_its_weights_and_resumes_with_its_optimizer(lab, reference, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/release/format_1.tar.gz", lab["a"], filter="data")
    monkeypatch.syspath_prepend(ROOT / "tests/lab")
    for ema, file in ((True, "ema.pt"), (False, "model.pt")):
        assert bits(scaffold.load_model(lab["a"], 7, ema).state_dict()) == bits(weights(lab["a"], "latest", file))
    stored = (lab["a"] / "metrics.jsonl").read_text()
    lab.resume("a", *LAB[:2])
    assert (status(lab["a"])["step"], status(lab["a"])["launches"][-1]["step"]) == (20, 7)
    assert (lab["a"] / "metrics.jsonl").read_text().startswith(stored)
    # Its first steps were computed on another machine, which may round differently.
    for file in ("ema.pt", "model.pt"):
        expected = weights(reference("ema=0.9"), file=file)
        torch.testing.assert_close(weights(lab["a"], file=file), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release's whole tree in `whole`, and its train.py and conf/ beside today's package in `mixed`."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a git clone that has commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    for name in ("whole", "mixed"):
        (folder / name).mkdir()
        subprocess.run(["tar", "-x", "-C", folder / name], input=archive.stdout, check=True)
    shutil.rmtree(folder / "mixed/scaffold")
    shutil.copytree(ROOT / "scaffold", folder / "mixed/scaffold")
    return folder


def train(tree, lab, *args, expect=0):
    return Process(tree / "train.py", *args, cwd=lab.path, env={"PYTHONPATH": tree}, cold=True).wait(expect)


@pytest.mark.slow
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_the_releases_program_gives_its_bits_and_its_runs_resume_score_and_load(release, lab, monkeypatch, experiment):
    (lab.path / "text.txt").write_text((ROOT / "LICENSE").read_text() * 4)
    args = *EXPERIMENTS[experiment].split(), *SHORT
    train(release / "whole", lab, "name=then", *args)
    train(release / "whole", lab, "name=stopped", *args, "stop_at=7", expect=75)
    train(release / "mixed", lab, "name=mixed", *args)
    lab.train("name=now", *args, preset=())
    shutil.copytree(lab["stopped"], lab["repeated"], symlinks=True)
    lab.resume("stopped")
    lab.train("name=repeated", *args, preset=())
    for name in ("mixed", "now", "stopped", "repeated"):
        assert bits(weights(lab[name])) == bits(weights(lab["then"])), name
        assert set(logged(lab["then"])) <= set(logged(lab[name])), name
        assert status(lab[name])["best"] == status(lab["then"])["best"], name

    scores = json.loads(lab.scaffold("eval", lab["then"], "--json").output)
    assert scores["val/loss"] == pytest.approx(status(lab["then"])["best"]["val/loss"], rel=1e-5)
    monkeypatch.chdir(lab.path)
    scored_file = "ema.pt" if (lab["then"] / "checkpoints/best/ema.pt").exists() else "model.pt"
    assert bits(scaffold.load_model(lab["then"]).state_dict()) == bits(weights(lab["then"], "best", scored_file))


@pytest.mark.slow
def test_a_sweep_that_the_release_stored_continues_and_widens(release, lab):
    args = "-m", "steps=12", *SHORT
    train(release / "whole", lab, *args, "name=then", "seed=0,1")
    train(release / "whole", lab, *args, "name=s", "seed=0,1", "stop_at=7", expect=1)
    lab.train(*args, "name=s", "seed=0,1", "optimizer.lr=2e-3,1e-3", preset=())
    assert len(list(lab["s"].glob("*/status.json"))) == 4
    for job in lab["then"].glob("seed-*"):
        assert bits(weights(lab["s"] / job.name)) == bits(weights(job))
        assert len(status(lab["s"] / job.name)["launches"]) == 2
    assert "best job is" in lab.scaffold("eval", lab["then"]).output


@pytest.mark.slow
def test_each_public_name_of_the_release_takes_the_arguments_that_it_took(release, tmp_path):
    (tmp_path / "names.py").write_text(
        """
import importlib, inspect, json
packages = "scaffold scaffold.launch scaffold.training scaffold.writers scaffold.distributed scaffold.nested".split()
modules = "env files images seeding sharding signals errors patterns training.schedules".split()
found = {}
def add(name, value):
    try:
        found[name] = list(inspect.signature(value).parameters)
    except (TypeError, ValueError):
        found[name] = []
for module in map(importlib.import_module, packages + ["scaffold." + name for name in modules]):
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    for name in getattr(module, "__all__", own):
        if not name.startswith("_"):
            add(f"{module.__name__}.{name}", value := getattr(module, name))
            for member, method in inspect.getmembers(value) if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    add(f"{module.__name__}.{name}.{member}", method)
del found["scaffold.launch.Run"]  # Only the launcher constructs one.
print(json.dumps(found))
"""
    )
    then, now = (
        json.loads(Process("names.py", cwd=tmp_path, env={"PYTHONPATH": tree}, cold=True).wait().output)
        for tree in (release / "whole", ROOT)
    )
    assert len(then) > 150
    assert {name: now[name][: len(arguments)] if name in now else None for name, arguments in then.items()} == then
