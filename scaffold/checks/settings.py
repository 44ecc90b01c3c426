"""Checks of a new run's settings, and notes on what the library has decided for the user."""

import logging
from collections.abc import Iterable, Iterator

import torch
from omegaconf import DictConfig
from torch import nn

from scaffold.base.findings import Finding
from scaffold.base.patterns import is_within
from scaffold.building.data import Data
from scaffold.checks.base import Check
from scaffold.config.schedule_units import find_counts_without_unit
from scaffold.errors import Mistake, comma_list
from scaffold.training import Batch, Task
from scaffold.training.parts import Parts
from scaffold.training.stepper import stepper_of

log = logging.getLogger(__name__)


class ConfigCheck(Check):
    """Finds values of a new run that are valid, but do not do what they seem to."""

    def __init__(self, resolved: DictConfig, written: DictConfig, data: Data) -> None:
        self.config = resolved
        self.written = written
        self.data = data

    def at_start(self) -> Iterator[Finding]:
        yield from find_counts_without_unit(self.written, self.config.steps)
        yield from self._check_batch_size()
        self._warn_of_ema_lag()

    def _check_batch_size(self) -> Iterator[Finding]:
        if self.data.train.batch_sampler is not None:  # The data object may have made that from its `batch_size`.
            return
        size = self.config.batch.size
        for key in ("batch_size", "train_batch_size"):
            value = self.config.data.get(key)
            if value is not None and value != size:
                message = (
                    f"data.{key}={value} has no effect: a step has batch.size={size} samples. Set batch.size instead, "
                    f"and write data.{key}=${{batch.size}} if the data needs the number."
                )
                yield Finding("batch_size_ignored", message)

    def _warn_of_ema_lag(self) -> None:
        config = self.config
        is_quick_test = config.diagnose.eval_batches is not None
        if not config.ema or config.ema_warmup or not config.steps or is_quick_test:
            return
        initial_share = config.ema**config.steps
        if initial_share > 0.5:
            log.warning(
                "With ema=%s and ema_warmup=false, the evaluated average will still be %.0f%% the initial weights "
                "after all %d steps.",
                config.ema,
                100 * initial_share,
                config.steps,
            )


class MpsEmbeddingCheck(Check):
    """On MPS, an embedding's gradients are summed in any order, and torch does not warn: pytorch issue 195404."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def at_start(self) -> Iterable[Finding]:
        recipe = self.task.recipe
        if recipe.device.type != "mps" or not self._trains_an_embedding():
            return ()
        cause = "On MPS, an nn.Embedding's gradients differ from run to run"
        if recipe.exact:
            raise Mistake(f"{cause}, so determinism=exact cannot hold; use device=cpu.")
        if torch.are_deterministic_algorithms_enabled():
            log.warning(
                "%s, so the results will not repeat. Use device=cpu, or accept that with determinism=fast.", cause
            )
        return ()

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
        if self.task.recipe.exact and not batch.is_split:
            log.info("A step is one micro-batch, so this run is exact on one process only. For more, set batch.micro.")
        return ()

    def _note_seeded_rngs(self) -> None:
        names = list(self.data.train.source.seeded_rng_names())
        for name, _ in stepper_of(self.task).rngs.held:
            names.append(short_name(f"task{name}"))
        if names:
            shown = comma_list(dict.fromkeys(names), 4)
            log.info("%s is seeded for each micro-batch, from the run's seed and the config's other seed keys.", shown)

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
