"""Hydra's composition, with short errors, and with a run's own config as the base for `resume=`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scaffold.config.check import PRESETS, OwnKeys
from scaffold.config.dotted import fill_missing, flatten
from scaffold.config.schema import BUILT
from scaffold.config.values import as_written
from scaffold.env import project_folder
from scaffold.errors import Mistake, listed, nearest, one_line
from scaffold.launch.hydra_adapter import make_hydra
from scaffold.runs.folder import RunFolder

# A run writes its own config and log, and only once it is known to be free of mistakes. So Hydra writes neither.
QUIET = ["hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]
LIBRARY_GROUPS = (*BUILT, *PRESETS, "hydra", "distributed", "launcher", "search")
EXTRA_BY_PLUGIN = {"joblib": "joblib", "submitit_slurm": "submitit", "submitit_local": "submitit", "optuna": "optuna"}


class Composer:
    """Composes one primary config with any overrides. The arguments are those of Hydra's command line."""

    def __init__(
        self, config_path: str | None = None, config_name: str | None = None, config_dir: str | None = None
    ) -> None:
        if config_dir is not None and not Path(config_dir).is_dir():
            raise Mistake(f"--config-dir {config_dir}: there is no such folder.")
        extra_folder = None if config_dir is None else Path(config_dir).resolve()
        self.name = config_name or "config"
        self.hydra = make_hydra(project_folder() / (config_path or "conf"), extra_folder)
        self.loader: Any = self.hydra.config_loader
        with self.short_errors([]):
            self.own_keys = self._read_own_keys()

    def compose(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """The whole config, with its `hydra` section."""
        with self.short_errors(overrides):
            return self.hydra.compose_config(self.name, QUIET + overrides, mode)

    def compose_job(self, sweep: DictConfig, overrides: list[str]) -> DictConfig:
        """The config of one job of a sweep."""
        with self.short_errors(overrides):
            return self.loader.load_sweep_config(sweep, overrides)

    def parse(self, overrides: list[str]) -> list[Override]:
        """Overrides as Hydra reads them."""
        with self.short_errors([]):
            return OverridesParser.create().parse_overrides(overrides)

    def start_from(self, folder: RunFolder, overrides: list[str]) -> list[str]:
        """Make a run's config the primary one. Groups chosen in `overrides` go into it; the rest are returned."""
        stored = fill_missing(folder.config(), self.own_keys.defaults)
        self.own_keys.defaults = fill_missing(self.own_keys.defaults, _outside_groups(stored))
        choices = self._group_choices(overrides)
        if choices:
            default = as_written(without_hydra(self.compose([])))
            chosen = as_written(without_hydra(self.compose(list(choices))))
            stored = _apply_differences(stored, default, chosen)
            stored |= {group: chosen[group] for group in choices.values() if group in chosen}
        run_dir = str(folder.path).replace("${", r"\${")
        self.name = "resumed"
        ConfigStore.instance().store(self.name, stored | {"hydra": {"run": {"dir": run_dir}}})
        return [override for override in overrides if override not in choices]

    @contextmanager
    def short_errors(self, overrides: list[str]) -> Iterator[None]:
        """Within the block, an error of Hydra, OmegaConf or the YAML parser becomes a Mistake of a line or two."""
        try:
            yield
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise Mistake(self._explain(error, overrides)) from error

    def _read_own_keys(self) -> OwnKeys:
        """What conf/config.yaml and the primary config declare, with the options that they choose in own groups."""
        groups = set(self.loader.list_groups("")) - set(LIBRARY_GROUPS)
        project = OmegaConf.to_container(OmegaConf.load(project_folder() / "conf/config.yaml"))
        primary = self.loader.repository.load_config(self.name)
        declared = fill_missing(self._read_file(self.name), project)  # type: ignore[arg-type]
        for choice in primary.defaults_list if primary else []:
            if getattr(choice, "group", None) in groups and isinstance(choice.value, str):
                content = self._read_file(f"{choice.group}/{choice.value}")
                declared[choice.group] = fill_missing(content, declared.get(choice.group, {}))
        return OwnKeys(_outside_groups(declared), groups)

    def _read_file(self, name: str) -> dict[str, Any]:
        found = self.loader.repository.load_config(name)
        return as_written(found.config) if found and isinstance(found.config, DictConfig) else {}

    def _group_choices(self, overrides: list[str]) -> dict[str, str]:
        """The overrides that choose a group's option, such as `model=mlp`, each with its group."""
        groups = set(self.loader.list_groups("")) - {"hydra"}
        parsed = self.parse(overrides)
        return {str(item.input_line): item.key_or_group for item in parsed if item.key_or_group in groups}

    def _explain(self, error: Exception, overrides: list[str]) -> str:
        text = str(error) or str(error.__cause__)
        if isinstance(error, MissingConfigException) and error.missing_cfg_file:
            group, _, option = error.missing_cfg_file.rpartition("/")
            if option in EXTRA_BY_PLUGIN and group.startswith("hydra/"):
                return f'{option} needs an extra; install it with: pip install ".[{EXTRA_BY_PLUGIN[option]}]"'
            if group and (options := self.loader.get_group_options(group)):
                return f"{group} has no option {option}.{nearest(option, options)} It has {listed(options, 20)}."
        if isinstance(error, OverrideParseException):
            reason = text.splitlines()[0] if "=" in error.override else "write it as key=value."
            return f"Cannot read the override {error.override}: {reason}"
        if headless := re.match(rf"In '(.+)': .*'\w+@({'|'.join(PRESETS)})\.", one_line(text)):
            return f"{headless[1]}.yaml needs `# @package _global_` as its first line."
        if unknown := re.match(r"Could not override '([^']+)'\.\s+To append to your config", text):
            return self._explain_unknown_key(unknown[1], overrides)
        return one_line(text.split("Config search path:")[0])

    def _explain_unknown_key(self, key: str, overrides: list[str]) -> str:
        config = self.compose(list(self._group_choices(overrides)), RunMode.MULTIRUN)
        known = {*flatten(as_written(without_hydra(config))), *self.loader.list_groups("")}
        advice = f" To pass it to the _target_, write +{key}=…" if key.split(".")[0] in BUILT else ""
        return f"Unknown key {key}.{nearest(key, known)}{advice}"


def without_hydra(config: DictConfig) -> DictConfig:
    """A composed config without its `hydra` section."""
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def as_job(config: DictConfig, folder: Path) -> DictConfig:
    """The config that a job in `folder` would be given. From now on, `${hydra:…}` resolves as it would there."""
    config.hydra.runtime.output_dir = str(folder)
    HydraConfig.instance().set_config(config)
    return without_hydra(config)


def _outside_groups(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in (*LIBRARY_GROUPS, "defaults")}


def _apply_differences(stored: Any, default: Any, chosen: Any) -> Any:
    """`stored`, with whatever `chosen` changes in `default`."""
    all_are_sections = all(isinstance(node, dict) for node in (stored, default, chosen))
    if not all_are_sections or stored.get("_target_") != chosen.get("_target_"):
        return chosen
    changed = [key for key in chosen if chosen[key] != default.get(key)]
    return stored | {key: _apply_differences(stored.get(key), default.get(key), chosen[key]) for key in changed}
