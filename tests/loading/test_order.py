"""Samplers, mixtures and epochs."""

import tracemalloc
from collections import Counter
from itertools import chain, count

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import scaffold
from scaffold.errors import Mistake
from scaffold.training import Mixture, TrainBatches
from tests.harness import assert_same_run, logged, status, verified


def flat(steps, first=1, last=10**9):
    return list(chain.from_iterable(numbers for step, numbers in steps.items() if first <= step <= last))


def read(batches, after=0):
    return [number for _, batch in batches.after(after) for micro in batch.micros for number in micro.data.tolist()]


@pytest.mark.slow
def test_a_weighted_sampler_gives_the_same_samples_with_workers_a_kill_and_other_processes(lab, seen):
    args = "weighted", "determinism=exact", "batch.micro=4"
    whole = seen(*args, name="whole")
    seen(*args, "batch.workers=2", "distributed.nproc=2", "stop_at=7", expect=75)
    assert seen(*args, "distributed.nproc=3") == whole
    kinds = Counter(number % 3 for number in flat(whole))
    assert (kinds[1], kinds[2] / kinds[0]) == (0, pytest.approx(3, abs=0.7))
    assert flat(whole)[:90] != flat(whole)[90:180]
    assert (20, "train/epoch", 20 * 24 / 90) in logged(lab["a"])
    assert verified(lab["a"]) == [None, True]


def test_a_samplers_passes_lie_end_to_end_and_it_is_told_the_epoch():
    class Rotating(torch.utils.data.Sampler):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(np.roll([4, 2, 0], self.epoch))

    batches = TrainBatches(range(10, 15), 2, 4, sampler=Rotating())
    assert read(batches) == [14, 12, 10, 10, 14, 12, 12, 10]
    assert read(batches, after=2) == [14, 12, 12, 10]
    assert [step.epoch for step, _ in batches.after()] == [0, 0, 1, 2]


