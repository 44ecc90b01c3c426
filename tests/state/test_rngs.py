"""The RNGs that the user's objects hold are seeded with the global ones."""

import random

import numpy as np
import pytest
import torch

from scaffold.state.rngs import RngSet
from scaffold.training.stepper import stepper_of
from tests.harness import LAB, assert_same_run, bits, verified, weights
from tests.state.launches import launch, load, sets, stored


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    ["data._target_=research.shaken_data model._target_=research.NoisyNet", "data._target_=research.shaken_stream"],
)
def test_unseeded_rngs_give_identical_results_with_a_stop_and_with_workers(resumes, setting):
    resumes(*setting.split(), "task._target_=research.Plain", then=["batch.workers=2"])


def test_an_rng_that_its_owner_saves_is_left_alone_and_another_gives_new_numbers_in_each_step():
    class Dice:
        def __init__(self):
            self.rng = torch.Generator().manual_seed(7)

        def state_dict(self):
            return {"state": self.rng.get_state()}

        def load_state_dict(self, state):
            self.rng.set_state(state["state"])

    def run(steps, saved=None):
        task, state = launch(sets(dice=Dice, own=random.Random))
        rngs = stepper_of(task).rngs
        if saved:
            load(state, saved)
        rolls = []
        for step in steps:
            rngs.reseed(0, "step", step)
            rolls.append((torch.rand((), generator=task.dice.rng).item(), task.own.random()))
        return rolls, stored(state)

    first, saved = run([1, 2])
    rolls = first + run([3, 4], saved)[0]
    assert rolls == run([1, 2, 3, 4])[0]
    plain = torch.Generator().manual_seed(7)
    assert [roll for roll, _ in rolls] == [torch.rand((), generator=plain).item() for _ in range(4)]
    assert len({own for _, own in rolls}) == 4


def test_ranks_that_shard_a_stream_by_one_seed_still_get_disjoint_samples(lab):
    args = "data._target_=research.shuffled_shards", "task._target_=research.Plain", "distributed.nproc=2"
    lab.train(*args, "steps=4", READS="reads")
    assert set(map(int, (lab.path / "reads").read_text().split())) == set(range(96))


def test_the_global_rngs_keep_the_seeds_that_they_had():
    holder = [np.random.rand, random.choice, torch.default_generator, random.SystemRandom()]
    assert RngSet(holder).held == []


@pytest.mark.slow
def test_albumentations_gives_identical_results_with_a_stop_and_with_workers(lab, monkeypatch):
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
