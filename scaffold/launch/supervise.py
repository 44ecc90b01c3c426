"""Running a job's ranks as child processes, and seeing that they all end when one fails.

A child is forked from a parent that has imported torch but never used it. So it starts at once, and whatever
it changes, leaks or crashes goes with it.
"""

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
from typing import Any

from scaffold.distributed.meeting import Seat
from scaffold.runs.job import FAILED, REFUSED, Outcome
from scaffold.signals import Signals, blocked, catching, die_with_parent, unblock

Work = Callable[[Seat | None, Signals], Outcome]
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
GRACE = 5.0  # seconds for the other ranks to end by themselves after one has failed
PATIENCE = 20.0  # seconds to wait for word from other ranks' supervisors, once this one's child has ended


class LostContact(Exception):
    """Another rank's supervisor is gone, so no further job can run."""


def supervise(work: Work, seats: Sequence[Seat | None], stop: Callable[[], int]) -> Outcome:
    """Run `work` in each of this process's seats, passing on the signal that `stop` returns.

    The outcome is that of the whole job, and is the same for the supervisors of all its ranks.
    """
    children = [_Child(work, seat) for seat in seats]
    first = seats[0]
    store = first.store() if first else None
    deadline = None
    try:
        while alive := [child for child in children if child.process.is_alive()]:
            wait([each for child in alive for each in child.handles()], 0.1)
            failed = [child.failed() for child in children]
            if store and deadline is None and (any(failed) or store.check(["failed"])):
                store.set("failed", "")
                deadline = time.monotonic() + GRACE
            for child in alive:
                if deadline is not None and time.monotonic() > deadline:
                    child.kill()
                elif number := stop():
                    child.send(number)
        ends = [child.end() for child in children]
        if store and first and len(seats) < first.size:
            ends = _exchange(store, first, ends[0])
    except (OSError, RuntimeError) as error:  # The store has gone with its node.
        raise LostContact(f"Lost contact with the other ranks: {str(error).splitlines()[0]}") from error
    finally:
        for child in children:
            child.kill()
    return _verdict(ends)


class _Child:
    def __init__(self, work: Work, seat: Seat | None) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_child_main, args=(work, seat, theirs, os.getpid()))
        self.report: tuple[int, Outcome] | None = None
        self.killed = False
        with blocked():  # until the child has handlers of its own
            self.process.start()
        theirs.close()

    def handles(self) -> list[Any]:
        return [self.process.sentinel] if self.pipe.closed else [self.process.sentinel, self.pipe]

    def failed(self) -> bool:
        if not self.pipe.closed and self.pipe.poll():
            with suppress(EOFError), self.pipe:
                self.report = self.pipe.recv()
        return _is_failure(self.report[1]) if self.report else self.process.exitcode is not None

    def send(self, number: int) -> None:
        if sys.platform != "win32" and self.report is None and self.process.is_alive():  # There, it would kill.
            os.kill(self.process.pid, number)

    def kill(self) -> None:
        if self.process.is_alive():
            self.killed = True
            self.process.kill()
        self.process.join()

    def end(self) -> tuple[int, Outcome]:
        """The outcome, after its place in the order of causes: a death comes before any error."""
        self.failed()
        if self.report:
            return self.report
        if self.killed:
            return sys.maxsize, Outcome(FAILED, message="did not end by itself, and was killed")
        code = self.process.exitcode
        cause = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return 0, Outcome(FAILED, message=f"The training process {cause}.")


def _child_main(work: Work, seat: Seat | None, pipe: Any, parent: int) -> None:
    die_with_parent()
    if os.getppid() != parent:
        return
    if seat:
        os.environ.update(RANK=str(seat.rank), WORLD_SIZE=str(seat.size), LOCAL_RANK=str(seat.local_rank))
    with catching(impatient=False) as signals:  # A signal to the group arrives twice: from there, and passed on.
        unblock()
        outcome = work(seat, signals)
        pipe.send((seat.store().add("failures", 1) if seat and _is_failure(outcome) else 1, outcome))


def _exchange(store: Any, seat: Seat, mine: tuple[int, Outcome]) -> list[tuple[int, Outcome]]:
    if _is_failure(mine[1]):
        store.set("failed", "")
    store.set(f"end/{seat.rank}", json.dumps([mine[0], asdict(mine[1])]))
    keys, deadline = [f"end/{rank}" for rank in range(seat.size)], time.monotonic() + PATIENCE
    while not store.check(keys):
        if time.monotonic() > deadline:
            silent = next(rank for rank, key in enumerate(keys) if not store.check([key]))
            raise LostContact(f"Rank {silent} is gone. {mine[1].message}")
        time.sleep(0.02)
    ends = [(order, Outcome(**fields)) for order, fields in map(json.loads, store.multi_get(keys))]
    store.add("read", 1)
    while seat.rank == 0 and store.add("read", 0) < seat.size and time.monotonic() < deadline:
        time.sleep(0.02)  # Rank 0 may be serving the store.
    return ends


def _verdict(ends: list[tuple[int, Outcome]]) -> Outcome:
    failures = sorted((order, rank) for rank, (order, outcome) in enumerate(ends) if _is_failure(outcome))
    if not failures or len(ends) == 1:
        return ends[0][1]
    rank = failures[0][1]
    cause = ends[rank][1]
    if (cause.code == REFUSED and rank == 0) or cause.message == ends[rank - 1][1].message:
        return cause
    stuck = "".join(f"Rank {each} {ends[each][1].message}.\n" for order, each in failures if order == sys.maxsize)
    if cause.code == REFUSED:
        return replace(cause, message=f"Rank {rank}: {cause.message}")
    return replace(cause, message=f"{stuck}Rank {rank} failed first:\n{cause.message}")


def _is_failure(outcome: Outcome) -> bool:
    return outcome.code != 0 and not outcome.interrupted
