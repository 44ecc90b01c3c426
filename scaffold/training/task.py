"""What a step means: the loss, the metrics, the pictures."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import IterableDataset

from scaffold.distributed import world_size
from scaffold.distributed.collectives import all_gather_object
from scaffold.distributed.layout import local_part, shard_like
from scaffold.distributed.replicated import broadcast_tensors
from scaffold.errors import Mistake, listed, one_line
from scaffold.loading.batches import Batch
from scaffold.loading.generators import Generators
from scaffold.training.learner import Learner
from scaffold.training.optimizers import load_optimizer
from scaffold.training.recipe import Recipe


class Task:
    """Subclass it and write `forward`. A run saves its attributes: modules, tensors, numbers and containers."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.model = model
        self.recipe = recipe
        self.learner = Learner(model, recipe)
        self.ema = None if recipe.ema is None else Ema(model, recipe.ema)

    def forward(self, batch: Any) -> Mapping[str, Any]:
        """Per-sample values for one micro-batch, "loss" among them. The library takes their means."""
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
        values: Mapping[str, Any] = {}
        if batch.step in self.recipe.skip_steps:
            for learner in self.parts(Learner).values():
                learner.skip(batch)
        else:
            if type(self).train_step is not Task.train_step:  # A user's own may draw random numbers outside an update.
                batch.generators.reseed(batch.seed, "step", batch.step, device=self.recipe.device)
            if self.ema:
                self.ema.follow_unfreezing()
            values = self.train_step(batch) or {}
        if self.ema and batch.skipped_updates < max(batch.updates, 1):
            self.ema.update()
        if self._modules_to_sync:
            broadcast_tensors(buffer for module in self._modules_to_sync for buffer in module.buffers())
        batch.stepped = True
        if batch.after_step:
            batch.after_step(values)
        return values

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, no gradients, the chosen precision, and the averaged weights if there are any."""
        modules = self.parts(nn.Module).values()
        was_training = {submodule: submodule.training for module in modules for submodule in module.modules()}
        for module in modules:
            module.eval()
        try:
            with ExitStack() as stack:
                for learner in self.parts(Learner).values():
                    stack.enter_context(learner.evaluation_weights())
                if self.ema:
                    stack.enter_context(self.ema.applied())
                stack.enter_context(torch.no_grad())
                for learner in self.parts(Learner).values():
                    if learner.gatherer:
                        stack.enter_context(learner.gatherer.active())
                if self.recipe.compile:  # An evaluation's shapes would use up the recompilations that torch allows.
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                with self.learner.autocast():
                    yield
        finally:
            for submodule, training in was_training.items():
                submodule.train(training)

    def parts(self, kind: type = object) -> dict[str, Any]:
        """What the task holds that has a `state_dict`, also within lists and dicts, by name."""
        parts = dict(_with_state_dict(vars(self)))
        held = {module for part in parts.values() if isinstance(part, nn.Module) for module in part.modules()}
        for name, part in list(parts.items()):
            if isinstance(part, Learner) and part.module not in held:
                parts[f"{name}.module"] = part.module
        return {name: part for name, part in parts.items() if isinstance(part, kind)}

    def state_dict(self) -> dict[str, Any]:
        """The state of each of the task's `parts`, by name. A module has the weights that its optimizer would score."""
        parts = self.parts()
        state = {name: part.state_dict() for name, part in parts.items()}
        for learner in self.parts(Learner).values():
            if any(updater.is_schedule_free for updater in learner.updaters):
                with learner.evaluation_weights():
                    for name in (name for name, part in parts.items() if part is learner.module):
                        state[name] = copy.deepcopy(learner.module.state_dict())
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore each part. The checkpoint must have state for exactly the parts that the task has."""
        parts = self.parts()
        if unknown := sorted(state.keys() - parts.keys()):
            raise Mistake(f"The checkpoint has state for {listed(unknown)}, but the task has no such attribute.")
        if missing := sorted(parts.keys() - state.keys()):
            raise Mistake(f"The task has {listed(missing)}, but the checkpoint has no state for it.")
        modules_first = sorted(parts.items(), key=lambda item: not isinstance(item[1], nn.Module))
        for name, part in modules_first:
            if isinstance(part, nn.Module):
                for key, current in part.state_dict().items():
                    if key in state[name]:
                        state[name][key] = shard_like(state[name][key], current)
            try:
                if isinstance(part, torch.optim.Optimizer):
                    load_optimizer(part, state[name])
                else:
                    part.load_state_dict(state[name])
            except RuntimeError as error:
                raise Mistake(f"The checkpoint does not fit {name}: {one_line(error)[:400]}") from error

    def _unfreeze_if_due(self, step: int) -> None:
        if self.recipe.freeze_until is not None and step > self.recipe.freeze_until:
            for parameter in self._frozen_until_then:
                parameter.requires_grad_(True)

    @cached_property
    def _frozen_until_then(self) -> set[nn.Parameter]:
        return {parameter for name, parameter in self.model.named_parameters() if name in self.recipe.frozen_names}

    @cached_property
    def _modules_to_sync(self) -> Iterable[nn.Module]:
        """The trained modules that have buffers, such as BatchNorm statistics, which each rank updates differently."""
        learners = self.parts(Learner).values() if world_size() > 1 else ()
        # As the keys of a dict, because `parts` would take the items of a list for further state to save.
        return dict.fromkeys(learner.module for learner in learners if list(learner.module.buffers()))


def generators_of(task: Task) -> Generators:
    """The generators to seed for a task's steps and evaluations. They are looked for at the first call."""
    if "_generators_found" not in vars(task):
        # A stream that the task holds is left to its own reader.
        vars(task)["_generators_found"] = Generators(task, task.state_dict, stop_at=(IterableDataset,))
    return vars(task)["_generators_found"]


def _with_state_dict(container: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if hasattr(value, "state_dict"):
            yield f"{prefix}{key}", value
        elif isinstance(value, dict | list | tuple):
            yield from _with_state_dict(value, f"{prefix}{key}.")


class Ema:
    """The averages of a module's trainable parameters.

    It holds tensors only. torch's `AveragedModel` copies the module, which FSDP does not allow.
    """

    def __init__(self, module: nn.Module, decay: float) -> None:
        self.module = module
        self.blend = get_ema_multi_avg_fn(decay)
        self.averages: dict[nn.Parameter, torch.Tensor] = {}
        self.frozen = list(module.parameters())  # They have never changed, so each is its own average.
        self.follow_unfreezing()

    def follow_unfreezing(self) -> None:
        """Begin an average for each parameter that has become trainable."""
        if any(parameter.requires_grad for parameter in self.frozen):
            for parameter in filter(lambda parameter: parameter.requires_grad, self.frozen):
                self.averages[parameter] = parameter.detach().clone()
            self.frozen = [parameter for parameter in self.frozen if parameter not in self.averages]

    @torch.no_grad()
    def update(self) -> None:
        """Move each average towards its parameter."""
        averages = [local_part(average) for average in self.averages.values()]
        parameters = [local_part(parameter) for parameter in self.averages]
        self.blend(averages, parameters, None)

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
        """The averages, by each name that their parameters have."""
        parameters = self.module.named_parameters(remove_duplicate=False)
        return {name: self.averages[parameter] for name, parameter in parameters if parameter in self.averages}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the averages from what `state_dict` returned."""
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
