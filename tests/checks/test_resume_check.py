"""A resume redoes a step that it knows, and says whether it got the same."""

import json
import random
import re
import shutil
import signal

import pytest

from tests.harness import LAB, ROOT, Process, assert_same_run, contents, logged, status, verified, weights

PLAIN = "task._target_=research.Plain"


def test_a_killed_run_is_verified_in_one_line(lab):
    lab.train("name=a", TRIP="SIGKILL@20:test", expect=-9)
    shutil.rmtree(lab["a"] / "checkpoints/step_00000020")
    lines = [line for line in lab.resume("a").output.splitlines() if "redone" in line]
    assert lines == [
        "Verified: the saved state is restored, and step 17 was redone with the same loss, weights and buffers."
    ]
    assert verified(lab["a"]) == [None, True]
    assert "verified" not in lab.scaffold("runs").output


@pytest.mark.parametrize("batchnorm", [pytest.param(False, marks=pytest.mark.slow), True])
def test_buffers_that_depend_on_the_number_of_processes_are_warned_of(lab, batchnorm):
    args = "name=a", "determinism=exact", "batch.micro=4", f"model.batchnorm={batchnorm}"
    lab.train(*args, "stop_at=7", expect=75)
    output = lab.train(*args, "distributed.nproc=2", "stop_at=9", expect=75).output
    assert ("but the buffers differ" in output) == batchnorm
    assert ("Verified" in output) != batchnorm
    assert status(lab["a"])["launches"][-1].get("buffers_differ", False) == batchnorm
    assert verified(lab["a"]) == [None, True]


def test_a_step_that_differs_for_no_known_reason_goes_on_and_its_checkpoint_is_kept(lab):
    lab.train("name=a", "model._target_=research.Erratic", "stop_at=7", "checkpoint.keep=1", expect=75)
    output = lab.resume("a").output
    assert "Step 8 was redone, and its batch is the same, but its computation differs, in the loss, weights" in output
    assert "suspect a nondeterministic kernel" in output
    assert (status(lab["a"])["status"], verified(lab["a"])) == ("finished", [None, False])
    assert (lab["a"] / "checkpoints/step_00000007/model.pt").exists()
    assert json.loads(lab.scaffold("runs", "--json").output)[0]["verified"] is False


FAULTY = "name=a", PLAIN, "data._target_=research.faulty_data", "+data.note=Points"


def test_other_data_of_the_same_length_stops_a_resume_and_an_evaluation(lab, monkeypatch):
    lab.train(*FAULTY, "stop_at=7", expect=75)
    before = contents(lab["a"])
    assert "data.train has other samples" in lab.resume("a", "optimizer.lr=0.5", DATA_SEED=2, expect=2).output
    assert contents(lab["a"]) == before
    monkeypatch.setenv("DATA_SEED", "2")
    assert "data.train has other samples" in lab.scaffold("eval", lab["a"], "--split=train", expect=2).output
    lab.scaffold("eval", lab["a"], "--split=val")


def test_a_change_that_only_the_redone_batch_shows_stops_the_resume(lab):
    args = *FAULTY[:-1], "+data.note=MostlyAlike"
    lab.train(*args, "stop_at=7", expect=75)
    assert "its data differs" in lab.train(*args, DATA_SEED=2, expect=2).output
    assert (status(lab["a"])["saved"], verified(lab["a"])) == (7, [None, False])
    lab.train(*args)
    assert verified(lab["a"]) == [None, False, True]
    assert "verified" not in lab.scaffold("runs").output


@pytest.mark.parametrize(("change", "is_reset"), [("data.val=50", True), ("data.noise=0.3", False)])
def test_another_validation_set_starts_the_scores_anew_and_keeps_the_old_best(lab, change, is_reset):
    args = "name=a", "monitor.mode=max", "checkpoint.keep=1"  # The first validation is then the best.
    lab.train(*args, "stop_at=7", expect=75)
    lab.resume("a", change)
    assert (status(lab["a"])["best"]["step"] > 5) == is_reset
    assert (lab["a"] / "checkpoints/step_00000005/model.pt").exists()


