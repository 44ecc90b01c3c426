"""The table of phases at the head of runs/loop.py is the one that the code follows."""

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
