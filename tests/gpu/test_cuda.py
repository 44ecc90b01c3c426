import json
import os
import random
from functools import partial

import pytest
import torch

from scaffold.training import Recipe, Task, TrainBatches
from scaffold.training.metrics import RunningMeans
from tests.harness import LAB, SCRIPTS, Process, assert_same_run, bits, status, weights
from tests.lab.parts import Net, Points

pytestmark = pytest.mark.gpu("cuda")


@pytest.mark.parametrize(
    ("setting", "stop"),
    [
        ("precision=fp32 tf32=true batch.workers=2", "SIGKILL@11"),
        ("precision=fp16", "SIGKILL@11"),
        ("precision=fp16 optimizer=sgd optimizer.lr=0.2", 13),
        ("precision=bf16 compile=true", 13),
        ("distributed=fsdp precision=bf16 distributed.meta_init=true", "SIGKILL@11"),
    ],
)
def test_resume_is_exact_on_cuda_and_the_checkpoint_opens_on_a_cpu(lab, resumes, setting, stop):
    resumes("device=cuda", "ema=0.9", "clip_norm=1", "batch.micro=12", *setting.split(), stops=[stop])
    assert status(lab["a"])["best"]["val/accuracy"] > 0.7
    assert all(each.is_cpu for each in weights(lab["a"]).values())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_attention_repeats_in_the_default_mode(lab, precision):
    """The sequences are long, so that a backward pass which adds in any order would show it."""
    (lab.path / "text.txt").write_text("".join(random.Random(0).choices("abcdefgh \n", k=50_000)))
    context = 16 if "PRETEND" in os.environ else 1024  # The simulated GPU adds in one order, however long they are.
    args = "data.path=text.txt", f"data.context={context}", "steps=5", "task.sample_length=1", f"precision={precision}"
    args += "model.layers=1", "batch.size=2", "diagnose.eval_batches=1"
    for name in "ab":
        output = lab.train(f"name={name}", "device=cuda", *args, preset=["experiment=char_lm"]).output
        assert "non-deterministic" not in output
    assert bits(weights(lab["a"])) == bits(weights(lab["b"]))


def test_a_sweep_runs_though_the_users_module_has_asked_for_cuda(lab):
    Process(SCRIPTS / "asks_for_cuda.py", *LAB, "-m", "device=cuda", "seed=0,1", cwd=lab.path, cold=True).wait()
    assert [status(run)["status"] for run in lab.runs()] == ["finished"] * 2


def test_nccl_on_one_rank_matches_a_plain_process(lab, reference):
    """The library skips its collectives on one rank, so the task makes one itself."""
    args = "name=a", "device=cuda", "task._target_=quirks.Reducing"
    assert "cuda:nccl" in lab.torchrun("--standalone --local-addr=127.0.0.1", *args).wait().output
    assert_same_run(lab["a"], reference("device=cuda"))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_plain_step_never_waits_for_the_gpu(precision):
    class Classify(Task):
        def forward(self, batch):
            return {"loss": torch.nn.functional.cross_entropy(self.model(batch["x"]), batch["y"], reduction="none")}

    recipe = Recipe(partial(torch.optim.AdamW), device=torch.device("cuda"), precision=precision, clip_norm=1, ema=0.9)
    task, window = Classify(Net(16, 3, 0.2, batchnorm=True, spare=False), recipe), RunningMeans()
    try:
        for step, batch in TrainBatches(Points(64, 0), 16, 6, micro=8, device="cuda").after():
            window.add(task.step(batch), step)
            torch.cuda.set_sync_debug_mode("error")  # from the second step on
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < window.flush()["loss"] < 3


def test_no_step_of_a_shipped_experiment_waits_for_the_gpu(lab, shipped):
    Process(SCRIPTS / "never_waits.py", *shipped, "steps=5", "batch.micro=6", "ema=0.9", cwd=lab.path).wait()
    assert status(lab.runs()[0])["status"] == "finished"


@pytest.mark.parametrize(
    "setting",
    [
        "precision=fp32",
        "precision=bf16 clip_norm=1 batch.micro=8 ema=0.9",
        "precision=fp16 clip_norm=1",
        "task._target_=on_gpu.MeanLoss batch.micro=8",
        "determinism=exact batch.micro=8",
        "distributed=fsdp clip_norm=1",
        pytest.param("distributed.nproc=2 clip_norm=1 batch.micro=6", marks=pytest.mark.gpu("cuda", count=2)),
        pytest.param("distributed.nproc=2 determinism=exact batch.micro=6", marks=pytest.mark.gpu("cuda", count=2)),
    ],
)
def test_nothing_is_read_from_the_gpu_between_two_logs(lab, setting):
    args = *LAB, "device=cuda", "steps=40", "every.log=10", "task._target_=on_gpu.SampleLoss", *setting.split()
    Process(SCRIPTS / "never_waits.py", *args, cwd=lab.path).wait()
    assert status(lab.runs()[0])["status"] == "finished"


def test_a_wait_for_the_gpu_would_be_noticed(lab):
    args = *LAB, "device=cuda", "task._target_=on_gpu.ReadsItsLoss"
    assert "synchronizing CUDA operation" in Process(SCRIPTS / "never_waits.py", *args, cwd=lab.path).wait(1).output


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_loading_the_best_weights_needs_no_more_of_the_gpu_than_training_did(lab, strategy):
    args = "device=cuda", "model.width=512", "ema=0.9", "steps=2", f"distributed={strategy}"
    Process(SCRIPTS / "peak_memory.py", *LAB, *args, cwd=lab.path).wait()
    memory = json.loads((lab.path / "memory_0.json").read_text())
    assert memory["gpu_in_all"] == memory["gpu_to_train"]
