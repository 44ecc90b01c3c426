"""DDP and FSDP over NCCL."""

import json
import os

import pytest
import torch

from tests.harness import LAB, SCRIPTS, Process, bits, status, weights

pytestmark = pytest.mark.gpu("cuda", count=2)
TWO = "device=cuda", "distributed.nproc=2"


def test_two_ranks_are_bitwise_identical_to_one(lab, reference):
    args = "device=cuda", "determinism=exact", "batch.micro=6"
    lab.train("name=a", *args, "distributed.nproc=2")
    assert bits(weights(lab["a"])) == bits(weights(reference(*args)))


@pytest.mark.parametrize(
    ("setting", "stop"),
    [
        ("precision=bf16 model.width=128 ema=0.9", "group-SIGKILL@11"),
        ("task._target_=on_gpu.KeepsState", 7),
        ("distributed=fsdp precision=bf16 ema=0.9", "group-SIGKILL@11"),
        ("distributed=fsdp distributed.shard_size=1", 7),
    ],
)
def test_resume_is_exact(resumes, setting, stop):
    resumes(*TWO, "steps=13", *setting.split(), stops=[stop])


def test_the_default_model_moves_between_ddp_and_fsdp(lab):
    args = *TWO, "steps=6", "model.dropout=0", "+optimizer.eps=1e-4", "diagnose.eval_batches=1"
    lab.train("name=stayed", *args, preset=())
    lab.train("name=a", *args, "stop_at=2", preset=(), expect=75)
    lab.resume("a", "distributed.strategy=fsdp", "stop_at=4", expect=75)
    lab.resume("a", "distributed.strategy=ddp")
    torch.testing.assert_close(weights(lab["a"]), weights(lab["stayed"]), atol=5e-4, rtol=0)


@pytest.mark.parametrize("setting", ["distributed=ddp", "distributed=fsdp", "determinism=exact"])
def test_no_step_waits_for_the_gpu(lab, setting):
    args = *TWO, setting, "steps=5", "batch.micro=6", "clip_norm=1", "model.batchnorm=true"
    Process(SCRIPTS / "never_waits.py", *LAB, *args, cwd=lab.path).wait()
    assert status(lab.runs()[0])["status"] == "finished"


@pytest.mark.skipif("PRETEND" not in os.environ, reason="counts on a GPU whose memory is the host's")
def test_a_resume_does_not_put_the_whole_checkpoint_into_each_ranks_main_memory(lab):
    args = *LAB, *TWO, "name=a", "model._target_=on_gpu.Wide", "steps=2", "diagnose.eval_batches=1"
    Process(SCRIPTS / "peak_memory.py", *args, "stop_at=1", cwd=lab.path).wait(75)
    Process(SCRIPTS / "peak_memory.py", *args, cwd=lab.path).wait()
    memory = json.loads((lab.path / "memory_1.json").read_text())
    assert memory["host_to_start"] - memory["gpu_to_start"] < 150e6  # The checkpoint has 300 MB.
    assert memory["gpu_in_all"] == memory["gpu_to_train"]
