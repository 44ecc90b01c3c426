"""`replay`, `verify`, `diff --first`, `every.norms`, and pdb."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from torch.nn.functional import cross_entropy

from scaffold.training.norms import MOST_GROUPS, groups_of
from tests.harness import LAB, ROOT, TRAIN, contents, logged, status, until, weights

sys.path.append(str(ROOT / "tests/lab"))
from debugged import BAD, Model, Planted

PLANTED = "data._target_=debugged.Data", "model._target_=debugged.Model", "task._target_=debugged.Classify"
slow = pytest.mark.slow


def answer(lab, *arguments, expect=0):
    return json.loads(lab.scaffold(*arguments, "--json", expect=expect).output.splitlines()[-1])


def plain_step(state, indices, value):
    """Return the model with the gradients that a plain loop has for these samples, and each sample's loss."""
    model, samples = Model(), Planted(value)
    model.load_state_dict(state)
    x, y = (torch.stack([samples[index][key] for index in indices]) for key in "xy")
    losses = cross_entropy(model(x), y, reduction="none")
    losses.mean().backward()
    return model, dict(zip(indices, losses.tolist(), strict=True))


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).norm().item()


@pytest.mark.parametrize(
    "setting",
    [
        "+task.kind=scalar batch.micro=6 clip_norm=0.1",
        pytest.param("+task.kind=vector precision=fp16 +data.value=1", marks=slow),
        pytest.param("+task.kind=vector distributed.nproc=2 batch.workers=1", marks=slow),
        pytest.param("+task.kind=mean distributed=fsdp distributed.nproc=2 batch.micro=5", marks=slow),
        pytest.param("task._target_=debugged.ByHand", marks=slow),
        pytest.param("+data.note=stream distributed.nproc=2", marks=slow),
    ],
)
def test_replay_gives_the_losses_and_norms_of_a_plain_loop_and_leaves_the_run_alone(lab, setting):
    arguments = *PLANTED, *setting.split(), "steps=12"
    lab.train("name=a", *arguments)
    lab.train("name=before", *arguments, "stop_at=9", expect=75)
    lab.scaffold("export", "outputs/before/checkpoints/latest", "before.pt")
    before = contents(lab["a"])
    is_half = "fp16" in setting  # There, the gradient of a bad sample would overflow, so none is planted.
    found = answer(lab, "replay", "outputs/a", "--step", "10" if is_half else "8:12")
    assert (found["step"], found["matches_log"], found["first_nonfinite"]) == (10, True, None)
    assert (is_half or found["samples"][0]["index"] == BAD) and contents(lab["a"]) == before

    model, losses = plain_step(torch.load(lab.path / "before.pt"), range(72, 96), 1.0 if is_half else 300.0)
    tolerance = {"rel": 0.03, "abs": 0.01} if is_half else {"rel": 1e-4, "abs": 1e-6}
    assert {sample["index"]: sample["loss"] for sample in found["samples"]} == pytest.approx(losses, **tolerance)
    for name in ("", "head", "blocks.0"):
        parameters = list(model.get_submodule(name).parameters())
        expected = norm(each.grad for each in parameters), norm(parameters)
        row = found["modules"][name]
        assert (row["grad_norm"], row["weight_norm"]) == pytest.approx(expected, **tolerance)
    largest = model(torch.stack([Planted(1.0 if is_half else 300.0)[index]["x"] for index in losses])).abs().max()
    assert found["modules"]["head"]["output_max"] == pytest.approx(largest.item(), **tolerance)


@slow
@pytest.mark.parametrize("order", ["sampler", "mixture"])
def test_replay_names_the_sample_under_a_sampler_or_a_mixture_when_no_checkpoint_is_left(lab, order):
    lab.train("name=a", *PLANTED, f"+data.note={order}", "steps=7", "checkpoint.keep=1", "monitor.metric=null")
    worst = answer(lab, "replay", "outputs/a", "--step", "1:7")["samples"][0]
    if order == "mixture":
        assert (worst["index"], worst["source"], worst["source_index"]) == (BAD + 6, "planted", BAD)
    else:
        assert worst["index"] == BAD


