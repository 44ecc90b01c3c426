"""Whatever a step changes on the task comes back, to the rank that it was on."""

import enum
import io
import json
import shutil
from collections import Counter, OrderedDict, defaultdict, deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from scaffold.state.encoding import decode, encode
from scaffold.training import Recipe, Task
from scaffold.training.task_state import TaskState
from tests.harness import assert_same_run, bits, logged, status, verified, weights

HOARDER = "task._target_=research.Hoarder"


class Phase(enum.Enum):
    WARM = 1


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


KEYS = st.one_of(st.integers(), st.text(max_size=3), st.integers(0, 9).map(np.int64), st.tuples(st.integers()))
LEAVES = st.one_of(
    KEYS,
    st.floats(),
    st.floats(width=32).map(np.float32),
    st.sampled_from([None, True, np.True_, np.str_("é"), b"\xff", 1j, Phase.WARM, torch.Size([2]), torch.int8]),
    st.sampled_from([np.eye(2, dtype=">f4").T, np.array(3), np.array(["a"]), np.zeros((0, 2)), torch.ones(2)]),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3).map(kind) for kind in (list, tuple, partial(deque, maxlen=5))),
        *(
            st.dictionaries(KEYS, inner, max_size=3).map(kind)
            for kind in (dict, OrderedDict, partial(defaultdict, list))
        ),
        st.sets(st.integers(0, 7), max_size=3),
        st.lists(KEYS, max_size=3).map(Counter),
        inner.map(lambda value: SimpleNamespace(field=value)),
    ),
    max_leaves=8,
)


@settings(max_examples=40)
@given(VALUES)
def test_a_value_comes_back_from_a_safe_load_with_its_types(value):
    assert repr(decode(through_a_file(encode(value, "x")))) == repr(value)


@settings(max_examples=25)
@given(VALUES, VALUES, VALUES)
def test_an_attribute_returns_to_its_saved_value_whatever_it_was_before_and_after(constructed, saved, later):
    def new_state():
        task = Task(torch.nn.Linear(1, 1), Recipe(partial(torch.optim.SGD, lr=1)))
        task.mine = decode(encode(constructed, "x"))  # a copy
        return TaskState(task)

    first, second = new_state(), new_state()
    first.task.mine = saved
    stored = through_a_file(first.state_dict())
    second.task.mine, second.task.newer = later, 1
    second.load_state_dict(stored)
    assert repr(second.task.mine) == repr(saved)
    assert not hasattr(second.task, "newer")


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["distributed.nproc=2", "distributed.nproc=2 distributed=fsdp"])
def test_plain_attributes_of_each_kind_resume_exactly(resumes, setting):
    """Each rank trains its own copy of the task's temperature."""
    assert "cannot hold" not in resumes(HOARDER, *setting.split(), "allow=[replicas_differ]")


def test_state_in_attributes_and_helper_objects_gives_the_same_metrics_after_a_resume_and_in_scaffold_eval(
    lab, reference, resumes
):
    args = "task._target_=research.WithHelpers", "monitor.mode=max"
    assert "warning" not in resumes(*args).lower()
    whole = status(reference(*args))
    assert logged(lab["a"]) == logged(reference(*args))
    assert status(lab["a"])["metrics"]["test/critic"] == whole["metrics"]["test/critic"]

    metrics = json.loads(lab.scaffold("eval", lab["a"], "--json").output)
    assert metrics["step"] < 20  # So the run's own test has also gone back to an earlier state.
    assert metrics["val/entries"] == metrics["val/critic_batches"] == metrics["step"]
    for name in ("loss", "critic"):
        assert (metrics["step"], f"val/{name}", metrics[f"val/{name}"]) in logged(reference(*args))
        assert metrics[f"test/{name}"] == whole["metrics"][f"test/{name}"]


@pytest.mark.slow
def test_a_copy_of_the_initial_weights_outlives_their_file(lab, reference):
    shutil.copy(reference() / "checkpoints/best/model.pt", lab.path / "start.pt")
    args = HOARDER, "init_from=start.pt", "schedule=constant"
    lab.train("name=whole", *args)
    lab.train("name=a", *args, "steps=10", "stop_at=7", expect=75)
    (lab.path / "start.pt").unlink()
    lab.resume("a", "steps=20")
    assert_same_run(lab["a"], lab["whole"])


def test_a_copy_of_the_config_follows_a_requested_change_even_after_a_kill(lab):
    lab.train("name=a", "task._target_=research.CopiesConfig", "every.log=1", "stop_at=7", expect=75)
    lab.resume("a", "steps=30", "stop_at=7", expect=75)  # This launch records the change, and saves nothing.
    lab.resume("a")
    at_step_8 = {name: value for step, name, value in logged(lab["a"]) if step == 8}
    assert (at_step_8["train/total"], at_step_8["train/ramp"], at_step_8["train/done"]) == (30, 30, 8)


