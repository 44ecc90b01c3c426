from functools import partial

import pytest
import torch

from scaffold.training import Recipe, Task, TrainBatches
from scaffold.training.metrics import RunningMeans
from tests.harness import assert_same_run, bits, status, weights
from tests.lab.parts import Net, Points

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "setting",
    ["precision=fp32", "precision=bf16", "precision=fp16", "compile=true", "distributed=fsdp", "batch.workers=2"],
)
def test_resume_is_exact_on_cuda_and_the_checkpoint_opens_on_a_cpu(lab, reference, setting):
    args = "device=cuda", "ema=0.9", "clip_norm=1", "batch.micro=8", setting
    lab.start("name=a", *args, TRIP="SIGKILL@11").wait(-9, timeout=300)
    lab.train("name=a", *args)
    assert_same_run(lab["a"], reference(*args))
    assert status(lab["a"])["best"]["val/accuracy"] > 0.7
    assert all(each.is_cpu for each in weights(lab["a"]).values())


def test_nccl_on_one_rank_matches_a_plain_process(lab, reference):
    """The library skips its collectives on one rank, so the task makes one itself."""
    (lab.path / "reducing.py").write_text(
        "import torch, parts\n"
        "class Reducing(parts.Tripwire):\n"
        "    def train_step(self, batch):\n"
        "        torch.distributed.all_reduce(self.model.head.bias.data)\n"
        "        print('summed by', torch.distributed.get_backend_config())\n"
        "        return super().train_step(batch)\n"
    )
    args = "name=a", "device=cuda", "task._target_=reducing.Reducing"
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


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_over_nccl_give_the_bits_of_one(lab, reference):
    args = "device=cuda", "determinism=exact", "batch.micro=6"
    lab.train("name=a", *args, "distributed.nproc=2")
    assert bits(weights(lab["a"])) == bits(weights(reference(*args)))
