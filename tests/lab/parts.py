"""A task, a model and data that use every source of randomness, and that misbehave on request.

Requests come through the environment, so that the config stays that of an undisturbed run:
TRIP="ACTION@STEP[:eval|:test][#RANK]", where ACTION is a signal's name, the same with "group-" before it,
raise, nan, poison, hang, or dawdle (until a stop signal).
WAIT=STEP,… holds each such step until there is a file `goSTEP`.
With ONCE=FILE, it trips only while that file is absent, and then creates it.
TRIP_SEED limits it to one seed, and READS=FILE lists the training samples that are read.
"""

import os
import random
import re
import select
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from scaffold.base.signals import STOP_SIGNALS
from scaffold.distributed import rank, world_size
from scaffold.training import Task


class Points(Dataset):
    def __init__(self, length, seed, noise=0.0, watched=False):
        self.x = torch.randn(length, 8, generator=torch.Generator().manual_seed(seed))
        self.noise, self.watched = noise, watched

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if self.watched and "READS" in os.environ:
            with Path(os.environ["READS"]).open("a") as file:
                file.write(f"{index}\n")
        jitter = torch.randn(8) + np.random.randn() + random.random()
        return {"x": self.x[index] + self.noise * jitter, "y": self.x[index, :3].argmax(), "name": f"p{index}"}


class Noisy:
    def __init__(self, train: int, val: int, noise: float, note=None):
        self.train = Points(train - int(os.environ.get("SHORTER", 0)), 1, noise, watched=True)
        self.val, self.test = Points(val, 2), Points(30, 3)


class Flow(IterableDataset):
    def __init__(self, points, self_sharding):
        self.points, self.next = points, 0
        self.indices = range(len(points))
        if self_sharding:  # into shares of very unequal length
            edges = [0, *(5 + 10 * each for each in range(world_size() - 1)), len(points)]
            self.indices = range(edges[rank()], edges[rank() + 1])

    def __iter__(self):
        return (self.points[index] for index in self.indices)


class StatefulFlow(Flow):
    def __iter__(self):
        while self.next < len(self.indices):
            self.next += 1
            yield self.points[self.indices[self.next - 1]]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Streams:
    def __init__(self, stateful: bool, self_sharding: bool):
        source, flow = Noisy(100, 101, 0.1), StatefulFlow if stateful else Flow
        self.train, self.val = flow(source.train, self_sharding), flow(source.val, self_sharding)
        self.sharded = self_sharding


class Net(nn.Module):
    def __init__(self, width: int, classes: int, dropout: float, batchnorm: bool, spare: bool):
        super().__init__()
        if width == 13:
            raise ZeroDivisionError("an unlucky width")
        self.stem = nn.Sequential(nn.Linear(8, width), *[nn.BatchNorm1d(width)] * batchnorm)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2)
        )
        self.head, self.tied = nn.Linear(width, classes), nn.Linear(width, classes)
        self.tied.weight = self.head.weight
        self.spare = nn.Linear(2, 2) if spare else None
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x) + self.tied(x)


class Counter:
    def __init__(self):
        self.draws = []

    def state_dict(self):
        return {"draws": self.draws}

    def load_state_dict(self, state):
        self.draws = state["draws"]


class Note:
    def __init__(self, text):
        self.text = text


class Clock:
    """The latest step of this launch."""

    at, seed = 0, None


class Tripwire(Task):
    unsaved = ("clock",)

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.extras = {"counters": [Counter()]}
        self.clock = Clock()

    def train_step(self, batch):
        self.clock.at, self.clock.seed = batch.step, batch.seed
        while str(batch.step) in os.environ.get("WAIT", "").split(",") and not Path(f"go{batch.step}").exists():
            time.sleep(0.01)
        self.extras["counters"][0].draws.append(random.random())
        values = super().train_step(batch)
        if self.trip(None) == "poison":
            self.model.head.bias.data[0] = torch.inf
        return values

    def forward(self, batch):
        logits = self.model(batch["x"])
        loss = nn.functional.cross_entropy(logits, batch["y"], reduction="none")
        if self.model.training and self.trip(None, only="nan"):
            loss = loss * torch.nan
        if not self.model.training:
            self.trip("eval")
        return {"loss": loss, "accuracy": logits.argmax(1) == batch["y"], "outputs": batch["name"]}

    def summarize(self, outputs):
        in_order = outputs == [f"p{index}" for index in range(len(outputs))]
        if len(outputs) == 30:
            self.trip("test")
        return {"samples": len(set(outputs)), "counted": len(outputs), "in_order": in_order}

    def illustrate(self, batch):
        return {"picture": torch.rand(4, 4)}

    def trip(self, phase, only=None):
        wanted = re.fullmatch(r"(group-)?(\w+)@(\d+)(?::(\w+))?(?:#(\d+))?", os.environ.get("TRIP", ""))
        if not wanted or (int(wanted[3]), wanted[4], int(wanted[5] or rank())) != (self.clock.at, phase, rank()):
            return None
        action, once = wanted[2], Path(os.environ.get("ONCE", ""))
        seed = str(self.clock.seed)
        if (action == "nan") != (only == "nan") or os.environ.get("TRIP_SEED", seed) != seed:
            return None
        if once.name:
            if once.exists():
                return None
            once.touch()
        if action.startswith("SIG"):
            del os.environ["TRIP"]
            os.kill(0 if wanted[1] else os.getpid(), getattr(signal, action))
        elif action == "raise":
            raise KeyError("tripped")
        elif action == "dawdle":
            woken, alarm = os.pipe2(os.O_NONBLOCK)
            signal.set_wakeup_fd(alarm)
            Path("dawdling").touch()
            while select.select([woken], [], []) and os.read(woken, 1)[0] not in STOP_SIGNALS:
                pass  # Slurm may send SIGCONT first.
            signal.set_wakeup_fd(-1)
        elif action == "hang":
            Path(f"hanging{rank()}").touch()
            time.sleep(600)
        return action


class Noting(Tripwire):
    """Keeps the variable NOTE in a new object at each step. No weight or metric depends on it."""

    def train_step(self, batch):
        self.notes = [Note(os.environ["NOTE"])]
        return super().train_step(batch)
