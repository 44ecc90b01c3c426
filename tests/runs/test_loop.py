"""The loop's phases: a real loop goes through them in order, and a call that is out of order is named."""

import re

import pytest

from tests.harness import LAB, SCRIPTS, Process, assert_same_run, bits, logged, status, weights


@pytest.mark.parametrize(
    ("ending", "code", "phases"),
    [
        ("steps=2", 0, "IN_STEP 1, AFTER_STEP 1, IN_STEP 2, AFTER_STEP 2, ENDED 2"),
        ("stop_at=1", 75, "IN_STEP 1, AFTER_STEP 1, STOPPING 2, STOPPING 2"),
        ("name=break_before", 0, "IN_STEP 1, AFTER_STEP 1, IN_STEP 2, LEFT 1"),
        ("name=break_after", 0, "IN_STEP 1, AFTER_STEP 1, IN_STEP 2, AFTER_STEP 2, LEFT 2"),
        ("name=signal_before", 143, "IN_STEP 1, AFTER_STEP 1, IN_STEP 2, AFTER_STEP 2, STOPPING 3, STOPPING 3"),
    ],
)
def test_a_real_loop_goes_through_these_phases_and_steps(lab, ending, code, phases):
    output = Process(SCRIPTS / "noting_phases.py", *LAB, ending, cwd=lab.path).wait(code).output
    assert ", ".join(re.findall(r"^phase (.*)", output, re.MULTILINE)) == phases


def script(lab, *body):
    lines = ["task, data = run.start()", "for step, batch in run.steps():", *(f"    {line}" for line in body)]
    imports = "from scaffold.launch import launch\nfrom scaffold.training import evaluate\n"
    function = "def train(run):\n" + "".join(f"    {line}\n" for line in lines)
    (lab.path / "own.py").write_text(f"{imports}{function}launch(train)\n")
    return lambda *args, expect=0, **env: Process("own.py", *LAB, *args, cwd=lab.path, env=env).wait(expect)


SAVE = "if step % 4 == 0: run.save()"
VALIDATE = "if step % 5 == 0: run.report('val', evaluate(task, data.val))"
SHRINK = "task.model.head.bias.data *= 0.5"


@pytest.mark.parametrize(
    "body", [(SAVE, "task.step(batch)"), ("task.step(batch)", SAVE, SHRINK), ("task.step(batch)", SAVE, VALIDATE)]
)
def test_a_checkpoint_has_the_effect_of_every_line_wherever_the_save_stands(lab, body):
    train = script(lab, *body, "run.log()")
    train("name=whole")
    train("name=a", TRIP="SIGKILL@11", expect=-9)
    train("name=a")
    assert status(lab["a"])["launches"][-1]["step"] > 0
    assert_same_run(lab["a"], lab["whole"], unverified=[2])


def test_the_best_step_is_saved_by_a_loop_that_never_asks(lab):
    script(lab, "task.step(batch)", VALIDATE)("name=a", "monitor.mode=max")
    assert (lab["a"] / "checkpoints/best").resolve().name == "step_00000005"


def test_weights_that_change_below_the_save_of_the_best_step_stop_the_run(lab):
    train = script(lab, "task.step(batch)", VALIDATE, "run.save()", SHRINK)
    assert "Step 5 is the best, but a line below `run.save()` changes" in train("name=a", expect=1).output


def test_a_signal_waits_for_a_validation_if_a_line_below_that_changes_the_state(lab):
    validate = VALIDATE.replace("data.val", "data.val, run.stopping")
    train = script(lab, "task.step(batch)", "run.owes_evaluation", validate, SHRINK)
    train("name=whole")
    train("name=a", TRIP="SIGTERM@10:eval", expect=143)
    train("name=a")
    assert_same_run(lab["a"], lab["whole"])


def test_a_loop_that_makes_its_own_updates_gets_the_average_and_the_unfreezing_too(lab):
    args = "task._target_=research.Plain", "ema=0.9", "freeze=[blocks]", "freeze_until=3"
    script(lab, "task.step(batch)", VALIDATE)("name=whole", *args)
    script(lab, "task.learner.update(task.forward, batch)", VALIDATE)("name=a", *args)
    assert bits(weights(lab["a"], file="ema.pt")) == bits(weights(lab["whole"], file="ema.pt"))
    assert logged(lab["a"]) == logged(lab["whole"])
