"""torchmetrics, wherever a task holds them: each evaluation has them to itself, and then gives them back.

An evaluation begins with every metric reset. One that its passes do not update gets its state back before `summarize`,
as a metric of the training steps must. Any other keeps the evaluation's state for the loop to read, until the next
step, evaluation or save settles it.
"""

import copy
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from scaffold.distributed.collectives import all_gather_object
from scaffold.imports import replaced
from scaffold.nested.reachable import reachable

log = logging.getLogger(__name__)
State = dict[str, Any]


class MetricsInEvaluation:
    """Every rank must make the same calls."""

    def __init__(self, task: Any) -> None:
        settle_metrics(task)
        self.task = task
        self.metrics = _torchmetrics_in(task)
        self.before = {name: _state_of(metric) for name, metric in self.metrics.items()}
        self.had_updates = self._updated_anywhere()
        own = [part for part in task.parts(nn.Module).values() if hasattr(part, "compute") and hasattr(part, "reset")]
        for metric in [*own, *self.metrics.values()]:
            metric.reset()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """For a pass that a rank makes only to join in a collective."""
        states = [copy.deepcopy(metric.metric_state) for metric in self.metrics.values()]
        yield
        for metric, state in zip(self.metrics.values(), states, strict=True):
            vars(metric).update(state)

    @contextmanager
    def summarizing(self) -> Iterator[None]:
        """Every rank has all outputs there, so a metric that is first updated in the block is not summed over them."""
        in_passes = self._updated_anywhere()
        others = {name: metric for name, metric in self.metrics.items() if name not in in_passes}
        counts = {}
        with ExitStack() as stack:
            for name, metric in others.items():
                vars(metric).update(_copied(self.before[name]))
                counts[name] = metric.update_count
                if name not in self.had_updates or self._is_best_so_far(metric):
                    stack.enter_context(replaced(metric, "distributed_available_fn", _is_never))
            if module := sys.modules.get("torchmetrics.metric"):  # for a metric that is made in the block
                stack.enter_context(replaced(module, "jit_distributed_available", _is_never))
            yield
        updated = {name for name in others if others[name].update_count > counts[name]}
        updated = {name for name in updated if not self._is_best_so_far(others[name])}
        for name in updated & self.had_updates:
            log.warning("`summarize` adds to %s, which holds the training steps' updates; use one for each.", name)
        vars(self.task)["_metrics_to_settle"] = [
            (metric, metric.update_count, self.before[name] if name in self.had_updates else None)
            for name, metric in self.metrics.items()
            if name in in_passes | updated
        ]

    def _updated_anywhere(self) -> set[str]:
        own = {name for name, metric in self.metrics.items() if metric.update_count}
        return set().union(*all_gather_object(own))

    def _is_best_so_far(self, metric: Any) -> bool:
        """A LightningModule often gives each validation's score to a MaxMetric, which is never to be reset."""
        torchmetrics = sys.modules["torchmetrics"]
        is_extreme = isinstance(metric, torchmetrics.MaxMetric | torchmetrics.MinMetric)
        return is_extreme and not any(metric is part for part in self.task.parts().values())


def settle_metrics(task: Any) -> None:
    """Take out of each metric what the last evaluation has put in, unless the loop has reset or updated it since."""
    for metric, count, before in vars(task).pop("_metrics_to_settle", ()):
        if metric.update_count == count and before is None:
            metric.reset()  # It may keep something, as FID can its real features.
        elif metric.update_count == count:
            vars(metric).update(before)


def _torchmetrics_in(task: Any) -> dict[str, Any]:
    torchmetrics = sys.modules.get("torchmetrics")
    if torchmetrics is None:
        return {}
    found = reachable(task, "task", stop_at=(Dataset, torchmetrics.MetricTracker))  # A tracker keeps earlier epochs.
    return {name: value for name, value in found if isinstance(value, torchmetrics.Metric)}


def _state_of(metric: Any) -> State:
    return _copied({name: value for name, value in vars(metric).items() if name != "training"})


def _copied(state: State) -> State:
    """A reset replaces a metric's tensors, but clears its lists."""
    return {name: list(value) if type(value) is list else value for name, value in state.items()}


def _is_never() -> bool:
    return False
