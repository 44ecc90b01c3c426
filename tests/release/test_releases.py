"""The two promises, against each release: its programs keep working, and what it stored opens."""

import json
import shutil

import pytest
import torch

import scaffold
from tests.harness import (
    LAB,
    RELEASES,
    ROOT,
    SCRIPTS,
    Process,
    assert_same_run,
    bits,
    logged,
    status,
    verified,
    weights,
)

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


@pytest.fixture(params=RELEASES)
def release(request, release_at):
    return release_at(request.param)


@pytest.mark.slow
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_the_releases_program_gives_its_bits_and_its_runs_resume_score_and_load(release, lab, monkeypatch, experiment):
    (lab.path / "text.txt").write_text((ROOT / "LICENSE").read_text() * 4)
    args = *EXPERIMENTS[experiment].split(), *SHORT
    release.train(lab, "name=then", *args)
    release.train(lab, "name=stopped", *args, "stop_at=7", expect=75)
    release.train(lab, "name=mixed", *args, mixed=True)
    lab.train("name=now", *args, preset=())
    has_fingerprint = (lab["stopped"] / "checkpoints/latest/next_step.json").exists()  # The first release wrote none.
    shutil.copytree(lab["stopped"], lab["repeated"], symlinks=True)
    lab.resume("stopped")
    lab.train("name=repeated", *args, preset=())
    for name in ("mixed", "now", "stopped", "repeated"):
        assert bits(weights(lab[name])) == bits(weights(lab["then"])), name
        assert set(logged(lab["then"])) <= set(logged(lab[name])), name
        assert status(lab[name])["best"] == status(lab["then"])["best"], name
    assert verified(lab["stopped"]) == verified(lab["repeated"]) == [None, True if has_fingerprint else None]

    scores = json.loads(lab.scaffold("eval", lab["then"], "--json").output)
    assert scores["val/loss"] == pytest.approx(status(lab["then"])["best"]["val/loss"], rel=1e-5)
    monkeypatch.chdir(lab.path)
    scored_file = "ema.pt" if (lab["then"] / "checkpoints/best/ema.pt").exists() else "model.pt"
    assert bits(scaffold.load_model(lab["then"]).state_dict()) == bits(weights(lab["then"], "best", scored_file))


# What the second release added, on the parts of that release's own tests/lab.
IN_USE = "task._target_=datasets_in_use.Listing data._target_=datasets_in_use.make +data.note="
ONE_CYCLE = "~schedule.warmup ~schedule.floor schedule._target_=torch.optim.lr_scheduler.OneCycleLR"
ONE_CYCLE += " +schedule.max_lr=0.05 +schedule.total_steps=${steps}"
SETTINGS = {
    "a sampler and a scheduler": f"{IN_USE}weighted {ONE_CYCLE} +lr_factors={{head:2}}",
    "a mixture and frozen=once": f"{IN_USE}mixture freeze=[blocks] checkpoint.frozen=once ema=0.9",
    "a stream with workers": f"{IN_USE}files_by_worker batch.workers=2",
    "own generators": "data._target_=research.shaken_data model._target_=research.NoisyNet "
    "task._target_=research.Gambler",
    "plain attributes and freeze_until": "task._target_=research.Hoarder freeze=[stem] freeze_until=5 clip_norm=1",
    "state by rank": "task._target_=research.Teacher distributed.nproc=2",
    "exact on 3 ranks": "determinism=exact batch.micro=5 distributed.nproc=3 model.width=600",
}


def lab_of(release):
    return "--config-dir", release.whole / "tests/lab/conf", "experiment=lab"


@pytest.mark.slow
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_run_of_the_second_release_resumes_as_verified_to_that_releases_bits(release_at, lab, setting):
    release = release_at(RELEASES[1])
    args = *lab_of(release), *SETTINGS[setting].split()
    release.train(lab, *args, "name=then")
    release.train(lab, *args, "name=stopped", "stop_at=7", expect=75)
    lab.resume("stopped")
    lab.train(*args, "name=now", preset=())
    assert verified(lab["stopped"]) == [None, True]
    # That release saved an optimizer for each unfreezing, where there is one now. The weights show that they agree.
    for name in ("stopped", "now"):
        assert_same_run(lab[name], lab["then"], but_for="learner" if "freeze_until" in setting else "no part")


@pytest.mark.slow
def test_a_branch_of_the_second_release_resumes_and_its_runs_can_be_branched_from(release_at, lab):
    release = release_at(RELEASES[1])
    release.train(lab, *lab_of(release), "name=parent", "stop_at=7", expect=75)
    args = "branch_from=outputs/parent", "schedule=wsd", "schedule.warmup=0", "schedule.decay=8", "data.train=100"
    release.train(lab, *args, "name=then")
    release.train(lab, *args, "name=stopped", "stop_at=11", expect=75)
    for name in ("stopped", "now"):
        lab.train(*args, f"name={name}", preset=())
        assert_same_run(lab[name], lab["then"], unverified=[2])  # The branch's first step was meant to differ.
    assert verified(lab["stopped"]) == [None, None, True]


@pytest.mark.slow
def test_a_sweep_that_the_release_stored_continues_and_widens(release, lab):
    args = "-m", "steps=12", *SHORT
    release.train(lab, *args, "name=then", "seed=0,1")
    release.train(lab, *args, "name=s", "seed=0,1", "stop_at=7", expect="failure")
    lab.train(*args, "name=s", "seed=0,1", "optimizer.lr=2e-3,1e-3", preset=())
    assert len(list(lab["s"].glob("*/status.json"))) == 4
    for job in lab["then"].glob("seed-*"):
        assert bits(weights(lab["s"] / job.name)) == bits(weights(job))
        assert len(status(lab["s"] / job.name)["launches"]) == 2
    assert "best job is" in lab.scaffold("eval", lab["then"]).output


@pytest.mark.slow
def test_each_public_name_of_the_release_takes_the_arguments_that_it_took(release, tmp_path):
    then, now = (
        json.loads(
            Process(SCRIPTS / "public_names.py", cwd=tmp_path, env={"PYTHONPATH": tree}, cold=True).wait().output
        )
        for tree in (release.whole, ROOT)
    )
    assert len(then) > 150
    assert {name: now[name][: len(arguments)] if name in now else None for name, arguments in then.items()} == then
