"""Mends to how Hydra 1.3 loads configs, and holds on to them."""

import copy
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig

FORGET = "+hydra.callbacks.forget._target_=scaffold.launch.loader.Forget"

# Hydra overlooks a `# @package` line that follows a byte order mark. Mended on import, so in sweep workers too.
_read_header = ConfigSource._get_header_dict
ConfigSource._get_header_dict = staticmethod(lambda text: _read_header(text.removeprefix("\ufeff")))  # type: ignore[assignment]


class Loader(ConfigLoaderImpl):
    """Composes a sweep's files once for each choice of groups. Hydra would do it several times for each job."""

    def __init__(self, config_search_path: Any) -> None:
        super().__init__(config_search_path)
        self.composed: dict[tuple[str, ...], DictConfig] = {}

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        parsed = OverridesParser.create().parse_overrides(list(sweep_overrides))
        own = [each for each in parsed if not each.is_hydra_override()]
        values = [each for each in own if not self.repository.group_exists(each.key_or_group)]
        groups = tuple(str(each.input_line) for each in parsed if each not in values)
        if groups not in self.composed:
            self.composed[groups] = super().load_sweep_config(master_config, list(groups))
        config = copy.deepcopy(self.composed[groups])
        self._apply_overrides_to_config(values, config)
        config.hydra.overrides.task = [each.input_line for each in own]
        config.hydra.job.override_dirname = get_overrides_dirname(own, **config.hydra.job.config.override_dirname)
        return config


class Forget(Callback):
    """Hydra keeps two copies of each job's config until the sweep ends, and every job would inherit them."""

    previous: Any = None

    def on_job_end(self, config: DictConfig, job_return: Any, **_: Any) -> None:
        if self.previous is not None:  # not this job's, which other callbacks may yet read
            self.previous.cfg = self.previous.hydra_cfg = None
        self.previous = job_return
