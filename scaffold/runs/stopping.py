"""When to stop for a signal, and when to save by the clock: decisions that all ranks must take at the same step."""

import math
import time
from typing import Any

from scaffold.distributed import world_size
from scaffold.distributed.collectives import all_reduce_max
from scaffold.signals import Signals

PAUSED = 75  # The exit status after `stop_at` or `max_minutes`. It is EX_TEMPFAIL, "try again later".

# A poll is a collective, so several ranks poll only after about so many seconds, or at most so many steps.
POLL_SECONDS = 0.25
POLL_STEPS = 32


class Interrupted(BaseException):
    """The run has saved, and leaves the loop. It is no Exception, so that the loop's own handlers let it pass."""

    def __init__(self, code: int, summary: dict[str, Any], out_of_time: bool) -> None:
        self.code = code  # the exit status
        self.summary = summary  # for status.json
        self.out_of_time = out_of_time


class StopSignals:
    """Turns a signal to any rank into `agreed_signal` on all. The same poll agrees on what the clocks say."""

    def __init__(self, signals: Signals, save_minutes: float | None, deadline: float = math.inf) -> None:
        self.signals = signals
        self.deadline = deadline  # by `time.time`
        self.out_of_time = False
        self.agreed_signal = 0
        self.save_due = False
        self._save_seconds = 60 * (save_minutes or math.inf)
        self._saved_at = time.monotonic()
        self._polled_at = time.monotonic()
        self._is_alone = world_size() == 1
        self._steps_between_polls = 1
        self._steps_until_poll = 1

    @property
    def received(self) -> bool:
        """Whether this process knows of a stop signal, which the others may not yet."""
        return bool(self.agreed_signal or self.signals.first)

    def poll_if_due(self) -> None:
        """Every rank calls this before each step. A single process need not wait for a poll to be due."""
        self._steps_until_poll -= 1
        if self._steps_until_poll == 0 or (self._is_alone and self._has_news()):
            self.poll()

    def poll(self) -> None:
        """Agree on the signal and the clock. Every rank must call it."""
        now = time.monotonic()
        self.agreed_signal, out_of_time, save_due, too_seldom = all_reduce_max(
            self.signals.first,
            time.time() > self.deadline,
            now - self._saved_at > self._save_seconds,
            now - self._polled_at > POLL_SECONDS,
        )
        self.out_of_time = bool(out_of_time)
        self.save_due = bool(save_due)
        self._polled_at = now
        # The ranks' clocks differ, so the next poll is counted in steps, from what they have just agreed on.
        if too_seldom:
            self._steps_between_polls = max(self._steps_between_polls // 2, 1)
        else:
            self._steps_between_polls = min(self._steps_between_polls * 2, POLL_STEPS)
        self._steps_until_poll = self._steps_between_polls

    def restart_save_clock(self) -> None:
        """Count `checkpoint.minutes` from now."""
        self._saved_at = time.monotonic()
        self.save_due = False

    def _has_news(self) -> bool:
        is_save_due = time.monotonic() - self._saved_at > self._save_seconds
        return bool(self.signals.received) or is_save_due or time.time() > self.deadline
