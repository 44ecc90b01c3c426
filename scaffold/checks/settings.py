"""Checks of a new run's settings, and notes on what the library has decided for the user."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn

from scaffold.base.findings import Finding
from scaffold.base.formats import flatten
from scaffold.base.patterns import is_within
from scaffold.building.data import Data
from scaffold.checks.base import Check
from scaffold.distributed.collectives import world_size
from scaffold.errors import comma_list
from scaffold.training import Batch, Task
from scaffold.training.parts import Parts
from scaffold.training.stepper import stepper_of

log = logging.getLogger(__name__)


class ConfigCheck(Check):
    """Finds values that are valid, but do not do what they seem to in a run of this length."""

    def __init__(self, resolved: DictConfig, written: dict[str, Any]) -> None:
        self.config = resolved
        self.written = written

    def at_start(self) -> Iterator[Finding]:
        yield from self._check_schedule_unit()
        yield from self._check_ema_lag()

    def _check_schedule_unit(self) -> Iterator[Finding]:
        sections = {name: self.written[name] for name in ("task", "model", "optimizer", "schedule")}
        arguments = flatten(sections)
        if self.config.steps == self.config.epochs:
            return
        if any("per_epoch" in key for key in arguments):  # OneCycleLR can take `epochs` with `steps_per_epoch`.
            return
        keys = [key for key, text in arguments.items() if key.startswith("schedule.") and text == "${epochs}"]
        if keys:
            message = f"{comma_list(keys)} is the number of epochs, but a schedule counts steps; write ${{steps}}."
            yield Finding("schedule_in_epochs", message)

    def _check_ema_lag(self) -> Iterator[Finding]:
        config = self.config
        is_quick_test = config.diagnose.eval_batches is not None
        if not config.ema or config.ema_warmup or not config.steps or is_quick_test:
            return
        initial_share = config.ema**config.steps
        if initial_share > 0.5:
            yield Finding(
                "ema_lags",
                f"With ema={config.ema}, the evaluated average will still be {initial_share:.0%} the initial weights "
                f"after all {config.steps} steps. Set ema_warmup=true, or a lower ema.",
            )


class MpsEmbeddingCheck(Check):
    """On MPS, an embedding's gradients are summed in any order, and torch does not warn: pytorch issue 195404."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def at_start(self) -> Iterator[Finding]:
        recipe = self.task.recipe
        if recipe.device.type != "mps" or not self._trains_an_embedding():
            return
        cause = "On MPS, an nn.Embedding's gradients differ from run to run"
        if recipe.exact:
            message = f"{cause}, so determinism=exact cannot hold; use device=cpu."
            yield Finding("mps_embedding", message, stops_run=True)
        elif torch.are_deterministic_algorithms_enabled():
            message = f"{cause}, so the results will not repeat. Use device=cpu, or accept that with determinism=fast."
            yield Finding("mps_embedding", message)

    def _trains_an_embedding(self) -> bool:
        for learner in Parts.of(self.task).learners.values():
            for layer in learner.module.modules():
                if isinstance(layer, nn.Embedding) and layer.weight.requires_grad:
                    return True
        return False


class StartupNotes(Check):
    """Logs, before step 1, where the library behaves differently from a plain loop by design."""

    def __init__(self, task: Task, data: Data) -> None:
        self.task = task
        self.data = data

    def before_first_step(self, batch: Batch) -> Iterable[Finding]:
        parts = Parts.of(self.task)
        self._note_seeded_rngs()
        descriptions = [learner.rates.describe() for learner in parts.learners.values()]
        for description in dict.fromkeys(descriptions):
            if description:
                log.info("%s", description)
        self._note_layers_in_eval_mode(parts)
        if world_size() > 1 and type(self.task).train_step is not Task.train_step:
            log.info(
                "In `train_step`, before its first update, all ranks get the same random numbers. To give each rank "
                'its own, begin it with: batch.generators.reseed(batch.seed, "own", batch.step, rank())'
            )
        return ()

    def _note_seeded_rngs(self) -> None:
        names = list(self.data.train.source.seeded_rng_names())
        for name, _ in stepper_of(self.task).rngs.held:
            names.append(short_name(f"task{name}"))
        if names:
            shown = comma_list(dict.fromkeys(names), 4)
            log.info("%s is seeded from the run's seed and the step, so a seed of its own has no effect.", shown)

    def _note_layers_in_eval_mode(self, parts: Parts) -> None:
        trained_ids = {id(learner.module) for learner in parts.learners.values()}
        outermost: list[str] = []
        for module_name, module in parts.modules.items():
            if id(module) not in trained_ids:
                continue
            for name, layer in module.named_modules(prefix=module_name):
                if not layer.training and not is_within(name, outermost):
                    outermost.append(name)
        if outermost:
            shown = comma_list(outermost, 4)
            log.info("%s stays in eval mode, as it was built. Call its `train()` to change that.", shown)


def short_name(path: str) -> str:
    """Shorten `task.model.head` to `model.head`, as users think of it."""
    return path.replace("task.model.", "model.", 1)
