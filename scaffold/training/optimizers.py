"""Creates the optimizers for a module, with parameter groups for `lr_factors` and for weight decay."""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from scaffold.base.patterns import matches, matches_any
from scaffold.errors import Mistake, comma_list
from scaffold.training.updater import Updater

log = logging.getLogger(__name__)
# A factory that has one of these arguments is given the module instead of its parameters. timm uses the second.
MODULE_ARGUMENTS = ("model", "model_or_params")


class _Treatment(NamedTuple):
    """How a parameter is optimized. Parameters with the same treatment share a group."""

    lr_factor: float = 1
    is_decayed: bool = True


def muon(
    model: nn.Module,
    lr: float,
    momentum: float,
    betas: tuple[float, float],
    weight_decay: float,
    exclude: list[str],
) -> list[torch.optim.Optimizer]:
    """Create Muon for the weight matrices of linear layers, and AdamW for the rest and for what `exclude` names.

    Muon's update is scaled to the size of AdamW's, so that the two can share a learning rate.
    """
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if parameter.ndim == 2 and parameter not in embeddings and not matches_any(name, exclude):
            matrices.append(parameter)
        else:
            others.append(parameter)
    optimizers: list[torch.optim.Optimizer] = []
    if matrices:
        optimizers.append(torch.optim.Muon(matrices, lr, weight_decay, momentum, adjust_lr_fn="match_rms_adamw"))
    if others:
        optimizers.append(torch.optim.AdamW(others, lr, betas, weight_decay=weight_decay))
    return optimizers


def make_updaters(
    module: nn.Module,
    parameters: dict[str, nn.Parameter],
    factory: Callable[..., Any],
    lr_factors: Mapping[str, float],
    decay_biases_and_norms: bool,
) -> list[Updater]:
    """Call the config's optimizer `factory` for some of a module's parameters, and wrap each optimizer it returns."""
    treatments: dict[Tensor, _Treatment] = {}
    for name, parameter in module.named_parameters():
        is_decayed = decay_biases_and_norms or _is_weight_matrix(module, name, parameter)
        treatments[parameter] = _Treatment(_lr_factor_of(name, lr_factors), is_decayed)

    module_argument = _module_argument_of(factory)
    if module_argument is None:
        groups = _split_group({"params": list(parameters.values())}, treatments)
        options = {"fused": True} if _should_fuse(module, factory) else {}
        optimizers = _call_factory(factory, groups, **options)
    else:
        optimizers = _call_factory(factory, **{module_argument: module})
        _regroup(optimizers, parameters, treatments)

    updaters = []
    for optimizer in optimizers:
        factors = []
        for group in optimizer.param_groups:
            treatment = treatments.get(group["params"][0], _Treatment())
            factors.append(treatment.lr_factor)
            if not treatment.is_decayed:
                group["weight_decay"] = 0.0
        if factors:
            updaters.append(Updater(optimizer, factors))
    return updaters


def _module_argument_of(factory: Callable[..., Any]) -> str | None:
    arguments = inspect.signature(factory).parameters
    for name in MODULE_ARGUMENTS:
        if name in arguments:
            return name
    return None


def _call_factory(factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
    """Return the optimizers as a list. A factory may return one, or several in a list, a tuple or a dict."""
    try:
        made = factory(*args, **kwargs)
    except ValueError as error:
        raise Mistake(f"optimizer: {error}") from error
    if isinstance(made, Mapping):
        return list(made.values())
    if isinstance(made, list | tuple):
        return list(made)
    return [made]


def _regroup(optimizers: list[Any], parameters: dict[str, nn.Parameter], treatments: dict[Tensor, _Treatment]) -> None:
    """Restrict the groups that a factory chose from the whole module to `parameters`, and split them by treatment."""
    wanted = set(parameters.values())
    covered = set()
    for optimizer in optimizers:
        groups = []
        for group in optimizer.param_groups:
            kept = [parameter for parameter in group["params"] if parameter in wanted]
            covered.update(kept)
            groups += _split_group(group | {"params": kept}, treatments)
        optimizer.param_groups[:] = groups
    left_out = [name for name, parameter in parameters.items() if parameter not in covered]
    if left_out:
        log.warning("No optimizer has %s, so nothing trains it.", comma_list(left_out))


def _split_group(group: dict[str, Any], treatments: dict[Tensor, _Treatment]) -> list[dict[str, Any]]:
    by_treatment: dict[_Treatment, list[Tensor]] = {}
    for parameter in group["params"]:
        by_treatment.setdefault(treatments[parameter], []).append(parameter)
    settings = dict(group)
    settings.pop("param_names", None)
    return [settings | {"params": parameters} for parameters in by_treatment.values()]


def _lr_factor_of(name: str, lr_factors: Mapping[str, float]) -> float:
    for pattern, factor in lr_factors.items():
        if matches(name, pattern):
            return factor
    return 1


def _is_weight_matrix(module: nn.Module, name: str, parameter: Tensor) -> bool:
    if not nn.parameter.is_lazy(parameter):
        return parameter.ndim > 1
    # A lazy parameter has no shape yet, so its name and its layer's class decide.
    layer_name, _, own_name = name.rpartition(".")
    layer = module.get_submodule(layer_name)
    return own_name != "bias" and "Norm" not in type(layer).__name__


def _should_fuse(module: nn.Module, factory: Callable[..., Any]) -> bool:
    """Return whether torch has a fused kernel for this optimizer and module, and the config has not chosen a kernel."""
    keywords = getattr(factory, "keywords", {})
    if keywords.keys() & {"fused", "foreach", "differentiable"}:
        return False
    if any(getattr(submodule, "sparse", False) for submodule in module.modules()):
        return False
    if not all(parameter.is_floating_point() for parameter in module.parameters()):
        return False
    optimizer_class = factory.func if isinstance(factory, functools.partial) else factory
    if optimizer_class is not torch.optim.SGD:
        return optimizer_class in (torch.optim.Adam, torch.optim.AdamW)
    if keywords.get("dampening"):  # Its first step then differs from one that starts with a momentum of zero.
        return False
    return not any(isinstance(parameter, DTensor) for parameter in module.parameters())
