"""Choose and create the folder of a run or a sweep."""

import copy
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scaffold.base.remote import local_path
from scaffold.distributed.rendezvous import RankInfo
from scaffold.errors import Mistake
from scaffold.launch.compose import enter_job_config
from scaffold.launch.hydra_adapter import register_resolver
from scaffold.writers.console import say


def output_folder(
    config: DictConfig,
    key: str,
    swept_keys: list[str],
    rank_info: RankInfo | None,
    name_is_typed: bool,
    folder_before_restart: Path | None,
) -> Path:
    """Return the folder that `key` names, which is `hydra.run.dir` or `hydra.sweep.dir`.

    A folder that is named after the time is the same on all ranks of a launch, and after the launch is restarted.
    As a side effect, this sets what `${hydra:…}` and `${name_or_time:…}` resolve to.
    """
    config = _with_swept_values_hidden(config, swept_keys)
    enter_job_config(config, Path.cwd())
    OmegaConf.clear_cache(config)  # Afterwards, the cache shows whether resolving the folder has used `${now:…}`.
    timestamp = f"{datetime.now():%Y-%m-%d/%H-%M-%S}-{secrets.token_hex(2)}"

    def name_or_time(name: Any) -> str:
        if name is None:
            return timestamp
        return str(name)

    register_resolver("name_or_time", name_or_time)
    try:
        _check_name(config.name)
        folder = str(OmegaConf.select(config, key, throw_on_missing=True))
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise Mistake(f"{error.full_key}: {reason}") from error
    local_path(config.name, "name")  # Each of these raises a Mistake for a URL.
    local_path(folder, key)

    has_timestamp = timestamp in folder or OmegaConf.get_cache(config).get("now")
    if has_timestamp:
        _check_name_affects_folder(config, key, folder, name_is_typed)
        folder = _agree_on_folder(str(folder_before_restart or folder), rank_info)
    return Path(folder).absolute()


@contextmanager
def created_and_removed_if_empty(folder: Path) -> Iterator[None]:
    """Create a folder and its parents, and after the block remove those of them that are still empty.

    Hydra creates a job's folder before the job can find a mistake in its config, and a mistake must leave nothing.
    """
    created = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Mistake(f"Cannot make the folder {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        for path in created:
            with suppress(OSError):  # The folder is not empty.
                path.rmdir()


def _with_swept_values_hidden(config: DictConfig, swept_keys: list[str]) -> DictConfig:
    """Return a copy in which each swept key reads "swept", so that a sweep is not named after one job's values."""
    config = copy.deepcopy(config)
    choices = config.hydra.runtime.choices
    for key in swept_keys:
        if key in choices:
            choices[key] = "swept"
        else:
            OmegaConf.update(config, key, "swept", force_add=True)
    return config


def _check_name(name: Any) -> None:
    path = PurePath(str(name))
    if path.anchor or ".." in path.parts or not path.parts:
        raise Mistake(f"name={name} is not a folder inside outputs/; for one elsewhere, set hydra.run.dir.")


def _check_name_affects_folder(config: DictConfig, key: str, folder: str, name_is_typed: bool) -> None:
    """Report a `name` that a timestamped folder ignores: as an error if it was typed, and otherwise as a warning."""
    if config.name is None:
        return
    renamed = copy.deepcopy(config)  # The copy keeps the cached value of `${now:…}`.
    renamed.name = f"other-{config.name}"
    if str(OmegaConf.select(renamed, key)) != folder:
        return
    message = (
        f"name={config.name} has no effect on {key}, so repeating the command would start a new run. "
        "Use ${name} there."
    )
    if name_is_typed:
        raise Mistake(message)
    say(f"Warning: {message}", error=True)


def _agree_on_folder(folder: str, rank_info: RankInfo | None) -> str:
    """Return the timestamped folder that rank 0 chose the first time that this launch started."""
    if rank_info is None:
        return folder
    store = rank_info.lasting_store()
    if rank_info.rank == 0:
        agreed = store.compare_set("folder", "", folder)  # After a restart by torchrun, the earlier value stays.
    else:
        agreed = store.get("folder")
    return agreed.decode()
