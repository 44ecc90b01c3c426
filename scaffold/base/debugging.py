"""Helps a person who debugs a run: with pdb, in a child process, or by asking where it is stuck."""

import faulthandler
import inspect
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

# A process that has not asked for this signal ignores it, so it is safe to send to any child.
SHOW_STACK = getattr(signal, "SIGURG", None)
SECONDS_TO_SHOW = 0.1


def is_under_pdb() -> bool:
    """Return whether `python -m pdb` has started this script, or that of the process that it was forked from."""
    callers = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == "bdb" for frame, _ in callers)


def debug_if_under_pdb(error: BaseException) -> None:
    """Stop where an error was raised. pdb would not by itself, since a launch catches the error to record it."""
    if is_under_pdb():
        import pdb

        traceback.print_exception(error)
        pdb.post_mortem(error.__traceback__)


@contextmanager
def stdin_for_child() -> Iterator[int | None]:
    """Yield a descriptor that a child forked in the block passes to `reopen_stdin`. multiprocessing closes its own."""
    try:
        descriptor = os.dup(0)
    except OSError:  # This process has no standard input either.
        yield None
        return
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def reopen_stdin(descriptor: int) -> None:
    """Give a forked child its parent's standard input, which `breakpoint()` reads."""
    sys.stdin.close()
    os.dup2(descriptor, 0)
    os.close(descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115


def show_stack_on_request() -> None:
    """Let `show_stacks` in the parent reach this process and its forks, even while they wait inside a C function."""
    if SHOW_STACK is not None:
        faulthandler.register(SHOW_STACK, file=2, all_threads=False)


def show_stacks(frame: FrameType | None) -> None:
    """Print where this process was when a signal came, and where each of its children is."""
    stack = "".join(traceback.format_stack(frame))
    os.write(2, f"\nInterrupted a second time, without saving, here:\n{stack}".encode(errors="replace"))
    if SHOW_STACK is None:
        return
    for child in multiprocessing.active_children():
        with suppress(OSError):
            os.write(2, f"\nThe child process {child.pid} is here:\n".encode())
            os.kill(child.pid or 0, SHOW_STACK)
            time.sleep(SECONDS_TO_SHOW)  # This also keeps the children's lines apart.
