"""The experiment behind the stored runs. Their checkpoints name these classes, so add to this file but change nothing.

It imports only what the releases document. Every piece of state feeds the next step, so a resume that loses one ends at
other weights.
"""

import os
import random
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, WeightedRandomSampler, get_worker_info

from scaffold import training
from scaffold.distributed import rank, world_size


class Net(nn.Module):
    """No two parameters have the same shape, so a shape identifies a parameter's optimizer state."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 6)
        self.blocks = nn.ModuleList([nn.Sequential(nn.Tanh(), nn.Linear(6, 5), nn.Dropout(0.2))])
        self.norm = nn.BatchNorm1d(5, affine=False)
        self.head = nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.norm(self.blocks[0](self.stem(x)).tanh()))


class NoisyNet(Net):
    def __init__(self):
        super().__init__()
        self.head.rng = np.random.default_rng()

    def forward(self, x):
        if self.training:
            x = x + 0.2 * self.head.rng.random()
        return super().forward(x)


def point(number):
    """Uniform random numbers, unlike normal ones, are bitwise identical on every CPU."""
    x = 2 * torch.rand(4, generator=torch.Generator().manual_seed(number)) - 1
    return {"x": x, "y": x[:3].argmax(), "number": number}


class Points(Dataset):
    """Augments its samples with all three global RNGs."""

    def __init__(self, first, length):
        self.numbers = range(first, first + length)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        sample = point(self.numbers[index])
        sample["x"] += 0.1 * (torch.rand(4) + np.random.rand() - 2 * random.random())
        return sample


class FlippedPoints(Points):
    def __init__(self, first, length):
        super().__init__(first, length)
        self.coin = random.Random(1)

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if self.coin.random() < 0.5:
            sample["x"][3] *= -1
        return sample


class Stream(IterableDataset):
    """Has no `state_dict`, so a resume replays it. Loader workers split it among themselves."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        worker = get_worker_info()
        numbers = self.numbers[worker.id :: worker.num_workers] if worker else self.numbers
        return map(point, numbers)


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        while self.position < len(self.numbers):
            self.position += 1
            yield point(self.numbers[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Data:
    """An epoch is five steps. No subclass declares `sharded`, since the releases did not require it."""

    def __init__(self):
        self.train = Points(0, 40)
        self.val = [point(number) for number in range(1000, 1008)]


class Sampled(Data):
    def __init__(self):
        super().__init__()
        self.sampler = WeightedRandomSampler([1, 0, 3, 2] * 10, 36)


class Mixed(Data):
    def __init__(self):
        super().__init__()
        stages = [{"from_step": 1, "weights": {"big": 3, "small": 1}}, {"from_step": 11, "weights": {"small": 1}}]
        self.train = training.Mixture({"big": FlippedPoints(0, 50), "small": Points(100, 9)}, stages)


class Replayed(Data):
    def __init__(self):
        super().__init__()
        self.train = Stream(range(80))


class Streamed(Data):
    def __init__(self):
        super().__init__()
        self.train = StatefulStream(range(80))


class SelfSharded(Data):
    def __init__(self):
        super().__init__()
        self.train = StatefulStream(range(rank(), 80, world_size()))


class Tally:
    def __init__(self):
        self.steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Listing(training.Task):
    """Appends the samples of each step to the file that SAMPLES names."""

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.tally = Tally()

    def train_step(self, batch):
        self.tally.steps += 1
        numbers = [micro.data["number"].tolist() for micro in batch.micros]
        with Path(os.environ.get("SAMPLES", os.devnull)).open("a") as file:
            file.write(f"{batch.step} seed {batch.seed} rank {rank()}: {numbers}\n")
        return super().train_step(batch)

    def forward(self, batch):
        logits = self.model(batch["x"])
        adjusted = self.adjust(logits) * (1 + self.tally.steps / 20)
        return {"loss": nn.functional.cross_entropy(adjusted, batch["y"], reduction="none"), "logit": logits[:, 0]}

    def adjust(self, logits):
        return logits


class PerRank(Listing):
    """Keeps a buffer and a plain tensor that follow each rank's own samples."""

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.teacher = nn.BatchNorm1d(3, affine=False)
        self.last = torch.zeros(3)

    def adjust(self, logits):
        if not self.model.training:
            return logits
        shifted = logits - self.teacher.running_mean.clone() - self.last
        self.teacher(logits.detach())
        self.last = logits.detach()[0].clone()
        return shifted


Memory = namedtuple("Memory", "logits weight")


@dataclass
class Statistics:
    mean: np.ndarray
    count: int = 0


class Dice:
    """Saves its own RNG, which the library therefore does not seed."""

    def __init__(self):
        self.rng = torch.Generator().manual_seed(7)

    def state_dict(self):
        return {"state": self.rng.get_state()}

    def load_state_dict(self, state):
        self.rng.set_state(state["state"])


class Attributes(Listing):
    """Keeps state in plain attributes, and has RNGs of its own."""

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.centre = torch.zeros(3)
        self.scale = 1.0
        self.memory = deque(maxlen=2)
        self.counts = defaultdict(int)
        self.statistics = Statistics(np.zeros(3))
        self.rngs = {"python": random.Random(2), "numpy": [np.random.default_rng(3)]}
        self.dice = Dice()

    def adjust(self, logits):
        shift = self.centre + sum(each.weight * each.logits for each in self.memory)
        shift = shift + torch.tensor(self.statistics.mean).float() + torch.tensor([self.counts.get(0, 0) / 9, 0, 0])
        if self.model.training:
            shift = shift + torch.rand(3, generator=self.dice.rng)
            self.centre.lerp_(logits.detach()[0], 0.3)
            self.scale *= 0.97
            self.memory.append(Memory(logits.detach()[1].clone(), self.rngs["python"].random() / 3))
            self.counts[self.statistics.count % 2] += 1
            self.statistics.mean += self.rngs["numpy"][0].random(3) / 9
            self.statistics.count += 1
        return (logits - shift) * self.scale


class Transition:
    def __init__(self, logits, previous):
        self.logits = logits
        self.previous = previous


class Agent:
    """A helper with no `state_dict`. It holds a module, an array, and objects that the steps create."""

    def __init__(self):
        self.critic = nn.Linear(3, 3).requires_grad_(False)
        self.visits = np.zeros(3, np.float32)
        self.replay = [Transition(torch.zeros(3), None)]

    def advice(self):
        newest = self.replay[-1]
        earlier = newest.previous or newest
        return self.critic(earlier.logits + self.replay[len(self.replay) // 2].logits) + torch.tensor(self.visits)

    def learn(self, logits):
        self.critic.bias.lerp_(logits, 0.3)
        self.visits[len(self.replay) % 3] += 0.2
        self.replay.append(Transition(logits.clone(), self.replay[-1]))


class HelperObjects(Attributes):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.agent = Agent()

    def adjust(self, logits):
        adjusted = super().adjust(logits) - self.agent.advice()
        if self.model.training:
            self.agent.learn(logits.detach()[2])
        return adjusted


class HeadInTraining(Net):
    def __init__(self):
        super().__init__()
        self.blocks.requires_grad_(False)
        self.eval()
        self.head.train()


class Uncollatable(FlippedPoints):
    def collate_fn(self, samples):
        raise NotImplementedError


class Unshuffled(Data):
    shuffle = False

    def __init__(self, coin_seed, batch_size):
        super().__init__()
        self.train = Uncollatable(0, 40)


class OldHabits(Listing):
    """With the two classes above, it does each thing that release 0.4 treats differently in a new run."""

    def train_step(self, batch):
        self.shift = torch.rand(3)
        return super().train_step(batch)

    def forward(self, batch):
        logits = self.model(batch["x"])
        shifted = logits + (self.shift if self.model.training else 0)
        loss = nn.functional.cross_entropy(shifted, batch["y"], torch.tensor([1.0, 3, 9]))
        return {"loss": loss, "logit": logits[:, 0], "accuracy": logits.argmax(1) == batch["y"]}
