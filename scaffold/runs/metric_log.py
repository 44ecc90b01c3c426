"""From the values of steps and evaluations to the writers, and to the scores that a run keeps."""

import inspect
import logging
import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from scaffold.config.resolve import bind_target
from scaffold.errors import Failure, comma_list
from scaffold.folder.status import Status
from scaffold.training import Batch, Learner, Step
from scaffold.training.evaluation import images_in, numbers_in
from scaffold.training.metrics import SKIPPED, TOKENS, RunningMeans
from scaffold.writers.base import Writer, Writers

log = logging.getLogger(__name__)


@dataclass
class Progress:
    """What a run has scored and written. The fields' names are stored in checkpoints."""

    metrics: dict[str, float] = field(default_factory=dict)  # the latest value of each
    best: dict[str, Any] = field(default_factory=dict)  # "step", and the metrics of that step's evaluation
    stale: int = 0  # evaluations since the best one
    evaluated: int = 0  # the step of the latest evaluation
    cut_short: bool = False  # whether a stop signal ended this step's evaluation
    window: dict[str, list[float]] = field(default_factory=dict)  # training sums and counts since the last log
    marks: dict[str, int] = field(default_factory=dict)  # how much each writer had written
    tokens: int | None = 0  # up to the last log; None if the first steps did not count them

    @property
    def best_step(self) -> int | None:
        return self.best.get("step")

    def summary(self, step: int) -> Status:
        return Status(step=step, metrics=dict(self.metrics), best=self.best)


class MetricLog:
    """Writes the training means and the evaluations, and ranks those. Every rank makes the same calls."""

    def __init__(self, monitor: DictConfig, device: torch.device) -> None:
        self.monitor = monitor
        self.patience = monitor.patience  # A look-up in the config is too slow for every step.
        self.progress = Progress()
        self.means = RunningMeans()
        self.speed = SpeedMeter(device)
        self.writers = Writers()  # Ranks other than 0 never get any.
        self.learners: list[Learner] = []

    @property
    def is_out_of_patience(self) -> bool:
        return self.patience is not None and self.progress.stale >= self.patience

    @property
    def has_unwritten_means(self) -> bool:
        return bool(self.means.sums)

    def open_writers(self, nodes: DictConfig, folder: Path, step: int) -> None:
        """Build the config's writers, and take each back to where it was at the restored step."""
        writers: dict[str, Writer] = {}
        for name, node in nodes.items():
            make = bind_target(node)
            save_dir = folder / node.get("save_dir", ".")
            writer = make(save_dir=save_dir) if "save_dir" in inspect.signature(make).parameters else make()
            if save_dir.resolve().is_relative_to(folder.resolve()):  # Files elsewhere may be other runs' too.
                writer.rewind(self.progress.marks.get(str(name), 0), step)
            writers[str(name)] = writer
        self.writers = Writers(writers)

    def next_batch(self, batches: Iterator[tuple[Step, Batch]]) -> tuple[Step, Batch]:
        step, batch = self.speed.next_batch(batches)
        if batch.skipped:
            self.means.add({SKIPPED: batch.skipped}, step)
        return step, batch

    def track(self, values: Mapping[str, Any], step: int) -> None:
        self.means.add(values, step)
        self.speed.end_step()

    def synchronize(self) -> Failure | None:
        """Fetch the tracked values from the device and the other ranks. Returns the error, if a loss is not finite."""
        with self.speed.computing():
            self.means.synchronize()
        if self.means.first_nonfinite_loss is None:
            return None
        step, name = self.means.first_nonfinite_loss
        return Failure(f"train/{name} is not finite at step {step}.")

    def write_means(self, step: int, epochs: dict[str, float]) -> None:
        tokens, steps_counted = self.means.sums.pop(TOKENS, (0, 0))
        values = self.means.flush()
        speed = self.speed.flush(tokens_per_step=tokens / steps_counted if steps_counted else None)
        for learner in self.learners:
            values |= _learning_rates(learner)
        counts = dict(epochs)
        if steps_counted and self.progress.tokens is not None:
            self.progress.tokens += round(tokens)
            counts["tokens"] = float(self.progress.tokens)
        values |= {name: value for name, value in counts.items() if name not in values}
        values = {f"train/{name}": value for name, value in values.items()}
        self.progress.metrics |= values
        self.writers.write_scalar_dict(values | speed, step)

    def write_evaluation(self, split: str, results: Mapping[str, Any], step: int) -> None:
        numbers = numbers_in(results, f"{split}/")
        log.debug("Step %d: %s", step, numbers)
        self.progress.metrics |= numbers
        self.writers.write_scalar_dict(numbers, step)
        for name, value in results.items():
            if isinstance(value, str):
                self.writers.write_text(name, value, step, split)
        for name, image in images_in(results).items():
            self.writers.write_image(name, image, step, split)
        if split == "val":
            self._rank(numbers, step)

    def state_dict(self) -> dict[str, Any]:
        self.progress.window = self.means.sums
        self.progress.marks |= {name: writer.mark() for name, writer in self.writers.writers.items()}
        return asdict(self.progress)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress = Progress(**{name: state[name] for name in asdict(self.progress).keys() & state.keys()})
        self.means.sums = self.progress.window

    def _rank(self, numbers: dict[str, float], step: int) -> None:
        """Let a validation decide on the best step, on early stopping and on schedules that depend on it."""
        progress = self.progress
        metric = self.monitor.metric
        progress.evaluated = step
        progress.cut_short = False
        if metric not in progress.metrics:
            if metric and any(name.startswith("train/") for name in progress.metrics):
                raise Failure(f"monitor.metric={metric} is not among {comma_list(progress.metrics, 20)}.")
            return
        score = progress.metrics[metric]
        sign = 1 if self.monitor.mode == "min" else -1
        if sign * score < sign * progress.best.get(metric, sign * math.inf):
            progress.best = {"step": step, **numbers, metric: score}
            progress.stale = 0
        else:
            progress.stale += 1
        if step:  # A score before training must not move a schedule.
            for learner in self.learners:
                learner.observe(score)


