"""Run a sweep. Hydra's sweeper chooses the jobs, and Hydra's launcher decides where they run.

The process that was given `-m` is the sweep's leader. It checks the points (`preflight.py`), holds the folder's lock,
passes stop signals on to the jobs, and prints the ranking at the end.
"""

import math
import os
import secrets
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from scaffold.base.formats import read_record
from scaffold.base.remote import Remote, StoreError
from scaffold.base.secrecy import masked_by_format, masked_value
from scaffold.base.signals import Signals, catch_stop_signals, die_with_parent
from scaffold.config.resolve import as_written
from scaffold.distributed.rendezvous import external_world_size, rendezvous
from scaffold.errors import Failure, Mistake
from scaffold.files import locked, write_text
from scaffold.folder.folder import RunFolder, lock_folder
from scaffold.launch.code_choice import store_for_sweep
from scaffold.launch.compose import QUIET, Composer, path_override
from scaffold.launch.halving import Halving, Round, check_can_halve
from scaffold.launch.hydra_adapter import FORGET_JOBS, register_resolver, running_only
from scaffold.launch.job_launcher import JobLauncher, distributed_timeout, mirror_key
from scaffold.launch.job_names import JobNames
from scaffold.launch.preflight import is_grid, preflight, swept_keys_of
from scaffold.mirror.fetch import fetch_sweep
from scaffold.mirror.mirror import mirror_of, send_sweep
from scaffold.reports.points import sweep_keys
from scaffold.reports.summary import Summary
from scaffold.runs.job import EXIT_BAD_INPUT, EXIT_FAILED, Job, Outcome
from scaffold.runs.plan import check_is_same_project
from scaffold.runs.stopping import EXIT_PAUSED
from scaffold.writers.console import say


class Paused(Failure):
    """A job has stopped at `stop_at` or `max_minutes`."""


class Refused(Failure):
    """A job does not continue with the edited code."""


class Halted(SystemExit):
    """No more jobs may start. This is a SystemExit because Hydra goes on to the next job after any Exception."""

    code: int


def run_sweep(
    launcher: JobLauncher, composer: Composer, overrides: list[str], config: DictConfig, folder: Path
) -> Outcome:
    """Check the sweep that `config` describes, run its jobs in `folder`, and print their ranking."""
    if RunFolder(folder).holds_run():
        raise Mistake(f"{folder} holds a single run; choose another name for the sweep.")
    points = preflight(launcher, composer, config, overrides)
    swept_keys = swept_keys_of(composer, config, overrides)
    if config.halving.at:
        check_can_halve(composer, config, points)

    mirror = mirror_key(config)
    remote = None
    mirrored_keys = []
    if mirror and launcher.is_main and "mirror" not in swept_keys:
        remote = mirror_of(mirror, folder)
        with lock_folder(folder):
            mirrored_keys = fetch_sweep(remote, folder, partial(check_is_same_project, config=config))

    sweep = Sweep(launcher, folder)
    # A key that an earlier launch has swept still tells the jobs apart.
    naming_keys = launcher.from_main("keys", lambda: [*swept_keys, *mirrored_keys, *sweep_keys(folder, "keys")])
    register_resolver("job_name", JobNames(folder, naming_keys, launcher.own_keys).resolve)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # joblib's workers share the cores, so they must not spin.
    with ExitStack() as stack:
        if launcher.is_main:
            stack.enter_context(lock_folder(folder))
        signals = stack.enter_context(catch_stop_signals(on_signal=sweep.halt))
        if launcher.is_main:
            sweep.summary.add_keys([*swept_keys, *mirrored_keys], list(config.average_over))
            store_for_sweep(launcher.pin, folder)
        if remote is not None:
            send_sweep(remote, folder)
        run_jobs = partial(_run_jobs, sweep, composer, overrides)
        if config.halving.at:
            code = Halving(launcher, composer, config, folder, points).run(run_jobs)
        else:
            code = run_jobs(points if is_grid(config) else None).code
        if launcher.is_main:
            _publish_summary(sweep, remote)

    if signals.first:
        code = 128 + signals.first
    if code > 128 or code == EXIT_PAUSED:
        launcher.say_how_to_continue(*_arguments_to_continue(launcher, overrides, config, folder))
        return Outcome(code, interrupted=True)
    if code == EXIT_BAD_INPUT:
        return Outcome(code, message="A job of the sweep does not continue with the edited code.")
    if code:
        return Outcome(code, message="A job of the sweep has failed.")
    return Outcome()


