"""What a stored run's config counts on in the process that uses it: import paths, resolvers and folders."""

import re
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar
from unittest import mock

from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

from scaffold.config.hydra_values import RUN_FOLDER, WORKING_FOLDER, apply_pins
from scaffold.config.values import as_written
from scaffold.formats import read_record
from scaffold.runs.folder import RunFolder

T = TypeVar("T")


class _ReachedLaunch(BaseException):
    """The user's script has done all that it does before `launch`."""


@contextmanager
def surroundings_of(run: RunFolder, config: DictConfig) -> Iterator[None]:
    """Within the block, `config` means what it meant in the run. This writes the two folders into it."""
    status = run.status()
    add_import_paths([str(Path.cwd()), *status.get("import_paths", [])])
    setup_globals()
    if not all(map(OmegaConf.has_resolver, re.findall(r"\$\{\s*([\w.-]+)\s*:", str(as_written(config))))):
        _run_script_up_to_launch(run)
    folders = {WORKING_FOLDER: str(recorded_working_folder(status)), RUN_FOLDER: str(run.path)}
    apply_pins(config, folders)
    with chdir(run.path) if status.get("chdir") else nullcontext():
        yield


def recorded_working_folder(status: dict[str, Any]) -> Path:
    """Where the run's command was typed or, if that folder is gone, the current one."""
    recorded = Path(status.get("cwd", ".")).absolute()
    return recorded if recorded.is_dir() else Path.cwd()


def add_import_paths(paths: list[str]) -> None:
    """Let `_target_`s name modules in these folders. They come last, so they shadow nothing."""
    sys.path += [path for path in paths if path not in sys.path]


def offline_if_possible(build: Callable[[], T]) -> T:
    """Call `build` with the Hugging Face cache alone, and again with the network only if that lacks a file."""
    with suppress(ImportError, OSError), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        return build()
    return build()


def _run_script_up_to_launch(run: RunFolder) -> None:
    """The script that the run was launched with registers its own resolvers."""

    def stop(*_arguments: Any) -> NoReturn:
        raise _ReachedLaunch

    launches = run.status().get("launches") or [{"code": "code"}]
    script = Path(read_record(run.path / launches[-1]["code"] / "source.json").get("script") or "")
    if script.is_file():
        add_import_paths([str(script.parent)])
        with (
            suppress(_ReachedLaunch),
            mock.patch("scaffold.launch.launch", stop),
            mock.patch("sys.argv", [str(script)]),
        ):
            runpy.run_path(str(script), run_name="__main__")
