"""Datasets that change their own attributes as they are read."""

import io

import numpy as np
import torch
from parts import Points
from torch.utils.data import ConcatDataset


class Counting(Points):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index) | {"x": self.x[index] * (1 + self.reads / 1000)}


class Caching(Points):
    """The number of the shard in memory is useless without that shard."""

    number = shard = None

    def __getitem__(self, index):
        if self.number != index // 100:
            self.number, self.shard = index // 100, [self.x.split(100)[index // 100]]
        return super().__getitem__(index) | {"x": self.shard[0][index % 100]}


class Reshuffling(Points):
    """It skips `set_epoch` if it thinks that it is in that epoch already."""

    epoch, order = 0, range(144)

    def set_epoch(self, epoch):
        if epoch != self.epoch:
            self.epoch, self.order = epoch, np.random.default_rng(epoch).permutation(144)

    def __getitem__(self, index):
        return super().__getitem__(int(self.order[index]))


class Shard(Points):
    is_open, file = False, None

    def __getitem__(self, index):
        if not self.is_open:
            self.is_open, self.file, self.table = True, io.BytesIO(b"1"), {index: torch.ones(1)}
        return super().__getitem__(index) | {"x": self.x[index] * len(self.file.getvalue())}


def Shards(length, seed):
    """Each opens its file when it is first read, which for most of them is after the run has started."""
    return ConcatDataset([Shard(length // 12, seed + number) for number in range(12)])


class LateRng(Points):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng()
        return super().__getitem__(index) | {"x": self.x[index] + self.rng.normal() + np.random.default_rng().normal()}


class OwnSeed(Points):
    def __init__(self, length, seed):
        super().__init__(length, 1)
        self.rng = np.random.default_rng(seed)

    def __getitem__(self, index):
        return super().__getitem__(index) | {"x": self.x[index] + self.rng.normal()}


class Stored(Points):
    """It reads through an asynchronous file system, as those of S3 and GCS are."""

    def __init__(self, length, seed):
        from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
        from fsspec.implementations.local import LocalFileSystem

        super().__init__(length, seed)
        torch.save(self.x, "x.pt")
        self.store = AsyncFileSystemWrapper(LocalFileSystem(), asynchronous=False)

    def __getitem__(self, index):
        return super().__getitem__(index) | {"x": torch.load(io.BytesIO(self.store.cat_file("x.pt")))[index]}


def data(note, noise_seed=1, **_):
    return {"train": globals()[note](144, noise_seed), "val": Points(20, 2)}
