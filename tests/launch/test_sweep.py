import csv
import gc
import json
import re
import signal
import statistics
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scaffold.launch.job_names import job_name
from scaffold.launch.processes import prepare_to_fork
from tests.harness import LAB, SCRIPTS, TRAIN, Process, assert_same_run, contents, on_ranks, processes_in, status, until

SWEEP = "-m", "name=s"


def summary(lab):
    return list(csv.DictReader((lab["s"] / "summary.csv").read_text().splitlines()))


def states(lab):
    return [row["status"] for row in summary(lab)]


@pytest.mark.slow
def test_a_sweep_with_a_failure_and_a_kill_ends_as_its_jobs_would_alone(lab, reference):
    rates, seeds = (0.0001, 0.02), (0, 1)
    args = *SWEEP, "optimizer.lr=1e-4,2e-2", "seed=0,1"
    first = lab.start(*args, TRIP="raise@7", TRIP_SEED=1, ONCE="once")
    until(lambda: len(list(lab["s"].glob("*/checkpoints/latest"))) >= 3)
    first.send(signal.SIGKILL)
    until(lambda: not processes_in(lab.path))
    assert states(lab)[:2] == ["finished", "failed"]
    assert "KeyError: 'tripped'" in (lab.runs()[1] / "train.log").read_text()
    output = lab.train(*args).output
    assert states(lab) == ["finished"] * 4
    scores = {}
    for row in summary(lab):
        overrides = f"optimizer.lr={row['optimizer.lr']}", f"seed={row['seed']}"
        alone = reference(*(each for each in overrides if each not in ("optimizer.lr=0.02", "seed=0")))  # the defaults
        assert_same_run(lab["s"] / row["job"], alone, unverified=[2])
        assert float(row["val/loss"]) == status(alone)["metrics"]["val/loss"]
        scores[float(row["optimizer.lr"]), int(row["seed"])] = status(alone)["best"]["val/loss"]
    winner = min(rates, key=lambda rate: sum(scores[rate, seed] for seed in seeds))
    best = [scores[winner, seed] for seed in seeds]
    top = f"{winner} 2 finished {statistics.mean(best):.5g} ± {statistics.stdev(best):.5g}"
    assert " ".join(output.split("\noptimizer.lr ")[-1].splitlines()[2].split()) == top
    assert re.search(rf"Best checkpoint: \S+/lr-{winner}_seed-{best.index(min(best))}_\w+/checkpoints/best", output)


@pytest.mark.slow
def test_widening_the_grid_runs_only_the_new_points(lab):
    lab.train(*SWEEP, "steps=1", "optimizer.lr=0.01,0.02")
    before = {run: contents(run) for run in lab.runs()}
    output = lab.train(*SWEEP, "steps=1", "seed=1,0", "optimizer.lr=2e-2,1e-2").output
    assert (output.count("already finished"), len(lab.runs())) == (2, 4)
    assert {run: contents(run) for run in before} == before
    assert sorted((row["optimizer.lr"], row["seed"]) for row in summary(lab)) == [
        (rate, seed) for rate in ("0.01", "0.02") for seed in "01"
    ]


VALUES = st.one_of(st.text(), st.floats(allow_nan=False), st.integers(), st.lists(st.integers()), st.none())


@given(st.text(min_size=1).filter(lambda key: key != "seed"), VALUES, VALUES)
def test_job_names_are_safe_short_and_distinct(key, a, b):
    name = job_name({key: a, "seed": 0})
    assert re.fullmatch(r"\w[\w.-]{0,89}", name, re.ASCII)
    assert name == job_name({"seed": 0, key: a})
    assert (name.lower() == job_name({key: b, "seed": 0}).lower()) == (a == b)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "expected"), [("false", ["finished", "failed", "finished"]), ("true", ["finished", "failed"])]
)
def test_a_job_that_dies_fails_alone_unless_told_to_stop_the_sweep(lab, option, expected):
    lab.train(*SWEEP, "seed=0,1,2", "steps=2", f"stop_on_failure={option}", TRIP="SIGSEGV@2", TRIP_SEED=1, expect=1)
    assert states(lab) == expected


