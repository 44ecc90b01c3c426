"""The clock's part in a run: how fast it goes, and when all ranks look up to see whether to save or stop."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from scaffold.distributed import world_size
from scaffold.distributed.collectives import highest
from scaffold.signals import Signals

T = TypeVar("T")


class Speedometer:
    """The `perf/` metrics: the only logged values that differ between two runs with the same bits."""

    def __init__(self, batch_size: int, device: torch.device) -> None:
        self.batch_size, self.device = batch_size, device
        self.steps, self.waited, self.worked, self.fetched_at = 0, 0.0, 0.0, 0.0

    def fetch(self, batches: Iterator[T]) -> T:
        before = time.perf_counter()
        batch = next(batches)
        self.fetched_at = time.perf_counter()
        self.waited += self.fetched_at - before
        return batch

    def lap(self) -> None:
        """The step on the latest batch is done."""
        self.steps += 1
        self.worked += time.perf_counter() - self.fetched_at

    @contextmanager
    def working(self) -> Iterator[None]:
        before = time.perf_counter()
        yield
        self.worked += time.perf_counter() - before

    def flush(self) -> dict[str, float]:
        seconds = max(self.waited + self.worked, 1e-9)
        values = {"samples_per_second": self.steps * self.batch_size / seconds, "data_wait": self.waited / seconds}
        self.steps, self.waited, self.worked = 0, 0.0, 0.0
        if self.device.type == "cuda":
            values["peak_memory_mb"] = torch.cuda.max_memory_allocated(self.device) / 1e6
        elif sys.platform != "win32":
            import resource

            unit = 1 if sys.platform == "darwin" else 1024
            values["peak_memory_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
        return {f"perf/{name}": value for name, value in values.items()}


class Alarms:
    """A signal to any rank, or any rank's clock, becomes the same decision on all ranks at the same step."""

    INTERVAL, MOST_STEPS = 0.25, 32  # Ranks compare notes after about so many seconds, or so many steps.

    def __init__(self, signals: Signals, minutes: float | None) -> None:
        self.signals, self.seconds, self.alone = signals, 60 * (minutes or float("inf")), world_size() == 1
        self.signal, self.save_due = 0, False
        self.saved_at = self.polled_at = time.monotonic()
        self.stride = self.countdown = 1

    def tick(self) -> None:
        """Call on every rank after each step."""
        self.countdown -= 1
        if self.alone:
            self.signal, self.save_due = self.signals.first, time.monotonic() - self.saved_at > self.seconds
        elif self.countdown == 0:
            self.poll()

    def poll(self) -> None:
        now = time.monotonic()
        slow = now - self.polled_at > self.INTERVAL
        self.signal, due, any_slow = highest(self.signals.first, now - self.saved_at > self.seconds, slow)
        self.stride = max(self.stride // 2, 1) if any_slow else min(self.stride * 2, self.MOST_STEPS)
        self.save_due, self.polled_at, self.countdown = bool(due), now, self.stride

    def saved(self) -> None:
        self.saved_at, self.save_due = time.monotonic(), False
