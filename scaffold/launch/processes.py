"""Run a job's ranks as child processes, and make sure that they all end when one fails.

A child is forked from a parent that has imported torch but never used it. The child therefore starts at once, and
whatever it changes, leaks or crashes ends with it. The parent is called its supervisor. Under torchrun or srun, each
rank has a supervisor of its own, and the supervisors communicate through the ranks' key-value store.
"""

import ctypes
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import imageio.v3 as imageio
import numpy as np
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals

from scaffold.base.debugging import reopen_stdin, stdin_for_child
from scaffold.base.signals import Signals, blocked, catch_stop_signals, die_with_parent, unblock
from scaffold.base.torch_adapter import fork_breaks_cuda, preload_compiler
from scaffold.building.stored import add_import_paths
from scaffold.distributed.rendezvous import RankInfo
from scaffold.env import packages
from scaffold.runs.job import EXIT_BAD_INPUT, EXIT_FAILED, Job, Outcome

# Without this, `torch.cuda.is_available()` in a user's module would initialise CUDA, and children could not be forked.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

Work = Callable[[RankInfo | None, Signals], Outcome]
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
GRACE_SECONDS = 5.0  # how long the other ranks have to end by themselves after one has failed
EXCHANGE_SECONDS = 20.0  # how long a supervisor whose child has ended waits to hear from the other supervisors
POLL_SECONDS = 0.02
OMP_PAUSE_SOFT = 1  # from <omp.h>

# One rank's failure makes the others fail too, so failures are put in order, and the first is reported as the cause.
# Exceptions count from 1, in the order in which they were raised. These two come before and after all of them.
DIED = 0
KILLED_BY_SUPERVISOR = sys.maxsize


class LostContact(Exception):
    """Another rank's supervisor is gone, so no further job can run."""


class _Ending(NamedTuple):
    """Describes how one rank has ended."""

    order: int  # its place among the job's failures
    outcome: Outcome


def prepare_to_fork() -> None:
    """Do once in this process what would otherwise cost every child seconds, and make the process safe to fork."""
    preload_compiler()
    imageio.imwrite("<bytes>", np.zeros((1, 1), np.uint8), extension=".png")  # This loads all of Pillow's formats.
    packages()  # The result is cached.
    sys.stdout.flush()
    if sys.platform == "linux":
        # If torch has computed in this process, as in a notebook, a child would wait for OpenMP threads that it lacks.
        end_openmp_threads = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
        if end_openmp_threads is not None:
            end_openmp_threads(OMP_PAUSE_SOFT)


def set_up_child(job: Job, hydra_config: Any) -> None:
    """Give a job's child its import paths and Hydra's state. A spawned child, unlike a forked one, inherits neither."""
    add_import_paths(job.origin.import_paths)
    if not HydraConfig.initialized():
        setup_globals()
        HydraConfig.instance().set_config(hydra_config)


def supervise(work: Work, ranks: Sequence[RankInfo | None], stop_signal: Callable[[], int]) -> Outcome:
    """Run `work` in one child for each of `ranks`, and wait for them. `[None]` runs one child that is not a rank.

    Once `stop_signal` returns a signal's number instead of 0, that signal is sent to the children. The outcome is that
    of the whole job, and is the same for the supervisors of all its ranks.
    """
    start_method = START_METHOD
    if start_method == "fork" and fork_breaks_cuda():
        start_method = "spawn"
    children = [_Child(work, rank_info, start_method) for rank_info in ranks]
    first_rank = ranks[0]
    store = None
    if first_rank is not None:
        store = first_rank.store()
    try:
        _wait_for_children(children, store, stop_signal)
        endings = [child.ending() for child in children]
        if first_rank is not None and len(ranks) < first_rank.world_size:  # The other ranks have other supervisors.
            endings = _exchange_endings(store, first_rank, endings[0])
    except (OSError, RuntimeError) as error:  # The node that served the store is gone.
        reason = str(error).splitlines()[0]
        raise LostContact(f"Lost contact with the other ranks: {reason}") from error
    finally:
        for child in children:
            child.kill()
    return _job_outcome(endings)


