"""The loop's phases: a real loop goes through them in order, and a call that is out of order is named."""

import re

import pytest

from tests.harness import LAB, SCRIPTS, Process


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


@pytest.mark.parametrize("update", ["task.step(batch)", "task.learner.update(task.forward, batch)"])
@pytest.mark.parametrize("saves_first", [True, False])
def test_a_save_that_comes_before_its_steps_update_is_warned_of(lab, update, saves_first):
    first, second = ["if step == 2: run.save()", update][:: 1 if saves_first else -1]
    lines = ["task, _ = run.start()", "for step, batch in run.steps():", f"    {first}", f"    {second}"]
    body = "".join(f"    {line}\n" for line in lines)
    (lab.path / "own.py").write_text(f"from scaffold.launch import launch\ndef train(run):\n{body}launch(train)\n")
    output = Process("own.py", *LAB, "steps=4", cwd=lab.path).wait().output
    assert re.findall(r"Warning: (.{34})", output) == ["Step 2 was saved before its update"] * saves_first
