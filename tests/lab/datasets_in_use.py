"""Data as real projects have it. `data.note` names the function here that makes it."""

import json
import os
import time
from pathlib import Path

import parts
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import (
    BatchSampler,
    IterableDataset,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

from scaffold.distributed import all_gather, rank, world_size
from scaffold.training import Mixture, Task


def point(number):
    x = torch.randn(8, generator=torch.Generator().manual_seed(number))
    return {"x": x, "y": x[:3].argmax(), "n": number}


def points(first, stop):
    return [point(number) for number in range(first, stop)]


class Listing(Task):
    """Appends each training micro-batch's step and numbers to the file SEEN, and sums those of an evaluation."""

    def train_step(self, batch):
        with Path(os.environ.get("SEEN", os.devnull)).open("a") as file:
            file.writelines(f"{batch.step} {micro.start} {micro.data['n'].tolist()}\n" for micro in batch.micros)
        return super().train_step(batch)

    def forward(self, batch):
        return {"loss": cross_entropy(self.model(batch["x"]), batch["y"]), "n": batch["n"], "outputs": batch["n"]}

    def summarize(self, numbers):
        return {"count": len(numbers), "distinct": len(numbers.unique())}


class Gathering(Listing):
    def forward(self, batch):
        return super().forward(batch) | {"gathered": len(all_gather(batch["n"]))}


class Accumulating(Listing):
    """Counts in `forward`, so a micro-batch that is run twice shows."""

    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.seen = 0

    def forward(self, batch):
        self.seen += len(batch["n"]) * (not self.model.training)
        return super().forward(batch)

    def summarize(self, numbers):
        seen, self.seen = self.seen, 0
        return {"seen": all_gather(torch.tensor([seen])).sum()}


def make(note, **_):
    return {"train": points(0, 60), "val": points(100, 131)} | globals()[note]()


def plain():
    return {}


def weighted():
    return {
        "sampler": WeightedRandomSampler([1, 0, 3] * 20, 90, generator=torch.Generator().manual_seed(time.time_ns()))
    }


def val_batch_sampler():
    return {"val_batch_sampler": BatchSampler(SequentialSampler(range(31)), 4, False)}


class ByBudget:
    """Lists of random lengths, and so a random number of them in each pass."""

    def __init__(self, dataset):
        self.length = len(dataset)

    def __iter__(self):
        edges = torch.randint(1, 12, (self.length,)).cumsum(0)
        return (part.tolist() for part in torch.randperm(self.length).tensor_split(edges[edges < self.length]))


def by_budget(**options):
    return vars(parts.Noisy(**options)) | {"batch_sampler": ByBudget, "eval_batch_sampler": ByBudget}


def counted_passes():
    class Counted(ByBudget):
        def __iter__(self):
            print("a new pass")
            return super().__iter__()

    return {"batch_sampler": Counted}


def mixture():
    first = {"big": 3, "small": 1}
    stages = [{"from_step": 1, "weights": first}, {"from_step": 16, "weights": {"small": 1}}]
    return {"train": Mixture({"big": points(0, 1000), "small": points(1000, 1010)}, stages)}


class OpensLate(parts.Points):
    """The HDF5 and LMDB idiom. It fails if it finds a file that another process opened."""

    opened_by = None

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid()
        return point(index)


def opens_late():
    whole = OpensLate(70, 0)
    return {"train": Subset(whole, range(60)), "val": Subset(whole, range(60, 70))}


def corrupt():
    """With micro-batches of 6: step 1's third has nothing, nor has the second half of step 2, nor all of step 3."""
    bad = {3, *range(12, 18), *range(36, 72)}
    rows = [None if number in bad else point(number) for number in range(96)]
    return {"train": rows, "sampler": range(96), "val": [None] * 6 + rows[:24]}


def named_sets():
    return {"val": {"clean": points(0, 5), "odd": points(7, 10)}, "test": {"far": points(50, 52)}}


def no_val():
    return {"val": None}


def mixed_up():
    return {"collate_fn": lambda rows: default_collate(rows) | {"n": torch.zeros(len(rows))}, "eval_collate_fn": None}


class Stream(IterableDataset):
    """`numbers()` says what it yields in this process. With `stateful`, it has a state_dict."""

    def __init__(self, numbers, stateful=False):
        self.numbers, self.next = numbers, 0
        if stateful:
            self.state_dict = lambda: {"next": self.next}
            self.load_state_dict = lambda state: vars(self).update(state)

    def __iter__(self):
        numbers = self.numbers()
        if not hasattr(self, "state_dict"):
            self.next = 0
        while self.next < len(numbers):
            self.next += 1
            time.sleep(float(os.environ.get("PAUSE", 0)))
            yield point(numbers[self.next - 1])


def streams(numbers):
    stateful = bool(os.environ.get("STATEFUL"))
    return {name: Stream(numbers, stateful) for name in ("train", "val")} | {"sharded": False}


def whole_stream():
    return streams(lambda: range(100))


def other_stream():
    return streams(lambda: range(500, 600))


def files_by_worker():
    """Three files of very unequal length, for as many workers as there are."""
    files = [range(24), range(100, 196), range(200, 248)]
    return streams(lambda: [n for file in files[get_worker_info().id :: get_worker_info().num_workers] for n in file])


def declared():
    """`train` gives each rank its own samples, and `val` gives all ranks the same. SHARDED is what `sharded` says."""
    splits = {"train": Stream(lambda: range(rank(), 200, world_size()), True), "val": Stream(lambda: range(31))}
    return splits | {"sharded": json.loads(os.environ.get("SHARDED", "null"))}


def only_test_streams():
    return {"test": Stream(lambda: range(31))}
