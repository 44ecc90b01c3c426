"""Finds mistakes in a config before anything is built, and converts its values to their types."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from scaffold.base.formats import MAX_VALUES, flatten
from scaffold.base.patterns import is_within
from scaffold.base.remote import local_path
from scaffold.config.lengths import check_lengths_are_declared
from scaffold.config.monitor import mode_of
from scaffold.config.references import KeyPath, referenced_paths
from scaffold.config.resolve import (
    ToSteps,
    as_written,
    convert,
    keys_to_convert,
    resolve_lengths,
    with_stand_in_lengths,
    writable_copy,
)
from scaffold.config.schema import ARGUMENT_TYPES, BUILT_SECTIONS, DEFAULTS, KEYS, SECTIONS_WITH_TARGET
from scaffold.config.targets import check_targets
from scaffold.errors import Mistake, comma_list, did_you_mean

FROM_DATA = ("task", "model")  # In these sections, an argument left as ??? gets the data's attribute of that name.
PRESETS = ("experiment", "debug")  # config groups whose files set the keys of other sections


@dataclass
class OwnKeys:
    """The keys that the user has declared in addition to the library's. Any other key is reported as a typo."""

    defaults: dict[str, Any] = field(default_factory=dict)  # nested, as in conf/config.yaml
    sections: set[str] = field(default_factory=set)  # the user's own config groups, which may hold any keys


def checked(config: DictConfig, own_keys: OwnKeys, processes: int) -> DictConfig:
    """Return a writable copy whose values have their keys' types. Raise a Mistake if the config is invalid.

    Lengths such as `3ep` stay as they are written, since the data is not built yet. The checks run on a copy in which
    they are replaced by stand-in numbers.
    """
    written = as_written(config)
    check_sections(written)
    _check_targets_are_named(written)
    _check_key_names(written, own_keys)
    _check_no_value_is_missing(written)

    stand_in = with_stand_in_lengths(config)
    written_before = as_written(stand_in)
    values_before = _resolved_values(stand_in)
    _convert_values(stand_in)
    check_lengths_are_declared(config)
    _check_combinations(stand_in, processes)

    converted = writable_copy(config)
    _copy_conversions(converted, as_written(stand_in), written_before, values_before)
    return converted


def resolved(config: DictConfig, to_steps: ToSteps, stage_starts: list[int]) -> DictConfig:
    """Return the read-only config that a run uses: a checked config with `steps` set and all lengths in steps.

    `stage_starts` has the first step of each of `batch.stages`, which the caller has computed to make `to_steps`.
    """
    result = resolve_lengths(config, to_steps)
    with read_write(result):
        for stage, first_step in zip(result.batch.stages, stage_starts, strict=True):
            stage.from_step = first_step
        result.monitor.mode = mode_of(result.monitor)
        _convert_values(result)  # `checked` could not convert the values that depend on a length.
    return result


def for_one_process(config: DictConfig) -> DictConfig:
    """Return a writable copy that builds the whole model in one process, without FSDP."""
    copied = writable_copy(config)
    copied.distributed.merge_with({"strategy": "ddp", "shard_size": None, "meta_init": False})
    return copied


def check_sections(tree: dict[str, Any], may_lack_groups: bool = False) -> None:
    """Raise a Mistake if a config lacks a section or one of the library's keys, as it does after `~data`.

    Set `may_lack_groups` for a sweep's own config, since each job may choose its groups.
    """
    for preset in PRESETS:
        if isinstance(tree.get(preset), dict):
            raise Mistake(f"The {preset} file needs `# @package _global_` as its first line.")
    absent = [section for section in BUILT_SECTIONS if not isinstance(tree.get(section), dict)]
    if absent and not may_lack_groups:
        raise Mistake(f"The config has no {comma_list(absent)}; choose each, or start from a copy of conf/config.yaml.")
    for key, default in DEFAULTS.items():
        deleted = []
        if key not in tree:
            deleted = [key]
        elif isinstance(default, dict) and isinstance(tree[key], dict):
            deleted = [f"{key}.{name}" for name in default if name not in tree[key]]
        if deleted:
            raise Mistake(f"The config has no {comma_list(deleted)}. A key of the library cannot be deleted with ~.")


def check_interpolations(tree: dict[str, Any]) -> None:
    """Raise a Mistake if resolving a key's interpolations would give more than `MAX_VALUES` values."""
    sizes: dict[KeyPath, int] = {}

    def size_of(path: KeyPath) -> int:
        if path not in sizes:
            sizes[path] = 1  # This ends the recursion in a cycle, which OmegaConf reports later.
            sizes[path] = 1 + sum(map(size_of, _expansion_of(tree, path)))
        return sizes[path]

    for key in tree:
        if size_of((str(key),)) > MAX_VALUES:
            raise Mistake(f"{key} has more than the limit of {MAX_VALUES:,} values, with interpolations written out.")


