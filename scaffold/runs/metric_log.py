"""Sends the values of steps and evaluations to the writers, and keeps track of the best evaluation."""

import inspect
import logging
import math
import pkgutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from scaffold.base.findings import Finding, report
from scaffold.base.formats import flatten
from scaffold.base.secrecy import masked_value
from scaffold.config.changes import as_stored
from scaffold.config.resolve import bind_target
from scaffold.errors import Failure, NotFinite, comma_list
from scaffold.folder.status import Status
from scaffold.training import Batch, Learner, Step
from scaffold.training.metrics import SKIPPED, SKIPPED_UPDATES, TOKENS, RunningMeans
from scaffold.training.results import images_in, numbers_in
from scaffold.writers.base import RunInfo, Writer, Writers
from scaffold.writers.tracker import SERVICES, first_unsent_step

log = logging.getLogger(__name__)
MAX_LISTED_SKIPS = 1000


@dataclass
class Progress:
    """What a run has measured and written so far. Checkpoints store the fields under these names."""

    metrics: dict[str, float] = field(default_factory=dict)  # the latest value of each
    best: dict[str, Any] = field(default_factory=dict)  # "step", and the metrics of that step's evaluation
    runners_up: list[list[float]] = field(default_factory=list)  # as in `Status`
    stale: int = 0  # the number of validations since the best one
    evaluated: int = 0  # the step of the latest validation
    cut_short: bool = False  # whether a stop signal interrupted this step's validation
    window: dict[str, list[float]] = field(default_factory=dict)  # training sums and counts since the last log
    marks: dict[str, int] = field(default_factory=dict)  # each writer's position, for its `rewind`
    tokens: int | None = 0  # the number trained on up to the last log; None if the first steps did not count them
    skipped_steps: list[int] = field(default_factory=list)  # the first steps that had a non-finite update

    @property
    def best_step(self) -> int | None:
        """The step of the best validation, if there has been one."""
        return self.best.get("step")

    @property
    def best_steps(self) -> list[int]:
        """The steps that `checkpoint.keep_best` keeps, the best first."""
        return Status.of_progress(vars(self)).best_steps

    def forget_scores(self) -> None:
        """Start the ranking of the steps anew."""
        self.best = {}
        self.runners_up = []
        self.stale = 0

    def summary(self, step: int) -> Status:
        """Return the fields of `status.json` that follow from this progress."""
        summary = Status(step=step, metrics=dict(self.metrics), best=self.best, runners_up=self.runners_up)
        if self.skipped_steps:
            return summary.replace(skipped_steps=list(self.skipped_steps))
        return summary


def complete_trackers(config: DictConfig, folder: Path, status: Status) -> None:
    """Send a finished run's trackers the points that an outage has kept from them."""
    behind = [service for service in SERVICES if first_unsent_step(folder, service, status.id) is not None]
    if not behind:
        return
    trackers = {}
    for name, node in config.writers.items():
        if getattr(pkgutil.resolve_name(node._target_), "service", None) in behind:
            trackers[name] = _build_writer(node, folder)
    shown_config = flatten(masked_value("", as_stored(config)))
    with Writers(trackers) as writers:
        writers.start(RunInfo(status.id, folder, shown_config, {}, status.step, status.steps))
        writers.finish(status.metrics)


def _build_writer(node: DictConfig, folder: Path) -> Writer:
    make_writer = bind_target(node)
    if "save_dir" in inspect.signature(make_writer).parameters:
        return make_writer(save_dir=folder / node.get("save_dir", "."))
    return make_writer()


