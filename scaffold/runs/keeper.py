"""What of a run is saved, which checkpoints are kept, and how one comes back."""

import copy
import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from omegaconf import DictConfig

from scaffold.distributed import is_main
from scaffold.distributed.collectives import from_main
from scaffold.distributed.parallel import mesh
from scaffold.errors import Mistake
from scaffold.runs import storage
from scaffold.runs.checkpoints import KEEP, Checkpoints
from scaffold.runs.progress import Progress
from scaffold.runs.records import Records
from scaffold.runs.saver import Saver
from scaffold.training import Task, TrainBatches

log = logging.getLogger(__name__)


def newest_step(checkpoints: Checkpoints, records: Records | None) -> int:
    """The step to continue after; 0 for a run that has saved none. Every rank must ask."""
    newest = checkpoints.newest_sound() if records else 0
    if records and not newest and (saved := records.status.get("saved")):
        where = records.folder.path
        raise Mistake(f"{where} was saved at step {saved}, but has no checkpoint. To start over, choose another name.")
    return from_main(newest)


class Keeper:
    """Every rank makes the same calls. Only rank 0, which has the `records`, changes the folder."""

    def __init__(
        self, checkpoints: Checkpoints, records: Records | None, config: DictConfig, task: Task, train: TrainBatches
    ) -> None:
        self.checkpoints, self.records, self.task, self.train = checkpoints, records, task, train
        self.keep, self.keep_every = config.checkpoint.keep, config.checkpoint.keep_every
        self.saver = Saver(checkpoints, task, config.distributed.timeout)
        self.saved = 0  # the newest step that is saved, or being saved
        self.prunable = checkpoints.steps()  # listed once, so that milestones do not slow later saves

    def restore(self, step: int) -> Progress:
        if self.train.steps < step:
            raise Mistake(f"steps={self.train.steps} is fewer than the {step} that this run has done.")
        state = self._read(step)
        self.train.load_state_dict(state["data"])
        self.task.load_state_dict(state["task"])
        self.saved = step
        return Progress(**state["progress"])

    def save(self, progress: Progress, sync_logs: Callable[[], None]) -> None:
        state = {"task": self.task.state_dict(), "data": self.train.state_dict(), "progress": asdict(progress)}
        progress = copy.deepcopy(progress)  # The loop goes on changing its own.

        def before() -> None:
            sync_logs()
            if self.is_milestone(progress.step):
                (self.checkpoints.aside(progress.step) / KEEP).touch()

        self.saver.save(state, progress.step, before, after=lambda: self.tidy(progress))
        self.saved = progress.step

    def is_milestone(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0

    def tidy(self, progress: Progress, prune: bool = True) -> None:
        """Once `progress.step` is safely on the disk: move the links, and then drop what is no longer kept."""
        if self.records:
            self.checkpoints.point(progress.step, progress.best_step)
            self.records.update(saved=progress.step, best=progress.best)
            if prune:
                steps = sorted({*self.prunable, progress.step})
                self.prunable = self.checkpoints.prune(steps, self.keep, progress.best_step)

    def load(self, step: int) -> bool:
        """Give the task an earlier step's state, if that checkpoint is still sound."""
        sound = True
        try:
            if is_main():
                storage.verify(self.checkpoints.path(step))
        except storage.Damaged as error:
            log.warning("The weights of step %d are lost, so they cannot be scored: %s", step, error)
            sound = False
        if sound := from_main(sound):
            self.task.load_state_dict(self._read(step)["task"])
        return sound

    def finish(self, progress: Progress) -> None:
        self.saver.wait()
        if self.records:
            for step in {progress.step, progress.best_step or 0} & set(self.checkpoints.steps()):
                storage.add_plain_weights(self.checkpoints.path(step))

    def _read(self, step: int) -> dict[str, Any]:
        if self.task.recipe.parallel.sharded:
            return storage.read(self.checkpoints.path(step), mesh(self.task.recipe.device))
        return from_main(storage.read(self.checkpoints.path(step)) if is_main() else {})  # needs no shared disk
