"""Converts a config from its written form to its resolved form.

The written form keeps interpolations, and lengths such as `3ep` and `10%`. It is the form that is stored, shown and
compared. The values of `${now:…}` and `${hydra:…}` would differ in a later launch, so the first launch pins them: it
records the values, and every launch substitutes those.

The resolved form is read-only. Each value has its key's type, and each length is a number of steps. Resolving needs
the length of the dataset, so it happens after the data is built and before the model is.
"""

import copy
import functools
import math
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from scaffold.base.formats import flatten
from scaffold.base.remote import is_url
from scaffold.config.lengths import StringValue, find_lengths, parse_epochs, parse_percent, parse_steps
from scaffold.config.references import value_at
from scaffold.config.schema import KEYS, Type
from scaffold.errors import Mistake

LAUNCH_INTERPOLATION = re.compile(r"(?<!\\)\$\{(?:now|hydra):[^${}]*\}")  # Its value depends on the launch.
WORKING_FOLDER = "${hydra:runtime.cwd}"
RUN_FOLDER = "${hydra:runtime.output_dir}"
STAND_IN_STEPS = 1000  # the length of an epoch, and of the run for percentages, while there is no data

Pins = dict[str, Any]  # the recorded values, by the text of their interpolation
# Converts epochs to steps, without rounding. It is None for an IterableDataset, which has no length.
ToSteps = Callable[..., Any] | None

# Hydra 1.4 warns about each target that is not on a list of allowed ones, but a config may name any of the user's code.
warnings.filterwarnings("ignore", message=r"(?s).*execution.whitelist")


def as_written(config: DictConfig) -> dict[str, Any]:
    """Return the config as a dict that is safe to store or show: `${oc.env:…}` and the like stay unresolved."""
    return OmegaConf.to_container(config, resolve=False)  # type: ignore[return-value]


def writable_copy(config: DictConfig) -> DictConfig:
    """Return a deep copy that can be edited, even if `config` is read-only. Copying is slow, so make few."""
    copied = copy.deepcopy(config)
    OmegaConf.set_readonly(copied, None)
    return copied


def is_typed(key: str) -> bool:
    """Return whether the job's command line sets a key such as `monitor.mode`, alone or within its section."""
    section, _, name = key.rpartition(".")
    if not HydraConfig.initialized():
        return False
    overrides: Any = OmegaConf.to_container(HydraConfig.get().overrides.task, resolve=False)
    pattern = rf"\+*({re.escape(key)}=|{re.escape(section)}=.*\b{name}\s*:)"
    return any(re.match(pattern, override) for override in overrides)


# Lengths


def resolve_lengths(config: DictConfig, to_steps: ToSteps) -> DictConfig:
    """Return a read-only copy in which `steps` is set and each length is a number of steps, rounded up."""
    resolved = writable_copy(config)
    lengths = find_lengths(resolved)
    if resolved.steps is None:
        if to_steps is None:
            raise Mistake("data.train is an IterableDataset, which has no length to count epochs by; set steps=.")
        resolved.steps = math.ceil(to_steps(resolved.epochs))
    lengths.sort(key=lambda length: length.key != "steps")  # `steps` comes first, since other lengths depend on it.
    for length in lengths:
        steps = math.ceil(length_in_steps(length.key, length.text, resolved, to_steps))
        is_period = length.key.startswith(("every.", "checkpoint."))
        if is_period and resolved.steps == 0:  # A percentage of no steps is 0, which is not a valid period.
            steps = max(steps, 1)
        _set_length(resolved, length, steps)
    OmegaConf.set_readonly(resolved, True)
    return resolved


