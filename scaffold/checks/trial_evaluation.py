"""A trial evaluation before the first step."""

import logging

import torch
from torch import nn

from scaffold.building.data import Data
from scaffold.errors import Mistake, comma_list
from scaffold.training import Learner, Task, evaluate
from scaffold.training.evaluation import (
    Evaluator,
    images_in,
    numbers_in,
    sets_of,
    snapshot_before_evaluation,
    undo_evaluation,
)
from scaffold.training.metrics import as_means

log = logging.getLogger(__name__)


def check_before_training(task: Task, data: Data, metric: str | None) -> None:
    """Evaluate one micro-batch, so that an empty split, a wrong picture or metric shows before the first step."""
    _check_embeddings_repeat(task)
    if any(batches.dataset is not None for batches in sets_of(data.val).values()):
        before = snapshot_before_evaluation(task)
        _try_evaluation(task, data, metric)
        undo_evaluation(before)


def _try_evaluation(task: Task, data: Data, metric: str | None) -> None:
    sets = sets_of(data.val)
    produced = []
    for prefix, batches in sets.items():
        evaluator = Evaluator(task, batches)
        first = evaluator.first()
        with task.evaluating():
            names = list(as_means(evaluator.forward(first), 1))
            _check_pictures(evaluator)
        produced += [f"val/{prefix}{name}" for name in names] + [f"train/{name}" for name in names]
    if metric is None or metric in produced or not sets:
        return
    # It may be one that `summarize` computes from the whole split.
    produced = list(dict.fromkeys([*produced, *numbers_in(evaluate(task, data.val) or {}, "val/")]))
    if metric not in produced:
        raise Mistake(f"monitor.metric={metric} is not produced by the task, which gives {comma_list(produced, 20)}.")


def _check_embeddings_repeat(task: Task) -> None:
    """On MPS an embedding's gradients are added in any order, and torch does not say so: pytorch issue 195404."""
    if task.recipe.device.type != "mps":
        return
    layers = [layer for learner in task.parts(Learner).values() for layer in learner.module.modules()]
    if not any(isinstance(layer, nn.Embedding) and layer.weight.requires_grad for layer in layers):
        return
    cause = "On MPS, an nn.Embedding's gradients differ from run to run"
    if task.recipe.exact:
        raise Mistake(f"{cause}, so determinism=exact cannot hold; use device=cpu.")
    if torch.are_deterministic_algorithms_enabled():
        log.warning("%s, so the bits will not repeat. Use device=cpu, or accept that with determinism=fast.", cause)


def _check_pictures(evaluator: Evaluator) -> None:
    try:
        pictures = evaluator.illustrate()
    except AttributeError as error:
        if error.obj is not evaluator.task and error.obj is not None:
            raise
        log.warning("`illustrate` fails before the first step, which is fine if a step sets what it lacks: %s", error)
        return
    images_in(pictures)
    numbers_in(pictures)
