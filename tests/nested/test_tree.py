import copy
import dataclasses
import types
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import MutableMapping

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from scaffold.nested import detach, map_leaves, recursive, register, to_device, to_float, to_numpy, to_tensor

Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    given: int
    derived: int = dataclasses.field(init=False, default=0)

    def __post_init__(self):
        object.__setattr__(self, "derived", self.given + 1)


class Wrapper(MutableMapping):
    def __init__(self, inner):
        self.inner = inner

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [n, (n, [n])],
        lambda n: Pair(n, {"x": n}),
        lambda n: OrderedDict(b=n, a=n),
        lambda n: defaultdict(list, a=n),
        lambda n: UserDict(a=n),
        lambda n: Wrapper({"a": n}),
        lambda n: types.MappingProxyType({"a": n}),
    ],
)
def test_containers_keep_their_type_and_the_input_is_unchanged(make):
    given = make(1)
    mapped = map_leaves(lambda n: n * 2, given)
    assert (type(mapped), mapped, given) == (type(given), make(2), make(1))


def test_dataclass_fields_are_mapped_without_running_the_constructor():
    mapped = map_leaves(lambda n: n * 10, Frozen(1))
    assert (mapped.given, mapped.derived) == (10, 20)


def test_packed_sequences_keep_their_lengths_and_order():
    packed = pack_sequence([torch.ones(1), torch.ones(3)], enforce_sorted=False)
    assert [each.tolist() for each in unpack_sequence(map_leaves(lambda x: x * 2, packed))] == [[2], [2, 2, 2]]
    moved = to_device(packed, "meta")
    assert (moved.data.is_meta, moved.sorted_indices.is_meta, moved.batch_sizes.is_cpu) == (True, True, True)


def test_a_registered_class_is_walked_by_its_named_fields():
    class Box(types.SimpleNamespace):
        pass

    register(Box, fields=["inside"])
    assert map_leaves(str, Box(inside=[1], label=2)) == Box(inside=["1"], label=2)


def test_cycles_and_deep_nesting_are_errors():
    cycle, deep = [], 0
    cycle += [cycle, cycle]
    for _ in range(100):
        deep = [deep]
    assert map_leaves(int, deep) == deep
    for bad in (cycle, [deep]):
        with pytest.raises(ValueError, match="cycle, or nests more than 100"):
            map_leaves(int, bad)


def test_recursive_keeps_other_arguments_and_defaults():
    scale = recursive(lambda leaf, by=2, *, plus=0: leaf * by + plus)
    assert (scale([1]), scale([1], 3), scale({"a": 1}, plus=1)) == ([2], [3], {"a": 3})


def test_requires_grad_is_set_on_a_new_tensor_and_only_where_it_can_be():
    given = [torch.ones(2), torch.arange(2), "text", None]
    moved = to_device(given, "cpu", requires_grad=True)
    assert (moved[0].requires_grad, moved[1].requires_grad, moved[2:]) == (True, False, ["text", None])
    assert not given[0].requires_grad
    assert not detach(moved)[0].requires_grad


def test_to_numpy_copies_any_tensor():
    given = [torch.ones(2), torch.ones(2, dtype=torch.bfloat16, requires_grad=True), torch.tensor([1j]).conj()]
    arrays = to_numpy(given)
    assert [each.tolist() for each in arrays] == [[1, 1], [1, 1], [-1j]]
    arrays[0][:] = 5
    assert given[0].tolist() == [1, 1]


@pytest.mark.filterwarnings("error")
def test_to_tensor_takes_awkward_arrays_and_leaves_text():
    flipped, frozen, words = np.arange(3)[::-1], np.broadcast_to(1.0, 2), np.array(["a"])
    *tensors, same, text = to_tensor([flipped, frozen, np.ones(1, ">f4"), np.float32(2), 3, words, "a"])
    assert [each.tolist() for each in tensors] == [[2, 1, 0], [1, 1], [1], 2, 3]
    assert same is words
    assert text == "a"
    assert to_tensor({"n": 1}, "meta")["n"].is_meta


def test_to_float_converts_single_elements_and_names_the_path_of_others():
    given = {"a": torch.tensor([[2]]), "b": (np.float32(0.5), np.ones(1), True), "c": "text", "d": None}
    before = copy.deepcopy(given)
    assert repr(to_float(given)) == repr({"a": 2.0, "b": (0.5, 1.0, 1.0), "c": "text", "d": None})
    assert repr(given) == repr(before)
    with pytest.raises(ValueError, match=r'x\["aux"\]\.b has shape \(2,\)'):
        to_float({"aux": Pair(1, torch.ones(2))})
