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

from scaffold.base.imports import patched
from scaffold.distributed.collectives import all_gather_object
from scaffold.nested.tree import to_device
from scaffold.state.hashing import hash_of
from scaffold.state.walk import walk

log = logging.getLogger(__name__)
State = dict[str, Any]


class MetricsInEvaluation:
    """Every rank must make the same calls."""

    def __init__(self, task: Any) -> None:
        settle_metrics(task)
        self.task = task
        self.metrics, self.trackers = _torchmetrics_in(task)
        self.before = {name: _state_of(metric) for name, metric in self.metrics.items()}
        marks = _marks_of(self.metrics)
        own = [part for part in task.parts(nn.Module).values() if hasattr(part, "compute") and hasattr(part, "reset")]
        for metric in [*own, *self.metrics.values()]:
            if not any(metric is tracker for tracker in self.trackers):
                metric.reset()
        self.marks_after_reset = _marks_of(self.metrics)
        self.had_updates = self._changed_anywhere(marks)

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
        in_passes = self._changed_anywhere(self.marks_after_reset)
        others = {name: metric for name, metric in self.metrics.items() if name not in in_passes}
        with ExitStack() as stack:
            for name, metric in others.items():
                vars(metric).update(_copied(self.before[name]))
                if name not in self.had_updates or self._is_best_so_far(metric):
                    stack.enter_context(patched(metric, "distributed_available_fn", never))
            if module := sys.modules.get("torchmetrics.metric"):  # for a metric that is made in the block
                stack.enter_context(patched(module, "jit_distributed_available", never))
            for name in sorted(in_passes):
                stack.enter_context(_lists_joined(self.metrics[name]))
            for tracker in self.trackers:
                stack.enter_context(_new_entries_unsummed(tracker))
            marks = _marks_of(others)
            yield
        now = _marks_of(self.metrics)
        updated = {name for name in others if now[name] != marks[name] and not self._is_best_so_far(others[name])}
        for name in updated & self.had_updates:
            log.warning("`summarize` adds to %s, which holds the training steps' updates; use one for each.", name)
        vars(self.task)["_metrics_to_settle"] = [
            (metric, now[name], self.before[name] if name in self.had_updates else None)
            for name, metric in self.metrics.items()
            if name in in_passes | updated
        ]

    def _changed_anywhere(self, marks: dict[str, Any]) -> set[str]:
        own = {name for name, mark in _marks_of(self.metrics).items() if mark != marks[name]}
        return set().union(*all_gather_object(own))

    def _is_best_so_far(self, metric: Any) -> bool:
        """A LightningModule often gives each validation's score to a MaxMetric, which is never to be reset."""
        torchmetrics = sys.modules["torchmetrics"]
        is_extreme = isinstance(metric, torchmetrics.MaxMetric | torchmetrics.MinMetric)
        return is_extreme and not any(metric is part for part in self.task.parts().values())


def settle_metrics(task: Any) -> None:
    """Take out of each metric what the last evaluation has put in, unless the loop has reset or updated it since."""
    settling = vars(task).pop("_metrics_to_settle", ())
    # All are looked at first, since a wrapper's reset reaches the metric within it.
    for metric, _, before in [entry for entry in settling if _mark_of(entry[0]) == entry[1]]:
        if before is None:
            metric.reset()  # It may keep something, as FID can its real features.
        else:
            vars(metric).update(before)


def _torchmetrics_in(task: Any) -> tuple[dict[str, Any], list[Any]]:
    """The metrics by name, and the trackers. Those keep earlier evaluations, so what they hold is never reset."""
    torchmetrics = sys.modules.get("torchmetrics")
    if torchmetrics is None:
        return {}, []
    found = {node.name: node.value for node in walk(task, "task", stop_at=(Dataset,))}
    trackers = [value for value in found.values() if isinstance(value, torchmetrics.MetricTracker)]
    tracked = {id(module) for tracker in trackers for module in tracker.modules()}
    metrics = {name: value for name, value in found.items() if isinstance(value, torchmetrics.Metric)}
    return {name: metric for name, metric in metrics.items() if id(metric) not in tracked}, trackers


@contextmanager
def _lists_joined(metric: Any) -> Iterator[None]:
    """torchmetrics may gather a state that is a list item by item, which fails if the ranks have unequal numbers."""
    state = metric.metric_state
    lengths = [len(value) for value in state.values() if isinstance(value, list)]
    with ExitStack() as stack:
        if len(lengths) == len(state) and len(set(all_gather_object(tuple(lengths)))) > 1:
            by_rank = to_device(all_gather_object(to_device(state, "cpu")), metric.device)
            for key in state:
                stack.enter_context(patched(metric, key, [item for each in by_rank for item in each[key]]))
            stack.enter_context(patched(metric, "distributed_available_fn", never))
        yield


@contextmanager
def _new_entries_unsummed(tracker: Any) -> Iterator[None]:
    """An entry that is first updated in the block has all ranks' samples, so it is never summed over them."""

    def empty_entries() -> list[Any]:
        entries = [module for module in tracker.modules() if hasattr(module, "update_count")]
        by_rank = all_gather_object([entry.update_count for entry in entries])
        return [entry for entry, *counts in zip(entries, *by_rank, strict=True) if not any(counts)]

    usual = empty_entries()[0].distributed_available_fn  # That is the one which new entries are copied from.
    for entry in empty_entries():
        entry.distributed_available_fn = never
    yield
    for entry in empty_entries():
        entry.distributed_available_fn = usual


def _mark_of(metric: Any) -> tuple[int, str]:
    """It changes with each update. The count alone would not, where a collection hands a metric another's state."""
    return metric.update_count, hash_of(metric.metric_state)


def _marks_of(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: _mark_of(metric) for name, metric in metrics.items()}


def _state_of(metric: Any) -> State:
    return _copied({name: value for name, value in vars(metric).items() if name != "training"})


def _copied(state: State) -> State:
    """A reset replaces a metric's tensors, but clears its lists."""
    return {name: list(value) if type(value) is list else value for name, value in state.items()}


def never() -> bool:
    return False