def test_what_is_known_to_have_changed_is_named_and_a_secret_is_not_stored(lab):
    (lab.path / "mine.py").write_text("from parts import Net\n")
    args = "name=a", "model._target_=mine.Net", "model.dropout=${oc.env:RATE}"
    secret = str(random.uniform(0.1, 0.2))
    lab.train(*args, "stop_at=7", RATE=secret, expect=75)
    (lab.path / "mine.py").write_text("from parts import Net  # edited\n")
    recorded = status(lab["a"])
    recorded["launches"][0] |= {"cpu_kernels": "Z80", "gpu": "Voodoo", "threads": 9}
    (lab["a"] / "status.json").write_text(json.dumps(recorded))
    [warning] = [line for line in lab.train(*args, RATE="0.5", expect=2).output.splitlines() if "was redone" in line]
    for words in (
        "mine.py changed",
        "RATE (for model.dropout)",
        "kernels: Z80",
        "GPU: Voodoo",
        "threads: 9 -> 1",
    ):
        assert words in warning
    assert not any(secret.encode() in data for data in contents(lab["a"]).values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("optimizer.lr=0.5", None),
        ("data.noise=0.5", None),
        ("batch.micro=6", None),
        ("distributed.nproc=2", None),
        ("distributed=fsdp", None),
        ("determinism=fast", True),
        ("monitor.patience=9 every.eval=2 batch.workers=1", True),
    ],
)
def test_a_requested_change_raises_no_alarm_even_a_launch_later(lab, change, expected):
    lab.train("name=a", "stop_at=7", expect=75)
    lab.resume("a", *change.split(), "stop_at=7", expect=75)
    assert "is not bitwise identical" not in lab.resume("a", "stop_at=9", expect=75).output
    assert verified(lab["a"])[-1] is expected


@pytest.mark.slow
@pytest.mark.parametrize("content", ["", '{"batch": 1, "loss": 1, "weights": 1, "buffers": 1, "launch": 1}'])
def test_a_damaged_fingerprint_costs_only_the_verification(lab, reference, content):
    lab.train("name=a", "stop_at=7", expect=75)
    (lab["a"] / "checkpoints/latest/next_step.json").write_text(content)
    lab.resume("a")
    assert_same_run(lab["a"], reference(), unverified=[2])
    assert verified(lab["a"]) == [None, None]


@pytest.mark.slow
@pytest.mark.parametrize("trip", ["raise@8", "raise@8#1"])
def test_an_error_in_the_step_after_a_stop_does_not_spoil_the_stop(lab, reference, trip):
    ranks = f"distributed.nproc={2 if '#' in trip else 1}"
    assert "Traceback" not in lab.train("name=a", ranks, "stop_at=7", TRIP=trip, expect=75).output
    assert (status(lab["a"])["status"], status(lab["a"])["step"]) == ("interrupted", 7)
    lab.resume("a")
    assert_same_run(lab["a"], reference(ranks), unverified=[2])


def own_loop(lab, *edits):
    """train.py, with lines of the user's."""
    text = (ROOT / "train.py").read_text()
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    (lab.path / "loop.py").write_text(text)
    return lambda *args, expect=0, **env: Process("loop.py", *LAB, *args, cwd=lab.path, env=env).wait(expect)


STEP = "        run.track(task.step(batch))\n"


def test_a_signal_in_a_validation_that_comes_before_its_step_does_not_cost_that_step(lab):
    validate = "        if step.due(run.every.eval):\n            validate()\n"
    train = own_loop(lab, validate, "", STEP, validate + STEP)
    train("name=whole", "every.eval=4")
    train("name=a", "every.eval=4", TRIP="SIGTERM@7:eval", expect=143)
    train("name=a", "every.eval=4")
    assert_same_run(lab["a"], lab["whole"])


def test_the_step_after_a_stop_leaves_nothing_but_its_fingerprint(lab):
    before = "        run.writers.write_scalar('mine', step, step)\n        task.model.blocks[0][2].p = run.step / 40\n"
    train = own_loop(lab, STEP, before + STEP + "        print('did', step)\n")
    output = train("name=a", "stop_at=7", expect=75).output
    assert ("did 7" in output, "did 8" in output) == (True, False)
    assert max(step for step, _, _ in logged(lab["a"])) == status(lab["a"])["step"] == 7
    train("name=a")
    assert verified(lab["a"]) == [None, True]


def test_a_loop_that_makes_its_own_updates_is_verified_too(lab):
    train = own_loop(lab, "task.step(batch)", "task.learner.update(task.forward, batch)")
    train("name=whole")
    train("name=a", "stop_at=5", expect=75)
    train("name=a")
    assert_same_run(lab["a"], lab["whole"])
    assert verified(lab["a"]) == [None, True]


def test_a_line_between_the_step_and_track_raises_no_alarm(lab):
    lines = "        values = task.step(batch)\n        task.model.head.bias.data *= 0.9\n        run.track(values)\n"
    train = own_loop(lab, STEP, lines)
    train("name=a", "steps=4", "stop_at=2", expect=75)
    train("name=a", "steps=4")
    assert verified(lab["a"]) == [None, True]