class SpeedMeter:
    """The `perf/` metrics, from the steps and the waits for their batches. Evaluating and saving are left out."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.step_began: float | None = None
        self.step_size = 0
        self._reset()

    def next_batch(self, batches: Iterator[tuple[Step, Batch]]) -> tuple[Step, Batch]:
        asked = time.perf_counter()
        step, batch = next(batches)
        self.step_size = batch.size
        self.step_began = time.perf_counter()
        self.seconds_waiting += self.step_began - asked
        return step, batch

    def end_step(self) -> None:
        if self.step_began is not None:
            self.steps += 1
            self.samples += self.step_size
            self.seconds_computing += time.perf_counter() - self.step_began
            self.step_began = None

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Count the block's time as the steps'. It is for waits on a GPU, which runs behind the loop."""
        began = time.perf_counter()
        yield
        self.seconds_computing += time.perf_counter() - began

    def flush(self, tokens_per_step: float | None) -> dict[str, float]:
        seconds = max(self.seconds_waiting + self.seconds_computing, 1e-9)
        metrics = {
            "perf/samples_per_second": self.samples / seconds,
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
        self._reset()
        return metrics

    def _reset(self) -> None:
        self.steps = 0
        self.samples = 0
        self.seconds_waiting = 0.0
        self.seconds_computing = 0.0


def _learning_rates(learner: Learner) -> dict[str, float]:
    """The first parameter group's as `lr` and, if there are several, each one's as `lr/<number>`."""
    rates = {f"{learner.prefix}lr": learner.lr}
    if len(learner.rates.latest) > 1:
        rates |= {f"{learner.prefix}lr/{number}": rate for number, rate in enumerate(learner.rates.latest)}
    return {name: float(rate) for name, rate in rates.items() if rate is not None}
