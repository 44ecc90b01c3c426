"""Scoring a split: each sample exactly once, on any number of processes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from scaffold.distributed import rank, world_size
from scaffold.distributed.collectives import from_all, highest
from scaffold.nested import gather, to_device, to_numpy
from scaffold.seeding import reseed
from scaffold.training.loading import Collate, Loader, Micro, Mover, Request
from scaffold.training.metrics import OUTPUTS, Window, as_means
from scaffold.training.streams import Stream
from scaffold.training.task import Task


@dataclass
class EvalBatches:
    """A split in order, in micro-batches of `size` that are dealt to the processes in turn."""

    dataset: Any
    size: int
    _: KW_ONLY
    workers: int = 0
    seed: int = 0
    collate_fn: Collate | None = None
    device: torch.device | str = "cpu"
    limit: int | None = None  # micro-batches for each process

    def __post_init__(self) -> None:
        self.move = Mover(self.device)
        self.stream = Stream(self.dataset) if isinstance(self.dataset, IterableDataset) else None
        self.loader = Loader(self.dataset, self.collate_fn, self.workers, pin=self.move.stream is not None)

    def __iter__(self) -> Iterator[Micro]:
        if self.stream:
            micros = self._streamed(self.stream, self.stream.shared)
        else:
            starts = range(rank() * self.size, len(self.dataset), world_size() * self.size)
            micros = self.loader.read(map(self._request, starts[: self.limit]))
        return map(self.move, islice(micros, self.limit))

    @cached_property
    def first(self) -> Micro | None:
        """The split's first micro-batch, on the CPU and on every rank. Every rank must ask."""
        if self.stream:
            firsts = from_all(next(self._streamed(self.stream, self.stream.shared), None))
            return next((each for each in firsts if each is not None), None)
        return self.loader.reader[self._request(0)] if len(self.dataset) else None

    def _request(self, start: int) -> Request:
        return Request((self.seed, "read-eval"), start, np.arange(start, min(start + self.size, len(self.dataset))))

    def _streamed(self, stream: Stream, shared: bool) -> Iterator[Micro]:
        reseed(self.seed, "read-eval")
        samples = stream.one_pass()
        for number in count() if shared else count(rank(), world_size()):
            reseed(self.seed, "read-eval", number * self.size)
            if not (taken := list(islice(samples, self.size))):
                return
            if number % world_size() == rank():
                yield Micro(number * self.size, len(taken), (self.collate_fn or default_collate)(taken))


def evaluate(task: Task, batches: EvalBatches, stop: Callable[[], bool] = lambda: False) -> dict[str, Any] | None:
    """The task's numbers, images and text, or None if `stop` cut it short. Every rank must call it."""
    window, outputs = Window(), []
    for part in task.parts(torch.nn.Module).values():
        if hasattr(part, "compute") and hasattr(part, "reset"):  # a torchmetrics object
            part.reset()
    if batches.first is None:
        return {}
    with task.evaluating():
        micros = iter(batches)
        while True:  # The ranks keep in step, so that they can stop together and FSDP can gather weights.
            micro = next(micros, None)
            more, stopped = highest(micro is not None, stop())
            if stopped:
                return None
            if not more:
                break
            if micro is not None:
                values = forward(task, batches, micro)
                window.add(as_means(values, micro.size), micro.start)
                if OUTPUTS in values:
                    outputs.append((micro.start, to_device(values[OUTPUTS], "cpu")))
            elif task.recipe.parallel.sharded:
                forward(task, batches, batches.move(batches.first))
        in_order = sorted((each for mine in from_all(outputs) for each in mine), key=lambda each: each[0])
        reseed(batches.seed, "illustrate", device=task.recipe.device)
        pictures = task.illustrate(batches.move(batches.first).data)
        with torch.autocast(task.recipe.device.type, enabled=False):
            summary = task.summarize(gather([each for _, each in in_order], task.recipe.device) if in_order else None)
    return {**window.flush(), **summary, **pictures}


def forward(task: Task, batches: EvalBatches, micro: Micro) -> Any:
    """The draws do not depend on the step, so two evaluations differ only by the weights."""
    reseed(batches.seed, "eval", micro.start, device=task.recipe.device)
    return task.forward(micro.data)


def numbers_in(results: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """An evaluation's numbers, as opposed to its text and images. A vector or table gives one for each cell."""
    numbers: dict[str, float] = {}
    for name, value in results.items():
        if is_media(value):
            continue
        cells = np.ndenumerate(to_numpy(value))
        numbers |= {"/".join([prefix + name, *map(str, index)]): float(each) for index, each in cells}
    return numbers


def is_media(result: Any) -> bool:
    """Whether a result is text or an image. A confusion matrix, being of wider integers, is not."""
    if isinstance(result, torch.Tensor | np.ndarray) and result.ndim >= 2:
        return "uint8" in str(result.dtype) or "int" not in str(result.dtype)
    return isinstance(result, str)
