"""Reading one micro-batch from a dataset that has indices."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, default_collate

from scaffold.loading.generators import Generators
from scaffold.loading.mixture import Mixture
from scaffold.nested.convert import copied

Collate = Callable[[list[Any]], Any]


class MicroBatch(NamedTuple):
    """The samples of one forward pass."""

    start: int  # the place of its first sample in the step's batch, or in the split being evaluated
    size: int
    data: Any  # None if `size` is 0
    skipped: int = 0  # further samples, for which the dataset returned None


class ReadRequest(NamedTuple):
    """Which samples make a micro-batch, and how to seed the generators before reading them."""

    seed_key: tuple[int | str, ...]
    start: int
    indices: np.ndarray
    epochs: np.ndarray  # for each index, what to give the dataset's `set_epoch`


def collated(samples: list[Any], start: int, collate_fn: Collate | None) -> MicroBatch:
    """A micro-batch of the samples that are not None."""
    kept = [sample for sample in samples if sample is not None]
    data = (collate_fn or default_collate)(kept) if kept else None
    if collate_fn is not None:
        # It may hold the dataset's own tensors, which a task may then change in place. That reaches a worker's
        # dataset too, because torch sends a tensor by sharing its memory.
        data = copied(data)
    return MicroBatch(start, len(kept), data, len(samples) - len(kept))


class Reader(Dataset):
    """Reads one micro-batch. Its random draws follow from the request, whichever process serves it."""

    # Splits may be views of one dataset. So the epochs that have been set hold only until another reader reads.
    _latest_reader = 0

    def __init__(self, dataset: Any, collate_fn: Collate | None) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.generators = Generators([dataset, collate_fn])
        self.sources = dataset.datasets if isinstance(dataset, Mixture) else [dataset]
        self.source_starts = [0, *dataset.cumulative_sizes[:-1]] if isinstance(dataset, Mixture) else [0]
        self.epoch_setters = [list(_epoch_setters(source)) for source in self.sources]
        self.epochs_set: dict[int, int] = {}  # by source
        # A TensorDataset, or a Subset of one, is indexed once for each micro-batch instead of once for each sample.
        self.tensors = None
        self.subset_rows = None
        while type(dataset) is Subset:
            rows = np.asarray(dataset.indices)
            self.subset_rows = rows if self.subset_rows is None else rows[self.subset_rows]
            dataset = dataset.dataset
        is_plain = collate_fn is None and not any(self.epoch_setters)
        if is_plain and type(dataset).__getitem__ is TensorDataset.__getitem__:
            self.tensors = dataset.tensors

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker looks for the generators itself: those of a class or a module are new objects there.
        return Reader, (self.dataset, self.collate_fn)

    def __getitem__(self, request: ReadRequest) -> MicroBatch:
        seed_key, start, indices, _ = request
        if self.tensors is not None:
            rows = torch.from_numpy(indices if self.subset_rows is None else self.subset_rows[indices])
            columns = [tensor.index_select(0, rows) if tensor.is_cpu else tensor[rows] for tensor in self.tensors]
            return MicroBatch(start, len(indices), columns)
        if len(self.sources) > 1 or self.epoch_setters[0]:
            return collated(self._read_in_groups(request), start, self.collate_fn)
        self.generators.reseed(*seed_key, start)
        return collated(_read(self.dataset, indices.tolist()), start, self.collate_fn)

    def _read_in_groups(self, request: ReadRequest) -> list[Any]:
        """Read the samples of each source and epoch together, and return them in the request's order."""
        seed_key, start, indices, epochs = request
        if len(self.sources) > 1:
            sources = np.searchsorted(self.source_starts, indices, side="right") - 1
        else:  # A sampler's indices need not be numbers.
            sources = np.zeros_like(epochs)
        groups: dict[tuple[int, int], list[int]] = {}
        for place, group in enumerate(zip(sources.tolist(), epochs.tolist(), strict=True)):
            groups.setdefault(group, []).append(place)
        samples: list[Any] = [None] * len(indices)
        for (source, epoch), places in groups.items():
            self._set_epoch(source, epoch, seed=seed_key[0])
            self.generators.reseed(*seed_key, start + places[0])
            own_indices = indices[places] - self.source_starts[source] if source else indices[places]
            for place, sample in zip(places, _read(self.sources[source], own_indices.tolist()), strict=True):
                samples[place] = sample
        return samples

    def _set_epoch(self, source: int, epoch: int, seed: int | str) -> None:
        if Reader._latest_reader != id(self):
            Reader._latest_reader = id(self)
            self.epochs_set = {}
        if self.epoch_setters[source] and self.epochs_set.get(source) != epoch:
            self.epochs_set[source] = epoch
            self.generators.reseed(seed, "set_epoch", source, epoch)  # What it draws is the same in every worker.
            for set_epoch in self.epoch_setters[source]:
                set_epoch(epoch)


def _read(dataset: Any, indices: list[Any]) -> list[Any]:
    if read_many := getattr(dataset, "__getitems__", None):
        return read_many(indices)
    return [dataset[index] for index in indices]


def _epoch_setters(dataset: Any) -> Iterator[Callable[[int], None]]:
    """The dataset's `set_epoch`. torch's own wrappers have none, so for them, those of the datasets inside."""
    if hasattr(dataset, "set_epoch"):
        yield dataset.set_epoch
    elif isinstance(dataset, Subset):
        yield from _epoch_setters(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for inner in dataset.datasets:
            yield from _epoch_setters(inner)
