"""What `python train.py` does with its command line."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from scaffold.distributed.rendezvous import external_world_size, rendezvous
from scaffold.env import project_folder
from scaffold.errors import Mistake
from scaffold.launch.compose import QUIET, Composer
from scaffold.launch.hydra_adapter import parse_command_line, register_resolver
from scaffold.launch.job_launcher import JobLauncher, distributed_timeout
from scaffold.launch.naming import checked_name, launch_name, path_override
from scaffold.launch.sweep import run_sweep
from scaffold.runs.folder import RunFolder
from scaffold.runs.job import REFUSED
from scaffold.runs.run import Run
from scaffold.runs.stored import add_import_paths
from scaffold.signals import catching, die_with_parent


def launch(train: Callable[[Run], None]) -> NoReturn:
    """Call `train` for the run, or each job of the sweep, that the command line describes. Then exit."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # Not every console has every letter.
    if external_world_size():
        die_with_parent()
    args = parse_command_line(project_folder() / "conf")
    try:
        sys.exit(_launch(train, args))
    except Mistake as error:
        print(error, file=sys.stderr)
        sys.exit(REFUSED)
    except KeyboardInterrupt:  # It came before there was anything to save.
        sys.exit(128 + signal.SIGINT)


def _launch(train: Callable[[Run], None], args: argparse.Namespace) -> int:
    """Returns the exit status."""
    composer = Composer(args.config_path, args.config_name, args.config_dir)
    overrides = args.overrides
    parsed = composer.parse(overrides)
    if not args.multirun and any(override.is_sweep_override() for override in parsed):
        raise Mistake(r"A value with commas is a sweep, which needs -m. Write a list as [a,b], and text as \'a,b\'.")
    resumed = _resumed_folder(parsed, args.multirun)
    if resumed:
        overrides = composer.start_from(resumed, overrides)
    import_paths = _import_paths(args.config_dir, resumed)
    add_import_paths(import_paths)
    config = composer.compose(overrides, RunMode.MULTIRUN if args.multirun else RunMode.RUN)
    if args.cfg:
        composer.hydra.show_cfg(composer.name, overrides, args.cfg, args.package, args.resolve)
        return 0
    if "writers" not in config:
        raise Mistake("The primary config has no writers; start it from a copy of conf/config.yaml.")

    rank_info = None
    if external_world_size():
        rank_info, _store_server = rendezvous(distributed_timeout(config))
    launcher = JobLauncher(train, composer.own_keys, import_paths, rank_info)
    name = checked_name(launch_name(rank_info) if config.name is None else config.name)
    register_resolver("name_or_time", lambda _name: name)
    is_sweep = args.multirun or config.hydra.mode == RunMode.MULTIRUN
    folder = _output_folder(config, is_sweep, resumed)
    with _created_and_removed_if_empty(folder):
        if is_sweep:
            return run_sweep(launcher, composer, overrides, config, folder)
        return _run_one(launcher, composer, overrides)


def _resumed_folder(overrides: list[Override], is_sweep: bool) -> RunFolder | None:
    path = {override.key_or_group: override.value() for override in overrides}.get("resume")
    if path is None:
        return None
    if is_sweep:
        raise Mistake("resume= continues one run. To continue a sweep, repeat its command with the same name=.")
    return RunFolder.existing(str(path).replace(r"\${", "${"))


def _import_paths(config_dir: str | None, resumed: RunFolder | None) -> list[str]:
    """Where the modules that `_target_`s name may be."""
    paths = [Path.cwd()]
    if config_dir:
        paths += [Path(config_dir).resolve(), Path(config_dir).resolve().parent]
    if resumed:
        paths += resumed.status().get("import_paths", [])
    return list(dict.fromkeys(map(str, paths)))


def _output_folder(config: DictConfig, is_sweep: bool, resumed: RunFolder | None) -> Path:
    try:
        folder = Path(config.hydra.sweep.dir if is_sweep else config.hydra.run.dir).absolute()
    except OmegaConfBaseException as error:
        raise Mistake(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    if not resumed and config.resume is not None:
        raise Mistake("resume= belongs on the command line, not in a config file.")
    if resumed and (folder != resumed.path or config.name not in (None, resumed.config().get("name"))):
        raise Mistake("resume= continues a run in its own folder. To branch off, copy the folder, or use init_from=.")
    return folder


def _run_one(launcher: JobLauncher, composer: Composer, overrides: list[str]) -> int:
    def run_job(config: DictConfig) -> int:
        job = launcher.current_job(config)
        outcome = launcher.run(job, signals)
        if outcome.interrupted:
            launcher.say_how_to_continue(path_override("resume", job.folder))
        return outcome.code

    with catching() as signals:
        return composer.hydra.run(composer.name, run_job, QUIET + overrides).return_value


@contextmanager
def _created_and_removed_if_empty(folder: Path) -> Iterator[None]:
    """Hydra makes a job's folder before the job can find a mistake in its config, and a mistake must leave nothing."""
    created = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Mistake(f"Cannot make the folder {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        for path in created:
            with suppress(OSError):
                path.rmdir()
