from functools import partial

import pytest
import torch

from scaffold.training import Recipe, Task, TrainBatches
from scaffold.training.metrics import Window
from tests.harness import assert_same_run, status, weights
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
    lab.torchrun("--standalone --local-addr=127.0.0.1", "name=a", "device=cuda").wait()
    assert_same_run(lab["a"], reference("device=cuda"))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_plain_step_never_waits_for_the_gpu(precision):
    class Classify(Task):
        def forward(self, batch):
            return {"loss": torch.nn.functional.cross_entropy(self.model(batch["x"]), batch["y"], reduction="none")}

    recipe = Recipe(partial(torch.optim.AdamW), device=torch.device("cuda"), precision=precision, clip_norm=1, ema=0.9)
    task, window = Classify(Net(16, 3, 0.2, batchnorm=True, spare=False), recipe), Window()
    try:
        for step, batch in TrainBatches(Points(64, 0), 16, 6, micro=8, device="cuda").after():
            window.add(task.step(batch), step)
            torch.cuda.set_sync_debug_mode("error")  # from the second step on
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < window.flush()["loss"] < 3
