"""Successive halving, paired keys, and the names of a sweep's jobs."""

import shlex
import signal

import pytest
from omegaconf import OmegaConf

from tests.harness import assert_same_run, bits, contents, logged, status, weights

slow = pytest.mark.slow
RATES = "optimizer.lr=1e-6,1e-5,1e-3,0.02"
HALVING = "-m", "name=s", RATES, "halving.at=[25%,50%]"


def jobs_by(lab, *keys):
    configs = {path.parent: OmegaConf.load(path) for path in lab["s"].glob("*/config.yaml")}
    return {tuple(OmegaConf.select(config, key) for key in keys): job for job, config in configs.items()}


def steps_by_rate(lab):
    return {rate: status(job)["step"] for (rate,), job in jobs_by(lab, "optimizer.lr").items()}


def test_the_survivor_equals_its_own_run_and_a_repeat_changes_nothing(lab, reference):
    said = lab.train(*HALVING).output
    assert steps_by_rate(lab) == {1e-6: 5, 1e-5: 5, 1e-3: 10, 0.02: 20}
    jobs = jobs_by(lab, "optimizer.lr")
    assert_same_run(jobs[0.02,], reference())
    assert said.count("1 dropped at step 5") == 2 and "1 dropped at step 10" in said
    assert "Error" not in said
    assert lab.scaffold("runs", "outputs/s", "--status", "dropped").output.count("dropped by halving") == 3
    before = {job: contents(job) for job in jobs.values()}
    lab.train(*HALVING)
    assert {job: contents(job) for job in jobs.values()} == before

    lab.train(f"resume={jobs[1e-3,]}", preset=())
    assert_same_run(jobs[1e-3,], reference("optimizer.lr=1e-3"))


@slow
def test_a_validation_that_halving_adds_is_logged_but_changes_nothing(lab, reference):
    options = "monitor.patience=1", "monitor.mode=max", "every.eval=8"  # Any further validation would end the run.
    lab.train("-m", "name=s", "optimizer.lr=0.02,0.03", "halving.at=[3,1ep]", *options)
    [job] = [job for job in lab.runs() if status(job)["status"] == "finished"]
    alone = reference(f"optimizer.lr={OmegaConf.load(job / 'config.yaml').optimizer.lr}", *options)
    assert bits(weights(job)) == bits(weights(alone)) and status(job)["best"] == status(alone)["best"]
    assert {step for step, name, _ in set(logged(job)) - set(logged(alone)) if name == "val/loss"} == {3, 6}


@slow
@pytest.mark.parametrize("trip", ["SIGTERM@5", "SIGTERM@8", "SIGKILL@8", "SIGKILL@14"])
def test_the_same_configs_survive_after_a_stop_or_a_kill(lab, reference, trip):
    lab.train(*HALVING, TRIP=trip, expect=128 + signal.SIGTERM if "TERM" in trip else 1)
    lab.train(*HALVING)
    assert steps_by_rate(lab) == {1e-6: 5, 1e-5: 5, 1e-3: 10, 0.02: 20}
    assert bits(weights(jobs_by(lab, "optimizer.lr")[0.02,])) == bits(weights(reference()))


@slow
def test_seeds_go_on_together_and_a_config_with_a_failed_job_is_dropped(lab):
    sweep = "-m", "name=s", "optimizer=sgd", "optimizer.lr=1e-6,0.1,1e30", "seed=0,1", "halving.at=[5]"
    lab.train(*sweep, "halving.keep=0.3", expect=1)
    states = {key: status(job)["status"] for key, job in jobs_by(lab, "optimizer.lr", "seed").items()}
    expected = {1e-6: "interrupted", 0.1: "finished", 1e30: "failed"}
    assert states == {(rate, seed): state for rate, state in expected.items() for seed in (0, 1)}


@slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit", "torchrun"])
def test_halving_works_under_each_launcher(lab, launcher):
    if launcher == "torchrun":
        lab.torchrun("--standalone --nproc-per-node=2", *HALVING).wait()
    else:
        pytest.importorskip(f"hydra_plugins.hydra_{launcher}_launcher")
        lab.train(*HALVING, "launcher=joblib" if launcher == "joblib" else "hydra/launcher=submitit_local", cold=True)
    assert steps_by_rate(lab) == {1e-6: 5, 1e-5: 5, 1e-3: 10, 0.02: 20}


def test_zipped_keys_advance_together_and_may_repeat_a_value(lab):
    zipped = "optimizer.lr=0.1,0.1,0.2", "seed=0,1", "batch.size=6,12,12", "zip_keys=[optimizer.lr,batch.size]"
    lab.train("-m", "name=s", "steps=1", *zipped)
    pairs = (0.1, 6), (0.1, 12), (0.2, 12)
    assert set(jobs_by(lab, "optimizer.lr", "batch.size", "seed")) == {(*pair, n) for pair in pairs for n in (0, 1)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("-m seed=0,1 optimizer.lr=1,2,3 zip_keys=[seed,optimizer.lr]", "seed has 2, optimizer.lr has 3"),
        ("-m seed=0,1 zip_keys=[seed,lr]", "zip_keys names lr"),
        ("-m seed=0,1 halving.at=[50%,25%]", "must rise"),
        ("-m seed=0,1 halving.at=[5] writers=[console]", "add local to writers"),
        ("-m seed=0,1 halving.at=[5] halving.keep=1", "halving.keep=1 must be"),
        ("halving.at=[5]", "add -m"),
        ("-m schedule=cosine,constant schedule.floor=0.1", "schedule.floor"),
    ],
)
def test_a_mistake_is_named_before_any_job_starts(lab, overrides, message):
    assert message in lab.train(*overrides.split(), expect=2).output
    assert not lab.outputs.exists()


def test_a_key_of_all_the_swept_options_may_be_set(lab):
    lab.train("-m", "name=s", "steps=1", "schedule=cosine,linear", "schedule.floor=0.25", preset=())
    assert len(lab.runs()) == 2 and set(jobs_by(lab, "schedule.floor")) == {(0.25,)}


def test_a_stopped_sweep_shows_its_values_and_a_command_that_finishes_it(lab):
    said = lab.train("-m", "name=s", "optimizer.lr=0.01,0.02", "stop_at=6", expect=75).output
    for job in lab.runs():
        assert f"1 interrupted at step 6  {status(job)['best']['val/loss']:.5g}" in said
    lab.train(*shlex.split(said.rpartition("To continue: ")[2])[2:], preset=())
    assert [status(job)["status"] for job in lab.runs()] == ["finished"] * 2


@slow
def test_seeds_can_be_added_for_each_config_in_turn(lab):
    lab.train("-m", "name=s", "steps=1", "optimizer.lr=0.01,0.02")
    for rate in (0.02, 0.01):
        lab.train("-m", "name=s", "steps=1", f"optimizer.lr={rate}", "seed=0,1")
    assert len(lab.runs()) == 4
    assert set(jobs_by(lab, "optimizer.lr", "seed")) == {(0.01, 0), (0.01, 1), (0.02, 0), (0.02, 1)}


@pytest.mark.parametrize(
    ("override", "folder"),
    [("name=1.10", "outputs/1.10"), ("name=1e3", "outputs/1e3"), ("hydra.run.dir={}/0.10", "0.10")],
)
def test_a_folder_whose_name_looks_like_a_number_keeps_it(lab, override, folder):
    said = lab.train(override.format(lab.path), "stop_at=1", expect=75).output
    lab.train(*shlex.split(said.rpartition("To continue: ")[2])[2:], "stop_at=2", preset=(), expect=75)
    assert status(lab.path / folder)["step"] == 2
