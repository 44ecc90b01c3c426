"""What `train.py` talks to."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import torch
from omegaconf import DictConfig

from scaffold.distributed import barrier, is_main
from scaffold.errors import Failure, Mistake, listed
from scaffold.runs.build import Data, build, build_writers, module_sizes, rehearse
from scaffold.runs.changes import recorded
from scaffold.runs.checkpoints import Checkpoints
from scaffold.runs.folder import flatten
from scaffold.runs.keeper import Keeper, newest_step
from scaffold.runs.pace import Alarms, Speedometer
from scaffold.runs.profiling import profiled
from scaffold.runs.progress import Progress
from scaffold.runs.records import Records
from scaffold.signals import Signals
from scaffold.training import Batch, Learner, Step, Task
from scaffold.training.evaluation import is_media, numbers_in
from scaffold.training.metrics import Window
from scaffold.writers import RunInfo, Writers

log = logging.getLogger(__name__)
PAUSED = 75  # the exit status after `stop_at`; EX_TEMPFAIL, "try again later"
SETTLE_EVERY = 500  # steps; it bounds the values held, and how long a NaN can go unseen


class Interrupted(BaseException):
    """The run has saved, and leaves the loop. Not an Exception, so that the loop's own handlers let it pass."""

    def __init__(self, code: int, step: int) -> None:
        self.code, self.step = code, step


