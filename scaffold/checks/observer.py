"""`Observer`, the base class of the checks that look inside a step."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from scaffold.checks.base import Check
from scaffold.loading.reading import MicroBatch
from scaffold.nested.tree import leaves
from scaffold.nested.wrappers import is_wrapper
from scaffold.training import Batch, Task
from scaffold.training.norms import gradients_among, parameters_by_name
from scaffold.training.parts import Parts


class Observer(Check):
    """Sees the passes and the gradients of a step, from `watch` until `stop_watching`. It changes nothing."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.parameters: dict[str, Any] = {}
        self._hooks: list[RemovableHandle] = []
        self._seen: set[str] = set()

    def watch(self, batch: Batch) -> None:
        """Begin with the step of this batch."""
        batch.record.observers.append(self)
        self.parameters = parameters_by_name(self.task)
        self._seen = set()
        for optimizer in Parts.of(self.task).optimizers.values():  # These belong to no learner.
            self._hooks.append(optimizer.register_step_pre_hook(self._before_own_optimizer))

    def watch_outputs(self, modules: dict[str, nn.Module], see: Callable[[str, list[Tensor]], None]) -> None:
        """Call `see` with a module's name and the tensors that it has returned, each time that one returns."""
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):  # Those accept no hooks.
                self._hooks.append(module.register_forward_hook(partial(_pass_output, see, name)))

    def stop_watching(self) -> None:
        """Remove the hooks."""
        for hook in self._hooks:
            hook.remove()
        self._hooks = []

    def before_forward(self, micro: MicroBatch, update: int) -> None:
        """The task's `forward` is about to get a micro-batch, in the step's update of this number."""

    def after_forward(self, micro: MicroBatch, loss: Any) -> None:
        """The task's `forward` has returned this loss."""

    def after_backward(self, parameters: Iterable[Tensor], scale: float, learner: Any, forward: Any) -> None:
        """The gradients of an update are summed over the ranks, and not yet clipped. They are `scale` times too large.

        `learner` is None for the user's own optimizer, and `forward` is None unless `Learner.update` was called.
        """
        gradients = gradients_among(self.parameters, parameters)
        first_gradients = {name: gradient for name, gradient in gradients.items() if name not in self._seen}
        self._seen.update(gradients)
        self.see_gradients(first_gradients, scale)

    def see_gradients(self, gradients: dict[str, Tensor], scale: float) -> None:
        """Take the gradients of an update. A parameter that a step updates several times is given only once."""

    def _before_own_optimizer(self, optimizer: Any, *_hook_arguments: Any) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.after_backward(parameters, 1.0, None, None)


def tensors_in(value: Any) -> list[Tensor]:
    """Return the dense tensors in a nested value, without their graphs."""
    tensors = []
    for leaf in leaves(value).values():
        if not isinstance(leaf, Tensor) or nn.parameter.is_lazy(leaf) or leaf.is_nested or leaf.is_quantized:
            continue
        if leaf.layout == torch.strided and (isinstance(leaf, DTensor) or not is_wrapper(leaf)):
            tensors.append(leaf.detach())
    return tensors


def _pass_output(see: Callable[[str, list[Tensor]], None], name: str, _module: Any, _inputs: Any, output: Any) -> None:
    see(name, tensors_in(output))
