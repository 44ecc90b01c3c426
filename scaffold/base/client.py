"""Keeps the client of a remote service in a helper process, and calls it from there.

In the training process, such a client would do harm. Its event loop or gRPC channel would hang any later fork, as for a
job, a rank or a loader worker. Its retries would draw from the RNG that a step is using. And a request that gets no
answer could not be ended.
"""

import math
import os
import queue
import select
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from scaffold.base import signals
from scaffold.errors import Mistake, one_line

PATIENCE_SECONDS = 20.0  # A launch that is ending waits this long for a service that fails or is silent.
POLL_SECONDS = 0.1
CAN_FORK = sys.platform == "linux"  # Elsewhere no child is forked, so threads of this process serve the calls.

_serving = threading.local()
_helpers: "weakref.WeakSet[_Helper]" = weakref.WeakSet()


class ClientError(Exception):
    """A call has failed. The argument is the cause, in one line."""


class Client:
    """Calls the methods of the object that `make` creates in a helper process, from up to `threads` threads at once.

    The helper starts at the first call, and ends with this object or this process. Arguments and results are pickled.
    """

    def __init__(self, make: Callable[[], Any], threads: int = 1, is_forked: bool = True) -> None:
        self._start_helper = lambda: _Helper(make, threads, is_forked and CAN_FORK)
        self._helper: _Helper | None = None
        self._lock = threading.Lock()
        self._hurried_at = math.inf
        self._unanswered_since = math.inf

    def start(self) -> "_Helper":
        """Start the helper, unless it runs. Calling this before a background thread does makes the fork safer."""
        with self._lock:
            if self._helper is None or not self._helper.is_alive:
                self._helper = self._start_helper()
            return self._helper

    def hurry(self) -> None:
        """From now on, give up once no call has succeeded or made progress for `PATIENCE_SECONDS`."""
        self._hurried_at = min(self._hurried_at, time.monotonic())

    def call(self, method: str, *arguments: Any) -> Any:
        """Return the method's result. Any error but a Mistake becomes a ClientError. A stop signal implies `hurry`."""
        helper = self.start()
        try:
            with helper.connection() as connection:
                connection.send((method, arguments))
                kind, value = self._wait_for_answer(connection)
        except (EOFError, OSError) as error:
            helper.end()  # No request of it may reach the service after a later one.
            raise ClientError(str(error) or "its client has ended") from error
        if kind == "error":
            raise value
        return value

    def _wait_for_answer(self, connection: Connection) -> tuple[str, Any]:
        while True:
            now = time.monotonic()
            self._unanswered_since = min(self._unanswered_since, now)
            if connection.poll(POLL_SECONDS):
                kind, value = connection.recv()
                if kind != "error":
                    self._unanswered_since = math.inf
                if kind != "progress":
                    return kind, value
                continue
            if signals.has_stop_signal():
                self.hurry()
            if now > max(self._unanswered_since, self._hurried_at) + PATIENCE_SECONDS:
                raise TimeoutError(f"it has not answered for {PATIENCE_SECONDS:.0f} seconds")


def report_progress() -> None:
    """In a method that a `Client` has called, show that a long transfer is still getting somewhere."""
    _serving.connection.send(("progress", None))


class _Helper:
    """Serves each of several pipes with a thread, in a forked process or in this one. Closing the pipes ends it."""

    def __init__(self, make: Callable[[], Any], threads: int, is_forked: bool) -> None:
        self.connections, their_ends = zip(*(Pipe() for _ in range(threads)), strict=True)
        self._free: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        for connection in self.connections:
            self._free.put(connection)
        self.pids: list[int] = []  # that of the forked process, once there is one
        self.end = weakref.finalize(self, _end_processes, self.pids)
        _helpers.add(self)
        if is_forked:
            self.pids.append(_fork_to_serve(make, their_ends))
        else:
            _start_serving(make, their_ends)

    @property
    def is_alive(self) -> bool:
        return self.end.alive

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        connection = self._free.get()
        try:
            yield connection
        except BaseException:
            connection.close()  # It may still get the answer, which the next call would take for its own.
            raise
        finally:
            self._free.put(connection)


def _fork_to_serve(make: Callable[[], Any], connections: Any) -> int:
    sys.stdout.flush()
    with signals.blocked():  # They stay blocked in the helper, which the last upload after a signal still needs.
        pid = os.fork()
        if pid == 0:
            try:
                _start_serving(make, connections)
                _wait_until_closed(connections[0])
            finally:
                os._exit(0)
    for connection in connections:
        connection.close()
    return pid


def _wait_until_closed(connection: Connection) -> None:
    """Return once the other end is closed, even in the middle of a call. A killed run must not go on uploading."""
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    poller.poll()


def _start_serving(make: Callable[[], Any], connections: Any) -> None:
    made: list[Any] = []
    lock = threading.Lock()

    def answer(method: str, arguments: tuple[Any, ...]) -> tuple[str, Any]:
        try:
            with lock:
                if not made:
                    made.append(make())
            return "result", getattr(made[0], method)(*arguments)
        except Mistake as error:
            return "error", error
        except Exception as error:  # Each client has its own error classes, and not all of them can be pickled.
            return "error", ClientError(one_line(error) or repr(error))

    def serve(connection: Connection) -> None:
        _serving.connection = connection
        with connection, suppress(EOFError, OSError):
            while True:
                connection.send(answer(*connection.recv()))

    for connection in connections:
        threading.Thread(target=serve, args=(connection,), name="client", daemon=True).start()


def _end_processes(pids: list[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _forget_helpers() -> None:
    """In a forked child, drop the parent's helpers. They would otherwise live for as long as the child."""
    for helper in _helpers:
        helper.end.detach()
        for connection in helper.connections:
            connection.close()


if CAN_FORK:
    os.register_at_fork(after_in_child=_forget_helpers)
