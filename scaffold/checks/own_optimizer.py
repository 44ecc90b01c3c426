"""Checks that the optimizer which trains a module is the one that the config describes and the log reports on."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from scaffold.base.findings import Finding
from scaffold.checks.base import Check
from scaffold.training import Batch, Task
from scaffold.training.parts import Parts


class OwnOptimizerCheck(Check):
    """Finds an optimizer of the user's that steps a learner's parameters, while that learner has made no update."""

    def __init__(self, task: Task) -> None:
        self._idle = list(Parts.of(task).learners.values())
        self._stepped: list[Optimizer] = []
        self._hook: RemovableHandle | None = None

    def before_step(self, batch: Batch) -> Iterable[Finding]:
        if self._idle:
            self._hook = register_optimizer_step_post_hook(lambda optimizer, *_: self._stepped.append(optimizer))
        return ()

    def after_step(self, batch: Batch, values: Mapping[str, Any]) -> Iterable[Finding]:
        if self._hook is None:
            return ()
        self._hook.remove()
        self._hook = None
        stepped, self._stepped = self._stepped, []
        self._idle = [learner for learner in self._idle if not learner.has_updated]
        return self._find_among(stepped)

    def _find_among(self, stepped: list[Optimizer]) -> Iterator[Finding]:
        for learner in self._idle:
            own = [updater.optimizer for updater in learner.updaters]
            parameters = set(learner.parameters)
            for optimizer in stepped:
                if optimizer not in own and any(parameters.intersection(g["params"]) for g in optimizer.param_groups):
                    yield Finding(
                        "own_optimizer",
                        f"Your own {type(optimizer).__name__} trains the model, so the config's optimizer, schedule "
                        "and clip_norm have no effect. Write `optimizer = task.learner.optimizer` in its place, and "
                        "set it up under `optimizer` in the config. Or hand yours over before the first step, with "
                        "`task.learner.optimizer = optimizer`.",
                    )
