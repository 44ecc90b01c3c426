"""`Task`, the class that users subclass to define their loss, metrics and images."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from scaffold.errors import Mistake
from scaffold.loading.batch import Batch
from scaffold.training.ema import Ema
from scaffold.training.learner import Learner
from scaffold.training.recipe import Recipe
from scaffold.training.stepper import stepper_of
from scaffold.training.task_state import load_parts, save_parts, saved_parts


class Task:
    """Defines what a step computes. Subclass it, and write `forward`.

    A checkpoint holds whatever the steps have changed in the objects that the task holds.
    """

    # The library keeps what it knows about the task in this slot, so that `vars(task)` has only the user's attributes.
    __slots__ = ("__dict__", "__weakref__", "_stepper")

    unsaved: tuple[str, ...] = ()
    """Attribute paths that checkpoints leave out, such as `"model.cache"`."""
    pickled: tuple[str, ...] = ()
    """Attribute paths of objects to save with pickle, because their state is in C code, as a simulator's is."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.model = model
        self.recipe = recipe
        self.learner = Learner(model, recipe)
        self.ema: Ema | None = None
        if recipe.ema is not None:
            self.ema = Ema(model, recipe.ema, recipe.ema_warmup)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in RESERVED:
            _check_reserved_name(name, value)
        super().__setattr__(name, value)

    def forward(self, batch: Any) -> Mapping[str, Any]:
        """Return the per-sample values of one micro-batch, with "loss" among them. The library averages them.

        If `forward`, `summarize` or `illustrate` has a parameter named `split`, it is given "train", "val", "test" or
        "val/NAME".
        """
        raise NotImplementedError

    def train_step(self, batch: Batch) -> Mapping[str, Any]:
        """Update the model once, and return the values to log. Override it to train several models."""
        return self.learner.update(self.forward, batch)

    def summarize(self, outputs: Any) -> Mapping[str, Any]:
        """Return metrics that are not means, such as AUROC, given the "outputs" of a whole evaluation in order."""
        return {}

    def illustrate(self, batch: Any) -> Mapping[str, Any]:
        """Return images and text to log with an evaluation, given its first micro-batch."""
        return {}

    def predict(self, batch: Any) -> Any:
        """Return what `scaffold predict` writes for a micro-batch: a tensor, or a dict of columns by name.

        Each column is a tensor, an array or a list, with one entry for each sample.
        """
        raise Mistake(f"{type(self).__name__} has no method `predict(self, batch)`. Add one to the class.")

    def step(self, batch: Batch) -> Mapping[str, Any]:
        """Run one whole step: `train_step`, and then the EMA, the schedules and the buffer sync between ranks."""
        stepper = stepper_of(self)
        stepper.begin(batch)
        values: Mapping[str, Any] = {}
        if batch.step in self.recipe.skip_steps:
            stepper.skip(batch)
        else:
            has_own_train_step = type(self).train_step is not Task.train_step
            stepper.prepare_train_step(batch, reseed=has_own_train_step)
            values = self.train_step(batch) or {}
        stepper.end(batch, values)
        return values

    def evaluating(self) -> AbstractContextManager[None]:
        """Return a context with eval mode, no gradients, the chosen precision, and the EMA weights if there are any."""
        return stepper_of(self).evaluating()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each attribute that has a `state_dict`, also inside lists and dicts, by its path."""
        return save_parts(saved_parts(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. The keys must match the task's attributes exactly."""
        load_parts(saved_parts(self), state)


# The attribute names that the library uses on a task, each with the type that it must have.
METHOD = FunctionType | MethodType | partial
RESERVED: dict[str, Any] = {
    "recipe": Recipe,
    "learner": Learner,
    "ema": Ema | None,
    "unsaved": tuple | list | str,
    "pickled": tuple | list | str,
    "step": METHOD,
    "evaluating": METHOD,
    "state_dict": METHOD,
    "load_state_dict": METHOD,
    "forward": Callable,
    "train_step": Callable,
    "summarize": Callable,
    "illustrate": Callable,
}


def check_names(task: Task) -> None:
    """Raise a `Mistake` if the task's class uses a reserved name for something else, such as its own `step` method."""
    for name in RESERVED:
        _check_reserved_name(name, getattr(task, name))
    for name, arguments in (("step", [None]), ("evaluating", [])):
        signature = inspect.signature(getattr(task, name))
        try:
            signature.bind(*arguments)
        except TypeError:
            raise _name_is_reserved(name, "method") from None


def _check_reserved_name(name: str, value: Any) -> None:
    if not isinstance(value, RESERVED[name]):
        raise _name_is_reserved(name, type(value).__name__)


def _name_is_reserved(name: str, what: str) -> Mistake:
    return Mistake(f"A task's `{name}` is taken, so rename this {what}. The reserved names are {', '.join(RESERVED)}.")
