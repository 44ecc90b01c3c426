"""Hydra's private classes, and every difference between Hydra 1.3 and 1.4.

`hydra.main` will not do here. It prints errors as tracebacks, cannot take a stored config as the primary one,
and cannot compose a sweep's jobs before it runs them.
"""

import argparse
import copy
import functools
import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import hydra
import yaml
from hydra._internal import config_loader_impl
from hydra._internal.core_plugins import file_config_source
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.experimental.callback import Callback
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from scaffold.base.formats import DEEPEST_NESTING, check_yaml_expansion
from scaffold.base.imports import patched
from scaffold.config.check import check_interpolations
from scaffold.config.resolve import as_written, convert_literals
from scaffold.config.schema import DEFAULTS
from scaffold.env import TEMPLATE, project_folder
from scaffold.errors import Mistake

IS_HYDRA_1_3 = hydra.__version__.startswith("1.3")
FORGET_JOBS = f"+hydra.callbacks.forget._target_={__name__}.ForgetJobs"  # an override that installs that callback
LARGEST_YAML = 2**20  # bytes


class Base(NamedTuple):
    """What overrides are applied to, in the place of the files in conf/."""

    config: dict[str, Any]  # Its `hydra` section is merged into that of the files.
    choices: dict[str, Any]  # the option taken in each config group


FindBase = Callable[[list[str]], Base | None]  # given the overrides


def parse_command_line(config_folder: Path, arguments: list[str] | None = None) -> argparse.Namespace:
    """Hydra's arguments. A request for help, information or shell completion is answered here, and exits."""
    # Python 3.14 checks that each help is a string, and one of Hydra 1.3's is not.
    checks_help = hasattr(argparse.ArgumentParser, "_check_help")
    with patched(argparse.ArgumentParser, "_check_help", lambda *_: None) if checks_help else nullcontext():
        args = get_args_parser().parse_intermixed_args(arguments)
        if args.help or args.hydra_help or args.info or args.shell_completion:
            version: dict[str, Any] = {"version_base": "1.3"} if IS_HYDRA_1_3 else {}
            hydra.main(str(config_folder), "config", **version)(lambda _config: None)()
            raise SystemExit(0)
    return args


def make_hydra(config_folder: Path, extra_folder: Path | None, find_base: FindBase) -> Hydra:
    """Hydra's composer and runner. The files of `extra_folder` win over those of the same name."""
    if IS_HYDRA_1_3:
        hydra.version.setbase("1.3")
    SourcesRegistry.instance().types["file"] = FileConfigSource
    search_path = create_config_search_path(str(config_folder))
    if project_folder() != TEMPLATE:  # A project's files come first, and the library's stand behind them.
        search_path.append("scaffold", f"file://{TEMPLATE / 'conf'}", SearchPathQuery("main"))
    if extra_folder is not None:
        search_path.prepend("command-line", f"file://{extra_folder}", SearchPathQuery("main"))
    return Hydra("train", ConfigLoader(search_path, find_base))


def register_resolver(name: str, resolver: Callable[..., Any]) -> None:
    """Make `${name:…}` call `resolver`. The OmegaConf that comes with Hydra 1.4 has renamed the function."""
    register: Any = OmegaConf.register_new_resolver if IS_HYDRA_1_3 else OmegaConf.register_resolver
    register(name, resolver, replace=True)


def grid_points(overrides: list[Override]) -> list[list[str]]:
    [points] = BasicSweeper.split_arguments(overrides, None)
    return points


