"""What `python train.py` does with its command line, and what a notebook does with a list of overrides."""

import argparse
import copy
import os
import secrets
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any

import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scaffold import _PARENT_ON_IMPORT
from scaffold.base.remote import local_path
from scaffold.base.signals import catching, die_with_parent
from scaffold.building.device import torch_settings_kept
from scaffold.building.stored import add_import_paths
from scaffold.config.check import check_sections
from scaffold.config.resolve import as_written
from scaffold.config.schema import KEYS
from scaffold.distributed.rendezvous import RankInfo, external_world_size, rendezvous
from scaffold.env import project_folder
from scaffold.errors import Failure, Mistake
from scaffold.files import write_text
from scaffold.folder.folder import RunFolder
from scaffold.launch.compose import QUIET, Composer, as_job, path_override
from scaffold.launch.hydra_adapter import parse_command_line, register_resolver
from scaffold.launch.processes import JobLauncher, distributed_timeout, gpus_to_ask_for, mirror_key, overrides_to_resume
from scaffold.launch.stored_run import StoredRun
from scaffold.launch.sweep import run_sweep, short_hash, swept_keys_of
from scaffold.reports.summary import Summary
from scaffold.runs.job import EXIT_BAD_INPUT, Outcome
from scaffold.runs.run import Run
from scaffold.writers.console import say


@dataclass(frozen=True)
class Result:
    """How a run has ended, as its `status.json` says. For a sweep, that is the best job."""

    folder: Path
    status: str  # "finished", or "interrupted" after `stop_at` or `max_minutes`
    step: int
    metrics: dict[str, float]  # the latest value of each
    best: dict[str, Any]  # "step", and the metrics of that step's evaluation


