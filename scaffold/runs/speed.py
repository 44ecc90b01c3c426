"""The `perf/` metrics: the only logged values that differ between two runs with the same bits."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")


class SpeedMeter:
    """Times the steps and the waits for their batches. Evaluating, logging and saving are left out."""

    def __init__(self, batch_size: int, device: torch.device) -> None:
        self.batch_size = batch_size
        self.device = device
        self.steps = 0
        self.seconds_waiting = 0.0
        self.seconds_computing = 0.0
        self.step_began: float | None = None

    def next_batch(self, batches: Iterator[T]) -> T:
        """`next(batches)`, timed. The step's own time counts from here."""
        asked = time.perf_counter()
        batch = next(batches)
        self.step_began = time.perf_counter()
        self.seconds_waiting += self.step_began - asked
        return batch

    def end_step(self) -> None:
        """Stop the clock of the step in progress, if it is still running."""
        if self.step_began is not None:
            self.steps += 1
            self.seconds_computing += time.perf_counter() - self.step_began
            self.step_began = None

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Count the block's time as the steps'. It is for waits on a GPU, which runs behind the loop."""
        began = time.perf_counter()
        yield
        self.seconds_computing += time.perf_counter() - began

    def flush(self, tokens_per_step: float | None) -> dict[str, float]:
        """The metrics since the last call."""
        seconds = max(self.seconds_waiting + self.seconds_computing, 1e-9)
        metrics = {
            "perf/samples_per_second": self.steps * self.batch_size / seconds,
            "perf/data_wait": self.seconds_waiting / seconds,
        }
        if tokens_per_step is not None:
            metrics["perf/tokens_per_second"] = self.steps * tokens_per_step / seconds
        if self.device.type == "cuda":
            metrics["perf/peak_memory_mb"] = torch.cuda.max_memory_allocated(self.device) / 1e6
        elif sys.platform != "win32":
            import resource

            bytes_per_unit = 1 if sys.platform == "darwin" else 1024
            metrics["perf/peak_memory_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6
        self.steps = 0
        self.seconds_waiting = 0.0
        self.seconds_computing = 0.0
        return metrics
