"""Samplers, mixtures and epochs."""

import random
import tracemalloc
from collections import Counter
from contextlib import closing
from itertools import chain, count

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, SequentialSampler, Subset

import scaffold
from scaffold.errors import Mistake
from scaffold.loading.samplers import ListOrder, SamplerOrder
from scaffold.training import EvalBatches, Mixture, TrainBatches
from tests.harness import bits, logged, on_ranks, status, verified, weights


def flat(steps, first=1, last=10**9):
    return list(chain.from_iterable(numbers for step, numbers in steps.items() if first <= step <= last))


def read(batches, after=0):
    return [number for _, batch in batches.after(after) for micro in batch.micros for number in micro.data.tolist()]


@pytest.mark.slow
def test_a_weighted_sampler_gives_the_same_samples_with_workers_a_stop_and_other_processes(lab, seen):
    args = "weighted", "determinism=exact", "batch.micro=4"
    whole = seen(*args, name="whole")
    seen(*args, "batch.workers=1", "distributed.nproc=2", "stop_at=7", expect=75)
    assert seen(*args) == whole
    kinds = Counter(number % 3 for number in flat(whole))
    assert (kinds[1], kinds[2] / kinds[0]) == (0, pytest.approx(3, abs=0.7))
    assert flat(whole)[:90] != flat(whole)[90:180]
    assert (20, "train/epoch", 20 * 24 / 90) in logged(lab["a"])
    assert verified(lab["a"]) == [None, True]


def test_a_samplers_passes_are_concatenated_and_it_is_told_the_epoch():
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
def test_a_sampler_that_cannot_give_an_order_raises(sampler, message):
    with pytest.raises(Mistake, match=message):
        TrainBatches(range(5), 2, 4, sampler=sampler)


def error_of_a_distributed_sampler():
    with pytest.raises(Mistake) as caught:
        TrainBatches(range(60), 4, 1, sampler=DistributedSampler(range(60)))
    return str(caught.value)


def test_a_sampler_that_differs_between_the_ranks_raises():
    for message in on_ranks(2, error_of_a_distributed_sampler):
        assert "data.sampler gives each rank different indices" in message


def test_a_wrapped_mixture_raises_because_its_weights_would_be_ignored():
    with pytest.raises(Mistake, match=r"data\.train\.dataset is a Mixture, whose weights act only"):
        TrainBatches(Subset(staged_mixture(), range(50)), 4, 1)


def test_a_misnamed_batch_sampler_raises_because_it_would_be_ignored(seen):
    seen("val_batch_sampler", expect=2)
    assert "data.val_batch_sampler would have no effect; name it `eval_batch_sampler`" in seen.output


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


def staged_mixture(big=3):
    stages = [{"from_step": 1, "weights": {"big": big, "small": 1}}, {"from_step": 16, "weights": {"small": 1}}]
    return Mixture({"big": range(1000), "small": range(1000, 1010)}, stages)


def test_a_mixtures_stages_begin_at_their_steps_and_it_reports_each_sources_epoch():
    batches = TrainBatches(staged_mixture(), 24, 20)
    numbers = read(batches)
    assert (np.reshape(numbers, (20, 24)) < 1000).sum(1).tolist() == [18] * 15 + [0] * 5
    small = [number for number in numbers if number >= 1000]
    epochs = [tuple(small[start : start + 10]) for start in range(0, 210, 10)]
    assert {tuple(sorted(epoch)) for epoch in epochs} == {tuple(range(1000, 1010))}
    assert len(set(epochs)) == 21
    assert batches.source.progress(20) == {"epoch": 480 / 1010, "epoch/big": 0.27, "epoch/small": 21.0}


@pytest.mark.slow
def test_a_run_on_a_mixture_resumes_and_logs_each_sources_epoch(lab, seen):
    seen("mixture", "stop_at=7", expect=75)
    assert flat(seen("mixture", "batch.workers=1")) == read(TrainBatches(staged_mixture(), 24, 20))
    assert {(20, "train/epoch/big", 0.27), (20, "train/epoch/small", 21.0)} <= set(logged(lab["a"]))


