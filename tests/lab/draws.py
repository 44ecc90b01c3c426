"""Parts that draw whole numbers wherever the library seeds, and list them in the file `draws`.

Whole numbers are the same on any machine. `data.note` names the function here that makes the data.
"""

import random
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from scaffold.training import Mixture, Task


def draw(*own):
    """A number from each global generator, and from each of these `random.Random`s."""
    from_globals = [torch.randint(999, ()).item(), np.random.randint(999, dtype=np.int64).item()]
    return from_globals + [int(999 * generator.random()) for generator in (random, *own)]


def record(where, numbers):
    with Path("draws").open("a") as file:
        print(where, *numbers, file=file)


class Net(torch.nn.Linear):
    def __init__(self, **_):
        record("model", draw())
        super().__init__(1, 1)
        self.rng = random.Random(1)


class Drawing(Task):
    def __init__(self, model, recipe):
        record("task", draw())
        super().__init__(model, recipe)
        self.learner.optimizer.rng = random.Random(2)
        self.dice = {"numpy": np.random.default_rng(3), "torch": [torch.Generator()]}

    def train_step(self, batch):
        record("step", draw())
        return super().train_step(batch)

    def forward(self, batch):
        own = [self.dice["numpy"].integers(999), torch.randint(999, (), generator=self.dice["torch"][0]).item()]
        numbers = draw(self.model.rng, self.learner.optimizer.rng) + own
        record("train" if self.model.training else "eval", [*numbers, "on", *batch])
        return {"loss": self.model(torch.ones(len(batch), 1))}

    def illustrate(self, batch):
        record("illustrate", draw())
        return {}


class Collate:
    def __init__(self):
        self.rng = random.Random(4)

    def __call__(self, samples):
        return [[*sample, int(999 * self.rng.random())] for sample in samples]


class Samples(Dataset):
    def __init__(self, first, length):
        self.numbers, self.rng, self.of_epoch = range(first, first + length), random.Random(first + 5), None

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return [self.numbers[index], self.of_epoch, *draw(self.rng)]


class ByEpoch(Samples):
    def set_epoch(self, epoch):
        self.of_epoch = draw()[0]


class Sampler:
    def __init__(self):
        self.rng = random.Random(6)

    def __iter__(self):
        return (number % 5 for number in draw(self.rng))


class Stream(IterableDataset):
    def __init__(self):
        self.per_pass, self.per_sample = random.Random(7), random.Random(8)

    def __iter__(self):
        worker = get_worker_info()
        of_pass = int(999 * self.per_pass.random())
        for number in range(worker.id if worker else 0, 6, worker.num_workers if worker else 1):
            yield [number, of_pass, *draw(self.per_sample)]


def make(note, **_):
    record("data", draw())
    return {"val": Samples(100, 1), "collate_fn": Collate()} | globals()[note]()


def shuffle():
    return {"train": Samples(0, 5)}


def sampler():
    return {"train": ByEpoch(0, 5), "sampler": Sampler()}


def mixture():
    return {"train": Mixture({"a": ByEpoch(0, 3), "b": Samples(10, 4), "c": Samples(20, 2)}, {"a": 3, "b": 2, "c": 1})}


def stream():
    return {"train": Stream(), "val": Stream()}