def _run_jobs(sweep: "Sweep", composer: Composer, overrides: list[str], points: list[list[str]] | None) -> Round:
    """Have Hydra run these jobs, or those of a search if there are none.

    Hydra raises the error of the first job that had one, once the other jobs have run.
    """
    folder_override = path_override("hydra.sweep.dir", sweep.folder)
    sweep.rounds += 1
    code = 0
    is_halted = False
    try:
        with nullcontext() if points is None else running_only(points):
            composer.hydra.multirun(composer.name, sweep, [*QUIET, FORGET_JOBS, *overrides, folder_override])
        if points is None and sweep.summary.has_failures():  # A search does not raise its jobs' errors.
            code = EXIT_FAILED
    except Halted as halted:
        code, is_halted = halted.code, True
    except Paused:
        code = EXIT_FAILED if sweep.summary.has_failures() else EXIT_PAUSED
    except Refused:
        code = EXIT_BAD_INPUT
    except Failure:
        code = EXIT_FAILED
    except RuntimeError as error:
        if not type(error).__module__.startswith("submitit"):
            raise
        say(f"Slurm has rejected or ended a job: {error}", error=True)
        code = EXIT_FAILED
    finally:
        is_halted |= sweep.halt_file.exists()
        sweep.halt_file.unlink(missing_ok=True)
        if not sweep.launcher.is_command:
            _end_joblib_workers()
    return Round(code, is_halted)


def _end_joblib_workers() -> None:
    """joblib keeps its workers for the next sweep of a script or a notebook, whose code may be another."""
    loky = sys.modules.get("joblib.externals.loky")
    if loky is not None:
        loky.get_reusable_executor(reuse=True).shutdown()


def _publish_summary(sweep: "Sweep", remote: Remote | None) -> None:
    """Write `summary.csv`, print the ranking, and upload the summary to the mirror."""
    sweep.summary.write()
    say(f"\n{sweep.summary.ranking()}")
    if remote is None:
        return
    try:
        send_sweep(remote, sweep.folder)
    except StoreError as error:
        say(f"The summary could not be uploaded to the mirror. {error}", error=True)


def _arguments_to_continue(launcher: JobLauncher, overrides: list[str], config: DictConfig, folder: Path) -> list[str]:
    """Return the sweep's own arguments, with its folder added if repeating them would choose a new one."""
    if launcher.is_command:
        arguments = sys.argv[1:]
    else:
        arguments = ["-m", *overrides]
    arguments = [argument for argument in arguments if not argument.lstrip("+").startswith("stop_at=")]
    written = as_written(config)
    has_fixed_name = isinstance(written["name"], str | int) and "${now:" not in str(written)
    if not has_fixed_name:
        arguments.append(path_override("hydra.sweep.dir", folder))
    return arguments