def launch(train: Callable[[Run], None], overrides: Sequence[str] | None = None) -> Result:
    """Call `train` for the run, or each job of the sweep, that the command line describes. Then exit.

    Given `overrides`, as in a notebook, it takes those for the command line, and returns instead of exiting.
    It then raises `Mistake` for bad input, `Failure` if training fails, and `KeyboardInterrupt` once a stop is saved.
    """
    is_kernel = Path(sys.argv[0]).stem.endswith("kernel_launcher")  # Its command line is Jupyter's own.
    if overrides is not None or is_kernel:
        return _launch_and_return(train, overrides or [])
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console has every letter.
    if dist.is_torchelastic_launched():  # A rank that was started by hand may be meant to outlive its shell.
        die_with_parent(_PARENT_ON_IMPORT.get(os.getpid()))
    args = parse_command_line(project_folder() / "conf")
    try:
        outcome, _ = _launch(train, args, is_command=True)
        sys.exit(outcome.code)
    except Mistake as error:
        print(error, file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    except KeyboardInterrupt:  # It came before there was anything to save.
        sys.exit(128 + signal.SIGINT)


def _launch_and_return(train: Callable[[Run], None], overrides: Sequence[str]) -> Result:
    if isinstance(overrides, str):
        raise Mistake(f"Give the overrides as a list, such as {overrides.split()}.")
    args = parse_command_line(project_folder() / "conf", list(overrides))
    try:
        with torch_settings_kept():
            outcome, folder = _launch(train, args, is_command=False)
    finally:
        HydraConfig.instance().cfg = None
    if outcome.code > 128:
        raise KeyboardInterrupt
    if outcome.code == EXIT_BAD_INPUT:
        raise Mistake(outcome.message)
    if outcome.code and not outcome.interrupted:
        raise Failure(outcome.message.splitlines()[-1])
    if RunFolder(folder).holds_sweep():
        summary = Summary(folder)
        folder = summary.best_job() or summary.records()[0].folder.path
    status = RunFolder(folder).status()
    return Result(folder, status.status, status.step, status.metrics, status.best)


def _launch(train: Callable[[Run], None], args: argparse.Namespace, is_command: bool) -> tuple[Outcome, Path]:
    composer = Composer(args.config_path, args.config_name, args.config_dir)
    register_resolver("gpus_to_ask_for", gpus_to_ask_for)
    overrides = args.overrides
    # A branch's own folder may have to stand in for its parent, so the folder is found first.
    config, stored = _compose(composer, _enough_to_find_the_folder(composer, overrides), args)
    if args.cfg:
        register_resolver("name_or_time", lambda name: "TIME" if name is None else name)
        composer.hydra.show_cfg(composer.name, overrides, args.cfg, args.package, args.resolve)
        sys.exit(0)
    is_sweep = args.multirun or config.hydra.mode == RunMode.MULTIRUN
    swept_keys = swept_keys_of(composer, config, overrides) if is_sweep else []
    check_sections(as_written(config), may_lack_groups=is_sweep)
    _check_stored_run(config, stored)

    rank_info = None
    if external_world_size():
        rank_info, _store_server = rendezvous(distributed_timeout(config))
    folder_key = "hydra.sweep.dir" if is_sweep else "hydra.run.dir"
    folder = stored.folder if stored else None
    if folder is None:
        typed_keys = [override.key_or_group for override in composer.parse(overrides)]
        folder = output_folder(config, folder_key, swept_keys, rank_info, "name" in typed_keys)
        if "branch_from" in typed_keys:
            composer.parents |= StoredRun.parents_of(folder, None if "mirror" in swept_keys else mirror_key(config))
            config, stored = _compose(composer, overrides, args)
    launcher = JobLauncher(train, composer.own_keys, _import_paths(args.config_dir, stored), rank_info, is_command)
    overrides = [*overrides, path_override(folder_key, folder)]
    with _created_and_removed_if_empty(folder):
        if is_sweep:
            return run_sweep(launcher, composer, overrides, config, folder), folder
        return _run_one(launcher, composer, overrides), folder


def _enough_to_find_the_folder(composer: Composer, overrides: list[str]) -> list[str]:
    """All the overrides or, if the parent of a branch cannot be read, those that need none of its keys."""
    try:
        composer.stored_run(overrides)
    except Mistake:
        keys = [override.key_or_group for override in composer.parse(overrides)]
        if "branch_from" not in keys or "resume" in keys:
            raise
        kept = {*KEYS, "launcher", "search"} - {"branch_from"}
        return [text for text, key in zip(overrides, keys, strict=True) if key in kept or key.startswith("hydra")]
    return overrides


def _compose(composer: Composer, overrides: list[str], args: argparse.Namespace) -> tuple[DictConfig, StoredRun | None]:
    stored = composer.stored_run(overrides)
    if stored and stored.folder and args.multirun:
        raise Mistake("resume= continues one run. To continue a sweep, repeat its command with the same name=.")
    add_import_paths(_import_paths(args.config_dir, stored))
    return composer.compose(overrides, RunMode.MULTIRUN if args.multirun else RunMode.RUN), stored


def _import_paths(config_dir: str | None, stored: StoredRun | None) -> list[str]:
    paths: list[Path | str] = [Path.cwd()]
    if config_dir:
        paths += [Path(config_dir).resolve(), Path(config_dir).resolve().parent]
    if stored:
        paths += stored.status.import_paths
    return list(dict.fromkeys(map(str, paths)))


def _check_stored_run(config: DictConfig, stored: StoredRun | None) -> None:
    written = as_written(config)
    for key in ("resume", "branch_from"):
        if stored is None and written[key] is not None:
            raise Mistake(f"{key}= belongs on the command line, not in a config file.")
    if stored and stored.folder:
        is_renamed = written["name"] not in (None, stored.config["name"])
        if is_renamed or Path(config.hydra.run.dir).absolute() != stored.folder:
            raise Mistake("resume= continues a run in its own folder. To go on in another, use branch_from=.")


def _run_one(launcher: JobLauncher, composer: Composer, overrides: list[str]) -> Outcome:
    def run_job(config: DictConfig) -> Outcome:
        job = launcher.current_job(config)
        outcome = launcher.run(job, signals)
        if outcome.interrupted:
            launcher.say_how_to_continue(*overrides_to_resume(job))
        return outcome

    with catching() as signals:
        numbered = ["hydra.job.num=0", "hydra.job.id=0", *overrides]  # Hydra numbers only the jobs of a sweep.
        return composer.hydra.run(composer.name, run_job, QUIET + numbered).return_value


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


def output_folder(
    config: DictConfig, key: str, swept_keys: list[str], rank_info: RankInfo | None, is_named: bool
) -> Path:
    """The folder that `hydra.run.dir` or `hydra.sweep.dir` names. This sets what `${hydra:…}` resolves to.

    One that is named for the time is the same on all ranks of a launch, and after its restarts.
    """
    config = copy.deepcopy(config)
    for swept in swept_keys:  # A sweep's name must not show a value that only some of its jobs have.
        if swept in config.hydra.runtime.choices:
            config.hydra.runtime.choices[swept] = "swept"
        else:
            OmegaConf.update(config, swept, "swept", force_add=True)
    as_job(config, Path.cwd())
    OmegaConf.clear_cache(config)  # It is to show whether the folder's name reads the clock.
    time = f"{datetime.now():%Y-%m-%d/%H-%M-%S}-{secrets.token_hex(2)}"
    register_resolver("name_or_time", lambda name: time if name is None else str(name))
    try:
        _check_name(config.name)
        folder = str(OmegaConf.select(config, key, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise Mistake(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    local_path(config.name, "name")
    local_path(folder, key)
    is_timed = time in folder or OmegaConf.get_cache(config).get("now")
    if is_timed and config.name is not None and _folder_under_other_name(config, key) == folder:
        message = f"name={config.name} has no effect on {key}, so a repeat would start anew. Use ${{name}} there."
        if is_named:
            raise Mistake(message)
        say(f"Warning: {message}", error=True)
    return Path(_agreed_folder(folder, rank_info) if is_timed else folder).absolute()


def _folder_under_other_name(config: DictConfig, key: str) -> str:
    name, config.name = config.name, f"other-{config.name}"
    folder = str(OmegaConf.select(config, key))
    config.name = name
    return folder


def _check_name(name: Any) -> None:
    path = PurePath(str(name))
    if path.anchor or ".." in path.parts or not path.parts:
        raise Mistake(f"name={name} is not a folder inside outputs/; for one elsewhere, set hydra.run.dir.")


def _agreed_folder(folder: str, rank_info: RankInfo | None) -> str:
    is_main = rank_info is None or rank_info.rank == 0
    if "SLURM_JOB_ID" in os.environ and is_main:
        folder = _first_folder_of_slurm_job(folder)
    if rank_info is None:
        return folder
    store = rank_info.lasting_store()
    agreed = store.compare_set("folder", "", folder) if is_main else store.get("folder")
    return agreed.decode()


def _first_folder_of_slurm_job(folder: str) -> str:
    """A requeued job shares only its id and the disk with its earlier self, so its folder is noted in a file."""
    note = Path("outputs", ".slurm", f"{os.environ['SLURM_JOB_ID']}-{short_hash(sys.argv)}")
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and note.exists():
        return note.read_text()
    note.parent.mkdir(parents=True, exist_ok=True)
    write_text(note, folder)
    return folder
