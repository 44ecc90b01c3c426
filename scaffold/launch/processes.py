"""Running a job's ranks as child processes, and seeing that they all end when one fails.

A child is forked from a parent that has imported torch but never used it. So it starts at once, and whatever
it changes, leaks or crashes goes with it. Under torchrun or srun, each rank has a supervisor of its own, and
the supervisors talk through the ranks' key-value store.
"""

import ctypes
import functools
import json
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import imageio.v3 as imageio
import numpy as np
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

from scaffold.base.signals import Signals, blocked, catching, die_with_parent, unblock
from scaffold.base.torch_adapter import fork_breaks_cuda, preload_compiler
from scaffold.building.stored import add_import_paths
from scaffold.config.check import OwnKeys
from scaffold.config.resolve import convert
from scaffold.config.schema import KEYS
from scaffold.distributed.rendezvous import RankInfo, local_ranks
from scaffold.env import packages
from scaffold.folder.status import Status
from scaffold.launch.compose import path_override
from scaffold.records.log import append_to_log
from scaffold.runs.job import EXIT_BAD_INPUT, EXIT_FAILED, Job, Outcome, execute, record_failure
from scaffold.runs.run import Run
from scaffold.writers.console import say

# Without this, a `torch.cuda.is_available()` in a user's module would touch CUDA, and children could not be forked.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

Work = Callable[[RankInfo | None, Signals], Outcome]
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
GRACE_SECONDS = 5.0  # for the other ranks to end by themselves after one has failed
EXCHANGE_SECONDS = 20.0  # to wait for word from the other supervisors, once this one's child has ended

# One rank's failure makes the others fail too, so failures are ordered, and the first is reported as the cause.
# Errors count from 1, in the order in which they were raised.
DIED = 0
KILLED_BY_SUPERVISOR = sys.maxsize
OMP_PAUSE_SOFT = 1


class LostContact(Exception):
    """Another rank's supervisor is gone, so no further job can run."""


class _Ending(NamedTuple):
    order: int
    outcome: Outcome


def supervise(work: Work, ranks: Sequence[RankInfo | None], stop_signal: Callable[[], int]) -> Outcome:
    """Run `work` in a child for each of these ranks, passing on the signal that `stop_signal` returns.

    The outcome is that of the whole job, and is the same for the supervisors of all its ranks.
    """
    start_method = "spawn" if START_METHOD == "spawn" or fork_breaks_cuda() else "fork"
    children = [_Child(work, rank_info, start_method) for rank_info in ranks]
    first_rank = ranks[0]
    store = first_rank.store() if first_rank else None
    try:
        _watch(children, store, stop_signal)
        endings = [child.ending() for child in children]
        if first_rank and len(ranks) < first_rank.world_size:
            endings = _exchange_endings(store, first_rank, endings[0])
    except (OSError, RuntimeError) as error:  # The store has gone with its node.
        raise LostContact(f"Lost contact with the other ranks: {str(error).splitlines()[0]}") from error
    finally:
        for child in children:
            child.kill()
    return _job_outcome(endings)


class _Child:
    def __init__(self, work: Work, rank_info: RankInfo | None, start_method: str) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.pipe, sending_end = context.Pipe(duplex=False)
        self.process = context.Process(target=_child_main, args=(work, rank_info, sending_end, os.getpid()))
        self.reported: _Ending | None = None
        self.was_killed = False
        with blocked():  # until the child has handlers of its own
            self.process.start()
        sending_end.close()

    def handles(self) -> list[Any]:
        return [self.process.sentinel] if self.pipe.closed else [self.process.sentinel, self.pipe]

    def receive_report(self) -> None:
        if not self.pipe.closed and self.pipe.poll():
            with suppress(EOFError), self.pipe:
                self.reported = self.pipe.recv()

    def has_failed(self) -> bool:
        has_ended = self.process.exitcode is not None  # asked first: a child reports before it ends
        self.receive_report()
        return _is_failure(self.reported.outcome) if self.reported else has_ended

    def send(self, signal_number: int) -> None:
        if sys.platform == "win32":  # There, any signal would kill it.
            return
        if self.reported is None and self.process.is_alive():
            os.kill(self.process.pid, signal_number)

    def kill(self) -> None:
        if self.process.is_alive():
            self.was_killed = True
            self.process.kill()
        self.process.join()

    def ending(self) -> _Ending:
        self.receive_report()
        if self.reported:
            return self.reported
        if self.was_killed:
            return _Ending(KILLED_BY_SUPERVISOR, Outcome(EXIT_FAILED, message="did not end by itself, and was killed"))
        code = self.process.exitcode
        cause = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return _Ending(DIED, Outcome(EXIT_FAILED, message=f"The training process {cause}."))