class Sweep:
    """Runs one job each time Hydra calls it, which happens in the leader, in a joblib worker or in a Slurm job."""

    def __init__(self, launcher: JobLauncher, folder: Path) -> None:
        self.launcher = launcher
        self.folder = folder
        self.summary = Summary(folder)
        self.leader_pid = os.getpid()
        self.rounds = 0  # how often Hydra has been asked to run jobs
        # Jobs may run on other machines, so they learn of a stop through a file, which holds the signal's number.
        self.halt_file = folder / f".stop-{secrets.token_hex(4)}"

    def __call__(self, config: DictConfig) -> float:
        """Run a job, and return the best value of its monitored metric, which a search optimises."""
        launcher = self.launcher
        in_joblib_worker = os.getppid() == self.leader_pid
        in_slurm_job = not in_joblib_worker and not self._in_leader()
        if in_joblib_worker:
            die_with_parent(self.leader_pid)
        if in_slurm_job:  # A Slurm job has its own cores and its own time limit, and may have several tasks.
            launcher = replace(launcher, rank_info=None, threads=torch.get_num_threads(), launched_at=time.time())
            if external_world_size():
                launcher.rank_info, _store_server = rendezvous(distributed_timeout(config))

        job = launcher.current_job(config)
        if launcher.rank_info is None and self.halt_signal():
            self._skip(job, 128 + self.halt_signal())
        if in_joblib_worker and time.time() > job.deadline:
            self._skip(job, EXIT_PAUSED)

        number = HydraConfig.get().job.num
        name = f"job{self.rounds}-{number}"
        if launcher.is_main:
            _mask_secrets(self.folder / "multirun.yaml")
            say(f"\nJob {number + 1}: {job.folder.name}")
        with catch_stop_signals() as signals, ExitStack() as stack:
            if in_joblib_worker and launcher.processes(config) == 1:
                stack.enter_context(_one_gpu_visible(self.folder))
            outcome = launcher.run_in_children(job, name, lambda: signals.first or self.halt_signal())
        if launcher.is_main:
            self.summary.refresh()

        self._raise_signals_again(signals)
        if in_slurm_job and signal.SIGTERM in signals.received and "SLURM_JOB_ID" in os.environ:
            # Slurm requeues a job that it has preempted. If we returned a result, submitit would take the job as ended.
            os._exit(outcome.code)
        self._raise_unless_finished(outcome, config)
        if outcome.best_metric is None:
            return math.nan
        return outcome.best_metric

    def halt(self, signal_number: int) -> None:
        """Make the running jobs save and stop, and keep further jobs from starting."""
        self.halt_file.write_text(str(int(signal_number)))

    def halt_signal(self) -> int:
        """Return the signal that has halted the sweep, or 0 if none has."""
        if not self.halt_file.exists():
            return 0
        return int(self.halt_file.read_text() or 0)  # The file is empty while it is being written.

    def _in_leader(self) -> bool:
        return os.getpid() == self.leader_pid

    def _raise_signals_again(self, signals: Signals) -> None:
        """Pass the signals of a job that has saved to the leader's handler, or to submitit's, which requeues it."""
        for number in signals.received:
            has_other_handler = callable(signal.getsignal(number)) and number != signal.SIGINT
            if self._in_leader() or has_other_handler:
                signal.raise_signal(number)

    def _raise_unless_finished(self, outcome: Outcome, config: DictConfig) -> None:
        """Tell Hydra that a job has stopped or failed, with an exception that decides whether other jobs start."""
        if outcome.code > 128 or outcome.out_of_time:
            self._raise_stopped(outcome.code)
        if outcome.interrupted and not config.halving.at:  # Hydra would print a round's end as an error.
            raise Paused(outcome.message)
        if not outcome.is_failure:
            return
        if outcome.refuses_edit:  # The jobs that have not begun must not train with that edit either.
            if self._in_leader():
                raise Halted(EXIT_BAD_INPUT)
            self.halt(signal.SIGTERM)
            raise Refused(outcome.message)
        if config.stop_on_failure:
            if self._in_leader():
                raise Halted(EXIT_FAILED)
            self.halt(signal.SIGTERM)
        raise Failure(outcome.message)

    def _skip(self, job: Job, code: int) -> NoReturn:
        """End a job that has not started, and remove the folder that Hydra has made for it."""
        with suppress(OSError):  # The folder is not empty if the job has run before.
            job.folder.rmdir()
        self._raise_stopped(code)

    def _raise_stopped(self, code: int) -> NoReturn:
        if self._in_leader():
            raise Halted(code)
        # In a worker, a SystemExit would make joblib kill the jobs that are still saving.
        if code == EXIT_PAUSED:
            raise Paused("The sweep was stopped.")
        raise Failure("The sweep was stopped.")


@contextmanager
def _one_gpu_visible(sweep_folder: Path) -> Iterator[None]:
    """Show a parallel job only one GPU within the block: the first of those that have the fewest jobs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        gpus = visible.split(",")
    else:
        gpus = [str(index) for index in range(torch.cuda.device_count())]
    with ExitStack() as stack:
        if len(gpus) > 1:
            slot = _lock_first_free_slot(sweep_folder, stack)
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus[slot % len(gpus)]
            stack.callback(os.environ.update, CUDA_VISIBLE_DEVICES=",".join(gpus))
        yield


def _lock_first_free_slot(sweep_folder: Path, stack: ExitStack) -> int:
    """Return the lowest number that no other running job holds, and hold it until `stack` is closed."""
    slot = 0
    while True:
        try:
            stack.enter_context(locked(sweep_folder / f".gpu-{slot}"))
            return slot
        except BlockingIOError:
            slot += 1


def _mask_secrets(multirun_file: Path) -> None:
    """Mask the secrets in the file where Hydra's sweeper stores the config and the overrides. No resume reads it."""
    if not multirun_file.exists():
        return
    text = multirun_file.read_text(encoding="utf-8")
    if masked_by_format(text) != text:
        masked_config = masked_value("", read_record(multirun_file))
        write_text(multirun_file, OmegaConf.to_yaml(masked_config))
