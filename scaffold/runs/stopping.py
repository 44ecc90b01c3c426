"""When a run should stop or save because of a signal or the clock, agreed between the ranks."""

import math
import time

from scaffold.base.signals import Signals
from scaffold.distributed.collectives import all_reduce_max, world_size
from scaffold.folder.status import Status

EXIT_PAUSED = 75  # the exit status after `stop_at` or `max_minutes`. It is EX_TEMPFAIL, "try again later".
# A poll is a collective call, so with several ranks it is made only about once in `POLL_SECONDS`, and at least once
# in `MAX_POLL_STEPS` steps.
POLL_SECONDS = 0.25
MAX_POLL_STEPS = 32


class Interrupted(BaseException):
    """Raised to leave the user's loop once a stop has been saved. `except Exception` in that loop does not catch it."""

    def __init__(self, code: int, summary: Status, out_of_time: bool) -> None:
        self.code = code  # the exit status
        self.summary = summary
        self.out_of_time = out_of_time


class StopSignals:
    """Makes all ranks agree on a stop signal that any of them has received, and on the two time limits.

    A poll sets `agreed_signal`, `out_of_time` for `max_minutes`, and `save_due` for `checkpoint.minutes`.
    """

    def __init__(self, signals: Signals, save_minutes: float | None, deadline: float = math.inf) -> None:
        self.signals = signals
        self.deadline = deadline  # by `time.time`
        self.agreed_signal = 0
        self.out_of_time = False
        self.save_due = False
        self._save_seconds = 60 * (save_minutes or math.inf)
        self._saved_at = time.monotonic()
        self._polled_at = time.monotonic()
        self._is_alone = world_size() == 1
        self._steps_between_polls = 1
        self._steps_until_poll = 1

    @property
    def received(self) -> bool:
        """Whether this process knows of a stop signal. The other ranks may not know yet."""
        return bool(self.agreed_signal or self.signals.first)

    def poll_if_due(self) -> None:
        """Call this on every rank before each step. A single process reacts at once, without waiting for a poll."""
        self._steps_until_poll -= 1
        if self._steps_until_poll == 0 or (self._is_alone and self._has_signal_or_timeout()):
            self.poll()

    def poll(self) -> None:
        """Agree on the signal and the time limits. Every rank must call it."""
        now = time.monotonic()
        self.agreed_signal, out_of_time, save_due, is_late = all_reduce_max(
            self.signals.first,
            time.time() > self.deadline,
            now - self._saved_at > self._save_seconds,
            now - self._polled_at > POLL_SECONDS,
        )
        self.out_of_time = bool(out_of_time)
        self.save_due = bool(save_due)
        self._polled_at = now
        # The ranks' clocks differ, so the next poll is scheduled in steps, based on what they have just agreed on.
        if is_late:
            self._steps_between_polls = max(self._steps_between_polls // 2, 1)
        else:
            self._steps_between_polls = min(self._steps_between_polls * 2, MAX_POLL_STEPS)
        self._steps_until_poll = self._steps_between_polls

    def restart_save_clock(self) -> None:
        """Start counting `checkpoint.minutes` again, after a save."""
        self._saved_at = time.monotonic()
        self.save_due = False

    def _has_signal_or_timeout(self) -> bool:
        is_save_due = time.monotonic() - self._saved_at > self._save_seconds
        return bool(self.signals.received) or is_save_due or time.time() > self.deadline
