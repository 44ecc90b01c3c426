"""Code as researchers write it: state in plain attributes, RNGs of its own, and some planted faults."""

import functools
import os
import random
import time
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import parts
import torch
from torch import nn
from torch.utils.data import ConcatDataset, IterableDataset

from scaffold.distributed import rank, world_size
from scaffold.training import Learner, Task

Memory = namedtuple("Memory", "logits step")


@dataclass
class Statistics:
    mean: np.ndarray
    count: int = 0


class Plain(Task):
    def forward(self, batch):
        logits = self.adjust(self.model(batch["x"]), batch["y"])
        return {"loss": nn.functional.cross_entropy(logits, batch["y"], reduction="none")}

    def adjust(self, logits, labels):
        return logits


class Hoarder(Plain):
    """Each kind of attribute, changed in place or bound anew, and read by the next step."""

    calls = 0

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.centre, self.scale = torch.zeros(3), 1.0
        self.first_centre = self.centre[:1]
        self.memory, self.seen = deque(maxlen=2), defaultdict(int)
        self.statistics = Statistics(np.zeros(3))
        self.anchor = [parameter.detach().clone() for parameter in model.head.parameters()]
        self.borrowed = list(model.parameters())
        self.temperature = nn.Parameter(torch.ones(()))
        self.tuner = torch.optim.Adam([self.temperature], lr=0.01)

    def train_step(self, batch):
        values = super().train_step(batch)
        self.tuner.step()
        self.tuner.zero_grad()
        return values

    def adjust(self, logits, labels):
        shift = self.centre + self.first_centre + sum(each.logits for each in self.memory)
        shift = shift + torch.tensor(self.statistics.mean).float() + torch.tensor([self.seen[k] for k in range(3)]) / 99
        if self.model.training:
            self.calls += 1
            self.centre.lerp_(logits.detach().mean(0), 0.1)
            self.scale = np.float64(0.99) * self.scale
            self.memory.append(Memory(logits.detach()[0] / 9, self.calls))
            self.seen[labels.numpy()[0]] += 1
            self.statistics.mean += logits.detach().numpy()[-1] / 20
            self.statistics.count += 1
        anchor = self.anchor[0].full_tensor() if hasattr(self.anchor[0], "full_tensor") else self.anchor[0]
        factor = self.scale * self.temperature * (1 + anchor.sum() / 9 + self.calls / 99 + self.statistics.count / 99)
        return (logits - shift) * factor


class Critic:
    """A helper with no `state_dict`, which holds a network, its learner and a number."""

    def __init__(self, recipe):
        self.net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3))
        self.learner = Learner(self.net, recipe, name="critic")
        self.temperature = 1.0

    def forward(self, batch):
        logits = self.net(batch["x"]) / self.temperature
        return {"loss": nn.functional.cross_entropy(logits, batch["y"], reduction="none")}


class WithHelpers(Hoarder):
    """Its evaluation also reads state that lies inside helper objects."""

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.critic = Critic(recipe)
        self.records = SimpleNamespace(logbook=Logbook([]))

    def train_step(self, batch):
        self.critic.temperature *= 1.1
        self.records.logbook.content.append(batch.step)
        return self.critic.learner.update(self.critic.forward, batch) | super().train_step(batch)

    def forward(self, batch):
        values = super().forward(batch)
        if not self.model.training:
            values["critic"] = self.critic.forward(batch)["loss"]
            values["critic_batches"] = self.critic.net[1].num_batches_tracked.item()
            values["entries"] = len(self.records.logbook.content)
        return values


class CopiesConfig(Plain):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.plan = {"total": recipe.steps, "done": 0}
        self.ramp = torch.arange(recipe.steps)

    def train_step(self, batch):
        self.plan["done"] += 1
        return super().train_step(batch) | self.plan | {"ramp": len(self.ramp)}


class Teacher(Plain):
    """Its BatchNorm statistics follow each rank's own samples, and the next step reads them."""

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.teacher = nn.BatchNorm1d(3, affine=False)

    def adjust(self, logits, labels):
        shifted = logits - self.teacher.running_mean.clone()
        self.teacher(logits.detach())
        return shifted


class Logbook:
    def __init__(self, content):
        self.content = content

    def state_dict(self):
        return {"content": self.content}

    def load_state_dict(self, state):
        self.content = state["content"]


class HoldsLambda(Plain):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.logbook = Logbook({"rule": lambda: 1})


class GainsIterator(Plain):
    def adjust(self, logits, labels):
        self.rows = getattr(self, "rows", None) or (number for number in range(999))
        logits = logits + self.model.training * next(self.rows) * torch.eye(3)[0] / 99
        return logits


SHARED_NOISE = np.random.RandomState()


def shake(x, generator):
    return x + torch.randn((), generator=generator) + SHARED_NOISE.randn()


class Flip:
    __slots__ = ("coin",)

    def __init__(self, seed):
        self.coin = random.Random(seed)

    def __call__(self, x):
        return x if self.coin.random() < 0.5 else -x


class Shaken(parts.Points):
    """Unseeded RNGs behind a partial, a slot and a global; and two flips that must agree, or it fails."""

    def __init__(self, length):
        super().__init__(length, 1)
        generator = torch.Generator().manual_seed(time.time_ns())
        self.transforms = {"train": [functools.partial(shake, generator=generator), Flip(None)]}
        self.image_flip, self.mask_flip = Flip(5), Flip(5)

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        assert self.image_flip(1) == self.mask_flip(1)
        for transform in self.transforms["train"]:
            sample["x"] = transform(sample["x"])
        return sample


class MixUp:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __call__(self, samples):
        batch = torch.utils.data.default_collate(samples)
        return batch | {"x": batch["x"].lerp(batch["x"].flip(0), self.rng.uniform(0, 0.2))}


