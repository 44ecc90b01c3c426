"""How one module is updated: gradients, clipping, optimizer, schedule and EMA. Read `Learner._update` first.

The learner's strategy, from `distributed/`, puts the passes in order and sums the gradients over the ranks.
`optimizers.py` steps each kind of optimizer, and `rates.py` sets the learning rates.
"""

import functools
import inspect
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from scaffold.base.markers import SavesOwnState
from scaffold.distributed import is_main, reduce_scalars, world_size
from scaffold.distributed.collectives import all_gather_object, all_reduce_max, full_tensor, local_part, shard_like
from scaffold.errors import Failure, Mistake, comma_list
from scaffold.loading.batch import Batch
from scaffold.loading.reading import MicroBatch
from scaffold.seeding import generators_kept, reseed
from scaffold.training.by_hand import StepsByHand
from scaffold.training.metrics import SKIPPED_UPDATES, Mean, TokenMean, as_means
from scaffold.training.optimizers import Updater
from scaffold.training.rates import Rates
from scaffold.training.recipe import PRECISIONS, Recipe, updaters_for

log = logging.getLogger(__name__)
MOST_SKIPS_IN_A_ROW = 20
REPLACED = "A resume cannot bring back the {} that has replaced an optimizer. Make a Learner for each, at the start."
Forward = Callable[[Any], Mapping[str, Any]]


