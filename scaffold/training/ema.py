"""The exponential moving average (EMA) of a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from scaffold.base.markers import SavesOwnState
from scaffold.distributed.collectives import all_gather_object, local_part, shard_like
from scaffold.state.hashing import hash_of


class Ema(SavesOwnState):
    """Keeps a moving average of each trainable parameter of a module.

    Only tensors are stored. torch's `AveragedModel` copies the whole module, which FSDP does not allow.
    """

    def __init__(self, module: nn.Module, decay: float, warmup: bool = False) -> None:
        self.module = module
        self.decay = decay
        self.warmup = warmup
        self.averages: dict[nn.Parameter, Tensor] = {}
        self.frozen = list(module.parameters())  # These have never been trained, so each is its own average.
        self.follow_unfreezing()

    def follow_unfreezing(self) -> None:
        """Start averaging the parameters that have become trainable since the last call."""
        unfrozen = [parameter for parameter in self.frozen if parameter.requires_grad]
        for parameter in unfrozen:
            self.averages[parameter] = parameter.detach().clone()
        if unfrozen:
            self._update_frozen()

    @torch.no_grad()
    def update(self, step: int = 0) -> None:
        """Move each average towards its parameter."""
        averages = [local_part(average) for average in self.averages.values()]
        parameters = [local_part(parameter) for parameter in self.averages]
        get_ema_multi_avg_fn(self._decay_at(step))(averages, parameters, None)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, the module holds the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Any]:
        """Return a state dict that the module can load: the averages, with its own buffers and frozen parameters."""
        state = self.module.state_dict()
        state.update(self.named_averages())
        return state

    def named_averages(self) -> dict[str, Tensor]:
        """Return the averages by parameter name. A tied parameter appears under each of its names."""
        named = {}
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if parameter in self.averages:
                named[name] = self.averages[parameter]
        return named

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the averages. Load the module's own weights first. Every rank must call it."""
        for name, parameter in self.module.named_parameters():
            saved = shard_like(state[name], parameter)
            if parameter in self.averages:
                self.averages[parameter].copy_(saved)
                continue
            is_equal_here = hash_of(saved) == hash_of(parameter)  # A quantized tensor may not implement `equal`.
            if not all(all_gather_object(is_equal_here)):  # It was frozen at the start, but has been trained since.
                self.averages[parameter] = torch.empty_like(parameter).copy_(saved)
        self._update_frozen()

    def _decay_at(self, step: int) -> float:
        """With a warm-up, the decay rises as in diffusers, and the first step's weights replace the initial ones."""
        if not self.warmup:
            return self.decay
        if step <= 1:
            return 0
        return min(step / (step + 9), self.decay)

    def _update_frozen(self) -> None:
        self.frozen = [parameter for parameter in self.frozen if parameter not in self.averages]

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, average in self.averages.items():
            weights = local_part(parameter).clone()
            local_part(parameter).copy_(local_part(average))
            local_part(average).copy_(weights)
