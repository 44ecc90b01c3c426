"""Compose configs with Hydra, and turn Hydra's errors into short ones.

With `resume=` or `branch_from=`, the overrides are applied to a stored run's config instead of to the files in `conf/`.
"""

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
from scaffold.base.imports import is_installed
from scaffold.base.pinning import active_pin
from scaffold.base.remote import local_path
from scaffold.config.check import PRESETS, OwnKeys
from scaffold.config.resolve import as_written, escaped
from scaffold.config.schema import BUILT_SECTIONS
from scaffold.env import TEMPLATE, project_folder
from scaffold.errors import Mistake, comma_list, did_you_mean, missing_extra, one_line
from scaffold.launch.hydra_adapter import BaseConfig, load_yaml, make_hydra, read_checked_yaml
from scaffold.launch.stored_run import StoredRun, read_parent, read_run_to_resume

# A run writes its own config and log, and only once its config has passed the checks. So Hydra must write neither.
QUIET = ["hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]
LIBRARY_GROUPS = (*BUILT_SECTIONS, *PRESETS, "hydra", "distributed", "launcher", "search")
EXTRA_BY_PLUGIN = {"joblib": "joblib", "submitit_slurm": "submitit", "submitit_local": "submitit", "optuna": "optuna"}
FOLDER_KEYS = ("name", "resume", "branch_from", "mirror", "init_from", "hydra.run.dir", "hydra.sweep.dir")
NOT_TEXT = re.compile(r"[-+]?([\d_.]*\d[\d_.]*(e[-+]?[\d_]+)?|inf|nan)|true|false", re.IGNORECASE)


class Composer:
    """Composes one primary config with any overrides. The arguments are those of Hydra's command line."""

    def __init__(
        self, config_path: str | None = None, config_name: str | None = None, config_dir: str | None = None
    ) -> None:
        extra_folder = None
        if config_dir is not None:
            if not local_path(config_dir, "--config-dir").is_dir() and not active_pin().entries(config_dir):
                raise Mistake(f"--config-dir {config_dir}: there is no such folder.")
            extra_folder = Path(config_dir).resolve()
        self.name = config_name or "config"
        self.asks_mirrors = True  # whether `resume=` reads the run's mirror, if that copy is further on
        self.parents: dict[str, StoredRun] = {}  # the runs read so far, by the value of `branch_from`
        self._resumed: dict[str, StoredRun] = {}  # likewise, by the value of `resume`
        config_folder = project_folder() / (config_path or "conf")
        self.hydra = make_hydra(config_folder, extra_folder, self._base_config)
        self.loader: Any = self.hydra.config_loader
        with self.short_errors([]):
            self.own_keys = self._read_own_keys()

    def compose(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """Return the config of a run or of a whole sweep, with its `hydra` section."""
        if mode == RunMode.RUN and any(override.is_sweep_override() for override in self.parse(overrides)):
            raise Mistake(
                r"A value with commas is a sweep, which needs -m. Write a list as [a,b], and text as \'a,b\'."
            )
        with self.short_errors(overrides):
            return self.hydra.compose_config(self.name, QUIET + overrides, mode)

    def compose_job(self, sweep: DictConfig, overrides: list[str]) -> DictConfig:
        """Return the config of one job of a sweep, with its `hydra` section."""
        with self.short_errors(overrides):
            return self.loader.load_sweep_config(sweep, overrides)

    def parse(self, overrides: list[str]) -> list[Override]:
        """Parse overrides by Hydra's grammar. Raises a Mistake for one that does not follow it."""
        with self.short_errors([]):
            return OverridesParser.create(self.loader).parse_overrides(overrides)

    def keys_of(self, overrides: list[str]) -> list[str]:
        """Return the key or the config group that each override sets."""
        return [override.key_or_group for override in self.parse(overrides)]

    def stored_run(self, overrides: list[str]) -> StoredRun | None:
        """Return the run that `resume=` names, or else `branch_from=`, or None. Each run is read only once."""
        values = {}
        for override in self.parse(overrides):
            if override.key_or_group in ("resume", "branch_from", "mirror"):
                values[override.key_or_group] = _first_value(override)

        resume = values.pop("resume", None)
        branch_from = values.pop("branch_from", None)
        if resume is not None:
            if str(resume) not in self._resumed:
                self._resumed[str(resume)] = read_run_to_resume(resume, values, self.asks_mirrors)
            return self._resumed[str(resume)]
        if branch_from is not None:
            if str(branch_from) not in self.parents:
                self.parents[str(branch_from)] = read_parent(branch_from)
            return self.parents[str(branch_from)]
        return None

    @contextmanager
    def short_errors(self, overrides: list[str]) -> Iterator[None]:
        """Turn an error of Hydra, OmegaConf or the YAML parser within the block into a Mistake of a line or two."""
        try:
            yield
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise Mistake(self._explain(error, overrides)) from error
        except RecursionError:
            raise Mistake("The config nests too deep, or its files or interpolations refer to each other.") from None

    def _base_config(self, overrides: list[str]) -> BaseConfig | None:
        """Return the stored config that the overrides build on, or None. Hydra's loader calls this as it composes."""
        may_name_a_run = any("resume" in override or "branch_from" in override for override in overrides)
        if not may_name_a_run:  # Parsing overrides is slow.
            return None
        run = self.stored_run(overrides)
        if run is None:
            return None
        base = run.base_config()
        stored = fill_missing(base.config, self.own_keys.defaults)
        self.own_keys.defaults = fill_missing(self.own_keys.defaults, _without_library_groups(stored))
        return self._with_groups_chosen(BaseConfig(stored, base.choices), overrides)

    def _with_groups_chosen(self, base: BaseConfig, overrides: list[str]) -> BaseConfig:
        """Apply overrides such as `model=mlp` to a stored config. Hydra applies those only to a defaults list."""
        group_by_override = self._group_overrides(overrides)
        if not group_by_override:
            return base
        groups = group_by_override.values()
        default = self.compose([], RunMode.MULTIRUN)
        chosen = self.compose(list(group_by_override), RunMode.MULTIRUN)

        choices = dict(base.choices)
        for group, option in chosen.hydra.runtime.choices.items():
            if group in groups or option != default.hydra.runtime.choices.get(group):
                choices[group] = option

        default_values = as_written(without_hydra(default))
        chosen_values = as_written(without_hydra(chosen))
        config = _apply_differences(base.config, default_values, chosen_values)
        for group in groups:
            if group in chosen_values:
                config[group] = chosen_values[group]
        return BaseConfig(config, choices)

    def _group_overrides(self, overrides: list[str]) -> dict[str, str]:
        """Map each override that chooses one option of a config group, such as `model=mlp`, to its group."""
        groups = set(self.loader.list_groups("")) - {"hydra"}
        group_by_override = {}
        for override in self.parse(overrides):
            if override.key_or_group not in groups or override.is_sweep_override():
                continue
            if not isinstance(override.value(), dict):  # `model={width: 8}` sets values, and chooses no option.
                group_by_override[str(override.input_line)] = override.key_or_group
        return group_by_override

    def _read_own_keys(self) -> OwnKeys:
        """Read the user's own keys from conf/config.yaml, the primary config, and the options of their own groups."""
        own_groups = set(self.loader.list_groups("")) - set(LIBRARY_GROUPS)
        project_file = project_folder() / "conf/config.yaml"
        project_values: Any = OmegaConf.to_container(load_yaml(read_checked_yaml(project_file)))
        declared = fill_missing(self._read_file(self.name), project_values)
        primary = self.loader.repository.load_config(self.name)
        if primary is not None:
            for entry in primary.defaults_list:
                if getattr(entry, "group", None) in own_groups and isinstance(entry.value, str):
                    declared = fill_missing(self._read_option(entry), declared)
        return OwnKeys(_without_library_groups(declared), own_groups)

    def _read_option(self, entry: Any) -> dict[str, Any]:
        """Read the file that an entry of the defaults list chooses, and nest its keys under their package."""
        name = f"{entry.group}/{entry.value}"
        found = self.loader.repository.load_config(name)
        if found is None:  # The entry is optional.
            return {}
        package = entry.package or found.header.get("package") or entry.group
        package = package.replace("_group_", entry.group)
        package = package.removeprefix("_global_").lstrip(".")
        content = self._read_file(name)
        if not package:
            return content
        return unflatten({package: content})

    def _read_file(self, name: str) -> dict[str, Any]:
        found = self.loader.repository.load_config(name)
        if found is None or not isinstance(found.config, DictConfig):
            return {}
        return as_written(found.config)

    def _explain(self, error: Exception, overrides: list[str]) -> str:
        """Return a short message for an error from composing, with a remedy where the cause is a common one."""
        text = str(error) or str(error.__cause__)
        if isinstance(error, MissingConfigException) and error.missing_cfg_file:
            message = self._explain_missing_option(error.missing_cfg_file)
            if message is not None:
                return message
        if isinstance(error, OverrideParseException):
            return _explain_bad_override(error.override, text)
        presets = "|".join(PRESETS)
        lacks_header = re.match(rf"In '(.+)': .*'\w+@({presets})\.", one_line(text))
        if lacks_header:
            return f"{lacks_header[1]}.yaml needs `# @package _global_` as its first line."
        unknown_key = re.match(r"Could not override '([^']+)'\.\s+To append to your config", text)
        if unknown_key:
            return self._explain_unknown_key(unknown_key[1], overrides)
        return one_line(text.split("Config search path:")[0])

    def _explain_missing_option(self, missing_file: str) -> str | None:
        group, _, option = missing_file.rpartition("/")
        if option in EXTRA_BY_PLUGIN and group.startswith("hydra/"):
            return missing_extra(option, EXTRA_BY_PLUGIN[option])
        if not group:
            return None
        options = self.loader.get_group_options(group)
        if not options:
            return None
        return f"{group} has no option {option}.{did_you_mean(option, options)} It has {comma_list(options, 20)}."

    def _explain_unknown_key(self, key: str, overrides: list[str]) -> str:
        """Suggest the nearest key, among those of the stored run and of the options that the overrides choose."""
        prefixes = ("resume=", "branch_from=", "mirror=")
        stored_run_overrides = [override for override in overrides if override.startswith(prefixes)]
        config = self.compose([*stored_run_overrides, *self._group_overrides(overrides)], RunMode.MULTIRUN)
        values = as_written(without_hydra(config))
        known = {*flatten(values), *self.loader.list_groups("")}
        message = f"Unknown key {key}.{did_you_mean(key, known)}"
        if key.split(".")[0] in BUILT_SECTIONS:
            message += f" To pass it to the _target_, write +{key}=…"
        return message


def config_folders(config_path: str | None, config_dir: str | None) -> set[Path]:
    """Return the user's folders that a `Composer` with these arguments reads."""
    folders = {project_folder() / "conf", project_folder() / (config_path or "conf")}
    if config_dir is not None:
        folders.add(Path(config_dir))
    if is_installed(str(TEMPLATE)):
        folders.discard(TEMPLATE / "conf")
    return folders


def without_hydra(config: DictConfig) -> DictConfig:
    """Return a copy of a composed config without its `hydra` section."""
    keys = [str(key) for key in config if key != "hydra"]
    return OmegaConf.masked_copy(config, keys)


def enter_job_config(config: DictConfig, folder: Path, number: int = 0) -> DictConfig:
    """Return the config that Hydra would give to a job in `folder`, and make `${hydra:…}` resolve as in that job.

    This fills in the `hydra` section of the composed `config`, in place.
    """
    config.hydra.runtime.output_dir = escaped(folder)
    config.hydra.job.num = number
    config.hydra.job.id = str(number)
    HydraConfig.instance().set_config(config)
    return without_hydra(config)


def path_override(key: str, path: Path | str) -> str:
    """Return the override `key=path`, quoted if Hydra would otherwise read a part of the path as syntax."""
    if Path.cwd() in Path(path).parents:
        path = Path(path).relative_to(Path.cwd())
    text = str(path)
    if re.fullmatch(r"[A-Za-z0-9/:._-]*", text) and not NOT_TEXT.fullmatch(text) and text.lower() != "null":
        return f"{key}={text}"
    text = text.replace("'", r"\'").replace("${", r"\${")
    return f"{key}='{text}'"


def with_folder_names_quoted(overrides: list[str]) -> list[str]:
    """Quote a folder's name that Hydra would read as a number or a flag, and spell otherwise, such as `name=1.10`."""
    quoted = []
    for override in overrides:
        key, _, text = override.partition("=")
        is_plain_name = key == "name" and re.fullmatch(r"0|[1-9]\d*", text)
        if key.lstrip("+") in FOLDER_KEYS and NOT_TEXT.fullmatch(text) and not is_plain_name:
            override = f"{key}='{text}'"
        quoted.append(override)
    return quoted


def _first_value(override: Override) -> Any:
    """Return an override's value, or the first of its values if it is swept."""
    if override.is_discrete_sweep():
        return next(override.sweep_iterator())
    return override.value()


def _without_library_groups(config: dict[str, Any]) -> dict[str, Any]:
    left_out = (*LIBRARY_GROUPS, "defaults")
    return {key: value for key, value in config.items() if key not in left_out}


def _apply_differences(stored: Any, default: Any, chosen: Any) -> Any:
    """Return `stored`, with each value in which `chosen` differs from `default` taken from `chosen`."""
    all_are_sections = all(isinstance(node, dict) for node in (stored, default, chosen))
    if not all_are_sections or stored.get("_target_") != chosen.get("_target_"):
        return chosen
    result = dict(stored)
    for key, value in chosen.items():
        if value != default.get(key):
            result[key] = _apply_differences(stored.get(key), default.get(key), value)
    return result


def _explain_bad_override(override: str, hydra_message: str) -> str:
    key, _, value = override.partition("=")
    has_syntax_characters = re.search(r"[=()\[\]]", value)
    looks_like_a_path = re.search(r"[/.]\w", value)
    if not value:
        reason = "write it as key=value."
    elif has_syntax_characters and value.startswith("[") and value.endswith("]"):
        reason = """put double quotes around each item that has brackets or =, as in '["layers.[0-3]"]'."""
    elif has_syntax_characters and looks_like_a_path:
        quoted_for_hydra = json.dumps(value, ensure_ascii=False)
        quoted_for_shell = shlex.quote(f"{key}={quoted_for_hydra}")
        reason = f"if it is a path, quote it as {quoted_for_shell}"
    else:
        reason = hydra_message.splitlines()[0]
    return f"Cannot read the override {override}: {reason}"