@pytest.mark.slow
def test_a_signal_saves_the_running_job_and_the_printed_command_continues(lab, reference):
    sweep = lab.start("-m", "seed=0,1,2", TRIP="dawdle@7", TRIP_SEED=1)
    until((lab.path / "dawdling").exists)
    sweep.send(signal.SIGTERM)
    command = sweep.wait(143).output.split("To continue: ")[1].split()
    assert [(status(run)["status"], status(run)["step"]) for run in lab.runs()] == [
        ("finished", 20),
        ("interrupted", 7),
    ]
    Process(*command[1:], cwd=lab.path).wait()
    assert len(lab.runs()) == 3
    assert_same_run(lab.runs()[1], reference("seed=1"))


def test_nothing_carries_over_between_jobs(lab, reference):
    lab.train(*SWEEP, "task._target_=quirks.Messy", "seed=0,1")
    assert_same_run(lab.runs()[1], reference("seed=1"))


@pytest.mark.slow
def test_groups_and_rank_counts_can_be_swept(lab, reference):
    lab.train(*SWEEP, "optimizer=adamw,sgd", "distributed.nproc=1,2")
    rows = {(row["optimizer"], row["distributed.nproc"]): lab["s"] / row["job"] for row in summary(lab)}
    assert len(rows) == 4
    assert_same_run(rows["adamw", "2"], reference("distributed.nproc=2"))


@pytest.mark.slow
def test_a_run_and_a_sweep_never_share_a_folder(lab):
    lab.train(*SWEEP, "steps=1")
    lab.train("name=a", "steps=1")
    assert "holds a sweep" in lab.train("name=s", expect=2).output
    assert "holds a single run" in lab.train("-m", "name=a", expect=2).output


@pytest.mark.slow
def test_jobs_work_where_processes_are_spawned_as_on_macos_and_windows(lab, reference):
    Process(SCRIPTS / "spawning.py", *LAB, *SWEEP, "distributed.nproc=2", cwd=lab.path, cold=True).wait()
    assert_same_run(lab.runs()[0], reference("distributed.nproc=2"))


@pytest.mark.slow
def test_joblib_gives_each_job_a_gpu_and_the_result_of_its_run_alone(lab, reference):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    args = *SWEEP, "launcher=joblib", "seed=0,1,2"
    sweep = lab.start(*args, cold=True, TRIP="dawdle@7", CUDA_VISIBLE_DEVICES="3,5")
    until(lambda: len(list(lab["s"].glob("*/checkpoints/step_00000005"))) == 2, explain=lambda: sweep.output)
    gpus = [re.search(r"CUDA_VISIBLE_DEVICES +(\S+)", (run / "env.txt").read_text())[1] for run in lab.runs()]
    assert sorted(gpus) == ["3", "5"]
    sweep.send(signal.SIGTERM)
    sweep.wait(143)
    assert states(lab) == ["interrupted"] * 2
    lab.train(*args, cold=True, TRIP="raise@12", TRIP_SEED=0, expect=1)
    assert states(lab) == ["failed", "finished", "finished"]
    assert_same_run(lab.runs()[1], reference("seed=1"))


@pytest.mark.slow
def test_optuna_is_told_the_monitored_metric_and_a_repeat_trains_nothing(lab):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    args = *SWEEP, "search=optuna", "steps=5", "hydra.sweeper.n_trials=3", "optimizer.lr=tag(log,interval(1e-4,1e-1))"
    args += "monitor.metric=val/accuracy", "monitor.mode=max"
    Process(TRAIN, *LAB, *args, cwd=lab.path).wait()
    best = max(row["best/val/accuracy"] for row in json.loads(lab.scaffold("runs", "--json").output))
    assert f"best_value: {best}" in (lab["s"] / "optimization_results.yaml").read_text()
    assert lab.train(*args).output.count("already finished") == len(lab.runs()) == 3


def test_jobs_of_launches_with_different_settings_are_not_averaged_together(lab):
    lab.train(*SWEEP, "seed=0,1", "steps=1", "writers=[]")
    output = lab.train(*SWEEP, "seed=2", "steps=5", "every.log=1", "writers=[]").output
    assert re.findall(r"^(\d+) +(\d) finished", output, re.M) == [("5", "1"), ("1", "2")]


def garbage_outlasts_a_job():
    prepare_to_fork()
    gc.collect()

    def cycle():
        return cycle

    left = weakref.ref(cycle)
    cycle.itself, cycle = cycle, None
    prepare_to_fork()
    gc.collect(generation=1)  # Python seldom makes a full collection in a process that holds torch.
    return left() is not None


def test_what_a_sweeps_leader_leaves_behind_between_jobs_is_collected():
    assert on_ranks(1, garbage_outlasts_a_job) == [False]
