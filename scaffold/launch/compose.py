"""Hydra's composition, with short errors, and with a run's own config as the base where the overrides name one."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scaffold.base.formats import fill_missing, flatten, unflatten
from scaffold.base.remote import local_path
from scaffold.config.check import PRESETS, OwnKeys
from scaffold.config.resolve import as_written, escaped
from scaffold.config.schema import BUILT
from scaffold.env import project_folder
from scaffold.errors import Mistake, comma_list, did_you_mean, missing_extra, one_line
from scaffold.launch.hydra_adapter import Base, checked_yaml, make_hydra
from scaffold.launch.stored_run import StoredRun

# A run writes its own config and log, and only once it is known to be free of mistakes. So Hydra writes neither.
QUIET = ["hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]
LIBRARY_GROUPS = (*BUILT, *PRESETS, "hydra", "distributed", "launcher", "search")
EXTRA_BY_PLUGIN = {"joblib": "joblib", "submitit_slurm": "submitit", "submitit_local": "submitit", "optuna": "optuna"}


class Composer:
    """Composes one primary config with any overrides. The arguments are those of Hydra's command line."""

    def __init__(
        self, config_path: str | None = None, config_name: str | None = None, config_dir: str | None = None
    ) -> None:
        if config_dir is not None and not local_path(config_dir, "--config-dir").is_dir():
            raise Mistake(f"--config-dir {config_dir}: there is no such folder.")
        extra_folder = None if config_dir is None else Path(config_dir).resolve()
        self.name = config_name or "config"
        self.asks_mirrors = True  # whether `resume=` means the run's mirror, if that is further on
        self.parents: dict[str, StoredRun] = {}  # by the value of `branch_from`
        self._resumed: dict[str, StoredRun] = {}
        self.hydra = make_hydra(project_folder() / (config_path or "conf"), extra_folder, self._base)
        self.loader: Any = self.hydra.config_loader
        with self.short_errors([]):
            self.own_keys = self._read_own_keys()

    def compose(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        if mode == RunMode.RUN and any(override.is_sweep_override() for override in self.parse(overrides)):
            raise Mistake(
                r"A value with commas is a sweep, which needs -m. Write a list as [a,b], and text as \'a,b\'."
            )
        with self.short_errors(overrides):
            return self.hydra.compose_config(self.name, QUIET + overrides, mode)

    def compose_job(self, sweep: DictConfig, overrides: list[str]) -> DictConfig:
        with self.short_errors(overrides):
            return self.loader.load_sweep_config(sweep, overrides)

    def parse(self, overrides: list[str]) -> list[Override]:
        with self.short_errors([]):
            return OverridesParser.create(self.loader).parse_overrides(overrides)

    def stored_run(self, overrides: list[str]) -> StoredRun | None:
        """The run that `resume=` names, or else `branch_from=`. If that is swept, this is its first value."""
        values: dict[str, Any] = {
            override.key_or_group: next(override.sweep_iterator()) if override.is_discrete_sweep() else override.value()
            for override in self.parse(overrides)
            if override.key_or_group in ("resume", "branch_from", "mirror")
        }
        if (text := values.get("resume")) is not None:
            if str(text) not in self._resumed:
                typed = {key: values[key] for key in values.keys() & {"mirror"}}
                self._resumed[str(text)] = StoredRun.to_resume(text, typed if self.asks_mirrors else None)
            return self._resumed[str(text)]
        if (text := values.get("branch_from")) is not None:
            if str(text) not in self.parents:
                self.parents[str(text)] = StoredRun.to_branch_from(text)
            return self.parents[str(text)]
        return None

    @contextmanager
    def short_errors(self, overrides: list[str]) -> Iterator[None]:
        """Within the block, an error of Hydra, OmegaConf or the YAML parser becomes a Mistake of a line or two."""
        try:
            yield
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise Mistake(self._explain(error, overrides)) from error
        except RecursionError:
            raise Mistake("The config nests too deep, or its files or interpolations refer to each other.") from None

    def _base(self, overrides: list[str]) -> Base | None:
        """The config of the run that the overrides continue, if any, with the groups that they choose."""
        if not any("resume" in override or "branch_from" in override for override in overrides):
            return None
        run = self.stored_run(overrides)
        if run is None:
            return None
        stored, choices = run.base()
        stored = fill_missing(stored, self.own_keys.defaults)
        self.own_keys.defaults = fill_missing(self.own_keys.defaults, _outside_groups(stored))
        groups = self._group_choices(overrides)
        if not groups:
            return Base(stored, choices)
        default = self.compose([], RunMode.MULTIRUN)
        chosen = self.compose(list(groups), RunMode.MULTIRUN)
        for group, option in chosen.hydra.runtime.choices.items():
            if group in groups.values() or option != default.hydra.runtime.choices.get(group):
                choices[group] = option
        chosen_tree = as_written(without_hydra(chosen))
        stored = apply_differences(stored, as_written(without_hydra(default)), chosen_tree)
        return Base(stored | {group: chosen_tree[group] for group in groups.values() if group in chosen_tree}, choices)

    def _read_own_keys(self) -> OwnKeys:
        """What conf/config.yaml and the primary config declare, with the options that they choose in own groups."""
        groups = set(self.loader.list_groups("")) - set(LIBRARY_GROUPS)
        checked_yaml(project_folder() / "conf/config.yaml")
        project = OmegaConf.to_container(OmegaConf.load(project_folder() / "conf/config.yaml"))
        primary = self.loader.repository.load_config(self.name)
        declared = fill_missing(self._read_file(self.name), project)  # type: ignore[arg-type]
        for choice in primary.defaults_list if primary else []:
            if getattr(choice, "group", None) in groups and isinstance(choice.value, str):
                declared = fill_missing(self._read_option(choice), declared)
        return OwnKeys(_outside_groups(declared), groups)

    def _read_option(self, choice: Any) -> dict[str, Any]:
        """The keys of an entry of the defaults list, in their package. An optional one may be absent."""
        found = self.loader.repository.load_config(f"{choice.group}/{choice.value}")
        if found is None:
            return {}
        package = choice.package or found.header.get("package") or choice.group
        package = package.replace("_group_", choice.group).removeprefix("_global_").lstrip(".")
        content = self._read_file(f"{choice.group}/{choice.value}")
        return unflatten({package: content}) if package else content

    def _read_file(self, name: str) -> dict[str, Any]:
        found = self.loader.repository.load_config(name)
        return as_written(found.config) if found and isinstance(found.config, DictConfig) else {}

    def _group_choices(self, overrides: list[str]) -> dict[str, str]:
        """The overrides that choose a group's option, such as `model=mlp`, each with its group."""
        groups = set(self.loader.list_groups("")) - {"hydra"}
        return {
            str(override.input_line): override.key_or_group
            for override in self.parse(overrides)
            if override.key_or_group in groups
            and not override.is_sweep_override()
            and not isinstance(override.value(), dict)
        }

    def _explain(self, error: Exception, overrides: list[str]) -> str:
        text = str(error) or str(error.__cause__)
        if isinstance(error, MissingConfigException) and error.missing_cfg_file:
            group, _, option = error.missing_cfg_file.rpartition("/")
            if option in EXTRA_BY_PLUGIN and group.startswith("hydra/"):
                return missing_extra(option, EXTRA_BY_PLUGIN[option])
            if group and (options := self.loader.get_group_options(group)):
                return (
                    f"{group} has no option {option}.{did_you_mean(option, options)} It has {comma_list(options, 20)}."
                )
        if isinstance(error, OverrideParseException):
            key, _, value = error.override.partition("=")
            reason = text.splitlines()[0] if value else "write it as key=value."
            if re.search(r"[=()\[\]]", value) and re.search(r"[/.]\w", value):  # as in the name of a file
                reason = f"if it is a path, quote it as {shlex.quote(f'{key}={json.dumps(value, ensure_ascii=False)}')}"
            return f"Cannot read the override {error.override}: {reason}"
        if headless := re.match(rf"In '(.+)': .*'\w+@({'|'.join(PRESETS)})\.", one_line(text)):
            return f"{headless[1]}.yaml needs `# @package _global_` as its first line."
        if unknown := re.match(r"Could not override '([^']+)'\.\s+To append to your config", text):
            return self._explain_unknown_key(unknown[1], overrides)
        return one_line(text.split("Config search path:")[0])

    def _explain_unknown_key(self, key: str, overrides: list[str]) -> str:
        stored_run = [override for override in overrides if override.startswith(("resume=", "branch_from=", "mirror="))]
        config = self.compose([*stored_run, *self._group_choices(overrides)], RunMode.MULTIRUN)
        known = {*flatten(as_written(without_hydra(config))), *self.loader.list_groups("")}
        advice = f" To pass it to the _target_, write +{key}=…" if key.split(".")[0] in BUILT else ""
        return f"Unknown key {key}.{did_you_mean(key, known)}{advice}"


def without_hydra(config: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def as_job(config: DictConfig, folder: Path, number: int = 0) -> DictConfig:
    """The config that a job in `folder` would be given. From now on, `${hydra:…}` resolves as it would there."""
    config.hydra.runtime.output_dir = escaped(folder)
    config.hydra.job.num = number
    config.hydra.job.id = str(number)
    HydraConfig.instance().set_config(config)
    return without_hydra(config)


def _outside_groups(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in (*LIBRARY_GROUPS, "defaults")}


def apply_differences(stored: Any, default: Any, chosen: Any) -> Any:
    """`stored`, with whatever `chosen` changes in `default`."""
    all_are_sections = all(isinstance(node, dict) for node in (stored, default, chosen))
    if not all_are_sections or stored.get("_target_") != chosen.get("_target_"):
        return chosen
    changed = [key for key in chosen if chosen[key] != default.get(key)]
    return stored | {key: apply_differences(stored.get(key), default.get(key), chosen[key]) for key in changed}


def path_override(key: str, path: Path | str) -> str:
    """`key=path`, quoted if Hydra would otherwise read a part of the path as syntax."""
    text = str(Path(path).relative_to(Path.cwd()) if Path.cwd() in Path(path).parents else path)
    if re.fullmatch(r"[A-Za-z0-9/:._-]*", text):
        return f"{key}={text}"
    escaped = text.replace("'", r"\'").replace("${", r"\${")
    return f"{key}='{escaped}'"