def test_after_a_change_of_weights_each_source_goes_on_from_its_place():
    as_it_began = [number for number in read(TrainBatches(staged_mixture(), 24, 20)) if number < 1000]
    numbers, state, done = [], None, 0
    for weight, stop in ((3, 5), (1, 9), (1, 20)):
        batches = TrainBatches(staged_mixture(weight), 24, stop)
        if state:
            batches.load_state_dict(state, done)
        numbers += read(batches, after=done)
        state, done = batches.state_dict(stop), stop
    assert [number for number in numbers if number < 1000] == as_it_began[: 5 * 18 + 10 * 12]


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
def test_weights_that_make_no_mixture_raise(weights, message):
    with pytest.raises(Mistake, match=message):
        Mixture({"a": [1], "b": [2]}, weights)


class ByEpoch(list):
    def set_epoch(self, epoch):
        self.shift = 1000 * epoch + 100_000 * torch.randint(1, 99, ()).item()

    def __getitem__(self, index):
        return index + self.shift


def test_set_epoch_reaches_each_sample_through_a_subset_and_gets_the_same_random_numbers_in_workers():
    whole = ByEpoch(range(70))
    train, val = Subset(whole, range(60)), EvalBatches(Subset(whole, range(60, 70)), 10)
    numbers = []
    for _, batch in TrainBatches(train, 24, 20).after():
        numbers += batch.micros[0].data.tolist()
        list(val)  # This sets the epoch of the same dataset to 0.
    assert [number // 1000 % 100 for number in numbers] == [position // 60 for position in range(480)]
    with closing(TrainBatches(train, 24, 20, workers=2)) as in_workers:
        assert read(in_workers, after=7) == numbers[7 * 24 :]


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


class DrawsLazily:
    """Uses the global RNGs and its own while it is iterated, and has no length."""

    def __init__(self, as_lists):
        self.own, self.as_lists = np.random.default_rng(0), as_lists

    def __iter__(self):
        for _ in range(23):
            index = (
                int(torch.randint(99, ())) + np.random.randint(99) + random.randrange(99) + self.own.integers(99)
            ) % 50
            yield [index, 49 - index] if self.as_lists else index


@pytest.mark.parametrize("chunk", [1, 4, 23])
@pytest.mark.parametrize("kind", ["sampler", "batch_sampler"])
def test_a_pass_that_is_read_in_chunks_has_the_order_of_one_that_is_read_at_once(kind, chunk, monkeypatch):
    def read_from(done):
        numbers = []
        for _, batch in TrainBatches(range(50), 3, 20, **{kind: DrawsLazily(kind != "sampler")}).after(done):
            numbers.append([number for micro in batch.micros for number in micro.data.tolist()])
            torch.rand(1), np.random.rand(), random.random()  # as a step does
        return numbers

    at_once = read_from(0)
    monkeypatch.setattr(SamplerOrder, "chunk_length", chunk)
    monkeypatch.setattr(ListOrder, "chunk_length", chunk)
    assert read_from(0) == at_once
    assert read_from(11) == at_once[11:]


def test_a_lazy_sampler_of_a_billion_samples_starts_in_little_memory():
    tracemalloc.start()
    try:
        batches = TrainBatches(range(10**9), 4, 2, sampler=SequentialSampler(range(10**9)))
        assert read(batches) == list(range(8))
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert batches.source.epoch_length == 10**9


@pytest.mark.parametrize("length", [7, 14])
def test_a_long_sampler_whose_len_is_wrong_raises(length, monkeypatch):
    class Wrong(list):
        def __len__(self):
            return length

    monkeypatch.setattr(SamplerOrder, "chunk_length", 4)
    with pytest.raises(Mistake, match=f"has a `len` of {length}, but gave 10"):
        read(TrainBatches(range(10), 2, 7, sampler=Wrong(range(10))))


def test_a_resume_does_not_measure_a_batch_samplers_epochs_again(lab):
    args = (
        "task._target_=datasets_in_use.Listing",
        "data._target_=datasets_in_use.make",
        "+data.note=counted_passes",
        "steps=null",
        "epochs=6",
    )
    lab.train("name=a", *args, "stop_at=7", expect=75)
    assert "a new pass" * 6 in lab.train("name=b", *args).output.replace("\n", "")
    assert lab.train("name=a", *args, "stop_at=9", expect=75).output.count("a new pass") == 1
    lab.train("name=a", *args)
    assert bits(weights(lab["a"])) == bits(weights(lab["b"]))
