"""A config's two forms: as written, and resolved.

As written, it keeps its interpolations and lengths such as `3ep` and `10%`. That form is stored, shown and compared.
The values of `${now:…}` and `${hydra:…}` would differ in a later launch, so the first launch pins them.

Resolved, each value is in the plain form of its type, and each length is in steps. That needs the data's length, so
it is done as the run is built, just before each `_target_` is called.
"""

import copy
import functools
import inspect
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from omegaconf import DictConfig, OmegaConf

from scaffold.base.formats import flatten
from scaffold.base.remote import is_url
from scaffold.config.schema import ARGUMENT_TYPES, KEYS, Type
from scaffold.errors import Mistake

INTERPOLATION = re.compile(r"(?<!\\)\$\{(?:now|hydra):[^${}]*\}")
WORKING_FOLDER = "${hydra:runtime.cwd}"
RUN_FOLDER = "${hydra:runtime.output_dir}"
EPOCHS = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*ep\s*", re.IGNORECASE)
PERCENT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*")
NO_STEPS_INSIDE = ("data", "writers", "hydra", "resume", "branch_from")  # There, "3ep" is text.

Pins = dict[str, Any]  # values, by the text of their interpolation
ToSteps = Callable[..., Any] | None  # from a number of epochs, without rounding. A stream has none.
# Hydra 1.4 warns of each target that is not on a list of allowed ones. Here a config may name any of the user's code.
warnings.filterwarnings("ignore", message=r"(?s).*execution.whitelist")


def as_written(config: DictConfig) -> dict[str, Any]:
    """The config as it may be stored or shown: `${oc.env:…}` and all other interpolations stay as typed."""
    return OmegaConf.to_container(config, resolve=False)  # type: ignore[return-value]


def convert(config: DictConfig, key: str, kind: Type) -> None:
    section, name = _locate(config, key)
    if section is None:
        raise Mistake(f"The config has no {key}, which must be {kind.description}.")
    typed = _as_typed(section, name)
    try:
        value = _resolved(section, name)
        parsed = kind.parse(value)
        if repr(parsed) == repr(value):
            return
        if isinstance(value, str) and OmegaConf.is_interpolation(section, name):
            # The text may come from the environment, which is never stored, so the interpolation has to stay.
            section[name] = "${oc.decode:" + typed + "}"
            if repr(_resolved(section, name)) != repr(parsed):
                raise ValueError(typed)
        else:
            section[name] = parsed
    except ValueError:
        raise Mistake(f"{key}={typed} must be {kind.description}.") from None


def convert_literals(config: DictConfig) -> None:
    """Convert the library's keys early, for the launcher and for Hydra. Mistakes are left for `checked` to name."""
    for key, kind in keys_to_convert(config).items():
        section, name = _locate(config, key)
        if section is not None and "${" not in str(_as_typed(section, name)):
            with suppress(Mistake):
                convert(config, key, kind)


def keys_to_convert(config: DictConfig) -> dict[str, Type]:
    """The library's keys and their types, without those that are in plain form already, because `convert` is slow."""
    types = {key: entry.type for key, entry in KEYS.items()}
    for key, value in flatten(as_written(config)).items():
        with suppress(ValueError):
            if key in types and "${" not in str(value) and repr(types[key].parse(value)) == repr(value):
                del types[key]
    return types


def _locate(config: DictConfig, key: str) -> tuple[DictConfig | None, str]:
    """The section that holds a dotted key, or None if there is no such key; and the key's name in it."""
    parent, _, name = key.rpartition(".")
    section = OmegaConf.select(config, parent, throw_on_resolution_failure=False) if parent else config
    return (section if isinstance(section, DictConfig) and name in section.keys() else None), name  # noqa: SIM118


def _as_typed(section: DictConfig, name: str) -> Any:
    [(_, value)] = section.items_ex(resolve=False, keys=[name])
    return OmegaConf.to_container(value, resolve=False) if OmegaConf.is_config(value) else value


def _resolved(section: DictConfig, name: str) -> Any:
    value = OmegaConf.select(section, name, default="???")
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def find_pins(tree: dict[str, Any], earlier: Pins) -> Pins:
    """The pins of a config: the earlier ones, and the present value of any other such interpolation in it."""
    pins = dict(earlier)
    for text in _interpolations(tree):
        if text not in (*pins, WORKING_FOLDER, RUN_FOLDER):
            pins |= OmegaConf.to_container(OmegaConf.create({text: text}), resolve=True)  # type: ignore[arg-type]
    return pins


def pinned(value: Any, pins: Pins) -> Any:
    if isinstance(value, dict):
        return {key: pinned(item, pins) for key, item in value.items()}
    if isinstance(value, list):
        return [pinned(item, pins) for item in value]
    if not isinstance(value, str):
        return value
    if value in pins and not isinstance(pins[value], str):
        return pins[value]
    return INTERPOLATION.sub(lambda match: escaped(pins[match[0]]) if match[0] in pins else match[0], value)


def with_pins(config: DictConfig, pins: Pins) -> DictConfig:
    config = copy.deepcopy(config)
    for key, value in as_written(config).items():
        if any(_interpolations(value)):
            config[key] = pinned(value, pins)
    return config


def timestamped_keys(tree: dict[str, Any]) -> list[str]:
    """The dotted keys whose values hold the time. They tell two runs apart without making them different."""
    return [key for key, value in flatten(tree).items() if "${now:" in str(value)]


