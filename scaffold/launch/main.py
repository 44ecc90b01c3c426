"""What `python train.py` does with its command line."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scaffold.distributed.meeting import launched_size, meet
from scaffold.env import project_folder
from scaffold.errors import Mistake, listed
from scaffold.launch.compose import QUIET, Composer, lenient_argparse
from scaffold.launch.crew import Crew, override, timeout_of
from scaffold.launch.naming import checked_name, launch_name
from scaffold.launch.sweep import run_sweep
from scaffold.runs.folder import RunFolder
from scaffold.runs.job import REFUSED
from scaffold.runs.run import Run
from scaffold.runs.stored import add_import_paths
from scaffold.signals import catching, die_with_parent


def launch(train: Callable[[Run], None]) -> NoReturn:
    """Call `train` for the run, or each job of the sweep, that the command line describes. Then exit."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # Not every console has every letter.
    if launched_size():
        die_with_parent()
    with lenient_argparse():
        args = get_args_parser().parse_intermixed_args()
        if args.help or args.hydra_help or args.info or args.shell_completion:
            sys.exit(hydra.main(str(project_folder() / "conf"), "config", "1.3")(lambda _: None)())
    try:
        sys.exit(_launch(train, args))
    except Mistake as error:
        print(error, file=sys.stderr)
        sys.exit(REFUSED)
    except KeyboardInterrupt:  # before there was anything to save
        sys.exit(128 + signal.SIGINT)


def _launch(train: Callable[[Run], None], args: argparse.Namespace) -> int:
    composer, overrides = Composer(args.config_path, args.config_name, args.config_dir), args.overrides
    parsed = composer.parse(overrides)
    if not args.multirun and any(each.is_sweep_override() for each in parsed):
        raise Mistake(r"A value with commas is a sweep, which needs -m. Write a list as [a,b], and text as \'a,b\'.")
    resumed = _resumed(parsed, args.multirun)
    if resumed:
        overrides = composer.rebase(resumed, overrides)
    import_paths = _import_paths(args.config_dir, resumed)
    add_import_paths(import_paths)
    config = composer.compose(overrides, RunMode.MULTIRUN if args.multirun else RunMode.RUN)
    if args.cfg:
        composer.hydra.show_cfg(composer.name, overrides, args.cfg, args.package, args.resolve)
        return 0
    if absent := [key for key in ("name", "resume", "writers") if key not in config]:
        raise Mistake(f"The primary config has no {listed(absent)}; start it from a copy of conf/config.yaml.")

    seat, _store = meet(timeout_of(config)) if launched_size() else (None, None)
    crew = Crew(train, composer.declared, import_paths, seat)
    name = checked_name(launch_name(seat) if config.name is None else config.name)
    OmegaConf.register_new_resolver("name_or_time", lambda _: name, replace=True)
    sweeping = args.multirun or config.hydra.mode == RunMode.MULTIRUN
    with _leaving_nothing_empty(folder := _destination(config, sweeping, resumed)):
        return run_sweep(crew, composer, overrides, config, folder) if sweeping else _run_one(crew, composer, overrides)


def _resumed(overrides: list[Override], sweeping: bool) -> RunFolder | None:
    path = {each.key_or_group: each.value() for each in overrides}.get("resume")
    if path is not None and sweeping:
        raise Mistake("resume= continues one run. To continue a sweep, repeat its command with the same name=.")
    return None if path is None else RunFolder.existing(str(path).replace(r"\${", "${"))


def _import_paths(config_dir: str | None, resumed: RunFolder | None) -> list[str]:
    """Where the modules that `_target_`s name may be."""
    beside = [Path(config_dir).resolve(), Path(config_dir).resolve().parent] if config_dir else []
    earlier = resumed.status().get("import_paths", []) if resumed else []
    return list(dict.fromkeys(map(str, (Path.cwd(), *beside, *earlier))))


def _destination(config: DictConfig, sweeping: bool, resumed: RunFolder | None) -> Path:
    try:
        folder = Path(config.hydra.sweep.dir if sweeping else config.hydra.run.dir).absolute()
    except OmegaConfBaseException as error:
        raise Mistake(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    if not resumed and config.resume is not None:
        raise Mistake("resume= belongs on the command line, not in a config file.")
    if resumed and (folder != resumed.path or config.name not in (None, resumed.config().get("name"))):
        raise Mistake("resume= continues a run in its own folder. To branch off, copy the folder, or use init_from=.")
    return folder


def _run_one(crew: Crew, composer: Composer, overrides: list[str]) -> int:
    def job_function(config: DictConfig) -> int:
        job = crew.job(config)
        outcome = crew.run(job, signals)
        if outcome.interrupted:
            crew.say_how_to_continue(override("resume", job.folder))
        return outcome.code

    with catching() as signals:
        return composer.hydra.run(composer.name, job_function, QUIET + overrides).return_value


@contextmanager
def _leaving_nothing_empty(folder: Path) -> Iterator[None]:
    """Hydra makes a job's folder before the job can find a mistake in its config."""
    absent = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Mistake(f"Cannot make the folder {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        for each in absent:
            with suppress(OSError):
                each.rmdir()
