"""Run a sweep by successive halving: train every config to a step, keep the better ones, and go on with those.

Each round is an ordinary sweep with `stop_at`, so a job that survives equals its config run alone. No decision is
stored. Each follows from the values in `metrics.jsonl` up to its step, so a repeated command makes the same ones.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf

from scaffold.building.stored import with_recorded_lengths
from scaffold.config.monitor import mode_of
from scaffold.config.resolve import as_written, with_stand_in_lengths
from scaffold.errors import Mistake
from scaffold.folder.folder import RunFolder
from scaffold.launch.compose import Composer, enter_job_config
from scaffold.launch.job_launcher import JobLauncher, read_before_checks
from scaffold.reports.records import Record
from scaffold.reports.summary import Summary
from scaffold.runs.job import EXIT_BAD_INPUT, EXIT_FAILED
from scaffold.runs.stopping import EXIT_PAUSED
from scaffold.writers.console import say


class Round(NamedTuple):
    """Describes how one batch of a sweep's jobs has ended."""

    code: int  # the exit status
    is_halted: bool  # whether no further job may start


class _Job(NamedTuple):
    overrides: list[str]
    folder: RunFolder
    config: tuple[str, ...]  # the overrides that it shares with its other seeds and folds


def check_can_halve(composer: Composer, sweep: DictConfig, points: list[list[str]]) -> None:
    """Raise a Mistake if the sweep's jobs could not be compared, or not be found again."""
    if "hydra.job." in str(as_written(sweep.hydra.sweep)["subdir"]).replace("hydra.job.override_dirname", ""):
        raise Mistake("With halving, a job's number changes from round to round, so remove hydra.sweep.subdir.")
    settings = set()
    for point in points:
        config = enter_job_config(composer.compose_job(sweep, point), Path.cwd())
        writers = as_written(config)["writers"].values()
        if not any(each["_target_"].endswith(".LocalWriter") and each.get("save_dir", ".") == "." for each in writers):
            raise Mistake("Halving compares the jobs by their metrics.jsonl, so add local to writers.")
        if config.monitor.metric is None or config.stop_at is not None:
            raise Mistake("Halving needs a monitor.metric, and sets stop_at itself.")
        settings.add((config.monitor.metric, mode_of(config.monitor), str(config.halving)))
    if len(settings) > 1 or str(config.halving) != str(sweep.halving):
        raise Mistake(
            "With halving, all jobs need the same `monitor` and `halving` keys. Set them on the command line."
        )
    written = as_written(sweep.halving)["at"]
    steps = list(with_stand_in_lengths(config).halving.at)
    has_one_unit = len({str(each).lstrip("0123456789.") for each in written}) == 1
    if has_one_unit and steps != sorted(set(steps)):
        raise Mistake(f"halving.at={written} must rise.")