def test_a_tracked_value_is_taken_as_it_is_then(lab):
    lines = "        total += 1\n        run.track({'array': total, 'mean': Mean(total.sum(), count.add_(1))})\n"
    setup = "import numpy, torch\nfrom scaffold.training import Mean\ntotal, count = numpy.zeros(()), torch.zeros(())\n"
    own_loop(lab, STEP, STEP + lines, "def train(run: Run) -> None:\n", setup + "def train(run):\n    global total\n")(
        "name=a"
    )
    assert {(3, "train/array", 2.0), (3, "train/mean", 1.0)} <= set(logged(lab["a"]))


SECOND_REPORT = "            validate()\n            run.report('other', evaluate(task, data.test, stop=STOP))\n"


@pytest.mark.slow
@pytest.mark.parametrize("trip", ["SIGTERM@5:eval", "SIGTERM@10:eval", "SIGTERM@10", "SIGTERM@10:test"])
def test_a_signal_in_either_of_two_evaluations_loses_no_point(lab, trip):
    train = own_loop(lab, "            validate()\n", SECOND_REPORT.replace("STOP", "run.stopping"))
    train("name=whole")
    train("name=a", TRIP=trip, expect=128 + signal.SIGTERM)
    assert status(lab["a"])["step"] == int(trip.split("@")[1].split(":")[0])
    train("name=a")
    assert_same_run(lab["a"], lab["whole"])


def test_a_second_evaluation_that_the_user_cuts_short_is_redone_from_the_checkpoint_before(lab):
    stop = "lambda: step == 10 and 'CUT' in __import__('os').environ"
    train = own_loop(lab, "            validate()\n", SECOND_REPORT.replace("STOP", stop))
    train("name=whole")
    assert "Stopped after step 8" in train("name=a", CUT=1, expect=75).output
    train("name=a")
    assert_same_run(lab["a"], lab["whole"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "lines", [STEP + "        if step == 7 and LEAVE: break\n", "        if step == 8 and LEAVE: break\n" + STEP]
)
def test_a_loop_left_early_says_so_stays_ended_through_a_kill_and_goes_on_when_asked(lab, reference, lines):
    train = own_loop(lab, STEP, lines.replace("LEAVE", "run.config.resume is None"))
    told = "it ended at step 7 of 20. To go on, launch with resume="
    assert told in train("name=a", TRIP="SIGKILL@7:test", expect=-9).output
    for _ in range(2):
        assert told in train("name=a").output
        assert (status(lab["a"])["status"], status(lab["a"])["step"]) == ("finished", 7)
    Process("loop.py", "resume=outputs/a", cwd=lab.path).wait()
    assert_same_run(lab["a"], reference(), unverified=[2, 3])
    assert "left early" not in train("name=a").output


@pytest.mark.parametrize("other", ["batch.workers=1", pytest.param("distributed.nproc=2", marks=pytest.mark.slow)])
def test_the_loops_own_draws_are_the_same_in_every_launch_and_on_every_rank(lab, other):
    draw = "os.write(1, b'drew %d %r %r %r\\n' % ({}, torch.rand(()).item(), numpy.random.rand(), random.random()))\n"
    train = own_loop(
        lab,
        *("from scaffold.launch", "import os, random, numpy, torch\nfrom scaffold.launch"),
        *("    def validate", f"    {draw.format(0)}    def validate"),
        *(STEP, f"        {draw.format('step')}{STEP}"),
        *("    if data.test", f"    {draw.format(99)}    if data.test"),
    )

    def draws(*launches):
        return {found for launch in launches for found in re.findall(r"drew (\d+) (\S+ \S+ [\d.e-]+)", launch.output)}

    whole = draws(train("name=whole"))
    assert len({numbers for _, numbers in whole}) == len(whole) == 22
    assert draws(train("name=a", "stop_at=5", expect=75), train("name=a", other, "every.eval=2")) == whole


@pytest.mark.parametrize("change", ["task.model.head.bias.data.fill_(7)", "task.threshold = 0.3", "pass"])
def test_a_save_after_the_loop_writes_what_has_changed_and_says_where(lab, change):
    train = own_loop(lab, "    if data.test", f"    {change}\n    run.save()\n    if data.test")
    folder = lab["a"] / "after_training"
    assert (str(folder) in train("name=a", "steps=2").output) == folder.exists() == (change != "pass")
    if "bias" in change:
        lab.train("name=b", f"init_from={folder}", "steps=0")
        assert weights(lab["b"])["head.bias"].tolist() == [7] * 3 != weights(lab["a"])["head.bias"].tolist()