@slow
def test_replay_follows_a_run_through_resumes_and_a_branch_from_its_mirror_with_its_recorded_code(lab):
    (lab.path / "mine.py").write_text("from debugged import Model\n")
    keys = "model._target_=mine.Model", "checkpoint.keep=1", "monitor.metric=null"
    lab.train("name=a", *PLANTED, *keys, "stop_at=2", expect=75)
    lab.resume("a", "optimizer.lr=0.01", "distributed.nproc=2", "stop_at=5", expect=75)
    lab.train("branch_from=outputs/a", "name=b", "optimizer.lr=0.001", f"mirror={lab.path}/bucket", preset=())
    shutil.rmtree(lab.outputs)
    (lab.path / "mine.py").write_text("raise NotImplementedError\n")
    found = answer(lab, "replay", (lab.path / "bucket/b").as_uri(), "--step", "5:11")
    assert (found["step"], found["samples"][0]["index"], found["matches_log"]) == (10, BAD, True)


@pytest.mark.parametrize(
    ("setting", "where"),
    [
        ("+data.value=1e39 model.batchnorm=true +task.kind=scalar", "input"),
        pytest.param("+task.kind=log", "loss", marks=slow),
        pytest.param("+data.value=1e6 precision=fp16", "stem.0", marks=slow),
    ],
)
def test_the_error_for_a_nan_prints_the_command_that_finds_its_sample_and_its_place(lab, setting, where):
    said = lab.train("name=a b", *PLANTED, *setting.split(), expect=1).output
    assert f"scaffold replay '{lab['a b']}' --step 4" in said
    found = answer(lab, "replay", lab["a b"], "--step", 4)
    assert (found["first_nonfinite"], found["samples"][0]["index"], found["matches_log"]) == (where, BAD, True)
    assert found["samples"][1]["loss"] is not None


@slow
def test_replay_finds_a_gradient_that_is_not_finite_in_a_step_that_was_skipped(lab):
    lab.train("name=a", *PLANTED, "+task.kind=root", "+data.value=1", "on_nonfinite=skip", "steps=6")
    said = lab.scaffold("replay", "outputs/a", "--step", "1:6").output
    assert "Step 4 is the worst" in said and "in the gradient of head" in said and "matches the run" in said


@slow
def test_replay_saves_the_batch_and_the_checkpoint_before_a_step(lab):
    lab.train("name=a", *PLANTED, "steps=6", "every.save=1", "checkpoint.keep=9")
    expected = weights(lab["a"], "step_00000003")
    shutil.rmtree(lab["a"] / "checkpoints/step_00000003")
    lab.scaffold("replay", "outputs/a", "--step", 4, "--save", "saved")
    [micro] = torch.load(lab.path / "saved/batch.pt", weights_only=True)
    assert micro["indices"] == list(range(72, 96)) and micro["data"]["x"][5].equal(Planted(300.0)[BAD]["x"])
    torch.testing.assert_close(weights(lab.path / "saved"), expected, rtol=0, atol=0)
    assert "not an empty folder" in lab.scaffold("replay", "outputs/a", "--step", 4, "--save", "saved", expect=2).output


@slow
def test_replay_says_when_the_log_or_the_data_is_not_that_of_the_run(lab):
    lab.train("name=a", *PLANTED, "steps=6")
    log = lab["a"] / "metrics.jsonl"
    log.write_text(re.sub(r'"train/loss": \d', '"train/loss": 99', log.read_text()))
    assert "does not match the run: at step 6" in lab.scaffold("replay", "outputs/a", "--step", 5).output
    for step in (2, 5):  # from the start, and from a checkpoint
        command = sys.executable, "-m", "scaffold", "replay", "outputs/a", "--step", str(step)
        result = subprocess.run(["env", "SHIFT=1", *command], cwd=lab.path, capture_output=True, text=True)
        assert result.returncode == 2 and "data.train" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("step", ["0", "21", "9:8", "x", "1e3", "9" * 40])
def test_a_bad_step_number_gets_a_short_error(lab, reference, step):
    assert len(lab.scaffold("replay", reference(), "--step", step, expect=2).output.splitlines()) == 1


