"""`Learner`, which updates one module: gradients, clipping, optimizer and schedule. Read `Learner._update` first.

The learner's strategy, from `distributed/`, runs the forward and backward passes and sums the gradients over the ranks.
`passes.py` has the passes themselves, `updater.py` steps each kind of optimizer, `rates.py` sets the learning rates,
and `unfreezing.py` adds parameters.

A *step* is one batch of the training loop. An *update* is one optimizer step, and a step may have several, as in a GAN.
A *manual step* is an update in which the user calls `backward` and `optimizer.step` instead of `Learner.update`.
"""

import functools
import inspect
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from scaffold.base.findings import Finding, report
from scaffold.base.markers import SavesOwnState
from scaffold.distributed.collectives import all_reduce_max, is_main, reduce_scalars, world_size
from scaffold.errors import Mistake, NotFinite
from scaffold.loading.batch import Batch, StepRecord
from scaffold.seeding import generators_kept, reseed
from scaffold.training.clipping import clip_gradients, gradient_norm
from scaffold.training.manual_steps import check_manual_step
from scaffold.training.metrics import SKIPPED_UPDATES, Mean
from scaffold.training.module_setup import prepare_module
from scaffold.training.passes import Forward, Passes
from scaffold.training.rates import LearningRates
from scaffold.training.recipe import PRECISIONS, Recipe
from scaffold.training.unfreezing import TrainedParameters
from scaffold.training.updater import StepHooks, Updater

log = logging.getLogger(__name__)
MAX_SKIPS_IN_A_ROW = 20
OPTIMIZER_REPLACED = (
    "A resume cannot restore the {} that replaces the optimizer in mid-run. Create a Learner for each optimizer in the "
    "task's constructor, and choose between them in `train_step`."
)


