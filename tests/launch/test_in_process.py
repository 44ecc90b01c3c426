"""`launch(train, overrides)` leaves the caller's torch as it was."""

import os

import pytest
import torch

from scaffold.errors import Mistake
from scaffold.launch import launch
from tests.harness import LAB, on_ranks
from train import train


def precision_around_launches(folder):
    """The first launch trains and returns. The others, after the caller has set the newer switch, end in an error."""
    os.chdir(folder)
    matmul = torch.backends.cuda.matmul
    overrides = [*LAB, "steps=1", "tf32=true"]
    during, after = [], []

    def note_and_raise(_run):
        during.append(matmul.fp32_precision)
        raise Mistake("enough")

    before = matmul.fp32_precision
    launch(lambda run: (during.append(matmul.fp32_precision), train(run)), overrides)
    after.append((matmul.fp32_precision == before, matmul.allow_tf32))
    for chosen in ("tf32", "ieee"):
        matmul.fp32_precision = chosen
        with pytest.raises(Mistake, match="enough"):
            launch(note_and_raise, overrides)
        after.append(matmul.fp32_precision)
    return during, after


def test_tf32_is_switched_on_and_back_whichever_of_torchs_switches_the_caller_uses(tmp_path):
    assert on_ranks(1, precision_around_launches, tmp_path) == [(["tf32"] * 3, [(True, False), "tf32", "ieee"])]
