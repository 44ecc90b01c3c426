"""Makes the torchmetrics that a task holds count each evaluation's samples once, and nothing else.

An evaluation begins by resetting every metric. A metric that its forward passes do not update, such as one for the
training steps, gets its earlier state back before `summarize`. The others keep the evaluation's state, so that the loop
can read it, until the next step, evaluation or save calls `settle`.
"""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from scaffold.base.findings import Finding, report
from scaffold.base.imports import patched
from scaffold.distributed.collectives import all_gather_object
from scaffold.nested.tree import detach, to_device
from scaffold.state.hashing import hash_of
from scaffold.training.parts import Parts

Attributes = dict[str, Any]
Version = tuple[int, str]  # changes whenever a metric is updated or reset


class EvaluatedMetric(NamedTuple):
    """A metric that holds an evaluation's samples."""

    metric: Any
    version: Version  # at the end of the evaluation
    earlier_state: Attributes | None  # None if it had not been updated before the evaluation


class MetricsInEvaluation:
    """Manages a task's torchmetrics during one evaluation. Creating it resets them. All ranks make the same calls."""

    def __init__(self, parts: Parts, updates_before_training: dict[str, int] | None) -> None:
        self.parts = parts
        self.metrics, self.trackers = _separate_trackers(parts.metrics)
        # What a metric held before the first step belongs in each evaluation, as the real features of FID do.
        self.updated_by_steps = set()
        for name, metric in self.metrics.items():
            if updates_before_training is not None and metric.update_count > updates_before_training.get(name, 0):
                self.updated_by_steps.add(name)
        self.evaluated: list[EvaluatedMetric] = []  # filled by `summarizing`
        self.earlier_states = {name: _attributes_of(metric) for name, metric in self.metrics.items()}
        versions = _versions_of(self.metrics)
        self._reset_all()
        self.versions_after_reset = _versions_of(self.metrics)
        self.had_updates = self._changed_on_any_rank(versions)

    @contextmanager
    def updates_discarded(self) -> Iterator[None]:
        """Undo the block's updates. This is for a forward pass that a rank runs only to join in a collective."""
        states = [copy.deepcopy(metric.metric_state) for metric in self.metrics.values()]
        yield
        for metric, state in zip(self.metrics.values(), states, strict=True):
            vars(metric).update(state)

    @contextmanager
    def summarizing(self) -> Iterator[None]:
        """Wrap the task's `summarize`.

        Every rank has all the outputs there, so a metric that is first updated in the block must not be summed over the
        ranks, as torchmetrics would do.
        """
        updated_in_forward = self._changed_on_any_rank(self.versions_after_reset)
        others = {name: metric for name, metric in self.metrics.items() if name not in updated_in_forward}
        with ExitStack() as stack:
            for name, metric in others.items():
                vars(metric).update(_copied(self.earlier_states[name]))
                vars(metric).update(copy.deepcopy(detach(metric.metric_state)))  # An update may work in place.
                if name not in self.had_updates or self._is_best_so_far(metric):
                    stack.enter_context(patched(metric, "distributed_available_fn", never))
            module = sys.modules.get("torchmetrics.metric")
            if module is not None:  # This covers a metric that is created in the block.
                stack.enter_context(patched(module, "jit_distributed_available", never))
            for name in sorted(updated_in_forward):
                stack.enter_context(_list_states_joined(self.metrics[name]))
            for tracker in self.trackers:
                stack.enter_context(_new_entries_not_synced(tracker))
            versions_before = _versions_of(others)
            yield

        for name, metric in self.metrics.items():
            version = _version_of(metric)
            if name in others:
                if version == versions_before[name] or self._is_best_so_far(metric):
                    continue
                if name in self.updated_by_steps:
                    message = f"`summarize` adds to {name}, which holds the training steps' samples. Use one for each."
                    report(Finding("shared_metric", message))
            earlier_state = self.earlier_states[name] if name in self.had_updates else None
            self.evaluated.append(EvaluatedMetric(metric, version, earlier_state))

    def _reset_all(self) -> None:
        """Reset the torchmetrics, and any module of the task that looks like one, such as a MetricCollection."""
        tracker_ids = set(map(id, self.trackers))
        for module in self.parts.modules.values():
            if hasattr(module, "compute") and hasattr(module, "reset") and id(module) not in tracker_ids:
                module.reset()  # type: ignore[operator]
        for metric in self.metrics.values():
            metric.reset()

    def _changed_on_any_rank(self, versions: dict[str, Version]) -> set[str]:
        changed = {name for name, metric in self.metrics.items() if _version_of(metric) != versions[name]}
        return set().union(*all_gather_object(changed))

    def _is_best_so_far(self, metric: Any) -> bool:
        """A LightningModule often gives each validation's result to a MaxMetric, which must never be reset."""
        torchmetrics = sys.modules["torchmetrics"]
        if not isinstance(metric, torchmetrics.MaxMetric | torchmetrics.MinMetric):
            return False
        is_inside_a_module = all(metric is not part for part in self.parts.by_name.values())
        return is_inside_a_module


