"""Checks a config against the signatures of its `_target_`s, without calling them."""

import inspect
import re
from collections.abc import Iterator
from inspect import Parameter
from typing import Any

from hydra.utils import get_object
from omegaconf import DictConfig, ListConfig, OmegaConf

from scaffold.config.resolve import convert
from scaffold.config.schema import FLAG, Type, integer, number
from scaffold.errors import Mistake, comma_list, did_you_mean, missing_extra

EXTRAS = ("wandb", "mlflow")  # packages that an extra of the same name installs
PASSED_BY_LIBRARY = ("model", "model_or_params", "recipe", "params", "optimizer", "step", "steps", "save_dir")
ANNOTATION_TYPES: dict[str, Type] = {"int": integer(), "float": number(), "bool": FLAG}
HYDRA_KEY = re.compile(r"_\w+_")  # such as `_target_` and `_partial_`
PYTHON_TUPLE = re.compile(r"\(.*,.*\)")


def check_targets(config: DictConfig) -> None:
    """Raise a Mistake unless each target can be imported and accepts its arguments.

    Arguments that are annotated `int`, `float` or `bool` are converted to that type, in place.
    """
    for key, node in _nodes_with_targets(config):
        parameters = _parameters(key, node)
        if parameters is not None:
            _check_arguments(config, key, node, parameters)


def argument_defaults(config: DictConfig) -> dict[str, Any]:
    """Return the default of every target's every argument, by dotted key. It is `Parameter.empty` if there is none."""
    defaults = {}
    for key, node in _nodes_with_targets(config):
        parameters = _parameters(key, node) or {}
        for name, parameter in parameters.items():
            default = parameter.default
            if isinstance(default, tuple):  # A config holds a list in its place.
                default = list(default)
            defaults[f"{key}.{name}"] = default
    return defaults


def _check_arguments(config: DictConfig, key: str, node: DictConfig, parameters: dict[str, Parameter]) -> None:
    named = {}
    takes_kwargs = False
    for name, parameter in parameters.items():
        if parameter.kind is Parameter.VAR_KEYWORD:
            takes_kwargs = True
        elif parameter.kind is not Parameter.VAR_POSITIONAL:
            named[name] = parameter

    given = [name for name in map(str, node) if not HYDRA_KEY.fullmatch(name)]
    for name in given:
        if name in named:
            if isinstance(named[name].default, tuple) and PYTHON_TUPLE.fullmatch(str(node.get(name))):
                raise Mistake(
                    f"{key}.{name}={node[name]} is text, since YAML has no tuples; write it in square brackets."
                )
            _convert_by_annotation(config, f"{key}.{name}", node._target_, named[name].annotation)
        elif not takes_kwargs:
            advice = did_you_mean(name, named) or f" It takes {comma_list(named, 12) or 'none'}."
            raise Mistake(f"{key}.{name}: {node._target_} takes no such argument.{advice}")

    gets_more_arguments = key == "optimizer" or {"_args_", "_partial_"} & set(node)
    if gets_more_arguments:
        return
    for name, parameter in named.items():
        is_passed = name in given or name in PASSED_BY_LIBRARY
        if parameter.default is Parameter.empty and not is_passed:
            raise Mistake(f"{key}: {node._target_} needs the argument {name}; add {key}.{name} to its config.")


def _convert_by_annotation(config: DictConfig, key: str, target: str, annotation: Any) -> None:
    value = OmegaConf.select(config, key)
    type_name = str(getattr(annotation, "__name__", annotation))
    if type_name not in ANNOTATION_TYPES or value is None:
        return
    # torch accepts more than its annotations say, so for its targets only strings are certain to need converting.
    if isinstance(value, str) or not target.startswith("torch."):
        convert(config, key, ANNOTATION_TYPES[type_name])


def _nodes_with_targets(node: Any, key: str = "") -> Iterator[tuple[str, DictConfig]]:
    """Yield the dotted key and the node of each section that has a `_target_`, at any depth."""
    names: Any
    if isinstance(node, DictConfig):
        if "_target_" in node:
            yield key, node
            if node.get("_recursive_") is False:  # The target builds its parts itself, perhaps with more arguments.
                return
        names = node
    elif isinstance(node, ListConfig):
        names = range(len(node))
    else:
        return
    for name in names:
        if not OmegaConf.is_missing(node, name):
            inner_key = f"{key}.{name!s}".lstrip(".")
            yield from _nodes_with_targets(node[name], inner_key)


def _parameters(key: str, node: DictConfig) -> dict[str, Parameter] | None:
    """Return the parameters of a node's target, or None if the target is a builtin that has no signature."""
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
            raise cause from None  # The module exists and its own code failed, so the user needs that traceback.
        package = getattr(cause, "name", None)
        if package in EXTRAS:
            raise Mistake(missing_extra(key, package)) from error
        lines = str(error).splitlines()
        reason = lines[1] if error.__cause__ else lines[0]  # Hydra quotes the cause in its second line.
        raise Mistake(f"{key}._target_: cannot import {path}: {reason}") from error
