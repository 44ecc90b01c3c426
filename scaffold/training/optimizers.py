"""Making optimizers, and stepping any kind: plain, wrapping another, needing a closure, or schedule-free."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from scaffold.distributed.layout import local_part, shard_like
from scaffold.errors import Mistake, listed
from scaffold.patterns import matches

if TYPE_CHECKING:
    from scaffold.training.recipe import Recipe

log = logging.getLogger(__name__)
MODULE_ARGUMENTS = ("model", "model_or_params")  # A factory with one of these is given the module. timm has the second.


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
    """One optimizer, and what must be known to step it. `factors` has each parameter group's learning rate factor."""

    def __init__(self, optimizer: Any, factors: list[float]) -> None:
        self.optimizer = optimizer
        self.factors = factors
        self.is_schedule_free = all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))
        if self.is_schedule_free:
            optimizer.train()
        # Each group's settings as the config gives them, before any factor or schedule changes them.
        self.configured = [_settings_of(group) for group in optimizer.param_groups]
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        requires_closure = closure is not None and closure.default is closure.empty
        self.needs_closure = requires_closure or isinstance(optimizer, torch.optim.LBFGS)

    @property
    def parameters(self) -> list[Tensor]:
        """Those of all groups, in the order of the optimizer's state."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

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
            else:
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
        for name, inner_state in state.get("inner", {}).items():
            load_optimizer(inner[name], inner_state)
        load_optimizer(self.optimizer, state["optimizer"])
        for optimizer in sharing:  # Loading has given each its own list of groups.
            optimizer.param_groups = self.optimizer.param_groups
        for group, old, new in zip(self.optimizer.param_groups, state["configured"], self.configured, strict=True):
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
            for parameter in group["params"] if group["fused"] and group["momentum"] else ():
                if parameter.grad is not None and parameter not in optimizer.state:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def make_updaters(module: nn.Module, parameters: dict[str, nn.Parameter], recipe: "Recipe") -> list[Updater]:
    """Optimizers for these parameters of a module, with a group for each pairing of rate factor and weight decay."""
    kinds = {parameter: _kind_of(module, name, parameter, recipe) for name, parameter in module.named_parameters()}
    arguments = inspect.signature(recipe.optimizer).parameters
    module_argument = next((name for name in MODULE_ARGUMENTS if name in arguments), None)
    try:
        if module_argument is None:
            groups = _split_by_kind({"params": list(parameters.values())}, kinds)
            made = recipe.optimizer(groups, **({"fused": True} if _should_fuse(module, recipe) else {}))
        else:
            made = recipe.optimizer(**{module_argument: module})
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
        log.warning("No optimizer has %s, so nothing trains it.", listed(left_out))
    return updaters


def _kind_of(module: nn.Module, name: str, parameter: Tensor, recipe: "Recipe") -> tuple[float, bool]:
    """A parameter's learning rate factor, and whether it has weight decay."""
    factor = next((factor for pattern, factor in recipe.lr_factors.items() if matches(name, pattern)), 1)
    if nn.parameter.is_lazy(parameter):  # It has no shape yet.
        owner_name, _, own_name = name.rpartition(".")
        is_matrix = own_name != "bias" and "Norm" not in type(module.get_submodule(owner_name)).__name__
    else:
        is_matrix = parameter.ndim > 1
    return factor, recipe.decay_biases_and_norms or is_matrix


def _keeping_only(wanted: set[nn.Parameter], group: dict[str, Any]) -> dict[str, Any]:
    return group | {"params": [parameter for parameter in group["params"] if parameter in wanted]}


def _split_by_kind(group: dict[str, Any], kinds: dict[Any, tuple[float, bool]]) -> list[dict[str, Any]]:
    by_kind: dict[tuple[float, bool], list[Tensor]] = {}
    for parameter in group["params"]:
        by_kind.setdefault(kinds[parameter], []).append(parameter)
    settings = {key: value for key, value in group.items() if key != "param_names"}
    return [settings | {"params": parameters} for parameters in by_kind.values()]


def _should_fuse(module: nn.Module, recipe: "Recipe") -> bool:
    """Whether torch has a fused kernel for this optimizer and module, and the config has not chosen a kernel."""
    keywords = getattr(recipe.optimizer, "keywords", {})
    if keywords.keys() & {"fused", "foreach", "differentiable"}:
        return False
    if any(getattr(submodule, "sparse", False) for submodule in module.modules()):
        return False
    if not all(parameter.is_floating_point() for parameter in module.parameters()):
        return False
    kind = recipe.optimizer.func if isinstance(recipe.optimizer, functools.partial) else recipe.optimizer
    if kind is torch.optim.SGD:  # With dampening, its first step is not that from a momentum of zero.
        return not recipe.parallel.sharded and not keywords.get("dampening")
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
