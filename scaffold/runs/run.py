"""What `train.py` talks to. It passes each call on to an owner: `loop.py` has the step and the phase."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import torch
from omegaconf import DictConfig, OmegaConf

from scaffold.base.formats import flatten
from scaffold.base.markers import Handle
from scaffold.base.secrecy import masked_value
from scaffold.building.build import build, module_sizes
from scaffold.building.data import Data, build_source
from scaffold.building.device import layout_of
from scaffold.building.origins import hash_of_data, hash_of_env_numbers, initial_weights, record_of_weights
from scaffold.checkpoint.checkpointer import newest_valid_step
from scaffold.checks.trial_evaluation import check_before_training
from scaffold.checks.verify import Trace, Verifier
from scaffold.config.changes import as_stored
from scaffold.distributed.collectives import barrier, is_main, main_only
from scaffold.errors import Failure, Mistake
from scaffold.folder.status import Status
from scaffold.loading.plan import sizes_after
from scaffold.mirror.mirror import Mirror
from scaffold.records.recorder import Recorder
from scaffold.runs.loop import ENDED, STOPPING, Interrupted, Loop, StopSignals
from scaffold.runs.metric_log import MetricLog
from scaffold.runs.run_state import RunState
from scaffold.training import Batch, Learner, Step, Task
from scaffold.writers.base import RunInfo, Writers

log = logging.getLogger(__name__)


class Run(Handle):
    """A run's folder, writers, checkpoints and stop signals. Every rank makes the same calls."""

    def __init__(
        self,
        config: DictConfig,
        device: torch.device,
        signals: StopSignals,
        recorder: Recorder,
        open_log_file: Callable[[], None],
        mirror: Mirror | None = None,
    ) -> None:
        self.config = config
        self.folder = recorder.folder.path
        self.device = device
        # A look-up in the config is too slow for every step. What rests on the data's length is set by `start`.
        periods = {
            name: OmegaConf.select(config.every, name, throw_on_resolution_failure=False) for name in config.every
        }
        self.every = SimpleNamespace(**periods)
        self._recorder = recorder
        self._open_log_file = open_log_file
        self._mirror = mirror
        self._metrics = MetricLog(config.monitor, device)
        self._loop = Loop(config, signals, self._metrics, recorder)
        self._cleanup = ExitStack()

    def start(self) -> tuple[Task, Data]:
        """Build the task and its data, in the state of the newest sound checkpoint if there is one."""
        config = self.config
        written = as_stored(config)  # taken before building resolves its lengths
        step = newest_valid_step(self._recorder.folder.checkpoints, layout_of(config), self._recorder.status.saved)
        task, data = self._build(step)
        self._cleanup.callback(data.close)
        for name, typed in written["every"].items():
            if isinstance(typed, str):  # a length in epochs, or an interpolation
                setattr(self.every, name, data.periods.get(f"every.{name}", config.every[name]))
        self._metrics.learners = list(task.parts(Learner).values())
        self._state = RunState(config, task, data, self._metrics, self._recorder)
        if step:
            self._state.restore(step)
        else:
            self._state.guards.check_config(config, written)
            self._state.task_state.check_storable()
            check_before_training(task, data, config.monitor.metric)
        trace = Trace.if_requested(self._state, data)
        self._loop.begin(self._state, trace or Verifier(self._state, step, config.determinism), step, self.every.eval)

        if self._mirror:
            self._mirror.upload.claim(self._recorder.status.id)
        self._recorder.has_begun = True
        self._open_log_file()
        self._open_folder(written, with_writers=trace is None)
        self._cleanup.callback(self._state.checkpointer.close)
        barrier()  # No rank may write shards while rank 0 clears leftovers.
        self._loop.seed_draws("start")
        return task, data

    def steps(self) -> Iterator[tuple[Step, Batch]]:
        """The steps still to do. Between two of them, a signal or a limit such as `stop_at` saves and stops."""
        yield from self._loop.steps()
        if self._loop.phase is ENDED and self._metrics.has_unwritten_means:  # It has ended before a log was due.
            self.log()

    @property
    def step(self) -> int:
        """The step in progress or, between steps, the last one done."""
        return self._loop.step

    @property
    def writers(self) -> Writers:
        """The config's writers, as one. On ranks other than 0 it writes nothing."""
        return self._metrics.writers

    @writers.setter
    def writers(self, writers: Writers) -> None:
        self._metrics.writers = writers

    @property
    def owes_evaluation(self) -> bool:
        """Whether to validate before the loop: for `evaluate_first`, or as the restored step lacks its validation."""
        return self._loop.owes_evaluation

    @property
    def wants_save(self) -> bool:
        """Whether this step is the best so far or a milestone, or `checkpoint.minutes` have passed."""
        return self._loop.wants_save

    def stopping(self) -> bool:
        """Whether an evaluation should stop now: a stop signal has come, and a resume will redo the evaluation."""
        return self._loop.should_stop_evaluating()

    def track(self, values: Mapping[str, Any]) -> None:
        """Add a step's values, as they are now, to the means that `log` writes."""
        self._metrics.track(values, self._loop.step)
        self._loop.count_step()

    def log(self) -> None:
        """Write the training means since the last call."""
        if self._loop.phase is not STOPPING:
            self._state.synchronize()
            self._metrics.write_means(self.step, self._state.train.source.progress(self.step))
            self._recorder.refresh(Status(step=self.step, metrics=dict(self._metrics.progress.metrics)))

    def report(self, split: str, results: Mapping[str, Any] | None) -> None:
        """Write an evaluation; one of "val" may become the best. None, for one that a signal cut short, stops."""
        self._loop.report(split, results)

    def save(self) -> None:
        """Start saving this step in the background, unless it is saved already; a change since then is warned of."""
        self._loop.save_as_asked()

    def load_best(self) -> bool:
        """Once training is over, give the task its best weights. False if they are lost."""
        self._loop.end()
        return self._state.load_best(self.step)

    def finish(self) -> dict[str, Any]:
        """Save, and mark the run as finished. The launcher calls it when `train` returns."""
        self._loop.end()
        progress = self._metrics.progress
        self._state.checkpointer.add_plain_weights(self.step, progress.best_step)
        self.writers.finish(progress.metrics)
        self.writers.sync()
        self._close(progress.summary(self.step).replace(status="finished"))
        barrier()
        return vars(progress.summary(self.step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        stop = self._loop.stop
        with self._cleanup:
            if stop:
                self._complete_stop(stop, error)
            elif isinstance(error, Exception):
                self.writers.fail()
        if isinstance(error, Mistake) and self._recorder.has_begun:  # A refusal promises an untouched folder.
            raise Failure(str(error)) from error

    def _build(self, step: int) -> tuple[Task, Data]:
        config = self.config
        recorder = self._recorder
        source = build_source(config)
        sizes_for = partial(sizes_after, recorder.history.sizes, step, recorder.history.changes)
        if step:
            return build(config, self.device, source, None, sizes_for)
        if is_main():
            recorder.status |= Status(data_digest=hash_of_data(config, source))
        with initial_weights(config, recorder.status) as weights:
            built = build(config, self.device, source, weights, sizes_for)
            if is_main():
                recorder.status |= Status(
                    initial=record_of_weights(config, weights), numbers_digest=hash_of_env_numbers(config)
                )
        return built

    @main_only
    def _open_folder(self, written: dict[str, Any], with_writers: bool) -> None:
        """Record this launch, and take the folder back to how it was at the checkpoint."""
        train = self._state.train
        progress = self._metrics.progress
        status = progress.summary(self.step).replace(steps=train.steps, samples_per_epoch=train.source.epoch_length)
        if self._recorder.status.loop_left_at is not None and not self._loop.was_left_here:
            status = status.replace(loop_left_at=None)
        self._recorder.begin_launch(
            written, self.device, status, train.plan.sizes if train.batch_sampler is None else ()
        )
        if self.step:
            self._state.point_to_best()
        self._state.checkpointer.tidy(progress.best_step)
        log.info("%s %s", f"Continuing after step {self.step} in" if self.step else "Starting in", self.folder)
        if self._mirror:
            self._mirror.start(lambda: self._recorder.status, self._recorder.update)
            self._cleanup.callback(self._mirror.close)  # after the writers have closed
        if with_writers:
            self._metrics.open_writers(self.config.writers, self.folder, self.step)
        self._cleanup.enter_context(self.writers)
        shown = flatten(masked_value("", written))
        sizes = module_sizes(self._state.task)
        self.writers.start(RunInfo(self._recorder.status.id, self.folder, shown, sizes, self.step, train.steps))

    def _complete_stop(self, stop: Interrupted, error: BaseException | None) -> NoReturn:
        """Wait for the last save, whatever has become of the one further step."""
        self._state.checkpointer.wait()
        self._close(stop.summary.replace(status="interrupted"))
        if self._mirror and self._mirror.failure:
            log.warning("%s", self._mirror.failure)
        if error is stop:
            with suppress(RuntimeError):  # Another rank has had an error in that step, and has gone.
                barrier()
        else:
            log.debug("The step after the stop ended with %r, so it has no fingerprint.", error)
        raise stop

    def _close(self, ending: Status) -> None:
        log.debug("The run is %s at step %d.", ending.status, ending.step)
        self._recorder.update(ending)
        self._cleanup.close()
