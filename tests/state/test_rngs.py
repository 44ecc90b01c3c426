"""Generators that the user's objects hold are seeded with the global ones."""

import random

import numpy as np
import pytest
import torch

from scaffold.state.rngs import RngSet
from tests.harness import LAB, assert_same_run, bits, logged, verified, weights


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    ["data._target_=research.shaken_data", "data._target_=research.shaken_stream", "model._target_=research.NoisyNet"],
)
def test_unseeded_generators_give_the_same_bits_with_a_stop_and_with_workers(resumes, setting):
    resumes(setting, "task._target_=research.Plain", then=["batch.workers=2"])


def test_a_generator_that_its_owner_saves_is_left_alone_and_another_draws_anew_each_step(lab):
    lab.train("name=a", "task._target_=research.Gambler", "every.log=1", "stop_at=7", expect=75)
    lab.resume("a")
    generator = torch.Generator().manual_seed(7)
    saved, own = ([value for _, name, value in logged(lab["a"]) if name == f"train/{key}"] for key in ("saved", "own"))
    assert saved == [torch.rand((), generator=generator).item() for _ in range(20)]
    assert len(set(own)) == 20


def test_ranks_that_shard_a_stream_by_one_seed_still_get_disjoint_samples(lab):
    args = "data._target_=research.shuffled_shards", "task._target_=research.Plain", "distributed.nproc=2"
    lab.train(*args, "steps=4", READS="reads")
    assert set(map(int, (lab.path / "reads").read_text().split())) == set(range(96))


def test_the_search_does_not_grow_with_the_dataset():
    looked_into = []

    class Samples(list):
        def __iter__(self):
            looked_into.append(self)
            return super().__iter__()

    counts = []
    for size in (1_000, 100_000):
        looked_into.clear()
        dataset = {"samples": [Samples([index]) for index in range(size)], "rng": random.Random()}
        assert [generator for _, generator in RngSet(dataset).own] == [dataset["rng"]]
        counts.append(len(looked_into))
    assert counts[0] == counts[1] < 1_000


def test_the_global_generators_keep_the_seeds_that_they_had():
    holder = [np.random.rand, random.choice, torch.default_generator, random.SystemRandom()]
    assert RngSet(holder).own == []


@pytest.mark.slow
def test_albumentations_gives_the_same_bits_with_a_stop_and_with_workers(lab, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # It would ask PyPI for its newest version.
    pytest.importorskip("albumentations")
    args = *LAB[:2], "steps=30", "data._target_=augmented.data"
    lab.train("name=whole", *args, preset=())
    lab.train("name=a", *args, "batch.workers=2", "stop_at=11", preset=(), expect=75)
    lab.train("name=a", *args, "batch.workers=1", preset=())
    lab.train("name=plain", "steps=30", preset=())
    assert_same_run(lab["a"], lab["whole"])
    assert verified(lab["a"]) == [None, True]
    assert bits(weights(lab["a"])) != bits(weights(lab["plain"]))
