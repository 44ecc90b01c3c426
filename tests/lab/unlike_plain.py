"""Code that a run cannot treat as a plain loop would, each beside its correct form."""

import random

import numpy as np
import parts
import research
import torch
from parts import Points
from torch.nn.functional import cross_entropy
from torch.utils.data import IterableDataset, Subset

from scaffold.distributed import all_gather, rank, world_size
from scaffold.training import Task


class Lone(Task):
    def __init__(self, model, recipe, kind):
        super().__init__(model, recipe)
        self.kind = kind

    def forward(self, batch):
        logits, labels = self.model(batch["x"]), batch["y"]
        losses = {
            "plain": lambda: cross_entropy(logits, labels),
            "noisy": lambda: cross_entropy(logits + torch.randn_like(logits), labels),
            "weighted": lambda: cross_entropy(logits, labels, torch.tensor([1.0, 3, 9])),
            "scaled": lambda: 2 * cross_entropy(logits, labels, torch.tensor([1.0, 3, 9])),
            "contrastive": lambda: cross_entropy(logits @ logits.T, torch.arange(len(labels))),
        }
        return {"loss": losses[self.kind]()}


class EditsWeights(research.Plain):
    def train_step(self, batch):
        self.model.head.bias.data += rank() * (batch.step == 6)
        return super().train_step(batch)


class AddsAGroup(research.Plain):
    def train_step(self, batch):
        self.learner.optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
        return super().train_step(batch)


def split_by_rank(**_):
    """As a split from a set of strings is, when each rank is an interpreter of its own."""
    rows = random.Random(rank()).sample(range(60), 60)
    return {"train": Subset(parts.Points(60, 1), rows[:48]), "val": parts.Points(9, 2)}


class ShuffledFiles(IterableDataset):
    """Each rank shuffles the files with its global RNG before it takes its share, so the shares overlap."""

    def __iter__(self):
        files = list(range(20))
        np.random.shuffle(files)
        for file in files[rank() :: world_size()]:
            for row in range(3):
                yield {"x": torch.tensor([file / 99, row / 99] * 4), "y": row % 3}


def shuffled_files(**_):
    return {"train": ShuffledFiles(), "val": None, "sharded": True}


class Sparse(parts.Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.table = torch.nn.Embedding(2, 2, sparse=True)


class Slope(Task):
    def forward(self, batch):
        x = batch["x"].requires_grad_(True)
        return {"loss": torch.autograd.grad(self.model(x).sum(), x, create_graph=True)[0] ** 2}


class CountsSteps(research.Plain):
    def train_step(self, batch):
        self.step = batch.step


class KnowsItsSplit(Task):
    def forward(self, batch, split):
        return {"loss": self.model(batch["x"]) ** 2, "letters": len(split)}

    def summarize(self, outputs, split):
        return {"summarized": len(split)}

    def illustrate(self, batch, *, split):
        return {"illustrated": len(split)}


class Scored(Task):
    def forward(self, batch):
        return {"loss": (self.model(torch.rand(len(batch), 8)) - 1) ** 2, "made": len(batch)}

    def summarize(self, outputs):
        return {"error": (self.model(torch.rand(9, 8)) - 1).abs().mean()}


class Collects(Task):
    """As in a LightningModule, the validation's outputs go into a list of its own."""

    def __init__(self, model, recipe, gathers):
        super().__init__(model, recipe)
        self.seen, self.gathers = [], gathers

    def forward(self, batch, split):
        if split != "train":
            self.seen.append(batch["x"])
        return {"loss": self.model(batch["x"]).square()}

    def summarize(self, outputs):
        rows, self.seen = torch.cat(self.seen), []
        return {"rows": len(all_gather(rows) if self.gathers else rows)}


class Switches(Task):
    def train_step(self, batch):
        if batch.step == 3:
            self.learner.optimizer = torch.optim.SGD(self.model.parameters())
        return super().train_step(batch)

    def forward(self, batch):
        return {"loss": self.model(batch["x"]).square()}


class Relabelled:
    latest = None

    def __init__(self, note, **_):
        self.train = self.val = Relabelled.latest = Points(48, 0)
        if note == "shared":
            self.train.x.share_memory_()


class Relabels(Switches):
    def train_step(self, batch):
        Relabelled.latest.x.mul_(0.9)
        return Task.train_step(self, batch)


class Langevin(torch.optim.SGD):
    def step(self):
        super().step()
        for weight in self.param_groups[0]["params"]:
            weight.data += 0.01 * torch.randn_like(weight)


def unlabelled_test(**_):
    return {"train": Points(48, 0), "val": Points(9, 1), "test": [{"x": torch.ones(8)}]}


class Numbers(list):
    def collate_fn(self, numbers):
        return {"x": torch.ones(len(numbers), 8), "y": torch.zeros(len(numbers), dtype=int), "first": numbers[0]}


def in_order(**_):
    return {"train": Numbers(range(60)), "val": None, "shuffle": False}


class Counts(research.Plain):
    def forward(self, batch):
        return super().forward(batch) | {"first": batch["first"]}


class Undefined(research.Plain):
    """Its score is NaN until a step."""

    def __init__(self, model, recipe, until):
        super().__init__(model, recipe)
        self.until, self.done = until, 0

    def train_step(self, batch):
        self.done = batch.step
        return super().train_step(batch)

    def summarize(self, outputs):
        return {"score": float("nan") if self.done < self.until else 1.0}


def no_validation(**_):
    return {"train": Points(48, 0), "val": None}
