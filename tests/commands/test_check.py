"""`scaffold check` passes exact experiments, and names a planted fault of each kind."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from scaffold.commands.check import run_tests
from scaffold.commands.trials import Experiment, Verdict
from tests.harness import LAB, ROOT, TRAIN, Process

PLAIN = *LAB, "task._target_=research.Plain"
IN_USE = "task._target_=datasets_in_use.Listing data._target_=datasets_in_use.make"
TEXT = ROOT / "README.md"
FAULTY_DATA = "data._target_=research.faulty_data"
ALL_OK = [Verdict("ok")] * 6


def check(lab, *args, expect):
    """Run the real command, which starts a new interpreter for each of up to 11 launches."""
    return Process("-m", "scaffold", "check", *args, cwd=lab.path).wait(expect, timeout=400).output.splitlines()


@dataclass
class WarmScratch:
    """Stands in for `Scratch`, and forks each launch from a process that has already imported torch."""

    path: Path

    def run(self, command, env):
        process = Process(*command[1:], cwd=self.path, env=env).wait(None)
        return subprocess.CompletedProcess(command, process.code, stderr=process.output)


def results(lab, *args):
    """Yield the title and the verdict of each test. A test runs only when its result is asked for."""
    return run_tests(Experiment(Path(TRAIN), list(args), WarmScratch(lab.path)))


def verdicts(lab, *args):
    return [verdict for _, verdict in results(lab, *args)]


@pytest.mark.slow
def test_the_command_prints_what_the_manual_shows_and_leaves_nothing(lab):
    lines = check(lab, "experiment=gan", "seed=null", expect=0)
    assert lines == re.findall(r"^ok .*", (ROOT / "docs/reproducibility.md").read_text(), re.M)
    assert len(lines) == 6
    assert list(lab.path.iterdir()) == []


@pytest.mark.slow
def test_after_a_run_that_does_not_repeat_the_command_skips_the_rest_and_exits_with_1(lab):
    failure, skipped = check(lab, *PLAIN, "task._target_=research.Clocked", expect=1)
    assert failure.startswith("FAIL  bitwise identical when run twice: at step 1 the loss differs. Something is not s")
    assert skipped.startswith("skip  the other tests")


@pytest.mark.slow
@pytest.mark.parametrize(
    "args",
    [
        [],
        ["experiment=char_lm", f"data.path={TEXT}", "model.layers=1", "task.sample_length=5"],
        [*LAB, "task._target_=research.OffPolicy"],
        [*LAB, *IN_USE.split(), "+data.note=files_by_worker", "batch.workers=2"],
    ],
    ids=["digits", "char_lm", "objects and timings", "an IterableDataset that shards across workers"],
)
def test_correct_code_gets_no_failure_and_no_remark(lab, monkeypatch, args):
    monkeypatch.setenv("TIMED", "1")
    assert verdicts(lab, *args) == ALL_OK


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        (
            "model._target_=research.Warming",
            "stopped and resumed: at step 4 the loss differs. Before that step, research.warmth is 0.375 in one",
        ),
        (
            f"{FAULTY_DATA} +data.note=CountsReads",
            "DataLoader workers: at step 1 the batch differs. Before that step, data.train.reads is",
        ),
        (
            "data._target_=research.faulty_sampler",
            "resumed: at step 4 the batch differs. Before that step, data.sampler",
        ),
        ("task._target_=research.GainsIterator", "resumed: task.rows has changed, and is not restored. List it in"),
        (f"{FAULTY_DATA} +data.note=PerWorker", "DataLoader workers: at step 2 the batch differs"),
        (
            "task._target_=research.LearnsFromValidation",
            "evaluations: at step 4 the loss differs. Before that step, task.prior",
        ),
        (
            "task._target_=research.LosesRankState",
            "two processes: at step 4 the loss differs. Before that step, task.helper.at on rank 1",
        ),
    ],
    ids=["model", "dataset", "sampler", "lost", "workers", "evaluation", "rank"],
)
def test_a_planted_fault_is_named_with_its_first_step(lab, fault, failure):
    tests = results(lab, *PLAIN, *fault.split())
    first_failure = next(f"{title}: {verdict.detail}" for title, verdict in tests if verdict.word == "FAIL")
    assert failure in first_failure
    assert ("attribute of the task" in first_failure) == ("Warming" in fault)


@pytest.mark.slow
def test_a_branch_is_stopped_after_its_own_first_steps_and_a_variable_that_is_lost_gets_the_one_remark(lab):
    lab.train("name=parent", "task._target_=research.Remembers", "steps=10000", "stop_at=8", expect=75)
    found = verdicts(lab, "branch_from=outputs/parent")
    assert "FAIL" not in [verdict.word for verdict in found]
    assert found[1].detail.endswith(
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
def test_a_loss_that_depends_on_the_micro_batch_size_fails_only_the_last_test(lab):
    *others, last = verdicts(lab, *LAB, "task._target_=unlike_plain.Lone", "+task.kind=scaled")
    assert last.word == "FAIL"
    assert last.detail.startswith("The loss is a mean over something other")
    assert [verdict.word for verdict in others] == ["ok"] * 5
