"""Quantized weights and optimizer states: wrapper tensors, packed parameters and float8."""

import importlib.util
import io
import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

from scaffold.errors import Mistake
from scaffold.state.encoding import Unstorable, decode, encode
from scaffold.state.hashing import hash_of
from scaffold.training import Learner, Recipe
from tests.harness import Process, bits, logged, status, weights
from tests.lab.quantized import Coarse, CoarseMomentum, Grid
from tests.state.launches import Thing, launch, load, resumed, sets, stored

# The loss falls, so with `monitor.mode=max` the run ends by loading an earlier checkpoint as its best.
COMMON = "model._target_=quantized.Adapted", "steps=10", "ema=0.5", "checkpoint.frozen=once", "monitor.mode=max"
OWN = *COMMON, "+model.kind=wrapper+float8", "optimizer._target_=quantized.CoarseMomentum"
SAVE_LOADED_MODEL = """
import scaffold, torch
from scaffold.state.encoding import encode
torch.save(encode(scaffold.load_model("outputs/a").state_dict(), "model"), "loaded.pt")
"""


class Boxed(torch.Tensor):
    """A wrapper subclass that has a slot, and no `__tensor_flatten__`."""

    __slots__ = ("inner",)
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        boxed = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        boxed.inner = inner
        return boxed

    @classmethod
    def __torch_dispatch__(cls, function, _types, args=(), kwargs=None):
        return cls(function(args[0].inner))


def through_a_file(value):
    torch.save(encode(value, "state"), file := io.BytesIO())
    return decode(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def test_a_wrapper_is_hashed_and_saved_by_what_it_holds():
    first, second = through_a_file([Boxed(torch.ones(3)), Boxed(torch.zeros(3))])
    assert (type(first), first.inner.tolist(), second.inner.tolist()) == (Boxed, [1, 1, 1], [0, 0, 0])
    assert hash_of(first) == hash_of(Boxed(torch.ones(3))) != hash_of(second)


def test_a_file_loads_without_the_safe_globals_that_a_library_had_added():
    with torch.serialization.safe_globals([Coarse, Grid]):
        torch.save(encode(Coarse.of(torch.ones(2)), "weight"), file := io.BytesIO())
    assert decode(torch.load(io.BytesIO(file.getvalue()), weights_only=True)).grid == Grid(127)


def test_a_wrapper_must_be_of_a_tensor_class_that_is_imported():
    encoded = encode(Boxed(torch.ones(3)), "weight")
    for name in ("this:Boxed", "builtins:dict", "builtins:print"):
        with pytest.raises(Mistake, match="has not imported such a tensor class"):
            decode(encoded | {"class": name})
    with pytest.raises(Unstorable, match=r"weight is a .*Local"):
        encode(type("Local", (Boxed,), {})(torch.ones(3)), "weight")


def test_wrappers_outside_state_dicts_are_restored():
    def step(task):
        task.helper.table.copy_(Coarse.of(torch.tensor([1.0, -2.0])))
        task.made = Coarse.of(torch.tensor([0.0, 4.0]))

    task = resumed(sets(helper=lambda: Thing(table=Coarse.of(torch.ones(2)))), step)
    assert task.helper.table.codes.tolist() == [64, -127]
    assert (task.made.expanded().tolist(), task.made.grid) == ([0, 4], Grid(127))


def test_a_large_constant_wrapper_in_a_helper_is_checked_but_not_stored():
    def helper_with(values):
        return sets(helper=lambda: Thing(table=Coarse.of(values)))

    data = stored(launch(helper_with(torch.ones(10**5)))[1])
    assert len(data) < 10**4
    assert load(launch(helper_with(-torch.ones(10**5)))[1], data) == ["task.helper.table"]


def test_a_weight_that_an_evaluation_repacks_gets_its_format_back():
    class Packed(nn.Parameter):
        pass

    def construct(task):
        task.model.packed = Packed(torch.arange(4), requires_grad=False)
        task.model.packed.layout_of_bytes = Thing(reversed=False)

    task, _ = launch(construct)
    weight = task.model.packed
    with task.evaluating():
        weight.data = weight.flip(0)
        vars(weight.layout_of_bytes).update(reversed=True, original_shape=weight.shape)
    assert (weight.tolist(), vars(weight.layout_of_bytes)) == ([0, 1, 2, 3], {"reversed": False})


def test_a_scheduler_does_not_change_the_configured_tensor_learning_rate():
    def learner_with(lr):
        return Learner(nn.Linear(1, 1), Recipe(partial(CoarseMomentum, lr=lr), partial(ExponentialLR, gamma=0.5)))

    learner = learner_with(0.5)
    learner.rates.fast_forward(2)
    learner.restart_schedule(3)
    assert learner.optimizer.param_groups[0]["lr"] == 0.5 / 8

    changed = learner_with(0.50001)  # The two tensors print alike.
    changed.load_state_dict(learner_with(0.5).state_dict())
    assert changed.optimizer.param_groups[0]["lr"] == torch.tensor(0.50001)


def test_a_tensor_learning_rate_that_is_filled_by_hand_is_kept():
    learner = Learner(nn.Linear(1, 1), Recipe(partial(CoarseMomentum, lr=0.5)))
    learner.rates.apply()
    learner.optimizer.param_groups[0]["lr"].fill_(0.125)
    learner.rates.apply()
    assert learner.lr == 0.125


def check_stored_run(lab):
    """The run "a" has stored its frozen layers once, and they come back whatever the constructor makes."""
    run = lab["a"]
    assert not any(key.startswith("base") and key.endswith(".weight") for key in weights(run))
    assert status(run)["best"]["step"] < status(run)["step"]

    other_weights = {"cwd": lab.path, "env": {"BASE_SEED": 1}}
    output = Process("-m", "scaffold", "eval", run, "--json", **other_weights).wait().output
    evaluated = json.loads(output[output.index("{") :])
    assert evaluated["test/loss"] == next(value for _, name, value in logged(run) if name == "test/loss")
    assert (evaluated["step"], "val/loss", evaluated["val/loss"]) in logged(run)

    (lab.path / "load.py").write_text(SAVE_LOADED_MODEL)
    Process("load.py", **other_weights).wait()
    loaded = torch.load(lab.path / "loaded.pt", weights_only=True)
    expected = weights(run, "best", "ema.pt") | weights(run, "best", "frozen.pt")["ema"]
    assert bits(dict(loaded)) == bits(dict(expected))


def test_wrapper_and_float8_weights_and_wrapper_momentum_resume_and_load(lab, resumes):
    assert "Warning" not in resumes(*OWN)
    check_stored_run(lab)


@pytest.mark.slow
def test_they_resume_on_two_processes(resumes):
    resumes(*OWN, "distributed.nproc=2")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "settings"),
    [
        ("torchao", "+model.kind=torchao_int8+torchao_nf4 optimizer._target_=torchao.optim.AdamW8bit"),
        ("bitsandbytes", "+model.kind=bitsandbytes_nf4+bitsandbytes_int8"),
    ],
    ids=["torchao", "bitsandbytes"],
)
def test_the_quantized_layers_of_a_library_resume_and_load(lab, resumes, monkeypatch, library, settings):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # bitsandbytes would look for a kernel to download.
    resumes(*COMMON, *settings.split())
    check_stored_run(lab)
