"""Hydra's composition, with short errors, and with a run's own config as the base for `resume=`."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import yaml
from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scaffold.env import project_folder
from scaffold.errors import Mistake, listed, nearest
from scaffold.launch.loader import Loader
from scaffold.runs.check import BUILT
from scaffold.runs.folder import RunFolder, flatten
from scaffold.runs.rules import written

# A run writes its own config and log, and only once it is known to be free of mistakes.
QUIET = ["hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]
UNDECLARED = ("hydra", "distributed", "experiment", "debug")  # Any other group, a user's own too, may hold any keys.
PLUGINS = {"joblib": "joblib", "submitit_slurm": "submitit", "submitit_local": "submitit", "optuna": "optuna"}


def lenient_argparse() -> Any:
    """Python 3.14 checks that each help is a string, and one of Hydra 1.3's is not."""
    return mock.patch.object(argparse.ArgumentParser, "_check_help", create=True)


class Composer:
    """Composes one primary config with any overrides."""

    def __init__(self, path: str | None = None, name: str | None = None, extra_dir: str | None = None) -> None:
        self.name = name or "config"
        version.setbase("1.3")
        search = create_config_search_path(str(project_folder() / (path or "conf")))
        if extra_dir is not None:
            if not Path(extra_dir).is_dir():
                raise Mistake(f"--config-dir {extra_dir}: there is no such folder.")
            search.prepend("command-line", f"file://{Path(extra_dir).resolve()}", SearchPathQuery("main"))
        self.loader = Loader(search)
        self.hydra = Hydra("train", self.loader)
        with self.explaining([]):
            primary = self.loader.repository.load_config(self.name)
            self.declared = written(OmegaConf.load(project_folder() / "conf/config.yaml"))  # type: ignore[arg-type]
        self.declared |= written(primary.config) if primary and isinstance(primary.config, DictConfig) else {}
        self.declared |= {group: {} for group in self.loader.list_groups("") if group not in UNDECLARED}

    def compose(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        with self.explaining(overrides):
            return self.hydra.compose_config(self.name, QUIET + overrides, mode)

    def compose_job(self, sweep: DictConfig, overrides: list[str]) -> DictConfig:
        with self.explaining(overrides):
            return self.loader.load_sweep_config(sweep, overrides)

    def parse(self, overrides: list[str]) -> list[Override]:
        with self.explaining([]):
            return OverridesParser.create().parse_overrides(overrides)

    def rebase(self, folder: RunFolder, overrides: list[str]) -> list[str]:
        """Make a run's config the primary one. Groups chosen in `overrides` go into it; the rest are returned."""
        groups = {each.input_line: each.key_or_group for each in self.parse(overrides) if self._is_group(each)}
        base = folder.config()
        if groups:
            default, chosen = (written(without_hydra(self.compose(each))) for each in ([], list(map(str, groups))))
            base = _overlay(base, default, chosen) | {name: chosen[name] for name in groups.values() if name in chosen}
        self.declared |= folder.config()
        hydra = {"run": {"dir": str(folder.path).replace("${", r"\${")}}
        self.name = "resumed"
        ConfigStore.instance().store(self.name, base | {"hydra": hydra})
        return [each for each in overrides if each not in groups]

    @contextmanager
    def explaining(self, overrides: list[str]) -> Iterator[None]:
        try:
            yield
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
            raise Mistake(self._explain(error, overrides)) from error

    def _is_group(self, override: Override) -> bool:
        return override.key_or_group in set(self.loader.list_groups("")) - {"hydra"}

    def _explain(self, error: Exception, overrides: list[str]) -> str:
        text = str(error) or str(error.__cause__)
        if isinstance(error, UnicodeDecodeError):
            return "A config file is not UTF-8; save it as UTF-8."
        if isinstance(error, MissingConfigException) and error.missing_cfg_file:
            group, _, option = error.missing_cfg_file.rpartition("/")
            if option in PLUGINS and group.startswith("hydra/"):
                return f'{option} needs an extra; install it with: pip install ".[{PLUGINS[option]}]"'
            if group and (options := self.loader.get_group_options(group)):
                return f"{group} has no option {option}.{nearest(option, options)} It has {listed(options, 20)}."
        if isinstance(error, OverrideParseException):
            return f"Cannot read the override {error.override}: {text.splitlines()[0]}"
        if unknown := re.match(r"Could not override '([^']+)'\.\s+To append to your config", text):
            key = unknown[1]
            groups = [str(each.input_line) for each in self.parse(overrides) if self._is_group(each)]
            known = {
                *flatten(written(without_hydra(self.compose(groups, RunMode.MULTIRUN)))),
                *self.loader.list_groups(""),
            }
            own = f" To pass it to the _target_, write +{key}=…" if key.split(".")[0] in BUILT else ""
            return f"Unknown key {key}.{nearest(key, known)}{own}"
        return " ".join(text.split("Config search path:")[0].split())


def without_hydra(config: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def as_job(config: DictConfig, folder: Path) -> DictConfig:
    """The config that a job would be given, with `${hydra:…}` ready to resolve."""
    config.hydra.runtime.output_dir = str(folder)
    HydraConfig.instance().set_config(config)
    return without_hydra(config)


def stored_config(folder: RunFolder, overrides: list[str]) -> DictConfig:
    composer = Composer()
    return as_job(composer.compose(composer.rebase(folder, overrides)), folder.path)


def _overlay(saved: Any, default: Any, chosen: Any) -> Any:
    """`saved`, with whatever `chosen` changes in `default`."""
    trees = all(isinstance(each, dict) for each in (saved, default, chosen))
    if not trees or saved.get("_target_") != chosen.get("_target_"):
        return chosen
    changed = [key for key in chosen if chosen[key] != default.get(key)]
    return saved | {key: _overlay(saved.get(key), default.get(key), chosen[key]) for key in changed}
