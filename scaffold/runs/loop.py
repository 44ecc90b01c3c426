"""What a run knows of the user's loop, which it sees only through the calls that the loop makes."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import torch

from scaffold.distributed import world_size
from scaffold.distributed.collectives import all_reduce_max
from scaffold.files import write_text
from scaffold.signals import Signals
from scaffold.training import Batch, Step

log = logging.getLogger(__name__)
PAUSED = 75  # The exit status after `stop_at` or `max_minutes`. It is EX_TEMPFAIL, "try again later".

# A poll is a collective, so several ranks poll only after about so many seconds, or at most so many steps.
POLL_SECONDS = 0.25
POLL_STEPS = 32
T = TypeVar("T")
WARMUP = 5  # steps
PROFILED = 10


@dataclass
class Iteration:
    """One pass through the body of the loop."""

    step: Step
    batch: Batch
    reported_splits: list[str] = field(default_factory=list)


class LoopWatcher:
    """Follows the iterations, to tell whether the loop was left early and whether an evaluation may be cut short."""

    def __init__(self, eval_every: int | None) -> None:
        self.eval_every = eval_every
        self.current: Iteration | None = None
        self.was_left = False  # by `break` or `return`
        self._only_validates: bool | None = None  # None until the loop has reported anything

    def end_iteration(self) -> None:
        """The body has run to its end."""
        if self.current and self.current.reported_splits and self._only_validates is not False:
            self._only_validates = self.current.reported_splits == ["val"] and self.current.step.due(self.eval_every)
        self.current = None

    def can_redo_evaluation(self) -> bool:
        """Whether a resume would make up for the rest of this iteration, if the evaluation in progress were cut.

        A resume redoes only the validation. So the loop must be seen to report that, once, and nothing else.
        """
        if self.current is None or self.current.reported_splits:
            return False
        return bool(self._only_validates) and self.current.step.due(self.eval_every)


def describe_early_end(folder: Path, step: int, last_step: int) -> str:
    """What to tell the user of a run whose loop was left with `break` or `return`."""
    return f"The loop was left early: it ended at step {step} of {last_step}. To go on, launch with resume={folder}"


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


def profiled(steps: Iterator[T], remaining: int, folder: Path, device: torch.device) -> Iterator[T]:
    """Yield the `remaining` steps, and profile a few of them into `folder`."""
    yield from islice(steps, min(WARMUP, max(remaining - PROFILED, 0)))
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        yield from islice(steps, PROFILED)
    order = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    table = profile.key_averages().table(sort_by=order, row_limit=15)
    folder.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(folder / "trace.json"))
    write_text(folder / "top_ops.txt", table)
    log.info("%s\nThe trace is %s", table, folder / "trace.json")
    yield from steps
