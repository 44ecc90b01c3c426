"""Logs the norms of the gradients and the weights by module, at the steps that `every.norms` gives."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from scaffold.base.findings import Finding
from scaffold.checks.observer import Observer
from scaffold.runs.metric_log import MetricLog
from scaffold.training import Batch, Step, Task
from scaffold.training.norms import Squares, groups_of, norm_of, squared_norms


class NormLog(Observer):
    """The gradients are those before clipping, and the weights those after the update."""

    def __init__(self, task: Task, metrics: MetricLog, every: Any, last_step: int) -> None:
        super().__init__(task)
        self._metrics = metrics
        self._every = every
        self._last_step = last_step
        self._gradients: Squares = {}

    def before_step(self, batch: Batch) -> Iterable[Finding]:
        if Step(batch.step).due(self._every) or batch.step == self._last_step:
            self._gradients = {}
            self.watch(batch)
        return ()

    def see_gradients(self, gradients: dict[str, Tensor], scale: float) -> None:
        self._gradients |= squared_norms(gradients, scale)

    def after_step(self, batch: Batch, values: Mapping[str, Any]) -> Iterable[Finding]:
        if self not in batch.record.observers:
            return ()
        self.stop_watching()
        weights = squared_norms(self.parameters)
        norms = {}
        for group, names in groups_of(list(self.parameters)).items():
            norms[f"grad_norm/{group}"] = norm_of(names, self._gradients, self.parameters)
            norms[f"weight_norm/{group}"] = norm_of(names, weights, self.parameters)
        known = {name: norm for name, norm in norms.items() if norm is not None}
        self._metrics.writers.write_scalar_dict(known, batch.step)
        return ()
