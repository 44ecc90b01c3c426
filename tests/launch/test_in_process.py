"""`launch(train, overrides)` leaves the caller's torch as it was."""

import os

import pytest
import torch

from scaffold.launch import launch
from tests.harness import LAB, on_ranks
from train import train


def precision_around_a_launch(folder, chosen):
    os.chdir(folder)
    matmul = torch.backends.cuda.matmul
    if chosen:
        matmul.fp32_precision = chosen
    before, during = matmul.fp32_precision, []
    launch(lambda run: (during.append(matmul.fp32_precision), train(run)), [*LAB, "steps=1", "tf32=true"])
    return during, matmul.fp32_precision == before, chosen or matmul.allow_tf32


@pytest.mark.parametrize("chosen", [None, "tf32", "ieee"])
def test_tf32_is_switched_on_and_back_whichever_of_torchs_switches_the_caller_uses(tmp_path, chosen):
    assert on_ranks(1, precision_around_a_launch, tmp_path, chosen) == [(["tf32"], True, chosen or False)]
