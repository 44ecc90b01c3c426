"""Keep all use of Hydra's private classes, and every difference between Hydra 1.3 and 1.4, in one file.

`hydra.main` is not enough for us. It prints errors as tracebacks, cannot take a stored config as the primary one,
and cannot compose a sweep's jobs before it runs them.
"""

import argparse
import copy
import functools
import io
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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
from hydra.core.override_parser.types import Override, OverrideType
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from hydra.plugins.sweeper import Sweeper
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from scaffold.base.formats import MAX_NESTING, check_yaml_expansion, unflatten
from scaffold.base.imports import patched
from scaffold.base.pinning import active_pin
from scaffold.config.check import check_interpolations
from scaffold.config.resolve import as_written, convert_literals
from scaffold.config.schema import DEFAULTS
from scaffold.env import TEMPLATE, project_folder
from scaffold.errors import Mistake, one_line

IS_HYDRA_1_3 = hydra.__version__.startswith("1.3")
FORGET_JOBS = f"+hydra.callbacks.forget._target_={__name__}.ForgetJobs"  # an override that installs that callback
LARGEST_YAML = 2**20  # bytes


class BaseConfig(NamedTuple):
    """Holds a stored config to which the overrides are applied, in place of the files in conf/."""

    config: dict[str, Any]  # If it has a `hydra` section, that is merged into the one from the files.
    choices: dict[str, Any]  # the option chosen in each config group


FindBase = Callable[[list[str]], BaseConfig | None]  # takes the overrides


def parse_command_line(config_folder: Path, arguments: list[str] | None = None) -> argparse.Namespace:
    """Parse Hydra's command line. For `--help`, `--info` and shell completion, print the answer and exit."""
    with ExitStack() as stack:
        # Python 3.14 checks that each argument's help is a string, and one of Hydra 1.3's is not.
        if hasattr(argparse.ArgumentParser, "_check_help"):
            stack.enter_context(patched(argparse.ArgumentParser, "_check_help", lambda *_: None))
        args = get_args_parser().parse_intermixed_args(arguments)
        if args.help or args.hydra_help or args.info or args.shell_completion:
            _let_hydra_answer(config_folder)
            raise SystemExit(0)
    return args


def _let_hydra_answer(config_folder: Path) -> None:
    """Run `hydra.main` on a function that does nothing, so that Hydra prints what the command line asks for."""
    options: dict[str, Any] = {}
    if IS_HYDRA_1_3:
        options["version_base"] = "1.3"
    decorator = hydra.main(str(config_folder), "config", **options)
    main = decorator(lambda _config: None)
    main()


def make_hydra(config_folder: Path, extra_folder: Path | None, find_base: FindBase) -> Hydra:
    """Create the object that composes configs and runs jobs. A file in `extra_folder` wins over one of its name."""
    if IS_HYDRA_1_3:
        hydra.version.setbase("1.3")
    SourcesRegistry.instance().types["file"] = FileConfigSource
    search_path = create_config_search_path(str(config_folder))
    if project_folder() != TEMPLATE:  # The library's own files serve wherever the project has none.
        search_path.append("scaffold", f"file://{TEMPLATE / 'conf'}", SearchPathQuery("main"))
    if extra_folder is not None:
        search_path.prepend("command-line", f"file://{extra_folder}", SearchPathQuery("main"))
    return Hydra("train", ConfigLoader(search_path, find_base))


def register_resolver(name: str, resolver: Callable[..., Any]) -> None:
    """Make `${name:…}` call `resolver`."""
    register: Any = OmegaConf.register_resolver  # The OmegaConf that comes with Hydra 1.4 has renamed the function.
    if IS_HYDRA_1_3:
        register = OmegaConf.register_new_resolver
    register(name, resolver, replace=True)


def grid_points(overrides: list[Override]) -> list[list[str]]:
    """Return the overrides of each job of a grid sweep, in the order in which Hydra runs the jobs."""
    [points] = BasicSweeper.split_arguments(overrides, None)
    return points


@contextmanager
def running_only(points: list[list[str]]) -> Iterator[None]:
    """Within the block, the grid sweeper runs these jobs, whatever the overrides are."""

    def split(_overrides: Any, batch_size: int | None) -> list[list[list[str]]]:
        return list(map(list, BasicSweeper.split_overrides_to_chunks(points, batch_size)))

    # Hydra loads its plugins' modules a second time, so the class in use is not the imported one.
    [in_use] = [kind for kind in Plugins.instance().discover(Sweeper) if kind.__name__ == BasicSweeper.__name__]
    original = vars(in_use)["split_arguments"]
    in_use.split_arguments = staticmethod(split)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        in_use.split_arguments = original  # type: ignore[attr-defined]


