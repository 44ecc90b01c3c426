"""Ordinary projects on real libraries. Each file here holds a port, and the plain loop that it must equal."""

import importlib

import pytest
import torch

from tests.harness import status, verified, weights

pytestmark = pytest.mark.slow
LIBRARIES = {
    "linear_probe": "transformers",
    "lightning_module": "lightning",
    "ppo": "gymnasium",
    "ddpm": "diffusers",
    "masked_lm": "transformers",
    "ctc": "torchmetrics",
}
COMMON = (
    *("~model", "~data", "device=cpu", "steps=8", "batch.size=16", "every.save=4", "writers=[local]"),
    *("optimizer=sgd", "optimizer.lr=0.05", "optimizer.momentum=0.9", "optimizer.weight_decay=0"),
)


def launch(lab, name, *overrides, task="Port", expect=0):
    pytest.importorskip(LIBRARIES[name])
    port = importlib.import_module(f"tests.ports.{name}")
    targets = [f"+{key}._target_={port.__name__}.{key.title()}" for key in ("model", "data")]
    args = *COMMON, *targets, f"task._target_={port.__name__}.{task}", *port.OVERRIDES, *overrides
    return lab.train(*args, preset=(), expect=expect).output


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_port_equals_its_plain_loop_on_one_process_with_a_resume_and_on_two(lab, name):
    output = launch(lab, name, "name=one", "stop_at=3", expect=75) + launch(lab, name, "name=one")
    output += launch(lab, name, "name=two", "distributed.nproc=2")
    assert "warning" not in output.lower()
    assert verified(lab["one"]) == [None, True]
    expected_weights, expected_scores = importlib.import_module(f"tests.ports.{name}").plain()
    for run in (lab["one"], lab["two"]):
        found = weights(run, file="ema.pt" if name == "ddpm" else "model.pt")
        torch.testing.assert_close(found, expected_weights, atol=2e-5, rtol=1e-4)
        assert {key: status(run)["metrics"][key] for key in expected_scores} == pytest.approx(expected_scores, rel=1e-4)


def test_transformers_own_mean_over_masked_tokens_is_warned_of_with_its_remedy(lab):
    output = launch(lab, "masked_lm", "steps=1", task="AsUsuallyWritten")
    assert "Warning: The loss is a mean over something other than the samples" in output
    assert "Mean(loss * n, n)" in output
