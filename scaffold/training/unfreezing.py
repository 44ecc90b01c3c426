"""Keeps a learner's optimizers up to date when parameters are frozen or unfrozen during training."""

import logging
from typing import Any

from torch import nn

from scaffold.errors import Mistake, comma_list
from scaffold.training.optimizers import make_updaters
from scaffold.training.recipe import Recipe
from scaffold.training.updater import StepHooks, Updater

log = logging.getLogger(__name__)


class TrainedParameters:
    """Tracks which of a module's parameters are trained, and gives each an optimizer when it first is.

    A *stage* is a group of parameters that became trainable together. The first stage is those that were trainable when
    the learner was created.
    """

    def __init__(self, module: nn.Module, recipe: Recipe, hooks: StepHooks) -> None:
        self.module = module
        self.recipe = recipe
        self.hooks = hooks
        self.named = dict(module.named_parameters())
        self.updaters: list[Updater] = []  # The learner shares this list, so it is only ever changed in place.
        self.stages: list[list[str]] = []
        self._initial_flags = self._requires_grad_flags()
        self._flags = self._requires_grad_flags()
        trainable = [name for name, parameter in self.named.items() if parameter.requires_grad]
        if trainable:
            self._add_stage(trainable)
        if not self.updaters:
            raise Mistake(f"{type(module).__name__} has no parameter to train; check `freeze`.")

    def has_changed(self) -> bool:
        """Return whether any `requires_grad` has changed since the last call of `follow_changes`."""
        return self._requires_grad_flags() != self._flags

    def follow_changes(self) -> None:
        """Give an optimizer to the parameters that are trainable for the first time."""
        self._flags = self._requires_grad_flags()
        known = set().union(*self.stages)
        unfrozen = [name for name, parameter in self.named.items() if parameter.requires_grad and name not in known]
        if not unfrozen:
            return
        log.info("Now training %s.", comma_list(unfrozen))
        existing_types = {type(updater.optimizer) for updater in self.updaters}
        existing = len(self.updaters)
        self._add_stage(unfrozen)
        self._merge_updaters_after(existing)
        for updater in self.updaters[existing:]:
            if type(updater.optimizer) in existing_types:
                name = type(updater.optimizer).__name__
                log.warning("%s cannot take more parameters, so the unfrozen ones get an optimizer of their own.", name)

    def added_since_construction(self) -> dict[str, nn.Parameter]:
        """Return the trainable parameters that the module has gained, which none of these optimizers knows."""
        known = set(self.named.values())
        added = {}
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad and parameter not in known:
                added[name] = parameter
        return added

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each optimizer, the later stages, and each `requires_grad` that has changed."""
        changed_flags = {}
        for (name, parameter), initial in zip(self.named.items(), self._initial_flags, strict=True):
            if parameter.requires_grad != initial:
                changed_flags[name] = parameter.requires_grad
        first, *others = self.updaters
        return first.state_dict() | {
            "further_optimizers": [updater.state_dict() for updater in others],
            "unfrozen_stages": self.stages[1:],
            "requires_grad": changed_flags,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Repeat the saved unfreezing, and restore the optimizers."""
        existing = len(self.updaters)
        for stage in state["unfrozen_stages"][len(self.stages) - 1 :]:
            for name in stage:
                self.named[name].requires_grad_(True)
            self._add_stage(stage)
        for (name, parameter), initial in zip(self.named.items(), self._initial_flags, strict=True):
            parameter.requires_grad_(state["requires_grad"].get(name, initial))

        saved_updaters = [state, *state["further_optimizers"]]
        if len(saved_updaters) < len(self.updaters):  # They were saved merged, so they must be loaded merged.
            self._merge_updaters_after(existing)
            existing = len(self.updaters)
        # The state of an earlier step, which `load_best` restores, has nothing for the optimizers of later stages.
        for updater, saved in zip(self.updaters, saved_updaters, strict=False):
            updater.load_state_dict(saved)
        self._merge_updaters_after(existing)

    def _requires_grad_flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.named.values()]

    def _add_stage(self, names: list[str]) -> None:
        recipe = self.recipe
        parameters = {name: self.named[name] for name in names}
        updaters = make_updaters(
            self.module, parameters, recipe.optimizer, recipe.lr_factors, recipe.decay_biases_and_norms
        )
        for updater in updaters:
            updater.register_hooks(self.hooks)
        self.stages.append(names)
        self.updaters += updaters

    def _merge_updaters_after(self, count: int) -> None:
        """Merge each updater after the first `count` into an earlier one, if one can take its parameter groups."""
        new_updaters = self.updaters[count:]
        del self.updaters[count:]
        for updater in new_updaters:
            for earlier in self.updaters:
                if earlier.merge(updater):
                    break
            else:
                self.updaters.append(updater)