class Learner(SavesOwnState):
    """A module and its optimizers. With a `name`, its metrics are `<name>_loss`, `<name>_lr` and so on."""

    def __init__(self, module: nn.Module, recipe: Recipe, name: str = "") -> None:
        recipe.prepare(module)
        self.module = module
        self.recipe = recipe
        self.prefix = f"{name}_" if name else ""
        self.by_hand = StepsByHand(self)
        self._named = dict(module.named_parameters())
        self._trainable_at_first = self._trainable_flags()
        self._trainable = self._trainable_flags()
        # The names of the parameters that joined the optimizers together: at first, and then at each unfreezing.
        self._stages = [[key for key, parameter in self._named.items() if parameter.requires_grad]]
        self.updaters = self._make_updaters(self._stages[0]) if self._stages[0] else []
        if not self.updaters:
            raise Mistake(f"{type(module).__name__} has no parameter to train; check `freeze`.")
        if self.updaters[0].has_line_search and recipe.clip_norm is not None:
            log.warning("clip_norm has no effect on LBFGS, whose line search needs the true gradients.")
        # As timm's AdaHessian does, an optimizer may say that it differentiates the gradients.
        self.is_second_order = any(getattr(each.optimizer, "is_second_order", False) for each in self.updaters)
        if self.is_second_order and world_size() > 1:
            raise Mistake("A second-order optimizer needs the gradients' graph, which several processes cannot sum.")
        self.rates = self._make_rates()
        self.scaler = torch.amp.GradScaler(recipe.device.type) if recipe.precision == "fp16" else None
        self.strategy = recipe.parallel.strategy_for(module, recipe.device, recipe.exact)
        self.skips_in_a_row = 0
        self._replaced_by = ""  # the class of an optimizer that has taken the place of the config's

    @property
    def optimizer(self) -> Any:
        """The optimizer or, if there are several, the first.

        In `train_step` you may also step it by hand, as in a DDP script. The gradients are then averaged over the
        ranks as each backward pass ends, and `clip_norm` and the schedule act before each of its steps.
        """
        return self.updaters[0].optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        if type(optimizer) is not type(self.optimizer):
            self._replaced_by = type(optimizer).__name__
            if self.rates.step:
                log.warning("%s", REPLACED.format(self._replaced_by))
        self.updaters[0] = Updater(optimizer, factors=[1] * len(optimizer.param_groups))
        self.updaters[0].around_each_step(self.by_hand.before_optimizer_step, self.by_hand.after_optimizer_step)
        self.rates.note_groups()

    @property
    def scheduler(self) -> Any:
        """The torch or timm scheduler, or None if the schedule is a function of the step."""
        return self.rates.scheduler

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The parameters that are being trained."""
        return self.strategy.parameters

    @property
    def lr(self) -> float:
        """The first parameter group's learning rate in the latest update."""
        return self.rates.latest[0]

    def tracked_objects(self) -> dict[str, Any]:
        return {"module": self.module, "optimizer": self.optimizer}

    def update(self, forward: Forward, batch: Batch) -> dict[str, Mean]:
        """One optimizer step on the mean of `forward(micro_batch)["loss"]` over every process's samples."""
        self.by_hand.give_way_to_update()
        self.begin_step(batch)
        batch.updates += 1
        if batch.step in self.recipe.skip_steps:
            self.skip(batch)
            return {}
        self.follow_freezing()
        batch.is_in_update = True
        means = self._update(with_split(forward, "train"), batch)
        batch.is_in_update = False
        return {self.prefix + name: mean for name, mean in means.items()} if self.prefix else means

    def _update(self, forward: Forward, batch: Batch) -> dict[str, Mean]:
        buffers = [buffer.clone() for buffer in self.module.buffers()] if self.recipe.skip_nonfinite else []
        means = self._compute_gradients(forward, batch)
        if self.recipe.skip_nonfinite and not self._is_finite(means):
            return self._skip_nonfinite(batch, buffers)
        self.skips_in_a_row = 0
        if not batch.micros and all(parameter.grad is None for parameter in self.parameters):  # Each sample was None.
            self.skip(batch)
            return means

        if self.scaler:
            for updater in self.updaters:
                self.scaler.unscale_(updater.optimizer)
        norm = self.clip()
        if norm is not None and is_main():  # It counts once a step, not once a rank, and not at all if fp16 overflowed.
            means["grad_norm"] = Mean(norm.nan_to_num(0, 0), norm.isfinite())
        self.rates.apply()
        for updater in self.updaters:
            with self._same_draws_on_all_ranks(batch) if updater.may_draw else nullcontext():
                updater.step(lambda: self._recompute(forward, batch), self.scaler)
        self.rates.withdraw()
        if self.scaler:
            self.scaler.update()
        return means

    @contextmanager
    def _same_draws_on_all_ranks(self, batch: Batch) -> Iterator[None]:
        """After a pass, the generators are where that rank's last micro-batch has left them."""
        with ExitStack() as stack:
            if world_size() > 1 or self.recipe.exact:
                stack.enter_context(generators_kept())
                reseed(batch.seed, "optimizer", batch.step, batch.updates, device=self.recipe.device)
            yield

    def skip(self, batch: Batch) -> None:
        """Leave out a step's update. The schedule moves on all the same."""
        batch.skipped_updates += 1
        self.rates.begin_step(batch.step)
        self.rates.apply()  # for the log
        self.rates.withdraw()

    def begin_step(self, batch: Batch) -> None:
        self.rates.begin_step(batch.step)
        self.by_hand.begin_step(batch)

    def end_step(self) -> None:
        self.rates.end_step()
        self.by_hand.end_step()

    def autocast(self) -> AbstractContextManager[Any]:
        """The context in which a forward pass has the recipe's precision."""
        self.by_hand.has_autocast = True
        dtype = PRECISIONS[self.recipe.precision]
        return nullcontext() if dtype is None else torch.autocast(self.recipe.device.type, dtype)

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

    def untrained(self) -> dict[str, nn.Parameter]:
        """The trainable parameters that the module has gained since this was made, of which no optimizer knows."""
        known = set(self._named.values())
        named = self.module.named_parameters()
        return {name: parameter for name, parameter in named if parameter.requires_grad and parameter not in known}

    def moments(self) -> list[tuple[Any, Any]]:
        """The optimizers' state, for a fingerprint. As in stored ones, an index counts within each unfreezing."""
        stage_of: dict[Tensor, int] = {
            self._named[key]: stage for stage, keys in enumerate(self._stages) for key in keys
        }
        entries = []
        for number, updater in enumerate(self.updaters):
            stages = [stage_of.get(parameter, 0) for parameter in updater.parameters]
            for index, moments in updater.optimizer.state_dict().get("state", {}).items():
                stage = stages[index] if index in range(len(stages)) else 0
                own_index = index - stages.index(stage) if stage else index
                entries.append(((stage, number, str(own_index)), (own_index, moments)))
        return [entry for _, entry in sorted(entries, key=itemgetter(0))]

    def restart_schedule(self, done: int) -> None:
        for updater in self.updaters:
            for group, configured in zip(updater.optimizer.param_groups, updater.configured, strict=True):
                group.pop("initial_lr", None)  # A scheduler would start from this.
                group.update(configured)
        self.rates = self._make_rates()
        if self.scheduler:
            with warnings.catch_warnings(action="ignore"):  # Schedulers warn of steps that no update has come before.
                for step in range(1, done + 1):
                    self.rates.begin_step(step)
                self.rates.apply()  # for the log
                self.rates.withdraw()
                self.rates.end_step()

    def state_dict(self) -> dict[str, Any]:
        """Everything but the module's weights, which its owner saves."""
        if self.by_hand.batch is None or self.by_hand.batch.updates:  # A loop without `Task.step` has not ended it.
            self.rates.end_step()
        self.rates.take_rates_set_by_hand()
        flags = zip(self._named, self._trainable_flags(), self._trainable_at_first, strict=True)
        rare = {
            "rates_by_hand": self.rates.by_hand,
            "stages_join": len(self._stages) > 1,
            "never_updated": self.by_hand.is_expected,
            "scores_seen": self.rates.scores_seen,
            "replaced_by": self._replaced_by,
        }
        state = self.updaters[0].state_dict() | {key: value for key, value in rare.items() if value}
        return state | {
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
        if state.get("replaced_by", self._replaced_by) != self._replaced_by:
            raise Mistake(REPLACED.format(state["replaced_by"]))
        known = len(self.updaters)
        for stage in state.get("unfrozen_stages", [])[len(self._stages) - 1 :]:
            for key in stage:
                self._named[key].requires_grad_(True)
            self._add_stage(stage)
        if state.get("stages_join"):  # The second release kept an optimizer for each stage. Those join once loaded.
            known = self._join_updaters(known)
        for (key, parameter), at_first in zip(self._named.items(), self._trainable_at_first, strict=True):
            parameter.requires_grad_(state.get("requires_grad", {}).get(key, at_first))
        has_scheduler = self.scheduler and state["scheduler"] is not None  # A branch may have another schedule.
        if has_scheduler and "rates" not in state:  # It was given rates that had their factors already.
            self.updaters[0].configured = state["configured"]
            self.updaters[0].factors = [1] * len(state["configured"])
        # An earlier step's state, as `load_best` gives, has none for the optimizers of later stages.
        for updater, saved in zip(self.updaters, [state, *state.get("further_optimizers", [])], strict=False):
            updater.load_state_dict(saved)
        self._join_updaters(known)
        self.rates.latest = state.get("rates", [state["lr"]])
        has_same_rate = state["configured"][0]["lr"] == self.updaters[0].configured[0]["lr"]
        self.rates.by_hand = dict(state.get("rates_by_hand", {})) if has_same_rate else {}
        self.skips_in_a_row = state.get("skips_in_a_row", 0)
        self.by_hand.is_expected = state.get("never_updated", False)
        if has_scheduler:
            self.scheduler.load_state_dict(state["scheduler"])
            self.rates.continue_count(state.get("scores_seen"))
        if self.scaler:
            self.scaler.load_state_dict(state["scaler"])
        self.rates.note_groups()

    def _compute_gradients(self, forward: Forward, batch: Batch) -> dict[str, Mean]:
        passes = _Passes(self, forward, batch)
        self.strategy.compute_gradients(passes)
        return passes.means

    def clip(self) -> Tensor | None:
        """Returns the norm before clipping, if there is a limit."""
        if self.recipe.clip_norm is None:
            return None
        return full_tensor(nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip_norm))

    def _recompute(self, forward: Forward, batch: Batch) -> Tensor:
        """The closure of an optimizer: the gradients at the weights of this moment, and the loss over all ranks."""
        with torch.enable_grad():
            loss = self._compute_gradients(forward, batch).get("loss", Mean(0, 0))
        if not self.updaters[0].has_line_search:
            self.clip()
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

    def follow_freezing(self) -> None:
        """Take up a change of `requires_grad`. Parameters that are trained for the first time join the optimizer."""
        if self._trainable_flags() == self._trainable:
            return
        self._trainable = self._trainable_flags()
        known = {key for stage in self._stages for key in stage}
        if unfrozen := [key for key, parameter in self._named.items() if parameter.requires_grad and key not in known]:
            log.info("Now training %s.", comma_list(unfrozen))
            known_updaters = len(self.updaters)
            self.rates.take_rates_set_by_hand()
            self._add_stage(unfrozen)
            kinds = {type(updater.optimizer) for updater in self.updaters[:known_updaters]}
            self._join_updaters(known_updaters)
            self.rates.note_groups()
            for updater in self.updaters[known_updaters:]:
                if type(updater.optimizer) in kinds:
                    name = type(updater.optimizer).__name__
                    log.warning("%s cannot take further parameters, so these get an optimizer of their own.", name)
        self.module.zero_grad()  # A parameter that is frozen now must not be stepped with its last gradient.
        self.strategy.follow_freezing()

    def _add_stage(self, keys: list[str]) -> None:
        self._stages.append(keys)
        self.updaters += self._make_updaters(keys)

    def _join_updaters(self, known: int) -> int:
        """Have the updaters after the first few join earlier ones, where they can. Returns how many there are then."""
        joining = self.updaters[known:]
        del self.updaters[known:]
        for updater in joining:
            if not any(earlier.join(updater) for earlier in self.updaters):
                self.updaters.append(updater)
        return len(self.updaters)

    def _make_updaters(self, keys: list[str]) -> list[Updater]:
        updaters = updaters_for(self.module, {key: self._named[key] for key in keys}, self.recipe)
        for updater in updaters:
            updater.around_each_step(self.by_hand.before_optimizer_step, self.by_hand.after_optimizer_step)
        return updaters

    def _make_rates(self) -> Rates:
        return Rates(self.updaters, self.recipe.schedule, self.recipe.steps, self.recipe.monitor_mode)