MINE = """
import time
import torch
from debugged import Classify, Model as Base

class Gate(torch.nn.Module):
    slope = 0.0

    def forward(self, x):
        return x.relu() + self.slope * x.clamp(max=0)

class Model(Base):
    def __init__(self, **_):
        super().__init__()
        self.blocks[1][1] = Gate()

class Task(Classify):
    def train_step(self, batch):
        self.model.blocks[1][1].slope = 0.0 * (batch.step == 7)
        return super().train_step(batch) | {"seconds": time.time()}

    def summarize(self, outputs):
        return {"score": 1.0}
"""
OWN = *PLANTED, "model._target_=mine.Model", "task._target_=mine.Task", "+data.value=1", "steps=10"


def edit(lab, old, new):
    assert old in MINE
    (lab.path / "mine.py").write_text(MINE.replace(old, new))


@pytest.fixture
def finished(lab):
    edit(lab, "", "")
    lab.train("name=a", *OWN, "monitor.metric=null")
    return lab["a"]


@slow
def test_verify_tells_a_refactoring_from_a_change_and_measures_that(lab, finished):
    before = contents(finished)
    edit(lab, "x.relu()", "torch.relu(x)")
    assert answer(lab, "verify", finished) == {
        "step": None, "module": None, "difference": 0, "what": None, "covered": [5, 9],
    }  # fmt: skip
    edit(lab, "x.relu()", "x.relu() + 0.25")
    found = answer(lab, "verify", finished, expect=1)
    assert (found["step"], found["module"], found["difference"]) == (5, "blocks.1.1", pytest.approx(0.25, abs=1e-6))
    edit(lab, "x.relu()", "x.relu() / 3 * 3")
    assert "size of rounding" in lab.scaffold("verify", finished, expect=1).output
    assert contents(finished) == before


@slow
def test_verify_all_finds_an_edit_of_another_step_or_of_a_metric_and_ignores_a_timing(lab, finished):
    assert "steps 1 to 10" in lab.scaffold("verify", finished, "--all").output
    edit(lab, "0.0 * (", "0.5 * (")
    assert "--all" in lab.scaffold("verify", finished).output
    found = answer(lab, "verify", finished, "--all", expect=1)
    assert (found["step"], found["module"]) == (7, "blocks.1.1")
    edit(lab, '"score": 1.0', '"score": 3.0')
    found = answer(lab, "verify", finished, "--all", expect=1)
    assert (found["step"], found["what"], found["difference"]) == (5, "val/score", 2)


@slow
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("every.log=2", (None, None, None)),
        ("seed=1", (1, "initial weights", "stem.0")),
        ("data.value=2", (4, "batch", None)),
        ("edit", (7, "output", "blocks.1.1")),
        ("optimizer.lr=0.1", (1, "update", "stem.0")),
    ],
)
def test_diff_finds_the_first_step_and_what_differs_first_in_it(lab, finished, change, expected):
    if change == "edit":
        edit(lab, "0.0 * (", "0.5 * (")
        change = "seed=0"
    lab.train("name=b", *OWN, "monitor.metric=null", change)
    found = answer(lab, "diff", finished, lab["b"], "--first", expect=int(expected[0] is not None))
    assert (found["step"], found["what"], found["module"]) == expected


@pytest.mark.parametrize(
    "setting", ["clip_norm=0.01", "precision=fp16", pytest.param("distributed=fsdp distributed.nproc=2", marks=slow)]
)
def test_the_logged_norms_are_those_of_a_plain_loop_and_change_nothing(lab, reference, setting):
    arguments = *PLANTED, "+data.value=1", "steps=6", "every.save=1", "checkpoint.keep=9", *setting.split()
    lab.train("name=a", *arguments, "every.norms=4")
    norms = {(step, name): value for step, name, value in logged(lab["a"]) if "_norm/" in name}
    assert {step for step, _ in norms} == {4, 6}
    assert [row for row in logged(lab["a"]) if "_norm/" not in row[1]] == logged(reference(*arguments))
    torch.testing.assert_close(weights(lab["a"]), weights(reference(*arguments)), rtol=0, atol=0)

    after = weights(lab["a"])
    assert norms[6, "weight_norm/head"] == pytest.approx(norm([after["head.weight"], after["head.bias"]]))
    if "fsdp" in setting:  # Only its last checkpoint has plain weights, so another run gives the gradients.
        lab.train("name=b", *arguments[:-2])
    model, _ = plain_step(weights(lab["b" if "fsdp" in setting else "a"], "step_00000003"), range(72, 96), 1.0)
    expected = norm(parameter.grad for parameter in model.blocks[0].parameters())
    assert norms[4, "grad_norm/blocks.0.0"] == pytest.approx(expected, rel=0.01 if "fp16" in setting else 1e-4)


