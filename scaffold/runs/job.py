"""Carry out a job on one rank: check its config, plan the launch, call the user's `train`, and report the outcome.

A job is one launch of one config. A plain command has one job, and a sweep has one for each of its points.
"""

import bdb
import errno
import logging
import math
import re
import shlex
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from scaffold.base.debugging import debug_if_under_pdb
from scaffold.base.findings import allowing
from scaffold.base.formats import flatten
from scaffold.base.ownership import targets_as_user_code
from scaffold.base.pinning import FileChanged, Pin, pinned
from scaffold.base.secrecy import masked, remember_secrets
from scaffold.base.signals import Signals
from scaffold.base.torch_adapter import preload_compiler
from scaffold.base.unseeded import new_rngs_seeded
from scaffold.building.data import check_batch_fits_processes
from scaffold.building.device import layout_of, set_up_torch
from scaffold.checks.edits import EditRefused
from scaffold.checks.memory import advice_on_memory, is_out_of_memory
from scaffold.checks.trace import is_trace_requested
from scaffold.config.changes import as_stored, describe, differences
from scaffold.config.check import OwnKeys, checked
from scaffold.config.resolve import as_written
from scaffold.config.schema import AUTO
from scaffold.distributed.collectives import all_gather_object, barrier, is_main
from scaffold.distributed.rendezvous import RankInfo, process_group
from scaffold.env import collect_env
from scaffold.errors import Failure, Mistake, NotFinite, comma_list
from scaffold.files import write_text
from scaffold.folder.code import edited_files, hashes_of, load_code
from scaffold.folder.folder import RunFolder, lock_folder
from scaffold.folder.status import Status
from scaffold.mirror.mirror import Mirror, mirror_of
from scaffold.mirror.upload import Upload
from scaffold.records.log import append_to_log, logging_to
from scaffold.records.recorder import Recorder
from scaffold.records.sources import current_hashes
from scaffold.runs.inspection import Inspected
from scaffold.runs.loop import describe_early_end
from scaffold.runs.metric_log import complete_trackers
from scaffold.runs.plan import LaunchPlan, plan_from_records, plan_launch
from scaffold.runs.run import EarlyFailure, Run
from scaffold.runs.stopping import Interrupted, StopSignals

log = logging.getLogger(__name__)
EXIT_FAILED = 1  # exit statuses
EXIT_BAD_INPUT = 2


@dataclass(frozen=True)
class Job:
    """Holds all that a rank needs in order to launch one config."""

    train: Callable[[Run], None]
    config: DictConfig
    own_keys: OwnKeys
    folder: Path
    threads: int  # for each process, unless the config sets `threads`
    origin: Status  # the status fields that the config depends on, such as the import paths
    pin: Pin  # the code to run
    launched_at: float = field(default_factory=time.time)  # `max_minutes` counts from here
    fitting_micro: int | None = None  # what this rank's search for `batch.micro=auto` has found

    @property
    def deadline(self) -> float:
        """Return the `time.time()` at which `max_minutes` is used up."""
        minutes = float(self.config.max_minutes or math.inf)
        return self.launched_at + 60 * minutes


@dataclass
class Outcome:
    """Describes how a job has ended."""

    code: int = 0  # the exit status
    best_metric: float | None = None  # the best value of the monitored metric
    fitting_micro: int | None = None  # the result of a search for `batch.micro=auto`
    message: str = ""
    interrupted: bool = False
    out_of_time: bool = False
    has_begun: bool = False  # for an exit status of 2: whether the run folder has been written to
    refuses_edit: bool = False  # for an exit status of 2: whether the cause is an edit of the code
    overrides_to_try: list[str] = field(default_factory=list)  # overrides that may avoid the failure next time

    @property
    def is_failure(self) -> bool:
        """Return whether the job ended with an error, as opposed to finishing or being asked to stop."""
        return self.code != 0 and not self.interrupted


