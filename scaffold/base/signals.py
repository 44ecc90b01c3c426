"""Signals that ask a run to save and stop, and how its helper processes live through them."""

import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from scaffold.base.imports import in_notebook

# HUP comes when the terminal is closed. USR2 is what submitit has Slurm send before a time limit.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")
STOP_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@dataclass
class Signals:
    """The stop signals received so far."""

    received: list[int] = field(default_factory=list)

    @property
    def first(self) -> int:
        """The number of the first signal, or 0 if there has been none."""
        return self.received[0] if self.received else 0


@contextmanager
def catching(impatient: bool = True, on_signal: Callable[[int], None] = lambda _: None) -> Iterator[Signals]:
    """Note stop signals instead of dying of them. If `impatient`, a second Ctrl-C exits at once."""
    signals = Signals()
    terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def note(number: int, _: object) -> None:
        for descriptor in terminals:
            if not os.isatty(descriptor):  # It has been closed, and any `print` would now fail.
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        if number not in signals.received:
            signals.received.append(number)
            on_signal(number)
        elif impatient and number == signal.SIGINT:
            for child in multiprocessing.active_children():
                child.kill()
            if in_notebook():  # Exiting would cost the user the kernel's variables.
                raise KeyboardInterrupt
            os._exit(128 + number)

    under_nohup = [
        number for number in STOP_SIGNALS if number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
    ]
    previous_handlers = {number: signal.signal(number, note) for number in STOP_SIGNALS if number not in under_nohup}
    try:
        yield signals
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def die_with_parent(parent_pid: int | None = None) -> None:
    """Have Linux kill this process when its parent dies, even of SIGKILL.

    Given the parent's id, this also ends a process whose parent has died already.
    """
    if sys.platform != "linux":
        return
    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGKILL)
    if parent_pid is not None and os.getppid() != parent_pid:
        os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def blocked() -> Iterator[None]:
    """Hold stop signals back. Processes forked in the block keep holding them."""
    if sys.platform != "linux":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def unblock() -> None:
    """In a process forked under `blocked`, let the signals through again."""
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def outlast_signals(_worker: int) -> None:
    """Keep a loader worker alive through a signal to the whole group: the run still needs it, to save."""
    die_with_parent()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
