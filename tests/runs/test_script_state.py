"""State outside the task is saved too, or a resume stops: in the loop's variables, the datasets and the modules."""

import json
import textwrap

import pytest

from tests.harness import LAB, Process, assert_same_run, bits, status, verified, weights

TEMPLATE = """
import itertools, time
import numpy, torch, tqdm
from scaffold.launch import launch
from scaffold.training import evaluate
{top}

def train(run):
    task, data = run.start()
    bias = task.model.head.bias
{before}
    for {target} in {steps}:
        values = task.step(batch)
        run.track(values)
{body}
        if step.due(run.every.log):
            run.log()
        if step.due(run.every.eval):
            run.report("val", evaluate(task, data.val))
        if step.due(run.every.save):
            run.save()
{after}

launch(train)
"""


def script(lab, body, before="", top="", after="", steps="run.steps()", target="step, batch"):
    def block(text, depth):
        return textwrap.indent(textwrap.dedent(text).strip("\n"), " " * depth)

    blocks = {"top": block(top, 0), "before": block(before, 4), "body": block(body, 8), "after": block(after, 4)}
    (lab.path / "own.py").write_text(TEMPLATE.format(steps=steps, target=target, **blocks))
    return lambda *args, expect=0: Process("own.py", *LAB, "steps=12", *args, cwd=lab.path).wait(expect).output


def assert_resumes_exactly(lab, train, *args, then=()):
    output = train("name=whole", *args)
    for stop in (5, 9):
        output += train("name=a", *args, *then, f"stop_at={stop}", expect=75)
    output += train("name=a", *args, *then)
    assert_same_run(lab["a"], lab["whole"])
    assert "Warning" not in output


METER = """
class Meter:
    total = 0
    def add(self, value):
        self.total += value
"""
SAVED = {
    "a counter that matters only later": {
        "before": "cuts = 0",
        "body": "if step % 4 == 0:\n    cuts += 1\n    bias.data *= 0.5**cuts",
    },
    "a number that the body creates": {
        "body": "smooth = 1.0 if step == 1 else smooth * 0.9\nbias.data *= smooth",
    },
    "objects, an RNG and a closure": {
        "top": METER,
        "before": """
            meter, seen, rng, calls = Meter(), [], numpy.random.default_rng(0), 0
            def count():
                nonlocal calls
                calls += 1
        """,
        "body": "count(); seen.append(rng.random()); meter.add(sum(seen))\nbias.data *= 1 - meter.total / calls / 99",
    },
    "a module with its optimizer": {
        "before": "probe = torch.nn.Linear(3, 1)\noptimizer = torch.optim.Adam(probe.parameters(), 0.1)",
        "body": """
            optimizer.zero_grad(); probe(bias.detach()).square().sum().backward(); optimizer.step()
            bias.data += 0.1 * probe.weight.data[0]
        """,
    },
    "timings, aliases and a progress bar": {
        "before": "last, model, optimizer = time.time(), task.model, task.learner.optimizer\n"
        "steps = tqdm.tqdm(itertools.islice(run.steps(), 99), disable=True)",
        "body": "last = time.time()",
        "steps": "steps",
    },
    "an iterator around the loop": {
        "before": "steps = map(tuple, run.steps())",
        "body": "pass",
        "steps": "steps",
    },
    "a module's and a class's variables": {
        "top": METER + "COUNT = 0\nSEEN = []\ndef count():\n    global COUNT\n    COUNT += 1",
        "body": "count(); Meter.total += 2; SEEN.append(1)\n"
        "if step == 11: bias.data *= COUNT + Meter.total + len(SEEN)",
    },
    "a module's flag and records beside a cache": {
        "top": "DONE, CACHE, ROWS = False, None, []\ndef once(step):\n    global DONE, CACHE\n"
        "    CACHE = CACHE or torch.nn.Tanh()\n    ROWS.append({'step': step})\n"
        "    is_due, DONE = step % 4 == 3 and not DONE, DONE or step % 4 == 3\n    return is_due",
        "body": "if once(int(step)) or step == 12: bias.data += len(ROWS)",
    },
    "a second loader's generator": {
        "before": "others = torch.utils.data.DataLoader(range(99), shuffle=True, generator=torch.Generator())",
        "body": "if step % 4 == 0: bias.data += next(iter(others))",
    },
    "a count that starts at the step": {
        "steps": "enumerate(run.steps(), run.step)",
        "target": "count, (step, batch)",
        "body": "bias.data += count / 99",
    },
    "a cache in a module": {
        "top": "SIZE = 0\nTABLE = None\ndef table():\n    global SIZE, TABLE\n    if SIZE != 3:\n"
        "        SIZE, TABLE = 3, torch.nn.Tanh()\n    return TABLE",
        "body": "bias.data = table()(bias.data)",
    },
    "a dataset's number, set above the loop too": {
        "before": "data.train.dataset.noise = 0.3",
        "body": "if step % 3 == 0: data.train.dataset.noise *= 2",
    },
    "a dataset's array": {"body": "data.train.dataset.x[step] *= -1"},
}


@pytest.mark.parametrize("kind", SAVED)
def test_state_outside_the_task_is_restored(lab, kind):
    assert_resumes_exactly(lab, script(lab, **SAVED[kind]))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_each_rank_gets_its_own_variables_back(lab, strategy):
    lines = {"top": "from scaffold.distributed import rank", "before": "total = 0", "body": "total += rank() + 1"}
    train = script(lab, **lines, after="open(f'total{rank()}', 'w').write(str(total))")
    assert_resumes_exactly(lab, train, "distributed.nproc=2", f"distributed={strategy}")
    assert [(lab.path / f"total{rank}").read_text() for rank in (0, 1)] == ["12", "24"]