def settle(evaluated: list[EvaluatedMetric]) -> None:
    """Take an evaluation's samples out of each metric, unless the loop has reset or updated that metric since."""
    # All are compared before any is reset, because resetting a wrapper also resets the metric inside it.
    untouched = [entry for entry in evaluated if _version_of(entry.metric) == entry.version]
    for entry in untouched:
        if entry.earlier_state is None:
            entry.metric.reset()  # A reset may keep something on purpose, as FID can keep its real features.
        else:
            vars(entry.metric).update(entry.earlier_state)


def never() -> bool:
    """Return False. Checkpoints may refer to this function by name, as a metric's `distributed_available_fn`."""
    return False


def _separate_trackers(found: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Return the metrics by name, and the MetricTrackers. A tracker keeps earlier evaluations, so it is never reset."""
    if not found:
        return {}, []
    tracker_class = sys.modules["torchmetrics"].MetricTracker
    trackers = [value for value in found.values() if isinstance(value, tracker_class)]
    tracked_ids: set[int] = set()
    for tracker in trackers:
        tracked_ids.update(map(id, tracker.modules()))
    metrics = {name: metric for name, metric in found.items() if id(metric) not in tracked_ids}
    return metrics, trackers


@contextmanager
def _list_states_joined(metric: Any) -> Iterator[None]:
    """Gather a metric's list states here. torchmetrics may do so item by item, which fails if their lengths differ."""
    state = metric.metric_state
    with ExitStack() as stack:
        if all(isinstance(value, list) for value in state.values()):
            lengths = tuple(map(len, state.values()))
            if len(set(all_gather_object(lengths))) > 1:
                states = to_device(all_gather_object(to_device(state, "cpu")), metric.device)
                for key in state:
                    joined = []
                    for rank_state in states:
                        joined += rank_state[key]
                    stack.enter_context(patched(metric, key, joined))
                stack.enter_context(patched(metric, "distributed_available_fn", never))
        yield


@contextmanager
def _new_entries_not_synced(tracker: Any) -> Iterator[None]:
    """A tracker's entry that is first updated in the block has all ranks' samples, so it must never be summed."""
    template = _empty_entries(tracker)[0]  # The tracker copies new entries from this one.
    usual_function = template.distributed_available_fn
    for entry in _empty_entries(tracker):
        entry.distributed_available_fn = never
    yield
    for entry in _empty_entries(tracker):
        entry.distributed_available_fn = usual_function


def _empty_entries(tracker: Any) -> list[Any]:
    """Return the metrics within a tracker that no rank has updated."""
    entries = [module for module in tracker.modules() if hasattr(module, "update_count")]
    counts_by_rank = all_gather_object([entry.update_count for entry in entries])
    empty = []
    for index, entry in enumerate(entries):
        if not any(counts[index] for counts in counts_by_rank):
            empty.append(entry)
    return empty


def _version_of(metric: Any) -> Version:
    """The count of updates is not enough, because a MetricCollection may hand one metric the state of another."""
    return metric.update_count, hash_of(metric.metric_state)


def _versions_of(metrics: dict[str, Any]) -> dict[str, Version]:
    return {name: _version_of(metric) for name, metric in metrics.items()}


def _attributes_of(metric: Any) -> Attributes:
    attributes = _copied(vars(metric))
    attributes.pop("training", None)
    return attributes


def _copied(attributes: Attributes) -> Attributes:
    """Copy the lists too. A reset replaces a metric's tensors, but clears its lists in place."""
    copied = dict(attributes)
    for name, value in attributes.items():
        if type(value) is list:
            copied[name] = list(value)
    return copied