def read_checked_yaml(path: Path) -> str:
    """Return the text of a config file. Raises a Mistake if it is invalid, or too large or deep to load safely."""
    pin = active_pin()
    size = len(pin.read(path)) if pin.has(path) else path.stat().st_size
    if size > LARGEST_YAML:
        raise Mistake(f"{path} is larger than the limit of {LARGEST_YAML:,} bytes for a config file.")
    try:
        text = io.TextIOWrapper(io.BytesIO(pin.read(path)), encoding="utf-8-sig").read()
        check_yaml_expansion(text, path)
    except UnicodeDecodeError:
        raise Mistake(f"{path} is not UTF-8; save it as UTF-8.") from None
    except yaml.YAMLError as error:
        reason = one_line(error).replace("<unicode string>", path.name)  # The parser was given only the text.
        raise Mistake(f"{path} is not valid YAML: {reason}") from error
    return text


class FileConfigSource(file_config_source.FileConfigSource):
    """Replaces Hydra's reader of config files. Hydra's registry allows no other class name for `file://`.

    It sees the launch's pinned files, also where they have been edited or deleted since.
    """

    def is_group(self, config_path: str) -> bool:
        """Return whether there is such a folder."""
        return bool(active_pin().entries(Path(self.path, config_path))) or super().is_group(config_path)

    def is_config(self, config_path: str) -> bool:
        """Return whether there is such a file."""
        path = Path(self.path, self._normalize_file_name(config_path))
        return active_pin().has(path) or super().is_config(config_path)

    def list(self, config_path: str, results_filter: Any) -> list[str]:
        """Return the names of a group's options and subgroups."""
        folder = Path(self.path, config_path)
        names = set(active_pin().entries(folder))
        if folder.is_dir():
            names.update(path.name for path in folder.iterdir())
        found: Any = []
        for name in names:
            self._list_add_result(found, str(Path(config_path, name)), name, results_filter)
        return sorted(set(found))

    def load_config(self, config_path: str) -> ConfigResult:
        """Read a YAML file within the limits on its size, and find its `# @package` line."""
        path = Path(self.path, self._normalize_file_name(config_path))
        if not self.is_config(config_path):
            raise ConfigLoadError(f"Config not found : {path}")
        text = read_checked_yaml(path)
        try:
            config = copy.deepcopy(load_yaml(text))
        except RecursionError:  # Aliases can nest deeper than the text does.
            raise Mistake(f"{path} nests deeper than the limit of {MAX_NESTING} levels.") from None
        location = f"{self.scheme()}://{self.path}"
        return ConfigResult(self.provider, location, config, header={"package": _find_package(text)})


def _find_package(text: str) -> str | None:
    """Return the package that a `# @package` line names, wherever that line is above the first key.

    Hydra itself stops looking at the first other comment, `---` or byte order mark.
    """
    package = None
    for line in text.splitlines():
        line = line.strip()
        if line and not line.startswith(("#", "---", "%YAML")):
            break
        header = re.fullmatch(r"(?:---)?[#\s]+@package\s+(\S+)\s*(?:#.*)?", line)
        if header:
            package = header[1]
    return package


@functools.lru_cache(maxsize=256)
def load_yaml(text: str) -> Any:
    """Load a config file's text. The result is shared, as a launch asks for each file often and loading is slow."""
    return OmegaConf.load(io.StringIO(text))


