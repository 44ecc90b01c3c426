"""An exponential moving average of a module's parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from scaffold.distributed.parallel import local_part, shard_like


class Ema:
    """The averages of a module's trainable parameters.

    It holds tensors only. torch's `AveragedModel` copies the module, which FSDP does not allow.
    """

    def __init__(self, module: nn.Module, decay: float) -> None:
        self.module = module
        self.blend = get_ema_multi_avg_fn(decay)
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self.averages = {parameter: parameter.detach().clone() for parameter in trainable}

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
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            state[name] = self.averages.get(parameter, state[name])
        return state

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the averages from what `state_dict` returned."""
        for name, parameter in self.module.named_parameters():
            if parameter in self.averages:
                self.averages[parameter].copy_(shard_like(state[name], parameter))

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, average in self.averages.items():
            held = local_part(parameter).clone()
            local_part(parameter).copy_(local_part(average))
            local_part(average).copy_(held)
