"""One launch of one config, as each rank carries it out: from checking the config to the outcome."""

import errno
import logging
import math
import re
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from scaffold.base.formats import flatten
from scaffold.base.remote import Remote, is_url
from scaffold.base.secrecy import masked, remember_secrets
from scaffold.base.signals import Signals
from scaffold.base.torch_adapter import preload_compiler
from scaffold.building.data import check_batch_fits_processes
from scaffold.building.device import layout_of, set_up_torch
from scaffold.checkpoint.checkpointer import check_disk_is_shared
from scaffold.checks.memory import advice_on_memory, is_out_of_memory
from scaffold.config.changes import as_stored, describe, differences
from scaffold.config.check import OwnKeys, checked
from scaffold.config.resolve import as_written
from scaffold.distributed.collectives import all_gather_object, barrier, broadcast_object, is_main
from scaffold.distributed.rendezvous import RankInfo, process_group
from scaffold.env import collect_env
from scaffold.errors import Failure, Mistake, comma_list
from scaffold.files import write_text
from scaffold.folder.folder import RunFolder, lock_folder
from scaffold.folder.status import Status
from scaffold.mirror.fetch import Check, fetch_run
from scaffold.mirror.mirror import Mirror, mirror_of
from scaffold.mirror.upload import Upload
from scaffold.records.log import append_to_log, logging_to
from scaffold.records.recorder import Recorder
from scaffold.runs.loop import Interrupted, StopSignals, describe_early_end
from scaffold.runs.plan import ResumePlan
from scaffold.runs.run import Run

log = logging.getLogger(__name__)
EXIT_FAILED = 1  # exit statuses
EXIT_BAD_INPUT = 2


@dataclass
class Job:
    train: Callable[[Run], None]
    config: DictConfig
    own_keys: OwnKeys
    folder: Path
    threads: int  # for each process, unless the config says
    origin: Status  # what the config counts on, such as import paths
    launched_at: float = field(default_factory=time.time)  # `max_minutes` counts from here

    @property
    def deadline(self) -> float:
        return self.launched_at + 60 * float(self.config.max_minutes or math.inf)


@dataclass
class Outcome:
    code: int = 0  # the exit status
    score: float | None = None  # the best value of the monitored metric
    message: str = ""
    interrupted: bool = False
    out_of_time: bool = False
    overrides_to_try: list[str] = field(default_factory=list)  # after a failure that they may cure


def execute(job: Job, rank_info: RankInfo | None, signals: Signals) -> Outcome:
    """Carry out a job, as one of its ranks or, without `rank_info`, alone. Errors come back as outcomes."""
    try:
        with ExitStack() as stack:
            return Outcome(score=_execute(job, rank_info, signals, stack))
    except Interrupted as stop:
        message = f"Stopped after step {stop.summary.step}."
        return Outcome(stop.code, message=message, interrupted=True, out_of_time=stop.out_of_time)
    except Mistake as error:
        return Outcome(EXIT_BAD_INPUT, message=str(error))
    except Failure as error:
        return Outcome(EXIT_FAILED, message=str(error))
    except Exception as error:
        if is_out_of_memory(error):
            message, overrides = advice_on_memory(error, job.config)
            return Outcome(EXIT_FAILED, message=message, overrides_to_try=overrides)
        if isinstance(error, OSError) and _cannot_write(error, job.folder):
            return Outcome(EXIT_FAILED, message=f"Could not write in {job.folder}: {error}")
        return Outcome(EXIT_FAILED, message=traceback.format_exc().rstrip())


def _cannot_write(error: OSError, folder: Path) -> bool:
    is_in_folder = Path(str(error.filename)).is_relative_to(folder)
    is_refused = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS) and is_in_folder
    return is_refused or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def record_failure(job: Job, message: str) -> None:
    """Mark a job's folder as failed once its processes are gone, however they went."""
    folder = RunFolder(job.folder)
    remember_secrets(flatten(as_written(job.config)))
    # The disk may be full, or the folder be another run's. The console has the cause all the same.
    with suppress(Exception), lock_folder(job.folder), ExitStack() as stack:
        plan = ResumePlan.find(folder, job.config, job.own_keys, job.origin, stack)
        status = Status(step=0, metrics={}, best={}) | plan.status
        if status.status != "finished":
            lines = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", message, re.MULTILINE) or message.splitlines()
            folder.write_status(status.replace(status="failed", error=masked(lines[-1])))
        if not status.own_launches:
            write_text(job.folder / "config.yaml", OmegaConf.to_yaml(as_stored(plan.applied_to(job.config))))
        append_to_log(job.folder, 0, message)
        if job.config.mirror and status.mirror_token and status.status != "finished":
            remote = mirror_of(job.config.mirror, job.folder)
            upload = Upload(remote, folder, job.config.checkpoint.keep, status.mirror_token)
            if upload.is_owner():
                Mirror(upload).send_now()


