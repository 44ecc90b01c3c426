import tracemalloc
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import IterableDataset, Subset, TensorDataset

from scaffold.loading.orders import shuffled
from scaffold.training import TrainBatches


def samples(batches, after=0):
    return [torch.cat([micro.data for micro in batch.micros]).tolist() for _, batch in batches.after(after)]


@given(st.integers(1, 300), st.integers(0, 2**40), st.integers(0, 10**6))
def test_every_epoch_is_a_permutation(length, seed, epoch):
    assert sorted(shuffled(np.arange(length) + epoch * length, length, seed)) == list(range(length))


def test_all_orders_are_about_equally_likely():
    orders = Counter(map(tuple, shuffled(np.arange(5 * 24000), 5, seed=0).reshape(-1, 5)))
    assert len(orders) == 120
    assert sum((count - 200) ** 2 / 200 for count in orders.values()) < 173  # chi-squared, 119 degrees, p = 0.001


def test_batches_span_epochs_and_drop_nothing():
    flat = [index for batch in samples(TrainBatches(range(10), 4, steps=5, micro=3)) for index in batch]
    assert sorted(flat[:10]) == sorted(flat[10:]) == list(range(10))
    assert flat[:10] != flat[10:]
    assert flat != [index for batch in samples(TrainBatches(range(10), 4, steps=5, seed=1)) for index in batch]


def test_any_step_can_be_reached_directly():
    batches = TrainBatches(range(1000), 5000, steps=9)
    assert samples(batches, after=4) == samples(batches)[4:]


def test_a_billion_samples_and_a_late_step_need_no_more_memory():
    def peak(length, after):
        tracemalloc.start()
        next(TrainBatches(range(length), 8, steps=10**7).after(after))
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(10**9, 10**6) < 1.1 * peak(10**3, 10)


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: Subset(Subset(d, [9, 7, 5, 3, 1]), [4, 0, 2])])
def test_tensors_read_at_once_match_those_read_one_by_one(wrap):
    dataset = wrap(TensorDataset(torch.arange(20).view(10, 2), torch.arange(10)))
    fast, slow = (next(TrainBatches(each, 4, 1).after())[1].micros[0].data for each in (dataset, list(dataset)))
    torch.testing.assert_close(fast, slow)


def test_getitems_and_the_users_collate_fn_are_used():
    class Bulk(list):
        def __getitems__(self, indices):
            return [len(indices)] * len(indices)

    assert next(TrainBatches(Bulk(range(9)), 3, 1, collate_fn=tuple).after())[1].micros[0].data == (3, 3, 3)


@pytest.mark.parametrize(("workers", "micro"), [(1, 1), (2, 12), (3, 2)])
def test_workers_give_the_same_micro_batches_however_they_share_a_step(workers, micro):
    def micros(workers, after):
        with closing(TrainBatches(range(50), 12, steps=5, micro=micro, workers=workers)) as batches:
            next(batches.after())  # What the workers have read ahead is abandoned.
            return [[(each.start, each.data.tolist()) for each in batch.micros] for _, batch in batches.after(after)]

    assert micros(workers, after=2) == micros(0, after=0)[2:]


class Streamed(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [list, Streamed])
def test_a_step_that_changes_its_batch_does_not_change_the_dataset(kind, workers):
    dataset = kind([torch.tensor(1), torch.tensor(2)])
    with closing(TrainBatches(dataset, 2, steps=8, workers=workers, collate_fn=tuple)) as batches:
        doubled = [sorted(row.mul_(2).item() for row in batch.micros[0].data) for _, batch in batches.after()]
    assert doubled == [[2, 4]] * 8


def test_any_leaf_with_a_to_method_is_moved():
    class Graph:
        def to(self, device):
            return str(device)

    batches = TrainBatches(range(2), 2, 1, collate_fn=lambda _: (Graph(), torch.ones(1), "text"), device="meta")
    graph, tensor, text = next(batches.after())[1].micros[0].data
    assert (graph, tensor.is_meta, text) == ("meta", True, "text")
