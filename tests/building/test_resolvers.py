"""A stored run needs only the resolvers that it really uses, and finds them in the modules of its targets."""

import json
import shutil

import pytest
import torch
import yaml

import scaffold
from scaffold.errors import Mistake
from tests.harness import bits, status, weights

OWN_MODULE = """
from omegaconf import OmegaConf
from parts import Net

OmegaConf.register_new_resolver("twice", lambda number: 2 * number)
"""


@pytest.fixture
def stored_with(lab, reference):
    """Copies the reference run, as if its config had been written with these sections and keys."""

    def copy(**changes):
        shutil.copytree(reference(), lab["a"], symlinks=True)
        path = lab["a"] / "config.yaml"
        config = yaml.safe_load(path.read_text())
        for key, value in changes.items():
            config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
        path.write_text(yaml.safe_dump(config))
        return lab["a"]

    return copy


def test_a_missing_resolver_is_named_also_behind_another_key(stored_with):
    run = stored_with(model={"width": "${mine.width}"}, mine={"width": "${twice:8}", "note": "${other:}"})
    with pytest.raises(Mistake, match=r"^model\.width needs the resolver twice, which .* module of a _target_"):
        scaffold.load_model(run)


def test_load_model_needs_no_resolver_of_the_optimizer_or_the_data_but_eval_does(lab, stored_with):
    run = stored_with(optimizer={"lr": "${twice:0.01}"}, data={"noise": "${twice:0.05}"})
    assert bits(scaffold.load_model(run).state_dict()) == bits(weights(run, "best"))
    assert "needs the resolver twice" in lab.scaffold("eval", run, expect=2).output


def test_the_module_of_a_target_can_register_a_resolver_and_unused_ones_stop_nothing(lab, stored_with):
    (lab.path / "own.py").write_text(OWN_MODULE)
    run = stored_with(
        model={"_target_": "own.Net", "width": "${twice:8}"},
        name="${other:}",
        init_from="${other:}",
        every={"log": "${other:}"},
        writers={"local": {"_target_": "scaffold.writers.LocalWriter", "save_dir": "${other:}"}},
        mine={"notes": ["${other:}"]},
    )
    assert json.loads(lab.scaffold("eval", run, "--json").output)["val/loss"] == status(run)["best"]["val/loss"]
    lab.scaffold("export", run, "a.pt")
    assert bits(torch.load(lab.path / "a.pt")) == bits(weights(run, "best"))
