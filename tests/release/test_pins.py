"""Values that stored runs depend on, as release 0.2 computed them."""

import enum
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from scaffold.distributed.replicated import subtrees_by_rank
from scaffold.launch.job_names import job_name
from scaffold.loading.orders import shuffled
from scaffold.loading.plan import split_batch
from scaffold.seeding import derive
from scaffold.state.encoding import decode, encode
from scaffold.state.hashing import hash_of
from scaffold.training import Mean

Pair = namedtuple("Pair", "a b")


class Phase(enum.Enum):
    WARM = 1


def test_seeds_and_shuffles():
    assert derive(7, "train", 1, 1, 0) == (3857396563, 1902095930, 403468024, 3164608407)
    assert shuffled(np.arange(995, 1005), 1000, seed=7).tolist() == [7, 89, 67, 108, 614, 374, 570, 127, 691, 407]
    assert shuffled(np.arange(3) + 10**12, 10**9, seed=2**40).tolist() == [448901608, 482228683, 594090895]


def test_how_a_batch_is_sharded_and_summed():
    def edges(by_rank):
        return [[(span.start, span.stop) for span in spans] for spans in by_rank]

    assert edges(split_batch(10, 4, 2, whole_micros=False)) == [[(0, 4), (4, 5)], [(5, 9), (9, 10)]]
    assert edges(split_batch(11, 4, 2, whole_micros=False)) == [[(0, 3), (3, 6)], [(6, 9), (9, 11)]]
    assert edges(split_batch(11, 4, 2, whole_micros=True)) == [[(0, 4), (4, 8)], [(8, 11)]]
    assert edges(subtrees_by_rank([3, 2, 2])) == [[(0, 3)], [(3, 5)], [(5, 7)]]
    assert edges(subtrees_by_rank([3, 2])) == [[(0, 2), (2, 3)], [(3, 5)]]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.arange(5), "de4439d69be008c0"),
        (torch.arange(3000.0).view(30, 100).T, "d77c85f724343dd1"),
        (torch.eye(2).bfloat16().to_sparse(), "8e87f470a0597eda"),
        (np.arange(3, dtype=np.int16), "d848b76c3f2c96b7"),
        ({"a": [1, 2.5, None], "b": ("é", b"x", {2, 1})}, "3d2b31dad676750e"),
        ([Pair(1, deque([2])), SimpleNamespace(a=1)], "93a1507be7320bdb"),
        ({"loss": Mean(torch.tensor(3.0), 2)}, "ee5d2944de6ac8bb"),
    ],
)
def test_hashes(value, expected):
    assert hash_of(value) == expected


TAG = "__scaffold__"


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ({"a": [1, (2.5, None)], 3: OrderedDict(b=b"x")}, {"a": [1, (2.5, None)], 3: OrderedDict(b=b"x")}),
        (np.float32(1.5), {TAG: "scalar", "dtype": "<f4", "hex": "0000c03f"}),
        ({(1, 2): 3}, {TAG: "dict", "items": [((1, 2), 3)], "factory": None}),
        (Counter([1.5]), {TAG: "Counter", "items": [(1.5, 1)], "factory": None}),
        (defaultdict(list, a=[1]), {TAG: "defaultdict", "items": [("a", [1])], "factory": "list"}),
        (deque([1], 4), {TAG: "deque", "items": [1], "maxlen": 4}),
        (frozenset([1]), {TAG: "frozenset", "items": [1], "maxlen": None}),
        (Phase.WARM, {TAG: "enum", "class": f"{__name__}:Phase", "name": "WARM"}),
        (Pair(1, 2), {TAG: "record", "class": f"{__name__}:Pair", "fields": {"a": 1, "b": 2}}),
        (Mean(3, 2), {TAG: "record", "class": "scaffold.training.metrics:Mean", "fields": {"total": 3, "count": 2}}),
    ],
)
def test_the_encoding(value, stored):
    assert encode(value, "x") == stored
    assert repr(decode(stored)) == repr(value)


def test_an_array_is_stored_as_the_bytes_of_an_npy_file():
    header = b"\x93NUMPY\x01\x00v\x00{'descr': '|u1', 'fortran_order': False, 'shape': (2,), }".ljust(127) + b"\n"
    stored = encode(np.array([4, 5], np.uint8), "x")
    assert (stored[TAG], bytes(stored["npy"].tolist())) == ("array", header + b"\x04\x05")
    assert decode({TAG: "array", "npy": torch.tensor([*header, 6, 7], dtype=torch.uint8)}).tolist() == [6, 7]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, "job_4f53cda1"),
        ({"seed": 0, "optimizer.lr": 1e-3}, "lr-0.001_seed-0_5c471e19"),
        ({"steps": 1e3, "model": "mlp"}, "model-mlp_steps-1000_d53cd1bd"),
        ({"data.path": "a b/é.txt", "freeze": ["x", None]}, "path-a-b-.txt_freeze--x-None_9d5b701c"),
    ],
)
def test_job_names(values, expected):
    assert job_name(values) == expected
