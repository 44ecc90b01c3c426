import dataclasses
import re
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions as D
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from scaffold.nested import gather, register, to_device

Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass
class Output:
    logits: object


# A blueprint is a function from a slice of samples to a structure that holds those samples.
LEAVES = st.sampled_from(
    [
        lambda rows: torch.arange(18.0).view(6, 3)[rows],
        lambda rows: (torch.arange(6) * 1j)[rows],
        lambda rows: np.arange(12).reshape(6, 2)[rows],
        lambda rows: list("abcdef")[rows],
        lambda rows: None,
    ]
)
BLUEPRINTS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, min_size=1, max_size=3).map(lambda fs: lambda rows: [f(rows) for f in fs]),
        st.lists(inner, max_size=3).map(lambda fs: lambda rows: tuple(f(rows) for f in fs)),
        st.dictionaries(st.text(max_size=2), inner, max_size=3).map(lambda d: lambda r: {k: d[k](r) for k in d}),
        st.tuples(inner, inner).map(lambda fs: lambda rows: Pair(fs[0](rows), fs[1](rows))),
        inner.map(lambda f: lambda rows: Output(f(rows))),
        inner.map(lambda f: lambda rows: SimpleNamespace(value=f(rows))),
    ),
    max_leaves=8,
)


@settings(max_examples=30)
@given(BLUEPRINTS, st.lists(st.integers(0, 6), max_size=4))
def test_gathering_the_pieces_of_any_structure_gives_it_back(blueprint, cuts):
    edges = [0, *sorted(cuts), 6]
    pieces = [blueprint(slice(edges[i], edges[i + 1])) for i in range(len(edges) - 1)]
    assert repr(gather(pieces)) == repr(blueprint(slice(None)))


def test_it_matches_data_parallels_gather_and_passes_gradients():
    x = torch.ones(2, 2, requires_grad=True)
    merged = gather([{"y": x * 2, "loss": x.sum()}, {"loss": x.mean(), "y": x * 3}], -1, 1)
    assert merged["y"].tolist() == [[2, 2, 3, 3]] * 2
    assert merged["loss"].tolist() == [4, 1]
    merged["y"].sum().backward()
    assert x.grad.tolist() == [[5, 5]] * 2
    assert gather([x], "meta").is_meta


def test_strings_and_numbers_are_listed():
    assert gather([("a", 1, [1, 2]), ("b", 2.5, [3])]) == (["a", "b"], [1, 2.5], [1, 2, 3])


def test_a_bare_empty_tensor_changes_neither_shape_nor_dtype():
    merged = gather([torch.tensor([]), torch.ones(1, 2, dtype=torch.int64)])
    assert (merged.tolist(), merged.dtype) == ([[1, 1]], torch.int64)


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_other_sizes_are_padded_on_request(make):
    assert gather([make((1, 1)), make((1, 2))], pad_value=-1).tolist() == [[1, -1], [1, 1]]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (torch.ones(1, 2), torch.ones(1, 3), "has shape [*, 3]"),
        (torch.ones(1, 2), torch.ones(1), "has ndim 1"),
        (torch.ones(1), None, "is None"),
        ({"a": 1}, {"b": 1}, "has keys ['b'], but"),
        ((1, 2), (1,), "has length 1"),
        ([torch.ones(1)], [], "has length 0"),
    ],
)
def test_errors_name_the_path(first, second, message):
    with pytest.raises(ValueError, match=re.escape(f'outputs[1]["aux"].logits {message}')):
        gather([{"aux": Output(first)}, {"aux": Output(second)}])


def test_packed_sequences_stay_in_order():
    sequences = [torch.arange(float(n)) for n in (3, 1, 2, 4)]
    merged = gather([pack_sequence(sequences[:2]), pack_sequence(sequences[2:], enforce_sorted=False)])
    assert [each.tolist() for each in unpack_sequence(merged)] == [each.tolist() for each in sequences]


@pytest.mark.parametrize(
    "make",
    [
        lambda p: D.Normal(p, p + 1),
        lambda p: D.Categorical(logits=p * 200),
        lambda p: D.Categorical(probs=p),
        lambda p: D.Bernoulli(probs=p),
        lambda p: D.MultivariateNormal(p, torch.diag_embed(p + 1)),
        lambda p: D.Independent(D.Normal(p, 1.0), 1),
        lambda p: D.Beta(p + 1, 2.0),
        lambda p: D.Dirichlet(p + 1),
        lambda p: D.Multinomial(5, probs=p),
        lambda p: D.LogNormal(p, 1.0),
        lambda p: D.MixtureSameFamily(D.Categorical(p), D.Normal(p, 1.0)),
    ],
)
def test_distributions_become_one_over_the_joined_batch(make):
    torch.manual_seed(0)
    parameters = torch.rand(5, 3)
    whole = make(parameters)
    sample = whole.sample()
    for pieces in (parameters.split(2), parameters.split(1)):
        torch.testing.assert_close(gather(map(make, pieces)).log_prob(sample), whole.log_prob(sample))


def test_distributions_of_single_samples_are_stacked():
    merged = gather([D.Categorical(probs=torch.eye(3)[i]) for i in (2, 0)])
    assert merged.sample().tolist() == [2, 0]


def test_a_registered_rule_decides_and_its_class_stays_on_the_cpu():
    class Items(list):
        pass

    register(Items, gather=lambda parts: Items(item for part in parts for item in part))
    merged = to_device(gather([Items([torch.ones(1)]), Items([torch.ones(2), torch.ones(3)])], "meta"), "meta")
    assert [(len(each), each.is_cpu) for each in merged] == [(1, True), (2, True), (3, True)]


def test_one_failure_fails_the_batch():
    assert gather([{"y": torch.ones(1)}, "out of memory"], failed=lambda x: isinstance(x, str)) == "out of memory"


@pytest.mark.slow
def test_hugging_face_outputs_keep_their_type():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    parts = [outputs.CausalLMOutput(loss=torch.tensor(n), logits=torch.ones(1, 2)) for n in (1.0, 2.0)]
    merged = to_device(gather(parts), "meta")
    assert type(merged) is outputs.CausalLMOutput
    assert (merged.loss.shape, merged["logits"].shape, merged.logits.is_meta) == ((2,), (2, 2), True)
    assert merged.attentions is None
    assert parts[0].logits.is_cpu