def shaken_data(**_):
    return {"train": ConcatDataset([Shaken(70), Shaken(74)]), "val": Shaken(20), "collate_fn": MixUp()}


class ShakenFlow(parts.StatefulFlow):
    def __init__(self, length):
        super().__init__(Shaken(length), self_sharding=False)


class ShuffledShards(IterableDataset):
    """The ranks agree on one order through an RNG with the same seed, and each takes its part."""

    def __init__(self):
        self.points, self.rng = parts.Points(96, 1, watched=True), random.Random(0)

    def __iter__(self):
        order = self.rng.sample(range(96), 96)
        return (self.points[index] for index in order[rank() :: world_size()])


def shaken_stream(**_):
    return {"train": ShakenFlow(100), "val": ShakenFlow(20)}


def shuffled_shards(**_):
    return {"train": ShuffledShards(), "val": parts.Points(20, 2), "sharded": True}


class NoisyNet(parts.Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.head.noise = np.random.default_rng()

    def forward(self, x):
        return super().forward(x + self.head.noise.normal(scale=0.1))


class Dice:
    """Saves its own RNG, so its random numbers are one sequence from the seed."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(7)

    def state_dict(self):
        return {"state": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["state"])


class Gambler(Plain):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.dice, self.own = Dice(), random.Random()

    def train_step(self, batch):
        rolls = {"saved": torch.rand((), generator=self.dice.generator), "own": self.own.random()}
        return super().train_step(batch) | rolls


class Episodes:
    def __init__(self):
        self.finished, self.current = [], None


class OffPolicy(Plain):
    """Each step collects into objects of ordinary classes, and each fourth learns from all of it."""

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.episodes, self.pool = Episodes(), deque(maxlen=2)
        self.model.calls, self.took = 0, 0.0

    def train_step(self, batch):
        began = time.perf_counter()
        if batch.step % 3 == 1:
            self.episodes.current = []
            self.episodes.finished.append(self.episodes.current)
            self.pool.append(nn.Linear(3, 3).requires_grad_(False).to(self.recipe.device))
        self.episodes.current.append(np.random.randn(3) * (1 + rank()))
        self.model.calls += 1
        values = super().train_step(batch) if batch.step % 4 == 0 else {}
        self.took = (time.perf_counter() - began) * ("TIMED" in os.environ)
        return values

    def adjust(self, logits, labels):
        rows = [row for episode in self.episodes.finished for row in episode]
        shifted = logits + logits.new_tensor(sum(rows, np.zeros(3))) / (1 + self.model.calls)
        return shifted + sum(opponent(logits) for opponent in self.pool)


class Collects(parts.Tripwire):
    """Lightning's way: note values in each pass of an evaluation, and reduce and clear them at its end."""

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.labels, self.counts = [], torch.zeros(3)

    def forward(self, batch):
        if not self.model.training:
            self.labels.append(batch["y"])
            self.counts += batch["y"].bincount(minlength=3)
        return super().forward(batch)

    def summarize(self, outputs):
        results = {"listed": len(torch.cat(self.labels)), "tallied": self.counts.sum().item()}
        self.labels.clear()
        self.counts.zero_()
        return results


class ScoresInTrainingMode(Plain):
    """It evaluates in training mode, as is usual for a detector's loss. Its `summarize` sets a buffer on purpose."""

    def __init__(self, model, recipe):
        model.register_buffer("threshold", torch.zeros(()))
        super().__init__(model, recipe)

    def forward(self, batch):
        self.model.train()
        return super().forward(batch)

    def summarize(self, outputs):
        self.model.threshold += 1
        return {}


# Each of these breaks one promise.


warmth, scratch = 0.0, None  # The number is not saved, because it changes along with something that is not plain.


class Warming(parts.Net):
    def forward(self, x):
        global warmth, scratch
        scratch = object()
        warmth += 0.125 * self.training
        return super().forward(x) * (1 + warmth)


class Erratic(parts.Net):
    """As on a GPU whose kernel is not deterministic."""

    def forward(self, x):
        return super().forward(x) * (1 + 1e-4 * random.SystemRandom().random())


class MostlyAlike(parts.Points):
    """The seed changes only samples that a summary of the split does not read."""

    def __init__(self, length, seed):
        super().__init__(length, 1)
        self.x[1:30] *= seed
        self.x[40:70] *= seed


class Remembers(Plain):
    """No step reads the variable yet."""

    def train_step(self, batch):
        global warmth, scratch
        scratch = object()
        warmth += 1
        return super().train_step(batch)


class Clocked(Plain):
    def adjust(self, logits, labels):
        return logits * (1 + time.time_ns() % 9973 / 1e5)


class LearnsFromValidation(Plain):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.prior = torch.zeros(3)

    def adjust(self, logits, labels):
        self.prior = self.prior.lerp(logits.detach().mean(0), 0.5)
        return logits - self.prior


class LosesRankState(Plain):
    unsaved = ("helper",)

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.helper = parts.Clock()

    def adjust(self, logits, labels):
        self.helper.at += self.model.training * rank()
        return logits * (1 + self.helper.at)


class PerWorker(parts.Points):
    def __getitem__(self, index):
        worker = torch.utils.data.get_worker_info()
        return super().__getitem__((index + (worker.id if worker else 0)) % len(self))


class CountsReads(parts.Points):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__((index + self.reads) % len(self))


class ShufflesItsList:
    def __init__(self):
        self.indices = list(range(144))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


def faulty_sampler(**_):
    return faulty_data("Points") | {"sampler": ShufflesItsList()}


def faulty_data(note, **_):
    return {"train": globals()[note](144, int(os.environ.get("DATA_SEED", 1))), "val": parts.Points(20, 2)}


Points = parts.Points
