"""Reading a config's values by their types, without ever writing out what an interpolation hides."""

from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf

from scaffold.config.dotted import flatten
from scaffold.config.schema import KEYS
from scaffold.config.types import Type
from scaffold.errors import Mistake


def as_written(config: DictConfig) -> dict[str, Any]:
    """The config as it may be stored or shown: `${oc.env:…}` and all other interpolations stay as typed."""
    return OmegaConf.to_container(config, resolve=False)  # type: ignore[return-value]


def convert(config: DictConfig, key: str, kind: Type) -> None:
    """Put a key's value into the plain form of its type, or raise a Mistake if it has none."""
    section, name = _locate(config, key)
    if section is None:
        raise Mistake(f"The config has no {key}, which must be {kind}.")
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
        raise Mistake(f"{key}={typed} must be {kind}.") from None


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
