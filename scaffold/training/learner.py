"""How one module is updated: gradients, clipping, optimizer and schedule."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from scaffold.distributed import is_main, reduce_scalars
from scaffold.distributed.collectives import all_reduce_max
from scaffold.distributed.layout import full_tensor
from scaffold.distributed.sharded import OnDemandGatherer
from scaffold.errors import Failure, Mistake, listed
from scaffold.loading.batches import Batch
from scaffold.torch_adapter import refresh_fsdp_dtypes
from scaffold.training.backward import Backward, Forward, autocast
from scaffold.training.metrics import SKIPPED_UPDATES, Mean
from scaffold.training.optimizers import Updater, make_updaters
from scaffold.training.rates import Rates
from scaffold.training.recipe import Recipe

log = logging.getLogger(__name__)
MOST_SKIPS_IN_A_ROW = 20


class Learner:
    """A module and its optimizers. With a `name`, its metrics are `<name>_loss`, `<name>_lr` and so on.

    `backward.py` computes the gradients, `optimizers.py` steps, and `rates.py` sets the learning rates.
    """

    def __init__(self, module: nn.Module, recipe: Recipe, name: str = "") -> None:
        recipe.prepare(module)
        self.module = module
        self.recipe = recipe
        self.prefix = f"{name}_" if name else ""
        self._named = dict(module.named_parameters())
        self._trainable_at_first = self._trainable_flags()
        self._trainable = self._trainable_flags()
        # The names of the parameters that got their optimizers together: at first, and then at each unfreezing.
        self._stages = [[key for key, parameter in self._named.items() if parameter.requires_grad]]
        self.updaters = self._make_updaters(self._stages[0]) if self._stages[0] else []
        if not self.updaters:
            raise Mistake(f"{type(module).__name__} has no parameter to train; check `freeze`.")
        if isinstance(self.optimizer, torch.optim.LBFGS) and recipe.clip_norm is not None:
            log.warning("clip_norm has no effect on LBFGS, whose line search needs the true gradients.")
        self.rates = Rates(self.updaters, recipe)
        self.scaler = torch.amp.GradScaler(recipe.device.type) if recipe.precision == "fp16" else None
        self.backward = Backward(module, recipe, self.scaler)
        self.gatherer = OnDemandGatherer(module) if recipe.parallel.sharded else None
        self.skips_in_a_row = 0

    @property
    def optimizer(self) -> Any:
        """The optimizer or, if there are several, the first."""
        return self.updaters[0].optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self.updaters[0] = Updater(optimizer, factors=[1] * len(optimizer.param_groups))

    @property
    def scheduler(self) -> Any:
        """The torch or timm scheduler, or None if the schedule is a function of the step."""
        return self.rates.scheduler

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The parameters that are being trained."""
        return self.backward.parameters

    @property
    def lr(self) -> float:
        """The first parameter group's learning rate in the latest update."""
        return self.rates.latest[0]

    def update(self, forward: Forward, batch: Batch) -> dict[str, Mean]:
        """One optimizer step on the mean of `forward(micro_batch)["loss"]` over every process's samples."""
        batch.updates += 1
        if batch.step in self.recipe.skip_steps:
            self.skip(batch)
            return {}
        self._follow_freezing()
        buffers = [buffer.clone() for buffer in self.module.buffers()] if self.recipe.skip_nonfinite else []
        means = self.backward.compute(forward, batch)
        if self.recipe.skip_nonfinite and not self._is_finite(means):
            means = self._skip_nonfinite(batch, buffers)
        else:
            self.skips_in_a_row = 0
            self._step(forward, batch, means)
        return {self.prefix + name: mean for name, mean in means.items()} if self.prefix else means

    def skip(self, batch: Batch) -> None:
        """Leave out a step's update. The schedule moves on all the same."""
        batch.skipped_updates += 1
        self.rates.skip_step(batch.step)

    def autocast(self) -> AbstractContextManager[Any]:
        """The context in which a forward pass has the recipe's precision."""
        return autocast(self.recipe)

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Within the block, the module has the weights to score. They differ under a schedule-free optimizer."""
        with ExitStack() as stack:
            for updater in self.updaters:
                stack.enter_context(updater.evaluation_weights())
            yield

    def observe(self, score: float) -> None:
        """Give the monitored metric to a schedule that depends on it."""
        self.rates.observe(score)

    def restart_schedule(self, done: int) -> None:
        """Make the schedule anew from the recipe, as it would be after `done` steps."""
        for updater in self.updaters:
            for group, configured in zip(updater.optimizer.param_groups, updater.configured, strict=True):
                group.pop("initial_lr", None)  # A scheduler would start from this.
                group.update(configured)
        self.rates = Rates(self.updaters, self.recipe)
        with warnings.catch_warnings(action="ignore"):  # Schedulers warn of steps that no update has come before.
            for step in range(1, done + 1) if self.scheduler else ():
                self.rates.skip_step(step)

    def state_dict(self) -> dict[str, Any]:
        """Everything but the module's weights, which its owner saves."""
        flags = zip(self._named, self._trainable_flags(), self._trainable_at_first, strict=True)
        return self.updaters[0].state_dict() | {
            "further_optimizers": [updater.state_dict() for updater in self.updaters[1:]],
            "unfrozen_stages": self._stages[1:],
            "requires_grad": {key: now for key, now, at_first in flags if now != at_first},
            "scheduler": self.scheduler.state_dict() if self.scheduler else None,
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "lr": self.lr,
            "rates": self.rates.latest,
            "skips_in_a_row": self.skips_in_a_row,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the saved state, after the module's. The first release saved only some of the keys."""
        for stage in state.get("unfrozen_stages", [])[len(self._stages) - 1 :]:
            for key in stage:
                self._named[key].requires_grad_(True)
            self._add_stage(stage)
        for (key, parameter), at_first in zip(self._named.items(), self._trainable_at_first, strict=True):
            parameter.requires_grad_(state.get("requires_grad", {}).get(key, at_first))
        has_scheduler = self.scheduler and state["scheduler"] is not None  # A branch may have another schedule.
        if has_scheduler and "rates" not in state:  # It was given rates that had their factors already.
            self.updaters[0].configured = state["configured"]
            self.updaters[0].factors = [1] * len(state["configured"])
        # An earlier step's state, as `load_best` gives, has none for the optimizers of later stages.
        for updater, saved in zip(self.updaters, [state, *state.get("further_optimizers", [])], strict=False):
            updater.load_state_dict(saved)
        self.rates.latest = state.get("rates", [state["lr"]])
        self.skips_in_a_row = state.get("skips_in_a_row", 0)
        if has_scheduler:
            self.scheduler.load_state_dict(state["scheduler"])
        if self.scaler:
            self.scaler.load_state_dict(state["scaler"])

    def _step(self, forward: Forward, batch: Batch, means: dict[str, Mean]) -> None:
        has_gradients = bool(batch.micros) or any(parameter.grad is not None for parameter in self.parameters)
        if not has_gradients:  # Every sample was None.
            self.skip(batch)
            return
        for updater in self.updaters if self.scaler else ():
            self.scaler.unscale_(updater.optimizer)  # type: ignore[union-attr]
        norm = self._clip()
        if norm is not None and is_main():  # It counts once a step, not once a rank, and not at all if fp16 overflowed.
            means["grad_norm"] = Mean(norm.nan_to_num(0, 0), norm.isfinite())
        self.rates.begin_step(batch.step)
        for updater in self.updaters:
            updater.step(lambda: self._recompute(forward, batch), self.scaler)
        self.rates.end_step()
        if self.scaler:
            self.scaler.update()

    def _clip(self) -> Tensor | None:
        """Returns the norm before clipping, if there is a limit."""
        if self.recipe.clip_norm is None:
            return None
        return full_tensor(nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip_norm))

    def _recompute(self, forward: Forward, batch: Batch) -> Tensor:
        """The closure of an optimizer: the gradients at the weights of this moment, and the loss over all ranks."""
        with torch.enable_grad():
            loss = self.backward.compute(forward, batch).get("loss", Mean(0, 0))
        if not isinstance(self.optimizer, torch.optim.LBFGS):
            self._clip()
        sums = reduce_scalars({"total": loss.total, "count": loss.count}, "sum")
        return torch.tensor(sums["total"] / sums["count"], dtype=torch.float64)

    def _is_finite(self, means: dict[str, Mean]) -> bool:
        """Whether the loss and the gradients are finite on every rank. Under fp16, the scaler sees to the gradients."""
        is_finite = not means or math.isfinite(means["loss"].total.item())
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if not self.scaler:
            is_finite &= math.isfinite(full_tensor(nn.utils.get_total_norm(gradients)).item())
        [failed_anywhere] = all_reduce_max(not is_finite)
        return not failed_anywhere

    @torch.no_grad()
    def _skip_nonfinite(self, batch: Batch, buffers_before: list[Tensor]) -> dict[str, Mean]:
        for buffer, before in zip(self.module.buffers(), buffers_before, strict=True):
            buffer.copy_(before)  # BatchNorm has taken the bad values into its statistics.
        self.skip(batch)
        self.skips_in_a_row += 1
        if self.skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise Failure(f"{self.skips_in_a_row} updates in a row were not finite, up to step {batch.step}.")
        log.debug("The update of step %d is not finite, and is left out.", batch.step)
        return {SKIPPED_UPDATES: Mean(1, 1)} if is_main() else {}

    def _trainable_flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._named.values()]

    def _follow_freezing(self) -> None:
        """Take up a change of `requires_grad`. Parameters that are trained for the first time get optimizers."""
        if self._trainable_flags() == self._trainable:
            return
        self._trainable = self._trainable_flags()
        known = {key for stage in self._stages for key in stage}
        if unfrozen := [key for key, parameter in self._named.items() if parameter.requires_grad and key not in known]:
            log.info("Now training %s.", listed(unfrozen))
            self._add_stage(unfrozen)
        self.module.zero_grad()  # A parameter that is frozen now must not be stepped with its last gradient.
        refresh_fsdp_dtypes(self.module)
        self.backward.close()
        self.backward = Backward(self.module, self.recipe, self.scaler)

    def _add_stage(self, keys: list[str]) -> None:
        self._stages.append(keys)
        self.updaters += self._make_updaters(keys)

    def _make_updaters(self, keys: list[str]) -> list[Updater]:
        return make_updaters(self.module, {key: self._named[key] for key in keys}, self.recipe)
