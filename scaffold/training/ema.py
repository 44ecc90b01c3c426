"""An exponential moving average of a module's parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from scaffold.distributed.parallel import local, shard_like


class Ema:
    """Holds tensors only: `AveragedModel` copies the module, which a sharded one does not allow."""

    def __init__(self, module: nn.Module, decay: float) -> None:
        self.module, self.blend = module, get_ema_multi_avg_fn(decay)
        self.averages = {each: each.detach().clone() for each in module.parameters() if each.requires_grad}

    @torch.no_grad()
    def update(self) -> None:
        self.blend([local(each) for each in self.averages.values()], [local(each) for each in self.averages], None)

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
        for name, parameter in self.module.named_parameters():
            if parameter in self.averages:
                self.averages[parameter].copy_(shard_like(state[name], parameter))

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, average in self.averages.items():
            held = local(parameter).clone()
            local(parameter).copy_(local(average))
            local(average).copy_(held)
