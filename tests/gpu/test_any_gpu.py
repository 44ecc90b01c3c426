"""What must hold on CUDA and on MPS alike."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from scaffold.nested import to_device
from scaffold.seeding import generators_kept, reseed
from scaffold.training import EvalBatches, Recipe, Task, TrainBatches, evaluate
from tests.harness import GPU, assert_same_run, status, weights

pytestmark = pytest.mark.gpu
DEVICE = f"device={GPU}"
SGD = partial(torch.optim.SGD, lr=0.1)


def test_each_shipped_experiment_takes_the_gpu_by_itself_and_resumes_exactly(lab, shipped):
    args = *shipped, "steps=4", "every={log:1,eval:2,save:null}", "ema_warmup=true"
    output = lab.train("name=whole", *args, preset=()).output
    assert status(lab["whole"])["launches"][0]["gpu"] is not None
    if GPU == "mps" and "experiment=char_lm" in shipped:
        assert "an nn.Embedding's gradients differ from run to run" in output
        return
    assert "Warning" not in output
    lab.train("name=a", *args, "stop_at=3", preset=(), expect=75)
    lab.resume("a")
    assert_same_run(lab["a"], lab["whole"])


@pytest.mark.parametrize("model", ["default", "channels-last input"])
def test_a_conv_net_with_batchnorm_learns_as_on_a_cpu(lab, model):
    args = "steps=3", "optimizer=sgd", "model.dropout=0", "diagnose.eval_batches=1"
    options = {"preset": ()} if model == "default" else {}
    for device in ("cpu", GPU):
        own = [] if model == "default" else ["model._target_=on_gpu.ConvNet"]
        lab.train(f"name={device}", f"device={device}", *args, *own, **options)
    torch.testing.assert_close(weights(lab[GPU]), weights(lab["cpu"]), atol=2e-3, rtol=0)  # cuDNN convolves in TF32.


@pytest.mark.parametrize(
    "setting",
    [
        "model._target_=on_gpu.net_built_there data._target_=on_gpu.data_drawn_there",
        "data._target_=on_gpu.stream_drawn_there",
        "task._target_=on_gpu.KeepsState optimizer._target_=on_gpu.Lookahead",
        "task._target_=on_gpu.MovesItsCritic",
        "model._target_=quantized.Adapted +model.kind=wrapper optimizer._target_=quantized.CoarseMomentum",
    ],
)
def test_draws_and_state_on_the_gpu_repeat_and_resume(resumes, setting):
    resumes(DEVICE, "steps=10", *setting.split())


def test_generators_kept_puts_the_gpus_back_too():
    torch.zeros(1, device=GPU)
    reseed(1)
    expected = torch.rand(3, device=GPU)
    reseed(1)
    with generators_kept():
        reseed(2)
    assert torch.rand(3, device=GPU).equal(expected)


def test_each_output_reaches_summarize_on_the_device_where_forward_left_it():
    class Collect(Task):
        def forward(self, batch):
            both = {"there": batch, "here": batch.cpu()}
            rows = [{"there": row, "here": row.cpu()} for row in batch]
            return {"outputs": both | {"rows": rows, "own": SimpleNamespace(here=batch.cpu())}}

        def summarize(self, outputs):
            self.given = outputs
            return {}

    task = Collect(nn.Linear(1, 1), Recipe(SGD, device=torch.device(GPU)))
    evaluate(task, EvalBatches(range(5), 2, device=GPU))
    for outputs in (task.given, task.given["rows"][4]):
        assert (outputs["there"].device.type, outputs["here"].device.type) == (GPU, "cpu")
    assert task.given["there"].tolist() == task.given["own"].here.numpy().tolist() == [0, 1, 2, 3, 4]


def test_python_floats_arrive_as_the_widest_that_the_gpu_has():
    [data] = next(TrainBatches([[0.1]], 1, 1, device=GPU).after())[1].micros[0].data
    assert (data.device.type, data.dtype) == (GPU, torch.float32 if GPU == "mps" else torch.float64)


def test_to_device_gives_the_values_of_a_tensor_that_is_freed_at_once():
    moved = [to_device(torch.full((1,), number), GPU) for number in range(9)]
    assert torch.cat(moved).tolist() == [*range(9)]