class _Child:
    """Starts one child process, and receives the report that the child sends before it exits."""

    def __init__(self, work: Work, rank_info: RankInfo | None, start_method: str) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.pipe, sending_end = context.Pipe(duplex=False)
        self.report: _Ending | None = None
        self.was_killed = False
        # A stop signal must wait until the child has installed its own handlers.
        with blocked(), stdin_for_child() as stdin:
            if start_method != "fork" or (rank_info is not None and rank_info.rank > 0):
                stdin = None
            arguments = work, rank_info, sending_end, os.getpid(), stdin
            self.process = context.Process(target=_child_main, args=arguments)
            self.process.start()
        sending_end.close()

    def handles(self) -> list[Any]:
        """Return the objects that become ready when the child reports or exits."""
        if self.pipe.closed:
            return [self.process.sentinel]
        return [self.process.sentinel, self.pipe]

    def receive_report(self) -> None:
        """Read the child's report if it has arrived, without waiting."""
        if self.pipe.closed or not self.pipe.poll():
            return
        with self.pipe, suppress(EOFError):  # The child may have died without reporting.
            self.report = self.pipe.recv()

    def has_failed(self) -> bool:
        """Return whether the child has reported a failure, or has exited without a report."""
        has_exited = self.process.exitcode is not None  # This is read first, because a child reports before it exits.
        self.receive_report()
        if self.report is not None:
            return self.report.outcome.is_failure
        return has_exited

    def send(self, signal_number: int) -> None:
        """Send a signal to the child, unless its work is over."""
        if sys.platform == "win32":  # On Windows, any signal would kill the child.
            return
        if self.report is None and self.process.is_alive():
            os.kill(self.process.pid, signal_number)

    def kill(self) -> None:
        """Kill the child if it is still alive, and wait until it is gone."""
        if self.process.is_alive():
            self.was_killed = True
            self.process.kill()
        self.process.join()

    def ending(self) -> _Ending:
        """Return the report of a child that has exited, or else a failure that says how it died."""
        self.receive_report()
        if self.report is not None:
            return self.report
        if self.was_killed:
            return _Ending(KILLED_BY_SUPERVISOR, Outcome(EXIT_FAILED, message="did not end by itself, and was killed"))
        code = self.process.exitcode
        if code < 0:
            message = f"The training process died of {signal.Signals(-code).name}."
        else:
            message = f"The training process exited with status {code}."
        return _Ending(DIED, Outcome(EXIT_FAILED, message=message))


def _child_main(work: Work, rank_info: RankInfo | None, pipe: Any, parent_pid: int, stdin: int | None) -> None:
    die_with_parent(parent_pid)
    if stdin is not None:
        reopen_stdin(stdin)
    if rank_info is not None:
        os.environ["RANK"] = str(rank_info.rank)
        os.environ["WORLD_SIZE"] = str(rank_info.world_size)
        os.environ["LOCAL_RANK"] = str(rank_info.local_rank)
    # One Ctrl-C arrives twice, from the terminal and from the supervisor, so a second one must not end the child.
    with catch_stop_signals(exit_on_second_ctrl_c=False) as signals:
        unblock()
        outcome = work(rank_info, signals)
        order = 1
        if rank_info is not None and outcome.is_failure:
            order = rank_info.store().add("failures", 1)
        pipe.send(_Ending(order, outcome))


def _wait_for_children(children: list[_Child], store: Any, stop_signal: Callable[[], int]) -> None:
    """Wait until all children have exited. Kill those that are still alive `GRACE_SECONDS` after any rank failed."""
    kill_at = None
    while True:
        alive = [child for child in children if child.process.is_alive()]
        if not alive:
            return
        handles = []
        for child in alive:
            handles += child.handles()
        wait(handles, timeout=0.1)

        failed = [child for child in children if child.has_failed()]  # This also receives every child's report.
        if store is not None and kill_at is None and (failed or store.check(["failed"])):
            store.set("failed", "")
            kill_at = time.monotonic() + GRACE_SECONDS

        is_overdue = kill_at is not None and time.monotonic() > kill_at
        signal_number = stop_signal()
        for child in alive:
            if is_overdue:
                child.kill()
            elif signal_number:
                child.send(signal_number)


def _exchange_endings(store: Any, rank_info: RankInfo, own: _Ending) -> list[_Ending]:
    """Tell the other supervisors how this rank has ended, and return the endings of all ranks."""
    if own.outcome.is_failure:
        store.set("failed", "")
    store.set(f"end/{rank_info.rank}", json.dumps([own.order, asdict(own.outcome)]))

    keys = [f"end/{rank}" for rank in range(rank_info.world_size)]
    deadline = time.monotonic() + EXCHANGE_SECONDS
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    if not store.check(keys):
        for rank, key in enumerate(keys):
            if not store.check([key]):
                raise LostContact(f"Rank {rank} is gone. {own.outcome.message}")

    endings = []
    for text in store.multi_get(keys):
        order, fields = json.loads(text)
        endings.append(_Ending(order, Outcome(**fields)))

    store.add("read", 1)
    if rank_info.rank == 0:  # Rank 0 may be serving the store, so it stays until the others have read the endings too.
        while store.add("read", 0) < rank_info.world_size and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
    return endings


def _job_outcome(endings: list[_Ending]) -> Outcome:
    """Return rank 0's outcome or, if any rank failed, the first failure. Its rank is named unless others share it."""
    failed_ranks = [rank for rank, ending in enumerate(endings) if ending.outcome.is_failure]
    if not failed_ranks or len(endings) == 1:
        return endings[0].outcome
    first_rank = min(failed_ranks, key=lambda rank: endings[rank].order)
    cause = endings[first_rank].outcome
    neighbour = endings[first_rank - 1].outcome
    if cause.message == neighbour.message:
        return cause
    if cause.code == EXIT_BAD_INPUT:
        if first_rank == 0:
            return cause
        return replace(cause, message=f"Rank {first_rank}: {cause.message}")

    lines = []
    for rank in failed_ranks:
        if endings[rank].order == KILLED_BY_SUPERVISOR:
            lines.append(f"Rank {rank} {endings[rank].outcome.message}.")
    lines.append(f"Rank {first_rank} failed first:")
    lines.append(cause.message)
    return replace(cause, message="\n".join(lines))
