"""An evaluation before training, and a run that fails before it has saved."""

import json
import re
import shlex

import pytest

import scaffold
from tests.harness import ROOT, assert_same_run, bits, logged, status, weights

FIRST = "evaluate_first=true"


@pytest.mark.slow
def test_an_evaluation_before_training_changes_nothing_else_and_survives_kills(lab, resumes, reference):
    resumes(FIRST, stops=["SIGKILL@2", 7])
    assert [row for row in logged(lab["a"]) if row[0]] == logged(reference())
    assert [step for step, name, _ in logged(lab["a"]) if name == "val/loss"] == [0, 5, 10, 15, 20]
    assert bits(weights(lab["a"])) == bits(weights(reference()))
    assert not (lab["a"] / "checkpoints/step_00000000").exists()


@pytest.mark.parametrize("setting", ["ema=0.5", pytest.param("distributed=fsdp", marks=pytest.mark.slow)])
def test_a_baseline_that_stays_best_is_the_one_that_is_tested_and_loaded(lab, monkeypatch, setting):
    lab.train("name=alone", "steps=0", setting)
    assert [step for step, name, _ in logged(lab["alone"]) if name == "val/loss"] == [0]
    args = "name=a", FIRST, "optimizer.lr=9", "steps=10", setting
    lab.train(*args, "stop_at=9", expect=75)
    lab.train(*args)
    assert status(lab["a"])["best"] == status(lab["alone"])["best"]
    assert status(lab["a"])["metrics"]["test/loss"] == status(lab["alone"])["metrics"]["test/loss"]
    assert json.loads(lab.scaffold("eval", lab["a"], "--json").output)["step"] == 0
    monkeypatch.syspath_prepend(ROOT / "tests/lab")
    assert bits(scaffold.load_model(lab["a"]).state_dict()) == bits(weights(lab["alone"]))


@pytest.mark.parametrize(
    ("where", "key", "sizes"), [("training", "batch.micro", [12, 6]), ("evaluation", "batch.eval", [6])]
)
def test_running_out_of_memory_gives_the_command_that_cures_it(lab, where, key, sizes):
    args = "name=a", "task._target_=quirks.Hungry", "steps=1", "batch.eval=12"
    output = lab.train(*args, WHERE=where, expect=1).output
    for size in sizes:
        assert "(quirks.py, line" in output and "Traceback" not in output
        *_, resume, remedy = shlex.split(re.search(r"To continue: (.*)", output)[1])
        assert remedy == f"{key}={size}"
        args = resume, remedy, "--config-dir", ROOT / "tests/lab/conf"
        output = lab.train(*args, preset=(), WHERE=where, expect=0 if size == 6 else 1).output
    assert status(lab["a"])["status"] == "finished"


def test_a_run_that_died_before_its_first_save_takes_any_correction(lab, reference):
    lab.train("name=a", "model.width=8", "batch.size=5", TRIP="raise@3", expect=1)
    lab.train("name=a")
    assert_same_run(lab["a"], reference())


def test_a_run_that_died_with_only_step_0_saved_as_a_milestone_starts_over(lab, reference):
    args = "name=a", FIRST, "checkpoint.keep_every=100"
    lab.train(*args, TRIP="raise@3", expect=1)
    assert (lab["a"] / "checkpoints/step_00000000/keep").exists()
    lab.train(*args)
    assert bits(weights(lab["a"])) == bits(weights(reference()))


@pytest.mark.parametrize(("decay", "is_named"), [(20, False), (25, True)])
def test_a_branch_whose_schedule_makes_the_rate_jump_says_so(lab, reference, decay, is_named):
    trunk = reference("schedule=wsd")
    output = lab.train(
        f"branch_from={trunk}", "steps=40", f"schedule.decay={decay}", "stop_at=21", preset=(), expect=75
    ).output
    assert ("learning rate jump after step 20, from 1 to 0.84 of optimizer.lr" in output) == is_named
    assert ("Warning" in output) == is_named
