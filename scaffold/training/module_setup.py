"""Gets a module ready to train: its mode, its device and sharding, and `torch.compile`."""

import logging
from collections.abc import Collection, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from scaffold.distributed.collectives import has_group
from scaffold.errors import Mistake, comma_list
from scaffold.training.recipe import PRECISIONS, Recipe

log = logging.getLogger(__name__)


def prepare_module(module: nn.Module, recipe: Recipe) -> None:
    """Move, shard and compile `module` in place, as the recipe says, and put it in training mode.

    A frozen part or a single layer that the module's constructor has put in eval mode stays in eval mode.
    """
    is_lazy = any(nn.parameter.is_lazy(parameter) for parameter in module.parameters())
    if is_lazy and (recipe.ema or has_group()):
        raise Mistake("An EMA or several processes need a lazy module's shapes; call it once in its constructor.")
    _check_weight_precision(module)
    unfrozen_later = () if recipe.freeze_until is None else recipe.frozen_names
    is_wholly_in_eval_mode = not any(submodule.training for submodule in module.modules())
    if is_wholly_in_eval_mode or (not module.training and recipe.rules < 2):
        module.train()
    else:
        _enter_training_mode(module, unfrozen_later)
    recipe.parallel.place(module, recipe.device, PRECISIONS[recipe.precision])
    if recipe.compile:
        _compile(module, dynamic=recipe.compile == "dynamic")


def _enter_training_mode(module: nn.Module, unfrozen_later: Collection[str]) -> None:
    trained = set()
    for name, parameter in module.named_parameters():
        if parameter.requires_grad or name in unfrozen_later:
            trained.add(parameter)
    staying = list(_deliberately_in_eval_mode(module, trained))
    staying_ids = set(map(id, staying))
    switched = [name for name, child in module.named_children() if not child.training and id(child) not in staying_ids]
    if switched:
        log.info(
            "%s arrives in eval mode, but has weights to train, so it is put in training mode.", comma_list(switched)
        )
    module.train()
    for submodule in staying:
        submodule.eval()


def _deliberately_in_eval_mode(module: nn.Module, trained: set[nn.Parameter]) -> Iterator[nn.Module]:
    """Yield the submodules that the user has put in eval mode.

    A pretrained model that is to be fine-tuned is not one of them: `from_pretrained` just returns it in eval mode. The
    same goes for a norm or a dropout layer next to it, which probably came from that model too.
    """
    has_pretrained = any(_looks_pretrained(child, trained) for child in module.children())
    for child in module.children():
        if child.training:
            yield from _deliberately_in_eval_mode(child, trained)
            continue
        parameters = list(child.parameters())
        is_frozen = bool(parameters) and trained.isdisjoint(parameters)
        if is_frozen or not has_pretrained:
            yield child


def _looks_pretrained(module: nn.Module, trained: set[nn.Parameter]) -> bool:
    """Return whether a module is in eval mode, and has more to train than a single norm layer does."""
    if module.training:
        return False
    has_children = bool(list(module.children()))
    for parameter in module.parameters():
        is_trained = parameter in trained and not nn.parameter.is_lazy(parameter)
        if is_trained and (has_children or parameter.ndim > 1):
            return True
    return False


def _check_weight_precision(module: nn.Module) -> None:
    dtypes = {parameter.dtype for parameter in module.parameters() if parameter.requires_grad}
    for dtype in dtypes & {torch.bfloat16, torch.float16}:
        dtype_name = str(dtype).removeprefix("torch.")
        log.warning(
            "%s is trained with %s weights, which round small updates away. Give it float32 weights, with "
            "+model.dtype=float32 for a transformers model, and set precision=bf16 for speed.",
            type(module).__name__,
            dtype_name,
        )


def _compile(module: nn.Module, dynamic: bool) -> None:
    """Compile a module in place, and guard against the two ways in which torch would silently run it eagerly.

    `dynamic` is never left to torch, whose choice would depend on the shapes that this launch has seen.
    """
    if type(module).forward.__module__.startswith("torch."):
        # torch starts no trace in its own code, such as `Sequential.forward`.
        module.forward = MethodType(_forward_of_class, module)
    module.compile(dynamic=dynamic)
    logging.getLogger("torch._dynamo.convert_frame").addFilter(_report_recompile_limit)


def _forward_of_class(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _report_recompile_limit(record: logging.LogRecord) -> bool:
    """Repeat torch's warning of the limit, which does not reach the run's log and does not say what follows."""
    if "recompile_limit" in record.getMessage():
        log.warning(
            "torch.compile has reached its limit of recompilations, so steps with any new shape run uncompiled, and "
            "may round differently after a resume. Set compile=dynamic, or pad to fewer shapes."
        )
    return True
