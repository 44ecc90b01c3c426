"""One launch of one config, as each rank carries it out: from checking the config to the outcome."""

import errno
import logging
import math
import re
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from logging.handlers import MemoryHandler
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from scaffold.checkpoint.checkpointer import check_disk_is_shared
from scaffold.config.changes import as_stored, describe, differences
from scaffold.config.check import OwnKeys, checked
from scaffold.config.resolve import as_written
from scaffold.distributed.collectives import all_gather_object, broadcast_object, is_main
from scaffold.distributed.rendezvous import RankInfo, process_group
from scaffold.env import collect_env
from scaffold.errors import Failure, Mistake, listed
from scaffold.files import write_text
from scaffold.folder.folder import RunFolder, lock_folder
from scaffold.folder.status import Status
from scaffold.formats import flatten
from scaffold.runs.build import check_batches_can_be_dealt, layout_of, set_up_torch
from scaffold.runs.loop import Interrupted, StopSignals, describe_early_end
from scaffold.runs.memory import advice_on_memory, is_out_of_memory
from scaffold.runs.recorder import Recorder
from scaffold.runs.resume import ResumePlan
from scaffold.runs.run import Run
from scaffold.secrecy import masked, remember_secrets
from scaffold.signals import Signals
from scaffold.torch_adapter import preload_compiler
from scaffold.writers.console import say

log = logging.getLogger(__name__)
FAILED = 1  # exit statuses
REFUSED = 2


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
        return Outcome(REFUSED, message=str(error))
    except Failure as error:
        return Outcome(FAILED, message=str(error))
    except Exception as error:
        if is_out_of_memory(error):
            message, overrides = advice_on_memory(error, job.config)
            return Outcome(FAILED, message=message, overrides_to_try=overrides)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return Outcome(FAILED, message=f"Could not write in {job.folder}: {error}")
        return Outcome(FAILED, message=traceback.format_exc().rstrip())


def record_failure(job: Job, message: str) -> None:
    """Mark a job's folder as failed once its processes are gone, however they went."""
    folder = RunFolder(job.folder)
    remember_secrets(flatten(as_written(job.config)))
    # The disk may be full, or the folder be another run's. The console has the cause all the same.
    with suppress(Exception), lock_folder(job.folder):
        plan = ResumePlan.find(folder, job.config, job.own_keys, job.origin)
        status = Status(step=0, metrics={}, best={}) | plan.status
        if status.status != "finished":
            lines = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", message, re.MULTILINE) or message.splitlines()
            folder.write_status(status.replace(status="failed", error=masked(lines[-1])))
        if not status.own_launches:
            write_text(job.folder / "config.yaml", OmegaConf.to_yaml(as_stored(plan.applied_to(job.config))))
        append_to_log(job.folder, 0, message)


def _execute(job: Job, rank_info: RankInfo | None, signals: Signals, stack: ExitStack) -> float | None:
    """Returns the run's score. What is entered on `stack` lasts until the job ends."""
    rank = rank_info.rank if rank_info else 0
    local_rank = rank_info.local_rank if rank_info else 0
    processes = rank_info.world_size if rank_info else 1
    open_log_file = stack.enter_context(logging_to(job.folder, rank))
    secret_keys = remember_secrets(flatten(as_written(job.config)))
    config = checked(job.config, job.own_keys, processes)
    check_batches_can_be_dealt(config, processes)
    _warn_of_likely_mistakes(config, secret_keys)
    preload_compiler()
    layout = layout_of(config)
    device = set_up_torch(config, job.threads, local_rank, processes)
    if rank_info or layout.needs_process_group:
        stack.enter_context(process_group(rank_info, device, config.distributed.timeout))
    _check_ranks_agree(config)

    folder = RunFolder(job.folder)
    found = None
    if is_main():
        stack.enter_context(lock_folder(job.folder))
        found = ResumePlan.find(folder, config, job.own_keys, job.origin)
    plan: ResumePlan = broadcast_object(found)
    status = plan.status
    if plan.is_finished:
        log.info("%s is already finished, at step %d.", job.folder, status.step)
        if status.loop_left_at == status.step:
            log.info("%s", describe_early_end(job.folder, status.step, status.steps))
        return status.best.get(config.monitor.metric)
    config = plan.applied_to(config)
    if is_main():
        stack.enter_context(plan.parent_copied_into(folder))
    check_disk_is_shared(job.folder, layout)

    env_by_node = filter(None, all_gather_object(collect_env() if local_rank == 0 else None))
    recorder = Recorder(folder, status, plan.history, "\n\n".join(env_by_node) + "\n")
    stack.callback(recorder.close)
    stop_signals = StopSignals(signals, config.checkpoint.minutes, job.deadline)
    run = stack.enter_context(Run(config, device, stop_signals, recorder, open_log_file))
    job.train(run)
    return Status(**run.finish()).best.get(config.monitor.metric)


def _warn_of_likely_mistakes(config: DictConfig, secret_keys: list[str]) -> None:
    if config.monitor.mode == "min" and re.search(r"(acc|accuracy|auc|auroc|f1)$", config.monitor.metric or ""):
        log.warning("`best` will be the lowest %s; you may want monitor.mode=max.", config.monitor.metric)
    if secret_keys:
        log.warning(
            "%s seems to hold a secret, which each config.yaml must store for a resume. "
            "To keep it out of the run folder, write ${oc.env:NAME} in its place.",
            listed(secret_keys),
        )


def _check_ranks_agree(config: DictConfig) -> None:
    configs = all_gather_object(as_written(config))
    for rank, rank_config in enumerate(configs):
        if differing := differences(configs[0], rank_config):
            raise Mistake(f"Ranks 0 and {rank} have different configs: {describe(differing)}.")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        say(f"{'Warning: ' if is_warning else ''}{self.format(record)}", error=is_warning)


class _MaskingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))


def append_to_log(folder: Path, rank: int, message: str) -> None:
    with log_path(folder, rank).open("a", encoding="utf-8", errors="replace") as file:
        file.write(masked(message) + "\n")


def log_path(folder: Path, rank: int = 0) -> Path:
    return folder / (f"train.rank{rank}.log" if rank else "train.log")


@contextmanager
def logging_to(folder: Path, rank: int) -> Iterator[Callable[[], None]]:
    """Yield a function that opens the log file. Lines are held until then, so that a mistake leaves no folder."""
    file = logging.FileHandler(log_path(folder, rank), encoding="utf-8", errors="replace", delay=True)
    file.setFormatter(_MaskingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    held_lines = MemoryHandler(capacity=1)
    handlers = [held_lines, _ConsoleHandler(logging.INFO)] if rank == 0 else [held_lines]

    def open_file() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        held_lines.setTarget(file)
        held_lines.flush()

    root = logging.getLogger()
    previous_level = root.level
    root.setLevel(logging.WARNING if rank else min(previous_level, logging.INFO))
    root.handlers += handlers
    logging.getLogger("scaffold").setLevel(logging.WARNING if rank else logging.DEBUG)  # DEBUG reaches only the file.
    logging.getLogger("hydra.utils").disabled = True  # It logs each import error that it also raises.
    logging.captureWarnings(True)
    try:
        yield open_file
    finally:
        logging.captureWarnings(False)
        root.setLevel(previous_level)
        for handler in (*handlers, file):
            root.removeHandler(handler)
            handler.close()
