"""Tasks, models and data that each do one unusual thing."""

import ast
import copy
import logging
import os
import time
from pathlib import Path

import parts
import torch
from hydra.utils import instantiate
from parts import Points
from torch import nn

from scaffold.training import Task


class Headed(parts.Tripwire):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.head, self.frozen = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1).requires_grad_(False)

    def forward(self, batch):
        values = super().forward(batch)
        return values | {"loss": self.frozen(self.head(values["loss"][:, None]))}


class EvalOnly(parts.Tripwire):
    def forward(self, batch):
        return super().forward(batch) | ({} if self.model.training else {"extra": 1})


class Messy(parts.Tripwire):
    def summarize(self, outputs):
        if len(outputs) == 30:
            torch.set_default_dtype(torch.float64)
        return super().summarize(outputs)


class Loose(parts.Tripwire):
    def forward(self, batch):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        return super().forward(batch)


class Waiting(parts.Tripwire):
    def train_step(self, batch):
        while batch.step == 7 and not Path("closed").exists():
            Path("waiting").touch()
            time.sleep(0.01)
        print("a line of the user", flush=True)
        return super().train_step(batch)


class Leaking(parts.Tripwire):
    def train_step(self, batch):
        logging.warning("using %s", os.environ["KEY"])
        assert batch.step < 9 or batch.seed, f"401 for {os.environ['KEY']}"
        return super().train_step(batch)


class Reducing(parts.Tripwire):
    def train_step(self, batch):
        torch.distributed.all_reduce(self.model.head.bias.data)
        print("summed by", torch.distributed.get_backend_config())
        return super().train_step(batch)


class Pictures(parts.Tripwire):
    def illustrate(self, batch):
        return {"picture": torch.arange(60.0).view(ast.literal_eval(os.environ["SHAPE"])) / 255}


class Residual(Task):
    def forward(self, batch):
        x = torch.rand(len(batch), 8)
        return {"loss": (self.model(x) - x[:, :3].sin()) ** 2}


class NotingNet(parts.Net):
    def __init__(self, note, **options):
        super().__init__(**options)
        with Path(os.environ["NOTES"]).open("a") as file:
            print(note, Path.cwd(), file=file)


def lazy(**_):
    return torch.nn.LazyLinear(3)


def loaders(**_):
    return dict.fromkeys(["train", "val"], torch.utils.data.DataLoader([1]))


class Hungry(parts.Tripwire):
    """It runs out of memory where WHERE says, on more than 6 samples."""

    def forward(self, batch):
        if len(batch["y"]) > 6 and os.environ["WHERE"] == ("training" if self.model.training else "evaluation"):
            torch.empty(2**60)
        return super().forward(batch)


class BuildsItsHead(nn.Sequential):
    """As the models of lightning-hydra-template do, it reads its config by attribute, and keeps it."""

    def __init__(self, width, part, **_):
        super().__init__(nn.Linear(8, width), instantiate(part, in_features=width))
        self.settings = part
        assert part.out_features == 3


class Distilling(Task):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.teacher = copy.deepcopy(model).requires_grad_(False)

    def train_step(self, batch):
        for theirs, ours in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            theirs.lerp_(ours.detach(), 0.3)
        return super().train_step(batch)

    def forward(self, batch):
        return {"loss": nn.functional.cross_entropy(self.model(batch["x"]), batch["y"], reduction="none")}


class FromFile:
    """Data that no config describes."""

    def __init__(self, **_):
        self.train, self.val = Points(48, int(Path("version").read_text())), Points(9, 0)