def _child_main(work: Work, rank_info: RankInfo | None, pipe: Any, parent_pid: int) -> None:
    die_with_parent(parent_pid)
    if rank_info:
        os.environ["RANK"] = str(rank_info.rank)
        os.environ["WORLD_SIZE"] = str(rank_info.world_size)
        os.environ["LOCAL_RANK"] = str(rank_info.local_rank)
    # A Ctrl-C arrives twice, from the terminal and from the supervisor, so a second one must not end the child.
    with catching(impatient=False) as signals:
        unblock()
        outcome = work(rank_info, signals)
        order = rank_info.store().add("failures", 1) if rank_info and _is_failure(outcome) else 1
        pipe.send(_Ending(order, outcome))


def _watch(children: list[_Child], store: Any, stop_signal: Callable[[], int]) -> None:
    """Return when all children have ended. Those still alive a while after any rank's failure are killed."""
    deadline = None
    while alive := [child for child in children if child.process.is_alive()]:
        wait([handle for child in alive for handle in child.handles()], timeout=0.1)
        failed = [child for child in children if child.has_failed()]
        if store and deadline is None and (failed or store.check(["failed"])):
            store.set("failed", "")
            deadline = time.monotonic() + GRACE_SECONDS
        for child in alive:
            if deadline is not None and time.monotonic() > deadline:
                child.kill()
            elif signal_number := stop_signal():
                child.send(signal_number)


def _exchange_endings(store: Any, rank_info: RankInfo, own: _Ending) -> list[_Ending]:
    if _is_failure(own.outcome):
        store.set("failed", "")
    store.set(f"end/{rank_info.rank}", json.dumps([own.order, asdict(own.outcome)]))
    keys = [f"end/{rank}" for rank in range(rank_info.world_size)]
    deadline = time.monotonic() + EXCHANGE_SECONDS
    while not store.check(keys):
        if time.monotonic() > deadline:
            silent_rank = next(rank for rank, key in enumerate(keys) if not store.check([key]))
            raise LostContact(f"Rank {silent_rank} is gone. {own.outcome.message}")
        time.sleep(0.02)
    endings = [_Ending(order, Outcome(**fields)) for order, fields in map(json.loads, store.multi_get(keys))]
    store.add("read", 1)
    if rank_info.rank == 0:  # It may be serving the store, so it stays until the others have read it too.
        while store.add("read", 0) < rank_info.world_size and time.monotonic() < deadline:
            time.sleep(0.02)
    return endings


def _job_outcome(endings: list[_Ending]) -> Outcome:
    """Rank 0's outcome or, if any rank failed, the first failure, with its rank named unless all share it."""
    failed_ranks = [rank for rank, ending in enumerate(endings) if _is_failure(ending.outcome)]
    if not failed_ranks or len(endings) == 1:
        return endings[0].outcome
    first_rank = min(failed_ranks, key=lambda rank: endings[rank].order)
    cause = endings[first_rank].outcome
    is_shared = cause.message == endings[first_rank - 1].outcome.message
    if is_shared or (cause.code == EXIT_BAD_INPUT and first_rank == 0):
        return cause
    if cause.code == EXIT_BAD_INPUT:
        return replace(cause, message=f"Rank {first_rank}: {cause.message}")
    stuck_ranks = [rank for rank in failed_ranks if endings[rank].order == KILLED_BY_SUPERVISOR]
    lines = [f"Rank {rank} {endings[rank].outcome.message}." for rank in stuck_ranks]
    return replace(cause, message="\n".join([*lines, f"Rank {first_rank} failed first:", cause.message]))


def _is_failure(outcome: Outcome) -> bool:
    return outcome.code != 0 and not outcome.interrupted


