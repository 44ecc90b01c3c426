"""`init_from` reads the files that people have."""

import argparse
import json

import pytest
import safetensors.torch
import torch
from torch import nn

from scaffold.building.pretrained import load_initial_weights, weight_file_in
from scaffold.errors import Mistake
from tests.harness import bits
from tests.lab.parts import Net


def net():
    return Net(8, 3, 0, batchnorm=True, spare=False)


def as_safetensors(model, folder):
    safetensors.torch.save_model(model, folder / "w.SafeTensors")  # It drops one of the tied weights.
    return folder / "w.SafeTensors"


def as_split_folder(model, folder):
    names = {key: f"part{number % 2}.safetensors" for number, key in enumerate(model.state_dict())}
    for name in set(names.values()):
        part = {key: value.clone() for key, value in model.state_dict().items() if names[key] == name}
        safetensors.torch.save_file(part, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    return weight_file_in(folder)


def wrapped(key, prefix):
    def save(model, folder):
        torch.save({key: model.state_dict(prefix=prefix), "args": argparse.Namespace(lr=1)}, folder / "w.ckpt")
        return folder / "w.ckpt"

    return save


@pytest.mark.parametrize(
    "save", [as_safetensors, as_split_folder, wrapped("state_dict", "net."), wrapped("model", "module._orig_mod.")]
)
def test_each_form_gives_the_very_weights(tmp_path, save):
    source, model = net(), net()
    load_initial_weights(model, save(source, tmp_path), skip=[])
    assert bits(model.state_dict()) == bits(source.state_dict())


def test_a_lazy_module_takes_its_shapes_from_the_file(tmp_path):
    source, model = nn.Linear(4, 2), nn.LazyLinear(2)
    load_initial_weights(model, wrapped("model", "")(source, tmp_path), skip=[])
    assert bits(model(torch.ones(4))) == bits(source(torch.ones(4)))


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"no weights")
    with pytest.raises(Mistake, match=name):
        load_initial_weights(net(), tmp_path / name, skip=[])