@pytest.mark.slow
def test_a_teachers_statistics_return_to_their_ranks_and_another_count_is_reported(lab, reference):
    args = "task._target_=research.Teacher", "distributed.nproc=3"
    lab.train("name=a", *args, "stop_at=7", expect=75)
    shutil.copytree(lab["a"], lab["fewer"], symlinks=True)
    assert "differed" not in lab.resume("a").output
    assert_same_run(lab["a"], reference(*args))
    output = lab.resume("fewer", "distributed.nproc=2", "stop_at=9", expect=75).output
    assert "teacher.running_mean, teacher.running_var differed between the 3 ranks" in output
    assert "the state of ranks 2 and up is dropped" in output
    assert verified(lab["fewer"]) == [None, None]


def test_state_that_cannot_be_stored_is_named_before_the_first_step(lab):
    output = lab.train("task._target_=research.HoldsLambda", expect=2).output
    assert output.startswith("task.logbook.content.rule is a function, which a checkpoint cannot hold")
    assert not lab.outputs.exists()


def test_an_attribute_that_cannot_be_stored_is_named_once_and_stops_a_resume(lab):
    output = lab.train("name=a", "task._target_=research.GainsIterator", "stop_at=9", expect=75).output
    [warning] = [line for line in output.splitlines() if "task.rows" in line]
    assert all(words in warning for words in ("generator", '"rows"', "`pickled`", "`unsaved`"))
    output = lab.resume("a", expect=2).output
    assert "The resume has lost task.rows" in output
    assert "Verified" not in output
    assert verified(lab["a"]) == [None, False]
    assert status(lab["a"])["launches"][-1]["lost"] == list(status(lab["a"])["not_saved"]) == ["task.rows"]
    lab.resume("a", "allow=[state_lost]", "checkpoint.keep=1")
    assert (lab["a"] / "checkpoints/step_00000009").exists()


OFF_POLICY = "task._target_=research.OffPolicy"


@pytest.mark.slow
def test_a_resume_is_verified_by_the_first_step_that_updates_the_weights(lab, reference):
    setting = "distributed.nproc=2"
    lab.train("name=a", OFF_POLICY, setting, "stop_at=13", expect=75)
    shutil.copytree(lab["a"], lab["earlier"], symlinks=True)
    shutil.rmtree(lab["earlier"] / "checkpoints/step_00000013")
    shutil.rmtree(lab["earlier"] / "checkpoints/step_00000012")
    output = lab.resume("a").output
    assert "Step 14 was redone with the same result, but it updates no weights" in output
    assert "Verified" not in output
    assert "step 12 was redone with the same loss, weights and buffers" in lab.resume("earlier").output
    assert (verified(lab["a"]), verified(lab["earlier"])) == ([None, None], [None, True])
    for name in ("a", "earlier"):
        assert_same_run(lab[name], reference(OFF_POLICY, setting), unverified=[2])


@pytest.mark.slow
def test_a_dqn_with_gymnasium_and_stable_baselines_survives_kills_with_identical_results(lab):
    pytest.importorskip("stable_baselines3")
    args = "task._target_=dqn.DQN", "model._target_=dqn.network", "data=none", "steps=400", "every={log:20,save:40}"
    outputs = [lab.train("name=whole", *args).output]
    outputs += [lab.train("name=a", *args, KILL=step, expect=-9).output for step in (111, 275)]
    outputs += [lab.train("name=a", *args).output]
    assert bits(weights(lab["a"])) == bits(weights(lab["whole"]))
    assert logged(lab["a"]) == logged(lab["whole"])
    assert verified(lab["a"]) == [None, True, True]
    assert "warning" not in "".join(outputs).lower()


def test_neither_the_trial_pass_nor_an_interrupted_validation_is_counted_in_what_an_evaluation_collects(lab):
    args = "name=a", "task._target_=research.Collects"
    lab.train(*args, TRIP="SIGTERM@10:eval", expect=143)
    assert (10, "val/listed", 101) not in logged(lab["a"])
    lab.train(*args)
    counts = [(step, value) for step, name, value in logged(lab["a"]) if name in ("val/listed", "val/tallied")]
    assert counts == [(step, 101) for step in (5, 5, 10, 10, 15, 15, 20, 20)]


def test_what_an_evaluations_passes_do_to_trained_buffers_is_undone_and_what_summarize_sets_stays(lab, reference):
    output = lab.train("name=a", "task._target_=research.ScoresInTrainingMode", "model.batchnorm=true").output
    assert output.count("An evaluation changes the buffers stem.1.running_mean") == 1
    found = weights(lab["a"])
    assert found.pop("threshold") == 4
    assert bits(found) == bits(weights(reference("task._target_=research.Plain", "model.batchnorm=true")))
