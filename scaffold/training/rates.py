"""Setting each step's learning rates: from a function of the step, or from a torch or timm scheduler."""

from typing import Any

from scaffold.training.optimizers import Updater
from scaffold.training.recipe import Recipe


class Rates:
    """The schedule of a learner's optimizers. A scheduler drives the first one, and the others follow in proportion.

    A scheduler never sees `lr_factors`: some, such as OneCycleLR, would overwrite them.
    """

    def __init__(self, updaters: list[Updater], recipe: Recipe) -> None:
        self.updaters = updaters
        self.recipe = recipe
        self.scheduler = recipe.make_scheduler(updaters[0].optimizer)
        self.follows_scores = "Plateau" in type(self.scheduler).__name__
        self._is_timm = hasattr(self.scheduler, "step_update")
        self._step = 0
        self._scheduled: list[Any] = []  # the rates that the scheduler has set, which have no factors
        self.latest = self._rates(step=None)  # of each parameter group, in the latest update

    def begin_step(self, step: int) -> None:
        """Give each parameter group its rate for this step."""
        self._step = step
        self.latest = self._rates(step)
        if self.scheduler is not None:
            self._scheduled = [group["lr"] for group in self.updaters[0].optimizer.param_groups]
        rates = iter(self.latest)
        for updater in self.updaters:
            for group in updater.optimizer.param_groups:
                group["lr"] = next(rates)

    def end_step(self) -> None:
        """Give a scheduler its own rates back, and move it on."""
        if self.scheduler is None:
            return
        for group, rate in zip(self.updaters[0].optimizer.param_groups, self._scheduled, strict=True):
            group["lr"] = rate
        if self.follows_scores:
            return
        if self._is_timm:  # It heeds one of these two, by its `t_in_epochs`. Either way, its unit here is a step.
            self.scheduler.step(self._step)
            self.scheduler.step_update(self._step)
        else:
            self.scheduler.step()

    def skip_step(self, step: int) -> None:
        """Move on past a step that makes no update."""
        self.begin_step(step)
        self.end_step()

    def observe(self, score: float) -> None:
        """Give the monitored metric to a schedule that depends on it."""
        if self.scheduler is None or not self.follows_scores:
            return
        if self._is_timm:
            self.scheduler.step(self._step, score)
        else:
            self.scheduler.step(score)

    def _rates(self, step: int | None) -> list[Any]:
        leader = self.updaters[0]
        if self.scheduler is None:
            rates = []
            share = 1 if step is None else self.recipe.schedule(step=step, steps=self.recipe.steps)
            others = self.updaters
        else:
            groups = leader.optimizer.param_groups
            rates = [group["lr"] * factor for group, factor in zip(groups, leader.factors, strict=True)]
            share = groups[0]["lr"] / leader.configured[0]["lr"] if leader.configured[0]["lr"] else 0
            others = self.updaters[1:]
        for updater in others:
            pairs = zip(updater.configured, updater.factors, strict=True)
            rates += [configured["lr"] * factor * share for configured, factor in pairs]
        return rates