def _execute(job: Job, rank_info: RankInfo | None, signals: Signals, stack: ExitStack) -> float | None:
    """Returns the run's score. What is entered on `stack` lasts until the job ends."""
    rank = rank_info.rank if rank_info else 0
    local_rank = rank_info.local_rank if rank_info else 0
    processes = rank_info.world_size if rank_info else 1
    open_log_file = stack.enter_context(logging_to(job.folder, rank))
    secret_keys = remember_secrets(flatten(as_written(job.config)))
    config = checked(job.config, job.own_keys, processes)
    check_batch_fits_processes(config, processes)
    _warn_of_likely_mistakes(config, secret_keys)
    preload_compiler()
    layout = layout_of(config)
    device = set_up_torch(config, job.threads, local_rank, processes)
    if rank_info or layout.needs_process_group:
        stack.enter_context(process_group(rank_info, device, config.distributed.timeout))
    _check_ranks_agree(config)

    folder = RunFolder(job.folder)
    found = mirror = None
    if is_main():
        stack.enter_context(lock_folder(job.folder))
        find_plan = partial(ResumePlan.find, config=config, own_keys=job.own_keys, origin=job.origin, stack=stack)
        mirror = _fetch_and_mirror(folder, config, find_plan)
        found = find_plan(folder)
    plan: ResumePlan = broadcast_object(found)
    status = plan.status
    if plan.is_finished:
        log.info("%s is already finished, at step %d.", job.folder, status.step)
        if status.loop_left_at == status.step:
            log.info("%s", describe_early_end(job.folder, status.step, status.steps))
        if mirror:
            mirror.upload.claim(folder.status().id)
            mirror.send_now()
        return _score_once_uploaded(status, config, mirror)
    config = plan.applied_to(config)
    if is_main():
        stack.enter_context(plan.parent_copied_into(folder))
    check_disk_is_shared(job.folder, layout)

    env_by_node = filter(None, all_gather_object(collect_env() if local_rank == 0 else None))
    recorder = Recorder(folder, status, plan.history, "\n\n".join(env_by_node) + "\n")
    stack.callback(recorder.close)
    stop_signals = StopSignals(signals, config.checkpoint.minutes, job.deadline)
    run = stack.enter_context(Run(config, device, stop_signals, recorder, open_log_file, mirror))
    job.train(run)
    return _score_once_uploaded(Status(**run.finish()), config, mirror)


def _fetch_and_mirror(folder: RunFolder, config: DictConfig, check: Check) -> Mirror | None:
    """Bring back the run from where `resume=` or `mirror=` has it, if it is further on there."""
    remote = mirror_of(config.mirror, folder.path) if config.mirror else None
    if is_url(config.resume) and (remote is None or remote.url != config.resume.rstrip("/")):
        fetch_run(Remote(config.resume), folder, check)
    if remote is None:
        return None
    fetched_step = fetch_run(remote, folder, check)
    return Mirror(Upload(remote, folder, config.checkpoint.keep), fetched_step)


def _score_once_uploaded(status: Status, config: DictConfig, mirror: Mirror | None) -> float | None:
    """Whoever sees an exit status of 0 may delete the machine, so a run whose end has not arrived has failed."""
    barrier()
    if mirror and mirror.failure:
        raise Failure(f"{mirror.failure} The run is finished on this disk; repeat the command here to upload it.")
    return status.best.get(config.monitor.metric)


def _warn_of_likely_mistakes(config: DictConfig, secret_keys: list[str]) -> None:
    if config.monitor.mode == "min" and re.search(r"(acc|accuracy|auc|auroc|f1)$", config.monitor.metric or ""):
        log.warning("`best` will be the lowest %s; you may want monitor.mode=max.", config.monitor.metric)
    if secret_keys:
        log.warning(
            "%s seems to hold a secret, which each config.yaml must store for a resume%s. "
            "To keep it out of the run folder, write ${oc.env:NAME} in its place.",
            comma_list(secret_keys),
            ", and which is uploaded to the mirror with it" if config.mirror else "",
        )


def _check_ranks_agree(config: DictConfig) -> None:
    configs = all_gather_object(as_written(config))
    for rank, rank_config in enumerate(configs):
        if differing := differences(configs[0], rank_config):
            raise Mistake(f"Ranks 0 and {rank} have different configs: {describe(differing)}.")
