"""Mistakes that show in a config alone, or beside the signatures of its `_target_`s, before anything is built."""

import copy
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

from hydra.utils import get_object
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scaffold.base.formats import MOST_VALUES, flatten
from scaffold.base.patterns import is_within
from scaffold.base.remote import local_path
from scaffold.config.resolve import as_written, convert, keys_to_convert, with_stand_in_lengths
from scaffold.config.schema import ARGUMENT_TYPES, BUILT, DEFAULTS, FLAG, KEYS, WITH_TARGET, Type, integer, number
from scaffold.errors import Mistake, comma_list, did_you_mean, missing_extra

FROM_DATA = ("task", "model")  # In these sections, an argument left as ??? is the data's attribute of that name.
PRESETS = ("experiment", "debug")  # groups whose files set keys of other sections
REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")  # its leading dots, and its key
Keys = tuple[str, ...]
EXTRAS = ("wandb", "mlflow")  # packages that an extra of the same name installs
# The arguments that the library passes.
SUPPLIED = ("model", "model_or_params", "recipe", "params", "optimizer", "step", "steps", "save_dir")
ANNOTATION_TYPES: dict[str, Type] = {"int": integer(), "float": number(), "bool": FLAG}


@dataclass
class OwnKeys:
    """The keys that the user has declared beside the library's. Any other key is taken for a typo."""

    defaults: dict[str, Any] = field(default_factory=dict)  # nested, as conf/config.yaml gives them
    sections: set[str] = field(default_factory=set)  # that may hold any keys: the user's own config groups


def checked(config: DictConfig, own_keys: OwnKeys, processes: int) -> DictConfig:
    tree = as_written(config)
    check_sections(tree)
    _check_targets_are_named(tree)
    _check_key_names(tree, own_keys)
    stand_in = with_stand_in_lengths(config)
    _check_resolvable(stand_in, tree)
    converted = copy.deepcopy(stand_in)
    convert_values(converted)
    _check_combinations(converted, processes)
    config = copy.deepcopy(config)
    _take_conversions(config, stand_in, converted)
    return config


def check_sections(tree: dict[str, Any], may_lack_groups: bool = False) -> None:
    """Raise a Mistake if a config lacks a section or a key, as after `~data`. A sweep's jobs may choose the groups."""
    for preset in PRESETS:
        if isinstance(tree.get(preset), dict):
            raise Mistake(f"The {preset} file needs `# @package _global_` as its first line.")
    if absent := [section for section in BUILT if not isinstance(tree.get(section), dict) and not may_lack_groups]:
        raise Mistake(f"The config has no {comma_list(absent)}; choose each, or start from a copy of conf/config.yaml.")
    for key, default in DEFAULTS.items():
        inner = default if isinstance(default, dict) and isinstance(tree.get(key), dict) else {}
        if deleted := [key] if key not in tree else [f"{key}.{name}" for name in inner if name not in tree[key]]:
            raise Mistake(f"The config has no {comma_list(deleted)}. A key of the library cannot be deleted with ~.")


def for_one_process(config: DictConfig) -> DictConfig:
    config = copy.deepcopy(config)
    config.distributed.merge_with({"strategy": "ddp", "shard_size": None, "meta_init": False})
    return config


def convert_values(config: DictConfig) -> None:
    for key, kind in keys_to_convert(config).items():
        convert(config, key, kind)
    for key, kind in ARGUMENT_TYPES.items():
        if OmegaConf.select(config, key) is not None:
            convert(config, key, kind)
    check_targets(config)


def _take_conversions(config: DictConfig, stand_in: DictConfig, converted: DictConfig) -> None:
    """Give `config` what converting has changed in `stand_in`, but for values that rest on a stand-in length."""
    before = as_written(stand_in)
    for name, value in as_written(converted).items():
        if repr(value) == repr(before[name]):
            continue
        if isinstance(value, dict) and isinstance(before[name], dict):
            _take_conversions(config[name], stand_in[name], converted[name])
        elif OmegaConf.select(config, name, throw_on_resolution_failure=False) == stand_in[name]:
            config[name] = value


def _check_targets_are_named(tree: dict[str, Any]) -> None:
    if "_target_" in tree["writers"]:
        raise Mistake("A writer's YAML file nests its keys under a name, as conf/writers/local.yaml does.")
    nodes = {section: tree[section] for section in WITH_TARGET}
    nodes |= {f"writers.{name}": node for name, node in tree["writers"].items()}
    for key, node in nodes.items():
        if not isinstance(node, dict) or "_target_" not in node:
            raise Mistake(f"{key} has no _target_, the class or function that builds it.")