def _expansion_of(tree: dict[str, Any], path: KeyPath) -> list[KeyPath]:
    """Return the paths of the items of the section or list at `path`, or of the keys that the text there refers to."""
    node: Any = tree
    for name in path:  # The path may come from a wrong interpolation, and lead nowhere.
        if isinstance(node, dict):
            node = node.get(name)
        elif isinstance(node, list):
            if not name.isdecimal() or int(name) >= len(node):
                return []
            node = node[int(name)]
    if isinstance(node, dict):
        return [(*path, str(name)) for name in node]
    if isinstance(node, list):
        return [(*path, str(index)) for index in range(len(node))]
    if isinstance(node, str):
        return referenced_paths(node, path)
    return []


def _convert_values(config: DictConfig) -> None:
    """Convert the library's keys and the targets' arguments to their types, in place."""
    for key, kind in keys_to_convert(config).items():
        convert(config, key, kind)
    for key, kind in ARGUMENT_TYPES.items():
        if OmegaConf.select(config, key) is not None:
            convert(config, key, kind)
    check_targets(config)


def _copy_conversions(
    config: DictConfig, written_after: dict[str, Any], written_before: dict[str, Any], values_before: dict[str, Any]
) -> None:
    """Apply to `config` the changes that converting made to its stand-in copy.

    The three dicts describe the stand-in: as written after and before converting, and resolved before converting.
    """
    for name, value in written_after.items():
        if repr(value) == repr(written_before[name]):
            continue
        if isinstance(value, dict) and isinstance(written_before[name], dict):
            _copy_conversions(config[name], value, written_before[name], values_before[name])
            continue
        real_value = OmegaConf.select(config, name, throw_on_resolution_failure=False)
        if real_value == values_before[name]:  # If they differ, the value depends on a stand-in length.
            config[name] = value


def _check_targets_are_named(tree: dict[str, Any]) -> None:
    if "_target_" in tree["writers"]:
        raise Mistake("A writer's YAML file must nest its keys under a name, as conf/writers/local.yaml does.")
    nodes = {section: tree[section] for section in SECTIONS_WITH_TARGET}
    for name, node in tree["writers"].items():
        nodes[f"writers.{name}"] = node
    for key, node in nodes.items():
        if not isinstance(node, dict) or "_target_" not in node:
            raise Mistake(f"{key} has no _target_, the class or function that builds it.")


def _check_key_names(tree: dict[str, Any], own_keys: OwnKeys) -> None:
    known = {*KEYS, *BUILT_SECTIONS, *flatten(own_keys.defaults), *own_keys.sections}
    values = flatten(tree)
    for key, value in values.items():
        if is_within(key, known):
            continue
        inner_keys = [name for name in KEYS if name.startswith(f"{key}.")]
        if inner_keys:
            raise Mistake(f"{key}={value} is a section, not a value; set {comma_list(inner_keys)}.")
        other_keys = {*known, *values} - {key}
        advice = did_you_mean(key, other_keys) or " Declare your own keys in conf/config.yaml."
        raise Mistake(f"Unknown key {key}.{advice}")


def _check_no_value_is_missing(tree: dict[str, Any]) -> None:
    for key, value in flatten(tree).items():
        if value == "???" and not is_within(key, FROM_DATA):
            raise Mistake(f"{key} has no value; add {key}=… to the command.")


def _resolved_values(config: DictConfig) -> dict[str, Any]:
    """Return the config as a dict with every interpolation resolved. Raise a Mistake if one cannot be resolved."""
    try:
        return OmegaConf.to_container(config, resolve=True)  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise Mistake(f"{error.full_key}: {reason}") from error


def _check_combinations(config: DictConfig, processes: int) -> None:
    """Raise a Mistake if values that are each valid do not work together."""
    if config.steps is None and config.epochs is None:
        raise Mistake("Both steps and epochs are null; set one.")
    if config.monitor.patience and not config.monitor.metric:
        raise Mistake("monitor.patience needs a monitor.metric whose improvement it can wait for.")
    if config.freeze_until is not None and not config.freeze:
        raise Mistake("freeze_until needs freeze=[…], the modules or parameters to keep frozen until that step.")
    for name, writer in config.writers.items():
        local_path(writer.get("save_dir"), f"writers.{name}.save_dir")  # This raises an error for a URL.

    distributed = config.distributed
    for key in ("shard_size", "meta_init"):
        if distributed[key] and distributed.strategy != "fsdp":
            raise Mistake(f"distributed.{key} needs distributed=fsdp.")
    if distributed.shard_size and processes % distributed.shard_size != 0:
        raise Mistake(f"distributed.shard_size={distributed.shard_size} must divide the {processes} processes.")
    if config.determinism == "exact" and distributed.sync_batchnorm:
        raise Mistake("determinism=exact does not work with distributed.sync_batchnorm; use determinism=repeatable.")
    if config.determinism == "exact" and distributed.strategy == "fsdp":
        raise Mistake("determinism=exact does not work with distributed=fsdp; use determinism=repeatable.")