class Run:
    """A run's folder, writers, checkpoints and stop signals. Every rank makes the same calls."""

    def __init__(
        self,
        config: DictConfig,
        folder: Path,
        device: torch.device,
        signals: Signals,
        records: Records | None,
        open_log: Callable[[], None],
    ) -> None:
        self.config, self.folder, self.device = config, folder, device
        self.every = SimpleNamespace(**config.every)  # Look-ups in the config are too slow for every step.
        self.writers = Writers()
        self._records, self._open_log = records, open_log
        self._alarms = Alarms(signals, config.checkpoint.minutes)
        self._speed = Speedometer(config.batch.size, device)
        self._progress, self._window = Progress(), Window()
        self._patience = config.monitor.patience
        self._began = False
        self._closing = ExitStack()

    def start(self) -> tuple[Task, Data]:
        """Build the task and its data, in the state of the newest sound checkpoint if there is one."""
        checkpoints = Checkpoints(self.folder / "checkpoints")
        newest = newest_step(checkpoints, self._records)
        task, data = build(self.config, self.device, fresh=not newest)
        self._train, self._learners = data.train, list(task.parts(Learner).values())
        self._keeper = Keeper(checkpoints, self._records, self.config, task, data.train)
        self._closing.callback(data.close)
        if newest:
            self._progress = self._keeper.restore(newest)
            self._window.sums = self._progress.window
        else:
            rehearse(task, data, self.config.monitor.metric)
        self._open_log()
        self._began = True
        if self._records:
            self._open(self._records, task)
        self._closing.callback(self._keeper.saver.close)
        barrier()  # No rank may write shards while rank 0 clears leftovers.
        self._alarms.poll()
        return task, data

    def steps(self) -> Iterator[tuple[Step, Batch]]:
        """The steps still to do. After a stop signal, it saves and ends the launch."""
        steps, stop_at = self._train.after(self.step), self.config.stop_at
        if self.config.diagnose.profile and is_main():
            steps = profiled(steps, self._train.steps - self.step, self.folder / "profile", self.device)
        while self.step < self._train.steps and not self._out_of_patience():
            if self._alarms.signal or self.step == stop_at:
                self._interrupt()
            step, batch = self._speed.fetch(steps)
            self._progress.step = batch.step
            yield step, batch
        if self._out_of_patience():
            log.info("Stopping early, with no improvement since step %s.", self._progress.best_step)
        else:
            next(steps, None)  # A profile that reaches to the last step is written now.
        self.save()
        if self._window.sums:  # The run has ended before a log was due.
            self.log()

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def owes_evaluation(self) -> bool:
        """Whether the restored step lacks its evaluation: a signal cut it short, or it has become the last."""
        return self._progress.cut_short or self._progress.evaluated < self.step == self._train.steps

    @property
    def wants_save(self) -> bool:
        """Whether this step is the best so far or a milestone, or `checkpoint.minutes` have passed."""
        return self._progress.best_step == self.step or self._keeper.is_milestone(self.step) or self._alarms.save_due

    def stopping(self) -> bool:
        """Whether this process has had a stop signal."""
        return bool(self._alarms.signal or self._alarms.signals.first)

    def track(self, values: Mapping[str, Any]) -> None:
        """Add a step's values to the means that `log` writes."""
        self._window.add(values, self.step)
        self._speed.lap()
        self._alarms.tick()
        if self.step % SETTLE_EVERY == 0:
            self._settle()

    def log(self) -> None:
        """Write the training means since the last call."""
        self._settle()
        means = self._window.flush() | {f"{each.prefix}lr": float(each.lr) for each in self._learners}
        values = {f"train/{name}": value for name, value in means.items()}
        self._progress.metrics |= values
        self.writers.write_scalar_dict(values | self._speed.flush(), self.step)
        if self._records:
            self._records.refresh(step=self.step, metrics=dict(self._progress.metrics))

    def report(self, split: str, results: Mapping[str, Any] | None) -> None:
        """Write an evaluation, and judge one of "val". None, for one that a signal cut short, ends the launch."""
        self._settle()
        if results is None:
            self._progress.cut_short |= split == "val"
            self._alarms.poll()
            self._interrupt()
        numbers = numbers_in(results, f"{split}/")
        log.debug("Step %d: %s", self.step, numbers)
        self._progress.metrics |= numbers
        self.writers.write_scalar_dict(numbers, self.step)
        for name, value in results.items():
            if is_media(value):
                write: Any = self.writers.write_text if isinstance(value, str) else self.writers.write_image
                write(name, value, self.step, split)
        if split == "val":
            self._judge(numbers)

    def save(self) -> None:
        """Start saving this step, unless it is saved already."""
        if self.step != self._keeper.saved:
            self._settle()
            self._progress.window = self._window.sums
            self._progress.marks |= {name: writer.mark() for name, writer in self.writers.writers.items()}
            self._keeper.save(self._progress, self.writers.sync)
            self._alarms.saved()

    def load_best(self) -> bool:
        """Once training is over, give the task its best weights. False if they are lost."""
        self.save()
        self._keeper.saver.wait()
        best = self._progress.best_step or self.step
        return best == self.step or self._keeper.load(best)

    def finish(self) -> dict[str, Any]:
        self.save()
        self._keeper.finish(self._progress)
        self.writers.finish(self._progress.metrics)
        self.writers.sync()
        self._end("finished")
        return self._progress.summary()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._closing.close()
        if isinstance(error, Mistake) and self._began:  # It is too late to leave the folder untouched.
            raise Failure(str(error)) from error

    def _open(self, records: Records, task: Task) -> None:
        """Record this launch, and make the folder what it was at the checkpoint."""
        config, steps = recorded(self.config), self._train.steps
        records.begin_launch(config, steps=steps, **self._progress.summary())
        self._keeper.checkpoints.clear_leftovers()
        if self.step:
            self._keeper.tidy(self._progress)
        log.info("%s %s", f"Continuing after step {self.step} in" if self.step else "Starting in", self.folder)
        self.writers = build_writers(self.config, self.folder, self._progress.marks, self.step)
        self._closing.enter_context(self.writers)
        sizes = module_sizes(task)
        self.writers.start(RunInfo(records.status["id"], self.folder, flatten(config), sizes, self.step, steps))

    def _settle(self) -> None:
        with self._speed.working():  # On a GPU, this is where the loop waits for its steps.
            self._window.settle()
        self._keeper.saver.check()
        if self._window.diverged:
            self._keeper.saver.wait()  # An earlier step's weights may prove to be the first cause.
            step, name = self._window.diverged
            raise Failure(f"train/{name} is not finite at step {step}.")

    def _judge(self, numbers: dict[str, float]) -> None:
        progress, monitor = self._progress, self.config.monitor
        progress.evaluated, progress.cut_short = self.step, False
        if monitor.metric in progress.metrics:
            progress.judge(numbers, monitor.metric, monitor.mode)
            for learner in self._learners:
                learner.observe(progress.metrics[monitor.metric])
        elif monitor.metric and any(name.startswith("train/") for name in progress.metrics):
            raise Failure(f"monitor.metric={monitor.metric} is not among {listed(progress.metrics, 20)}.")
        if self._keeper.saved == self.step:  # Its checkpoint still names the best from before, which must stay.
            self._keeper.saver.wait()
            self._keeper.tidy(progress, prune=False)

    def _out_of_patience(self) -> bool:
        return self._patience is not None and self._progress.stale >= self._patience

    def _interrupt(self) -> NoReturn:
        self.save()
        self._keeper.saver.wait()
        self._end("interrupted")
        raise Interrupted(128 + self._alarms.signal if self._alarms.signal else PAUSED, self.step)

    def _end(self, status: str) -> None:
        log.debug("The run is %s at step %d.", status, self.step)
        if self._records:
            self._records.update(status=status, **self._progress.summary())
        self._closing.close()
        barrier()
