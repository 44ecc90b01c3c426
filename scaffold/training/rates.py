"""The learning rates of a learner's optimizers: from a function of the step, from a scheduler, or set by hand."""

import inspect
import logging
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from scaffold.errors import Mistake
from scaffold.training.optimizers import Updater

log = logging.getLogger(__name__)
TO_ADD_PARAMETERS = (
    "Make each parameter in the model's constructor, frozen, and call `requires_grad_(True)` when it is to train. "
    "`lr_factors` gives it a rate of its own."
)
CYCLED = ("momentum", "betas")  # what a scheduler such as OneCycleLR sets beside the rate


class Rates:
    """A scheduler moves on once a step, however many updates that has.

    It drives the groups that the first optimizer began with, and any others follow in proportion. It never sees
    `lr_factors`, which some would overwrite: the groups have those only from `apply` to `withdraw`.
    """

    def __init__(self, updaters: list[Updater], schedule: Callable[..., Any], steps: int, monitor_mode: str) -> None:
        self.updaters = updaters
        self.schedule = schedule
        self.steps = steps
        self.scheduler: Any = None
        if is_scheduler(schedule):
            with self._as_scheduler_knows_it():
                self.scheduler = make_scheduler(schedule, updaters[0].optimizer, monitor_mode)
        self._is_timm = hasattr(self.scheduler, "step_update")
        self.follows_scores = self.scheduler is not None and _follows_scores(self.scheduler)
        self.by_hand: dict[int, Any] = {}  # by a group's number, a rate that has taken the place of the function's
        self.latest = self._rates(step=None)  # of each parameter group, in the latest update
        self.step = 0
        self.scores_seen = 0  # by timm's plateau scheduler, whose warm-up counts in the same unit as its patience
        self._has_ended = True
        self._scheduled: list[Any] = []  # the scheduler's own rates, while the groups have others
        self._we_stepped_it = False
        self._last_epoch: Any = None  # the scheduler's count of its steps
        self.note_groups()

    def begin_step(self, step: int) -> None:
        if step != self.step:
            self.end_step()
            self.step = step
            self._has_ended = False

    def apply(self) -> None:
        """Give each group its rate for an update in this step."""
        groups = self._groups()
        if self.scheduler is None:
            self.take_rates_set_by_hand()
        else:
            self.withdraw()  # One optimizer may step another.
            self._scheduled = [group["lr"] for group in groups[: self.updaters[0].first_groups]]
        if len(groups) > self.updaters[0].first_groups:
            self._follow_cycled(groups)
        self.latest = self._left = self._rates(self.step)
        if len(groups) != len(self.latest):
            raise Mistake(f"A learner's optimizer takes no `add_param_group`. {TO_ADD_PARAMETERS}")
        for group, rate in zip(groups, self.latest, strict=True):
            group["lr"] = rate

    def withdraw(self) -> None:
        """After an update, give a scheduler its own rates back."""
        if self._scheduled:
            for group, rate in zip(self._groups(), self._scheduled, strict=False):
                group["lr"] = rate
            self._scheduled = []

    def end_step(self) -> None:
        if self._has_ended or self.scheduler is None:
            return
        self._has_ended = True
        if self.follows_scores:
            return
        is_stepped_by_hand = getattr(self.scheduler, "last_epoch", None) != self._last_epoch
        if is_stepped_by_hand and self._we_stepped_it:
            log.warning(
                "The scheduler is stepped for you after each training step; remove your own call of its `step`."
            )
        elif not is_stepped_by_hand:
            # It would warn of a first step that has had no update.
            with (
                self._as_scheduler_knows_it(),
                warnings.catch_warnings(action="ignore") if self.step == 1 else nullcontext(),
            ):
                self._step_scheduler()
        self._we_stepped_it = not is_stepped_by_hand
        self._last_epoch = getattr(self.scheduler, "last_epoch", None)

    def observe(self, score: float) -> None:
        self.end_step()
        if self.follows_scores:
            self.scores_seen += self._is_timm
            with self._as_scheduler_knows_it():
                self.scheduler.step(*([self.scores_seen] if self._is_timm else []), score)

    def continue_count(self, scores_seen: int | None) -> None:
        """Once the scheduler is loaded. Earlier releases saved no count, so its own stands in."""
        if self._is_timm and self.follows_scores:
            self.scores_seen = scores_seen or self.scheduler.state_dict().get("last_epoch", 0)

    def note_groups(self) -> None:
        """Call it once the groups or the scheduler are made or loaded, so that this is not taken for the user's."""
        self._left = [group["lr"] for group in self._groups()]
        self._last_epoch = getattr(self.scheduler, "last_epoch", None)

    def take_rates_set_by_hand(self) -> None:
        """A rate that the loop has written into a group stays, as in a plain loop. A scheduler reads it itself."""
        if self.scheduler is not None:
            return
        is_first = not self.by_hand
        for number, (group, left) in enumerate(zip(self._groups(), self._left, strict=False)):
            if group["lr"] is not left and group["lr"] != left:
                self.by_hand[number] = group["lr"]
        if is_first and self.by_hand:
            self._warn_of_clash()

    def rate_at(self, step: int) -> float:
        """The first group's. Of a scheduler, only that of its latest step is known."""
        return float((self.latest[0] if self.scheduler else self._rates(step)[0]) or 0)

    def describe(self) -> str | None:
        if self.scheduler is None:
            return None
        when = "after each validation, with monitor.metric" if self.follows_scores else "once after each training step"
        return f"{type(self.scheduler).__name__} is stepped {when}."

    def _groups(self) -> list[dict[str, Any]]:
        return [group for updater in self.updaters for group in updater.optimizer.param_groups]

    def _rates(self, step: int | None) -> list[Any]:
        leader = self.updaters[0]
        if self.scheduler is None:
            driven = []
            share = 1 if step is None else self.schedule(step=step, steps=self.steps)
        else:
            driven = leader.optimizer.param_groups[: leader.first_groups]
            share = driven[0]["lr"] / leader.configured[0]["lr"] if leader.configured[0]["lr"] else 0
        rates: list[Any] = []
        for updater in self.updaters:
            for configured, factor in zip(updater.configured, updater.factors, strict=True):
                if len(rates) < len(driven):
                    rates.append(_scaled(driven[len(rates)]["lr"], factor))
                    continue
                if len(rates) == leader.first_groups and 0 in self.by_hand:  # The loop may never have seen these.
                    share = self.by_hand[0] / (leader.configured[0]["lr"] * leader.factors[0] or 1)
                rates.append(self.by_hand.get(len(rates), _scaled(_scaled(configured["lr"], factor), share)))
        return rates

    def _follow_cycled(self, groups: list[dict[str, Any]]) -> None:
        leader = self.updaters[0]
        for group in groups[leader.first_groups : len(leader.factors)]:
            group.update({key: groups[0][key] for key in CYCLED if groups[0].get(key) != leader.configured[0].get(key)})

    def _step_scheduler(self) -> None:
        if self._is_timm:  # It heeds one of these two, by its `t_in_epochs`. Either way, its unit here is a step.
            self.scheduler.step(self.step)
            self.scheduler.step_update(self.step)
        else:
            self.scheduler.step()

    def _as_scheduler_knows_it(self) -> AbstractContextManager[None]:
        return self.updaters[0].only_groups(self.updaters[0].first_groups)

    def _warn_of_clash(self) -> None:
        probed = {1, self.step or 1, self.steps // 2 or 1, self.steps or 1}
        factors = {factor for updater in self.updaters for factor in updater.factors}
        if any(self.schedule(step=step, steps=self.steps) != 1 for step in probed):
            overruled = "the schedule; use schedule=constant with no warmup"
        elif len(factors) > 1 and len(self.by_hand) > len(set(self.by_hand.values())) == 1:
            overruled = "lr_factors; give each group its own rate"
        else:
            return
        log.warning("A learning rate that is set in `param_groups` is used from then on, and overrules %s.", overruled)


def _scaled(rate: Any, factor: Any) -> Any:
    """A rate of None is one that the optimizer sets itself, as Adafactor can."""
    if rate is None and factor != 1:
        raise Mistake("optimizer.lr is null, so no schedule or lr_factors can act on it; use schedule=constant.")
    return None if rate is None else rate * factor


def is_scheduler(schedule: Callable[..., Any]) -> bool:
    """Whether `schedule` builds a torch LR scheduler, rather than giving a factor for a step."""
    return "optimizer" in inspect.signature(schedule).parameters


def make_scheduler(factory: Callable[..., Any], optimizer: torch.optim.Optimizer, monitor_mode: str) -> Any:
    keywords = getattr(factory, "keywords", {})
    options: dict[str, Any] = {"optimizer": optimizer}
    if keywords.get("schedulers"):  # Those of a SequentialLR or a ChainedScheduler need the optimizer too.
        options["schedulers"] = [make(optimizer=optimizer) for make in keywords["schedulers"]]
    mode = inspect.signature(factory).parameters.get("mode")
    if mode and "mode" not in keywords and mode.default in ("min", "max", mode.empty):  # CyclicLR has other modes.
        options["mode"] = monitor_mode
    made = factory(**options)
    return made[0] if isinstance(made, tuple) else made  # timm's factory returns a number of epochs too.


def _follows_scores(scheduler: Any) -> bool:
    """Whether it is a ReduceLROnPlateau, wraps one as timm's does, or has a `step` that asks for a score."""
    if any(isinstance(each, ReduceLROnPlateau) for each in (scheduler, *vars(scheduler).values())):
        return True
    first = next(iter(inspect.signature(scheduler.step).parameters.values()), None)
    if first is None or first.kind is not first.POSITIONAL_OR_KEYWORD or hasattr(scheduler, "step_update"):
        return False
    return first.default is first.empty or first.name in ("metric", "metrics", "score", "loss", "val_loss")
