"""From the values of steps and evaluations to the writers."""

import inspect
import logging
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from omegaconf import DictConfig

from scaffold.config.targets import bind_target
from scaffold.runs.state import Progress
from scaffold.training import Learner
from scaffold.training.evaluation import images_in, numbers_in
from scaffold.training.metrics import TOKENS, RunningMeans
from scaffold.writers import Writer, Writers

log = logging.getLogger(__name__)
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


class MetricLogger:
    """Averages the training values, writes them and the evaluations, and keeps the latest of each in `progress`."""

    def __init__(self, progress: Progress, speed: SpeedMeter) -> None:
        self.progress = progress
        self.speed = speed
        self.means = RunningMeans()
        self.writers = Writers()  # Ranks other than 0 never get any.

    def open_writers(self, nodes: DictConfig, folder: Path) -> None:
        """Build the config's writers, and take each back to where it was at the restored step."""
        writers: dict[str, Writer] = {}
        for name, node in nodes.items():
            make = bind_target(node)
            save_dir = folder / node.get("save_dir", ".")
            writer = make(save_dir=save_dir) if "save_dir" in inspect.signature(make).parameters else make()
            if save_dir.resolve().is_relative_to(folder.resolve()):  # Files elsewhere may be other runs' too.
                writer.rewind(self.progress.marks.get(str(name), 0), self.progress.step)
            writers[str(name)] = writer
        self.writers = Writers(writers)

    def track(self, values: Mapping[str, Any]) -> None:
        """Add values of the current step to the running means. A step's first values also end its timing."""
        self.means.add(values, self.progress.step)
        self.speed.end_step()

    @property
    def has_tracked_step(self) -> bool:
        """Whether `track` has been called since the current step's batch was fetched."""
        return self.speed.step_began is None

    def synchronize(self) -> None:
        """Fetch the tracked values from the device and the other ranks. Every rank must call it."""
        with self.speed.computing():
            self.means.synchronize()

    def write_training_means(self, learners: list[Learner], epochs: dict[str, float]) -> None:
        """Write the means since the last call, the learning rates, the epochs and the speed, from every rank."""
        tokens, steps_counted = self.means.sums.pop(TOKENS, (0, 0))
        values = self.means.flush()
        speed = self.speed.flush(tokens_per_step=tokens / steps_counted if steps_counted else None)
        for learner in learners:
            values |= _learning_rates(learner)
        counts = dict(epochs)
        if steps_counted and self.progress.tokens is not None:
            self.progress.tokens += round(tokens)
            counts["tokens"] = float(self.progress.tokens)
        values |= {name: value for name, value in counts.items() if name not in values}
        values = {f"train/{name}": value for name, value in values.items()}
        self.progress.metrics |= values
        self.writers.write_scalar_dict(values | speed, self.progress.step)

    def write_evaluation(self, split: str, results: Mapping[str, Any]) -> dict[str, float]:
        """Write an evaluation's numbers, text and images. Returns the numbers, by their full names."""
        step = self.progress.step
        numbers = numbers_in(results, f"{split}/")
        log.debug("Step %d: %s", step, numbers)
        self.progress.metrics |= numbers
        self.writers.write_scalar_dict(numbers, step)
        for name, value in results.items():
            if isinstance(value, str):
                self.writers.write_text(name, value, step, split)
        for name, image in images_in(results).items():
            self.writers.write_image(name, image, step, split)
        return numbers

    def store_position(self) -> None:
        """Put what a resume needs into `progress`: the sums since the last log, and how much each writer has."""
        self.progress.window = self.means.sums
        self.progress.marks |= {name: writer.mark() for name, writer in self.writers.writers.items()}

    def restore_position(self) -> None:
        """Go on from the sums that `store_position` left in `progress`."""
        self.means.sums = self.progress.window


def _learning_rates(learner: Learner) -> dict[str, float]:
    """The first parameter group's as `lr` and, if there are several, each one's as `lr/<number>`."""
    rates = {f"{learner.prefix}lr": float(learner.lr)}
    if len(learner.rates.latest) > 1:
        rates |= {f"{learner.prefix}lr/{number}": float(rate) for number, rate in enumerate(learner.rates.latest)}
    return rates
