"""The user's loop, as the run sees it through the calls that it makes: the step, the phase, signals and clocks.

| Phase | The loop | Goes on to | A stop signal there |
|---|---|---|---|
| BETWEEN_STEPS | has not begun, or asks for a step | IN_STEP, LEFT, ENDED | saves, or cuts an evaluation |
| IN_STEP | has a batch, whose step is not done | AFTER_STEP, BETWEEN_STEPS, LEFT | waits for BETWEEN_STEPS |
| AFTER_STEP | has done the step; it logs, evaluates, saves | BETWEEN_STEPS, LEFT | waits too, or cuts a validation |
| LEFT | was left with `break` or `return` | ENDED, BETWEEN_STEPS | cuts an evaluation, or else is ignored |
| ENDED | is over, and its last step is saved | BETWEEN_STEPS | cuts an evaluation, or else is ignored |
| STOPPING | has begun its last save, from any phase | nothing | changes nothing |

A step is done once `Task.step` has ended, or the loop calls `track` or `save`. The generators are seeded before the
loop, before each step and after the last, so that the loop's own draws are the same in every launch and on every rank.

A signal's handler only notes it. The ranks agree on it between steps, and within an evaluation that is given
`stop=run.stopping`. A validation is cut only if a resume will redo it, which `should_stop_evaluating` decides.

Once STOPPING, nothing that the loop does is recorded. After a stop between steps it gets one more step while the save
is written, for the fingerprint that the resume compares with. Then `Interrupted` leaves the loop, and the process
exits with 128 + the signal. `stop_at` and `max_minutes` stop in the same way, with `EXIT_PAUSED`.
"""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from enum import IntEnum
from itertools import islice
from pathlib import Path
from signal import Signals as SignalName
from typing import Any, Protocol

import torch
from omegaconf import DictConfig

from scaffold.base.signals import Signals
from scaffold.distributed.collectives import all_reduce_max, is_main, world_size
from scaffold.files import write_text
from scaffold.folder.status import Status
from scaffold.records.recorder import Recorder
from scaffold.runs.metric_log import MetricLog
from scaffold.runs.run_state import RunState
from scaffold.training import Batch, Step
from scaffold.training.task import begin_step, end_step, generators_of
from scaffold.writers.base import Writers

log = logging.getLogger(__name__)

EXIT_PAUSED = 75  # an exit status. It is EX_TEMPFAIL, "try again later".
SYNCHRONIZE_EVERY = 500  # steps. It bounds how many tracked values are held, and how long a NaN can go unseen.
# A poll is a collective, so several ranks poll only after about so many seconds, or at most so many steps.
POLL_SECONDS = 0.25
POLL_STEPS = 32
PROFILED_STEPS = 10
STEPS_BEFORE_PROFILE = 5

Phase = IntEnum("Phase", ["BETWEEN_STEPS", "IN_STEP", "AFTER_STEP", "LEFT", "ENDED", "STOPPING"])
BETWEEN_STEPS, IN_STEP, AFTER_STEP, LEFT, ENDED, STOPPING = Phase
TRANSITIONS = {
    BETWEEN_STEPS: {IN_STEP, LEFT, ENDED, STOPPING},
    IN_STEP: {AFTER_STEP, BETWEEN_STEPS, LEFT, STOPPING},
    AFTER_STEP: {BETWEEN_STEPS, LEFT, STOPPING},
    LEFT: {ENDED, BETWEEN_STEPS, STOPPING},
    ENDED: {BETWEEN_STEPS, STOPPING},
    STOPPING: set(),
}


class Interrupted(BaseException):
    """The run has saved, and leaves the loop. It is no Exception, so that the loop's own handlers let it pass."""

    def __init__(self, code: int, summary: Status, out_of_time: bool) -> None:
        self.code = code  # the exit status
        self.summary = summary
        self.out_of_time = out_of_time


class Observer(Protocol):
    """Is shown each step, on every rank: before the loop gets it, and when it has returned its values."""

    def before_step(self, batch: Batch) -> None: ...

    def after_step(self, step: int, values: Mapping[str, Any], phase: Phase) -> None: ...


