"""Describes one step for `scaffold replay`: each sample's loss, each module's norms, and the first non-finite value."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from scaffold.base.imports import patched
from scaffold.checks.loss_reduction import rows_of
from scaffold.checks.observer import Observer, tensors_in
from scaffold.distributed.collectives import all_gather_object, rank, world_size
from scaffold.loading.mixture import Mixture
from scaffold.loading.reading import MicroBatch
from scaffold.nested.tree import copied
from scaffold.training import Batch, Task
from scaffold.training.learner import with_split
from scaffold.training.metrics import as_means
from scaffold.training.norms import Squares, groups_of, modules_by_name, norm_of, squared_norms
from scaffold.training.stepper import stepper_of

log = logging.getLogger(__name__)
# A sample's own pass runs these in eval mode, since they would add noise to its loss, or need other samples.
NOT_PER_SAMPLE = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


class StepReport(Observer):
    """Create it before the step, and call `result` after it. Every rank must make the same calls."""

    def __init__(self, task: Task, batch: Batch, dataset: Any) -> None:
        super().__init__(task)
        self._dataset = dataset
        self._micros = copied(batch.micros)  # The step may change them.
        self._modules = modules_by_name(task)
        self._buffers = [(buffer, buffer.clone()) for buffer in _buffers_of(self._modules.values())]
        self._has_nonfinite_input = not all(
            each.isfinite().all() for each in tensors_in([m.data for m in batch.micros])
        )
        self._is_in_step = True
        self._losses_in_update: dict[int, Any] = {}  # what `forward` has returned, by the micro-batch's start
        self._sample_losses: dict[int, list[float]] = {}  # likewise
        self._has_model_losses = False
        self._is_per_micro_batch = False
        self._gradients: Squares = {}
        self._output_max: dict[str, float] = {}  # in the order in which the modules first returned
        self._has_nonfinite_loss = False
        self.watch(batch)
        self.watch_outputs(self._modules, self._see_output)
        self._weights = squared_norms(self.parameters)

    def after_forward(self, micro: MicroBatch, loss: Any) -> None:
        self._losses_in_update[micro.start] = loss
        self._has_nonfinite_loss |= not math.isfinite(_mean_of(loss, micro.size))

    def see_gradients(self, gradients: dict[str, Tensor], scale: float) -> None:
        self._gradients |= squared_norms(gradients, scale)

    def after_backward(self, parameters: Iterable[Tensor], scale: float, learner: Any, forward: Any) -> None:
        """The samples' losses are those of the model's first update or, if it has none, of any other."""
        super().after_backward(parameters, scale, learner, forward)
        returned, self._losses_in_update = self._losses_in_update, {}
        if learner is None or self._has_model_losses:
            return
        self._has_model_losses = learner is self.task.learner
        by_start = {micro.start: _per_sample(returned.get(micro.start), micro.size) for micro in self._micros}
        if any(all_gather_object(None in by_start.values())):
            by_start = self._losses_by_own_passes(learner, forward or with_split(self.task.forward, "train"), returned)
        self._sample_losses = {start: losses for start, losses in by_start.items() if losses is not None}

    def result(self) -> dict[str, Any]:
        """Return the report as plain values. Every rank must call it."""
        self.stop_watching()
        samples = [sample for own in all_gather_object(list(self._samples())) for sample in own]
        samples.sort(key=lambda sample: -badness(sample["loss"]))
        output_max: dict[str, float] = {}
        for own in all_gather_object(self._output_max):
            for name, value in own.items():
                output_max[name] = max(output_max.get(name, 0.0), value, key=badness)

        names_by_module: dict[str, list[str]] = {name: [] for name in self._modules}
        for module_name, module in self._modules.items():
            names_by_module[module_name] += [name for name, _ in module.named_parameters(module_name, True, False)]
        modules = {name: self._row(names, output_max.get(name)) for name, names in names_by_module.items()}
        groups = {}
        for group, names in groups_of(list(self.parameters)).items():
            members = {group, *(name.rpartition(".")[0] for name in names if name != group)}
            largest = max((output_max[member] for member in members & output_max.keys()), key=badness, default=None)
            groups[group] = self._row(names, output_max.get(group, largest))
        return {
            "samples": samples,
            "modules": modules,
            "groups": groups,
            "is_per_micro_batch": any(all_gather_object(self._is_per_micro_batch)),
            **self._first_nonfinite(output_max),
        }

    def _row(self, names: list[str], output_max: float | None) -> dict[str, float | None]:
        return {
            "grad_norm": norm_of(names, self._gradients, self.parameters),
            "weight_norm": norm_of(names, self._weights, self.parameters),
            "output_max": output_max,
        }

    def _see_output(self, name: str, tensors: list[Tensor]) -> None:
        if self._is_in_step:
            largest = [tensor.abs().max().item() for tensor in tensors if tensor.is_floating_point() and tensor.numel()]
            if largest:
                self._output_max[name] = max([self._output_max.get(name, 0.0), *largest], key=badness)

    def _first_nonfinite(self, output_max: dict[str, float]) -> dict[str, str | None]:
        """Return where the first non-finite value arose, and in what. If nothing has come of it, it is not a fault."""
        has_bad_input, has_bad_loss = np.any(
            all_gather_object([self._has_nonfinite_input, self._has_nonfinite_loss]), 0
        )
        bad_gradients = {
            name.rpartition(".")[0] for name, square in self._gradients.items() if not math.isfinite(square)
        }
        bad_weights = [name.rpartition(".")[0] for name, square in self._weights.items() if not math.isfinite(square)]
        bad_outputs = [name for name, value in output_max.items() if not math.isfinite(value)]
        own_losses = list(chain.from_iterable(self._sample_losses.values()))
        has_bad_loss |= any(all_gather_object(not np.isfinite(own_losses).all()))

        module, kind = None, None
        if bad_weights:
            module, kind = bad_weights[0], "weights"
        elif has_bad_input and (has_bad_loss or bad_gradients):
            module, kind = "input", "input"
        elif bad_outputs and has_bad_loss:  # An attention mask or a masked logit may be infinite on purpose.
            module, kind = bad_outputs[0], "output"
        elif has_bad_loss:
            module, kind = "loss", "loss"
        elif bad_gradients:  # The backward pass goes through the modules in reverse.
            in_order = [*sorted(bad_gradients), *(name for name in output_max if name in bad_gradients)]
            module, kind = in_order[-1], "gradient"
        return {"first_nonfinite": module, "nonfinite_in": kind}

    def _samples(self) -> Iterator[dict[str, Any]]:
        for micro in self._micros:
            losses: list[Any] = self._sample_losses.get(micro.start) or [None] * micro.size
            for index, loss in zip(micro.indices.tolist(), losses, strict=True):
                sample = {"index": index if isinstance(index, int) else str(index), "loss": loss}
                if isinstance(self._dataset, Mixture):
                    source = int(np.searchsorted(self._dataset.cumulative_sizes, index, side="right"))
                    first_index = [0, *self._dataset.cumulative_sizes][source]
                    sample |= {"source": self._dataset.names[source], "source_index": index - first_index}
                elif isinstance(self._dataset, Subset):
                    sample["source_index"] = _index_outside_subsets(self._dataset, index)
                if world_size() > 1:
                    sample["rank"] = rank()
                yield sample

    def _losses_by_own_passes(self, learner: Any, forward: Any, returned: dict[int, Any]) -> dict[int, Any]:
        """Run `forward` on each sample alone. Where that is impossible, a sample gets the loss of its micro-batch."""
        by_start: dict[int, Any] = {}
        with self._as_before_the_step(learner):
            for micro in self._micros:
                try:
                    if getattr(learner.strategy, "forward_has_collectives", False):
                        raise ValueError("The loss depends on the other ranks' samples.")
                    rows = [rows_of(micro.data, micro.size, slice(row, row + 1)) for row in range(micro.size)]
                    by_start[micro.start] = [_mean_of(forward(copied(row))["loss"], 1) for row in rows]
                except Exception as error:  # One sample may be invalid input for the task, in any way.
                    log.debug("The samples cannot be given passes of their own: %r", error)
                    if micro.start in returned:
                        self._is_per_micro_batch = True
                        by_start[micro.start] = [_mean_of(returned[micro.start], micro.size)] * micro.size
        return by_start

    @contextmanager
    def _as_before_the_step(self, learner: Any) -> Iterator[None]:
        """The weights are still unchanged here. A bad sample may have spoiled the buffers, so those are put back."""
        stepper = stepper_of(self.task)
        snapshot = stepper.snapshot()
        with ExitStack() as stack:
            stack.callback(stepper.roll_back, snapshot)
            stack.enter_context(patched(self, "_is_in_step", False))
            with torch.no_grad():
                for buffer, before in self._buffers:
                    if buffer.shape == before.shape:
                        buffer.copy_(before)
            for module in self._modules.values():
                if isinstance(module, NOT_PER_SAMPLE):
                    stack.enter_context(patched(module, "training", False))
            if self.task.recipe.parallel.is_sharded:
                stack.enter_context(torch.no_grad())
                stack.enter_context(learner.strategy.evaluating())
            stack.enter_context(learner.autocast())
            yield


def badness(value: float | None) -> float:
    """Return a key by which a value that is not finite sorts above every number, and None below."""
    if value is None:
        return -math.inf
    return value if math.isfinite(value) else math.inf


def _index_outside_subsets(dataset: Any, index: int) -> int:
    """Return a sample's index in the dataset that was split, as by `random_split`."""
    while isinstance(dataset, Subset):
        index = int(dataset.indices[index])
        dataset = dataset.dataset
    return index


def _per_sample(loss: Any, samples: int) -> list[float] | None:
    """Return each sample's loss, or None unless `loss` has a row for each."""
    if isinstance(loss, Tensor) and loss.shape[:1] == (samples,):
        return loss.detach().float().reshape(samples, -1).mean(1).tolist()
    if loss is not None and samples == 1:
        return [_mean_of(loss, 1)]
    return None


def _mean_of(loss: Any, samples: int) -> float:
    mean = as_means({"loss": loss}, samples)["loss"]
    total, count = (float(each.detach()) if isinstance(each, Tensor) else each for each in (mean.total, mean.count))
    return total / count if count else 0.0


def _buffers_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    buffers = [buffer for module in modules for buffer in module.buffers(recurse=False)]
    return [buffer for buffer in buffers if not nn.parameter.is_lazy(buffer)]
