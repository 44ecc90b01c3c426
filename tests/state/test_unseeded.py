"""RNGs that code creates without a seed, that it seeds from the config, or that each rank needs for itself."""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

from scaffold.base.unseeded import new_rngs_seeded
from scaffold.seeding import reseed
from scaffold.training import Recipe, Task, TrainBatches
from tests.harness import bits, on_ranks, weights

MAKERS = {"Generator": np.random.default_rng, "RandomState": np.random.RandomState, "Random": random.Random}


@pytest.mark.parametrize("kind", MAKERS)
def test_an_rng_without_a_seed_follows_the_key_and_differs_from_the_next_one(kind):
    def draws(*key):
        reseed(*key)
        return [MAKERS[kind]().random() for _ in range(2)]

    with new_rngs_seeded():
        assert draws(0, "train", 1) == draws(0, "train", 1)
        assert len({*draws(0, "train", 1), *draws(0, "train", 2), *draws(1, "train", 1)}) == 6
        seeded = MAKERS[kind](7).random()
    assert seeded == MAKERS[kind](7).random()
    assert draws(0) != draws(0)


def test_temporary_names_other_threads_and_a_librarys_global_rng_stay_random():
    def names():
        reseed(0)
        exec("import random\nrng = random.Random()", library := {"__name__": "numpy.names"})
        of_thread = pool.submit(lambda: random.Random().random()).result()
        return next(tempfile._RandomNameSequence()), of_thread, library["rng"].random()

    with new_rngs_seeded(), ThreadPoolExecutor(1) as pool:
        assert len({*names(), *names()}) == 6


@pytest.mark.slow
def test_a_gymnasium_space_repeats_without_a_seed():
    spaces = pytest.importorskip("gymnasium.spaces")

    def actions(seed):
        reseed(seed)
        space = spaces.Discrete(10**6)
        return [space.sample() for _ in range(3)]

    with new_rngs_seeded():
        assert actions(0) == actions(0) != actions(1)


class Endless(IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        while True:
            yield self.rng.random()


def first_samples():
    with new_rngs_seeded():
        reseed(0, "data")
        return next(TrainBatches(Endless(), 8, 1, sharded=True).after())[1].micros[0].data.tolist()


def test_a_stream_whose_rng_has_no_seed_still_gives_each_rank_its_own_samples():
    first, second = on_ranks(2, first_samples)
    assert len({*first, *second}) == 8


class Draws(Task):
    def train_step(self, batch):
        return {"drawn": torch.rand(()).item()}


def drawn(**options):
    task = Draws(nn.Linear(1, 1), Recipe(partial(torch.optim.SGD, lr=1), **options))
    return task.step(next(TrainBatches(range(8), 8, 1).after())[1])["drawn"]


def test_each_rank_draws_its_own_numbers_in_train_step_unless_the_run_is_exact():
    first, second = on_ranks(2, drawn)
    assert drawn() == first != second
    assert on_ranks(2, partial(drawn, exact=True)) == [first] * 2


DATA = "task._target_=research.Plain", "data._target_=self_changing.data", "steps=3"


def test_a_seed_key_of_the_data_changes_the_rng_that_the_dataset_holds(reference):
    runs = [reference(*DATA, "+data.note=OwnSeed", f"+data.noise_seed={seed}") for seed in (1, 2)]
    assert bits(weights(runs[0])) != bits(weights(runs[1]))


@pytest.mark.parametrize("kind", ["LateRng", "Stored"])
def test_workers_read_the_same_from_a_dataset_that_has_a_late_rng_or_a_stores_client(reference, kind):
    alone, with_workers = (reference(*DATA, f"+data.note={kind}", f"batch.workers={count}") for count in (0, 2))
    assert bits(weights(alone)) == bits(weights(with_workers))
