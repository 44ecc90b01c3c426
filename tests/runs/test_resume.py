"""Stop a run anywhere, continue it, and compare with one that was never stopped."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import yaml

from tests.harness import (
    LAB,
    TRAIN,
    Process,
    assert_same_run,
    bits,
    contents,
    logged,
    processes_in,
    status,
    until,
    weights,
)


@pytest.mark.parametrize(
    "trip", ["SIGKILL@2", "SIGKILL@11", "SIGKILL@13", "SIGKILL@10:eval", "SIGKILL@20:eval", "SIGKILL@20:test"]
)
def test_a_killed_run_matches_an_uninterrupted_one(resumes, trip):
    resumes(stops=[trip])


@pytest.mark.slow
@pytest.mark.parametrize("trip", ["SIGTERM@7", "SIGINT@6", "SIGUSR1@10:eval", "SIGTERM@20", "SIGTERM@20:test"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_signal_to_the_group_saves_its_step_and_the_printed_command_continues(lab, reference, trip, workers):
    name, step = trip.split(":")[0].split("@")
    late = trip.endswith("test")  # With nothing left to do, the run simply finishes.
    code = 0 if late else 128 + getattr(signal, name)
    stopped = lab.train("name=a", f"batch.workers={workers}", TRIP=f"group-{trip}", expect=code)
    assert processes_in(lab.path) == []
    assert (status(lab["a"])["status"], status(lab["a"])["step"]) == ("finished" if late else "interrupted", int(step))
    assert (lab["a"] / "checkpoints/latest").readlink().name == f"step_{int(step):08d}"
    if not late:
        command = shlex.split(stopped.output.split("To continue: ")[1])
        Process(*command[1:], f"batch.workers={2 - workers}", cwd=lab.path).wait()
    assert_same_run(lab["a"], reference(), unverified=[2] if step in ("10", "20") else [])


def test_an_evaluation_that_is_cut_short_is_redone_even_across_a_second_kill(lab, reference):
    lab.train("name=a", TRIP="SIGTERM@10:eval", expect=143)
    assert (10, "val/loss") not in [row[:2] for row in logged(lab["a"])]
    lab.train("name=a", TRIP="SIGKILL@11", expect=-9)
    lab.train("name=a")
    assert_same_run(lab["a"], reference(), unverified=[2, 3])


ONE_CYCLE = "~schedule.warmup ~schedule.floor schedule._target_=torch.optim.lr_scheduler.OneCycleLR"
ONE_CYCLE += " +schedule.max_lr=0.05 +schedule.total_steps=${steps}"
PLATEAU = "~schedule.warmup ~schedule.floor schedule._target_=torch.optim.lr_scheduler.ReduceLROnPlateau"
PLATEAU += " +schedule.patience=0 +schedule.threshold=0.9"


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "batch.micro=5 clip_norm=0.5 model.batchnorm=true",
        "precision=bf16 ema=0.9 optimizer=sgd",
        "precision=fp16 optimizer.lr=1.0 clip_norm=1",
        "determinism=exact batch.micro=4 distributed.activation_checkpointing=true",
        "monitor.patience=2 monitor.mode=max",
        "data=streams",
        "data=streams data.stateful=false",
        ONE_CYCLE,
        PLATEAU,
    ],
)
def test_resume_is_exact_under_each_setting(resumes, setting):
    resumes(*setting.split(), stops=[7, 11])


def test_an_fp16_overflow_is_skipped_and_is_no_failure(reference):
    run = reference("precision=fp16", "optimizer.lr=1.0", "clip_norm=1")
    assert weights(run, file="training.pt")["task"]["learner"]["scaler"]["scale"] < 65536
    assert all(value is not None for _, _, value in logged(run))


def test_early_stopping_ends_the_run_and_stays_ended(reference, resumes):
    args = "monitor.patience=2", "monitor.mode=max"
    assert (status(reference(*args))["step"], status(reference(*args))["best"]["step"]) == (15, 5)
    resumes(*args, stops=["SIGKILL@15:test"])


def test_weights_do_not_depend_on_workers_writers_or_periods(lab, reference):
    lab.train("name=a", "batch.workers=2", "every={log:1,eval:1,save:null}", "writers=[]")
    lab.train("name=b", "seed=1")
    assert bits(weights(lab["a"])) == bits(weights(reference())) != bits(weights(lab["b"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "replayed"), [("data=noisy", 0), ("data=streams", 0), ("data=streams data.stateful=false", 7)]
)
def test_a_resume_reads_only_the_samples_that_it_trains_on(lab, data, replayed):
    lab.train("name=a", *data.split(), "stop_at=7", expect=75)
    output = lab.resume("a", READS="reads").output
    assert len((lab.path / "reads").read_text().split()) == (20 - 7 + replayed) * 24
    assert ("replayed" in output) == bool(replayed)


def test_torn_records_and_leftovers_do_no_harm(lab, reference):
    lab.train("name=a", "stop_at=7", expect=75)
    for path in (lab["a"] / "metrics.jsonl", *lab["a"].glob("tensorboard/*")):
        path.write_bytes(path.read_bytes() + b'{"step": 9, "tra')
    (lab["a"] / "checkpoints/.writing_00000008").mkdir()
    (lab["a"] / "checkpoints/.writing_00000008/ema.pt").write_text("half")
    lab.resume("a")
    assert_same_run(lab["a"], reference())
    assert not list(lab["a"].glob("checkpoints/.*"))


@pytest.mark.slow
@pytest.mark.parametrize("links", ["kept", "followed", "dropped"])
def test_a_moved_or_copied_folder_resumes(lab, reference, links):
    lab.train("name=a", "stop_at=7", expect=75)
    ignore = shutil.ignore_patterns("latest", "best") if links == "dropped" else None
    shutil.copytree(lab["a"], lab["b, [c]=d"], symlinks=links == "kept", ignore=ignore)
    shutil.rmtree(lab["a"])
    lab.train("resume='outputs/b, [c]=d'", preset=())
    assert_same_run(lab["b, [c]=d"], reference())


def test_a_finished_run_says_so_and_a_different_one_is_refused_untouched(lab):
    lab.train("name=a", "seed=null")
    before = contents(lab["a"])
    assert "already finished" in lab.train("name=a", "seed=-1", "every.log=1", "writers=[console]").output
    refusal = lab.train("name=a", "seed=null", "optimizer.lr=0.5", "model.width=8", expect=2).output
    assert all(words in refusal for words in ("different run", "optimizer.lr (0.02 -> 0.5)", "model.width (16 -> 8)"))
    assert "cannot change precision" in lab.resume("a", "precision=bf16", expect=2).output
    assert "No step is left to use batch.size" in lab.resume("a", "batch.size=12", expect=2).output
    assert "model._target_" in lab.resume("a", "model=mlp", expect=2).output
    assert "fewer than the 20" in lab.resume("a", "steps=10", expect=2).output
    assert "no effect while steps=20" in lab.resume("a", "epochs=99", expect=2).output
    for elsewhere in ("name=b", "hydra.run.dir=b"):
        assert "in its own folder" in lab.resume("a", elsewhere, "steps=30", expect=2).output
    assert contents(lab["a"]) == before


@pytest.mark.slow
def test_a_drawn_seed_is_recorded_and_gives_the_run_again(lab):
    lab.train("name=a", "seed=null", "stop_at=7", expect=75)
    lab.train("name=a", "seed=null")
    lab.train("name=b", f"seed={yaml.safe_load((lab['a'] / 'config.yaml').read_text())['seed']}")
    assert_same_run(lab["a"], lab["b"])


def test_more_steps_on_a_finished_run_match_the_longer_run(lab, reference):
    lab.train("name=a", "schedule=constant", "steps=15")
    lab.resume("a", "steps=20", "writers=[local,tensorboard]", "debug=anomaly")
    assert_same_run(lab["a"], reference("schedule=constant"), unverified=[2])


def test_a_new_rate_takes_effect_and_is_recorded_with_its_step(lab):
    lab.train("name=a", "schedule=constant", "stop_at=9", expect=75)
    lab.resume("a", "optimizer.lr=0.0")
    assert [value for _, name, value in logged(lab["a"]) if name == "train/lr"] == [0.02] * 3 + [0.0] * 4
    assert bits(weights(lab["a"])) == bits(weights(lab["a"], "step_00000012"))
    launch = status(lab["a"])["launches"][1]
    assert (launch["step"], launch["changes"]) == (9, {"optimizer.lr": [0.02, 0.0]})
    rates = [
        yaml.safe_load((lab["a"] / each / "config.yaml").read_text())["optimizer"]["lr"] for each in ("launches/1", ".")
    ]
    assert rates == [0.02, 0.0]


@pytest.mark.slow
def test_a_schedule_whose_module_was_renamed_resumes_under_its_new_name(lab, reference):
    (lab.path / "before.py").write_text("from scaffold.training.schedules import cosine")
    lab.train("name=a", "schedule._target_=before.cosine", "stop_at=7", expect=75, cold=True, PYTHONPATH=lab.path)
    (lab.path / "before.py").unlink()
    assert "cannot import before.cosine" in lab.resume("a", expect=2).output
    lab.resume("a", "schedule._target_=scaffold.training.schedules.cosine")
    assert bits(weights(lab["a"])) == bits(weights(reference()))


@pytest.mark.parametrize(
    ("change", "named"), [("optimizer.lr=0.1", "optimizer.lr"), ("steps=30", "schedule.total_steps")]
)
def test_a_change_that_a_torch_scheduler_would_override_is_refused(lab, change, named):
    lab.train("name=a", *ONE_CYCLE.split(), "stop_at=4", expect=75)
    assert f"cannot change {named}" in lab.resume("a", change, expect=2).output


def test_training_data_of_another_length_is_refused(lab):
    lab.train("name=a", "stop_at=4", expect=75)
    assert "has length 143, but this run began with 144" in lab.resume("a", SHORTER=1, expect=2).output


def test_a_folder_in_use_is_refused_and_a_second_ctrl_c_frees_it(lab):
    first = lab.start("name=a", "batch.workers=1", TRIP="hang@6")
    until((lab.path / "hanging0").exists)
    assert "in use" in lab.train("name=a", expect=2).output
    assert json.loads(lab.scaffold("runs", "--json").output)[0]["status"] == "running"
    until(lambda: first.send(signal.SIGINT, group=True) or first.code is not None)
    assert first.code == 130
    until(lambda: not processes_in(lab.path))
    assert json.loads(lab.scaffold("runs", "--json").output)[0]["status"] == "interrupted"
    lab.train("name=a")


@pytest.mark.slow
def test_a_ctrl_c_that_also_ends_the_reader_of_the_console_still_saves(lab):
    command = sys.executable, TRAIN, *LAB, "name=a"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": os.environ | {"TRIP": "dawdle@9"}}
    with subprocess.Popen([*command, "writers.console.seconds=0"], cwd=lab.path, **options) as process:
        until((lab.path / "dawdling").exists)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
    assert (process.returncode, status(lab["a"])["status"], status(lab["a"])["saved"]) == (130, "interrupted", 9)


def test_changed_code_outside_the_repository_is_warned_of_and_recorded(lab):
    (lab.path / "mine.py").write_text("from parts import Net\n")
    lab.train("name=a", "model._target_=mine.Net", "stop_at=4", expect=75)
    (lab.path / "mine.py").write_text("from parts import Net  # edited\n")
    assert "Changed since the last launch, code: outside/mine.py" in lab.resume("a").output
    assert "edited" in (lab["a"] / "launches/2/code/outside/mine.py").read_text()


@pytest.mark.slow
def test_a_compiled_model_resumes_exactly_and_writes_the_plain_keys(lab, reference, resumes):
    resumes("compile=true")
    assert list(weights(lab["a"])) == list(weights(reference()))
    assert torch.equal(weights(lab["a"])["head.weight"], weights(lab["a"])["tied.weight"])
