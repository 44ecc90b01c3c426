"""The loop's phases: the code follows the table at the head of runs/loop.py, and names a call that is out of order."""

import re

import pytest

from scaffold.runs import loop
from scaffold.runs.loop import TRANSITIONS, Phase
from tests.harness import LAB, SCRIPTS, Process


def test_the_header_has_each_phase_with_its_transitions():
    rows = re.findall(r"^\| ([A-Z_]+) \|.*?\|(.*?)\|", loop.__doc__, re.MULTILINE)
    written = {Phase[name]: {Phase[word] for word in re.findall(r"[A-Z_]+", nexts)} for name, nexts in rows}
    assert written == {phase: nexts - {Phase.STOPPING} for phase, nexts in TRANSITIONS.items()}
    assert [phase for phase in Phase if Phase.STOPPING not in TRANSITIONS[phase]] == [Phase.STOPPING]


@pytest.mark.parametrize(
    ("ending", "code", "phases"),
    [
        ("steps=2", 0, "IN_STEP 1, AFTER_STEP 1, IN_STEP 2, AFTER_STEP 2, ENDED 2"),
        ("stop_at=1", 75, "IN_STEP 1, AFTER_STEP 1, STOPPING 2"),
        ("name=break_before", 0, "IN_STEP 1, AFTER_STEP 1, IN_STEP 2, LEFT 1"),
        ("name=break_after", 0, "IN_STEP 1, AFTER_STEP 1, IN_STEP 2, AFTER_STEP 2, LEFT 2"),
        ("name=signal_before", 143, "IN_STEP 1, AFTER_STEP 1, IN_STEP 2, AFTER_STEP 2, STOPPING 3"),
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
