"""Ordinary projects on real libraries. Each file here holds a port, and the plain loop that it must equal."""

import importlib.util
import pickle
from functools import partial

import pytest
import torch

from tests.harness import preloaded, status, verified, weights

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
    port = importlib.import_module(f"tests.ports.{name}")
    targets = [f"+{key}._target_={port.__name__}.{key.title()}" for key in ("model", "data")]
    args = *COMMON, *targets, f"task._target_={port.__name__}.{task}", *port.OVERRIDES, *overrides
    return lab.train(*args, preset=(), expect=expect).output


def plain_loop(name):
    """Return the weights and the metrics, pickled: a tensor that crosses a pipe would need its sender to stay alive."""
    return pickle.dumps(importlib.import_module(f"tests.ports.{name}").plain())


def with_port(name):
    if not importlib.util.find_spec(LIBRARIES[name]):
        pytest.skip(f"needs {LIBRARIES[name]}")
    return preloaded(f"tests.ports.{name}")


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_port_equals_its_plain_loop_on_one_process_with_a_resume_and_on_two(lab, name):
    with with_port(name) as call:
        output = call(partial(launch, expect=75), lab, name, "name=one", "stop_at=3")
        output += call(launch, lab, name, "name=one")
        output += call(launch, lab, name, "name=two", "distributed.nproc=2")
        expected_weights, expected_metrics = pickle.loads(call(plain_loop, name))
    assert "warning" not in output.lower()
    assert verified(lab["one"]) == [None, True]
    for run in (lab["one"], lab["two"]):
        found = weights(run, file="ema.pt" if name == "ddpm" else "model.pt")
        torch.testing.assert_close(found, expected_weights, atol=2e-5, rtol=1e-4)
        metrics = {key: status(run)["metrics"][key] for key in expected_metrics}
        assert metrics == pytest.approx(expected_metrics, rel=1e-4)


def test_transformers_own_mean_over_masked_tokens_equals_the_plain_loop_too(lab):
    with with_port("masked_lm") as call:
        output = call(partial(launch, task="AsUsuallyWritten"), lab, "masked_lm", "name=a")
        expected_weights, _ = pickle.loads(call(plain_loop, "masked_lm"))
    assert "warning" not in output.lower()
    torch.testing.assert_close(weights(lab["a"]), expected_weights, atol=2e-5, rtol=1e-4)