class Learner(SavesOwnState):
    """Trains one module with the recipe's optimizer. Given a `name`, it logs `<name>_loss`, `<name>_lr` and so on."""

    def __init__(self, module: nn.Module, recipe: Recipe, name: str = "") -> None:
        prepare_module(module, recipe)
        self.module = module
        self.recipe = recipe
        self.prefix = f"{name}_" if name else ""
        hooks = StepHooks(self._before_optimizer_step, self._after_optimizer_step)
        self.trained = TrainedParameters(module, recipe, hooks)
        # An RNG inside an optimizer is seeded from its attribute path, so renaming `updaters` would change results.
        self.updaters = self.trained.updaters
        if self.updaters[0].has_line_search and recipe.clip_norm is not None:
            message = (
                "clip_norm has no effect on LBFGS, whose line search needs the true gradients. Set clip_norm=null."
            )
            report(Finding("clip_norm_ignored", message))
        self.is_second_order = any(updater.is_second_order for updater in self.updaters)
        if self.is_second_order and world_size() > 1:
            raise Mistake("A second-order optimizer needs the gradients' graph, so it works only in one process.")
        self.rates = self._make_rates()
        self.scaler = torch.amp.GradScaler(recipe.device.type) if recipe.precision == "fp16" else None
        self.strategy = recipe.parallel.strategy_for(module, recipe.device, recipe.exact)
        self.skips_in_a_row = 0
        self._step: StepRecord | None = None  # the record of the step in progress, or None between steps
        self._replaced_by = ""  # the class name of an optimizer that the user has put in place of the config's
        # Until `update` is called, the user is assumed to call `backward` and `optimizer.step` by hand. After that,
        # their own backward passes are assumed to be for something else, such as an adversarial attack on the inputs.
        self._has_used_update = False
        self._has_used_autocast = False
        self._has_checked_manual_step = False

    @property
    def optimizer(self) -> Any:
        """The optimizer or, if there are several, the first.

        You may step it yourself in `train_step`, as in a DDP script. Each backward pass then ends by averaging the
        gradients over the ranks, and `clip_norm` and the schedule are applied before each `optimizer.step()`.
        """
        return self.updaters[0].optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        if type(optimizer) is not type(self.optimizer):
            if self.rates.step:
                report(Finding("optimizer_replaced", OPTIMIZER_REPLACED.format(type(optimizer).__name__)))
            self._replaced_by = type(optimizer).__name__
        self.updaters[0] = Updater(optimizer, factors=[1] * len(optimizer.param_groups))
        self.updaters[0].register_hooks(self.trained.hooks)
        self.rates.remember_groups()

    @property
    def scheduler(self) -> Any:
        """The torch or timm scheduler, or None if the schedule is a function of the step."""
        return self.rates.scheduler

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The parameters that are being trained."""
        return self.strategy.parameters

    @property
    def has_updated(self) -> bool:
        """Whether `update` has been called, or the user has stepped the optimizer in this launch."""
        return self._has_used_update or self._has_checked_manual_step

    @property
    def lr(self) -> float:
        """The first parameter group's learning rate in the latest update."""
        return self.rates.latest[0]

    def update(self, forward: Forward, batch: Batch) -> dict[str, Mean]:
        """Take one optimizer step on the mean of `forward(micro_batch)["loss"]` over the samples of all processes."""
        if not self._has_used_update:
            self._has_used_update = True
            self.strategy.average_after_backward(None)
        record = batch.record
        if self._step is not record:  # No `Stepper` has called `begin_step` on this learner for this batch.
            self.begin_step(batch)
        record.updates += 1
        if batch.step in self.recipe.skip_steps:
            self.skip(batch)
            return {}
        self._follow_freezing()
        record.is_in_update = True
        means = self._update(with_split(forward, "train"), batch)
        record.is_in_update = False
        if self.prefix:
            return {self.prefix + name: mean for name, mean in means.items()}
        return means

    def _update(self, forward: Forward, batch: Batch) -> dict[str, Mean]:
        buffers_before = []
        if self.recipe.skip_nonfinite:
            buffers_before = [buffer.clone() for buffer in self.module.buffers()]
        means = self._compute_gradients(forward, batch)
        for observer in batch.record.observers:
            observer.after_backward(self.parameters, self.scaler.get_scale() if self.scaler else 1.0, self, forward)
        if self.recipe.skip_nonfinite and not self._is_finite(means):
            return self._skip_nonfinite(batch, buffers_before)
        self.skips_in_a_row = 0
        if not batch.micros and all(parameter.grad is None for parameter in self.parameters):
            self.skip(batch)  # The dataset returned None for every sample.
            return means

        if self.scaler:
            for updater in self.updaters:
                self.scaler.unscale_(updater.optimizer)
        norm = self._clip()
        if norm is not None and is_main():
            # Only rank 0 reports the norm, so that it counts once. A norm that overflowed in fp16 gets a count of 0,
            # which keeps it out of the mean.
            means["grad_norm"] = Mean(norm.nan_to_num(0, 0), norm.isfinite())
        self.rates.apply()
        closure = functools.partial(self._recompute, forward, batch)
        for updater in self.updaters:
            if updater.is_from_torch:  # None of torch's optimizers uses random numbers.
                updater.step(closure, self.scaler)
            else:
                with self._same_rng_on_all_ranks(batch):
                    updater.step(closure, self.scaler)
        self.rates.withdraw()
        if self.scaler:
            self.scaler.update()
        return means

    def _compute_gradients(self, forward: Forward, batch: Batch) -> dict[str, Mean]:
        passes = Passes(forward, batch, self.recipe, self.autocast, self.scaler, self.is_second_order)
        self.strategy.compute_gradients(passes)
        return passes.means

    def _clip(self) -> Tensor | None:
        """Clip the gradients if the recipe says so, and return their norm before clipping."""
        if self.recipe.clip_norm is None:
            return None
        return clip_gradients(self.parameters, self.recipe.clip_norm)

    def _recompute(self, forward: Forward, batch: Batch) -> Tensor:
        """Serve as an optimizer's closure: recompute the gradients, and return the mean loss over all ranks."""
        with torch.enable_grad():
            means = self._compute_gradients(forward, batch)
        if not self.updaters[0].has_line_search:
            self._clip()
        loss = means.get("loss", Mean(0, 0))
        sums = reduce_scalars({"total": loss.total, "count": loss.count}, "sum")
        return torch.tensor(sums["total"] / sums["count"], dtype=torch.float64)

    @contextmanager
    def _same_rng_on_all_ranks(self, batch: Batch) -> Iterator[None]:
        """Seed the RNGs for an optimizer's step. Each rank's last micro-batch has left them in a different state."""
        if world_size() == 1 and not self.recipe.exact:
            yield
            return
        with generators_kept():
            reseed(batch.seed, "optimizer", batch.step, batch.record.updates, device=self.recipe.device)
            yield

    def _is_finite(self, means: dict[str, Mean]) -> bool:
        """Return whether the loss and the gradients are finite on every rank."""
        is_finite = not means or math.isfinite(means["loss"].total.item())
        if not self.scaler:  # Under fp16, the scaler deals with gradients that overflow.
            is_finite &= math.isfinite(gradient_norm(self.parameters).item())
        [failed_anywhere] = all_reduce_max(not is_finite)
        return not failed_anywhere

    @torch.no_grad()
    def _skip_nonfinite(self, batch: Batch, buffers_before: list[Tensor]) -> dict[str, Mean]:
        for buffer, before in zip(self.module.buffers(), buffers_before, strict=True):
            buffer.copy_(before)  # BatchNorm has taken the bad values into its statistics.
        self.skip(batch)
        self.skips_in_a_row += 1
        if self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise NotFinite(
                f"{self.skips_in_a_row} updates in a row were not finite, up to step {batch.step}.", batch.step
            )
        log.info("The update of step %d is not finite, and is skipped.", batch.step)
        batch.record.has_nonfinite_update = True
        if is_main():
            return {SKIPPED_UPDATES: Mean(1, 1)}
        return {}

    def _follow_freezing(self) -> None:
        """React to any change of a parameter's `requires_grad`."""
        if not self.trained.has_changed():
            return
        self.rates.detect_manual_rates()
        self.trained.follow_changes()
        self.rates.remember_new_groups()
        self.module.zero_grad()  # A parameter that is frozen now must not be stepped with its last gradient.
        self.strategy.follow_freezing()

    # The task's `Stepper` calls the next four methods.

    def begin_step(self, batch: Batch) -> None:
        """Begin a step, which may have any number of updates."""
        self._step = batch.record
        self.rates.begin_step(batch.step)
        self.prepare_manual_steps()

    def prepare_manual_steps(self) -> None:
        """Make the user's own backward passes average the gradients over the ranks, unless they use `update`."""
        if not self._has_used_update:
            self._follow_freezing()
            self.strategy.average_after_backward(self._is_manual_step)

    def skip(self, batch: Batch) -> None:
        """Leave out an update. The schedule advances all the same."""
        batch.record.skipped_updates += 1
        self.rates.compute_without_update()

    def end_step(self) -> None:
        """End the step, and advance the scheduler."""
        self._step = None
        self.rates.end_step()
        if not self._has_used_update:
            self.strategy.average_after_backward(None)

    def _is_manual_step(self) -> bool:
        return self._step is not None and not self._step.is_in_update

    def _before_optimizer_step(self, *_hook_arguments: Any) -> None:
        """If the user's own code steps the optimizer, do what `update` would have done before that."""
        if self._step is None or self._step.is_in_update:
            return
        if not self._has_checked_manual_step:
            self._has_checked_manual_step = True
            check_manual_step(self.recipe, self.updaters, self._has_used_autocast)
        if self.rates.step in self.recipe.skip_steps:
            report(Finding("manual_step", "Calling optimizer.step() in the loop disables skip_steps. Use `task.step`."))
        self._step.updates += 1
        self.strategy.average_unless_done()
        for observer in self._step.observers:
            observer.after_backward(self.parameters, 1.0, self, None)
        self._clip()
        self.rates.apply()

    def _after_optimizer_step(self, *_hook_arguments: Any) -> None:
        if self._is_manual_step():
            self.rates.withdraw()

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context in which a forward pass has the recipe's precision."""
        self._has_used_autocast = True
        dtype = PRECISIONS[self.recipe.precision]
        if dtype is None:
            return nullcontext()
        return torch.autocast(self.recipe.device.type, dtype)

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Within the block, the module has the weights to evaluate, which differ under a schedule-free optimizer."""
        with ExitStack() as stack:
            for updater in self.updaters:
                stack.enter_context(updater.evaluation_weights())
            yield

    def restart_schedule(self, steps_done: int) -> None:
        """Build the schedule again and fast-forward it, for a branch that has changed the schedule."""
        for updater in self.updaters:
            updater.reset_groups()
        self.rates = self._make_rates()
        self.rates.fast_forward(steps_done)

    def tracked_objects(self) -> dict[str, Any]:
        return {"module": self.module, "optimizer": self.optimizer}

    def state_dict(self) -> dict[str, Any]:
        """Return all state except the module's weights, which its owner saves."""
        if self._step is None or self._step.updates:
            self.rates.end_step()  # A loop that does not call `Task.step` may be left before its step has been ended.
        state = self.trained.state_dict() | self.rates.state_dict()
        state["scaler"] = self.scaler.state_dict() if self.scaler else None
        state["skips_in_a_row"] = self.skips_in_a_row
        if not self._has_used_update:
            state["never_updated"] = True
        if self._replaced_by:
            state["replaced_by"] = self._replaced_by
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. Load the module's weights first."""
        if state.get("replaced_by", self._replaced_by) != self._replaced_by:
            raise Mistake(OPTIMIZER_REPLACED.format(state["replaced_by"]))
        self.rates.prepare_to_load(state)
        self.trained.load_state_dict(state)
        self.rates.load_state_dict(state)
        if self.scaler:
            self.scaler.load_state_dict(state["scaler"])
        self.skips_in_a_row = state["skips_in_a_row"]
        self._has_used_update = not state.get("never_updated")

    def _make_rates(self) -> LearningRates:
        recipe = self.recipe
        return LearningRates(self.updaters, recipe.schedule, recipe.steps, recipe.monitor_mode, recipe.rules)


def with_split(method: Callable[..., Any], split: str) -> Callable[..., Any]:
    """Return a task's method, with the split's name bound if the method has a parameter named `split`."""
    function = getattr(method, "__func__", method)
    if hasattr(function, "__wrapped__"):
        function = inspect.unwrap(method)
    # `inspect.signature` would be too slow to call for every update.
    code = getattr(function, "__code__", None)
    if code is not None and "split" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return functools.partial(method, split=split)
    return method