def with_split(method: Callable[..., Any], split: str) -> Callable[..., Any]:
    """The task's method, given the split's name if it has a parameter for that."""
    code = getattr(inspect.unwrap(method) if hasattr(method, "__wrapped__") else method, "__code__", None)
    asks = code is not None and "split" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return functools.partial(method, split=split) if asks else method


class _Passes:
    """One update's forward and backward passes, and their metrics. A pass that `counts` for nothing is a filler."""

    def __init__(self, learner: Learner, forward: Forward, batch: Batch) -> None:
        self.learner = learner
        self.task_forward = forward
        self.batch = batch
        self.micros = batch.micros
        self.starts = batch.starts
        self.size = batch.size
        self.means: dict[str, Mean] = {}

    @property
    def count(self) -> Any:
        return self.means["loss"].count if self.means else 0

    def forward(self, micro: MicroBatch, counts: bool = True) -> Tensor:
        batch, recipe = self.batch, self.learner.recipe
        batch.generators.reseed(batch.seed, "train", batch.step, batch.updates, micro.start, device=recipe.device)
        with self.learner.autocast():
            returned = self.task_forward(micro.data)
            values = as_means(returned, micro.size)
        if "loss" not in values:
            raise Mistake(f"The task must return a 'loss', but returned {list(values)}.")
        loss = values["loss"].total
        if isinstance(returned["loss"], Mean):
            values["loss"] = TokenMean(loss, values["loss"].count)
        elif not getattr(returned["loss"], "ndim", 0):
            batch.has_lone_loss = True
        if not counts:
            return loss
        for name, mean in values.items():
            if recipe.exact and isinstance(mean.total, Tensor) and not mean.total.is_mps:
                # A few float32 values add up without rounding in float64, so in any order and on any ranks.
                mean = type(mean)(mean.total.detach().double(), mean.count)
            self.means[name] = self.means[name] + mean if name in self.means else mean
        return loss

    def backward(self, loss: Tensor, counts: bool = True) -> None:
        if self.learner.scaler:
            loss = self.learner.scaler.scale(loss)
        loss.backward(torch.full_like(loss, 1 / self.size if counts else 0), create_graph=self.learner.is_second_order)


