"""DDPM with diffusers' UNet and noise schedule. The plain loop has diffusers' own EMA, which warms up."""

import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from scaffold.seeding import reseed
from scaffold.training import Task

OVERRIDES = "batch.micro=8", "ema=0.9999", "ema_warmup=true"


def Model():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return UNet2DModel(8, 1, 1, layers_per_block=1, norm_num_groups=4, **blocks)


class Data:
    def __init__(self):
        images = torch.randn(136, 1, 8, 8, generator=torch.Generator().manual_seed(0)).tanh()
        self.train, self.val, self.sampler = TensorDataset(images[:128]), TensorDataset(images[128:]), range(128)


def denoising_loss(model, schedule, images):
    noise, times = torch.randn_like(images), torch.randint(1000, (len(images),))
    return mse_loss(model(schedule.add_noise(images, noise, times), times).sample, noise)


class Port(Task):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.schedule = DDPMScheduler()

    def forward(self, batch):
        return {"loss": denoising_loss(self.model, self.schedule, batch[0])}


def plain():
    model, data, schedule = Model(), Data(), DDPMScheduler()
    optimizer, ema = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), EMAModel(model.parameters(), 0.9999)
    for step, (images,) in enumerate(DataLoader(data.train, 16), 1):
        optimizer.zero_grad()
        for start in (0, 8):
            reseed(0, "train", step, 1, start)
            (denoising_loss(model, schedule, images[start : start + 8]) / 2).backward()
        optimizer.step()
        ema.step(model.parameters())
    ema.copy_to(model.parameters())
    reseed(0, "eval", 0)
    return model.state_dict(), {"val/loss": denoising_loss(model.eval(), schedule, data.val.tensors[0]).item()}
