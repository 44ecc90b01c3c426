"""`scaffold check` passes exact experiments, and names a planted fault of each kind."""

import re
import signal

import pytest

from tests.harness import LAB, ROOT, Process, until

PLAIN = *LAB, "task._target_=research.Plain"
IN_USE = "task._target_=datasets_in_use.Listing data._target_=datasets_in_use.make"
TEXT = ROOT / "README.md"
FAULTY_DATA = "data._target_=research.faulty_data"


def check(lab, *args, expect):
    return Process("-m", "scaffold", "check", *args, cwd=lab.path).wait(expect, timeout=400).output.splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("experiment", [["seed=null"], ["experiment=gan"], ["experiment=char_lm", f"data.path={TEXT}"]])
def test_each_shipped_task_passes_and_leaves_nothing(lab, experiment):
    lines = check(lab, *experiment, expect=0)
    assert lines == re.findall(r"^ok .*", (ROOT / "README.md").read_text(), re.M)
    assert len(lines) == 6
    assert list(lab.path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        ("task._target_=research.Clocked", "run twice: at step 1 the loss differs. Something is not seeded"),
        (
            "model._target_=research.Warming",
            "stopped and resumed: at step 4 the loss differs. Before that step, research.warmth is 0.375 in one",
        ),
        (
            f"{FAULTY_DATA} +data.note=CountsReads",
            "stopped and resumed: at step 4 the batch differs. Before that step, data.train.reads is 96 in one run",
        ),
        (
            "data._target_=research.faulty_sampler",
            "resumed: at step 4 the batch differs. Before that step, data.sampler",
        ),
        ("task._target_=research.GainsIterator", "resumed: task.rows has changed, and is not restored. List it in"),
        (f"{FAULTY_DATA} +data.note=PerWorker", "loader workers: at step 2 the batch differs"),
        (
            "task._target_=research.LearnsFromValidation",
            "evaluations: at step 4 the loss differs. Before that step, task.prior",
        ),
        (
            "task._target_=research.LosesRankState",
            "two processes: at step 4 the loss differs. Before that step, task.helper.at on rank 1",
        ),
    ],
    ids=["clock", "model", "dataset", "sampler", "lost", "workers", "evaluation", "rank"],
)
def test_a_planted_fault_is_named_with_its_first_step(lab, fault, failure):
    checking = Process("-m", "scaffold", "check", *PLAIN, *fault.split(), cwd=lab.path)
    first_failure = until(lambda: re.search(r"^FAIL.*\n", checking.output, re.M), 400, lambda: checking.output)[0]
    if (
        "Clocked" in fault
    ):  # After that failure there is no more to try. The others' further trials would take a minute.
        checking.wait(1)
    checking.send(signal.SIGTERM)
    checking.wait("failure")
    assert failure in first_failure
    assert ("attribute of the task" in first_failure) == ("Warming" in fault)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "task._target_=research.OffPolicy",
        f"{IN_USE} +data.note=files_by_worker batch.workers=2",
    ],
    ids=["objects and timings", "a stream that splits among workers"],
)
def test_correct_code_gets_no_failure_and_no_remark(lab, monkeypatch, setting):
    monkeypatch.setenv("TIMED", "1")
    assert check(lab, *LAB, *setting.split(), expect=0) == re.findall(r"^ok .*", (ROOT / "README.md").read_text(), re.M)


@pytest.mark.slow
def test_a_branch_is_stopped_after_its_own_first_steps_and_a_variable_that_is_lost_gets_the_one_remark(lab):
    lab.train("name=parent", "task._target_=research.Remembers", "steps=10000", "stop_at=8", expect=75)
    lines = check(lab, "branch_from=outputs/parent", expect=0)
    assert lines[1].endswith(
        "the end research.warmth is 6.0 in one run and 3.0 in the other, which matters if a later step reads it"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "message"),
    [("-m", "neither -m nor resume="), ("--script=no.py", "no script no.py"), ("step=1", "Did you mean steps?")],
)
def test_a_mistake_is_no_failed_promise(lab, argument, message):
    [line] = check(lab, argument, expect=2)
    assert message in line


@pytest.mark.slow
def test_a_loss_that_depends_on_how_the_batch_is_cut_fails_the_last_line_alone(lab):
    *others, last = check(lab, *LAB, "task._target_=unlike_plain.Lone", "+task.kind=weighted", expect=1)
    assert last.startswith("FAIL  the same loss however the batch is cut: The loss is a mean over something other")
    assert [line[:2] for line in others] == ["ok"] * 5
