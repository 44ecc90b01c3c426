"""Branches, frozen weights, time limits, and tasks without data."""

import csv

import pytest

import scaffold
from scaffold.loading.reading import SUMMARIZED_SAMPLES
from tests.harness import assert_same_run, bits, contents, logged, status, verified, weights

WSD = "schedule=wsd", "schedule.warmup=2"


def test_a_branch_with_no_overrides_ends_as_its_parent_and_never_touches_it(lab, reference):
    parent = reference("checkpoint.keep_every=8")
    before = contents(parent)
    args = f"branch_from={parent}/checkpoints/step_00000008", "name=b"
    lab.train(*args, preset=(), TRIP="SIGKILL@14", expect=-9)
    lab.train(*args, preset=())
    assert_same_run(lab["b"], parent, unverified=[3])
    assert verified(lab["b"])[1] is True
    assert (status(lab["b"])["parent"]["folder"], status(lab["b"])["parent"]["step"]) == (str(parent), 8)
    assert status(lab["b"])["id"] != status(parent)["id"]
    assert contents(parent) == before


@pytest.mark.slow
def test_a_sweep_of_branches_gives_the_runs_that_decayed_from_the_start(lab, reference):
    lab.train("name=a", "schedule=constant", "schedule.warmup=2", "steps=100", "stop_at=12", expect=75)
    lab.train("-m", "name=s", "branch_from=outputs/a", *WSD, "steps=20", "schedule.decay=4,8", preset=())
    rows = list(csv.DictReader((lab["s"] / "summary.csv").open()))
    assert [row["schedule.decay"] for row in rows] == ["4", "8"]
    assert bits(weights(lab["s"] / rows[1]["job"])) == bits(weights(reference(*WSD, "schedule.decay=8")))


def test_a_branch_reads_other_data_from_its_start_but_cannot_change_the_model(lab, reference):
    branch = f"branch_from={reference('checkpoint.keep_every=8')}/checkpoints/step_00000008"
    assert "model.width" in lab.train(branch, "model.width=8", preset=(), expect=2).output
    assert lab.runs() == []
    lab.train(branch, "name=b", "data.train=48", "steps=10", preset=(), READS="reads")
    assert sorted(map(int, (lab.path / "reads").read_text().split()[2 * SUMMARIZED_SAMPLES :])) == list(range(48))


@pytest.mark.slow
def test_frozen_weights_are_stored_once_under_a_schedule_free_optimizer_too(lab, resumes):
    pytest.importorskip("schedulefree")
    optimizer = "optimizer._target_=schedulefree.AdamWScheduleFree", "schedule=constant"
    resumes(*optimizer, "freeze=[blocks]", "checkpoint.frozen=once")
    assert [key for key in weights(lab["a"]) if key.startswith("blocks")] == []
    assert len(weights(lab["a"], file="frozen.pt")["model"]) == 4


def test_the_skipped_updates_are_counted_over_the_whole_run_and_their_steps_are_named(lab):
    args = "name=a", "on_nonfinite=skip"
    lab.train(*args, "stop_at=7", TRIP="nan@2", expect=75)
    assert "step 10 is not finite" in lab.train(*args, TRIP="nan@10").output
    assert (status(lab["a"])["metrics"]["train/skipped_updates"], status(lab["a"])["skipped_steps"]) == (2, [2, 10])


@pytest.mark.slow
def test_a_spike_is_left_out_by_a_branch_but_not_after_the_fact(lab, reference):
    lab.train("name=a", TRIP="nan@10", expect=1)
    assert "would change step 3" in lab.resume("a", "skip_steps=[3]", expect=2).output
    lab.train("branch_from=outputs/a", "name=b", "skip_steps=[10]", preset=(), TRIP="nan@10")
    lab.train("name=c", "on_nonfinite=skip", TRIP="nan@10")
    assert bits(weights(lab["b"])) == bits(weights(lab["c"])) != bits(weights(reference()))
    assert [(step, value) for step, name, value in logged(lab["c"]) if "skipped_updates" in name] == [(12, 1)]


@pytest.mark.slow
def test_a_resume_moves_the_unfreezing_but_not_into_the_past(lab, reference):
    lab.train("name=a", "freeze=[blocks]", "freeze_until=8", "stop_at=6", expect=75)
    assert "freeze_until would change step 6" in lab.resume("a", "freeze_until=5", expect=2).output
    lab.resume("a", "freeze_until=6", "stop_at=7", expect=75)
    assert "freeze_until would change step 7" in lab.resume("a", "freeze_until=null", expect=2).output
    lab.resume("a")
    assert bits(weights(lab["a"])) == bits(weights(reference("freeze=[blocks]", "freeze_until=6")))


def test_frozen_weights_are_stored_once_and_still_load_resume_and_are_checked(lab, reference):
    args = "freeze=[blocks]", "model.width=128", "ema=0.9", "steps=10"
    lab.train("name=a", *args, "checkpoint.frozen=once", TRIP="SIGKILL@7", expect=-9)
    lab.train("name=a", *args, "checkpoint.frozen=once")
    assert logged(lab["a"]) == logged(reference(*args))
    assert len({path.stat().st_ino for path in lab["a"].glob("checkpoints/step_*/frozen.pt")}) == 1
    assert not any(key.startswith("blocks") for key in weights(lab["a"]))
    assert bits(scaffold.load_model(lab["a"]).state_dict()) == bits(weights(reference(*args), "best", "ema.pt"))

    frozen = lab["a"] / "checkpoints/best/frozen.pt"
    frozen.write_bytes(frozen.read_bytes()[:-1])
    assert "frozen.pt does not match" in lab.scaffold("eval", lab["a"], expect=2).output


@pytest.mark.slow
def test_max_minutes_stops_a_run_or_a_sweep_with_75(lab, reference):
    lab.train("name=a", "max_minutes=1e-6", expect=75)
    assert status(lab["a"])["step"] == 1
    lab.resume("a")
    assert_same_run(lab["a"], reference())
    lab.train("-m", "name=s", "seed=0,1", "max_minutes=1e-6", expect=75)
    assert len(lab.runs()) == 2


def test_each_groups_learning_rate_and_the_tokens_are_logged(lab):
    (lab.path / "text.txt").write_text("abcdefgh" * 99)
    args = "experiment=char_lm", "data.path=text.txt", "data.context=8", "model.layers=1", "task.sample_length=1"
    lab.train(*args, "name=a", "steps=4", "schedule.warmup=0", "every.log=1", "+lr_factors={positions:2}", preset=())
    values = {(step, name): value for step, name, value in logged(lab["a"])}
    assert [values[step, "train/tokens"] for step in (1, 4)] == [12 * 8, 4 * 12 * 8]
    assert {value for (step, name), value in values.items() if step == 1 and "lr/" in name} == {2e-3, 4e-3}
    assert "perf/tokens_per_second" in (lab["a"] / "metrics.jsonl").read_text()


def test_a_task_that_makes_its_own_samples_resumes_exactly(lab, resumes):
    resumes("data=none", "task._target_=quirks.Residual")
    assert logged(lab["a"])[0][2] > 3 * status(lab["a"])["metrics"]["train/loss"]
