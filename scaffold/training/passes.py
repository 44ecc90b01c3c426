"""The forward and backward passes of one update, over this process's micro-batches."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from scaffold.base.torch_adapter import backward
from scaffold.errors import Mistake
from scaffold.loading.batch import Batch
from scaffold.loading.reading import MicroBatch
from scaffold.training.cross_entropy import LabelMean, call_with_label_counts
from scaffold.training.metrics import Mean, TokenMean, as_means
from scaffold.training.recipe import Recipe

Forward = Callable[[Any], Mapping[str, Any]]


class Passes:
    """Runs the forward and backward passes of one update when the strategy asks, and sums up their metrics.

    `Alone.compute_gradients` in `distributed/replicated.py` is the simplest caller.

    A pass with `counts=False` is padding: a rank that has fewer micro-batches runs it only to join in collectives.
    """

    def __init__(
        self,
        forward: Forward,
        batch: Batch,
        recipe: Recipe,
        autocast: Callable[[], AbstractContextManager[Any]],
        scaler: torch.amp.GradScaler | None,
        create_graph: bool,
    ) -> None:
        self.recipe = recipe
        self.autocast = autocast
        self.scaler = scaler
        self.create_graph = create_graph
        self.task_forward = forward
        self.batch = batch
        self.micros = batch.micros
        self.starts = batch.starts
        self.size = batch.size
        self.means: dict[str, Mean] = {}
        self.last_count: Any = 0
        self.counts_labels = batch.is_split and recipe.rules >= 2

    @property
    def count(self) -> Any:
        """The number of samples or tokens in this rank's losses so far."""
        return self.means["loss"].count if self.means else 0

    def forward(self, micro: MicroBatch, counts: bool = True) -> Tensor:
        """Seed the RNGs, run the task's `forward` on a micro-batch, and return the sum of its losses."""
        batch = self.batch
        record = batch.record
        device = self.recipe.device
        record.rngs.reseed(batch.seed, "train", batch.step, record.updates, micro.start, device=device)
        observers = record.observers if counts else ()
        for observer in observers:
            observer.before_forward(micro, record.updates)
        with self.autocast():
            if self.counts_labels:
                returned = call_with_label_counts(self.task_forward, micro.data)
            else:
                returned = self.task_forward(micro.data)
            values = as_means(returned, micro.size)
        if "loss" not in values:
            raise Mistake(f"The task must return a 'loss', but returned {list(values)}.")
        for observer in observers:
            observer.after_forward(micro, returned["loss"])
        loss = values["loss"].total
        if isinstance(returned["loss"], LabelMean):
            record.has_scalar_loss = record.has_label_mean = True
        elif isinstance(returned["loss"], Mean):
            values["loss"] = TokenMean(loss, values["loss"].count)
        elif not getattr(returned["loss"], "ndim", 0):
            record.has_scalar_loss = True
        if counts:
            self.last_count = values["loss"].count
            self._add_to_means(values)
        return loss

    def backward(self, loss: Tensor, counts: bool = True) -> None:
        """Accumulate the gradients of `loss / batch.size`. The strategy rescales them if the true count differs."""
        if self.scaler:
            loss = self.scaler.scale(loss)
        weight = 1 / self.size if counts else 0
        backward(loss, torch.full_like(loss, weight), self.create_graph)

    def _add_to_means(self, values: dict[str, Mean]) -> None:
        is_exact = self.recipe.exact
        for name, mean in values.items():
            if is_exact and isinstance(mean.total, Tensor) and not mean.total.is_mps:
                # A few float32 values add up without rounding in float64, so the order and the ranks do not matter.
                count = mean.count.double() if isinstance(mean.count, Tensor) else mean.count
                mean = type(mean)(mean.total.detach().double(), count)
            if name in self.means:
                mean = self.means[name] + mean
            self.means[name] = mean
