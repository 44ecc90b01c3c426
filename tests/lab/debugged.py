"""Data with planted bad samples, and tasks for the commands that look into a step."""

import os

import torch
from parts import Points
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import IterableDataset, Subset, WeightedRandomSampler

from scaffold.training import Mean, Mixture, Task

BAD = 77


class Planted(Points):
    """Sample BAD is `value` times too large, with a target that no large output fits. Sample 3 cannot be read."""

    def __init__(self, value):
        super().__init__(144, seed=1)
        self.value = value

    def __getitem__(self, index):
        x = self.x[index]
        y = torch.eye(3)[x[:3].argmax()]
        if index == BAD:
            x, y = x * self.value, torch.full((3,), 1 / 3)
        return None if index == 3 else {"x": x, "y": y, "name": f"p{index}"}


class InOrder(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


class Data:
    """`note` is the kind of order. In the default one, with 24 samples a step, BAD is in steps 4, 10 and 16."""

    def __init__(self, note="in_order", value=300.0, **_):
        self.train, self.val = Planted(float(value)), Points(30, 2)
        self.train.x += float(os.environ.get("SHIFT", 0))
        if note == "in_order":
            self.shuffle = False
        elif note == "stream":
            self.train, self.sharded = InOrder(self.train), False
        elif note == "sampler":
            self.sampler = WeightedRandomSampler(torch.ones(144), 144, replacement=False)
        elif note == "mixture":
            clean = Subset(self.train, range(10, 16))
            self.train = Mixture({"clean": clean, "planted": self.train}, {"clean": 1, "planted": 23})


class Model(nn.Module):
    def __init__(self, batchnorm=False, **_):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(8, 16), *[nn.BatchNorm1d(16)] * batchnorm)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(2))
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class Classify(Task):
    def __init__(self, model, recipe, kind="vector"):
        super().__init__(model, recipe)
        self.kind = kind

    def forward(self, batch):
        logits = self.model(batch["x"])
        if self.kind == "scalar":
            return {"loss": cross_entropy(logits, batch["y"])}
        losses = cross_entropy(logits, batch["y"], reduction="none")
        is_bad = torch.tensor([name == f"p{BAD}" for name in batch["name"]]) & self.model.training
        if self.kind == "log":
            losses = losses + torch.where(is_bad, 0.0, 1.0).log()
        elif self.kind == "root":  # The root of 0 is finite, but its gradient is not.
            losses = losses + (logits[:, 0] * 0 + ~is_bad).sqrt()
        elif self.kind == "raise" and is_bad.any():
            local = 6 * 7
            raise KeyError(f"no label {local % 2}")
        elif self.kind == "break" and is_bad.any():
            breakpoint()
        return {"loss": Mean(losses.sum(), len(losses)) if self.kind == "mean" else losses}


class ByHand(Classify):
    def train_step(self, batch):
        self.learner.optimizer.zero_grad()
        loss = self.forward(batch.micros[0].data)["loss"].mean()
        loss.backward()
        self.learner.optimizer.step()
        return {"loss": loss}
