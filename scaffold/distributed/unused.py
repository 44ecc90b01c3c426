"""Parameters that get no gradient on some ranks."""

from functools import partial
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from scaffold.distributed.collectives import all_reduce_max
from scaffold.errors import Mistake

CAN_REDUCE_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")  # Older versions of torch cannot.


def no_gradient(name: str) -> Mistake:
    """The error for a parameter that got no gradient, where that is not allowed."""
    return Mistake(f"{name} got no gradient; freeze it, or set distributed.unused_parameters=true.")


class ShardedUsage:
    """Under FSDP, notes which parameters each rank's backward reaches.

    Left alone, FSDP reduces whichever gradients a rank has, and so mixes them up if the ranks have different ones.
    """

    def __init__(self, module: Any, parameters: dict[str, nn.Parameter], allow_unused: bool) -> None:
        self.parameters = parameters
        self.allow_unused = allow_unused
        self.used: set[str] = set()
        self.hooks = []
        self._watched: set[str] = set()
        if CAN_REDUCE_UNUSED:
            module.set_reduce_scatter_unused_params(True)
        for prefix, unit in module.named_modules():
            if isinstance(unit, FSDPModule):  # FSDP's own hook comes first, so this one sees the whole parameters.
                self.hooks.append(unit.register_forward_pre_hook(partial(self._watch, prefix)))  # type: ignore[attr-defined]

    def finish(self, has_samples: bool) -> None:
        """After a step's last backward: drop the zero gradients of what no rank has used. Every rank must call it."""
        used = [has_samples and name in self.used for name in self.parameters]
        missed = [has_samples and name not in self.used for name in self.parameters]
        self.used = set()
        anywhere = all_reduce_max(*used, *missed)
        for place, (name, parameter) in enumerate(self.parameters.items()):
            if not anywhere[place]:
                parameter.grad = None
            elif anywhere[len(used) + place] and not self.allow_unused:
                raise no_gradient(name)
            elif anywhere[len(used) + place] and not CAN_REDUCE_UNUSED:
                raise Mistake(f"{name} got no gradient on some ranks, which FSDP allows only in a newer torch.")

    def _watch(self, prefix: str, unit: nn.Module, _inputs: Any) -> None:
        if len(self._watched) == len(self.parameters):
            return
        for name, whole in unit.named_parameters(prefix):
            is_gathered = name in self.parameters and whole is not self.parameters[name]
            if is_gathered and name not in self._watched and whole.requires_grad:
                self._watched.add(name)
                self.hooks.append(whole.register_post_accumulate_grad_hook(partial(self._note_use, name)))

    def _note_use(self, name: str, _parameter: Any) -> None:
        self.used.add(name)