class Loop:
    """Hands out the steps, and decides when to stop. Every rank makes the same calls."""

    def __init__(self, config: DictConfig, signals: "StopSignals", metrics: MetricLog, recorder: Recorder) -> None:
        self.step = 0  # the one in progress or, between steps, the last one done
        self.phase = BETWEEN_STEPS
        self.stop: Interrupted | None = None  # from STOPPING on
        self._config = config
        self._seed = config.seed  # A look-up in the config is too slow for every step.
        self._signals = signals
        self._metrics = metrics
        self._recorder = recorder
        self._reported: list[str] = []  # the splits of this step's evaluations
        self._only_validates: bool | None = None  # None until the loop has reported anything
        self._updates_at_save = math.inf  # of a step that the loop has saved before it was known to be done

    def begin(self, state: RunState, observer: Observer, restored_step: int, eval_every: int | None) -> None:
        self.step = restored_step
        self._restored_step = restored_step
        self._state = state
        self._observer = observer
        self._eval_every = eval_every
        # Repeating the command of a run whose loop was left does not train on; `resume=` does.
        self.was_left_here = 0 < restored_step == self._recorder.status.loop_left_at and self._config.resume is None

    @property
    def owes_evaluation(self) -> bool:
        progress = self._metrics.progress
        if self.step == 0:
            return (self._config.evaluate_first or self._state.train.steps == 0) and "val" not in self._reported
        return progress.cut_short or progress.evaluated < self.step == self._state.train.steps

    @property
    def wants_save(self) -> bool:
        is_best = self._metrics.progress.best_step == self.step
        return is_best or self._state.is_milestone(self.step) or self._signals.save_due

    def steps(self) -> Iterator[tuple[Step, Batch]]:
        self.raise_if_stopping()
        self._enter(BETWEEN_STEPS)
        if self.was_left_here:
            self.was_left_here = False
            self._enter(LEFT)
            return
        if self._metrics.progress.cut_short:
            log.warning("A signal cut step %d's evaluation short; check `run.owes_evaluation` to redo it.", self.step)
        batches = self._batches()
        last_step = self._state.train.steps
        stop_at = self._config.stop_at
        while self.step < last_step and not self._metrics.is_out_of_patience:
            self._signals.poll_if_due()
            has_done_none = self.step == self._restored_step
            is_out_of_time = self._signals.out_of_time and not has_done_none  # Each launch gets at least one step.
            if self._signals.agreed_signal or self.step == stop_at or is_out_of_time:
                stop = self._begin_stop()
                if has_done_none:  # There is no new checkpoint to give a fingerprint.
                    raise stop
            elif self.step % SYNCHRONIZE_EVERY == 0:
                self._state.synchronize()
            step, batch = self._metrics.next_batch(batches)
            if has_done_none:
                self._state.guards.before_first_step(batch)
            yield from self._hand_out(step, batch)
            if has_done_none:
                self._state.guards.after_first_step(batch)
                self._state.prepare_to_save()
        if self._metrics.is_out_of_patience:
            log.info("Stopping early, with no improvement since step %s.", self._metrics.progress.best_step)
        else:
            next(batches, None)  # A profile that reaches to the last step is written now.
        self.end()

    def count_step(self) -> None:
        """The step in progress is done, even if the loop is left now."""
        if self.phase is IN_STEP:
            self._enter(AFTER_STEP)

    def seed_draws(self, *key: int | str) -> None:
        task = self._state.task
        generators_of(task).reseed(self._seed, "loop", *key, device=task.recipe.device)

    def save_as_asked(self) -> None:
        """For the script's own call, which may follow a change that it wants saved."""
        if self.phase not in (BETWEEN_STEPS, STOPPING) and self.step and self._state.is_saved(self.step):
            self._state.warn_of_changes_since_save(self.step)
        if self.phase is IN_STEP:
            self._updates_at_save = self._batch.updates
        self.save()

    def save(self) -> None:
        if self.phase is not STOPPING and not self._state.is_saved(self.step):
            self.count_step()
            self._state.save(self.step)
            self._signals.restart_save_clock()

    def report(self, split: str, results: Mapping[str, Any] | None) -> None:
        self.raise_if_stopping()
        self._state.synchronize()
        if results is None:
            raise self._stop_in_evaluation(split)
        self._metrics.write_evaluation(split, results, self.step)
        self._reported.append(split)
        if split == "val" and self._metrics.progress.best_step == self.step == 0:
            self._state.save_baseline()
        if split == "val" and self._state.is_saved(self.step) and (self.step or self._state.has_baseline):
            self._state.point_to_best()

    def should_stop_evaluating(self) -> bool:
        """After a step, a resume redoes only the validation. So the loop must be seen to report that and no more."""
        if self.phase is STOPPING:
            return True
        if not self._signals.received or self.phase is IN_STEP:  # A save would count the step as done.
            return False
        if self.phase is not AFTER_STEP:
            return True
        is_validation = self._only_validates and not self._reported and self._current.due(self._eval_every)
        return bool(is_validation) and not self._state.is_saved(self.step)

    def end(self) -> None:
        """Training is over. A loop that was left early is recorded first, so that a repeat does not train on."""
        self.raise_if_stopping()
        self._leave()
        self._record_early_end()
        self._enter(ENDED)
        self.save()
        if self._state.train.steps == 0:
            self._state.save_baseline()
        self.seed_draws("end")

    def raise_if_stopping(self) -> None:
        if self.stop:
            raise self.stop

    def _enter(self, phase: Phase) -> None:
        if self.phase is not STOPPING and self.phase is not phase:
            assert phase in TRANSITIONS[self.phase], f"{self.phase.name} cannot lead to {phase.name}."
            self.phase = phase

    def _batches(self) -> Iterator[tuple[Step, Batch]]:
        train = self._state.train
        for _ in train.source.replay(self.step):
            self._signals.poll_if_due()
            if self._signals.agreed_signal:
                raise self._begin_stop()
        self._state.guards.before_reading(self.step)
        batches = train.after(self.step)
        if self._config.diagnose.profile and is_main():
            folder = self._recorder.folder.path / "profile"
            return _profiled(batches, train.steps - self.step, folder, self._state.task.recipe.device)
        return batches

    def _hand_out(self, step: Step, batch: Batch) -> Iterator[tuple[Step, Batch]]:
        self._observer.before_step(batch)
        batch.after_step = self._after_step
        self.step = batch.step
        self._current = step
        self._batch = batch
        self._reported = []
        self._enter(IN_STEP)
        self.seed_draws(batch.step)
        begin_step(self._state.task, batch)
        try:
            yield step, batch
        except GeneratorExit:
            self._leave()
            raise
        if batch.after_step is not None:  # The loop has not called `Task.step`.
            end_step(self._state.task)
            self._after_step({})
        self.raise_if_stopping()
        if self._reported and self._only_validates is not False:
            self._only_validates = self._reported == ["val"] and step.due(self._eval_every)
        self._enter(BETWEEN_STEPS)

    def _after_step(self, values: Mapping[str, Any]) -> None:
        self._batch.after_step = None
        if self._batch.updates > self._updates_at_save:
            log.warning(
                "Step %d was saved before its update, which a resume would skip. Put `run.save()`, and any validation, "
                "below the update.",
                self.step,
            )
        self._updates_at_save = math.inf
        self.count_step()
        self._observer.after_step(self._batch.step, values, self.phase)
        self.raise_if_stopping()

    def _leave(self) -> None:
        if self.phase is IN_STEP and not self._batch.updates:
            self.step -= 1
        if self.phase in (IN_STEP, AFTER_STEP):
            self._enter(LEFT)

    def _record_early_end(self) -> None:
        last_step = self._state.train.steps
        if self.phase is LEFT and self.step < last_step:
            self._recorder.update(Status(loop_left_at=self.step))
            log.info("%s", describe_early_end(self._recorder.folder.path, self.step, last_step))

    def _stop_in_evaluation(self, split: str) -> Interrupted:
        """A resume redoes a step's validation. For any other evaluation, it must go back to the last checkpoint."""
        self._signals.poll()
        is_in_loop = self.phase in (IN_STEP, AFTER_STEP)
        if is_in_loop and self._state.is_saved(self.step):
            log.warning("Step %d was saved before its %s evaluation, so a resume will not redo that.", self.step, split)
        can_redo = split == "val" and not (is_in_loop and self._reported)
        self._metrics.progress.cut_short |= can_redo
        self._record_early_end()
        return self._begin_stop(save=can_redo)

    def _begin_stop(self, save: bool = True) -> Interrupted:
        if save:
            self.save()
        summary = Status(step=self._state.checkpointer.saved_step)
        if summary.step == self.step:
            summary = self._metrics.progress.summary(self.step)
        signal = self._signals.agreed_signal
        limit = "max_minutes" if self._signals.out_of_time else "stop_at"
        summary = summary.replace(stopped_by=SignalName(signal).name if signal else limit)
        self.stop = Interrupted(128 + signal if signal else EXIT_PAUSED, summary, self._signals.out_of_time)
        self._metrics.writers = Writers()
        self._enter(STOPPING)
        return self.stop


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
        self._saved_at = time.monotonic()
        self.save_due = False

    def _has_news(self) -> bool:
        is_save_due = time.monotonic() - self._saved_at > self._save_seconds
        return bool(self.signals.received) or is_save_due or time.time() > self.deadline


def describe_early_end(folder: Path, step: int, last_step: int) -> str:
    return f"The loop was left early: it ended at step {step} of {last_step}. To go on, launch with resume={folder}"


def _profiled(steps: Iterator[Any], remaining: int, folder: Path, device: torch.device) -> Iterator[Any]:
    """For `diagnose.profile`: yield the `remaining` steps, and profile a few of them into `folder`."""
    yield from islice(steps, min(STEPS_BEFORE_PROFILE, max(remaining - PROFILED_STEPS, 0)))
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        yield from islice(steps, PROFILED_STEPS)
    order = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    table = profile.key_averages().table(sort_by=order, row_limit=15)
    folder.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(folder / "trace.json"))
    write_text(folder / "top_ops.txt", table)
    log.info("%s\nThe trace is %s", table, folder / "trace.json")
    yield from steps