def test_a_change_of_a_dataset_reaches_the_workers_at_the_next_step(lab):
    train = script(lab, "if step % 4 == 2: data.train.dataset.noise += 1; data.val.dataset.x *= 0.5")
    assert_resumes_exactly(lab, train, then=["batch.workers=1"])


@pytest.mark.parametrize("kind", ["Counting", "Caching", "Reshuffling", "LateRng", "Shards"])
def test_what_a_dataset_changes_as_it_is_read_does_not_spoil_a_resume(resumes, kind):
    assert "Warning" not in resumes(
        "data._target_=self_changing.data", f"+data.note={kind}", "task._target_=research.Plain"
    )


LOST = {
    "train.others": {"before": "others = (number for number in range(99))", "body": "if step % 4 == 0: next(others)"},
    "the loop's position": {
        "steps": "enumerate(run.steps())",
        "target": "count, (step, batch)",
        "body": "print(count)",
    },
    "a hook on task.model.head.bias": {"body": "if step == 2: bias.register_hook(lambda gradient: gradient / 2)"},
    "data.train.noise": {"body": "if step == 2: data.train.dataset.noise = torch.nn.Parameter(torch.ones(1), False)"},
}


@pytest.mark.parametrize("name", LOST)
def test_a_resume_that_has_lost_state_stops_and_names_it(lab, name):
    train = script(lab, **LOST[name])
    train("name=a", "stop_at=5", "checkpoint.keep=1", expect=75)
    assert f"The resume has lost {name}" in train("name=a", expect=2)
    assert (status(lab["a"])["saved"], verified(lab["a"])) == (5, [None, False])
    train("name=a", "allow=[state_lost]", "checkpoint.keep=1")
    assert (lab["a"] / "checkpoints/step_00000005").exists()
    assert json.loads(lab.scaffold("runs", "--json").output)[0]["allowed"] == "state_lost"


def test_state_that_is_lost_in_mid_run_keeps_the_last_complete_checkpoint(lab):
    train = script(lab, "if step == 6: next(others)", before="others = (number for number in range(9))")
    assert "train.others is not saved, so a resume may stop" in train("name=a", "checkpoint.keep=1", "every.eval=null")
    assert [path.name[-2:] for path in sorted(lab["a"].glob("checkpoints/step_*"))] == ["04", "12"]


def test_a_lost_value_that_each_step_replaces_does_not_stop_a_resume(lab):
    train = script(lab, "rows = (row for row in range(3))", before="rows = None")
    train("name=whole")
    train("name=a", "stop_at=5", expect=75)
    train("name=a")
    assert bits(weights(lab["a"])) == bits(weights(lab["whole"]))
    assert verified(lab["a"]) == [None, None]


def test_a_lost_value_that_a_step_creates_only_if_it_is_missing_stops_a_resume(lab):
    train = script(lab, "rows = rows or (row for row in range(99))\nnext(rows)", before="rows = None")
    train("name=a", "stop_at=5", expect=75)
    assert "The resume has lost train.rows" in train("name=a", expect=1)
    assert (lab["a"] / "checkpoints/step_00000005/keep").exists()


def test_a_hook_that_is_registered_above_the_loop_is_not_lost(lab):
    assert_resumes_exactly(lab, script(lab, "pass", before="bias.register_hook(lambda gradient: gradient / 2)"))


def test_a_flag_that_the_first_step_sets_is_left_to_each_launch_and_named_if_the_redone_step_differs(lab):
    top = "IS_SET_UP = False\ndef set_up(bias):\n    global IS_SET_UP\n"
    top += "    bias.data += not IS_SET_UP\n    IS_SET_UP = True"
    train = script(lab, "pass", top=top, steps="((set_up(bias), each)[1] for each in run.steps())")
    train("name=a", "stop_at=5", expect=75)
    assert "__main__.IS_SET_UP had changed, and was not saved" in train("name=a", expect=2)


SEVERAL_LOOPS = """
from scaffold.launch import launch
from scaffold.training import evaluate

def train_until(run, task, data, is_last):
    count = 0
    for step, batch in run.steps():
        run.track(task.step(batch))
        count += 1
        task.model.head.bias.data += count / 99
        if is_last(step):
            run.report("val", evaluate(task, data.val))
            run.save()
            break

def train(run):
    task, data = run.start()
{}

launch(train)
"""
CALL = "train_until(run, task, data, lambda step: step % 4 == 0)"
SHAPES = {
    f"while run.step < 12: {CALL}": None,
    f"if run.step < 4:\n    {CALL}\n{CALL.replace('4', '12')}": None,
    f"{CALL}\n{CALL.replace('4', '12')}": "its steps had moved on to a later loop",
    f"for epoch in range(3):\n    {CALL}": "the outer `for` in line 18 would start again",
}


@pytest.mark.parametrize("shape", SHAPES, ids=["while", "guarded phases", "phases", "epochs"])
def test_a_resume_goes_on_only_if_it_enters_the_loop_in_which_it_was_saved(lab, shape):
    (lab.path / "own.py").write_text(SEVERAL_LOOPS.format(textwrap.indent(shape, "    ")))

    def train(*args, expect=0):
        return Process("own.py", *LAB, "steps=12", *args, cwd=lab.path).wait(expect).output

    train("name=a", "stop_at=6", expect=75)
    if SHAPES[shape]:
        assert SHAPES[shape] in train("name=a", expect=2)
    else:
        assert "Warning" not in train("name=whole") + train("name=a")
        assert_same_run(lab["a"], lab["whole"])