def working_folder() -> Path:
    """Where the command was typed. Under `hydra.job.chdir`, that is not the current directory."""
    return Path(HydraConfig.get().runtime.cwd) if HydraConfig.initialized() else Path.cwd()


def typed_address(text: Any) -> str:
    """A URL, or else an absolute path."""
    text = str(text).replace(r"\${", "${")
    return text if is_url(text) else str(working_folder() / Path(text).expanduser())


def _interpolations(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from INTERPOLATION.findall(value)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _interpolations(item)


def escaped(value: Any) -> str:
    """A value as text in which OmegaConf finds no interpolation."""
    return str(value).replace("${", r"\${")


def resolve_lengths(config: DictConfig, to_steps: ToSteps) -> None:
    """Set `steps`, and turn each length in epochs or in percent into steps, rounded up, in place."""
    lengths = list(_lengths(config))
    if config.steps is None and to_steps is None:
        raise Mistake("data.train is a stream, which has no length to count epochs by; set steps=.")
    if config.steps is None and to_steps:
        config.steps = math.ceil(to_steps(config.epochs))
    for key, node, name in sorted(lengths, key=lambda length: length[0] != "steps"):
        least = 1 if key.startswith(("every.", "checkpoint.")) and config.steps == 0 else 0
        node[name] = max(math.ceil(steps_of(key, node[name], config, to_steps)), least)


def steps_of(key: str, text: str, config: DictConfig, to_steps: ToSteps) -> Any:
    """A length such as 3ep or 10%, not rounded. Epochs count from the run's start, but a decay's from its end."""
    if match := PERCENT.fullmatch(text):
        if not isinstance(config.steps, int):
            raise Mistake(f"{key}={text} needs the run's length in steps; set steps= to a number.")
        return config.steps * Fraction(match[1]) / 100
    if to_steps is None:
        raise Mistake(f"{key}={text}, but data.train is a stream, which has no length; count in steps.")
    return to_steps(epochs_of(text), config.steps) if key == "schedule.decay" else to_steps(epochs_of(text))


def epochs_of(text: Any) -> Fraction | None:
    return Fraction(match[1]) if (match := EPOCHS.fullmatch(str(text))) else None


def with_stand_in_lengths(config: DictConfig) -> DictConfig:
    """A copy with the lengths that it would have if an epoch were 1000 steps, to check or compare it without data."""
    config = copy.deepcopy(config)
    lengths = list(_lengths(config))
    plain = dict(config.items_ex(resolve=False))
    if "steps" in plain and plain["steps"] is None and plain.get("epochs") is not None:
        config.steps = math.ceil(1000 * plain["epochs"]) if _is_positive(plain["epochs"]) else 1000
    for _, node, name in lengths:
        share = PERCENT.fullmatch(node[name])
        node[name] = math.ceil(10 * Fraction(share[1]) if share else 1000 * (epochs_of(node[name]) or 0))
    return config


def _lengths(node: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each value that is written in epochs or in percent: its dotted key, its section, and its name there."""
    typed: Any = OmegaConf.to_container(node, resolve=False)
    for name, value in typed.items() if isinstance(typed, dict) else enumerate(typed):
        key = f"{prefix}{name}"
        counts_no_steps = key in NO_STEPS_INSIDE or (key in KEYS and not KEYS[key].type.counts_steps)
        if counts_no_steps or (name == "size" and key.startswith("batch.")):
            continue
        if EPOCHS.search(str(value)) and _takes_text(typed, name):
            continue
        if isinstance(value, dict | list):
            yield from _lengths(node[name], f"{key}.")
        elif isinstance(value, str) and (
            EPOCHS.fullmatch(value) or (PERCENT.fullmatch(value) and _is_ours(key, typed))
        ):
            yield key, node, name


def _is_ours(key: str, section: Any) -> bool:
    """Whether it is a length of the library's. To the user's own keys, 10% may mean anything."""
    if key in ARGUMENT_TYPES:
        return ARGUMENT_TYPES[key].counts_steps and str(section.get("_target_")).startswith("scaffold.training.")
    return key != "steps" and (key in KEYS or key.startswith(("every.", "skip_steps.", "batch.stages.")))


def _takes_text(section: Any, name: Any) -> bool:
    """Whether an argument's annotation, or else its default, says that its target wants text, as in variant=300ep."""
    try:
        parameter = inspect.signature(get_object(section["_target_"])).parameters[name]
    except (ImportError, KeyError, TypeError, ValueError):  # A target's own mistakes are named elsewhere.
        return False
    if parameter.annotation is parameter.empty:
        return isinstance(parameter.default, str)
    words = set(re.findall(r"\w+", str(parameter.annotation)))
    return bool(words & {"str", "Literal", "Path"}) and not words & {"int", "float", "Any", "dict", "Mapping"}


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def build_target(node: DictConfig, **options: Any) -> Any:
    """Call a node's `_target_` with its arguments. An error in the target is raised as it is, unwrapped."""
    try:  # Converted by default, because an OmegaConf list in an optimizer's state cannot be saved.
        return instantiate(node, _convert_=node.get("_convert_", "all"), **options)
    except InstantiationException as error:
        raise error.__cause__ or error from None


def bind_target(node: DictConfig) -> "functools.partial[Any]":
    """A node's `_target_` with its arguments bound, as a plain partial: Hydra's own is slow to call."""
    bound = build_target(node, _partial_=True)
    return functools.partial(bound.func, *bound.args, **bound.keywords)