def length_in_steps(key: str, text: str, config: DictConfig, to_steps: ToSteps) -> Any:
    """Return a length such as `3ep` or `10%` as a number of steps, not rounded."""
    steps = parse_steps(text)
    if steps is not None:
        return steps
    fraction = parse_percent(text)
    if fraction is not None:
        if not isinstance(config.steps, int):
            raise Mistake(f"{key}={text} needs the run's length in steps; set steps= to a number.")
        return config.steps * fraction
    if to_steps is None:
        raise Mistake(f"{key}={text}, but data.train is an IterableDataset, which has no length; count in steps.")
    epochs = parse_epochs(text)
    if key == "schedule.decay":  # These are the run's last epochs, whose batch size may differ from the first ones'.
        return to_steps(epochs, config.steps)
    return to_steps(epochs)


def with_stand_in_lengths(config: DictConfig) -> DictConfig:
    """Return a writable copy with lengths as if an epoch had 1000 steps, to check or compare a config without data."""
    stand_in = writable_copy(config)
    lengths = find_lengths(stand_in)
    top_level = dict(stand_in.items_ex(resolve=False))
    epochs = top_level.get("epochs")
    if "steps" in top_level and top_level["steps"] is None and epochs is not None:
        if not _is_positive_number(epochs):  # It may be an interpolation, or a mistake that is reported later.
            epochs = 1
        stand_in.steps = math.ceil(STAND_IN_STEPS * epochs)
    for length in lengths:
        multiple = parse_percent(length.text) or parse_epochs(length.text) or 0
        _set_length(stand_in, length, parse_steps(length.text) or math.ceil(STAND_IN_STEPS * multiple))
    return stand_in


def _set_length(config: DictConfig, length: StringValue, steps: int) -> None:
    section = value_at(config, length.path[:-1])
    section[length.path[-1]] = steps


def _is_positive_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


# Types


def convert(config: DictConfig, key: str, kind: Type) -> None:
    """Convert the value of a dotted key to its type, in place, as from "3" to 3. Raise a Mistake if it is invalid."""
    section = _section_with(config, key)
    if section is None:
        raise Mistake(f"The config has no {key}, which must be {kind.description}.")
    name = key.rpartition(".")[2]
    written = _written_value(section, name)
    try:
        value = _resolved_value(section, name)
        parsed = kind.parse(value)
        if repr(parsed) == repr(value):  # Unlike ==, this tells 3 from 3.0.
            return
        if isinstance(value, str) and OmegaConf.is_interpolation(section, name):
            # The text may come from the environment, which is never stored, so the interpolation has to stay.
            section[name] = "${oc.decode:" + written + "}"
            if repr(_resolved_value(section, name)) != repr(parsed):
                raise ValueError(written)
        else:
            section[name] = parsed
    except ValueError:
        raise Mistake(f"{key}={written} must be {kind.description}.") from None


def convert_literals(config: DictConfig) -> None:
    """Convert the library's keys that have no interpolation, in place. The launcher and Hydra read them early."""
    for key, kind in keys_to_convert(config).items():
        section = _section_with(config, key)
        name = key.rpartition(".")[2]
        if section is None or _has_interpolation(_written_value(section, name)):
            continue
        try:
            convert(config, key, kind)
        except Mistake:  # `checked` reports it later.
            continue


def keys_to_convert(config: DictConfig) -> dict[str, Type]:
    """Return the library's keys with their types. `convert` is slow, so keys that need no conversion are left out."""
    written = flatten(as_written(config))
    types = {}
    for name, key in KEYS.items():
        if name not in written or not _is_converted(written[name], key.type):
            types[name] = key.type
    return types


def _is_converted(value: Any, kind: Type) -> bool:
    if _has_interpolation(value):
        return False
    try:
        return repr(kind.parse(value)) == repr(value)
    except ValueError:
        return False


def _has_interpolation(value: Any) -> bool:
    return "${" in str(value)


def _section_with(config: DictConfig, key: str) -> DictConfig | None:
    """Return the section that holds a dotted key, or None if the config has no such key."""
    parent, _, name = key.rpartition(".")
    section = config
    if parent:
        section = OmegaConf.select(config, parent, throw_on_resolution_failure=False)
    if isinstance(section, DictConfig) and name in section.keys():  # noqa: SIM118  # `in` would miss a value of ???.
        return section
    return None


