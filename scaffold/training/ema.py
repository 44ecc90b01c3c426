"""An exponential moving average of a module's parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from scaffold.distributed.collectives import all_gather_object, local_part, shard_like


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
