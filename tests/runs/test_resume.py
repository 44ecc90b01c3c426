"""Stop a run anywhere, continue it, and compare with one that was never stopped."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest
import torch
import yaml

from scaffold.loading.reading import SUMMARIZED_SAMPLES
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


def test_a_killed_run_matches_an_uninterrupted_one(resumes):
    """It is killed before its first save, in a validation, just after a save, and in its last two evaluations."""
    resumes(stops=["SIGKILL@2", "SIGKILL@10:eval", "SIGKILL@13", "SIGKILL@20:eval", "SIGKILL@20:test"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trip", "workers"),
    [("SIGTERM@7", 2), ("SIGINT@6", 2), ("SIGUSR1@10:eval", 2), ("SIGTERM@20", 0), ("SIGTERM@20:test", 0)],
)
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


def test_an_interrupted_evaluation_is_redone_across_torn_records_leftovers_and_a_kill(lab, reference):
    lab.train("name=a", TRIP="SIGTERM@10:eval", expect=143)
    assert (10, "val/loss") not in [row[:2] for row in logged(lab["a"])]
    for path in (lab["a"] / "metrics.jsonl", *lab["a"].glob("tensorboard/*")):
        path.write_bytes(path.read_bytes() + b'{"step": 11, "tra')
    (lab["a"] / "checkpoints/.writing_00000012").mkdir()
    (lab["a"] / "checkpoints/.writing_00000012/ema.pt").write_text("half")
    lab.train("name=a", TRIP="SIGKILL@11", expect=-9)
    assert not (lab["a"] / "checkpoints/.writing_00000012").exists()
    lab.train("name=a")
    assert_same_run(lab["a"], reference(), unverified=[2, 3])
    assert not list(lab["a"].glob("checkpoints/.*"))


ONE_CYCLE = "~schedule.warmup ~schedule.floor schedule._target_=torch.optim.lr_scheduler.OneCycleLR"
ONE_CYCLE += " +schedule.max_lr=0.05 +schedule.total_steps=${steps}"
PLATEAU = "~schedule.warmup ~schedule.floor schedule._target_=torch.optim.lr_scheduler.ReduceLROnPlateau"
PLATEAU += " +schedule.patience=0 +schedule.threshold=0.9"


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        f"batch.micro=5 clip_norm=0.5 model.batchnorm=true {PLATEAU}",
        "precision=bf16 ema=0.9 optimizer=sgd data=streams data.stateful=false",
        "precision=fp16 optimizer.lr=1.0 clip_norm=1",
        f"determinism=exact batch.micro=4 distributed.activation_checkpointing=true {ONE_CYCLE}",
        "monitor.patience=2 monitor.mode=max",
        "data=streams",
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
    assert bits(weights(lab["a"])) == bits(weights(reference())) != bits(weights(reference("seed=1")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "replayed"), [("data=noisy", 0), ("data=streams", 0), ("data=streams data.stateful=false", 7)]
)
def test_a_resume_reads_only_the_samples_that_it_trains_on(lab, data, replayed):
    lab.train("name=a", *data.split(), "stop_at=7", expect=75)
    output = lab.resume("a", READS="reads").output
    summarized = 0 if "streams" in data else SUMMARIZED_SAMPLES
    assert len((lab.path / "reads").read_text().split()) == (20 - 7 + replayed) * 24 + summarized
    assert ("replayed" in output) == bool(replayed)


@pytest.mark.slow
def test_a_moved_or_copied_folder_resumes(lab, reference):
    """The run is moved three times: with its links kept, with them followed, and without them."""
    lab.train("name=a", "stop_at=7", expect=75)
    lab["a"].rename(lab["b"])
    lab.resume("b", "stop_at=11", expect=75)
    shutil.copytree(lab["b"], lab["c"])
    shutil.rmtree(lab["b"])
    lab.resume("c", "stop_at=14", expect=75)
    shutil.copytree(lab["c"], lab["b, [c]=d"], ignore=shutil.ignore_patterns("latest", "best"))
    shutil.rmtree(lab["c"])
    lab.train("resume='outputs/b, [c]=d'", preset=())
    assert_same_run(lab["b, [c]=d"], reference())


def test_a_finished_run_says_so_and_a_launch_that_cannot_continue_it_leaves_it_untouched(lab, reference):
    """test_plan.py has the config changes that are found before the task is built."""
    shutil.copytree(reference(), lab["reference"], symlinks=True)
    before = contents(lab["reference"])
    assert "already finished" in lab.train("name=reference", "seed=-1", "every.log=1", "writers=[console]").output
    for overrides, told in {
        "model=mlp": "model._target_",
        "batch.size=12": "No step is left to use batch.size",
        "steps=10": "fewer than the 20",
        "name=b": "in its own folder",
        "hydra.run.dir=b": "in its own folder",
    }.items():
        assert told in lab.resume("reference", overrides, expect=2).output
    assert contents(lab["reference"]) == before


@pytest.mark.slow
def test_a_random_seed_is_recorded_and_gives_the_run_again(lab):
    lab.train("name=a", "seed=null", "stop_at=7", expect=75)
    lab.train("name=a", "seed=null")
    lab.train("name=b", f"seed={yaml.safe_load((lab['a'] / 'config.yaml').read_text())['seed']}")
    assert_same_run(lab["a"], lab["b"])


def test_more_steps_on_a_finished_run_match_the_longer_run(lab, reference):
    lab.train("name=a", "schedule=constant", "steps=15")
    lab.resume("a", "steps=20", "writers=[local,tensorboard]", "debug=anomaly")
    assert_same_run(lab["a"], reference("schedule=constant"), unverified=[2])


def test_a_resume_takes_and_records_a_new_learning_rate_but_not_data_of_another_length(lab):
    lab.train("name=a", "schedule=constant", "stop_at=9", expect=75)
    assert "has length 143, but this run began with 144" in lab.resume("a", SHORTER=1, expect=2).output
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


def test_a_folder_in_use_cannot_be_launched_in_and_a_second_ctrl_c_frees_it(lab):
    first = lab.start("name=a", "batch.workers=1", TRIP="hang@6")
    until((lab.path / "hanging0").exists)
    assert "in use" in lab.train("name=a", expect=2).output
    assert json.loads(lab.scaffold("runs", "--json").output)[0]["status"] == "running"
    until(lambda: first.send(signal.SIGINT, group=True) or first.code is not None)
    assert first.code == 130
    until(lambda: not processes_in(lab.path))
    assert json.loads(lab.scaffold("runs", "--json").output)[0]["status"] == "interrupted"
    lab.train("name=a", "stop_at=6", expect=75)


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
    lab.train("name=a", "model._target_=mine.Net", "steps=2", "stop_at=1", expect=75)
    (lab.path / "mine.py").write_text("from parts import Net  # edited\n")
    assert f"Changed since the last launch, code: {lab.path}/mine.py" in lab.resume("a").output
    with zipfile.ZipFile(lab["a"] / "launches/2/code/sources.zip") as archive:
        [name] = [name for name in archive.namelist() if name.endswith("/mine.py")]
        assert b"edited" in archive.read(name)


@pytest.mark.slow
def test_a_compiled_model_resumes_exactly_and_writes_the_plain_keys(lab, reference, resumes):
    resumes("compile=true")
    assert list(weights(lab["a"])) == list(weights(reference()))
    assert torch.equal(weights(lab["a"])["head.weight"], weights(lab["a"])["tied.weight"])
