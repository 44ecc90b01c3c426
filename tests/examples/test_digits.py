import imageio.v3 as imageio
import pytest
import torch

from scaffold.datasets.digits import Digits
from tests.harness import bits, status, weights


def test_the_default_experiment_learns_the_digits(lab):
    lab.train("name=a", "epochs=10", preset=())
    assert status(lab["a"])["metrics"]["val/accuracy"] >= 0.97
    assert imageio.imread(lab["a"] / "images/val/predictions/00000200.png").shape == (91, 91, 3)


def test_the_conv_net_has_the_same_parameters_on_one_and_two_ranks(lab):
    for ranks in (1, 2):
        args = "steps=3", "determinism=exact", "batch.micro=15", "clip_norm=1", f"distributed.nproc={ranks}"
        lab.train(f"name=on{ranks}", *args, "device=cpu", "diagnose.eval_batches=1", preset=())
    names = [name for name in weights(lab["on1"]) if name.endswith(("weight", "bias"))]
    assert bits([weights(lab["on1"])[name] for name in names]) == bits([weights(lab["on2"])[name] for name in names])


def test_the_splits_share_no_image():
    data = Digits()
    images = torch.cat([split.tensors[0] for split in (data.train, data.val, data.test)])
    assert len(images.unique(dim=0)) == len(images) == 1797


GAN = "experiment=gan", "steps=9", "every={log:2,eval:4,save:4}", "clip_norm=0.1", "batch.micro=15", "device=cpu"


@pytest.mark.parametrize("setting", ["precision=bf16", "distributed=fsdp"])
@pytest.mark.slow
def test_the_gan_resumes_exactly_on_two_ranks(lab, resumes, setting):
    resumes(*GAN, "distributed.nproc=2", setting, stops=[5], preset=())
    assert (lab["a"] / "checkpoints/latest/ema.pt").exists()
    assert {"train/critic_loss", "train/critic_grad_norm", "val/distance"} <= status(lab["a"])["metrics"].keys()


@pytest.mark.slow
def test_the_gan_is_bitwise_identical_on_one_and_two_ranks(lab):
    for ranks in (1, 2):
        lab.train(f"name=on{ranks}", *GAN, "determinism=exact", f"distributed.nproc={ranks}", preset=())
    assert bits(weights(lab["on1"])) == bits(weights(lab["on2"]))
