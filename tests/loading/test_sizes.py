"""Batches that grow, batches from a batch sampler, and lengths that follow them."""

import math
from contextlib import closing
from fractions import Fraction
from functools import partial
from itertools import accumulate, chain, islice

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from scaffold.errors import Mistake
from scaffold.loading.batches import plan_of_lists
from scaffold.loading.plan import BatchPlan
from scaffold.training import EvalBatches, Mixture, Recipe, Task, TrainBatches, evaluate
from tests.harness import assert_same_run, bits, logged, verified, weights
from tests.training.test_learner import SGD, Masked, problem

STAGES = "batch.stages=[{from_step:4,size:10},{from_step:9,size:30}]"
SIZES = [24] * 3 + [10] * 5 + [30] * 12


def curve(folder, name):
    return {step: value for step, logged_name, value in logged(folder) if logged_name == name}


@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 40)), min_size=1, max_size=4),
    st.integers(1, 5),
    st.none() | st.integers(1, 9),
    st.booleans(),
)
def test_the_plan_equals_a_plain_enumeration(stages, ranks, micro, whole_micros):
    sizes = [size for steps, size in stages for _ in range(steps)]
    assume(all((math.ceil(size / (micro or size)) if whole_micros else size) >= ranks for size in sizes))
    first_steps = accumulate((steps for steps, _ in stages), initial=1)
    plan = BatchPlan(list(zip(first_steps, (size for _, size in stages), strict=False)), micro, ranks, whole_micros)
    position = 0
    for step, size in enumerate(sizes, 1):
        spans = plan.at(step).spans
        assert plan.position(step - 1) == position
        assert [place for own in spans for span in own for place in span] == list(range(size))
        assert len(spans) == ranks and all(
            own and all(0 < len(span) <= (micro or size) for span in own) for own in spans
        )
        for place in range(size):
            position += 1
            assert plan.steps_to(Fraction(position)) == step - 1 + Fraction(place + 1, size)


def samples_of(batches, done=0, steps=None):
    return [
        [n for micro in batch.micros for n in micro.data.tolist()] for _, batch in islice(batches.after(done), steps)
    ]


@pytest.mark.parametrize("dataset", [range(1000), Mixture({"a": range(300), "b": range(300, 1000)}, {"a": 3, "b": 1})])
def test_step_one_billion_is_reached_by_arithmetic_and_reads_on_in_the_same_order(dataset):
    staged = TrainBatches(dataset, 4, 2 * 10**9, stages=[(11, 8), (10**9 + 2, 16)], micro=3)
    first, second = samples_of(staged, 10**9, 2)
    done = (10 * 4 + (10**9 - 10) * 8) // 8
    assert (len(first), first + second) == (8, list(chain(*samples_of(TrainBatches(dataset, 8, 2 * 10**9), done, 3))))


def test_stages_change_the_size_at_their_steps_and_lose_no_sample_through_a_resume():
    """test_streams.py has the same test for IterableDatasets."""
    make = partial(TrainBatches, range(60), 24, 20, stages=[(4, 10), (9, 30)])
    staged = samples_of(make())
    assert list(map(len, staged)) == SIZES
    assert list(chain(*staged)) == list(chain(*samples_of(TrainBatches(range(60), 1, sum(SIZES)))))
    with closing(make(workers=1)) as resumed:
        for done in (3, 6):
            resumed.load_state_dict(make().state_dict(done), done)
            assert samples_of(resumed, done) == staged[done:]


def test_lengths_in_epochs_and_in_percent_follow_the_stages(lab):
    stages = "batch.stages=[{from_step:1ep,size:72}]"  # An epoch has 6 steps at first, and then 2.
    lengths = "steps=null", "epochs=4", "every={log:1,eval:1ep,save:50%}", "schedule=wsd", "checkpoint.keep=9"
    lab.train("name=a", stages, *lengths, "schedule.warmup=25%", "schedule.decay=2ep", "monitor.metric=null")
    assert list(curve(lab["a"], "val/loss")) == [6, 8, 10, 12]
    assert [path.name[-2:] for path in sorted(lab["a"].glob("checkpoints/step_*"))] == ["06", "12"]
    shares = [1 / 3, 2 / 3, *[1] * 7, 3 / 4, 2 / 4, 1 / 4]
    assert list(curve(lab["a"], "train/lr").values()) == pytest.approx([0.02 * share for share in shares])
    assert list(curve(lab["a"], "train/epoch").values())[5:8] == [1, 1.5, 2]


