"""Whether each `_target_` can be imported, and called with the arguments that the config gives it."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hydra.utils import get_object
from omegaconf import DictConfig, ListConfig, OmegaConf

from scaffold.errors import Mistake, listed, nearest
from scaffold.runs.rules import TYPE_RULES, require, written

EXTRAS = ("wandb", "mlflow")
SUPPLIED = ("model", "recipe", "params", "optimizer", "step", "steps", "save_dir")  # by the library


def check_targets(config: DictConfig) -> None:
    for key, node in _targets(config):
        target = _locate(key, node._target_)
        try:
            parameters = inspect.signature(target).parameters
        except (TypeError, ValueError):  # Some builtins have no signature.
            continue
        _check_arguments(config, key, node, parameters)


def _check_arguments(
    config: DictConfig, key: str, node: DictConfig, parameters: Mapping[str, inspect.Parameter]
) -> None:
    named = {
        name: each for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    given = [name for name in map(str, written(node)) if not re.fullmatch(r"_\w+_", name)]
    for name in given:
        if name not in named and not open_ended:
            advice = nearest(name, named) or f" It takes {listed(named, 12) or 'none'}."
            raise Mistake(f"{key}.{name}: {node._target_} takes no such argument.{advice}")
        if name in named and (value := OmegaConf.select(node, name)) is not None:
            kind = getattr(named[name].annotation, "__name__", named[name].annotation)
            # torch's annotations are narrower than what it takes, so there only text is sure to be wrong.
            if kind in TYPE_RULES and (not node._target_.startswith("torch.") or isinstance(value, str)):
                require(TYPE_RULES[kind], config, f"{key}.{name}")
    if key != "optimizer" and not {"_args_", "_partial_"} & set(node):  # or else more arguments are yet to come
        for name, each in named.items():
            if each.default is each.empty and name not in (*given, *SUPPLIED):
                raise Mistake(f"{key}: {node._target_} needs the argument {name}; add {key}.{name} to its config.")


def _targets(node: Any, key: str = "") -> Iterator[tuple[str, DictConfig]]:
    if isinstance(node, DictConfig) and "_target_" in node:
        yield key, node
    if isinstance(node, DictConfig | ListConfig):
        names: Any = node if isinstance(node, DictConfig) else range(len(node))
        for name in names:
            if not OmegaConf.is_missing(node, name):
                yield from _targets(node[name], f"{key}.{name!s}".lstrip("."))


def _locate(key: str, path: str) -> Any:
    try:
        return get_object(path)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        if not isinstance(cause, ImportError | AttributeError | ValueError):
            raise cause from None  # The module is there, and its own code failed.
        if getattr(cause, "name", None) in EXTRAS:
            raise Mistake(f'{key} needs an extra; install it with: pip install ".[{cause.name}]"') from error  # type: ignore[union-attr]
        raise Mistake(
            f"{key}._target_: cannot import {path}: {str(error).splitlines()[1 if error.__cause__ else 0]}"
        ) from error
