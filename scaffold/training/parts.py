"""The inventory of a task: the modules, learners, metrics and other stateful objects that it holds."""

import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from scaffold.state.objects import Kind
from scaffold.state.walk import Node, sample_of, walk
from scaffold.training.learner import Learner

PART = nn.Module | Learner | Optimizer
MAX_ITEMS = 1000  # A longer container, such as a replay buffer, is judged by its first items.
MIN_BUFFER_ITEMS = 10  # A shorter container is searched item by item, since it often mixes kinds of things.


@dataclass(frozen=True)
class Parts:
    """What a task holds at one moment. Each key is a path from the task, such as `critic.net` or `heads.0`."""

    task: Any
    modules: dict[str, nn.Module]  # only the outermost ones, and not their submodules
    learners: dict[str, Learner]
    optimizers: dict[str, Optimizer]  # the user's own, which belong to no learner

    @classmethod
    def of(cls, task: Any) -> Self:
        """Take the inventory. It looks inside any object that the task holds, except datasets and handles."""
        modules: dict[str, nn.Module] = {}
        learners: dict[str, Learner] = {}
        optimizers: dict[str, Optimizer] = {}

        def may_hold_parts(node: Node) -> bool:
            if node.value is task:
                return True
            return node.kind is Kind.HOLDER and not isinstance(node.value, PART) and not _is_buffer(node.value)

        for node in walk(task, enter=may_hold_parts, follow_globals=False, follow_sets=True, max_items=MAX_ITEMS):
            if node.value is task:
                continue
            if isinstance(node.value, nn.Module):
                modules[node.name[1:]] = node.value
            elif isinstance(node.value, Learner):
                learners[node.name[1:]] = node.value
            elif isinstance(node.value, Optimizer):
                optimizers[node.name[1:]] = node.value
        modules |= _modules_held_only_by_learners(modules | learners)
        return cls(task, modules, learners, optimizers)

    @cached_property
    def by_name(self) -> dict[str, Any]:
        """The objects whose `state_dict` a checkpoint stores under a key of their own."""
        return parts_by_name(self.task)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The torchmetrics objects. They are found only on request, since that means looking inside the modules."""
        torchmetrics = sys.modules.get("torchmetrics")
        if torchmetrics is None:
            return {}
        found = {}

        def may_hold_metrics(node: Node) -> bool:
            return node.kind is not Kind.HANDLE and not _is_buffer(node.value)

        for node in walk(self.task, "task", stop_at=(Dataset,), enter=may_hold_metrics):
            if isinstance(node.value, torchmetrics.Metric | torchmetrics.MetricTracker):
                found[node.name] = node.value
        return found


def parts_by_name(task: Any) -> dict[str, Any]:
    """Return the task's attributes that have a `state_dict`, also those in dicts, lists and tuples.

    The keys are the keys of `Task.state_dict`, so stored checkpoints depend on them. An object inside any other kind of
    holder is saved as a part of that holder, by `state/changes.py`.
    """
    parts = dict(_stateful_items(vars(task), "", ()))
    return parts | _modules_held_only_by_learners(parts)


def of_type(parts: dict[str, Any], cls: Any) -> dict[str, Any]:
    """Return the entries whose values are instances of `cls`."""
    return {name: part for name, part in parts.items() if isinstance(part, cls)}


def _is_buffer(value: Any) -> bool:
    """Return whether a value is a container that holds only data, as far as a sample of its contents shows."""
    if type(value) not in (list, tuple, dict, deque) or len(value) < MIN_BUFFER_ITEMS:
        return False
    return not any(isinstance(each, PART) or callable(each) for each in sample_of(value, MAX_ITEMS))


def _modules_held_only_by_learners(parts: dict[str, Any]) -> dict[str, nn.Module]:
    held: set[nn.Module] = set()
    for module in of_type(parts, nn.Module).values():
        held.update(module.modules())
    found = {}
    for name, learner in of_type(parts, Learner).items():
        if learner.module not in held:
            found[f"{name}.module"] = learner.module
    return found


def _stateful_items(container: Any, prefix: str, enclosing_ids: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    found_any = False
    for key, value in items:
        if hasattr(value, "state_dict"):
            found_any = True
            yield f"{prefix}{key}", value
        elif isinstance(value, dict | list | tuple) and id(value) not in enclosing_ids:
            for entry in _stateful_items(value, f"{prefix}{key}.", (*enclosing_ids, id(value))):
                found_any = True
                yield entry
        if not found_any and len(container) > MAX_ITEMS:
            return
