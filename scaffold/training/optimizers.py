"""Making optimizers, telling their kinds apart, and stepping each kind."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.adam import adam

from scaffold.base.patterns import matches
from scaffold.base.torch_adapter import is_step_watched
from scaffold.distributed.collectives import local_part, shard_like
from scaffold.errors import Mistake, comma_list
from scaffold.nested.tree import leaves

log = logging.getLogger(__name__)
MODULE_ARGUMENTS = ("model", "model_or_params")  # A factory with one of these is given the module. timm has the second.
ADAM_SETTINGS = ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize", "fused", "capturable")


def muon(
    model: nn.Module,
    lr: float,
    momentum: float,
    betas: tuple[float, float],
    weight_decay: float,
    exclude: list[str],
) -> list[torch.optim.Optimizer]:
    """Muon for the weight matrices of linear layers, and AdamW for the rest and for what `exclude` names.

    Muon's update is scaled to the size of AdamW's, so that the two can share a learning rate.
    """
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        is_hidden = parameter not in embeddings and not any(matches(name, pattern) for pattern in exclude)
        if parameter.requires_grad:
            (matrices if parameter.ndim == 2 and is_hidden else others).append(parameter)
    optimizers: list[torch.optim.Optimizer] = []
    if matrices:
        optimizers.append(torch.optim.Muon(matrices, lr, weight_decay, momentum, adjust_lr_fn="match_rms_adamw"))
    if others:
        optimizers.append(torch.optim.AdamW(others, lr, betas, weight_decay=weight_decay))
    return optimizers


class Updater:
    """One optimizer: plain, wrapping another, needing a closure, or schedule-free.

    `factors` has each parameter group's learning rate factor.
    """

    def __init__(self, optimizer: Any, factors: list[float]) -> None:
        self.optimizer = optimizer
        self.factors = factors
        self.is_schedule_free = all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))
        if self.is_schedule_free:
            optimizer.train()
        self.first_groups = len(optimizer.param_groups)  # Any further ones have joined as they were unfrozen.
        # Each group's settings as the config gives them, before any factor or schedule changes them.
        self.configured = [_settings_of(group) for group in optimizer.param_groups]
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        requires_closure = closure is not None and closure.default is closure.empty
        self.may_draw = not type(optimizer).__module__.startswith("torch.optim")  # random numbers; none of torch's does
        self.has_line_search = isinstance(optimizer, torch.optim.LBFGS)
        self.needs_closure = requires_closure or self.has_line_search

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def join(self, other: "Updater") -> bool:
        """Take over the groups of a new optimizer of the same kind, so that both make one step together, as SAM must.

        That cannot be done if the kind keeps tensors of its own beside its state, or allows only one group.
        """
        ours, theirs = ([each.optimizer, *each._inner_optimizers().values()] for each in (self, other))
        if list(map(type, ours)) != list(map(type, theirs)) or self.has_line_search or any(map(_keeps_tensors, theirs)):
            return False
        if any(optimizer.param_groups is not self.optimizer.param_groups for optimizer in ours):
            return False
        self.optimizer.param_groups.extend(other.optimizer.param_groups)
        for optimizer, joining in zip(ours, theirs, strict=True):
            getattr(optimizer, "state", {}).update(getattr(joining, "state", {}))
        self.factors += other.factors
        self.configured += other.configured
        return True

    @contextmanager
    def only_groups(self, count: int) -> Iterator[None]:
        """Within the block, the optimizer has only its first groups: those that a scheduler or a checkpoint knows."""
        later = self.optimizer.param_groups[count:]
        del self.optimizer.param_groups[count:]
        try:
            yield
        finally:
            self.optimizer.param_groups.extend(later)

    def around_each_step(self, before: Callable[..., None], after: Callable[..., None]) -> None:
        """Of an optimizer inside this one too, since SAM's `second_step` steps only that."""
        for optimizer in (self.optimizer, *self._inner_optimizers().values()):
            with suppress(AttributeError):  # Many wrappers never call Optimizer's constructor.
                optimizer.register_step_pre_hook(before)
                optimizer.register_step_post_hook(after)

    def step(self, closure: Callable[[], Tensor], scaler: Any) -> None:
        """Update from the gradients that are there. `closure` computes them anew, for an optimizer that asks."""
        self._give_late_parameters_momentum(always=scaler is not None)
        if self.needs_closure and scaler:
            raise Mistake(
                f"{type(self.optimizer).__name__} needs a closure, which fp16 cannot scale; use precision=bf16."
            )
        if self.needs_closure:
            self.optimizer.step(closure)
            return
        try:
            if scaler:
                scaler.step(self.optimizer)
            elif not _step_fused_adam(self.optimizer):
                self.optimizer.step()
        except Exception as error:
            if "closure" not in str(error).lower():  # Most versions of SAM take None by default, and then refuse it.
                raise
            self.needs_closure = True
            self.step(closure, scaler)

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Within the block, the parameters are those to score. Only a schedule-free optimizer has such others."""
        if not self.is_schedule_free:
            yield
            return
        # Its own way back rounds, which would make the run depend on how often it is evaluated.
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
        """The optimizer's state, and that of optimizers inside it, which wrappers often leave out."""
        state = {"optimizer": self.optimizer.state_dict(), "configured": self.configured}
        if inner := self._inner_optimizers():
            state["inner"] = {name: optimizer.state_dict() for name, optimizer in inner.items()}
        if self.is_schedule_free:  # The module is saved with the weights that are scored.
            state["training_weights"] = [parameter.detach() for parameter in self.parameters]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the saved state. A setting that the config has changed since the save keeps its new value."""
        inner = self._inner_optimizers()
        sharing = [optimizer for optimizer in inner.values() if optimizer.param_groups is self.optimizer.param_groups]
        with self.only_groups(len(state["configured"])):  # An earlier step's state, as `load_best` gives, has fewer.
            for name, inner_state in state.get("inner", {}).items():
                load_optimizer(inner[name], inner_state)
            load_optimizer(self.optimizer, state["optimizer"])
            for optimizer in sharing:  # Loading has given each its own list of groups.
                optimizer.param_groups = self.optimizer.param_groups
        for group, old, new in zip(self.optimizer.param_groups, state["configured"], self.configured, strict=False):
            group.update({key: value for key, value in new.items() if repr(old.get(key)) != repr(value)})
        with torch.no_grad():
            for parameter, weights in zip(self.parameters, state.get("training_weights", ()), strict=False):
                parameter.copy_(shard_like(weights, parameter))

    def free_state(self) -> None:
        """Give up the moments' memory, before a checkpoint's take their place."""
        for optimizer in (self.optimizer, *self._inner_optimizers().values()):
            getattr(optimizer, "state", {}).clear()

    def _inner_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {name: value for name, value in vars(self.optimizer).items() if isinstance(value, torch.optim.Optimizer)}

    def _give_late_parameters_momentum(self, always: bool) -> None:
        """Fused SGD makes its momentum buffers in its first step, for all parameters at once.

        It fails on a parameter whose first gradient comes later, and leaves the buffers uninitialized if fp16 skips
        that step. Buffers of zeros give the same updates.
        """
        optimizer = self.optimizer
        if type(optimizer) is not torch.optim.SGD or not (always or optimizer.state):
            return
        for group in optimizer.param_groups:
            if not (group["fused"] and group["momentum"]):
                continue
            for parameter in group["params"]:
                if parameter.grad is not None and parameter not in optimizer.state:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def make_updaters(
    module: nn.Module,
    parameters: dict[str, nn.Parameter],
    factory: Callable[..., Any],
    lr_factors: Mapping[str, float],
    decay_all: bool,
) -> list[Updater]:
    """Optimizers for these parameters of a module, with a group for each pairing of rate factor and weight decay."""
    kinds = {}
    for name, parameter in module.named_parameters():
        factor = next((factor for pattern, factor in lr_factors.items() if matches(name, pattern)), 1)
        kinds[parameter] = factor, decay_all or _is_matrix(module, name, parameter)
    arguments = inspect.signature(factory).parameters
    module_argument = next((name for name in MODULE_ARGUMENTS if name in arguments), None)
    try:
        if module_argument is None:
            groups = _split_by_kind({"params": list(parameters.values())}, kinds)
            made = factory(groups, **({"fused": True} if _should_fuse(module, factory) else {}))
        else:
            made = factory(**{module_argument: module})
    except ValueError as error:
        raise Mistake(f"optimizer: {error}") from error
    if isinstance(made, Mapping):
        made = list(made.values())
    wanted = set(parameters.values())
    updaters = []
    for optimizer in made if isinstance(made, list | tuple) else [made]:
        if module_argument is not None:  # The factory has chosen the groups, from all parameters of the module.
            chosen = [_keeping_only(wanted, group) for group in optimizer.param_groups]
            optimizer.param_groups[:] = [part for group in chosen for part in _split_by_kind(group, kinds)]
        factors = []
        for group in optimizer.param_groups:
            factor, is_decayed = kinds.get(group["params"][0], (1, True))
            factors.append(factor)
            if not is_decayed:
                group["weight_decay"] = 0.0
        if factors:
            updaters.append(Updater(optimizer, factors))
    covered = {parameter for updater in updaters for parameter in updater.parameters}
    if module_argument and (left_out := [name for name, parameter in parameters.items() if parameter not in covered]):
        log.warning("No optimizer has %s, so nothing trains it.", comma_list(left_out))
    return updaters


def _step_fused_adam(optimizer: Any) -> bool:
    """Do what its `step` does, through torch's functional form, unless anyone could tell. Returns whether it has.

    The method's own bookkeeping takes a tenth of a small model's whole step.
    """
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or is_step_watched(optimizer, own_hooks=2):
        return False
    calls: list[Any] = []
    for group in optimizer.param_groups:
        rows = []
        for weight in group["params"]:
            if weight.grad is not None:
                state = optimizer.state.get(weight)
                if not state or not group["fused"] or group["amsgrad"]:
                    return False
                rows.append((weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], state["step"]))
        if rows:
            calls.append((group, *map(list, zip(*rows, strict=True))))
    with torch.no_grad():
        for group, weights, gradients, means, squares, counts in calls:
            beta1, beta2 = group["betas"]
            settings = {name: group[name] for name in ADAM_SETTINGS}
            adam(weights, gradients, means, squares, [], counts, beta1=beta1, beta2=beta2, **settings)
    return True


def _keeps_tensors(optimizer: Any) -> bool:
    known = [getattr(optimizer, name, None) for name in ("state", "param_groups", "defaults")]
    others = [value for value in vars(optimizer).values() if not any(value is each for each in known)]
    return any(isinstance(leaf, Tensor) for leaf in leaves(others).values())


def _is_matrix(module: nn.Module, name: str, parameter: Tensor) -> bool:
    if not nn.parameter.is_lazy(parameter):
        return parameter.ndim > 1
    owner_name, _, own_name = name.rpartition(".")  # It has no shape yet.
    return own_name != "bias" and "Norm" not in type(module.get_submodule(owner_name)).__name__


def _keeping_only(wanted: set[nn.Parameter], group: dict[str, Any]) -> dict[str, Any]:
    return group | {"params": [parameter for parameter in group["params"] if parameter in wanted]}


def _split_by_kind(group: dict[str, Any], kinds: dict[Any, tuple[float, bool]]) -> list[dict[str, Any]]:
    by_kind: dict[tuple[float, bool], list[Tensor]] = {}
    for parameter in group["params"]:
        by_kind.setdefault(kinds[parameter], []).append(parameter)
    settings = {key: value for key, value in group.items() if key != "param_names"}
    return [settings | {"params": parameters} for parameters in by_kind.values()]


def _should_fuse(module: nn.Module, factory: Callable[..., Any]) -> bool:
    """Whether torch has a fused kernel for this optimizer and module, and the config has not chosen a kernel."""
    keywords = getattr(factory, "keywords", {})
    if keywords.keys() & {"fused", "foreach", "differentiable"}:
        return False
    if any(getattr(submodule, "sparse", False) for submodule in module.modules()):
        return False
    if not all(parameter.is_floating_point() for parameter in module.parameters()):
        return False
    kind = factory.func if isinstance(factory, functools.partial) else factory
    if kind is torch.optim.SGD:  # With dampening, its first step is not that from a momentum of zero.
        return not keywords.get("dampening") and not any(isinstance(weight, DTensor) for weight in module.parameters())
    return kind in (torch.optim.Adam, torch.optim.AdamW)


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def load_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    """Load an optimizer's state, and lay each of its moments out as the parameter is now.

    Fused kernels pair the two by address, so a change of memory format since the save would scramble them.
    """
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, moments in state.get("state", {}).items():
        if index in range(len(parameters)):
            moments.update({key: _laid_out_like(value, parameters[index]) for key, value in moments.items()})
    optimizer.load_state_dict(state)


def _laid_out_like(value: Any, parameter: Tensor) -> Any:
    value = shard_like(value, parameter)
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(parameter) or value.shape != parameter.shape:
        return value
    if value.layout != torch.strided or local_part(value).stride() == local_part(parameter).stride():
        return value
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
