"""Checks that the config's settings still hold if the user calls `backward` and `optimizer.step()` themselves."""

import inspect
import logging

import torch

from scaffold.base.findings import Finding, report
from scaffold.distributed.collectives import world_size
from scaffold.errors import Mistake
from scaffold.training.recipe import Recipe
from scaffold.training.updater import Updater

log = logging.getLogger(__name__)


def check_manual_step(recipe: Recipe, updaters: list[Updater], has_used_autocast: bool) -> None:
    """Report each setting that has no effect. Call it from within the user's first `optimizer.step()`."""
    if len(updaters) > 1:
        raise Mistake("`learner.optimizer` is only the first of several optimizers; use `learner.update` instead.")
    bypassed = []
    if recipe.precision == "fp16" and not _is_called_by_scaler():
        bypassed.append("the loss scaling of precision=fp16, without which small gradients are 0")
    # A scaler leaves it to a fused optimizer to unscale the gradients, which is too late for clipping.
    if recipe.clip_norm is not None and getattr(updaters[0].optimizer, "grad_scale", None) is not None:
        bypassed.append("clip_norm, unless you call `scaler.unscale_(optimizer)` first")
    if recipe.skip_nonfinite:
        bypassed.append("on_nonfinite=skip")
    if recipe.exact and world_size() > 1:
        bypassed.append("the promise of determinism=exact across numbers of processes")
    if bypassed:
        message = f"Calling optimizer.step() yourself disables {'; '.join(bypassed)}. Use learner.update() instead."
        report(Finding("manual_step", message))
    if recipe.precision != "fp32" and not has_used_autocast:
        log.info("precision=%s applies only to the lines within `with learner.autocast():`.", recipe.precision)


def _is_called_by_scaler() -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is torch.amp.GradScaler.step.__code__:
            return True
        frame = frame.f_back
    return False
