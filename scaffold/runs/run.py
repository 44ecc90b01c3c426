"""What `train.py` talks to."""

import copy
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from omegaconf import DictConfig
from torch import nn

from scaffold.distributed import barrier, is_main, world_size
from scaffold.distributed.collectives import from_main
from scaffold.distributed.parallel import mesh
from scaffold.errors import Failure, Mistake
from scaffold.nested import to_float
from scaffold.runs import storage
from scaffold.runs.build import Data, build, build_writers, is_number, rehearse
from scaffold.runs.changes import recorded
from scaffold.runs.checkpoints import Checkpoints
from scaffold.runs.folder import flatten
from scaffold.runs.launches import record_launch, write_config
from scaffold.runs.pace import Alarms, Speedometer
from scaffold.runs.profiling import profiled
from scaffold.runs.progress import Progress
from scaffold.runs.records import Records
from scaffold.runs.saver import Saver
from scaffold.signals import Signals
from scaffold.training import Batch, Learner, Step, Task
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
        env: str,
        open_log: Callable[[], None],
    ) -> None:
        self.config, self.folder, self.device = config, folder, device
        self.every = SimpleNamespace(**config.every)  # A look-up in the config would cost a small step 10%.
        self.writers = Writers()
        self._records, self._env, self._open_log = records, env, open_log
        self._checkpoints = Checkpoints(folder / "checkpoints")
        self._alarms = Alarms(signals, config.checkpoint.minutes)
        self._speed = Speedometer(config.batch.size, device)
        self._progress, self._window = Progress(), Window()
        self._stop_at, self._patience = config.stop_at, config.monitor.patience
        self._keep_every = config.checkpoint.keep_every
        self._saved, self._began, self._cut_short, self._asked_at = 0, False, False, 0.0
        self._closing = ExitStack()

    def start(self) -> tuple[Task, Data]:
        """Build the task and its data, in the state of the newest sound checkpoint if there is one."""
        newest = from_main(self._newest())
        self._task, self._data = task, data = build(self.config, self.device, fresh=newest is None)
        self._closing.callback(data.close)
        if newest is None:
            rehearse(task, data, self.config.monitor.metric)
        else:
            state = self._read(newest)
            data.train.load_state_dict(state["data"])
            task.load_state_dict(state["task"])
            self._progress, self._window.sums, self._saved = (Progress(**state["progress"]), state["window"], newest)
            if data.train.steps < newest:
                raise Mistake(f"steps={data.train.steps} is fewer than the {newest} that this run has done.")
        self._learners = list(task.parts(Learner).values())
        self._saver = Saver(self._checkpoints, task, self.config.distributed.timeout)
        self._closing.callback(self._saver.close)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._open_log()
        if self._records:
            self._open(self._records)
        self._began = True
        barrier()  # No rank may write shards while rank 0 clears leftovers.
        self._alarms.poll()
        return task, data

    def steps(self) -> Iterator[tuple[Step, Batch]]:
        """The steps still to do. After a stop signal it saves and ends the launch."""
        steps = self._data.train.after(self.step)
        if self.config.diagnose.profile and is_main():
            steps = profiled(steps, self._data.train.steps - self.step, self.folder / "profile", self.device)
        while self.step < self._data.train.steps and not self._out_of_patience():
            if self._alarms.signal or self._cut_short or self.step == self._stop_at:
                self._interrupt()
            before = time.perf_counter()
            step, batch = next(steps)
            self._asked_at = time.perf_counter()
            self._speed.waiting += self._asked_at - before
            self._progress.step = batch.step
            yield step, batch
        next(steps, None) if self.step == self._data.train.steps else None
        self.save()

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def owes_evaluation(self) -> bool:
        """Whether the last launch was stopped during this step's evaluation."""
        return self._progress.owes_evaluation

    @property
    def wants_save(self) -> bool:
        """Whether this step is the best so far or a milestone, or `checkpoint.minutes` have passed."""
        milestone = self._keep_every and self.step % self._keep_every == 0
        return milestone or self._alarms.save_due or self._progress.best.get("step") == self.step

    def stopping(self) -> bool:
        """Whether this process has had a stop signal."""
        return bool(self._alarms.signal or self._alarms.signals.received)

    def track(self, values: Mapping[str, Any]) -> None:
        """Add a step's values to the means that `log` writes."""
        self._window.add(values, self.step)
        self._speed.steps += 1
        self._speed.working += time.perf_counter() - self._asked_at
        self._alarms.tick()
        if self.step % SETTLE_EVERY == 0:
            self._settle()

    def log(self) -> None:
        """Write the training means since the last call."""
        self._settle()
        means = self._window.flush() | {f"{each.prefix}lr": float(each.lr) for each in self._learners}
        values = {f"train/{name}": value for name, value in means.items()}
        self._progress.metrics |= values
        self.writers.write_scalar_dict(values | {f"perf/{k}": v for k, v in self._speed.flush().items()}, self.step)
        if self._records and self._records.is_stale():
            self._records.update(step=self.step, metrics=dict(self._progress.metrics))

    def report(self, split: str, results: Mapping[str, Any] | None) -> None:
        """Write an evaluation, and judge it if it is of "val". None is one that a signal cut short."""
        self._settle()
        progress, monitor = self._progress, self.config.monitor
        if split == "val":
            progress.owes_evaluation = results is None
        if results is None:
            self._cut_short = True
            self._alarms.poll()
            return
        numbers = {f"{split}/{name}": to_float(value) for name, value in results.items() if is_number(value)}
        progress.metrics |= numbers
        self.writers.write_scalar_dict(numbers, self.step)
        for name, value in results.items():
            if not is_number(value):
                write: Any = self.writers.write_text if isinstance(value, str) else self.writers.write_image
                write(name, value, self.step, split)
        if split == "val" and monitor.metric in progress.metrics:
            progress.judge(numbers, monitor.metric, monitor.mode)
            for learner in self._learners:
                learner.observe(progress.metrics[monitor.metric])
            if self._out_of_patience():
                log.info(
                    "Stopping early: %s has not improved since step %s.", monitor.metric, progress.best.get("step")
                )
                if self._window.sums:
                    self.log()
        if self._records and self._saved == self.step:  # a redone evaluation, whose step is already saved
            self._saver.wait()
            self._checkpoints.point(self.step, progress.best.get("step"))

    def save(self) -> None:
        """Start saving this step, unless it is saved already."""
        if self.step == self._saved:
            return
        self._settle()
        self._progress.marks |= {name: writer.mark() for name, writer in self.writers.writers.items()}
        progress, kept = copy.deepcopy(self._progress), self.config.checkpoint

        def tidy() -> None:
            self._checkpoints.point(progress.step, progress.best.get("step"))
            if self._records:
                self._records.update(saved=progress.step, best=progress.best)
            self._checkpoints.prune(kept.keep, kept.keep_every, progress.best.get("step"))

        state = {"task": self._task.state_dict(), "data": self._data.train.state_dict()}
        state |= {"progress": asdict(progress), "window": self._window.sums}
        self._saver.save(state, self.step, before=self.writers.sync, after=tidy)
        self._saved = self.step
        self._alarms.saved()

    def load_best(self) -> bool:
        """Give the task its best weights, for scoring only. False if there are none to be had."""
        self.save()
        self._saver.wait()
        best = self._progress.best.get("step", self.step)
        if self._cut_short or best == self.step:
            return not self._cut_short
        try:
            if is_main():
                storage.verify(self._checkpoints.path(best))
        except storage.Damaged as error:
            log.warning("The best weights are lost, so they cannot be scored: %s", error)
            best = None
        if best := from_main(best):
            self._task.load_state_dict(self._read(best)["task"])
        return bool(best)

    def finish(self) -> dict[str, Any]:
        if self._cut_short:
            self._interrupt()
        self.save()
        self._saver.wait()
        progress = self._progress
        if self._records:
            for step in {progress.step, progress.best.get("step", 0)} & set(self._checkpoints.steps()):
                storage.add_plain_weights(self._checkpoints.path(step))
            self.writers.finish(progress.metrics)
            self.writers.sync()
            self._records.update(status="finished", **self._summary())
        self._closing.close()
        barrier()
        return self._summary()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._closing.close()
        if isinstance(error, Mistake) and self._began:  # It is too late to leave the folder untouched.
            raise Failure(str(error)) from error

    def _newest(self) -> int | None:
        if not self._records:
            return None
        newest = self._checkpoints.newest_sound()
        if newest is None and (saved := self._records.status.get("saved")):
            raise Mistake(
                f"{self.folder} was saved at step {saved}, but has no checkpoint. To start over, choose another name."
            )
        return newest

    def _read(self, step: int) -> dict[str, Any]:
        if self._task.recipe.parallel.sharded:
            return storage.read(self._checkpoints.path(step), mesh(self.device))
        return from_main(storage.read(self._checkpoints.path(step)) if is_main() else {})  # needs no shared disk

    def _open(self, records: Records) -> None:
        """Make the folder what it was at the checkpoint, and record this launch."""
        config, earlier = recorded(self.config), records.status["launches"]
        facts = {"step": self.step, "processes": world_size(), "changes": records.changes}
        launch = record_launch(records.folder, earlier, config, self._env, **facts)
        records.status.pop("error", None)
        if not earlier:
            write_config(self.folder, config)
        records.update(status="running", steps=self._data.train.steps, launches=[*earlier, launch], **self._summary())
        write_config(self.folder, config)
        self._checkpoints.clear_leftovers()
        if self.step:
            self._checkpoints.point(self.step, self._progress.best.get("step"))
            self._checkpoints.prune(self.config.checkpoint.keep, self._keep_every, self._progress.best.get("step"))
        log.info("%s %s", f"Continuing after step {self.step} in" if self.step else "Starting in", self.folder)
        self.writers = self._closing.enter_context(build_writers(self.config, self.folder))
        for name, writer in self.writers.writers.items():
            writer.rewind(self._progress.marks.get(name, 0), self.step)
        sizes = {name: _sizes(module) for name, module in self._task.parts(nn.Module).items()}
        self.writers.start(
            RunInfo(records.status["id"], self.folder, flatten(config), sizes, self.step, self._data.train.steps)
        )

    def _settle(self) -> None:
        before = time.perf_counter()
        self._window.settle()
        self._speed.working += time.perf_counter() - before  # On a GPU, this is where the loop waits for it.
        self._saver.check()
        if self._window.diverged:
            step, name = self._window.diverged
            raise Failure(f"train/{name} is not finite at step {step}.")

    def _out_of_patience(self) -> bool:
        return self._patience is not None and self._progress.stale >= self._patience

    def _interrupt(self) -> None:
        self.save()
        self._saver.wait()
        if self._records:
            self._records.update(status="interrupted", **self._summary())
        self._closing.close()
        barrier()
        raise Interrupted(128 + self._alarms.signal if self._alarms.signal else PAUSED, self.step)

    def _summary(self) -> dict[str, Any]:
        return {"step": self.step, "metrics": dict(self._progress.metrics), "best": self._progress.best}


def _sizes(module: nn.Module) -> tuple[int, int]:
    counts = [(each.numel(), each.requires_grad) for each in module.parameters()]
    return sum(count for count, _ in counts), sum(count for count, trained in counts if trained)