def execute(job: Job, rank_info: RankInfo | None, signals: Signals) -> Outcome:
    """Run a job as one of its ranks, or alone if `rank_info` is None. An error is returned as an outcome."""
    try:
        with ExitStack() as stack:
            return Outcome(best_metric=_execute(job, rank_info, signals, stack))
    except Interrupted as stop:
        message = f"Stopped after step {stop.summary.step}."
        return Outcome(stop.code, message=message, interrupted=True, out_of_time=stop.out_of_time)
    except Inspected:
        return Outcome()
    except (Mistake, FileChanged) as error:
        return Outcome(EXIT_BAD_INPUT, message=str(error), refuses_edit=isinstance(error, EditRefused))
    except EarlyFailure as error:
        return Outcome(EXIT_BAD_INPUT, message=str(error), has_begun=True)
    except NotFinite as error:
        command = f"scaffold replay {shlex.quote(str(job.folder))} --step {error.step}"
        return Outcome(EXIT_FAILED, message=f"{error} To find the sample and the module, run: {command}")
    except bdb.BdbQuit:
        return Outcome(EXIT_FAILED, message="The debugger has ended the run.")
    except Failure as error:
        return Outcome(EXIT_FAILED, message=str(error))
    except Exception as error:
        if rank_info is None or rank_info.rank == 0:
            debug_if_under_pdb(error)
        if is_out_of_memory(error):
            message, overrides = advice_on_memory(error, job.config)
            return Outcome(EXIT_FAILED, message=message, overrides_to_try=overrides)
        if isinstance(error, OSError) and _is_write_error(error, job.folder):
            return Outcome(EXIT_FAILED, message=f"Could not write in {job.folder}: {error}")
        return Outcome(EXIT_FAILED, message=traceback.format_exc().rstrip())


def _execute(job: Job, rank_info: RankInfo | None, signals: Signals, stack: ExitStack) -> float | None:
    """Run the job, and return the best value of the monitored metric. `stack` is closed when the job ends."""
    rank = 0
    local_rank = 0
    processes = 1
    if rank_info is not None:
        rank = rank_info.rank
        local_rank = rank_info.local_rank
        processes = rank_info.world_size

    stack.enter_context(pinned(job.pin))  # A forked process has inherited the pin, but a spawned one has not.
    open_log_file = stack.enter_context(logging_to(job.folder, rank))
    config = _checked_config(job, processes)
    # `scaffold check` looks at the loss itself, and tries a second process whatever the config says.
    stack.enter_context(allowing([*config.allow, "loss_depends_on_split"] if is_trace_requested() else config.allow))
    preload_compiler()
    layout = layout_of(config)
    device = set_up_torch(config, job.threads, local_rank, processes)
    if rank_info is not None or layout.needs_process_group:
        stack.enter_context(process_group(rank_info, device, config.distributed.timeout))
    _check_ranks_agree(config)

    if is_main():
        stack.enter_context(lock_folder(job.folder))
    plan = plan_launch(RunFolder(job.folder), config, job.own_keys, job.origin, stack)
    if plan.config.batch.micro == AUTO:
        plan.config.batch.micro = min(filter(None, all_gather_object(job.fitting_micro)), default=None)
    mirror = _open_mirror(plan)

    if plan.is_finished:
        _report_finished_run(plan, mirror, job.pin)
        status = plan.status
    else:
        stack.enter_context(targets_as_user_code(as_written(plan.config)))
        stack.enter_context(new_rngs_seeded())
        recorder = Recorder(plan.folder, plan.status, plan.history, job.pin, _describe_nodes(local_rank))
        stack.callback(recorder.close)
        stop_signals = StopSignals(signals, plan.config.checkpoint.minutes, job.deadline)
        run = Run(plan.config, device, stop_signals, recorder, open_log_file, mirror, plan.start_step)
        stack.enter_context(run)
        job.train(run)
        status = run.finish()

    barrier()
    if mirror is not None:
        mirror.check_has_end(plan.folder.status())
    return status.best.get(plan.config.monitor.metric)


def _checked_config(job: Job, processes: int) -> DictConfig:
    """Return a copy of the job's config with each value converted to its type. Raises a Mistake for a bad key."""
    _remember_secrets(job.config)
    config = checked(job.config, job.own_keys, processes)
    check_batch_fits_processes(config, processes)
    return config


def _remember_secrets(config: DictConfig) -> None:
    """Have the config's secrets masked in all later output."""
    remember_secrets(flatten(as_written(config)))