class ConfigLoader(config_loader_impl.ConfigLoaderImpl):
    """Extends Hydra's loader, so that it applies our schema and can start from a stored config."""

    def __init__(self, config_search_path: Any, find_base: FindBase) -> None:
        super().__init__(config_search_path)
        self.find_base = find_base
        self.base: BaseConfig | None = None  # of the composition in progress
        self.keys_left_to_jobs: list[str] = []  # likewise
        self.composed_by_groups: dict[tuple[str, ...], DictConfig] = {}

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """Return the config of one job of a sweep.

        Hydra's own method reads and merges all files again, several times for each job. Here that is done once for each
        choice of config groups, and a job's other overrides are applied to a copy.
        """
        overrides = OverridesParser.create().parse_overrides(list(sweep_overrides))
        group_overrides = []
        value_overrides = []
        for override in overrides:
            if override.is_hydra_override() or self._chooses_files(override.key_or_group):
                group_overrides.append(str(override.input_line))
            else:
                value_overrides.append(override)

        groups = tuple(group_overrides)
        if groups not in self.composed_by_groups:
            self.composed_by_groups[groups] = super().load_sweep_config(master_config, group_overrides)
        config = copy.deepcopy(self.composed_by_groups[groups])
        self._apply_overrides_to_config(value_overrides, config)
        convert_literals(config)

        job_overrides = [override for override in overrides if not override.is_hydra_override()]
        config.hydra.overrides.task = [override.input_line for override in job_overrides]
        if IS_HYDRA_1_3:  # Later versions compute `override_dirname` when it is read.
            options = config.hydra.job.config.override_dirname
            config.hydra.job.override_dirname = config_loader_impl.get_overrides_dirname(job_overrides, **options)
        return config

    def _chooses_files(self, key: str) -> bool:
        """Return whether an override of this key changes which files the config is composed from."""
        return key == "branch_from" or self.repository.group_exists(key)

    def _compose_config_from_defaults_list(self, *args: Any, **kwargs: Any) -> DictConfig:
        """Put the stored config, if any, in place of the files, and add the keys that an older `conf/` lacks.

        Hydra applies the overrides after this, so they can name those keys.
        """
        config = super()._compose_config_from_defaults_list(*args, **kwargs)
        if self.base is not None:
            config = OmegaConf.masked_copy(config, ["hydra"])
            config.merge_with(self.base.config)
        _add_missing(config, DEFAULTS)
        for key in self.keys_left_to_jobs:
            with suppress(OmegaConfBaseException, ValueError), open_dict(config):
                _add_missing(config, unflatten({key: None}))
        return config

    def _keys_that_options_may_add(self, overrides: list[str]) -> list[str]:
        """If a group is swept, return the keys that are set. Only a job can tell whether its options have them."""
        parsed = OverridesParser.create().parse_overrides(overrides)
        if not any(each.is_sweep_override() and self.repository.group_exists(each.key_or_group) for each in parsed):
            return []
        plain = [each for each in parsed if each.type is OverrideType.CHANGE and not each.is_sweep_override()]
        keys = [each.key_or_group for each in plain if not each.is_hydra_override()]
        return [key for key in keys if not self._chooses_files(key)]

    def _load_configuration_impl(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *args: Any, **kwargs: Any
    ) -> DictConfig:
        """Compose a config, on top of the stored run that the overrides name if there is one, and check it."""
        self.base = self.find_base(overrides)
        self.keys_left_to_jobs = self._keys_that_options_may_add(overrides) if run_mode is RunMode.MULTIRUN else []
        if self.base is not None:
            # This mode lets a mandatory group stay unchosen, which is harmless when the files' values are replaced.
            run_mode = RunMode.MULTIRUN
        config = super()._load_configuration_impl(config_name, overrides, run_mode, *args, **kwargs)
        if self.base is not None:
            _restore_runtime(config.hydra.runtime, self.base)
        _adapt_logging(config.hydra, "job_logging")
        _adapt_logging(config.hydra, "hydra_logging")
        check_interpolations(as_written(config))
        convert_literals(config)
        return config


class ForgetJobs(Callback):
    """Frees the configs of a sweep's finished jobs.

    Hydra keeps two copies of each job's config until the sweep ends, and every forked job would inherit them.
    """

    previous: Any = None

    def on_job_end(self, config: DictConfig, job_return: Any, **_: Any) -> None:
        """Drop the previous job's configs. Other callbacks may still read this job's."""
        if self.previous is not None:
            self.previous.cfg = None
            self.previous.hydra_cfg = None
        self.previous = job_return


def _restore_runtime(runtime: DictConfig, base: BaseConfig) -> None:
    """Give `hydra.runtime` the stored run's group choices and working folder, in place of this launch's."""
    hydra_choices = {group: option for group, option in runtime.choices.items() if group.startswith("hydra/")}
    runtime.choices = hydra_choices | base.choices
    stored_hydra = base.config.get("hydra", {})
    runtime.merge_with(stored_hydra.get("runtime", {}))


def _adapt_logging(hydra_config: DictConfig, name: str) -> None:
    """Remove Hydra's log file from the logging config `hydra.NAME`, because a run writes its own.

    The rest of a complete logging config is used. One that only amends Hydra's default raises a Mistake, since we have
    switched that default off.
    """
    logging = as_written(hydra_config[name])
    handlers = logging.get("handlers") or {}
    if not handlers and not logging.get("formatters"):
        return
    handlers_have_classes = all("class" in handler or "()" in handler for handler in handlers.values())
    if not handlers or not handlers_have_classes:
        raise Mistake(
            f"Remove hydra.{name}: a run keeps its own train.log. For another format on the console, call "
            "logging.basicConfig in train.py."
        )
    if "${hydra.job.name}.log" in str(handlers.get("file")):
        with open_dict(hydra_config):
            del hydra_config[name].handlers["file"]
        root_handlers = logging["root"]["handlers"]
        hydra_config[name].root.handlers = [handler for handler in root_handlers if handler != "file"]


def _add_missing(node: DictConfig, defaults: dict[str, Any]) -> None:
    """Add each key of `defaults` that `node` lacks, at any depth, in place."""
    present = dict(node.items_ex(resolve=False))
    for key, default in defaults.items():
        if key not in present:
            node[key] = default
        elif isinstance(default, dict) and isinstance(present[key], DictConfig):
            _add_missing(present[key], default)
