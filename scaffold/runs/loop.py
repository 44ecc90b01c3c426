"""Hands the steps to the user's loop, and decides when to stop.

The `for` loop in `train.py` belongs to the user. `Loop` infers that loop's position, called its *phase*, from the calls
that the user makes on `run`.

| Phase | The user's loop | What a stop signal does |
|---|---|---|
| BETWEEN_STEPS | has not begun, or asks for a step | The run saves and stops, or an evaluation ends early. |
| IN_STEP | has a batch whose step is not done | Nothing, until a later phase. |
| AFTER_STEP | has done the step, and logs, evaluates or saves | A validation ends early; anything else waits. |
| LEFT | was left with `break` or `return` | An evaluation ends early; otherwise the run just finishes. |
| ENDED | is over, and its last step is saved | The same as in LEFT. |
| STOPPING | runs on while the last save is written | Nothing more. |

A step is saved when the loop asks for the next one, wherever in its body it has called `run.save()`. So a checkpoint
has the effect of every line, and a resume can begin at the top of the body.

A step is done once `Task.step` has returned, or the loop calls `track`. The RNGs are seeded before the loop, before
each step and after the last, so the loop's own random numbers are the same in every launch and on every rank.

A signal handler only records the signal. The ranks agree on it between steps, and inside an evaluation that was given
`stop=run.stopping`. A validation ends early only if a resume will redo it.

After a stop between steps, the loop runs one extra step while the save is written. That step's update is discarded, but
its *fingerprint*, the hashes of its batch and its results, is added to the checkpoint. The resume redoes the step and
compares the hashes (`checks/resume.py`). After the extra step, the loop's next call on `run` raises `Interrupted`, and
the process exits with 128 + the signal's number. `stop_at` and `max_minutes` stop in the same way, with `EXIT_PAUSED`.
"""

import logging
import signal
from collections.abc import Iterator, Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any

from scaffold.base.findings import Finding, is_allowed, report
from scaffold.checks.base import Checks
from scaffold.distributed.collectives import all_gather_object, barrier, is_main
from scaffold.folder.status import Status
from scaffold.runs.profiling import profiled
from scaffold.runs.run_state import RunState
from scaffold.runs.stopping import EXIT_PAUSED, Interrupted, StopSignals
from scaffold.state.hashing import hash_of
from scaffold.training import Batch, Step
from scaffold.training.stepper import stepper_of
from scaffold.writers.base import Writers

log = logging.getLogger(__name__)
SYNCHRONIZE_EVERY = 500  # steps. This limits how many tracked values are held, and how long a NaN can go unnoticed.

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


