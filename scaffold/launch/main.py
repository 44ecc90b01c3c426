"""Define `launch`, which `train.py` calls with its command line, and a notebook with a list of overrides.

A launch composes the config (`compose.py`), picks the folder (`output_folder.py`), and starts either one job
(`job_launcher.py`) or a sweep of jobs (`sweep.py`). Each job runs `execute` in `runs/job.py`. There, `plan_launch` from
`runs/plan.py` decides what the launch continues, and `train` is called with the `Run`.

Before all that, the user's source files are pinned, so that no later edit reaches the launch. A restarted job, or one
with `code=recorded`, switches to the files that its run has recorded (`code_choice.py`).

A repeated command with the same `name=` resumes because it picks the same folder, in which `plan_launch` finds the
checkpoint. For `resume=` and `branch_from=`, the config is composed on top of a stored one (`stored_run.py`).
"""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from scaffold import _PARENT_ON_IMPORT
from scaffold.base.debugging import is_under_pdb
from scaffold.base.pinning import FileChanged, Pin, active_pin, is_started_by_archive, pinned
from scaffold.base.signals import catch_stop_signals, die_with_parent
from scaffold.building.device import restoring_torch_settings
from scaffold.building.origins import launched_by_this_script
from scaffold.building.stored import add_import_paths
from scaffold.config.check import check_sections
from scaffold.config.monitor import mode_of
from scaffold.config.resolve import as_written
from scaffold.config.schema import KEYS
from scaffold.distributed.rendezvous import RankInfo, external_world_size, rendezvous
from scaffold.env import project_folder
from scaffold.errors import Failure, Mistake
from scaffold.folder.folder import RunFolder
from scaffold.launch.code_agreement import agree_on_code
from scaffold.launch.code_choice import (
    archive_to_run,
    count_launches,
    find_recorded_code,
    restart_if_edited_during_start,
    restart_on,
)
from scaffold.launch.compose import QUIET, Composer, config_folders, path_override, with_folder_names_quoted
from scaffold.launch.hydra_adapter import parse_command_line, register_resolver
from scaffold.launch.job_launcher import (
    JobLauncher,
    distributed_timeout,
    mirror_key,
    overrides_to_resume,
    read_before_checks,
)
from scaffold.launch.output_folder import created_and_removed_if_empty, output_folder
from scaffold.launch.preflight import swept_keys_of
from scaffold.launch.restarts import (
    REFUSED,
    FirstStart,
    find_first_start,
    has_place_for_note,
    is_restart,
    note_first_start,
)
from scaffold.launch.slurm import gpus_to_ask_for
from scaffold.launch.stored_run import StoredRun, check_stored_run, read_recorded_parents
from scaffold.launch.sweep import run_sweep
from scaffold.records.sources import pin_named_modules, pin_project
from scaffold.reports.summary import Summary
from scaffold.runs.job import EXIT_BAD_INPUT, Outcome
from scaffold.runs.run import Run


@dataclass(frozen=True)
class Result:
    """Describes how a run has ended, as its `status.json` does. For a sweep, it describes the best job."""

    folder: Path
    status: str  # "finished", or "interrupted" after `stop_at` or `max_minutes`
    step: int
    metrics: dict[str, float]  # the latest value of each
    best: dict[str, Any]  # "step", and the metrics of that step's evaluation


class _Launched(NamedTuple):
    outcome: Outcome
    folder: Path  # of the run, or of the whole sweep


