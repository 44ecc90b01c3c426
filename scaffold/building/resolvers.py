"""Handles the user's OmegaConf resolvers when a stored run is used without the script that trained it.

That script is not run, so a resolver exists only if the module of a `_target_` registers it on import, or if the
program that calls `load_model` has registered it.
"""

import pkgutil
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException, UnsupportedInterpolationType

from scaffold.base.patterns import is_within
from scaffold.config.resolve import as_written
from scaffold.config.schema import KEYS
from scaffold.errors import Mistake, comma_list

RESOLVER_CALL = re.compile(r"\$\{\s*([\w.-]+)\s*:")  # as in ${twice:4}


class _Unresolvable(NamedTuple):
    """Describes a config value that needs a missing resolver, directly or through another key."""

    key: str
    container: Any  # the DictConfig or ListConfig that holds the value
    name: Any  # the value's key or index in that container
    error: str


def import_resolvers(config: DictConfig) -> None:
    """Import the modules of the config's `_target_`s, one by one, until no resolver is missing."""
    for target in _targets_in(as_written(config)):
        if not _missing_resolvers(config):
            return
        # If this target is needed, building it reports the error later.
        with suppress(ImportError, AttributeError, ValueError):
            pkgutil.resolve_name(target)


def require_resolvers(config: DictConfig, needed: Iterable[str]) -> None:
    """Raise a Mistake if one of the `needed` keys or sections uses a resolver that is missing.

    Any other value that uses a missing resolver is reset in place, so that the whole config can be resolved.
    """
    missing = _missing_resolvers(config)
    if not missing:
        return
    unresolvable = list(_find_unresolvable(config, ""))
    for value in unresolvable:
        if is_within(value.key, needed):
            culprits = [name for name in missing if name in value.error.split()]
            raise Mistake(
                f"{value.key} needs the resolver {comma_list(culprits or missing)}, which is not registered. "
                "Move its OmegaConf.register_new_resolver call into the module of a _target_, such as the model's, "
                "and import that module in your training script."
            )
    for value in unresolvable:
        if value.key in KEYS:
            value.container[value.name] = KEYS[value.key].default
        elif value.key.startswith("writers."):  # None may not be a valid argument, so drop the writers altogether.
            config.writers = {}
        else:
            value.container[value.name] = None


def _targets_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if "_target_" in value:
            yield str(value["_target_"])
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _targets_in(item)


def _missing_resolvers(config: DictConfig) -> list[str]:
    names = set(RESOLVER_CALL.findall(str(as_written(config))))
    return sorted(name for name in names if not OmegaConf.has_resolver(name))


def _find_unresolvable(container: Any, prefix: str) -> Iterator[_Unresolvable]:
    written: Any = OmegaConf.to_container(container, resolve=False)
    items = written.items() if isinstance(written, dict) else enumerate(written)
    for name, value in items:
        key = f"{prefix}{name}"
        if isinstance(value, dict | list):
            yield from _find_unresolvable(container[name], f"{key}.")
            continue
        try:
            resolved = container[name]
            if OmegaConf.is_config(resolved):  # The value refers to a whole section.
                OmegaConf.to_container(resolved, resolve=True)
        except UnsupportedInterpolationType as error:
            yield _Unresolvable(key, container, name, str(error))
        except OmegaConfBaseException:  # Any other error is reported if the value is used.
            continue
