"""Scoring a split, and telling the numbers in the results from the images and text."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from scaffold.distributed.collectives import all_gather_object, all_reduce_max
from scaffold.loading.eval_batches import EvalBatches
from scaffold.loading.loader import MicroBatch
from scaffold.nested import gather, to_device, to_numpy
from scaffold.training.metrics import OUTPUTS, RunningMeans, as_means
from scaffold.training.task import Task, generators_of


def evaluate(task: Task, batches: EvalBatches, stop: Callable[[], bool] = lambda: False) -> dict[str, Any] | None:
    """The task's numbers, images and text, or None if `stop` cut it short. Every rank must call it."""
    _reset_torchmetrics(task)
    if batches.first is None:
        return {}
    device = task.recipe.device
    means = RunningMeans()
    outputs: dict[int, Any] = {}  # by the place of their micro-batch in the split
    with task.evaluating():
        micros = iter(batches)
        while True:  # The ranks keep in step, so that they can stop together.
            micro = next(micros, None)
            any_rank_has_more, any_rank_stopped = all_reduce_max(micro is not None, stop())
            if any_rank_stopped:
                return None
            if not any_rank_has_more:
                break
            if micro is not None:
                values = eval_forward(task, batches, micro)
                means.add(as_means(values, micro.size), micro.start)
                if OUTPUTS in values:
                    outputs[micro.start] = to_device(values[OUTPUTS], "cpu")
            elif task.recipe.parallel.sharded:  # The other ranks' forward needs this rank's part of the weights.
                eval_forward(task, batches, batches.move(batches.first))
        all_outputs = _gather_in_order(outputs, device)
        generators_of(task).reseed(batches.seed, "illustrate", device=device)
        pictures = task.illustrate(batches.move(batches.first).data)
        with torch.autocast(device.type, enabled=False):
            summary = task.summarize(all_outputs)
    return {**means.flush(), **summary, **pictures}


def eval_forward(task: Task, batches: EvalBatches, micro: MicroBatch) -> Mapping[str, Any]:
    """Call `task.forward`, with random draws that are the same in every evaluation."""
    generators_of(task).reseed(batches.seed, "eval", micro.start, device=task.recipe.device)
    return task.forward(micro.data)


def numbers_in(results: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """An evaluation's numbers, as opposed to its text and images. A vector or table gives one for each cell."""
    numbers: dict[str, float] = {}
    for name, value in results.items():
        if is_media(value):
            continue
        for index, cell in np.ndenumerate(to_numpy(value)):
            numbers["/".join([prefix + name, *map(str, index)])] = float(cell)
    return numbers


def is_media(result: Any) -> bool:
    """Whether a result is text or an image. A table of integers wider than uint8, such as counts, is not."""
    if isinstance(result, torch.Tensor | np.ndarray) and result.ndim >= 2:
        return "uint8" in str(result.dtype) or "int" not in str(result.dtype)
    return isinstance(result, str)


def _reset_torchmetrics(task: Task) -> None:
    for module in task.parts(torch.nn.Module).values():
        if hasattr(module, "compute") and hasattr(module, "reset"):
            module.reset()


def _gather_in_order(outputs: dict[int, Any], device: torch.device) -> Any:
    """Join every rank's outputs in the order of the split; None if there are none."""
    by_start: dict[int, Any] = {}
    for rank_outputs in all_gather_object(outputs):
        by_start |= rank_outputs
    if not by_start:
        return None
    return gather([by_start[start] for start in sorted(by_start)], device)
