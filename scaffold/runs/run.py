"""What `train.py` talks to."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import torch
from omegaconf import DictConfig, OmegaConf

from scaffold.checkpoint.checkpointer import CheckpointManager, SaveRequest
from scaffold.config.changes import as_stored
from scaffold.distributed import barrier, is_main
from scaffold.errors import Failure, Mistake, listed
from scaffold.formats import flatten
from scaffold.loading.batches import Period
from scaffold.runs.build import Data, build, check_before_training, module_sizes
from scaffold.runs.loop import PAUSED, Interrupted, Iteration, LoopWatcher, StopSignals, describe_early_end, profiled
from scaffold.runs.metric_log import MetricLogger, SpeedMeter
from scaffold.runs.recorder import RunRecorder
from scaffold.runs.resume import check_changes_are_used, follows_config, restore, step_to_continue_after
from scaffold.runs.state import Progress, RunState
from scaffold.runs.verify import ResumeVerifier, Trace, batch_digests, fingerprint
from scaffold.secrecy import masked_value
from scaffold.training import Batch, Learner, Step, Task
from scaffold.training.metrics import SKIPPED
from scaffold.writers import RunInfo, Writers

log = logging.getLogger(__name__)
SYNCHRONIZE_EVERY = 500  # steps. It bounds how many tracked values are held, and how long a NaN can go unseen.


class Run:
    """A run's folder, writers, checkpoints and stop signals. Every rank makes the same calls."""

    def __init__(
        self,
        config: DictConfig,
        device: torch.device,
        stop: StopSignals,
        recorder: RunRecorder,
        open_log_file: Callable[[], None],
    ) -> None:
        self.config = config
        self.folder = recorder.folder.path
        self.device = device
        # A look-up in the config is too slow for every step. What rests on the data's length is set by `start`.
        periods = {
            name: OmegaConf.select(config.every, name, throw_on_resolution_failure=False) for name in config.every
        }
        self.every = SimpleNamespace(**periods)
        self._patience = config.monitor.patience
        self._recorder = recorder
        self._open_log_file = open_log_file
        self._progress = Progress()
        self._logger = MetricLogger(self._progress, SpeedMeter(config.batch.size, device))
        self._stop = stop
        self._loop = LoopWatcher(None)
        self._restored_step = 0
        self._ends_where_restored = False  # whether an earlier launch left the loop at the restored step
        self._pending_stop: Interrupted | None = None
        self._has_written = False
        self._cleanup = ExitStack()

    def start(self) -> tuple[Task, Data]:
        """Build the task and its data, in the state of the newest sound checkpoint if there is one."""
        config = self.config
        self._restored_step = step_to_continue_after(self._recorder, config)
        stored_config = as_stored(config)  # taken before building turns its lengths into steps
        task, data = build(config, self.device, fresh=not self._restored_step)
        self._cleanup.callback(data.close)
        periods = {text: Period(length) for text, length in data.exact_lengths.items()}
        for name, typed in stored_config["every"].items():
            if isinstance(typed, str):  # a length in epochs, or an interpolation
                setattr(self.every, name, periods.get(getattr(self.every, name), config.every[name]))
        self._loop = LoopWatcher(self.every.eval)
        self._task = task
        self._state = RunState(task, data.train, self._progress)
        self._learners = list(task.parts(Learner).values())
        self._checkpoints = CheckpointManager(
            self._recorder.folder.checkpoints,
            task,
            keep=config.checkpoint.keep,
            keep_every=periods.get(stored_config["checkpoint"]["keep_every"], config.checkpoint.keep_every),
            timeout=config.distributed.timeout,
            frozen_once=config.checkpoint.frozen == "once",
        )
        self._verifier = ResumeVerifier(self._checkpoints, self._recorder, config.determinism, self.device)
        self._trace = Trace.if_requested(task, data.train.dataset)
        if self._restored_step:
            self._restore(self._restored_step)
        else:
            self._state.task_state.check_storable()
            check_before_training(task, data, config.monitor.metric)
        self._has_written = True
        self._open_log_file()
        if is_main():
            self._open_folder(stored_config)
        self._cleanup.callback(self._checkpoints.close)
        barrier()  # No rank may write shards while rank 0 clears leftovers.
        return task, data

    def steps(self) -> Iterator[tuple[Step, Batch]]:
        """The steps still to do. Between two of them, a signal or a limit such as `stop_at` saves and stops."""
        self._raise_pending_stop()
        self._loop.was_left = self._ends_where_restored
        if self._ends_where_restored:
            self._ends_where_restored = False
            return
        if self._progress.cut_short:
            log.warning("A signal cut step %d's evaluation short; check `run.owes_evaluation` to redo it.", self.step)
        last_step = self._state.train.steps
        stop_at = self.config.stop_at
        for _ in self._state.train.replay(self.step):
            self._stop.poll_if_due()
            if self._stop.agreed_signal:
                raise self._begin_stop()
        batches = self._state.train.after(self.step)
        if self.config.diagnose.profile and is_main():
            batches = profiled(batches, last_step - self.step, self.folder / "profile", self.device)
        while self.step < last_step and not self._out_of_patience():
            self._stop.poll_if_due()
            is_time_up = self._stop.out_of_time and self.step > self._restored_step  # Each launch gets one step.
            if self._stop.agreed_signal or self.step == stop_at or is_time_up:
                stop = self._begin_stop()
                if self.step == self._restored_step:
                    raise stop
                # The loop gets one more step while the save is written. Only its fingerprint is kept.
            elif self.step % SYNCHRONIZE_EVERY == 0:
                self._synchronize()
            yield from self._iterate(*self._logger.speed.next_batch(batches))
            if self.step == self._restored_step + 1:
                self._checkpoints.prepare()
        if self._out_of_patience():
            log.info("Stopping early, with no improvement since step %s.", self._progress.best_step)
        else:
            next(batches, None)  # A profile that reaches to the last step is written now.
        self.save()
        if self._logger.means.sums:  # The run has ended before a log was due.
            self.log()

    @property
    def step(self) -> int:
        """The step in progress or, between steps, the last one done."""
        return self._progress.step

    @property
    def writers(self) -> Writers:
        """The config's writers, as one. On ranks other than 0 it writes nothing."""
        return self._logger.writers

    @writers.setter
    def writers(self, writers: Writers) -> None:
        self._logger.writers = writers

    @property
    def owes_evaluation(self) -> bool:
        """Whether the restored step lacks its evaluation: a signal cut it short, or it has become the last step."""
        return self._progress.cut_short or self._progress.evaluated < self.step == self._state.train.steps

    @property
    def wants_save(self) -> bool:
        """Whether this step is the best so far or a milestone, or `checkpoint.minutes` have passed."""
        is_best = self._progress.best_step == self.step
        return is_best or self._checkpoints.is_milestone(self.step) or self._stop.save_due

    def stopping(self) -> bool:
        """Whether an evaluation should stop now: a stop signal has come, and a resume will redo the evaluation."""
        if self._pending_stop or not self._stop.received:
            return self._pending_stop is not None
        is_saved = self._checkpoints.saved_step == self.step
        return self._loop.current is None or (self._loop.can_redo_evaluation() and not is_saved)

    def track(self, values: Mapping[str, Any]) -> None:
        """Add a step's values, as they are now, to the means that `log` writes."""
        self._logger.track(values)

    def log(self) -> None:
        """Write the training means since the last call."""
        if self._pending_stop:
            return
        self._synchronize()
        self._logger.write_training_means(self._learners, self._state.train.progress(self.step))
        self._recorder.refresh(step=self.step, metrics=dict(self._progress.metrics))

    def report(self, split: str, results: Mapping[str, Any] | None) -> None:
        """Write an evaluation; one of "val" may become the best. None, for one that a signal cut short, stops."""
        self._raise_pending_stop()
        self._synchronize()
        if results is None:
            self._stop_in_evaluation(split)
        numbers = self._logger.write_evaluation(split, results)
        if self._loop.current:
            self._loop.current.reported_splits.append(split)
        if split == "val":
            self._monitor(numbers)

    def save(self) -> None:
        """Start saving this step in the background, unless it is saved already."""
        if self.step == self._checkpoints.saved_step or self._pending_stop:
            return
        self._synchronize()
        self._logger.store_position()
        self._progress.launch = self._recorder.launch_number
        step = self.step
        best = copy.deepcopy(self._progress.best)  # The loop goes on while the background thread reads this.
        request = SaveRequest(
            step,
            best_step=best.get("step"),
            flush_metric_files=self.writers.sync,
            record_in_status=lambda: self._recorder.update(saved=step, best=best),
        )
        self._checkpoints.save(self._state.state_dict(), request)
        self._stop.restart_save_clock()

    def load_best(self) -> bool:
        """Once training is over, give the task its best weights. False if they are lost."""
        self._save_last_step()
        self._checkpoints.writer.wait()
        best_step = self._progress.best_step or self.step
        if best_step == self.step:
            return True
        if not self._checkpoints.is_sound(best_step):
            return False
        self._state.task_state.make_room()
        state = self._checkpoints.read(best_step, self._state.task_state.weights())
        self._state.task_state.load_state_dict(state, follows_config(state, self._recorder, self.config))
        return True

    def finish(self) -> dict[str, Any]:
        """Save, and mark the run as finished. The launcher calls it when `train` returns."""
        self._save_last_step()
        self._checkpoints.add_plain_weights(self.step, self._progress.best_step)
        self.writers.finish(self._progress.metrics)
        self.writers.sync()
        self._end("finished", self._progress.summary())
        barrier()
        return self._progress.summary()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._cleanup:
            if isinstance(error, Exception) and not self._pending_stop:
                self.writers.fail()
            if self._pending_stop:
                self._complete_stop(self._pending_stop, error)
        if isinstance(error, Mistake) and self._has_written:  # A refusal promises an untouched folder.
            raise Failure(str(error)) from error

    def _iterate(self, step: Step, batch: Batch) -> Iterator[tuple[Step, Batch]]:
        """Give the loop one step. If that follows a checkpoint, take its fingerprint when `Task.step` ends."""
        if self.step == self._checkpoints.saved_step > 0 or self._trace:
            batch.after_step = functools.partial(self._take_fingerprint, batch, batch_digests(batch))
        if self._trace:
            self._trace.before_step()
        self._progress.step = batch.step
        self._loop.current = Iteration(step, batch)
        if batch.skipped:
            self._logger.means.add({SKIPPED: batch.skipped}, step)
        try:
            yield step, batch
        except GeneratorExit:
            self._leave_loop()
            raise
        if batch.after_step:  # The loop has not called `Task.step`.
            batch.after_step({})
        self._raise_pending_stop()
        self._loop.end_iteration()

    def _take_fingerprint(self, batch: Batch, micro_digests: dict[str, str], values: Mapping[str, Any]) -> None:
        batch.after_step = None
        found = fingerprint(self._task, micro_digests, values)
        if self._trace and not self._pending_stop:
            self._trace.after_step(batch.step, found)
        if not self._trace:
            self._verifier.take(batch.step, found)
        self._raise_pending_stop()

    def _leave_loop(self) -> None:
        """The loop has been left in the middle of an iteration. If that came before its step, the step is not done."""
        iteration = self._loop.current
        if iteration is None:
            return
        self._loop.current = None
        self._loop.was_left = True
        is_done = iteration.batch.stepped or iteration.batch.updates or self._logger.has_tracked_step
        if not is_done and self._checkpoints.saved_step != self.step:
            self._progress.step -= 1

    def _save_last_step(self) -> None:
        """Training is over. A loop that was left early is recorded first, so that a repeat does not train on."""
        self._raise_pending_stop()
        self._leave_loop()
        self._record_early_end()
        self.save()

    def _record_early_end(self) -> None:
        last_step = self._state.train.steps
        if self._loop.was_left and self.step < last_step:
            self._recorder.update(loop_left_at=self.step)
            log.info("%s", describe_early_end(self.folder, self.step, last_step))
        self._loop.was_left = False

    def _begin_stop(self, save: bool = True) -> Interrupted:
        """Start the last save. From here on, nothing that the loop does is recorded."""
        if save:
            self.save()
        signal = self._stop.agreed_signal
        saved_step = self._checkpoints.saved_step
        summary = self._progress.summary() if saved_step == self.step else {"step": saved_step}
        self._pending_stop = Interrupted(128 + signal if signal else PAUSED, summary, self._stop.out_of_time)
        self.writers = Writers()
        return self._pending_stop

    def _stop_in_evaluation(self, split: str) -> NoReturn:
        """A resume redoes a step's validation. For any other evaluation, it must go back to the last checkpoint."""
        self._stop.poll()
        iteration = self._loop.current
        can_redo = split == "val" and not (iteration and iteration.reported_splits)
        if iteration and self._checkpoints.saved_step == self.step:
            log.warning("Step %d was saved before its %s evaluation, so a resume will not redo that.", self.step, split)
        self._progress.cut_short |= can_redo
        self._record_early_end()
        raise self._begin_stop(save=can_redo)

    def _raise_pending_stop(self) -> None:
        if self._pending_stop:
            raise self._pending_stop

    def _complete_stop(self, stop: Interrupted, error: BaseException | None) -> NoReturn:
        """Wait for the last save, whatever has become of the one further step."""
        self._checkpoints.writer.wait()
        self._end("interrupted", stop.summary)
        if error is stop:
            with suppress(RuntimeError):  # Another rank has had an error in that step, and has gone.
                barrier()
        else:
            log.debug("The step after the stop ended with %r, so it has no fingerprint.", error)
        raise stop

    def _restore(self, step: int) -> None:
        state = restore(self._state, step, self._checkpoints, self._recorder, self.config)
        self._logger.restore_position()
        self._verifier.expect(step, ranks_differ=any(state.get("ranks", ())))
        self._ends_where_restored = self._recorder.status.get("loop_left_at") == step and self.config.resume is None
        if step == self._state.train.steps or self._out_of_patience():
            check_changes_are_used(self._recorder, step, saved_by=self._progress.launch)

    def _open_folder(self, config: dict[str, Any]) -> None:
        """On rank 0: record this launch, and take the folder back to how it was at the checkpoint."""
        last_step = self._state.train.steps
        order = self._state.train.order
        lengths: dict[str, Any] = {"steps": last_step, "samples_per_epoch": order.epoch_length if order else None}
        self._recorder.begin_launch(config, self.device, **lengths, **self._progress.summary())
        if not self._ends_where_restored and self._recorder.status.get("loop_left_at") is not None:
            self._recorder.update(loop_left_at=None)
        self._checkpoints.directory.clear_leftovers()
        if self.step:
            self._update_links()
            self._checkpoints.prune(self.step, self._progress.best_step)
        log.info("%s %s", f"Continuing after step {self.step} in" if self.step else "Starting in", self.folder)
        if not self._trace:
            self._logger.open_writers(self.config.writers, self.folder)
        self._cleanup.enter_context(self.writers)
        sizes = module_sizes(self._task)
        run_id = self._recorder.status["id"]
        self.writers.start(RunInfo(run_id, self.folder, flatten(masked_value("", config)), sizes, self.step, last_step))

    def _update_links(self) -> None:
        """Make the links and `status.json` agree with this step, whose checkpoint is on the disk."""
        if is_main():
            self._checkpoints.directory.update_links(self.step, self._progress.best_step)
        self._recorder.update(saved=self.step, best=self._progress.best)

    def _synchronize(self) -> None:
        """Catch up with the device, the other ranks and the background save, and raise what has gone wrong there."""
        self._logger.synchronize()
        self._checkpoints.writer.raise_if_failed()
        if self._logger.means.first_nonfinite_loss:
            self._checkpoints.writer.wait()  # If an earlier step's weights were not finite, that is the better cause.
            step, name = self._logger.means.first_nonfinite_loss
            raise Failure(f"train/{name} is not finite at step {step}.")

    def _monitor(self, numbers: dict[str, float]) -> None:
        """Let a validation decide on the best step, on early stopping and on schedules that depend on it."""
        progress = self._progress
        metric = self.config.monitor.metric
        progress.evaluated = self.step
        progress.cut_short = False
        if metric in progress.metrics:
            progress.update_best(numbers, metric, self.config.monitor.mode)
            for learner in self._learners:
                learner.observe(progress.metrics[metric])
        elif metric and any(name.startswith("train/") for name in progress.metrics):
            raise Failure(f"monitor.metric={metric} is not among {listed(progress.metrics, 20)}.")
        if self._checkpoints.saved_step == self.step:
            # This step was saved before its evaluation, so `best` may have to move to it. Its checkpoint still
            # refers to the previous best, so that one is not pruned until the next save.
            self._checkpoints.writer.wait()
            self._update_links()

    def _out_of_patience(self) -> bool:
        return self._patience is not None and self._progress.stale >= self._patience

    def _end(self, status: str, summary: dict[str, Any]) -> None:
        log.debug("The run is %s at step %d.", status, summary["step"])
        self._recorder.update(status=status, **summary)
        self._cleanup.close()
