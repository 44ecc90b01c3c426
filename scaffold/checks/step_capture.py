"""Captures the tensors of one step in the order in which they arise, and compares two such captures."""

import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scaffold.checks.observer import Observer, tensors_in
from scaffold.distributed.collectives import full_tensor, is_main, rank
from scaffold.loading.reading import MicroBatch
from scaffold.state.hashing import hash_of
from scaffold.training import Batch, Task
from scaffold.training.metrics import as_means
from scaffold.training.norms import modules_by_name

# A tensor is hashed whole, but only some of its elements are kept, to measure a difference by.
MOST_ELEMENTS = 2**20
MOST_ELEMENTS_IN_ALL = 2**26
FEWEST_ELEMENTS = 2**12  # for each tensor, once those are used up
KINDS = ("weights", "batch", "output", "loss", "gradient", "update")


class Difference(NamedTuple):
    """The first value that differs between two versions of a step."""

    kind: str  # one of KINDS
    module: str | None
    size: float | None  # the largest absolute difference of an element, or None if the shapes differ
    scale: float | None  # the largest absolute value of an element


class StepCapture(Observer):
    """Create it before the step, and call `write` after it. Every rank must make the same calls."""

    def __init__(self, task: Task, batch: Batch) -> None:
        super().__init__(task)
        self._entries: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._elements_left = MOST_ELEMENTS_IN_ALL
        self._update = 0
        self._outside_passes = ("step", batch.start)
        self._place: tuple[Any, ...] = self._outside_passes  # what tells a pass from the step's other passes
        self._calls: Counter[Any] = Counter()
        self._modules = modules_by_name(task)
        self.watch(batch)
        self.watch_outputs(self._modules, self._see_output)
        self._add_weights("weights", (-2,))
        for micro in batch.micros:
            self._add("batch", None, (micro.start, micro.size), tensors_in(micro.data), order=(-1,))
            self._entries["batch", None, micro.start, micro.size]["hash"] = hash_of(micro.data)

    def before_forward(self, micro: MicroBatch, update: int) -> None:
        self._update = update
        self._place = (update, micro.start, micro.size, self._calls[update, micro.start])
        self._calls[update, micro.start] += 1  # An optimizer's closure repeats the passes.

    def after_forward(self, micro: MicroBatch, loss: Any) -> None:
        mean = as_means({"loss": loss}, micro.size)["loss"]
        count = torch.as_tensor(mean.count).clamp(min=1e-30)
        self._add("loss", None, self._place, [torch.as_tensor(mean.total) / count], order=(self._update, 1))
        self._place = self._outside_passes

    def see_gradients(self, gradients: dict[str, Tensor], scale: float) -> None:
        for number, (name, gradient) in enumerate(reversed(gradients.items())):  # as the backward pass goes
            whole = full_tensor(gradient).to_dense() / scale
            if is_main():
                self._add("gradient", name.rpartition(".")[0], (name,), [whole], order=(self._update, 2, number))

    def write(self, folder: Path) -> None:
        """Add the weights after the step, and write this rank's file."""
        self.stop_watching()
        self._add_weights("update", (math.inf,))
        torch.save(self._entries, folder / f"capture{rank()}.pt")

    def _see_output(self, name: str, tensors: list[Tensor]) -> None:
        place = (*self._place, self._calls[self._place, name])
        self._calls[self._place, name] += 1
        self._calls[self._place] += 1
        # Outside the passes, a step may run a model before an update, or recompute its activations within one.
        phase = 3 if self._place == self._outside_passes else 0
        self._add("output", name, place, tensors, order=(self._update, phase, self._calls[self._place]))

    def _add_weights(self, kind: str, order: tuple[float, ...]) -> None:
        for module_name, module in self._modules.items():
            buffers = dict(module.named_buffers(module_name, recurse=False))
            parameters = dict(module.named_parameters(module_name, recurse=False))
            for name, tensor in (parameters | buffers).items():
                for whole in map(full_tensor, tensors_in(tensor)):
                    if is_main():
                        self._add(kind, module_name, (name,), [whole], order=(*order, name in buffers))

    def _add(self, kind: str, module: str | None, place: Any, tensors: list[Tensor], order: Any) -> None:
        samples = []
        for tensor in tensors:
            most = max(min(MOST_ELEMENTS, self._elements_left), FEWEST_ELEMENTS)
            flat = tensor.detach().reshape(-1)
            stride = max(math.ceil(len(flat) / most), 1) | 1  # An odd stride does not keep landing on one column.
            samples.append(flat[::stride].to("cpu", copy=True))
            self._elements_left -= len(samples[-1])
        shapes = [tuple(tensor.shape) for tensor in tensors]
        hashed = hash_of([tensor.detach().contiguous() for tensor in tensors])
        self._entries[kind, module, *place] = {"order": order, "hash": hashed, "shapes": shapes, "samples": samples}


def first_difference(first: Path, second: Path) -> Difference | None:
    """Compare the captures in two folders. What only one has, such as a module that was renamed, is passed over."""
    ours, theirs = _read(first), _read(second)
    for key in sorted(ours, key=lambda key: ours[key]["order"]):
        if key in theirs and ours[key]["hash"] != theirs[key]["hash"]:
            return Difference(key[0], key[1], *_measure(ours[key], theirs[key]))
    return None


def _read(folder: Path) -> dict[tuple[Any, ...], dict[str, Any]]:
    entries: dict[tuple[Any, ...], dict[str, Any]] = {}
    for path in sorted(folder.glob("capture*.pt")):
        entries |= torch.load(path, weights_only=True)
    return entries


def _measure(ours: dict[str, Any], theirs: dict[str, Any]) -> tuple[float | None, float | None]:
    pairs = list(zip(ours["samples"], theirs["samples"], strict=False))
    if ours["shapes"] != theirs["shapes"] or any(first.shape != second.shape for first, second in pairs):
        return None, None
    size = scale = 0.0
    for first, second in pairs:
        if len(first):
            first, second = (torch.view_as_real(each) if each.is_complex() else each for each in (first, second))
            first, second = first.double(), second.double()
            is_same = (first == second) | (first.isnan() & second.isnan())
            size = max(size, (first - second).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0).max().item())
            scale = max(scale, first.abs().nan_to_num(0, 0).max().item())
    return size, scale