def _written_value(section: DictConfig, name: str) -> Any:
    [(_, value)] = section.items_ex(resolve=False, keys=[name])
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=False)
    return value


def _resolved_value(section: DictConfig, name: str) -> Any:
    value = OmegaConf.select(section, name, default="???")
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True)
    return value


# Pins


def find_pins(tree: dict[str, Any], earlier: Pins) -> Pins:
    """Return the `earlier` pins, plus the current value of every other `${now:…}` and `${hydra:…}` in a config."""
    pins = dict(earlier)
    for text in _launch_interpolations(tree):
        if text in pins or text in (WORKING_FOLDER, RUN_FOLDER):  # The two folders may move, so they are not pinned.
            continue
        pins[text] = _resolved_value(OmegaConf.create({"value": text}), "value")
    return pins


def pinned(value: Any, pins: Pins) -> Any:
    """Return a string, or nested dicts and lists, with each pinned interpolation replaced by its recorded value."""
    if isinstance(value, dict):
        return {key: pinned(item, pins) for key, item in value.items()}
    if isinstance(value, list):
        return [pinned(item, pins) for item in value]
    if not isinstance(value, str):
        return value
    if value in pins and not isinstance(pins[value], str):  # A whole value keeps its type.
        return pins[value]

    def substitute(match: re.Match[str]) -> str:
        if match[0] in pins:
            return escaped(pins[match[0]])
        return match[0]

    return LAUNCH_INTERPOLATION.sub(substitute, value)


def with_pins(config: DictConfig, pins: Pins) -> DictConfig:
    """Return a writable copy with each pinned interpolation replaced by its recorded value."""
    copied = writable_copy(config)
    for key, value in as_written(config).items():
        if _launch_interpolations(value):
            copied[key] = pinned(value, pins)
    return copied


def timestamped_keys(tree: dict[str, Any]) -> list[str]:
    """Return the dotted keys whose values contain the time. Two runs that differ only in these are one experiment."""
    return [key for key, value in flatten(tree).items() if "${now:" in str(value)]


def escaped(value: Any) -> str:
    """Return a value as text in which OmegaConf finds no interpolation."""
    return str(value).replace("${", r"\${")


def _launch_interpolations(value: Any) -> list[str]:
    """Return each `${now:…}` and `${hydra:…}` in a string, or in nested dicts and lists."""
    if isinstance(value, str):
        return LAUNCH_INTERPOLATION.findall(value)
    if isinstance(value, dict):
        value = list(value.values())
    found = []
    if isinstance(value, list):
        for item in value:
            found += _launch_interpolations(item)
    return found


# Paths


def working_folder() -> Path:
    """Return the folder in which the command was typed. With `hydra.job.chdir`, that is not the current directory."""
    if HydraConfig.initialized():
        return Path(HydraConfig.get().runtime.cwd)
    return Path.cwd()


def absolute_address(text: Any) -> str:
    """Return a URL unchanged, or a path made absolute from the folder in which the command was typed."""
    address = str(text).replace(r"\${", "${")
    if is_url(address):
        return address
    return str(working_folder() / Path(address).expanduser())


# Targets


def build_target(node: DictConfig, **options: Any) -> Any:
    """Call a node's `_target_` with its arguments. An error in the target is raised without Hydra's wrapper."""
    # Pass plain lists and dicts by default, because an OmegaConf list in an optimizer's state cannot be saved.
    conversion = node.get("_convert_", "all")
    try:
        return instantiate(node, _convert_=conversion, **options)
    except InstantiationException as error:
        raise error.__cause__ or error from None


def bind_target(node: DictConfig) -> "functools.partial[Any]":
    """Return a node's `_target_` with its arguments bound, as a plain partial. Hydra's own partial is slow to call."""
    bound = build_target(node, _partial_=True)
    return functools.partial(bound.func, *bound.args, **bound.keywords)
