"""Evaluates one micro-batch before training, so that a mistake in a metric or an image shows within seconds."""

import logging
import warnings
from collections.abc import Iterator

import torch

from scaffold.base.findings import Finding, Refusal
from scaffold.base.imports import patched
from scaffold.building.data import Data
from scaffold.checks.base import Check, Checks
from scaffold.checks.settings import MpsEmbeddingCheck
from scaffold.distributed.collectives import all_gather_object, is_main
from scaffold.errors import Mistake, comma_list, one_line
from scaffold.training import EvalBatches, Task, evaluate
from scaffold.training.evaluation import Evaluator, outline_if_needed, sets_of
from scaffold.training.metrics import as_means
from scaffold.training.results import images_in, numbers_in
from scaffold.training.stepper import stepper_of

log = logging.getLogger(__name__)


def check_before_training(task: Task, data: Data, metric: str | None) -> None:
    """Run the checks that need a new task and its data, but no step. `metric` is the monitored one."""
    Checks([MpsEmbeddingCheck(task), TrialEvaluation(task, data, metric)]).run("at_start")


class TrialEvaluation(Check):
    """Finds an empty validation set, a bad image, a monitored metric that the task does not produce, and the like.

    Set `tries_test` if the script will evaluate the test split. One that only predicts on it may have no labels.
    """

    def __init__(self, task: Task, data: Data, metric: str | None, tries_test: bool = False) -> None:
        self.tries_test = tries_test
        self.task = task
        self.data = data
        self.metric = metric

    def at_start(self) -> list[Finding]:
        has_validation = any(batches.dataset is not None for batches in sets_of(self.data.val).values())
        test_sets = list(sets_of(self.data.test).values()) if self.tries_test else []
        if not has_validation and not test_sets:
            return []
        stepper = stepper_of(self.task)
        before = stepper.snapshot()
        if has_validation:
            self._try_validation()
        findings = [finding for batches in test_sets for finding in self._try_test(batches)]
        stepper.roll_back(before)
        return findings

    def _try_validation(self) -> None:
        produced: list[str] = []
        for prefix, batches in sets_of(self.data.val).items():
            evaluator = Evaluator(self.task, batches)
            first = evaluator.first_micro_batch()
            with self.task.evaluating():
                values_before = outline_if_needed(evaluator.parts)
                names = list(as_means(evaluator.forward(first), 1))
                collects_on_task = outline_if_needed(evaluator.parts) != values_before
                _try_illustrating(evaluator)
            if any(all_gather_object(collects_on_task)):
                self._try_uneven_evaluation(batches)
            produced += [f"val/{prefix}{name}" for name in names]
            produced += [f"train/{name}" for name in names]
        if self.metric is None or self.metric in produced:
            return
        # The metric may be one that `summarize` computes, which takes the whole dataset.
        produced += numbers_in(evaluate(self.task, self.data.val) or {}, "val/")
        if self.metric not in produced:
            shown = comma_list(dict.fromkeys(produced), 20)
            raise Mistake(f"monitor.metric={self.metric} is not produced by the task, which gives {shown}.")

    def _try_uneven_evaluation(self, batches: EvalBatches) -> None:
        """Evaluate a few micro-batches, more on rank 0, so that a `summarize` that sees one rank's samples is found."""
        if batches.lists:  # A batch sampler's outputs can be put in order only if they are complete.
            return
        try:
            # The warnings of a metric that has seen so few samples would only mislead.
            with patched(batches, "limit", 2 if is_main() else 1), warnings.catch_warnings(action="ignore"):
                evaluate(self.task, batches)
        except Refusal:
            raise
        except Exception as error:  # A metric may be undefined on so few samples.
            log.debug("`summarize` could not be tried on a part of %s: %r", batches.name, error)

    def _try_test(self, batches: EvalBatches) -> Iterator[Finding]:
        evaluator = Evaluator(self.task, batches)
        try:
            if batches.first is not None:
                with self.task.evaluating():
                    as_means(evaluator.forward(evaluator.first_micro_batch()), 1)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            yield Finding(
                "test_fails",
                f"{batches.name} could not be evaluated after training: its first batch gives {type(error).__name__}: "
                f"{one_line(error).rstrip('.')}. If it has no labels, give that dataset another name than `test`.",
            )
        finally:
            batches.close()


def _try_illustrating(evaluator: Evaluator) -> None:
    try:
        pictures = evaluator.illustrate()
    except AttributeError as error:
        if error.obj is not evaluator.task and error.obj is not None:
            raise
        log.info("`illustrate` fails before the first step, which is fine if a step sets what it lacks: %s", error)
        return
    images_in(pictures)  # These two raise an error for a value that could not be logged.
    numbers_in(pictures)
