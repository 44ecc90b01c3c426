"""Handle the signals that ask a run to save and stop, in the training process and in its helper processes."""

import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType

from scaffold.base.debugging import show_stack_on_request, show_stacks
from scaffold.base.imports import in_notebook

# SIGHUP comes when the terminal is closed. submitit has Slurm send SIGUSR2 before a time limit.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")
STOP_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>


@dataclass
class Signals:
    """Lists the stop signals that this process has received, each one once."""

    received: list[int] = field(default_factory=list)

    @property
    def first(self) -> int:
        """Return the number of the first signal, or 0 if there has been none."""
        if not self.received:
            return 0
        return self.received[0]


_catching: list[Signals] = []  # one for each `catch_stop_signals` block that is open


def has_stop_signal() -> bool:
    """Return whether an open `catch_stop_signals` block has recorded a signal."""
    return any(signals.received for signals in _catching)


@contextmanager
def catch_stop_signals(
    exit_on_second_ctrl_c: bool = True, on_signal: Callable[[int], None] | None = None
) -> Iterator[Signals]:
    """Record stop signals within the block, instead of letting them end the process.

    `on_signal` is called with a signal's number the first time that signal arrives.
    """
    signals = Signals()
    terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def handle(number: int, frame: FrameType | None) -> None:
        _discard_output_to_closed(terminals)
        if number not in signals.received:
            signals.received.append(number)
            if on_signal is not None:
                on_signal(number)
        elif exit_on_second_ctrl_c and number == signal.SIGINT:
            signal.signal(number, signal.SIG_IGN)  # A held key would otherwise start this over and over.
            show_stacks(frame)
            _exit_without_saving()

    show_stack_on_request()
    previous_handlers = {}
    for number in STOP_SIGNALS:
        is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            previous_handlers[number] = signal.signal(number, handle)
    _catching.append(signals)
    try:
        yield signals
    finally:
        _catching.pop()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _discard_output_to_closed(terminals: list[int]) -> None:
    """Redirect the file descriptors whose terminal has been closed, because any `print` to them would raise."""
    for descriptor in terminals:
        if not os.isatty(descriptor):
            null_device = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_device, descriptor)


def _exit_without_saving() -> None:
    for child in multiprocessing.active_children():
        child.kill()
    if in_notebook():  # Exiting would cost the user the kernel's variables.
        raise KeyboardInterrupt
    os._exit(128 + signal.SIGINT)


def die_with_parent(parent_pid: int | None = None) -> None:
    """Ask Linux to kill this process when its parent dies, even if the parent dies of SIGKILL.

    With `parent_pid`, this process also ends if its parent has died already.
    """
    if sys.platform != "linux":
        return
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if parent_pid is not None and os.getppid() != parent_pid:
        os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def blocked() -> Iterator[None]:
    """Delay stop signals until the block ends. They stay blocked in any process that is forked within the block."""
    if sys.platform != "linux":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def unblock() -> None:
    """Let stop signals through again, in a process that was forked within `blocked()`."""
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def ignore_stop_signals_in_worker(_worker: int) -> None:
    """Make a loader worker ignore stop signals.

    A signal is often sent to the whole process group, and the run still needs its workers until it has saved.
    """
    die_with_parent()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
