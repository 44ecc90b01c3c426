"""Evaluates one micro-batch before training, so that a mistake in a metric or an image shows within seconds."""

from collections.abc import Iterator

from scaffold.base.findings import Finding
from scaffold.building.data import Data
from scaffold.checks.base import Check, Checks
from scaffold.checks.settings import MpsEmbeddingCheck
from scaffold.errors import comma_list
from scaffold.training import Task, evaluate
from scaffold.training.evaluation import Evaluator, sets_of
from scaffold.training.metrics import as_means
from scaffold.training.results import images_in, numbers_in
from scaffold.training.stepper import stepper_of


def check_before_training(task: Task, data: Data, metric: str | None) -> None:
    """Run the checks that need a new task and its data, but no step. `metric` is the monitored one."""
    Checks([MpsEmbeddingCheck(task), TrialEvaluation(task, data, metric)]).run("at_start")


class TrialEvaluation(Check):
    """Finds an empty validation set, a bad image, or a monitored metric that the task does not produce."""

    def __init__(self, task: Task, data: Data, metric: str | None) -> None:
        self.task = task
        self.data = data
        self.metric = metric

    def at_start(self) -> list[Finding]:
        if all(batches.dataset is None for batches in sets_of(self.data.val).values()):
            return []
        stepper = stepper_of(self.task)
        before = stepper.snapshot()
        findings = list(self._try_evaluation())
        stepper.roll_back(before)
        return findings

    def _try_evaluation(self) -> Iterator[Finding]:
        produced: list[str] = []
        for prefix, batches in sets_of(self.data.val).items():
            evaluator = Evaluator(self.task, batches)
            first = evaluator.first_micro_batch()
            with self.task.evaluating():
                names = list(as_means(evaluator.forward(first), 1))
                findings = _try_illustrating(evaluator)
            yield from findings
            produced += [f"val/{prefix}{name}" for name in names]
            produced += [f"train/{name}" for name in names]
        if self.metric is None or self.metric in produced:
            return
        # The metric may be one that `summarize` computes, which takes the whole dataset.
        produced += numbers_in(evaluate(self.task, self.data.val) or {}, "val/")
        if self.metric not in produced:
            shown = comma_list(dict.fromkeys(produced), 20)
            message = f"monitor.metric={self.metric} is not produced by the task, which gives {shown}."
            yield Finding("unknown_metric", message, stops_run=True)


def _try_illustrating(evaluator: Evaluator) -> list[Finding]:
    try:
        pictures = evaluator.illustrate()
    except AttributeError as error:
        if error.obj is not evaluator.task and error.obj is not None:
            raise
        message = f"`illustrate` fails before the first step, which is fine if a step sets what it lacks: {error}"
        return [Finding("illustrate_fails", message)]
    images_in(pictures)  # These two raise an error for a value that could not be logged.
    numbers_in(pictures)
    return []
