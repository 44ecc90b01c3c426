"""Sets the learning rates of a learner's optimizers: from a function of the step, or from a torch or timm scheduler."""

import inspect
import logging
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from scaffold.base.findings import Finding, report
from scaffold.errors import Mistake
from scaffold.training.updater import Updater

log = logging.getLogger(__name__)
HOW_TO_ADD_PARAMETERS = (
    "Create each parameter in the model's constructor, frozen, and call `requires_grad_(True)` when it should train. "
    "`lr_factors` can give it its own learning rate."
)
CYCLED_SETTINGS = ("momentum", "betas")  # what a scheduler such as OneCycleLR sets, besides the learning rate
METRIC_ARGUMENTS = ("metric", "metrics", "score", "loss", "val_loss")


class LearningRates:
    """Gives each parameter group its learning rate for the current step.

    A scheduler advances once a step, however many updates the step has. It controls the groups that the first optimizer
    was created with, and all other groups follow in proportion. The scheduler never sees `lr_factors`, which some would
    overwrite: the groups have those factors only between `apply` and `withdraw`.

    If the user writes a learning rate into a group, the schedule continues in proportion from there, as torch's do.
    """

    def __init__(
        self, updaters: list[Updater], schedule: Callable[..., Any], steps: int, monitor_mode: str, rules: int
    ) -> None:
        self.rules = rules
        self.updaters = updaters
        self.schedule = schedule
        self.steps = steps
        self.scheduler: Any = None
        if is_scheduler(schedule):
            with self._only_scheduled_groups():
                self.scheduler = _make_scheduler(schedule, updaters[0].optimizer, monitor_mode)
        self.follows_metric = self.scheduler is not None and _follows_metric(self.scheduler)
        self.manual_rates: dict[int, Any] = {}  # the learning rates that the user has set, by the group's index
        self.manual_references: dict[int, float] = {}  # the schedule's factor at the time when each was set
        self._factor = 1.0  # the schedule's factor in the rates that the groups have now
        self.latest = self._compute(1)  # each group's learning rate in the latest update
        self.step = 0
        self._is_timm = hasattr(self.scheduler, "step_update")
        self._evaluations = 0  # timm's plateau scheduler counts its warm-up in evaluations, like its patience.
        self._has_ended = True
        self._scheduler_rates: list[Any] = []  # the scheduler's own learning rates, while the groups have others
        self._scheduler_has_factors = False  # whether a stored scheduler's learning rates include `lr_factors`
        self._we_stepped_scheduler = False
        self._known_rates: list[Any] = []
        self._has_written = False  # whether `_known_rates` were computed here, and not just found in the groups
        self._known_last_epoch: Any = None  # the scheduler's own count of its steps
        self.remember_groups()

    def begin_step(self, step: int) -> None:
        """Begin a step. If the step before was never ended, this ends it."""
        if step != self.step:
            self.end_step()
            self._check_scheduler_was_left_alone()
            self.step = step
            self._has_ended = False

    def apply(self) -> None:
        """Write the current step's learning rate into each parameter group, right before an update."""
        groups = self._groups()
        scheduled_count = self.updaters[0].initial_group_count
        if self.scheduler is None:
            self.detect_manual_rates()
            factor = self.schedule(step=self.step, steps=self.steps)
            if factor == self._factor and self._are_rates_current(groups):
                self.latest = self._known_rates
                return
            self._factor = factor
        else:
            self.withdraw()  # An optimizer may step another one inside it, which calls this a second time.
            self._scheduler_rates = [group["lr"] for group in groups[:scheduled_count]]
        if len(groups) > scheduled_count:
            self._copy_cycled_settings(groups)
        self.latest = self._compute(self._factor)
        self._write(self.latest)

    def withdraw(self) -> None:
        """Undo `apply` after an update, by giving the groups the scheduler's own learning rates back."""
        if not self._scheduler_rates:
            return
        for group, rate in zip(self._groups(), self._scheduler_rates, strict=False):
            group["lr"] = rate
        self._scheduler_rates = []

    def compute_without_update(self) -> None:
        """Compute `latest` for a step that has no update, so that the log shows that step's learning rates."""
        self.apply()
        self.withdraw()

    def end_step(self) -> None:
        """Advance the schedule, unless that has been done for this step."""
        if self._has_ended:
            return
        self._has_ended = True
        if self.scheduler is None:
            self._show_next_rates()
            return
        if self.follows_metric:
            return
        # A `train_step` may step the scheduler itself, as long as it does so in every step.
        if self._we_stepped_scheduler:
            self._check_scheduler_was_left_alone()
        self._we_stepped_scheduler = not self._was_scheduler_stepped()
        if self._we_stepped_scheduler:
            self._step_scheduler()
        self._remember_scheduler()

    def observe(self, metric: float) -> None:
        """Give the monitored metric to a scheduler that depends on it, such as ReduceLROnPlateau."""
        self.end_step()
        if not self.follows_metric:
            return
        self._check_scheduler_was_left_alone()
        with self._only_scheduled_groups():
            if self._is_timm:
                self._evaluations += 1
                self.scheduler.step(self._evaluations, metric)
            else:
                self.scheduler.step(metric)
        self._we_stepped_scheduler = True
        self._remember_scheduler()

    def fast_forward(self, steps_done: int) -> None:
        """Advance a new scheduler to the end of a step."""
        if self.scheduler is None:
            return
        with warnings.catch_warnings(action="ignore"):  # Schedulers warn when they are stepped without an update.
            for step in range(1, steps_done + 1):
                self.begin_step(step)
            self.compute_without_update()
            self.end_step()

    def remember_groups(self) -> None:
        """Record the state of the groups and the scheduler, so that later changes by the user can be detected."""
        self._known_rates = [_remembered(group["lr"]) for group in self._groups()]
        self._has_written = False
        self._remember_scheduler()

    def remember_new_groups(self) -> None:
        """Call `remember_groups` if unfreezing has added any."""
        if len(self._groups()) != len(self._known_rates):
            self.remember_groups()

    def detect_manual_rates(self) -> None:
        """Adopt any learning rate that the user has written into a group. A scheduler reads such a rate by itself."""
        if self.scheduler is not None:
            return
        had_none = not self.manual_rates
        for index, (group, known) in enumerate(zip(self._groups(), self._known_rates, strict=False)):
            if group["lr"] is not known and group["lr"] != known:
                self.manual_rates[index] = group["lr"]
                if self.rules >= 2:
                    self.manual_references[index] = self._factor or 1
        if had_none and self.manual_rates:
            self._note_if_factors_are_overridden()

    def rate_at(self, step: int) -> float:
        """Return the first group's learning rate at a step. For a scheduler, only the latest one is known."""
        if self.scheduler:
            return float(self.latest[0] or 0)
        return float(self._compute(self.schedule(step=step, steps=self.steps))[0] or 0)

    def describe(self) -> str | None:
        """Return a sentence that says when the scheduler is stepped, or None if there is no scheduler."""
        if self.scheduler is None:
            return None
        name = type(self.scheduler).__name__
        if self.follows_metric:
            return f"{name} is stepped after each validation, with monitor.metric."
        return f"{name} is stepped once after each training step."

    def state_dict(self) -> dict[str, Any]:
        """Return this object's entries of the learner's state."""
        self.detect_manual_rates()
        if self._has_ended:
            self._check_scheduler_was_left_alone()
        state = {
            "scheduler": self.scheduler.state_dict() if self.scheduler else None,
            "lr": self.latest[0],
            "rates": self.latest,
        }
        if self.manual_rates:
            state["rates_by_hand"] = self.manual_rates
            state["references"] = self.manual_references
        if self._factor != 1:
            state["factor"] = self._factor
        if self._we_stepped_scheduler:
            state["steps_scheduler"] = True
        if self._evaluations:
            state["scores_seen"] = self._evaluations
        if self._scheduler_has_factors:
            state["scheduler_has_factors"] = True
        return state

    def prepare_to_load(self, state: dict[str, Any]) -> None:
        """Before the optimizers are loaded, make sure that `lr_factors` will not be applied twice."""
        if self.scheduler and state["scheduler"] is not None and state.get("scheduler_has_factors"):
            self._scheduler_has_factors = True
            self.updaters[0].configured = state["configured"]
            self.updaters[0].factors = [1] * len(state["configured"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the schedule, once the optimizers are loaded."""
        self.latest = state["rates"]
        self.manual_rates = {}
        self.manual_references = dict(state.get("references", {}))
        self._factor = state.get("factor", 1.0)
        self._we_stepped_scheduler = state.get("steps_scheduler", False)
        if state["configured"][0]["lr"] == self.updaters[0].configured[0]["lr"]:  # A new optimizer.lr replaces them.
            self.manual_rates.update(state.get("rates_by_hand", {}))
        if self.scheduler and state["scheduler"] is not None:  # A branch may have another schedule.
            self.scheduler.load_state_dict(state["scheduler"])
            if self._is_timm and self.follows_metric:
                self._evaluations = state.get("scores_seen", 0)
        self.remember_groups()

    def _groups(self) -> list[dict[str, Any]]:
        groups = []
        for updater in self.updaters:
            groups += updater.optimizer.param_groups
        return groups

    def _are_rates_current(self, groups: list[dict[str, Any]]) -> bool:
        """Return whether the groups still have the plain numbers that were computed for the present factor."""
        if not self._has_written or self.manual_rates or len(groups) != self.updaters[0].initial_group_count:
            return False
        return type(self._known_rates[0]) is float

    def _compute(self, schedule_factor: float) -> list[Any]:
        """Return each group's learning rate. A scheduler, if there is one, takes the place of `schedule_factor`."""
        first = self.updaters[0]
        base_rate = first.configured[0]["lr"]
        scheduled_groups = []
        multiplier = schedule_factor  # of the configured learning rate, for the groups that no scheduler controls
        if self.scheduler is not None:
            scheduled_groups = first.optimizer.param_groups[: first.initial_group_count]
            multiplier = scheduled_groups[0]["lr"] / base_rate if base_rate else 0
        manual_rates = dict(self.manual_rates)
        for index in manual_rates.keys() & self.manual_references.keys():
            manual_rates[index] = manual_rates[index] * (schedule_factor / self.manual_references[index])

        rates: list[Any] = []
        for updater in self.updaters:
            for configured, factor in zip(updater.configured, updater.factors, strict=True):
                index = len(rates)
                if index < len(scheduled_groups):
                    rates.append(_scaled(scheduled_groups[index]["lr"], factor))
                    continue
                if index == first.initial_group_count and 0 in manual_rates:
                    # The user's loop may not know of the later groups, so they follow the rate that it gave the first.
                    multiplier = manual_rates[0] / (base_rate * first.factors[0] or 1)
                rate = _scaled(_scaled(configured["lr"], factor), multiplier)
                rates.append(manual_rates.get(index, rate))
        return rates

    def _copy_cycled_settings(self, groups: list[dict[str, Any]]) -> None:
        """Give the groups of unfrozen parameters the momentum that the scheduler has given the first group."""
        first = self.updaters[0]
        for key in CYCLED_SETTINGS:
            if groups[0].get(key) != first.configured[0].get(key):
                for group in groups[first.initial_group_count : len(first.factors)]:
                    group[key] = groups[0][key]

    def _step_scheduler(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(self._only_scheduled_groups())
            if self.step == 1:  # A scheduler warns if the first step has had no update.
                stack.enter_context(warnings.catch_warnings(action="ignore"))
            if self._is_timm:
                # timm acts on one of these two calls, chosen by `t_in_epochs`. Either way, its unit here is a step.
                self.scheduler.step(self.step)
                self.scheduler.step_update(self.step)
            else:
                self.scheduler.step()

    def _only_scheduled_groups(self) -> AbstractContextManager[None]:
        first = self.updaters[0]
        return first.only_first_groups(first.initial_group_count)

    def _write(self, rates: list[Any]) -> None:
        groups = self._groups()
        if len(groups) != len(rates):
            raise Mistake(f"A learner's optimizer does not support `add_param_group`. {HOW_TO_ADD_PARAMETERS}")
        self._known_rates = list(map(_remembered, rates))
        self._has_written = True
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate

    def _show_next_rates(self) -> None:
        """Give the groups the next step's learning rates, as a scheduler does, for a loop that reads or scales them."""
        if self.rules < 2 or self.step >= self.steps:
            return
        factor = self.schedule(step=self.step + 1, steps=self.steps)
        if factor != self._factor:
            self.detect_manual_rates()
            self._factor = factor
            self._write(self._compute(factor))

    def _remember_scheduler(self) -> None:
        self._known_last_epoch = getattr(self.scheduler, "last_epoch", None)

    def _was_scheduler_stepped(self) -> bool:
        return getattr(self.scheduler, "last_epoch", None) != self._known_last_epoch

    def _check_scheduler_was_left_alone(self) -> None:
        if self._we_stepped_scheduler and self._was_scheduler_stepped():
            message = (
                f"{self.describe()} Remove your own call of the scheduler's `step`, and give it lengths such as 2ep."
            )
            report(Finding("scheduler_stepped_twice", message))

    def _note_if_factors_are_overridden(self) -> None:
        factors = set().union(*(updater.factors for updater in self.updaters))
        if len(factors) > 1 and len(self.manual_rates) > 1 and len(set(self.manual_rates.values())) == 1:
            log.warning("The loop has given all of `param_groups` one learning rate, which overrides lr_factors.")


def is_scheduler(schedule: Callable[..., Any]) -> bool:
    """Return whether `schedule` builds a scheduler object, as opposed to returning a factor for a step."""
    return "optimizer" in inspect.signature(schedule).parameters


def _remembered(rate: Any) -> Any:
    """Copy a tensor, so that a later `fill_` is detected. One on a GPU is not copied, since comparing it would wait."""
    if type(rate) is torch.Tensor and rate.is_cpu:
        return rate.clone()
    return rate


def _scaled(rate: Any, factor: Any) -> Any:
    """Multiply a learning rate, which is None if the optimizer chooses its own, as Adafactor can."""
    if rate is not None:
        return rate * factor
    if factor != 1:
        raise Mistake("optimizer.lr is null, so no schedule or lr_factors can act on it; use schedule=constant.")
    return None


def _make_scheduler(factory: Callable[..., Any], optimizer: torch.optim.Optimizer, monitor_mode: str) -> Any:
    keywords = getattr(factory, "keywords", {})
    options: dict[str, Any] = {"optimizer": optimizer}
    if keywords.get("schedulers"):  # The parts of a SequentialLR or a ChainedScheduler need the optimizer too.
        options["schedulers"] = [make(optimizer=optimizer) for make in keywords["schedulers"]]
    mode = inspect.signature(factory).parameters.get("mode")
    # CyclicLR has a `mode` too, but it means something else.
    if mode and "mode" not in keywords and mode.default in ("min", "max", mode.empty):
        options["mode"] = monitor_mode
    scheduler = factory(**options)
    if isinstance(scheduler, tuple):  # timm's factory also returns a number of epochs.
        return scheduler[0]
    return scheduler


def _follows_metric(scheduler: Any) -> bool:
    """Return whether a scheduler is a ReduceLROnPlateau, wraps one as timm's does, or has a `step(metric)`."""
    for candidate in (scheduler, *vars(scheduler).values()):
        if isinstance(candidate, ReduceLROnPlateau):
            return True
    parameters = list(inspect.signature(scheduler.step).parameters.values())
    if not parameters or hasattr(scheduler, "step_update"):
        return False
    first = parameters[0]
    if first.kind is not first.POSITIONAL_OR_KEYWORD:
        return False
    return first.default is first.empty or first.name in METRIC_ARGUMENTS
