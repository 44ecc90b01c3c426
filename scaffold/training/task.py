"""What a step means: the loss, the metrics, the pictures."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import nn

from scaffold.distributed import world_size
from scaffold.distributed.gradients import copy_from_main
from scaffold.distributed.parallel import shard_like
from scaffold.errors import Mistake, listed
from scaffold.seeding import reseed
from scaffold.training.batches import Batch
from scaffold.training.ema import Ema
from scaffold.training.learner import Learner
from scaffold.training.recipe import Recipe


class Task:
    """Subclass it and write `forward`. Every attribute that has a `state_dict` goes into checkpoints."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.model, self.recipe = model, recipe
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
        """`train_step`, and what must surround it whatever it does."""
        if type(self).train_step is not Task.train_step:  # It may draw outside an update.
            reseed(batch.seed, "step", batch.step, device=self.recipe.device)
        values = self.train_step(batch)
        if self.ema:
            self.ema.update()
        if self._buffered:  # Only rank 0's buffers are saved, so all ranks evaluate and go on with those.
            copy_from_main(buffer for module in self._buffered for buffer in module.buffers())
        return values

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, no gradients, the chosen precision, and the averaged weights if there are any."""
        modes = {each: each.training for module in self.parts(nn.Module).values() for each in module.modules()}
        for module in self.parts(nn.Module).values():
            module.eval()
        try:
            with self.ema.applied() if self.ema else nullcontext(), torch.no_grad(), self.learner.autocast():
                yield
        finally:
            for module, training in modes.items():
                module.train(training)

    def parts(self, kind: type = object) -> dict[str, Any]:
        """What the task holds that has a `state_dict`, also within lists and dicts, by name."""
        parts = dict(_stateful(vars(self)))
        held = {each for part in parts.values() if isinstance(part, nn.Module) for each in part.modules()}
        for name, part in list(parts.items()):
            if isinstance(part, Learner) and part.module not in held:
                parts[f"{name}.module"] = part.module
        return {name: part for name, part in parts.items() if isinstance(part, kind)}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parts = self.parts()
        if differing := state.keys() ^ parts.keys():
            raise Mistake(f"Only one of the checkpoint and the task holds {listed(sorted(differing))}.")
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                for key, current in part.state_dict().items():
                    if key in state[name]:
                        state[name][key] = shard_like(state[name][key], current)
            try:
                part.load_state_dict(state[name])
            except RuntimeError as error:
                raise Mistake(f"The checkpoint does not fit {name}: {' '.join(str(error).split())[:400]}") from error

    @cached_property
    def _buffered(self) -> dict[nn.Module, None]:
        modules = [learner.module for learner in self.parts(Learner).values()] if world_size() > 1 else []
        return dict.fromkeys(module for module in modules if list(module.buffers()))


def _stateful(container: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if hasattr(value, "state_dict"):
            yield f"{prefix}{key}", value
        elif isinstance(value, dict | list | tuple):
            yield from _stateful(value, f"{prefix}{key}.")