def _check_ranks_agree(config: DictConfig) -> None:
    configs = all_gather_object(as_written(config))
    for rank, rank_config in enumerate(configs):
        changes = differences(configs[0], rank_config)
        if changes:
            raise Mistake(
                f"Ranks 0 and {rank} have different configs: {describe(changes)}. Give every rank the same overrides."
            )


def _open_mirror(plan: LaunchPlan) -> Mirror | None:
    """Return the run's mirror on rank 0, which does all the uploading. Returns None if this rank uploads nothing."""
    if not plan.config.mirror or not is_main():
        return None
    remote = mirror_of(plan.config.mirror, plan.folder.path)
    damaged = range(0) if plan.is_finished else range(plan.start_step + 1, plan.mirrored_step + 1)
    upload = Upload(remote, plan.folder, plan.config.checkpoint.keep, damaged=damaged)
    return Mirror(upload, plan.mirrored_step)


def _report_finished_run(plan: LaunchPlan, mirror: Mirror | None, pin: Pin) -> None:
    """Say that there is nothing to train and whether the code has changed, and complete the trackers and mirror."""
    status = plan.status
    log.info("%s is already finished, at step %d.", plan.folder.path, status.step)
    if status.loop_left_at == status.step:
        log.info("%s", describe_early_end(plan.folder.path, status.step, status.steps))
    recorded = hashes_of(load_code(plan.folder.path / status.latest_code)) if is_main() else {}
    edited = edited_files(recorded, current_hashes(pin, recorded))
    if edited:
        files = comma_list(edited)
        log.warning("The code has changed since, in %s. For the results of today's code, choose another name.", files)
    if is_main():
        complete_trackers(plan.config, plan.folder.path, status)
    if mirror is not None:
        mirror.upload.claim(plan.folder.status())
        mirror.send_now()


def _describe_nodes(local_rank: int) -> str:
    """Return the text of `env.txt`, with one section for each node. Every rank must call this."""
    own_section = None
    if local_rank == 0:
        own_section = collect_env()
    sections = [section for section in all_gather_object(own_section) if section]
    return "\n\n".join(sections) + "\n"


def _is_write_error(error: OSError, folder: Path) -> bool:
    """Return whether the error means that the disk is full, or that the run folder may not be written."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return True
    is_in_folder = Path(str(error.filename)).is_relative_to(folder)
    return is_in_folder and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)


def record_failure(job: Job, message: str) -> None:
    """Mark a job's run as failed, in its folder and its mirror. Call this once the job's processes have ended.

    Nothing is recorded if the disk is full or the folder holds another run. The console shows the cause in any case.
    """
    _remember_secrets(job.config)
    with suppress(Exception), lock_folder(job.folder), ExitStack() as stack:
        stack.enter_context(allowing(job.config.allow))
        plan = plan_from_records(RunFolder(job.folder), job.config, job.own_keys, job.origin, stack)
        status = Status(step=0, metrics={}, best={}) | plan.status
        is_finished = status.status == "finished"
        if not is_finished:
            error = masked(_last_error_line(message))
            plan.folder.write_status(status.replace(status="failed", error=error))
        if not status.own_launches:  # The job failed before it could record its config.
            write_text(job.folder / "config.yaml", OmegaConf.to_yaml(as_stored(plan.config)))
        append_to_log(job.folder, 0, message)
        if job.config.mirror and status.mirror_token and not is_finished:
            _upload_failure(plan, status.mirror_token)


def _last_error_line(message: str) -> str:
    """Return the last line such as `KeyError: 'x'` in a traceback, or else the last line of the message."""
    error_lines = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", message, re.MULTILINE)
    if error_lines:
        return error_lines[-1]
    return message.splitlines()[-1]


def _upload_failure(plan: LaunchPlan, mirror_token: str) -> None:
    """Upload the failed status, unless a newer launch has taken the mirror over."""
    remote = mirror_of(plan.config.mirror, plan.folder.path)
    upload = Upload(remote, plan.folder, plan.config.checkpoint.keep, mirror_token)
    remote.hurry()
    if upload.is_owner():
        Mirror(upload, plan.status.mirrored).send_now()