@dataclass
class JobLauncher:
    """Runs the jobs of one launch: in this process, as its child, or as several children that it starts."""

    train: Callable[[Run], None]
    own_keys: OwnKeys
    import_paths: list[str]
    rank_info: RankInfo | None  # of this process, if torchrun or srun started it
    is_command: bool  # as opposed to a call with a list of overrides
    threads: int = field(default_factory=torch.get_num_threads)
    launched_at: float = field(default_factory=time.time)

    @property
    def is_main(self) -> bool:
        return self.rank_info is None or self.rank_info.rank == 0

    def processes(self, config: DictConfig) -> int:
        return self.rank_info.world_size if self.rank_info else _distributed_key(config, "nproc")

    def current_job(self, config: DictConfig) -> Job:
        runtime = HydraConfig.get().runtime
        origin = Status(import_paths=self.import_paths, cwd=runtime.cwd, chdir=bool(HydraConfig.get().job.chdir))
        choices = {group: option for group, option in runtime.choices.items() if not group.startswith("hydra/")}
        if choices:
            origin = origin.replace(choices=choices)
        threads = self.threads if self.rank_info else max(self.threads // self.processes(config), 1)
        return Job(self.train, config, self.own_keys, Path(runtime.output_dir), threads, origin, self.launched_at)

    def run(self, job: Job, signals: Signals) -> Outcome:
        """Run a launch's only job. A single process is this one, where a debugger can reach it."""
        if self.rank_info is None and self.processes(job.config) == 1:
            return self._report(job, execute(job, None, signals))
        return self.run_in_children(job, "job", stop_signal=lambda: signals.first)

    def run_in_children(self, job: Job, name: str, stop_signal: Callable[[], int]) -> Outcome:
        """Run a job in child processes, and send them the signal that `stop_signal` returns, once it returns one."""
        prepare_to_fork()
        ranks: list[Any] = [self.rank_info.for_job(name) if self.rank_info else None]
        if self.rank_info is None and self.processes(job.config) > 1:
            ranks, _store_server = local_ranks(self.processes(job.config), distributed_timeout(job.config))
        work = functools.partial(_execute_in_child, job, HydraConfig.instance().cfg)
        try:
            return self._report(job, supervise(work, ranks, stop_signal))
        except LostContact as error:
            self._report(job, Outcome(EXIT_FAILED, message=str(error)))
            if not self.is_main:  # Rank 0 may be the one that is gone.
                say(str(error), error=True)
            raise SystemExit(EXIT_FAILED) from None

    def say_how_to_continue(self, *arguments: str) -> None:
        program = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        where = f" (under the same launcher, as {self.rank_info.world_size} processes)" if self.rank_info else ""
        if self.is_main and self.is_command:
            say(f"To continue{where}: {shlex.join([*program, *arguments])}", error=True)
        elif self.is_main:
            say(f"To continue, launch with the overrides {list(arguments)}", error=True)

    def _report(self, job: Job, outcome: Outcome) -> Outcome:
        if self.is_main and outcome.code == EXIT_FAILED:
            record_failure(job, outcome.message)
        if self.is_main and outcome.message:
            say(outcome.message, error=True)
        if outcome.overrides_to_try:
            self.say_how_to_continue(*overrides_to_resume(job), *outcome.overrides_to_try)
        return outcome


def overrides_to_resume(job: Job) -> list[str]:
    """With its mirror among them, they work on another machine too."""
    mirror = mirror_key(job.config)
    return [path_override("resume", job.folder), *([path_override("mirror", mirror)] if mirror else [])]


def prepare_to_fork() -> None:
    """Do once here what every child would otherwise spend seconds on."""
    preload_compiler()
    imageio.imwrite("<bytes>", np.zeros((1, 1), np.uint8), extension=".png")  # This loads all of Pillow's formats.
    packages()
    sys.stdout.flush()
    # If torch has computed in this process, as in a notebook, a fork would wait for OpenMP threads that it lacks.
    if sys.platform == "linux" and (end_threads := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        end_threads(OMP_PAUSE_SOFT)


def distributed_timeout(config: DictConfig) -> float:
    """`distributed.timeout`, which the launcher needs before the config has been checked."""
    return _distributed_key(config, "timeout")


def mirror_key(config: DictConfig) -> str | None:
    """`mirror`, likewise. A mistake in it is left for the check to name."""
    mirror = OmegaConf.select(config, "mirror", throw_on_resolution_failure=False)
    return mirror if isinstance(mirror, str) else None


def _distributed_key(config: DictConfig, name: str) -> Any:
    convert(config, f"distributed.{name}", KEYS[f"distributed.{name}"].type)
    return config.distributed[name]


def _execute_in_child(job: Job, hydra_config: Any, rank_info: RankInfo | None, signals: Signals) -> Outcome:
    add_import_paths(job.origin.import_paths)
    if not HydraConfig.initialized():  # A child that was spawned, rather than forked, has inherited nothing.
        setup_globals()
        HydraConfig.instance().set_config(hydra_config)
    outcome = execute(job, rank_info, signals)
    if rank_info and rank_info.rank > 0 and outcome.code == EXIT_FAILED:
        with suppress(OSError):
            append_to_log(job.folder, rank_info.rank, outcome.message)
    return outcome


def gpus_to_ask_for(device: str, partition: str | None, tasks: int, processes: int) -> int | None:
    """The GPUs of each node: one for each rank. With `device=auto`, that is only if the partition has any."""
    wants_gpus = _partition_has_gpus(partition) if device == "auto" else device.startswith("cuda")
    return max(tasks, processes) if wants_gpus else None


def _partition_has_gpus(partition: str | None) -> bool:
    """A login node seldom has a GPU itself, so Slurm is asked. It marks the default partition with a star."""
    with suppress(OSError):
        listing = subprocess.run(["sinfo", "--noheader", "--format=%P %G"], capture_output=True, text=True).stdout
        for name, resources in (line.split(maxsplit=1) for line in listing.splitlines()):
            is_chosen = name.rstrip("*") in partition.split(",") if partition else name.endswith("*")
            if is_chosen and "gpu" in resources:
                return True
    return False
