"""Mistakes that show in a config alone, found before anything is built."""

import copy
import re
from dataclasses import dataclass, field
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scaffold.config.resolve import as_written, convert, keys_to_convert, with_stand_in_lengths
from scaffold.config.schema import ARGUMENT_TYPES, BUILT, DEFAULTS, KEYS, WITH_TARGET
from scaffold.config.targets import check_targets
from scaffold.errors import Mistake, listed, nearest
from scaffold.formats import MOST_VALUES, flatten

FROM_DATA = ("task", "model")  # In these sections, an argument left as ??? is the data's attribute of that name.
PRESETS = ("experiment", "debug")  # groups whose files set keys of other sections
REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[,}]")  # its leading dots, and its key
Keys = tuple[str, ...]


@dataclass
class OwnKeys:
    """The keys that the user has declared beside the library's. Any other key is taken for a typo."""

    defaults: dict[str, Any] = field(default_factory=dict)  # nested, as conf/config.yaml gives them
    sections: set[str] = field(default_factory=set)  # that may hold any keys: the user's own config groups


def checked(config: DictConfig, own_keys: OwnKeys, processes: int) -> DictConfig:
    """A copy of `config` with each value in its plain form, or else a Mistake."""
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
        raise Mistake(f"The config has no {listed(absent)}; choose each, or start from a copy of conf/config.yaml.")
    for key, default in DEFAULTS.items():
        inner = default if isinstance(default, dict) and isinstance(tree.get(key), dict) else {}
        if deleted := [key] if key not in tree else [f"{key}.{name}" for name in inner if name not in tree[key]]:
            raise Mistake(f"The config has no {listed(deleted)}. A key of the library cannot be deleted with ~.")


def for_one_process(config: DictConfig) -> DictConfig:
    """A copy in which the model is laid out for a single process, whatever the config says."""
    config = copy.deepcopy(config)
    config.distributed.merge_with({"strategy": "ddp", "shard_size": None, "meta_init": False})
    return config


def convert_values(config: DictConfig) -> None:
    """Put each key and argument into the plain form of its type, in place, or raise a Mistake."""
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
        if any(key == name or key.startswith(f"{name}.") for name in known):
            continue
        if inside := [name for name in KEYS if name.startswith(f"{key}.")]:
            raise Mistake(f"{key}={value} is a section, not a value; set {listed(inside)}.")
        advice = nearest(key, {*known, *flatten(tree)} - {key}) or " Declare your own keys in conf/config.yaml."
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
