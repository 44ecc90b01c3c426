"""`Updater`, which steps, saves and restores one optimizer of any kind."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from scaffold.base.torch_adapter import is_step_watched, run_fused_adam
from scaffold.distributed.collectives import local_part, shard_like
from scaffold.errors import Mistake
from scaffold.nested.tree import leaves
from scaffold.nested.wrappers import is_wrapper


class StepHooks(NamedTuple):
    """Functions to call around each `optimizer.step()`."""

    before: Callable[..., None]
    after: Callable[..., None]


class Updater:
    """Wraps one optimizer, which may be plain, wrap another, need a closure, or be schedule-free.

    `factors` has the learning rate factor of each parameter group.
    """

    def __init__(self, optimizer: Any, factors: list[float]) -> None:
        self.optimizer = optimizer
        self.factors = factors
        self.is_schedule_free = all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))
        if self.is_schedule_free:
            optimizer.train()
        self.initial_group_count = len(optimizer.param_groups)  # Unfreezing adds further groups.
        # Each group's settings as the config gives them, before any factor or schedule changes them.
        self.configured = [_settings_of(group) for group in optimizer.param_groups]
        self.is_from_torch = type(optimizer).__module__.startswith("torch.optim")
        self.has_line_search = isinstance(optimizer, torch.optim.LBFGS)
        # An optimizer that differentiates the gradients says so with this attribute, as timm's AdaHessian does.
        self.is_second_order = getattr(optimizer, "is_second_order", False)
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.accepts_closure = closure is not None
        self.needs_closure = self.has_line_search or (closure is not None and closure.default is closure.empty)

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters of all groups, in order."""
        return _parameters_of(self.optimizer)

    def step(self, closure: Callable[[], Tensor], scaler: Any) -> None:
        """Step the optimizer. `closure` recomputes the gradients, and is passed only if `step` requires one."""
        name = type(self.optimizer).__name__
        self._add_missing_momentum_buffers(even_in_first_step=scaler is not None)
        if self.needs_closure:
            if scaler:
                raise Mistake(f"{name} needs a closure, which fp16 cannot scale; use precision=bf16.")
            self.optimizer.step(closure)
            return
        try:
            if scaler:
                scaler.step(self.optimizer)
            elif not _step_fused_adam(self.optimizer):
                self.optimizer.step()
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            if self.accepts_closure and not self.is_from_torch:
                error.add_note(f"If {name} needs a closure, make that a required argument: `def step(self, closure)`.")
            raise

    def register_hooks(self, hooks: StepHooks) -> None:
        """Hook the optimizer, and also any optimizer inside it, because SAM's `second_step` steps only that one."""
        for optimizer in self._all_optimizers():
            with suppress(AttributeError):  # Many wrappers never call Optimizer's constructor, and so take no hooks.
                optimizer.register_step_pre_hook(hooks.before)
                optimizer.register_step_post_hook(hooks.after)

    def merge(self, other: "Updater") -> bool:
        """Take over the groups of a new optimizer of the same class, and return whether that was possible.

        An optimizer such as SAM is only right if it steps all parameters together. Merging is impossible if the class
        keeps tensors outside its `state`, or allows only one group.
        """
        ours = self._all_optimizers()
        theirs = other._all_optimizers()
        if self.has_line_search or list(map(type, ours)) != list(map(type, theirs)):
            return False
        if any(_keeps_tensors_outside_state(optimizer) for optimizer in theirs):
            return False
        if any(optimizer.param_groups is not self.optimizer.param_groups for optimizer in ours):
            return False
        self.optimizer.param_groups.extend(other.optimizer.param_groups)
        for optimizer, merged in zip(ours, theirs, strict=True):
            getattr(optimizer, "state", {}).update(getattr(merged, "state", {}))
        self.factors += other.factors
        self.configured += other.configured
        return True

    @contextmanager
    def only_first_groups(self, count: int) -> Iterator[None]:
        """Within the block, the optimizer has only its first groups: those that a scheduler or a checkpoint knows."""
        later_groups = self.optimizer.param_groups[count:]
        del self.optimizer.param_groups[count:]
        try:
            yield
        finally:
            self.optimizer.param_groups.extend(later_groups)

    def reset_groups(self) -> None:
        """Give each group its configured settings back, so that a new scheduler can start from them."""
        for group, configured in zip(self.optimizer.param_groups, self.configured, strict=True):
            group.pop("initial_lr", None)
            group.update(_settings_of(configured))

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Within the block, the parameters have the values to evaluate. Only a schedule-free optimizer changes them."""
        if not self.is_schedule_free:
            yield
            return
        # `optimizer.train()` rounds on its way back, which would make the run depend on how often it is evaluated.
        training_weights = [local_part(parameter).detach().clone() for parameter in self.parameters]
        self.optimizer.eval()
        try:
            yield
        finally:
            self.optimizer.train()
            with torch.no_grad():
                for parameter, weights in zip(self.parameters, training_weights, strict=True):
                    local_part(parameter).copy_(weights)

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state, with that of the optimizers inside it, which wrappers often leave out."""
        state = {"optimizer": self.optimizer.state_dict(), "configured": self.configured}
        inner = self._inner_optimizers()
        if inner:
            state["inner"] = {name: optimizer.state_dict() for name, optimizer in inner.items()}
        if self.is_schedule_free:  # The module itself is saved with its evaluation weights.
            state["training_weights"] = [parameter.detach() for parameter in self.parameters]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the saved state. A setting that the config has changed since the save keeps its new value."""
        inner = self._inner_optimizers()
        sharing_groups = [each for each in inner.values() if each.param_groups is self.optimizer.param_groups]
        # The state of an earlier step, which `load_best` restores, may have fewer groups.
        with self.only_first_groups(len(state["configured"])):
            for name, inner_state in state.get("inner", {}).items():
                load_optimizer(inner[name], inner_state)
            load_optimizer(self.optimizer, state["optimizer"])
            for optimizer in sharing_groups:  # Loading has given each its own list of groups.
                optimizer.param_groups = self.optimizer.param_groups
        for group, old, new in zip(self.optimizer.param_groups, state["configured"], self.configured, strict=False):
            for key, value in _settings_of(new).items():
                if _exact_text(old.get(key)) != _exact_text(value):
                    group[key] = value
        with torch.no_grad():
            for parameter, weights in zip(self.parameters, state.get("training_weights", ()), strict=False):
                parameter.copy_(shard_like(weights, parameter))

    def free_state(self) -> None:
        """Free the optimizer's state, to make room for a checkpoint's."""
        for optimizer in self._all_optimizers():
            getattr(optimizer, "state", {}).clear()

    def _inner_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        attributes = vars(self.optimizer).items()
        return {name: value for name, value in attributes if isinstance(value, torch.optim.Optimizer)}

    def _all_optimizers(self) -> list[Any]:
        return [self.optimizer, *self._inner_optimizers().values()]

    def _add_missing_momentum_buffers(self, even_in_first_step: bool) -> None:
        """Work around fused SGD, which creates its momentum buffers in its first step, for all parameters at once.

        It fails on a parameter whose first gradient comes later, and leaves the buffers uninitialized if fp16 skips
        that step. Buffers of zeros give the same updates.
        """
        optimizer = self.optimizer
        if type(optimizer) is not torch.optim.SGD:
            return
        if not optimizer.state and not even_in_first_step:
            return
        for group in optimizer.param_groups:
            if not (group["fused"] and group["momentum"]):
                continue
            for parameter in group["params"]:
                if parameter.grad is not None and parameter not in optimizer.state:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def load_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    """Load an optimizer's state, giving each state tensor the sharding and the strides that its parameter has now.

    Fused kernels pair the elements of a parameter and of its state by their order in memory, so a change of memory
    format since the save would mismatch them.
    """
    parameters = _parameters_of(optimizer)
    for index, parameter_state in state.get("state", {}).items():
        if index in range(len(parameters)):
            for key, value in parameter_state.items():
                parameter_state[key] = _laid_out_like(value, parameters[index])
    optimizer.load_state_dict(state)


def _laid_out_like(value: Any, parameter: Tensor) -> Any:
    value = shard_like(value, parameter)
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(parameter) or value.shape != parameter.shape:
        return value
    if is_wrapper(value):  # It has a layout of its own, and a copy would be a plain tensor.
        return value
    if value.layout != torch.strided or local_part(value).stride() == local_part(parameter).stride():
        return value
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _step_fused_adam(optimizer: Any) -> bool:
    """Step a fused Adam or AdamW by calling its kernel, and return whether that was possible.

    The bookkeeping in `optimizer.step()` takes a seventh of a small model's whole step. This shortcut is not taken if a
    hook or a profiler would miss the call, if a parameter has no state yet, or if a group mixes kinds of tensors.
    """
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    if is_step_watched(optimizer, own_hooks=len(StepHooks._fields)):
        return False
    work = []
    for group in optimizer.param_groups:
        if not group["fused"] or group["amsgrad"] or type(group["lr"]) is not float:
            return False
        weights = []
        states = []
        kinds = set()
        for weight in group["params"]:
            if weight.grad is not None:
                weights.append(weight)
                states.append(optimizer.state.get(weight))
                kinds.add((type(weight), weight.dtype, weight.device))
        if len(kinds) > 1 or not all(states):
            return False
        if weights:
            work.append((weights, states, group))
    for weights, states, group in work:
        run_fused_adam(weights, states, group)
    return True


def _keeps_tensors_outside_state(optimizer: Any) -> bool:
    standard_ids = {id(getattr(optimizer, name, None)) for name in ("state", "param_groups", "defaults")}
    others = [value for value in vars(optimizer).values() if id(value) not in standard_ids]
    return any(isinstance(leaf, Tensor) for leaf in leaves(others).values())


def _parameters_of(optimizer: Any) -> list[Tensor]:
    parameters = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """Return a group's settings. A tensor is copied, because schedulers change a tensor learning rate in place."""
    settings = {}
    for key, value in group.items():
        if isinstance(value, Tensor):
            settings[key] = value.detach().clone()
        elif key != "params":
            settings[key] = value
    return settings


def _exact_text(setting: Any) -> str:
    """Return a setting as text to compare. A tensor's own `repr` rounds its values, and names its device."""
    if isinstance(setting, Tensor):
        return repr(setting.tolist())
    return repr(setting)
