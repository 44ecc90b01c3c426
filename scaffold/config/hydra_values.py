"""`${now:…}` and `${hydra:…}`, whose values belong to one launch.

A run pins them: its config is stored with the values that they first had, and `status.json` remembers which text
stood for which value, for a launch that repeats the command. The two folders are not pinned, since a run may move.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from scaffold.config.dotted import flatten

INTERPOLATION = re.compile(r"(?<!\\)\$\{(?:now|hydra):[^${}]*\}")
WORKING_FOLDER = "${hydra:runtime.cwd}"
RUN_FOLDER = "${hydra:runtime.output_dir}"

Pins = dict[str, Any]  # values, by the text of their interpolation


def find_pins(tree: dict[str, Any], earlier: Pins) -> Pins:
    """The pins of a config: the earlier ones, and the present value of any other such interpolation in it."""
    pins = dict(earlier)
    for text in _interpolations(tree):
        if text not in (*pins, WORKING_FOLDER, RUN_FOLDER):
            pins |= OmegaConf.to_container(OmegaConf.create({text: text}), resolve=True)  # type: ignore[arg-type]
    return pins


def pinned(value: Any, pins: Pins) -> Any:
    """A plain value, list or dict, with each pinned interpolation replaced by its value."""
    if isinstance(value, dict):
        return {key: pinned(item, pins) for key, item in value.items()}
    if isinstance(value, list):
        return [pinned(item, pins) for item in value]
    if not isinstance(value, str):
        return value
    if value in pins and not isinstance(pins[value], str):
        return pins[value]
    return INTERPOLATION.sub(lambda match: escaped(pins[match[0]]) if match[0] in pins else match[0], value)


def apply_pins(config: DictConfig, pins: Pins) -> None:
    """As `pinned`, in place."""
    tree: Any = OmegaConf.to_container(config, resolve=False)
    for key, value in tree.items():
        if any(_interpolations(value)):
            config[key] = pinned(value, pins)


def timestamped_keys(tree: dict[str, Any]) -> list[str]:
    """The dotted keys whose values hold the time. They tell two runs apart without making them different."""
    return [key for key, value in flatten(tree).items() if "${now:" in str(value)]


def working_folder() -> Path:
    """Where the command was typed. Under `hydra.job.chdir`, that is not the current directory."""
    return Path(HydraConfig.get().runtime.cwd) if HydraConfig.initialized() else Path.cwd()


def typed_path(text: Any) -> Path:
    """The absolute form of a path from the command line."""
    return working_folder() / Path(str(text).replace(r"\${", "${")).expanduser()


def _interpolations(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from INTERPOLATION.findall(value)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _interpolations(item)


def escaped(value: Any) -> str:
    """A value as text in which OmegaConf finds no interpolation."""
    return str(value).replace("${", r"\${")
