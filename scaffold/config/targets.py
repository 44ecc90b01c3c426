"""Each `_target_` of a config: whether it can be imported, which arguments it takes, and calling it."""

import functools
import inspect
import re
import warnings
from collections.abc import Iterator
from inspect import Parameter
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from omegaconf import DictConfig, ListConfig, OmegaConf

from scaffold.config.resolve import convert
from scaffold.config.schema import FLAG, Type, integer, number
from scaffold.errors import Mistake, listed, nearest

EXTRAS = ("wandb", "mlflow")  # packages that an extra of the same name installs
# The arguments that the library passes.
SUPPLIED = ("model", "model_or_params", "recipe", "params", "optimizer", "step", "steps", "save_dir")
ANNOTATION_TYPES: dict[str, Type] = {"int": integer(), "float": number(), "bool": FLAG}

# Hydra 1.4 warns of each target that is not on a list of allowed ones. Here a config may name any of the user's code.
warnings.filterwarnings("ignore", message=r"(?s).*execution.whitelist")


def build_target(node: DictConfig, **options: Any) -> Any:
    """Call a node's `_target_` with its arguments. An error in the target is raised as it is, unwrapped."""
    try:  # Converted, because an OmegaConf list in an optimizer's state would make its checkpoint unloadable.
        return instantiate(node, _convert_="all", **options)
    except InstantiationException as error:
        raise error.__cause__ or error from None


def bind_target(node: DictConfig) -> "functools.partial[Any]":
    """A node's `_target_` with its arguments bound, as a plain partial: Hydra's own is slow to call."""
    bound = build_target(node, _partial_=True)
    return functools.partial(bound.func, *bound.args, **bound.keywords)


def check_targets(config: DictConfig) -> None:
    """Raise a Mistake unless each target can be imported and takes the arguments given. Converts those, in place."""
    for key, node in _nodes_with_targets(config):
        parameters = _parameters(key, node)
        if parameters is not None:
            _check_arguments(config, key, node, parameters)


def argument_defaults(config: DictConfig) -> dict[str, Any]:
    """By dotted key, the default in its target's signature of each argument, or `Parameter.empty` if it has none."""
    defaults = {}
    for key, node in _nodes_with_targets(config):
        for name, parameter in (_parameters(key, node) or {}).items():
            default = parameter.default
            defaults[f"{key}.{name}"] = list(default) if isinstance(default, tuple) else default
    return defaults


def _check_arguments(config: DictConfig, key: str, node: DictConfig, parameters: dict[str, Parameter]) -> None:
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    named = {name: parameter for name, parameter in parameters.items() if parameter.kind not in variadic}
    takes_any = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
    given = [name for name in map(str, node) if not re.fullmatch(r"_\w+_", name)]
    for name in given:
        if name in named:
            _convert_by_annotation(config, f"{key}.{name}", node._target_, named[name].annotation)
        elif not takes_any:
            advice = nearest(name, named) or f" It takes {listed(named, 12) or 'none'}."
            raise Mistake(f"{key}.{name}: {node._target_} takes no such argument.{advice}")
    more_to_come = key == "optimizer" or {"_args_", "_partial_"} & set(node)
    if more_to_come:
        return
    for name, parameter in named.items():
        if parameter.default is Parameter.empty and name not in (*given, *SUPPLIED):
            raise Mistake(f"{key}: {node._target_} needs the argument {name}; add {key}.{name} to its config.")


def _convert_by_annotation(config: DictConfig, key: str, target: str, annotation: Any) -> None:
    value = OmegaConf.select(config, key)
    kind = ANNOTATION_TYPES.get(str(getattr(annotation, "__name__", annotation)))
    # torch's annotations are narrower than what it takes, so there only text is sure to need converting.
    if kind and value is not None and (isinstance(value, str) or not target.startswith("torch.")):
        convert(config, key, kind)


def _nodes_with_targets(node: Any, key: str = "") -> Iterator[tuple[str, DictConfig]]:
    if isinstance(node, DictConfig) and "_target_" in node:
        yield key, node
    if isinstance(node, DictConfig | ListConfig):
        names: Any = node if isinstance(node, DictConfig) else range(len(node))
        for name in names:
            if not OmegaConf.is_missing(node, name):
                yield from _nodes_with_targets(node[name], f"{key}.{name!s}".lstrip("."))


def _parameters(key: str, node: DictConfig) -> dict[str, Parameter] | None:
    """The parameters of a node's target, or None if it is a builtin that has no signature."""
    target = _import_target(key, node._target_)
    try:
        return dict(inspect.signature(target).parameters)
    except (TypeError, ValueError):
        return None


def _import_target(key: str, path: str) -> Any:
    try:
        return get_object(path)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        if not isinstance(cause, ImportError | AttributeError | ValueError):
            raise cause from None  # The module is there, and its own code failed.
        package = getattr(cause, "name", None)
        if package in EXTRAS:
            raise Mistake(f'{key} needs an extra; install it with: pip install ".[{package}]"') from error
        reason = str(error).splitlines()[1 if error.__cause__ else 0]
        raise Mistake(f"{key}._target_: cannot import {path}: {reason}") from error