class Loop:
    """Owns the step number and the phase. Every rank makes the same calls."""

    def __init__(
        self, state: RunState, checks: Checks, signals: StopSignals, eval_every: int | None, stop_at: int | None
    ) -> None:
        self.step = state.restored.step  # the step in progress or, between steps, the last one done
        self.stop: Interrupted | None = None  # set once the phase is STOPPING
        self._state = state
        self._metrics = state.metrics
        self._recorder = state.recorder
        self._stepper = stepper_of(state.task)
        self._checks = checks
        self._signals = signals
        self._eval_every = eval_every
        self._stop_at = stop_at
        self._seed = state.config.seed  # Reading the config is too slow to do at every step.
        self._phase = BETWEEN_STEPS
        self._current = Step(self.step)
        self._unchecked: Batch | None = None  # the current batch, until the checks have seen the end of its step
        self._reported: list[str] = []  # the splits that the loop has reported in this step
        # This is True if each step that has reported anything has reported only "val", and when `every.eval` was due,
        # and nothing changed below the first validation. It is None until a step has reported.
        self._only_validates: bool | None = None
        self._state_after_validation: str | None = None  # a hash, from the first validation to the end of its step
        self._redoes_validation = False  # whether the script has asked for `owes_evaluation`
        self._is_save_requested = False
        self._best_weights: str | None = None  # their hash, if the loop has asked to save the best step
        self._steps_finished = 0  # in this launch
        # If the loop was left with `break` at this step, only `resume=` trains further; a repeated command does not.
        self.was_left_here = 0 < self.step == self._recorder.status.loop_left_at and state.config.resume is None

    @property
    def phase(self) -> Phase:
        """Where the user's loop is."""
        if self._phase is IN_STEP and self._stepper.batch is None:  # `Task.step` has ended the step.
            return AFTER_STEP
        return self._phase

    @property
    def has_just_begun(self) -> bool:
        """Whether training is under way, and this launch has finished no more than one step."""
        return self._steps_finished <= 1 and self.phase is not ENDED

    @property
    def owes_evaluation(self) -> bool:
        """Whether a validation is due before the first step of this launch."""
        self._redoes_validation = True
        last_step = self._state.train.steps
        if self.step == 0:
            return (self._state.config.evaluate_first or last_step == 0) and "val" not in self._reported
        progress = self._metrics.progress
        return progress.cut_short or progress.evaluated < self.step == last_step

    @property
    def wants_save(self) -> bool:
        """Whether this step is among the best, or `checkpoint.keep_every` or `checkpoint.minutes` asks for a save."""
        progress = self._metrics.progress
        is_best = progress.evaluated == self.step and self.step in progress.best_steps
        return is_best or self._state.is_milestone(self.step) or self._signals.save_due

    def steps(self) -> Iterator[tuple[Step, Batch]]:
        """Yield the remaining steps, each with its batch."""
        self._raise_if_stopping()
        self._enter(BETWEEN_STEPS)
        self._state.begin_loop()
        if self._is_save_requested:  # An earlier loop was left before its body had ended.
            self._save_within_loop()
        if self.was_left_here:
            self.was_left_here = False
            self._enter(LEFT)
            return
        if self._metrics.progress.cut_short and self.step < self._state.train.steps:
            message = f"A signal interrupted step {self.step}'s validation. Redo it `if run.owes_evaluation`."
            report(Finding("evaluation_not_redone", message))
        batches = self._open_batches()
        while self.step < self._state.train.steps and not self._metrics.is_out_of_patience:
            is_first = self.step == self._state.restored.step
            if self._should_stop(is_first):
                self._state.script.follow_position()
                stop = self._begin_stop()
                # The extra step follows, except before a launch's first step: no new checkpoint needs a fingerprint.
                if is_first:
                    raise stop
            elif self.step % SYNCHRONIZE_EVERY == 0:
                self._state.synchronize()
            if self._state.workers.stop_outdated_training():
                batches = self._state.train.after(self.step)
            step, batch = self._metrics.next_batch(batches)
            if is_first:
                self._checks.run("before_first_step", batch)
            yield from self._yield_step(step, batch)
            if is_first:
                self._checks.run("after_first_step", batch)
                self._state.prepare_to_save()
                self._state.script.end_first_step()
            self._steps_finished += 1
            if self._is_save_requested or self.wants_save:
                self._save_within_loop()
        if self._metrics.is_out_of_patience:
            best_step = self._metrics.progress.best_step
            log.info("Stopping early, with no improvement since step %s. To go on, raise monitor.patience.", best_step)
        else:
            next(batches, None)  # Exhausting the iterator writes a profile that reaches the last step.
        self.end()

    def track(self, values: Mapping[str, Any]) -> None:
        """Add a step's values to the running means. The step then counts as done, even if the loop is left."""
        self._metrics.track(values, self.step)
        self._run_checks_if_step_ended()
        if self._phase is IN_STEP:
            self._phase = AFTER_STEP

    def log(self) -> None:
        """Write the training means since the last call."""
        self._run_checks_if_step_ended()
        if self.phase is STOPPING:
            return
        self._state.synchronize()
        self._metrics.write_means(self.step, self._state.train.source.progress(self.step))
        self._recorder.refresh(Status(step=self.step, metrics=dict(self._metrics.progress.metrics)))

    def report(self, split: str, results: Mapping[str, Any] | None) -> None:
        """Write an evaluation's results. None means that a signal interrupted it, and stops the run."""
        self._run_checks_if_step_ended()
        self._raise_if_stopping()
        self._state.synchronize()
        if results is None:
            raise self._stop_in_evaluation(split)
        self._metrics.write_evaluation(split, results, self.step)
        self._reported.append(split)
        if split != "val":
            return
        if self._only_validates is None and self.phase is AFTER_STEP:
            self._state_after_validation = self._state.summary_hash()
        if self._metrics.progress.best_step == self.step == 0:
            self._state.save_step_zero()
        has_checkpoint = self.step > 0 or self._state.has_step_zero
        if has_checkpoint and self._state.is_saved(self.step) and self._recorder.has_begun:
            self._state.point_to_best()

    def save_on_request(self) -> None:
        """Carry out `run.save()`: within the loop at the end of its body, and otherwise at once."""
        self._run_checks_if_step_ended()
        if self.phase in (IN_STEP, AFTER_STEP):
            self._is_save_requested = True
            if self._metrics.progress.best_step == self.step:
                self._best_weights = self._hash_weights()
        elif self.phase in (LEFT, ENDED) and self._state.is_saved(self.step):
            self._state.save_after_training(self.step)
        else:
            self._save()

    def should_stop_evaluating(self) -> bool:
        """Return whether a signal has come, and the evaluation in progress may end early.

        After a step, a resume redoes only the validation. So an evaluation may end early there only once the loop has
        been seen to look at `owes_evaluation`, to report nothing else, and to change nothing below the validation.
        """
        if self.phase is STOPPING:
            return True
        if not self._signals.received or self.phase is IN_STEP:  # A save now would count the step as done.
            return False
        if self.phase is not AFTER_STEP:
            return True
        if not self._only_validates or not self._redoes_validation or self._reported:
            return False
        return self._current.due(self._eval_every)

    def end(self) -> None:
        """End the training, and save its last step."""
        self._run_checks_if_step_ended()
        self._raise_if_stopping()
        self._leave()
        self._stepper.follow_manual_updates()
        self._checks.run("at_end")
        self._record_early_end()  # This precedes the save, so that a repeated command never trains past a `break`.
        self._enter(ENDED)
        self._save()
        if self._state.train.steps == 0:
            self._state.save_step_zero()
        self._metrics.check_has_score()
        self.seed_rngs("end")

    def seed_rngs(self, key: int | str) -> None:
        """Seed the RNGs for the code in the user's loop, identically on all ranks."""
        self._stepper.rngs.reseed(self._seed, "loop", key, device=self._state.task.recipe.device)

    def _open_batches(self) -> Iterator[tuple[Step, Batch]]:
        train = self._state.train
        for _ in train.source.replay(self.step):  # An IterableDataset may have to be read up to its position.
            self._signals.poll_if_due()
            if self._signals.agreed_signal:
                raise self._begin_stop()
        if self.step < train.steps:
            self._checks.run("before_first_batch", self.step)
        batches = train.after(self.step)
        if self._state.config.diagnose.profile and is_main():
            folder = self._recorder.folder.path / "profile"
            return profiled(batches, train.steps - self.step, folder, self._state.task.recipe.device)
        return batches

    def _should_stop(self, is_first: bool) -> bool:
        self._signals.poll_if_due()
        is_out_of_time = self._signals.out_of_time and not is_first  # Each launch does at least one step.
        return bool(self._signals.agreed_signal) or self.step == self._stop_at or is_out_of_time

    def _yield_step(self, step: Step, batch: Batch) -> Iterator[tuple[Step, Batch]]:
        """Begin a step, yield it to the user's loop, and finish it when the loop asks for the next."""
        self._checks.run("before_step", batch)
        self.step = batch.step
        self._current = step
        self._unchecked = batch
        self._reported = []
        self._enter(IN_STEP)
        self.seed_rngs(batch.step)
        self._stepper.begin(batch)
        try:
            yield step, batch
        except GeneratorExit:
            self._leave()
            raise
        if self._stepper.batch is not None:
            self._stepper.end_manual_step()
        self._run_checks_if_step_ended()
        self._raise_if_stopping()
        if self._reported and self._only_validates is not False:
            self._only_validates = self._reported == ["val"] and step.due(self._eval_every)
        if self._state_after_validation is not None:
            has_changed = self._state_after_validation != self._state.summary_hash()
            self._state_after_validation = None
            if any(all_gather_object(has_changed)):
                self._only_validates = False
        self._enter(BETWEEN_STEPS)

    def _run_checks_if_step_ended(self) -> None:
        """Run the `after_step` checks if the step has ended since the loop's last call on `run`.

        If that was the extra step after a stop, raise `Interrupted` to leave the user's loop.
        """
        batch = self._unchecked
        if batch is None or self._stepper.batch is not None:
            return
        self._unchecked = None
        if batch.record.has_nonfinite_update:
            self._metrics.note_skipped(self.step)
        self._checks.run("after_step", batch, self._stepper.last_values)
        self._raise_if_stopping()

    def _save_within_loop(self) -> None:
        self._state.script.follow_position()
        self._save()

    def _save(self) -> None:
        """Save the current step. If a check has a finding, stop the run once the step is safe on the disk."""
        self._is_save_requested = False
        if self.phase is STOPPING or self._state.is_saved(self.step):
            return
        self._state.synchronize()  # This comes first, because a non-finite loss is the more useful error to raise.
        findings = [*self._checks.find("before_save", self.step), *self._check_best_weights()]
        refused = [finding for finding in findings if not is_allowed(finding)]
        if not refused:
            for finding in findings:
                report(finding)
        self._state.save(self.step, refused)
        self._signals.restart_save_clock()
        if refused:
            self._state.checkpointer.wait()
            barrier()
            report(refused[0])

    def _check_best_weights(self) -> Iterator[Finding]:
        requested, self._best_weights = self._best_weights, None
        if requested is not None and any(all_gather_object(requested != self._hash_weights())):
            message = (
                f"Step {self.step} is the best, but a line below `run.save()` changes the weights, so its checkpoint "
                "does not have those that were validated. Move that line above the validation."
            )
            yield Finding("changed_after_save", message)

    def _hash_weights(self) -> str:
        return hash_of(list(self._state.task.model.parameters()))

    def _leave(self) -> None:
        """Note that the user's loop was left. A step that has made no update by then does not count."""
        if self.phase is IN_STEP and self._unchecked is not None and not self._unchecked.record.updates:
            self.step -= 1
        if self.phase in (IN_STEP, AFTER_STEP):
            self._enter(LEFT)

    def _record_early_end(self) -> None:
        last_step = self._state.train.steps
        if self.phase is LEFT and self.step < last_step:
            self._recorder.update(Status(loop_left_at=self.step))
            log.info("%s", describe_early_end(self._recorder.folder.path, self.step, last_step))

    def _stop_in_evaluation(self, split: str) -> Interrupted:
        """Begin the stop after a signal has interrupted an evaluation, and return the exception to raise.

        A resume can redo a step's validation, so that step is saved. After any other evaluation nothing is saved, and
        the resume goes back to the last checkpoint.
        """
        self._signals.poll()
        is_in_loop = self.phase in (IN_STEP, AFTER_STEP)
        can_redo = split == "val" and not (is_in_loop and self._reported)
        if can_redo:
            self._metrics.progress.cut_short = True
        self._record_early_end()
        return self._begin_stop(save=can_redo)

    def _begin_stop(self, save: bool = True) -> Interrupted:
        """Start the last save, and record nothing from then on. Returns the exception that will leave the loop."""
        if save:
            self._save()
        summary = Status(step=self._state.checkpointer.saved_step)
        if summary.step == self.step:
            summary = self._metrics.progress.summary(self.step)
        number = self._signals.agreed_signal
        if number:
            code = 128 + number
            cause = signal.Signals(number).name
        else:
            code = EXIT_PAUSED
            cause = "max_minutes" if self._signals.out_of_time else "stop_at"
        self.stop = Interrupted(code, summary.replace(stopped_by=cause), self._signals.out_of_time)
        self._metrics.writers = Writers()
        self._enter(STOPPING)
        return self.stop

    def _raise_if_stopping(self) -> None:
        if self.stop:
            raise self.stop

    def _enter(self, phase: Phase) -> None:
        current = self.phase
        if current is STOPPING:
            return
        assert phase is current or phase in TRANSITIONS[current], f"{current.name} cannot lead to {phase.name}."
        self._phase = phase


def describe_early_end(folder: Path, step: int, last_step: int) -> str:
    """Return the message for a run whose loop was left with `break`."""
    return f"The loop was left early: it ended at step {step} of {last_step}. To go on, launch with resume={folder}"