class Halving:
    """Runs the rounds. Under torchrun, rank 0 reads the folders, and tells the other ranks what to run."""

    def __init__(
        self, launcher: JobLauncher, composer: Composer, sweep: DictConfig, folder: Path, points: list[list[str]]
    ) -> None:
        self._launcher = launcher
        self._summary = Summary(folder)
        self._stops = as_written(sweep.halving)["at"]  # as typed, such as "25%"
        self._keep = Fraction(str(read_before_checks(sweep, "halving.keep")))
        self._jobs = []
        averaged = {"seed", *sweep.average_over}
        for point in points:
            composed = composer.compose_job(sweep, point)
            name = str(composed.hydra.sweep.subdir)
            shared = [text for text, key in zip(point, composer.keys_of(point), strict=True) if key not in averaged]
            self._jobs.append(_Job(point, RunFolder(folder / name), tuple(shared)))
        config = enter_job_config(composed, folder)
        self._metric = config.monitor.metric
        self._sign = 1 if mode_of(config.monitor) == "min" else -1
        self._deadline = launcher.launched_at + 60 * float(read_before_checks(config, "max_minutes") or math.inf)

    def run(self, run_jobs: Callable[[list[list[str]]], Round]) -> int:
        """Run all rounds, and return the sweep's exit status."""
        ask = self._launcher.from_main
        alive = list(range(len(self._jobs)))
        has_failures = False
        for number, stop in enumerate(self._stops):
            pending = ask(f"pending{number}", partial(self._short_of, number, alive))
            if pending:
                ended = run_jobs([[*self._jobs[index].overrides, f"stop_at={stop}"] for index in pending])
                if ended.is_halted or ended.code == EXIT_BAD_INPUT:
                    return ended.code
                if ask(f"stopped{number}", partial(self._was_stopped, number, pending)):
                    return ended.code or EXIT_PAUSED
            survivors, has_failed = ask(f"survivors{number}", partial(self._choose, number, alive))
            has_failures |= has_failed
            alive = survivors
            if not alive:
                return EXIT_FAILED
        code = run_jobs([self._jobs[index].overrides for index in alive]).code
        return code or (EXIT_FAILED if has_failures else 0)

    def _short_of(self, number: int, alive: list[int]) -> list[int]:
        """Return the jobs that have yet to reach a point, or to finish its validation."""
        pending = []
        for index in alive:
            record = Record.read(self._jobs[index].folder)
            step = self._step_of(record, number)
            if record.status == "finished" or record.stored.saved > step:
                continue
            if record.stored.saved < step or step not in self._curve(record):
                pending.append(index)
        return pending

    def _was_stopped(self, number: int, indices: list[int]) -> bool:
        """Return whether the time is up, or a signal to one job has kept it from the point. It has not lost then."""
        records = [Record.read(self._jobs[index].folder) for index in self._short_of(number, indices)]
        is_cut_off = any(each.status == "interrupted" and each.stored.stopped_by != "stop_at" for each in records)
        return is_cut_off or time.time() > self._deadline

    def _choose(self, number: int, alive: list[int]) -> tuple[list[int], bool]:
        """Return the jobs that go on after a point, and whether any has failed to reach it."""
        records = {index: Record.read(self._jobs[index].folder) for index in alive}
        scores: dict[tuple[str, ...], list[float]] = {}
        for index, record in records.items():
            scores.setdefault(self._jobs[index].config, []).append(self._score(record, number))
        means = {config: math.fsum(values) / len(values) for config, values in scores.items()}
        ranked = sorted((config for config in means if not math.isnan(means[config])), key=means.__getitem__)
        kept = ranked[: math.ceil(len(means) * self._keep)]
        survivors = [index for index in alive if self._jobs[index].config in kept]
        if kept:
            dropped = [record for index, record in records.items() if index not in survivors]
            self._summary.mark_dropped({record.folder.path.name: record.stored.step for record in dropped})
            say(f"\nAt {self._stops[number]}, {len(kept)} of {len(means)} configs go on.")
        else:
            say(f"\nAt {self._stops[number]}, no config has a value of {self._metric}.", error=True)
        return survivors, not all(self._has_reached(record, number) for record in records.values())

    def _score(self, record: Record, number: int) -> float:
        """Return a job's best value up to a point, such that lower is better, or NaN if it has none."""
        if not self._has_reached(record, number):
            return math.nan
        last_step = self._step_of(record, number)
        values = [value for step, value in self._curve(record).items() if step <= last_step and value is not None]
        return min((self._sign * value for value in values), default=math.nan)

    def _has_reached(self, record: Record, number: int) -> bool:
        return record.status == "finished" or record.stored.saved >= self._step_of(record, number)

    def _step_of(self, record: Record, number: int) -> float:
        """Return the step that a point means in a job, or infinity if the job has not begun."""
        if not record.stored.own_launches:
            return math.inf
        lengths: Any = OmegaConf.create({"steps": None, "halving": {"at": self._stops}, "batch": {"size": None}})
        with suppress(Mistake):
            step = with_recorded_lengths(lengths, record.stored).halving.at[number]
            if isinstance(step, int):
                return step
        raise Mistake(f"halving.at={self._stops}: the epochs of this data have no fixed length, so use steps or %.")

    def _curve(self, record: Record) -> dict[int, float | None]:
        return record.folder.curves().get(self._metric, {})