@pytest.mark.slow
def test_another_size_on_a_resume_is_a_stage_that_later_launches_keep(lab, reference):
    lab.train("name=a", "batch.eval=24", "stop_at=3", expect=75)
    lab.resume("a", "batch.size=10", "stop_at=5", expect=75)
    assert "would change step 2" in lab.resume("a", "batch.stages=[{from_step:2,size:7}]", expect=2).output
    lab.resume("a", "batch.stages=[{from_step:9,size:30}]", "stop_at=12", expect=75)
    lab.resume("a")
    assert_same_run(lab["a"], reference(STAGES, "batch.eval=24"), unverified=[2])


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", ["batch.micro=3 " + STAGES, "data._target_=datasets_in_use.by_budget batch.per_step=3 batch.workers=1"]
)
def test_a_run_that_kills_move_over_1_3_and_2_processes_is_bitwise_identical(lab, reference, setting):
    args = "determinism=exact", "batch.eval=8", *setting.split()
    lab.train("name=a", *args, TRIP="SIGKILL@7", expect=-9)
    lab.train("name=a", *args, "distributed.nproc=3", TRIP="group-SIGKILL@15", expect=-9)
    lab.train("name=a", *args, "distributed.nproc=2")
    assert bits(weights(lab["a"])) == bits(weights(reference(*args)))
    assert logged(lab["a"]) == logged(reference(*args))
    assert False not in verified(lab["a"])


@pytest.mark.slow
@pytest.mark.parametrize("setting", [STAGES, "data._target_=datasets_in_use.by_budget batch.per_step=3"])
def test_both_resume_exactly_under_fsdp(resumes, setting):
    resumes("distributed=fsdp", "distributed.nproc=2", "steps=10", *setting.split())


class Uneven:
    """Epoch e has e + 2 lists."""

    def set_epoch(self, epoch):
        self.count = epoch + 2

    def __iter__(self):
        return (part.tolist() for part in torch.randperm(24).tensor_split(self.count))


def test_a_batch_samplers_epochs_may_differ_in_length_and_any_step_can_be_resumed():
    def make():
        return TrainBatches(range(24), 2, 7, batch_sampler=Uneven())

    batches = make()
    steps = list(batches.after())
    assert [step.epoch for step, _ in steps] == [0, 1, 1, 2, 2, 3, 3]
    assert [batch.size for _, batch in steps] == [24, 16, 14, 12, 11, 10, 9]
    samples = list(chain(*samples_of(make())))
    assert [sorted(samples[start : start + 24]) for start in range(0, 96, 24)] == [list(range(24))] * 4
    assert (batches.source.steps_in(3), batches.source.progress(3)) == (4.5, {"epoch": 2.25})
    resumed = make()
    resumed.load_state_dict(batches.state_dict(4), 4)
    assert samples_of(resumed, 4) == samples_of(make())[4:]


def test_the_loss_of_a_step_of_uneven_lists_is_the_mean_over_all_its_tokens():
    model, data = problem()
    inputs, _, mask = data.tensors
    ((model(inputs) - 1) ** 2)[mask].mean().backward()
    task = Masked(problem()[0], Recipe(SGD))
    task.step(next(TrainBatches(data, 3, 1, batch_sampler=[[5], range(5), range(6, 24)]).after())[1])
    torch.testing.assert_close(
        [each.grad for each in task.model.parameters()], [each.grad for each in model.parameters()]
    )


def test_an_evaluation_with_a_batch_sampler_has_its_outputs_in_the_sets_order():
    class Lists(Task):
        def forward(self, batch):
            return {"size": len(batch), "outputs": {"rows": batch, "words": list(map(str, batch.tolist()))}}

        def summarize(self, outputs):
            return {"rows": outputs["rows"].tolist(), "words": "".join(outputs["words"])}

    task = Lists(problem()[0], Recipe(SGD))
    results = evaluate(task, EvalBatches(range(5), 1, batch_sampler=[[4, 1, 2], [3], [0]]))
    assert results == {"size": 11 / 5, "rows": [0, 1, 2, 3, 4], "words": "01234"}
    with pytest.raises(Mistake, match="must give each of its 5 samples once"):
        EvalBatches(range(5), 1, batch_sampler=[[0, 1], [2, 3]])


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("batch.stages=[{from_step:5,size:8},{from_step:5,size:9}]", "must begin after step 1 and rise"),
        ("batch.stages=[{step:5,size:8}]", "must be a list such as [{from_step:101,size:512}]"),
        ("steps=null batch.stages=[{from_step:10%,size:8}]", "needs the run's length in steps"),
        ("batch.per_step=2", "but there is none"),
        (f"data._target_=datasets_in_use.by_budget {STAGES}", "batch.stages has no effect"),
    ],
)
def test_sizes_that_cannot_work_raise(lab, setting, words):
    assert words in lab.train(*setting.split(), expect=2).output
    assert not lab.outputs.exists()


def test_a_step_needs_a_list_for_each_process():
    with pytest.raises(Mistake, match=r"raise batch\.per_step"):
        plan_of_lists(per_step=1, processes=2)


@pytest.mark.parametrize(("steps", "sizes"), [(0, []), (3, [24, 8, 8])])
def test_lengths_in_percent_fit_a_run_of_any_length(seen, steps, sizes):
    stages = "batch.stages=[{from_step:10%,size:4},{from_step:20%,size:8}]"
    assert list(map(len, seen("plain", f"steps={steps}", "every.eval=25%", stages).values())) == sizes