def _check_key_names(tree: dict[str, Any], own_keys: OwnKeys) -> None:
    known = {*KEYS, *BUILT, *flatten(own_keys.defaults), *own_keys.sections}
    for key, value in flatten(tree).items():
        if is_within(key, known):
            continue
        if inside := [name for name in KEYS if name.startswith(f"{key}.")]:
            raise Mistake(f"{key}={value} is a section, not a value; set {comma_list(inside)}.")
        advice = did_you_mean(key, {*known, *flatten(tree)} - {key}) or " Declare your own keys in conf/config.yaml."
        raise Mistake(f"Unknown key {key}.{advice}")


def _check_resolvable(config: DictConfig, tree: dict[str, Any]) -> None:
    for key, value in flatten(tree).items():
        if value == "???" and key.split(".")[0] not in FROM_DATA:
            raise Mistake(f"{key} has no value; add {key}=… to the command.")
    try:
        OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        raise Mistake(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def _check_combinations(config: DictConfig, processes: int) -> None:
    if config.steps is None and config.epochs is None:
        raise Mistake("Both steps and epochs are null; set one.")
    if config.monitor.patience and not config.monitor.metric:
        raise Mistake("monitor.patience needs a monitor.metric to wait on.")
    if config.freeze_until is not None and not config.freeze:
        raise Mistake("freeze_until needs freeze=[…], the modules or parameters that it is to unfreeze.")
    for name, writer in config.writers.items():
        local_path(writer.get("save_dir"), f"writers.{name}.save_dir")
    for key in ("shard_size", "meta_init"):
        if config.distributed[key] and config.distributed.strategy != "fsdp":
            raise Mistake(f"distributed.{key} needs distributed=fsdp.")
    if processes % (config.distributed.shard_size or 1):
        raise Mistake(f"distributed.shard_size={config.distributed.shard_size} must divide the {processes} processes.")
    if config.determinism != "exact":
        return
    if config.distributed.strategy == "fsdp" or config.distributed.sync_batchnorm:
        culprit = "distributed.sync_batchnorm" if config.distributed.sync_batchnorm else "distributed=fsdp"
        raise Mistake(f"determinism=exact cannot hold with {culprit}; use determinism=repeatable.")


def check_interpolations(tree: dict[str, Any]) -> None:
    """Raise a Mistake if a key of a config, as written, expands to more than `MOST_VALUES` values."""
    sizes: dict[Keys, int] = {}

    def size_of(path: Keys) -> int:
        if path not in sizes:
            sizes[path] = 1  # This ends a cycle, which OmegaConf then reports.
            sizes[path] = 1 + sum(size_of(part) for part in _parts_of(tree, path))
        return sizes[path]

    for key in tree:
        if size_of((str(key),)) > MOST_VALUES:
            raise Mistake(f"{key} has more than the limit of {MOST_VALUES:,} values, with interpolations written out.")


def _parts_of(tree: dict[str, Any], path: Keys) -> list[Keys]:
    """The items of the section or list at a path, or the keys that the text there refers to."""
    node: Any = tree
    for name in path:
        if isinstance(node, dict):
            node = node.get(name)
        elif isinstance(node, list):
            node = node[int(name)] if name.isdecimal() and int(name) < len(node) else None
    if isinstance(node, dict | list):
        return [(*path, str(name)) for name in (node if isinstance(node, dict) else range(len(node)))]
    references = REFERENCE.findall(node) if isinstance(node, str) else []
    return [(*(path[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", key)) for dots, key in references]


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
        if name in named and isinstance(named[name].default, tuple) and re.fullmatch(r"\(.*,.*\)", str(node.get(name))):
            raise Mistake(f"{key}.{name}={node[name]} is text, since YAML has no tuples; write it in square brackets.")
        if name in named:
            _convert_by_annotation(config, f"{key}.{name}", node._target_, named[name].annotation)
        elif not takes_any:
            advice = did_you_mean(name, named) or f" It takes {comma_list(named, 12) or 'none'}."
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
        if node.get("_recursive_") is False:  # Its target builds the parts itself, perhaps with further arguments.
            return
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
            raise Mistake(missing_extra(key, package)) from error
        reason = str(error).splitlines()[1 if error.__cause__ else 0]
        raise Mistake(f"{key}._target_: cannot import {path}: {reason}") from error