class Endless:
    def __iter__(self):
        return (number % 5 for number in count())


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ([[0, 1]], "batch sampler"),
        ([0, 5], "from 0 to 5"),
        ([], "no indices"),
        (iter([0]), "new pass"),
        (Endless(), "does not end"),
    ],
)
def test_a_sampler_that_cannot_give_an_order_is_refused(sampler, message):
    with pytest.raises(Mistake, match=message):
        TrainBatches(range(5), 2, 4, sampler=sampler)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("per_rank_sampler", "data.sampler gives each rank other indices"),
        ("val_batch_sampler", "data.val_batch_sampler would have no effect; name it `eval_batch_sampler`"),
        ("wrapped_mixture", "data.train.dataset is a Mixture, whose weights act only"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(seen, data, message):
    seen(data, "distributed.nproc=2", expect=2)
    assert message in seen.output


@given(
    st.lists(st.sampled_from([0, 0.001, 0.3, 1, 2, 7.5]), min_size=1, max_size=6).filter(any), st.integers(0, 10**10)
)
def test_a_mixture_keeps_its_proportions_anywhere_and_reads_each_source_through(weights, done):
    names = [f"source{number}" for number in range(len(weights))]
    sources = {name: range(100 * number, 100 * number + 7) for number, name in enumerate(names)}
    mixture = Mixture(sources, dict(zip(names, weights, strict=True)))
    numbers = read(TrainBatches(mixture, 10, done + 8), after=done)
    for source, weight in enumerate(weights):
        own = [number for number in numbers if number // 100 == source]
        assert abs(len(own) - 80 * weight / sum(weights)) <= (3 if weight else 0)
        counts = [own.count(number) for number in sources[names[source]]]
        assert max(counts) - min(counts) <= 2  # The stretch may begin and end within an epoch of the source.


def test_a_mixtures_stages_begin_at_their_steps_and_its_sources_are_logged(lab, seen):
    seen("mixture", "stop_at=7", expect=75)
    steps = seen("mixture", "batch.workers=1")
    assert [sum(number < 1000 for number in steps[step]) for step in steps] == [18] * 15 + [0] * 5
    small = [number for number in flat(steps) if number >= 1000]
    epochs = [tuple(small[start : start + 10]) for start in range(0, 210, 10)]
    assert {tuple(sorted(epoch)) for epoch in epochs} == {tuple(range(1000, 1010))}
    assert len(set(epochs)) == 21
    assert {(20, "train/epoch/big", 0.27), (20, "train/epoch/small", 21.0)} <= set(logged(lab["a"]))


@pytest.mark.slow
def test_after_a_change_of_weights_each_source_goes_on_from_its_place(seen):
    as_it_began = [number for number in flat(seen("mixture", name="whole")) if number < 1000]
    seen("mixture", "stop_at=5", expect=75)
    seen("mixture", "stop_at=9", BIG=1, expect=75)
    big = [number for number in flat(seen("mixture", BIG=1)) if number < 1000]
    assert big == as_it_began[: 5 * 18 + 10 * 12]


def test_a_mixture_of_a_billion_samples_starts_in_the_memory_of_a_small_one():
    def peak(length):
        tracemalloc.start()
        mixture = Mixture({"a": range(length), "b": range(length // 10)}, {"a": 2, "b": 1})
        next(TrainBatches(mixture, 8, steps=10**8).after(length // 100))
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    peak(100)  # It imports what it needs.
    assert peak(10**9) < 1.2 * peak(10**4)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": 1}, "no weight for b"),
        ({"a": 1, "b": 1, "bb": 1}, "Did you mean b?"),
        ({"a": -1, "b": 1}, "at least 0"),
        ({"a": 0, "b": 0}, "all 0"),
        ([{"from_step": 5, "weights": {"a": 1, "b": 1}}], "begin at from_step=1"),
        ([{"a": 1, "b": 1}], "stage is like"),
    ],
)
def test_weights_that_make_no_mixture_are_refused(weights, message):
    with pytest.raises(Mistake, match=message):
        Mixture({"a": [1], "b": [2]}, weights)


def test_set_epoch_reaches_each_sample_through_a_subset_and_draws_alike_in_workers(lab, seen):
    steps = seen("by_epoch", name="whole")
    assert [number // 1000 % 100 for number in flat(steps)] == [position // 60 for position in range(480)]
    seen("by_epoch", "batch.workers=2", "stop_at=7", expect=75)
    assert seen("by_epoch") == steps
    assert_same_run(lab["a"], lab["whole"])


def test_lengths_in_epochs_follow_the_epochs_ends_and_are_stored_as_typed(lab, seen):
    lengths = "steps=4ep", "every={log:1,eval:1ep,save:'${every.eval}'}", "schedule.warmup=1.5ep", "checkpoint.keep=9"
    seen("plain", *lengths, "stop_at=2ep", expect=75)  # An epoch is 2.5 steps.
    assert status(lab["a"])["step"] == 5
    lab.resume("a")
    assert [step for step, name, _ in logged(lab["a"]) if name == "val/loss"] == [3, 5, 8, 10]
    assert [int(path.name[5:]) for path in sorted(lab["a"].glob("checkpoints/step_*"))] == [3, 5, 8, 10]
    assert [rate for _, name, rate in logged(lab["a"]) if name == "train/lr"][:4] == [0.005, 0.01, 0.015, 0.02]
    assert "warmup: 1.5ep" in (lab["a"] / "config.yaml").read_text()


def test_steps_can_be_referred_to_when_epochs_set_it(lab, monkeypatch):
    args = "name=a", "steps=null", "epochs=2", "model.width=${steps}", "schedule.warmup=${steps}", "every.log=${steps}"
    lab.train(*args, "stop_at=6", expect=75)
    assert "cannot change model.width" in lab.resume("a", "epochs=3", expect=2).output
    lab.train(*args)
    assert [row for row in logged(lab["a"]) if row[1] == "train/lr"] == [(12, "train/lr", 0.02)]
    assert scaffold.load_model(lab["a"]).head.in_features == 12