class MetricLog:
    """Writes the training means and the evaluations, and picks the best one. Every rank makes the same calls."""

    def __init__(self, monitor: DictConfig, learners: list[Learner], device: torch.device, keep_best: int = 1) -> None:
        self.keep_best = keep_best
        # A validation that only a sweep's halving has asked for is logged, but must change nothing in the run.
        self.unmonitored_steps: set[int] = set()
        self.metric: str | None = monitor.metric
        self.mode: str = monitor.mode
        self.patience: int | None = monitor.patience
        self.learners = learners
        self.progress = Progress()
        self.means = RunningMeans()
        self.speed = SpeedMeter(device)
        self.writers = Writers()  # Only rank 0 ever gets any.

    @property
    def is_out_of_patience(self) -> bool:
        """Whether `monitor.patience` validations in a row have brought no improvement."""
        return self.patience is not None and self.progress.stale >= self.patience

    @property
    def has_unwritten_means(self) -> bool:
        """Whether any synchronized training values are still to be logged."""
        return bool(self.means.sums)

    def build_writers(self, nodes: DictConfig, folder: Path, step: int) -> dict[str, Writer]:
        """Build the config's writers, and rewind each to where it was at the restored step."""
        writers: dict[str, Writer] = {}
        for name, node in nodes.items():
            writer = _build_writer(node, folder)
            save_dir = folder / node.get("save_dir", ".")
            if save_dir.resolve().is_relative_to(folder.resolve()):  # Files elsewhere may belong to other runs too.
                writer.rewind(self.progress.marks.get(str(name), 0), step)
            writers[str(name)] = writer
        return writers

    def next_batch(self, batches: Iterator[tuple[Step, Batch]]) -> tuple[Step, Batch]:
        """Take the next step from `batches`, timing the wait and counting any skipped samples."""
        step, batch = self.speed.next_batch(batches)
        if batch.skipped:
            self.means.add({SKIPPED: batch.skipped}, step)
        return step, batch

    def track(self, values: Mapping[str, Any], step: int) -> None:
        """Add a step's values to the running means."""
        self.means.add(values, step)
        self.speed.end_step()

    def note_skipped(self, step: int) -> None:
        """Record that an update of this step was not finite."""
        if len(self.progress.skipped_steps) < MAX_LISTED_SKIPS:
            self.progress.skipped_steps.append(step)

    def check_has_score(self) -> None:
        """At the end of training, report a monitored metric that has never been finite."""
        progress = self.progress
        value = progress.metrics.get(self.metric or "", 0)
        if not progress.best and not math.isfinite(value):
            message = (
                f"monitor.metric={self.metric} was never finite, so no checkpoint is the best. Its last value was "
                f"{value}. Look for a sample that gives such a value, or monitor another metric."
            )
            report(Finding("no_finite_score", message))

    def synchronize(self) -> Failure | None:
        """Fetch the tracked values from the device and the other ranks. Returns an error if a loss is not finite."""
        with self.speed.computing():
            self.means.synchronize()
        if self.means.first_nonfinite_loss is None:
            return None
        step, name = self.means.first_nonfinite_loss
        return NotFinite(f"train/{name} is not finite at step {step}.", step)

    def write_means(self, step: int, epochs: dict[str, float]) -> None:
        """Write the training means, the learning rates, the counts of epochs and tokens, and the speed."""
        tokens, steps_counted = self.means.sums.pop(TOKENS, (0, 0))
        values = self.means.flush()
        for learner in self.learners:
            values |= _learning_rates(learner)
        for name, count in epochs.items():
            values.setdefault(name, count)  # A value of the task's own wins.
        tokens_per_step = None
        if steps_counted:
            tokens_per_step = tokens / steps_counted
            if self.progress.tokens is not None:
                self.progress.tokens += round(tokens)
                values.setdefault("tokens", float(self.progress.tokens))
        values = {f"train/{name}": value for name, value in values.items()}
        totals = {}  # The curve has the count of each interval, and the run's result has their sum.
        for name, count in values.items():
            if name.endswith((SKIPPED, SKIPPED_UPDATES)):
                totals[name] = self.progress.metrics.get(name, 0) + count
        self.progress.metrics |= values | totals
        self.writers.write_scalar_dict(values | self.speed.flush(tokens_per_step), step)

    def write_evaluation(self, split: str, results: Mapping[str, Any], step: int) -> None:
        """Write an evaluation's numbers, text and images. A validation may also become the best."""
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
            self._monitor(numbers, step)

    def state_dict(self) -> dict[str, Any]:
        """Return the progress, with the unwritten training sums and each writer's position."""
        self.progress.window = self.means.sums
        for name, writer in self.writers.writers.items():
            self.progress.marks[name] = writer.mark()
        return asdict(self.progress)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the progress. Keys that are not fields of `Progress` are ignored."""
        names = {each.name for each in fields(Progress)}
        self.progress = Progress(**{name: value for name, value in state.items() if name in names})
        self.means.sums = self.progress.window

    def _monitor(self, numbers: dict[str, float], step: int) -> None:
        """Update the best step, the early-stopping count, and any scheduler that follows the monitored metric."""
        progress = self.progress
        progress.evaluated = step
        progress.cut_short = False
        if self.metric is None or step in self.unmonitored_steps:
            return
        if self.metric not in progress.metrics:
            # A training metric may be missing only because nothing has been logged yet.
            if any(name.startswith("train/") for name in progress.metrics):
                raise Failure(f"monitor.metric={self.metric} is not among {comma_list(progress.metrics, 20)}.")
            return
        value = progress.metrics[self.metric]
        if self.mode == "min":
            is_best = value < progress.best.get(self.metric, math.inf)
        else:
            is_best = value > progress.best.get(self.metric, -math.inf)
        self._note_runner_up(step, value, is_best)
        if is_best:
            progress.best = {"step": step, **numbers, self.metric: value}
            progress.stale = 0
        elif progress.best:  # Before any finite value, there is nothing to improve on.
            progress.stale += 1
        if step:  # An evaluation before training must not move a schedule.
            for learner in self.learners:
                learner.rates.observe(value)

    def _note_runner_up(self, step: int, value: float, is_best: bool) -> None:
        """Rank this step or, if it is the new best, the one that it replaces."""
        progress = self.progress
        values = {int(earlier): earlier_value for earlier, earlier_value in progress.runners_up}
        if is_best and progress.best:
            values[progress.best["step"]] = progress.best[str(self.metric)]
        if math.isfinite(value):
            values[step] = value
        values.pop(step if is_best else progress.best.get("step", step), None)
        ranked = sorted(values.items(), key=lambda pair: (pair[1] if self.mode == "min" else -pair[1], pair[0]))
        progress.runners_up = [list(pair) for pair in ranked[: self.keep_best - 1]]


class SpeedMeter:
    """Measures the `perf/` metrics, from the steps and the waits for their batches, but not evaluations or saves."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.step_began: float | None = None
        self.step_size = 0
        self._reset()

    def next_batch(self, batches: Iterator[tuple[Step, Batch]]) -> tuple[Step, Batch]:
        """Take the next step from `batches`, and start its clock."""
        asked_at = time.perf_counter()
        step, batch = next(batches)
        self.step_size = batch.size
        self.step_began = time.perf_counter()
        self.seconds_waiting += self.step_began - asked_at
        return step, batch

    def end_step(self) -> None:
        """Stop the step's clock, unless it is stopped already."""
        if self.step_began is None:
            return
        self.steps += 1
        self.samples += self.step_size
        self.seconds_computing += time.perf_counter() - self.step_began
        self.step_began = None

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Count the block's time as time in steps. This is for waits on a GPU, which runs behind the loop."""
        began = time.perf_counter()
        yield
        self.seconds_computing += time.perf_counter() - began

    def flush(self, tokens_per_step: float | None) -> dict[str, float]:
        """Return the metrics since the last flush, and start again."""
        seconds = max(self.seconds_waiting + self.seconds_computing, 1e-9)
        metrics = {
            "perf/samples_per_second": self.samples / seconds,
            "perf/data_wait": self.seconds_waiting / seconds,
        }
        if tokens_per_step is not None:
            metrics["perf/tokens_per_second"] = self.steps * tokens_per_step / seconds
        peak_bytes = _peak_memory(self.device)
        if peak_bytes is not None:
            metrics["perf/peak_memory_mb"] = peak_bytes / 1e6
        self._reset()
        return metrics

    def _reset(self) -> None:
        self.steps = 0
        self.samples = 0
        self.seconds_waiting = 0.0
        self.seconds_computing = 0.0


def _peak_memory(device: torch.device) -> int | None:
    """Return the peak in bytes, of the GPU on CUDA, and otherwise of the process. Windows does not tell."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def _learning_rates(learner: Learner) -> dict[str, float]:
    """Return the first parameter group's learning rate as `lr` and, if there are several, each as `lr/<index>`."""
    rates = {f"{learner.prefix}lr": learner.lr}
    if len(learner.rates.latest) > 1:
        for index, rate in enumerate(learner.rates.latest):
            rates[f"{learner.prefix}lr/{index}"] = rate
    return {name: float(rate) for name, rate in rates.items() if rate is not None}
