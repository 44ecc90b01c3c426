import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from scaffold.state.hashing import hash_of


@settings(max_examples=25)
@given(st.integers(1, 9000), st.sampled_from([torch.float64, torch.bfloat16, torch.uint8]), st.randoms())
def test_one_flipped_bit_or_two_swapped_values_change_the_hash(size, dtype, rng):
    tensor = (torch.rand(size, generator=torch.Generator().manual_seed(size)) * 255).to(dtype)
    flipped, swapped = tensor.clone(), tensor.clone()
    flipped.view(torch.uint8)[rng.randrange(tensor.nbytes)] ^= 1 << rng.randrange(8)
    places = [rng.randrange(size), rng.randrange(size)]
    swapped[places] = tensor[places[::-1]]
    assert hash_of(flipped) != hash_of(tensor) == hash_of(tensor.clone())
    assert hash_of(flipped, quick=True) != hash_of(tensor, quick=True) == hash_of(tensor.clone(), quick=True)
    assert (hash_of(swapped) == hash_of(tensor)) == torch.equal(swapped, tensor)


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1:], lambda x: x[::3, 1], lambda x: x[0, 1], lambda x: x[:1, :1].expand(9, 9)]
)
def test_only_the_values_count_and_not_their_layout(view):
    tensor = view(torch.rand(99, 101).half())
    assert hash_of(tensor) == hash_of(torch.tensor(tensor.tolist()).half())


def test_odd_tensors_and_cycles_have_a_hash():
    cycle = [torch.eye(2).to_sparse(), torch.ones(0), torch.ones(2, dtype=torch.cfloat).conj(), {"b", "a"}]
    before = hash_of(cycle)
    cycle.append(cycle)
    assert before != hash_of(cycle) != hash_of([2 * cycle[0], *cycle[1:]])


def test_a_tensor_of_many_blocks_has_the_hash_that_the_second_release_gave_it():
    assert hash_of(torch.arange(300_001) * 0x1234567890ABCDE) == "5f519a76d545fad9"


@pytest.mark.parametrize("width", [1, 8, 768])
def test_the_quick_hash_notices_one_changed_row_of_an_embedding_and_two_swapped_rows(width):
    table = torch.randn(5000, width, generator=torch.Generator().manual_seed(0))
    changed, swapped = table.clone(), table.clone()
    changed[1234] *= -1
    swapped[[10, 11]] = table[[11, 10]]
    assert len({hash_of(each, quick=True) for each in (table, changed, swapped)}) == 3