def checked_yaml(path: Path) -> str:
    if path.stat().st_size > LARGEST_YAML:
        raise Mistake(f"{path} is larger than the limit of {LARGEST_YAML:,} bytes for a config file.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Mistake(f"{path} is not UTF-8; save it as UTF-8.") from None
    try:
        check_yaml_expansion(text, path)
    except yaml.YAMLError:  # The quick parser also gives up on very deep brackets, before it has reported any.
        with suppress(yaml.YAMLError):  # OmegaConf reports that, with the file's name.
            check_yaml_expansion(text, path, yaml.SafeLoader)
    return text


class FileConfigSource(file_config_source.FileConfigSource):
    """Takes the place of Hydra's class of this name, whose registry allows no other name for `file://`."""

    def load_config(self, config_path: str) -> ConfigResult:
        """Read a YAML file, and its `# @package` line wherever that is among the lines before the first key.

        Hydra looks for that line only until the first comment, `---` or byte order mark.
        """
        path = Path(self.path, self._normalize_file_name(config_path)).resolve()
        if not path.exists():
            raise ConfigLoadError(f"Config not found : {path}")
        text = checked_yaml(path)
        package = None
        for line in map(str.strip, text.splitlines()):
            if line and not line.startswith(("#", "---", "%YAML")):
                break
            if header := re.fullmatch(r"(?:---)?[#\s]+@package\s+(\S+)\s*(?:#.*)?", line):
                package = header[1]
        location = f"{self.scheme()}://{self.path}"
        try:
            return ConfigResult(
                self.provider, location, copy.deepcopy(_parsed(path, text)), header={"package": package}
            )
        except RecursionError:
            raise Mistake(f"{path} nests deeper than the limit of {DEEPEST_NESTING} levels.") from None


class ConfigLoader(config_loader_impl.ConfigLoaderImpl):
    """Hydra's loader, which also applies the schema and can start from a stored config."""

    def __init__(self, config_search_path: Any, find_base: FindBase) -> None:
        super().__init__(config_search_path)
        self.find_base = find_base
        self.base: Base | None = None  # of the composition in progress
        self.composed_by_groups: dict[tuple[str, ...], DictConfig] = {}

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """The config of one job. Hydra's own method would read and merge all files again, several times a job."""
        overrides = OverridesParser.create().parse_overrides(list(sweep_overrides))
        job_overrides = [override for override in overrides if not override.is_hydra_override()]
        values = [override for override in job_overrides if not self._chooses_files(override.key_or_group)]
        groups = tuple(str(override.input_line) for override in overrides if override not in values)
        if groups not in self.composed_by_groups:
            self.composed_by_groups[groups] = super().load_sweep_config(master_config, list(groups))
        config = copy.deepcopy(self.composed_by_groups[groups])
        self._apply_overrides_to_config(values, config)
        convert_literals(config)
        config.hydra.overrides.task = [override.input_line for override in job_overrides]
        if IS_HYDRA_1_3:  # Later versions derive it when it is asked for.
            options = config.hydra.job.config.override_dirname
            config.hydra.job.override_dirname = config_loader_impl.get_overrides_dirname(job_overrides, **options)
        return config

    def _chooses_files(self, key: str) -> bool:
        return key == "branch_from" or self.repository.group_exists(key)

    def _compose_config_from_defaults_list(self, *args: Any, **kwargs: Any) -> DictConfig:
        """Add the keys that an older `conf/` lacks. Overrides are applied after this, so they can name those keys."""
        config = super()._compose_config_from_defaults_list(*args, **kwargs)
        if self.base:
            config = OmegaConf.masked_copy(config, ["hydra"])
            config.merge_with(self.base.config)
        _add_missing(config, DEFAULTS)
        return config

    def _load_configuration_impl(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *args: Any, **kwargs: Any
    ) -> DictConfig:
        self.base = self.find_base(overrides)
        # In this mode a group may be left unchosen, which is no mistake when the files' keys are to be replaced.
        mode = RunMode.MULTIRUN if self.base else run_mode
        config = super()._load_configuration_impl(config_name, overrides, mode, *args, **kwargs)
        if self.base:
            choices = config.hydra.runtime.choices
            of_hydra = {group: option for group, option in choices.items() if group.startswith("hydra/")}
            config.hydra.runtime.choices = of_hydra | self.base.choices
            config.hydra.runtime.merge_with(self.base.config.get("hydra", {}).get("runtime", {}))
        _check_logging(config.hydra)
        check_interpolations(as_written(config))
        convert_literals(config)
        return config


class ForgetJobs(Callback):
    """Hydra keeps two copies of each job's config until the sweep ends, and every forked job would inherit them."""

    previous: Any = None

    def on_job_end(self, config: DictConfig, job_return: Any, **_: Any) -> None:
        """Drop the previous job's copies. Other callbacks may yet read this job's."""
        if self.previous is not None:
            self.previous.cfg = None
            self.previous.hydra_cfg = None
        self.previous = job_return


@functools.lru_cache(maxsize=256)
def _parsed(path: Path, _text: str) -> Any:
    """A launch reads each file several times, and parsing is slow. The text is in the key, so that an edit counts."""
    return OmegaConf.load(path)


def _check_logging(settings: DictConfig) -> None:
    """A run writes its own log file, so Hydra's handler for that goes. A whole setting for the console is used."""
    for name in ("job_logging", "hydra_logging"):
        logging = as_written(settings[name])
        handlers = logging.get("handlers") or {}
        is_whole = handlers and all({"class", "()"} & set(handler) for handler in handlers.values())
        if (handlers or logging.get("formatters")) and not is_whole:
            raise Mistake(
                f"Remove hydra.{name}: a run keeps its own train.log. For another format on the console, call "
                "logging.basicConfig in train.py."
            )
        if "${hydra.job.name}.log" in str(handlers.get("file")):
            with open_dict(settings):
                del settings[name].handlers["file"]
            settings[name].root.handlers = [each for each in logging["root"]["handlers"] if each != "file"]


def _add_missing(node: DictConfig, defaults: dict[str, Any]) -> None:
    present = dict(node.items_ex(resolve=False))
    for key, default in defaults.items():
        if key not in present:
            node[key] = default
        elif isinstance(default, dict) and isinstance(present[key], DictConfig):
            _add_missing(present[key], default)