def launch(train: Callable[[Run], None], overrides: Sequence[str] | None = None) -> Result:
    """Call `train` for the run that the command line describes, or for each job of a sweep, and then exit.

    In a notebook, pass `overrides` in place of a command line. The function then returns instead of exiting. It raises
    `Mistake` for bad input, `Failure` if training fails, and `KeyboardInterrupt` once an interrupted run has saved.
    """
    is_kernel = Path(sys.argv[0]).stem.endswith("kernel_launcher")  # A kernel's command line is Jupyter's own.
    if overrides is not None or is_kernel:
        return _launch_and_return(train, overrides or [])
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console can encode every character.
    if dist.is_torchelastic_launched():  # Only here: a rank that was started by hand may be meant to outlive its shell.
        die_with_parent(_PARENT_ON_IMPORT.get(os.getpid()))
    args = parse_command_line(project_folder() / "conf")
    try:
        launched = _launch(train, args, is_command=True)
        sys.exit(launched.outcome.code)
    except (Mistake, FileChanged) as error:
        print(error, file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    except KeyboardInterrupt:  # The Ctrl-C came before there was anything to save.
        sys.exit(128 + signal.SIGINT)


def _launch_and_return(train: Callable[[Run], None], overrides: Sequence[str]) -> Result:
    """Launch without exiting: raise an exception for a bad exit status, and leave torch and Hydra as they were."""
    if isinstance(overrides, str):
        raise Mistake(f"Give the overrides as a list, such as {overrides.split()}.")
    args = parse_command_line(project_folder() / "conf", list(overrides))
    try:
        with restoring_torch_settings():
            outcome, folder = _launch(train, args, is_command=False)
    finally:
        HydraConfig.instance().cfg = None
    if outcome.code > 128:  # stopped by a signal
        raise KeyboardInterrupt
    if outcome.code == EXIT_BAD_INPUT:
        raise Mistake(outcome.message)
    if outcome.is_failure:
        raise Failure(outcome.message.splitlines()[-1])
    if RunFolder(folder).holds_sweep():
        summary = Summary(folder)
        folder = summary.best_job() or summary.records()[0].folder.path
    launched_by_this_script.add(folder.resolve())
    status = RunFolder(folder).status()
    return Result(folder, status.status, status.step, status.metrics, status.best)


def _launch(train: Callable[[Run], None], args: argparse.Namespace, is_command: bool) -> _Launched:
    """Pin the code, and launch with it."""
    args.overrides = with_folder_names_quoted(args.overrides)
    if is_started_by_archive():
        pin = active_pin()
    else:
        pin = pin_project(config_folders(args.config_path, args.config_dir))
        if is_command and not is_under_pdb():
            restart_if_edited_during_start(pin)

    first_start = find_first_start(args.overrides)
    if first_start is not None and REFUSED != first_start.launches_before < count_launches(first_start.folder):
        archive = archive_to_run(pin, find_recorded_code(first_start.folder, None, None, is_typed=False))
        if archive is not None:
            restart_on(archive, pin)
    with pinned(pin):
        return _launch_pinned(train, args, is_command, pin, first_start)


def _launch_pinned(
    train: Callable[[Run], None], args: argparse.Namespace, is_command: bool, pin: Pin, first_start: FirstStart | None
) -> _Launched:
    """Compose the config, pick the folder, and run the job or the sweep in it."""
    composer = Composer(args.config_path, args.config_name, args.config_dir)
    register_resolver("gpus_to_ask_for", gpus_to_ask_for)
    register_resolver("monitor_mode", lambda _root_: mode_of(_root_.monitor))
    overrides = args.overrides
    first_overrides = _overrides_to_find_the_folder(composer, overrides)
    config = _compose(composer, first_overrides, args)
    stored = composer.stored_run(first_overrides)
    if args.cfg:
        register_resolver("name_or_time", _name_or_placeholder)
        composer.hydra.show_cfg(composer.name, overrides, args.cfg, args.package, args.resolve)
        sys.exit(0)

    is_sweep = args.multirun or config.hydra.mode == RunMode.MULTIRUN
    folder_key = "hydra.run.dir"
    swept_keys = []
    if is_sweep:
        folder_key = "hydra.sweep.dir"
        swept_keys = swept_keys_of(composer, config, overrides)
    check_sections(as_written(config), may_lack_groups=is_sweep)
    check_stored_run(config, stored)

    rank_info = None
    if external_world_size():  # torchrun or srun has started this process.
        rank_info, _store_server = rendezvous(distributed_timeout(config))

    typed_keys = composer.keys_of(overrides)
    if not is_sweep and {"zip_keys", "halving.at"} & set(typed_keys) and (config.zip_keys or config.halving.at):
        raise Mistake("zip_keys and halving.at are for a sweep; add -m.")
    if stored is not None and stored.resume_folder is not None:
        folder = stored.resume_folder
    else:
        earlier_folder = first_start.folder if first_start else None
        folder = output_folder(config, folder_key, swept_keys, rank_info, "name" in typed_keys, earlier_folder)
        if "branch_from" in typed_keys:
            # A branch that has started builds on its own record of the parent, which may have changed or gone since.
            mirror = None if "mirror" in swept_keys else mirror_key(config)
            composer.parents |= read_recorded_parents(folder, mirror)
            config = _compose(composer, overrides, args)
            stored = composer.stored_run(overrides)

    if not is_started_by_archive():
        pin_named_modules(pin, f"{overrides} {as_written(config)}")
    _switch_to_chosen_code(pin, config, folder, rank_info, first_start, has_one_mirror="mirror" not in swept_keys)

    launcher = JobLauncher(train, composer.own_keys, _import_paths(args.config_dir, stored), rank_info, is_command, pin)
    if first_start is None and has_place_for_note():
        note_first_start(overrides, FirstStart(folder, count_launches(folder)), launcher.is_main)
    with created_and_removed_if_empty(folder):
        if is_sweep:
            outcome = run_sweep(launcher, composer, overrides, config, folder)
        else:
            outcome = _run_single_job(launcher, composer, [*overrides, path_override(folder_key, folder)])
    if outcome.code == EXIT_BAD_INPUT:
        note_first_start(overrides, FirstStart(folder, REFUSED), launcher.is_main)
    return _Launched(outcome, folder)


def _switch_to_chosen_code(
    pin: Pin,
    config: DictConfig,
    folder: Path,
    rank_info: RankInfo | None,
    first_start: FirstStart | None,
    has_one_mirror: bool,
) -> None:
    """Return only if this process runs the code that the key `code` asks for. Otherwise, restart it on that code."""
    mode = read_before_checks(config, "code")
    is_unattended = is_restart() if first_start is None else first_start.launches_before != REFUSED

    def choose() -> Path | None:
        if mode == "current" or (mode != "recorded" and not is_unattended):
            return None
        mirror = mirror_key(config) if has_one_mirror else None
        written = as_written(config)
        other_address = written["resume"] or written["branch_from"]
        code_folder = find_recorded_code(folder, mirror, other_address, is_typed=mode == "recorded")
        return archive_to_run(pin, code_folder)

    if rank_info is not None:
        agree_on_code(pin, rank_info, choose)
    elif archive := choose():
        restart_on(archive, pin)


def _overrides_to_find_the_folder(composer: Composer, overrides: list[str]) -> list[str]:
    """Return all the overrides or, if a branch's parent cannot be read, those that do not need the parent's config.

    An unreadable parent is no error yet, because the branch's own folder may have a record of it.
    """
    try:
        composer.stored_run(overrides)
        return overrides
    except Mistake:
        keys = composer.keys_of(overrides)
        if "branch_from" not in keys or "resume" in keys:
            raise
    library_keys = {*KEYS, "launcher", "search"} - {"branch_from"}
    usable = []
    for override, key in zip(overrides, keys, strict=True):
        if key in library_keys or key.startswith("hydra"):
            usable.append(override)
    return usable


def _compose(composer: Composer, overrides: list[str], args: argparse.Namespace) -> DictConfig:
    """Make the user's modules importable, and compose the launch's config."""
    stored = composer.stored_run(overrides)
    if args.multirun and stored is not None and stored.resume_folder is not None:
        raise Mistake("resume= continues one run. To continue a sweep, repeat its command with the same name=.")
    add_import_paths(_import_paths(args.config_dir, stored))
    if args.multirun:
        return composer.compose(overrides, RunMode.MULTIRUN)
    return composer.compose(overrides, RunMode.RUN)


def _import_paths(config_dir: str | None, stored: StoredRun | None) -> list[str]:
    """Return the folders in which a `_target_` is looked up, without duplicates."""
    paths = [str(Path.cwd())]
    if config_dir:
        config_folder = Path(config_dir).resolve()
        paths += [str(config_folder), str(config_folder.parent)]
    if stored is not None:
        paths += stored.status.import_paths
    return list(dict.fromkeys(paths))


def _name_or_placeholder(name: Any) -> Any:
    """Resolve `${name_or_time:…}` for `--cfg`, which prints the config without choosing a folder."""
    if name is None:
        return "TIME"
    return name


def _run_single_job(launcher: JobLauncher, composer: Composer, overrides: list[str]) -> Outcome:
    def run_job(config: DictConfig) -> Outcome:
        job = launcher.current_job(config)
        outcome = launcher.run(job, signals)
        if outcome.interrupted:
            launcher.say_how_to_continue(*overrides_to_resume(job))
        return outcome

    job_number = ["hydra.job.num=0", "hydra.job.id=0"]  # Hydra numbers only the jobs of a sweep.
    with catch_stop_signals() as signals:
        job_return = composer.hydra.run(composer.name, run_job, QUIET + job_number + overrides)
    return job_return.return_value
