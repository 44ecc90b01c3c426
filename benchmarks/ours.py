"""Measuring real launches of train.py from the inside."""

import json
import random
import tempfile
import time
from collections import deque
from pathlib import Path

import torch
from torch.utils.data import TensorDataset, WeightedRandomSampler

from scaffold.training import Mixture
from scaffold.writers import Writer
from tests.harness import ROOT, TRAIN, Process
from tests.lab.parts import Noisy, Points, Tripwire

QUIET = "every={log:50,eval:null,save:null}", "diagnose.eval_batches=1"


class Clock(Writer):
    """Notes the time and the memory at each training log."""

    def __init__(self):
        self.ticks = []

    def add_scalars(self, scalars, step):
        if "train/loss" in scalars:
            self.ticks.append((step, time.time(), scalars["perf/peak_memory_mb"]))

    def close(self):
        with Path("clock.jsonl").open("a") as file:
            print(json.dumps(self.ticks), file=file)


class Telltale(Tripwire):
    """Leaves a file while it evaluates, so that the crash test can tell what a kill has cut."""

    def forward(self, batch):
        if not self.model.training:
            Path("evaluating").touch()
        return super().forward(batch)

    def train_step(self, batch):
        Path("evaluating").unlink(missing_ok=True)
        return super().train_step(batch)


class TelltaleTeacher(Telltale):
    """Has state that differs between the ranks, and that each step reads."""

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.teacher = torch.nn.BatchNorm1d(8, affine=False)
        self.queue = torch.zeros(8)

    def forward(self, batch):
        shifted = batch["x"] - self.teacher.running_mean - 0.1 * self.queue
        if self.model.training:
            self.teacher(batch["x"])
            self.queue = batch["x"][0].clone()
        return super().forward(batch | {"x": shifted})


class TelltaleReplay(Telltale):
    """Mixes earlier samples into each batch, from a buffer that it has no line to save."""

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.replay = deque(maxlen=50)

    def forward(self, batch):
        if not self.model.training:
            return super().forward(batch)
        self.replay.append((batch["x"][0].numpy().copy(), {"weight": random.random()}))
        earlier, notes = random.choice(self.replay)
        return super().forward(batch | {"x": batch["x"] + notes["weight"] * torch.from_numpy(earlier)})


class Sampled(Noisy):
    def __init__(self, **options):
        super().__init__(**options)
        self.sampler = WeightedRandomSampler(torch.arange(len(self.train)) % 5, 100)


class Mixed(Noisy):
    def __init__(self, **options):
        super().__init__(**options)
        stages = [{"from_step": 1, "weights": {"wide": 3, "few": 1}}, {"from_step": 80, "weights": {"few": 1}}]
        self.train = Mixture({"wide": self.train, "few": Points(17, 4, noise=0.1)}, stages)


class Virtual:
    """Any number of samples, in no memory."""

    def __init__(self, samples: int):
        self.train = TensorDataset(torch.zeros(1, 64).expand(samples, 64), torch.zeros(1).long().expand(samples))
        self.val = TensorDataset(*self.train[:64])


class VirtualMixture:
    def __init__(self, samples: int):
        half = Virtual(samples // 2)
        self.train = Mixture({"first": half.train, "second": half.train}, {"first": 3, "second": 1})
        self.val = half.val


def ticks(*overrides, cold=False, script=TRAIN, env=None):
    """For each job of a launch with the default writers: (step, seconds since the launch, peak MB) at each log."""
    writers = "--config-dir", ROOT / "benchmarks/conf", "writers=[console,tensorboard,local,clock]"
    with tempfile.TemporaryDirectory() as scratch:
        began, clock = time.time(), Path(scratch, "clock.jsonl")
        Process(script, *writers, *QUIET, *overrides, cwd=scratch, cold=cold, env=env).wait(timeout=3000)
        jobs = map(json.loads, clock.read_text().splitlines())
        return [[(step, at - began, memory) for step, at, memory in job] for job in jobs]


def step_time(*overrides, **options):
    """Seconds a step, from the first log to the last."""
    [[(first, began, _), *_, (last, ended, _)]] = ticks(*overrides, **options)
    return (ended - began) / (last - first)