def test_the_norms_of_a_resumed_run_are_logged_once(resumes, lab):
    resumes("every.norms=2")
    assert len([row for row in logged(lab["a"]) if row[1] == "grad_norm/head"]) == 10


@pytest.mark.parametrize(("blocks", "expected"), [(2, "blocks.1.mlp.3"), (40, "blocks.39"), (900, "blocks.0-19")])
def test_the_modules_of_any_model_are_put_in_a_few_groups(blocks, expected):
    inner = [f"{part}.{layer}.{name}" for part in ("attention", "mlp") for layer in range(4) for name in "wb"]
    names = ["positions", "embed.w", *(f"blocks.{block}.{name}" for block in range(blocks) for name in inner), "head.w"]
    groups = groups_of(names)
    assert len(groups) <= MOST_GROUPS and {"positions", "embed", "head", expected} <= groups.keys()
    assert [name for members in groups.values() for name in members] == names


def typed_into(lab, text, *arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=lab.path, input=text, capture_output=True, text=True)
    return result.stdout + result.stderr


@slow
def test_pdb_stops_where_an_error_was_raised_and_replay_stops_before_that_step(lab):
    command = TRAIN, *LAB, *PLANTED, "name=a", "+task.kind=raise"
    assert "('local', 42)" in typed_into(lab, "p ('local', local)\nq\nq\n", "-m", "pdb", "-c", "continue", *command)
    assert status(lab["a"])["status"] == "failed"
    replay = "-m", "scaffold", "replay", "outputs/a", "--step", "1:9"
    assert "KeyError: 'no label 0'" in typed_into(lab, "", *replay)
    assert "(4, 'raise')" in typed_into(lab, "p (batch.step, task.kind)\nq\n", *replay, "--pdb")


@slow
@pytest.mark.parametrize("setting", ["-m seed=0,1", "distributed.nproc=2"])
def test_a_breakpoint_works_in_a_child_process(lab, setting):
    arguments = TRAIN, *LAB, *PLANTED, "steps=4", "+task.kind=break", *setting.split()
    assert "p77" in typed_into(lab, "p batch['name'][5]\nc\n", *arguments)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_second_ctrl_c_shows_where_a_step_is_stuck(lab, processes):
    run = lab.start(f"distributed.nproc={processes}", TRIP="hang@2")
    until((lab.path / "hanging0").exists)
    for _ in range(2):
        run.send(signal.SIGINT, group=True)
        time.sleep(0.3)
    assert re.search(r'parts.py", line \d+,? in trip', run.wait(130).output)


SPLIT = """
from torch.utils.data import Subset
import debugged

def data(**options):
    whole = debugged.Data(**options)
    reversed_rows = Subset(whole.train, range(len(whole.train) - 1, -1, -1))
    return {"train": Subset(reversed_rows, range(2, len(reversed_rows))), "val": whole.val}
"""


def test_replay_names_a_samples_index_in_the_dataset_that_was_split(lab):
    (lab.path / "split.py").write_text(SPLIT)
    lab.train("name=a", *PLANTED, "data._target_=split.data", "steps=6")
    worst = answer(lab, "replay", "outputs/a", "--step", "1:6")["samples"][0]
    assert worst["source_index"] == BAD != worst["index"]


BREAKS_LATER = """
import pathlib
import debugged

class Task(debugged.Classify):
    def train_step(self, batch):
        assert batch.step != 5 or not pathlib.Path("broken").exists()
        return super().train_step(batch)
"""


@slow
def test_a_replay_that_fails_where_the_run_did_not_does_not_match_it(lab):
    (lab.path / "breaks.py").write_text(BREAKS_LATER)
    lab.train("name=a", *PLANTED, "task._target_=breaks.Task", "steps=6", "every.save=6", "every.eval=6")
    (lab.path / "broken").touch()
    assert answer(lab, "replay", "outputs/a", "--step", "4")["matches_log"] is False