class Ema(SavesOwnState):
    """The averages of a module's trainable parameters.

    It holds tensors only. torch's `AveragedModel` copies the module, which FSDP does not allow.
    """

    def __init__(self, module: nn.Module, decay: float, warmup: bool = False) -> None:
        self.module = module
        self.decay = decay
        self.warmup = warmup
        self.averages: dict[nn.Parameter, torch.Tensor] = {}
        self.frozen = list(module.parameters())  # They have never changed, so each is its own average.
        self.follow_unfreezing()

    def follow_unfreezing(self) -> None:
        if any(parameter.requires_grad for parameter in self.frozen):
            for parameter in filter(lambda parameter: parameter.requires_grad, self.frozen):
                self.averages[parameter] = parameter.detach().clone()
            self.frozen = [parameter for parameter in self.frozen if parameter not in self.averages]

    @torch.no_grad()
    def update(self, step: int = 0) -> None:
        decay = self.decay
        if self.warmup:  # as in diffusers: the first step's weights replace the initial ones
            decay = min(step / (step + 9), decay) if step > 1 else 0
        averages = [local_part(average) for average in self.averages.values()]
        parameters = [local_part(parameter) for parameter in self.averages]
        get_ema_multi_avg_fn(decay)(averages, parameters, None)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, the module holds the averages."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Any]:
        """A state dict for the module: the averages, with its own buffers and frozen parameters."""
        state = self.module.state_dict()
        state.update(self.named_averages())
        return state

    def named_averages(self) -> dict[str, torch.Tensor]:
        parameters = self.module.named_parameters(remove_duplicate=False)
        return {name: self.averages[parameter] for name, parameter in parameters if parameter in self.averages}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, parameter in self.module.named_parameters():
            saved = shard_like(state[name], parameter)
            if parameter in self.averages:
                self.averages[parameter].copy_(saved)
            elif not all(all_gather_object(local_part(saved).cpu().equal(local_part(parameter).cpu()))):
                self.averages[parameter] = torch.empty_like(parameter).copy_(saved)  # It has been trained since.
        self.frozen = [parameter for parameter in self.frozen if parameter not in self.averages]

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, average in self.averages.items():
            held = local_part(parameter).clone()
            local_part(parameter).copy_(local_part(average))
            local_part(average).copy_(held)
