"""What a step means: the loss, the metrics, the pictures."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from scaffold.errors import Mistake
from scaffold.loading.batch import Batch
from scaffold.state.rngs import RngSet
from scaffold.training.learner import Ema, Learner
from scaffold.training.metric_objects import settle_metrics
from scaffold.training.recipe import Recipe
from scaffold.training.task_state import load_parts, of_kind, parts_of, save_parts, saved_parts


class Task:
    """Subclass it and write `forward`. A run saves whatever the steps change in the objects that it holds."""

    unsaved: tuple[str, ...] = ()
    """Paths such as `"model.cache"`, of what checkpoints leave out."""
    pickled: tuple[str, ...] = ()
    """Paths of objects that are saved whole with pickle, because their state lies in C, as a simulator's does."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.model = model
        self.recipe = recipe
        self.learner = Learner(model, recipe)
        self.ema = None if recipe.ema is None else Ema(model, recipe.ema, recipe.ema_warmup)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in TAKEN:
            check_name_is_free(name, value)
        super().__setattr__(name, value)

    def forward(self, batch: Any) -> Mapping[str, Any]:
        """Per-sample values for one micro-batch, "loss" among them. The library takes their means.

        If this, `summarize` or `illustrate` has a parameter `split`, that gets "train", "val", "test" or "val/NAME".
        """
        raise NotImplementedError

    def train_step(self, batch: Batch) -> Mapping[str, Any]:
        """Override this for anything other than one update of one model."""
        return self.learner.update(self.forward, batch)

    def summarize(self, outputs: Any) -> Mapping[str, Any]:
        """Results that are not means, from the "outputs" of every `forward` of an evaluation, in order."""
        return {}

    def illustrate(self, batch: Any) -> Mapping[str, Any]:
        """Images and text to log with an evaluation, given its first micro-batch."""
        return {}

    def step(self, batch: Batch) -> Mapping[str, Any]:
        """Run `train_step`, then update the EMA and copy rank 0's buffers to the other ranks."""
        batch.generators = generators_of(self)
        self._unfreeze_if_due(batch.step)
        begin_step(self, batch)
        values: Mapping[str, Any] = {}
        if batch.step in self.recipe.skip_steps:
            for learner in self._learners_found:
                learner.skip(batch)
        else:
            if type(self).train_step is not Task.train_step:  # A user's own may draw random numbers outside an update.
                batch.generators.reseed(batch.seed, "step", batch.step, device=self.recipe.device)
            if self.ema:
                self.ema.follow_unfreezing()
            values = self.train_step(batch) or {}
        if self.ema and batch.skipped_updates < max(batch.updates, 1):
            self.ema.update(batch.step)
        for learner in self._learners_found:
            learner.end_step()
            learner.strategy.sync_buffers()
        batch.stepped = True
        if batch.after_step:
            batch.after_step(values)
        return values

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, no gradients, the chosen precision, and the averaged weights if there are any."""
        parts = self.parts()
        modules = of_kind(parts, nn.Module).values()
        learners = of_kind(parts, Learner).values()
        was_training = [(submodule, submodule.training) for module in modules for submodule in module.modules()]
        for module in modules:
            module.eval()
        try:
            with ExitStack() as stack:
                for learner in learners:
                    stack.enter_context(learner.evaluation_weights())
                if self.ema:
                    stack.enter_context(self.ema.applied())
                stack.enter_context(torch.no_grad())
                for learner in learners:
                    stack.enter_context(learner.strategy.evaluating())
                if self.recipe.compile:  # An evaluation's shapes would use up the recompilations that torch allows.
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                with self.learner.autocast():
                    yield
        finally:
            for submodule, training in was_training:
                submodule.train(training)

    def parts(self, kind: type = object) -> dict[str, Any]:
        """What the task holds that has a `state_dict`, also within lists and dicts, by name."""
        return of_kind(parts_of(self), kind)

    def state_dict(self) -> dict[str, Any]:
        """The state of each of the task's `parts`, by name. A module has the weights that its optimizer would score."""
        return save_parts(saved_parts(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore each part. The checkpoint must have state for exactly the parts that the task has."""
        load_parts(saved_parts(self), state)

    def _unfreeze_if_due(self, step: int) -> None:
        if self.recipe.freeze_until is not None and step > self.recipe.freeze_until:
            for parameter in self._frozen_until_then:
                parameter.requires_grad_(True)

    @cached_property
    def _frozen_until_then(self) -> set[nn.Parameter]:
        return {parameter for name, parameter in self.model.named_parameters() if name in self.recipe.frozen_names}

    @cached_property
    def _learners_found(self) -> Iterable[Learner]:
        return list(dict.fromkeys(self.parts(Learner).values()))


# The names that the library uses on a task, each with what it must hold.
METHOD = FunctionType | MethodType | partial
TAKEN: dict[str, Any] = {
    "recipe": Recipe,
    "learner": Learner,
    "ema": Ema | None,
    **dict.fromkeys(("unsaved", "pickled"), tuple | list | str),
    **dict.fromkeys(("step", "parts", "evaluating", "state_dict", "load_state_dict"), METHOD),
    **dict.fromkeys(("forward", "train_step", "summarize", "illustrate"), Callable),
}


def check_name_is_free(name: str, value: Any) -> None:
    if not isinstance(value, TAKEN[name]):
        kind = type(value).__name__
        raise Mistake(f"A task's `{name}` is taken, so give this {kind} another name. Taken are {', '.join(TAKEN)}.")


def check_names(task: Task) -> None:
    """The same for what its class defines: a method must take the arguments that the library calls it with."""
    for name in TAKEN:
        check_name_is_free(name, getattr(task, name))
    for name, arguments in (("step", [None]), ("parts", [object]), ("evaluating", [])):
        try:
            inspect.signature(getattr(task, name)).bind(*arguments)
        except TypeError:
            raise Mistake(f"A task's `{name}` is taken, so rename this method. Taken are {', '.join(TAKEN)}.") from None


def begin_step(task: Task, batch: Batch) -> None:
    """`Task.step` calls it, and so does a run, for a loop that makes its own updates."""
    settle_metrics(task)
    for learner in task._learners_found:
        learner.begin_step(batch)


def end_step(task: Task) -> None:
    for learner in task._learners_found:
        learner.end_step()


def generators_of(task: Task) -> RngSet:
    """The generators to seed for a task's steps and evaluations. They are looked for at the first call."""
    if "_generators_found" not in vars(task):
        # A stream that the task holds is left to its own reader.
        vars(task)["_generators_found"] = RngSet(task, task.state_dict, stop_at=(IterableDataset,))
    return vars(task)["_generators_found"]
