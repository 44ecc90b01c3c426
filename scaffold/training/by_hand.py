"""A learner's optimizer, when the user's own code calls `backward` and `step`, as a DDP script does."""

import logging
from typing import TYPE_CHECKING, Any

from scaffold.distributed import world_size
from scaffold.errors import Mistake
from scaffold.loading.batch import Batch
from scaffold.training.recipe import PRECISIONS

if TYPE_CHECKING:
    from scaffold.training.learner import Learner

log = logging.getLogger(__name__)


class StepsByHand:
    """Hooks that do what `Learner.update` does after each backward pass, and around the optimizer's step."""

    def __init__(self, learner: "Learner") -> None:
        self.learner = learner
        self.batch: Batch | None = None  # of the step in progress
        # Once a run has used `update`, the user's own backward passes are taken to be for something else, such as an
        # attack on the inputs. If a step by hand follows one after all, the gradients are averaged only then.
        self.is_expected = True
        self.has_autocast = False
        self._has_checked_options = False

    def begin_step(self, batch: Batch) -> None:
        self.batch = batch
        if self.is_expected:
            self.learner.follow_freezing()
            self.learner.strategy.average_after_backward(lambda: not batch.is_in_update)

    def end_step(self) -> None:
        self.batch = None
        if self.is_expected:
            self.learner.strategy.average_after_backward(None)

    def give_way_to_update(self) -> None:
        if self.is_expected:
            self.learner.strategy.average_after_backward(None)
            self.is_expected = False

    def before_optimizer_step(self, *_hook_arguments: Any) -> None:
        if self.batch is None or self.batch.is_in_update:
            return
        if not self._has_checked_options:
            self._has_checked_options = True
            self._check_options()
        self.batch.updates += 1
        self.learner.strategy.average_unless_done()
        self.learner.clip()
        self.learner.rates.apply()

    def after_optimizer_step(self, *_hook_arguments: Any) -> None:
        if self.batch is not None and not self.batch.is_in_update:
            self.learner.rates.withdraw()

    def _check_options(self) -> None:
        recipe = self.learner.recipe
        if len(self.learner.updaters) > 1:
            raise Mistake("`learner.optimizer` is only the first of several optimizers; use `learner.update` instead.")
        lacks_autocast = PRECISIONS[recipe.precision] is not None and not self.has_autocast
        ignored = {
            "precision=fp16's scaling of the loss": self.learner.scaler is not None,
            f"precision={recipe.precision}, outside `with learner.autocast():`": lacks_autocast,
            "on_nonfinite=skip": recipe.skip_nonfinite,
            "determinism=exact's promise across numbers of processes": recipe.exact and world_size() > 1,
        }
        if names := "; ".join(name for name, is_asked_for in ignored.items() if is_asked_for):
            log.warning("An optimizer that is stepped by hand goes without %s. `learner.update` has all.", names)
