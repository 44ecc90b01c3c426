"""`scaffold check` passes exact experiments, and names a planted fault of each kind."""

import re

import pytest

from tests.harness import LAB, ROOT, Process

PLAIN = *LAB, "task._target_=research.Plain"
FAULTY_DATA = "data._target_=research.faulty_data"


def check(lab, *args, expect):
    return Process("-m", "scaffold", "check", *args, cwd=lab.path).wait(expect, timeout=400).output.splitlines()


@pytest.mark.slow
@pytest.mark.parametrize(
    "experiment", ["seed=null", "experiment=gan", "experiment=char_lm", "experiment=fashion_mnist"]
)
def test_the_shipped_experiments_pass_and_leave_nothing(lab, experiment):
    debian_data = "/usr/share/datasets/fashion-mnist"
    data = {
        "experiment=char_lm": [f"data.path={ROOT / 'README.md'}"],
        "experiment=fashion_mnist": [f"data.root={debian_data}"],
    }
    if "fashion" in experiment and not (ROOT / debian_data).exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    lines = check(lab, experiment, *data.get(experiment, ()), expect=0)
    assert lines == re.findall(r"^ok .*", (ROOT / "README.md").read_text(), re.M)
    assert len(lines) == 5
    assert list(lab.path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        ("task._target_=research.Clocked", "run twice: at step 1 the loss differs. Something is not seeded"),
        (
            "model._target_=research.Warming",
            "stopped and resumed: at step 4 the loss differs. Before that step, model.blocks.1.warmth is 0.375 in one",
        ),
        (
            f"{FAULTY_DATA} +data.note=CountsReads",
            "stopped and resumed: at step 4 the batch differs. Before that step, data.train.reads is 96 in one run",
        ),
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
    ids=["clock", "model", "dataset", "workers", "evaluation", "rank"],
)
def test_a_planted_fault_is_named_with_its_first_step(lab, fault, failure):
    first_failure = next(line for line in check(lab, *PLAIN, *fault.split(), expect=1) if line.startswith("FAIL"))
    assert failure in first_failure


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argument", "message"),
    [("-m", "neither -m nor resume="), ("--script=no.py", "no script no.py"), ("step=1", "Did you mean steps?")],
)
def test_a_mistake_is_no_failed_promise(lab, argument, message):
    [line] = check(lab, argument, expect=2)
    assert message in line
