"""`Run`, the object that `train.py` calls.

`Run.start` builds the task and the data, and restores the checkpoint. Most other methods forward to `Loop` in
`loop.py`, which yields the steps and saves through `RunState` in `run_state.py`.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import torch
from omegaconf import DictConfig, OmegaConf, read_write

from scaffold.base.findings import Refusal
from scaffold.base.formats import RULES, flatten
from scaffold.base.markers import Handle
from scaffold.base.patterns import matches
from scaffold.base.secrecy import masked_value
from scaffold.building.build import Built, build, module_sizes
from scaffold.building.data import Data, build_source
from scaffold.building.origins import hash_of_data, hash_of_env_numbers, initial_weights, record_of_weights
from scaffold.checks.base import Check, Checks
from scaffold.checks.edits import EditCheck
from scaffold.checks.loss_reduction import LossReductionCheck
from scaffold.checks.own_optimizer import OwnOptimizerCheck
from scaffold.checks.resume import ResumeCheck
from scaffold.checks.settings import ConfigCheck, MpsEmbeddingCheck, StartupNotes
from scaffold.checks.splits import SameSplitsCheck
from scaffold.checks.streams import StreamCheck
from scaffold.checks.trace import Trace, is_trace_requested
from scaffold.checks.trial_evaluation import TrialEvaluation
from scaffold.checks.weights import WeightsCheck
from scaffold.config.changes import as_stored
from scaffold.config.monitor import check_mode_is_known
from scaffold.config.resolve import as_written
from scaffold.distributed.collectives import barrier, is_main
from scaffold.errors import Failure, Mistake
from scaffold.folder.status import Launch, Status
from scaffold.loading.plan import Period, sizes_after
from scaffold.mirror.mirror import Mirror
from scaffold.records.recorder import Recorder
from scaffold.runs.inspection import Inspected, InspectedLoop, Inspector, Request
from scaffold.runs.loop import ENDED, Loop
from scaffold.runs.loop_variables import user_frames
from scaffold.runs.lost_state import LostStateCheck
from scaffold.runs.norm_log import NormLog
from scaffold.runs.run_state import RunState
from scaffold.runs.stopping import Interrupted, StopSignals
from scaffold.state.objects import code_objects_in
from scaffold.training import Batch, Step, Task
from scaffold.writers.base import RunInfo, Writers

log = logging.getLogger(__name__)


class EarlyFailure(Failure):
    """A finding has stopped a launch within its first step. It exits like bad input, but is recorded as a failure."""


class Run(Handle):
    """A run's folder, writers, checkpoints and stop signals. Every rank must make the same calls."""

    def __init__(
        self,
        config: DictConfig,
        device: torch.device,
        signals: StopSignals,
        recorder: Recorder,
        open_log_file: Callable[[], None],
        mirror: Mirror | None,
        start_step: int,
    ) -> None:
        OmegaConf.set_readonly(config, True)
        self.config = config
        """The config, read-only. After `start`, lengths such as `3ep` are in steps."""
        self.folder = recorder.folder.path
        """The run folder."""
        self.device = device
        """This process's device."""
        self.every = SimpleNamespace()
        """The intervals under `every` in the config, for `step.due`. These are faster to read than the config."""
        for name in config.every:
            setattr(self.every, name, OmegaConf.select(config.every, name, throw_on_resolution_failure=False))
        self._signals = signals
        self._recorder = recorder
        self._open_log_file = open_log_file
        self._mirror = mirror
        self._start_step = start_step  # the step of the checkpoint to restore, or 0 for a new run
        self._inspection = Request.from_environment()  # set if `scaffold replay` or the like has started the launch
        self._cleanup = ExitStack()
        self._started: tuple[RunState, Loop] | None = None

    def start(self) -> tuple[Task, Data]:
        """Build the task and its data, and restore the newest valid checkpoint if there is one."""
        written = as_stored(self.config)
        monitor = SimpleNamespace(metric=self.config.monitor.metric, mode=self.config.monitor.mode)
        config, task, data, for_loading = self._build()
        self._recorder.status |= for_loading
        self._cleanup.callback(data.close)
        if not self._start_step and not self._inspection:
            Checks([ConfigCheck(config, self.config, data)]).run("at_start")
        self._expose_resolved_config(config, data)

        state = RunState(config, task, data, self._recorder)
        state.metrics.unmonitored_steps = self._also_evaluate_at(config.halving.at, data.train.steps)
        sizes = data.train.plan.sizes if data.train.batch_sampler is None else ()
        launch = self._recorder.describe_launch(written, self.device, self._start_step, sizes)
        unedited = launch.replace(edited=[])
        if self._inspection:  # Its scratch folder has no record of the code to compare with.
            unedited = unedited.replace(drift=[])
        begin = partial(self._begin, written, unedited)
        if self._inspection or is_trace_requested():
            launch = unedited
        edit = EditCheck(launch, config.code, self._recorder, begin)
        if self._start_step:
            with edit.explaining_errors():
                state.restore(self._start_step)
        else:
            state.task_state.check_storable()
        # This comes after the restore, because a checkpoint can tell whether an IterableDataset shards itself.
        for stream in data.streams():
            stream.require_sharded()
        stop_at = config.stop_at
        if is_trace_requested():
            stop_at = self._shorten_for_trace(data, stop_at)
        checks = Checks(self._choose_checks(state, data, stop_at, edit))
        checks.run("at_start")
        check_mode_is_known(monitor)
        if self._inspection:
            loop = InspectedLoop(state, checks, self._signals, self.every.eval, stop_at)
            loop.saves = self._inspection.saves
            self._started = state, loop
        else:
            self._started = state, Loop(state, checks, self._signals, self.every.eval, stop_at)

        # Nothing above writes to the run folder, so an error up to here leaves the folder untouched.
        if edit.is_pending:
            self.writers.hold()
        else:
            begin()
        self._loop.seed_rngs("start")
        return task, data

    def steps(self) -> Iterator[tuple[Step, Batch]]:
        """Yield each remaining step with its batch.

        Between two steps, a stop signal or a limit such as `stop_at` saves the run and stops it.
        """
        yield from self._loop.steps()
        if self._loop.phase is ENDED and self._state.metrics.has_unwritten_means:  # Training ended between two logs.
            self.log()

    @property
    def step(self) -> int:
        """The step in progress or, between steps, the last one done."""
        return self._loop.step if self._started else 0

    @property
    def writers(self) -> Writers:
        """One object that forwards to all of the config's writers. On ranks other than 0, it writes nothing."""
        return self._state.metrics.writers if self._started else Writers()

    @property
    def owes_evaluation(self) -> bool:
        """Whether to validate before the loop: for `evaluate_first`, or to redo a validation that was interrupted."""
        return self._loop.owes_evaluation

    @property
    def wants_save(self) -> bool:
        """Whether this step is among the best, or `checkpoint.keep_every` or `checkpoint.minutes` asks for a save.

        The run saves such a step by itself.
        """
        return self._loop.wants_save

    def stopping(self) -> bool:
        """Return whether an evaluation should stop now, because a signal has come and a resume will redo it."""
        return self._loop.should_stop_evaluating()

    def track(self, values: Mapping[str, Any]) -> None:
        """Add a step's values to the means that `log` writes."""
        self._loop.track(values)

    def log(self) -> None:
        """Write the training means since the last call."""
        self._loop.log()

    def report(self, split: str, results: Mapping[str, Any] | None) -> None:
        """Write the results of `evaluate`. Those of "val" decide which checkpoint is the best.

        `evaluate` returns None if a signal interrupted it. Reporting that saves and stops the run.
        """
        self._loop.report(split, results)

    def save(self) -> None:
        """Save this step in the background, once the body of the loop has ended.

        After the loop, whose last step is always saved, this writes a changed task into the folder `after_training`.
        """
        self._loop.save_on_request()

    def load_best(self) -> bool:
        """End the training, and give the task its best weights. Returns False if that checkpoint is damaged."""
        self._loop.end()
        return self._state.load_best(self.step)

    def finish(self) -> Status:
        """Save, and mark the run as finished. The launcher calls this when `train` returns."""
        self._loop.end()
        progress = self._state.metrics.progress
        self._state.checkpointer.add_plain_weights(self.step, progress.best_step)
        self.writers.finish(progress.metrics)
        self.writers.sync()
        summary = progress.summary(self.step)
        self._close(summary.replace(status="finished"))
        barrier()
        return summary

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._cleanup:
            if self._started and self._loop.stop and not isinstance(error, Inspected):
                self._complete_stop(self._loop.stop, error)
            elif isinstance(error, Exception):
                self.writers.fail()
        # A `Mistake` tells the caller that the folder is untouched, so after the first write it becomes a `Failure`.
        if isinstance(error, Mistake) and self._recorder.has_begun:
            is_early = isinstance(error, Refusal) and self._loop.has_just_begun
            raise (EarlyFailure if is_early else Failure)(str(error)) from error

    @property
    def _state(self) -> RunState:
        return self._parts_after_start()[0]

    @property
    def _loop(self) -> Loop:
        return self._parts_after_start()[1]

    def _parts_after_start(self) -> tuple[RunState, Loop]:
        if self._started is None:
            raise Mistake("The training function must call `task, data = run.start()` first.")
        return self._started

    def _build(self) -> Built:
        """Build the data and the task. A new run also records which data and which initial weights it began with."""
        config = self.config
        recorder = self._recorder
        source = build_source(config)
        sizes_for = partial(sizes_after, recorder.history.sizes, self._start_step, recorder.history.changes)
        if self._start_step:
            has_other_data = any(matches(key, "data") for key in recorder.history.changes)
            known_epochs = "" if has_other_data else recorder.status.known_epochs
            return build(config, self.device, source, None, sizes_for, recorder.status.rules, known_epochs)
        rules = self._inspection.rules if self._inspection else RULES
        recorder.status |= Status(rules=rules, allowed=[])
        if is_main():
            recorder.status |= Status(data_digest=hash_of_data(config, source))
        with initial_weights(config, recorder.status) as weights:
            built = build(config, self.device, source, weights, sizes_for, rules)
            if is_main():
                initial = record_of_weights(config, weights)
                recorder.status |= Status(initial=initial, numbers_digest=hash_of_env_numbers(built.config))
        return built

    def _expose_resolved_config(self, resolved: DictConfig, data: Data) -> None:
        """Write the resolved values, such as `3ep` in steps, into `run.config` and `run.every`.

        Both objects are changed in place, because the user may have taken a reference to them before `start`.
        """
        before = as_written(self.config)
        with read_write(self.config):
            for key, value in as_written(resolved).items():
                if value != before[key]:
                    self.config[key] = value
        for name in resolved.every:
            setattr(self.every, name, data.periods.get(f"every.{name}", resolved.every[name]))

    def _also_evaluate_at(self, steps: list[int], last_step: int) -> set[int]:
        """Make `every.eval` due at these steps too, and return those at which it was not."""
        every = self.every.eval
        added = {step for step in steps if step < last_step and not Step(step).due(every)}
        if added:
            self.every.eval = Period.with_steps(every or last_step, added)
        return added

    def _choose_checks(self, state: RunState, data: Data, stop_at: int, edit: EditCheck) -> list[Check]:
        config = state.config
        task = state.task
        if self._inspection:
            return [state.workers, Inspector(self._inspection, state)]
        loss_check = LossReductionCheck(task, data)
        checks: list[Check] = [SameSplitsCheck(state.splits, data), state.workers]
        if self.every.norms is not None:
            checks.append(NormLog(task, state.metrics, self.every.norms, data.train.steps))
        if self._start_step == 0:
            checks += [
                OwnOptimizerCheck(task),
                MpsEmbeddingCheck(task),
                TrialEvaluation(task, data, config.monitor.metric, tries_test=_reports_test_split()),
                StreamCheck(data),
                StartupNotes(task, data),
            ]
        checks.append(WeightsCheck(task))
        if is_trace_requested():
            return [*checks, loss_check, Trace(loss_check, state.restored.lost, last_step=stop_at)]
        # A resume may split the batch in a way that the first launch did not.
        history = self._recorder.history
        is_split_anew = history.processes_changed_since(len(history.earlier)) or "batch.micro" in history.changes
        if self._start_step == 0 or (is_split_anew and task.recipe.rules >= 2):
            checks.append(loss_check)
        resume_check = ResumeCheck(task, state.restored, state.checkpointer, self._recorder, config.determinism, edit)
        return [edit, *checks, resume_check, LostStateCheck(resume_check, state.script)]

    def _shorten_for_trace(self, data: Data, stop_at: int) -> int:
        """Return the step to stop at under `scaffold check`, which runs only a few steps and records a trace of them.

        In a branch, `stop_at` counts from the parent's checkpoint. Each of the first two steps skips an epoch of data.
        """
        parent = self._recorder.status.parent
        first_step = parent.step if parent else 0
        data.train.source.leap_over_epochs(first_step, data.train.steps)
        return first_step + stop_at

    def _begin(self, written: dict[str, Any], launch: Launch) -> None:
        """Start to write into the run folder. After an edit, this waits until the redone step has been compared."""
        if self._mirror:
            self._mirror.upload.claim(self._recorder.status.running(launch))
        self._recorder.has_begun = True
        self._open_log_file()
        if is_main():
            self._open_folder(written, launch)
        self._cleanup.callback(self._state.checkpointer.close)
        barrier()  # No rank may write shards while rank 0 is removing a killed launch's leftovers.

    def _open_folder(self, written: dict[str, Any], launch: Launch) -> None:
        """On rank 0: record this launch, take the folder back to how it was at the checkpoint, and open the writers."""
        state = self._state
        train = state.train
        step = self._start_step
        progress = state.metrics.progress
        status = progress.summary(step).replace(steps=train.steps, samples_per_epoch=train.source.epoch_length)
        if train.batch_sampler is not None:
            status = status.replace(known_epochs=train.describe_epochs())
        left_at = self._recorder.status.loop_left_at
        if left_at is not None and (left_at != step or not step or self.config.resume is not None):
            status = status.replace(loop_left_at=None)
        self._recorder.begin_launch(written, launch, status)
        if state.former_best is not None:
            self._recorder.folder.checkpoints.protect(state.former_best, "The best step on an earlier validation set.")
        if step:
            state.point_to_best()
        state.checkpointer.remove_leftovers(progress.best_steps)
        if step:
            log.info("Continuing after step %d in %s", step, self.folder)
        else:
            log.info("Starting in %s", self.folder)

        if self._mirror:
            self._mirror.start(lambda: self._recorder.status, self._recorder.update)
            self._cleanup.callback(self._mirror.close)  # It is added before the writers, so it closes after them.
        writers = {}
        if not is_trace_requested():
            writers = state.metrics.build_writers(state.config.writers, self.folder, step)
        self._cleanup.enter_context(self.writers)
        shown_config = flatten(masked_value("", written))
        sizes = module_sizes(state.task)
        has_changed = step == 0 or launch.changes_training
        info = RunInfo(self._recorder.status.id, self.folder, shown_config, sizes, step, train.steps, has_changed)
        self.writers.release(writers, info)

    def _complete_stop(self, stop: Interrupted, error: BaseException | None) -> NoReturn:
        """Wait for the last save, mark the run as interrupted, and raise `stop`.

        After a stop, the loop runs one extra step, as `loop.py` explains. An error in that step is only logged.
        """
        self._state.checkpointer.wait()
        self._close(stop.summary.replace(status="interrupted"))
        if self._mirror and self._mirror.failure:
            log.warning("%s", self._mirror.failure)
        if error is stop:
            with suppress(RuntimeError):  # Another rank had an error in the extra step, and has exited.
                barrier()
        else:
            log.debug("The step after the stop ended with %r, so it has no fingerprint.", error)
        raise stop

    def _close(self, ending: Status) -> None:
        log.debug("The run is %s at step %d.", ending.status, ending.step)
        self._recorder.update(ending)
        self._cleanup.close()


def _reports_test_split() -> bool:
    """Return whether the user's running functions, or those inside them, have the text "test" for `run.report`."""
    return any("test" in code.co_consts for frame in user_frames() for code in code_objects_in(frame.f_code))
