"""`init_from` reads the files that people have."""

import argparse
import json

import pytest
import safetensors.torch
import torch
from torch import nn

from scaffold.building.pretrained import load_initial_weights, open_weights
from scaffold.errors import Mistake
from tests.harness import LAB, Process, bits, weights
from tests.lab.parts import Net


def net():
    return Net(8, 3, 0, batchnorm=True, spare=False)


def load(model, address):
    with open_weights(str(address)) as source:
        load_initial_weights(model, source, skip=[])


def as_safetensors(model, folder):
    safetensors.torch.save_model(model, folder / "w.SafeTensors")  # It drops one of the tied weights.
    return folder / "w.SafeTensors"


def as_split_folder(model, folder):
    names = {key: f"part{number % 2}.safetensors" for number, key in enumerate(model.state_dict())}
    for name in set(names.values()):
        part = {key: value.clone() for key, value in model.state_dict().items() if names[key] == name}
        safetensors.torch.save_file(part, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    return folder


def wrapped(key, prefix):
    def save(model, folder):
        torch.save({key: model.state_dict(prefix=prefix), "args": argparse.Namespace(lr=1)}, folder / "w.ckpt")
        return folder / "w.ckpt"

    return save


@pytest.mark.parametrize(
    "save", [as_safetensors, as_split_folder, wrapped("state_dict", "net."), wrapped("model", "module._orig_mod.")]
)
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_each_form_gives_identical_weights(tmp_path, save, scheme):
    source, model = net(), net()
    load(model, f"{scheme}{save(source, tmp_path)}")
    assert bits(model.state_dict()) == bits(source.state_dict())


def test_a_lazy_module_takes_its_shapes_from_the_file(tmp_path):
    source, model = nn.Linear(4, 2), nn.LazyLinear(2)
    load(model, wrapped("model", "")(source, tmp_path))
    assert bits(model(torch.ones(4))) == bits(source(torch.ones(4)))


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"no weights")
    with pytest.raises(Mistake, match=name):
        load(net(), tmp_path / name)


def test_keys_and_shapes_that_do_not_fit_are_named(tmp_path):
    torch.save(net().state_dict(), tmp_path / "w.pt")
    with pytest.raises(Mistake) as error:
        load(Net(8, 4, 0, batchnorm=True, spare=True), tmp_path / "w.pt")
    assert "missing: spare.weight" in str(error.value)
    assert "mismatched: head.weight (3, 8) for (4, 8)" in str(error.value)


GAN = "experiment=gan", "batch.size=8", "diagnose.eval_batches=1"


def critic_of(run):
    return bits(weights(run, file="training.pt")["task"]["critic"])


def test_a_second_trained_module_is_loaded_too_unless_it_is_skipped(lab):
    lab.train("name=a", *GAN, "steps=2", preset=())
    start = *GAN, "steps=0", "init_from=outputs/a"
    assert "tensors of the task's critic" in lab.train("name=b", *start, preset=()).output
    lab.train("name=c", *start, "init_skip=[critic]", preset=())
    assert critic_of(lab["a"]) == critic_of(lab["b"]) != critic_of(lab["c"])


def test_a_run_that_has_only_been_paused_is_no_start_for_another_unless_its_step_is_named(lab):
    lab.train("name=a", "max_minutes=0.00001", expect=75)
    for source in ("init_from=outputs/a", "init_from=outputs/a/checkpoints/latest", "branch_from=outputs/a"):
        preset = {"preset": ()} if source.startswith("branch") else {}
        assert "has only been paused, at step 1 of 20" in lab.train("name=b", source, expect=2, **preset).output
    lab.train("name=b", "init_from=outputs/a/checkpoints/step_00000001", "steps=1")


def test_a_stage_of_a_script_does_not_start_from_one_that_has_stopped_early(lab):
    stages = f"launch(train, [*{LAB}, 'name=a', 'stop_at=2'])\nlaunch(train, [*{LAB}, 'init_from=outputs/a'])\n"
    (lab.path / "stages.py").write_text(f"from scaffold.launch import launch\nfrom train import train\n{stages}")
    assert "has only been paused, at step 2" in Process("stages.py", cwd=lab.path).wait(1).output
    lab.train("init_from=outputs/a", "steps=1")


def test_a_layer_of_a_sequential_is_named_by_its_number(lab):
    args = "model._target_=on_gpu.ConvNet", "freeze=[0]", "+lr_factors={1:0}"
    lab.train("name=a", *args, "steps=0")
    lab.train("name=b", *args, "steps=2")
    before, after = weights(lab["a"]), weights(lab["b"])
    assert [before[f"{number}.weight"].equal(after[f"{number}.weight"]) for number in (0, 1, 3)] == [True, True, False]
    assert "with quotes around" in lab.train(args[0], "freeze=[1.10]", expect=2).output
