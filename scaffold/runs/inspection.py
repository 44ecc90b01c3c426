"""The part of `scaffold replay`, `verify` and `diff --first` that runs inside a launch.

Those commands rerun steps of a stored run in a scratch folder (`commands/rerun.py`), and name a file with a `Request`
in the environment. Such a launch runs the user's own loop, but saves only where it is asked to. It writes what it
finds beside the request, and ends after the last step that is wanted.
"""

import json
import math
import os
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Self

import torch

from scaffold.base.findings import Finding
from scaffold.base.formats import RULES
from scaffold.checks.base import Check
from scaffold.checks.fingerprint import hash_batch, take_fingerprint
from scaffold.checks.step_capture import StepCapture
from scaffold.checks.step_report import StepReport, badness
from scaffold.distributed.collectives import all_gather_object, barrier, gather_object, is_main
from scaffold.errors import Mistake
from scaffold.nested.tree import to_device
from scaffold.runs.loop import Loop
from scaffold.runs.run_state import RunState
from scaffold.training import Batch, Task
from scaffold.training.metrics import RunningMeans

VARIABLE = "SCAFFOLD_INSPECT"
STEPS = "steps.jsonl"  # a line for each step whose loss or fingerprint is wanted
PROGRESS = "progress"  # the step that has begun last, though within a fraction of a second only if it is wanted
REPORT = "report.json"
BATCH = "batch.pt"
PROGRESS_SECONDS = 0.2


class Inspected(BaseException):
    """Raised to leave the user's loop after the last step that is wanted."""


@dataclass
class Request:
    """Says what an inspected launch is to do."""

    last_step: int
    losses: tuple[int, int] = (0, 0)  # the first and the last step whose loss is wanted
    fingerprints: bool = False  # whether those steps' fingerprints are wanted too
    saves: list[int] = field(default_factory=list)  # the steps to save
    look_inside: str = ""  # "report" or "capture", of the last step
    debugs: bool = False  # whether to start the debugger before the last step
    keeps_batch: bool = False  # whether to write the last step's batch
    rules: int = RULES  # those of the stored run
    data_digest: str = ""  # likewise
    folder: str = ""  # where the answers go

    @classmethod
    def from_environment(cls) -> Self | None:
        """Return the request for this launch, or None for an ordinary launch."""
        if VARIABLE not in os.environ:
            return None
        return cls(**json.loads(os.environ[VARIABLE]))

    def as_environment(self) -> dict[str, str]:
        """Return the variables that pass this request to a launch."""
        return {VARIABLE: json.dumps(asdict(self))}


class InspectedLoop(Loop):
    """A loop that saves only the steps in `saves`."""

    saves: list[int]

    @property
    def wants_save(self) -> bool:
        return self.step in self.saves

    def _save(self) -> None:
        if self.wants_save:
            super()._save()


class Inspector(Check):
    """Answers a request. It takes the place of the checks, which the run has passed before."""

    def __init__(self, request: Request, state: RunState) -> None:
        self.request = request
        self.state = state
        self.task = state.task
        self.folder = Path(request.folder)
        self._step = state.restored.step
        self._noted_at = 0.0
        self._batch_hashes: dict[str, str] = {}
        self._worst = (-math.inf, 0)  # the badness of the highest loss so far, and its step
        self._observer: StepReport | StepCapture | None = None
        self._eager = ExitStack()

    def at_start(self) -> Iterable[Finding]:
        recorded, found = self.request.data_digest, self.state.recorder.status.data_digest
        if any(all_gather_object(bool(recorded and found and recorded != found and not self._step))):
            raise Mistake("data.train has other samples than when the run began. Put the data back.")
        return ()

    def before_first_batch(self, steps_done: int) -> Iterable[Finding]:
        if steps_done == 0 and 0 in self.request.saves:
            self.state.save_step_zero()
        return ()

    def before_step(self, batch: Batch) -> Iterable[Finding]:
        request = self.request
        if batch.step > request.last_step:
            self._leave()
        self._step = batch.step
        is_wanted = request.losses[0] <= batch.step <= request.losses[1]
        if is_main() and (is_wanted or time.monotonic() > self._noted_at + PROGRESS_SECONDS):
            self._noted_at = time.monotonic()
            with (self.folder / PROGRESS).open("a") as file:
                file.write(f"{batch.step}\n")
        if is_wanted and request.fingerprints:
            self._batch_hashes = hash_batch(batch)
        if batch.step == request.last_step:
            self._begin_last_step(batch)
        return ()

    def after_step(self, batch: Batch, values: Mapping[str, Any]) -> Iterable[Finding]:
        request = self.request
        if request.losses[0] <= batch.step <= request.losses[1]:
            loss = math.nan if batch.record.has_nonfinite_update else _loss_of(values, batch.step)
            line: dict[str, Any] = {"step": batch.step, "loss": loss}
            if request.fingerprints:
                line["fingerprint"] = take_fingerprint(self.task, self._batch_hashes, values)
            if is_main():
                with (self.folder / STEPS).open("a") as file:
                    file.write(json.dumps(line) + "\n")
            self._worst = max(self._worst, (badness(loss), batch.step), key=lambda pair: pair[0])
            self._keep_only_useful_saves()

        if isinstance(self._observer, StepCapture):
            self._observer.write(self.folder)
        elif self._observer is not None:
            report = self._observer.result()
            if is_main():
                (self.folder / REPORT).write_text(json.dumps(report))
        if self._observer is not None:
            self._leave()
        return ()

    def at_end(self) -> Iterable[Finding]:
        """Log the last means, as `Run.steps` would, and leave before the script goes on to its test."""
        state = self.state
        state.synchronize()
        if self._step in self.request.saves and not state.is_saved(self._step):
            state.save(self._step)
        if state.metrics.has_unwritten_means:
            state.metrics.write_means(self._step, state.train.source.progress(self._step))
        self._leave()

    def _begin_last_step(self, batch: Batch) -> None:
        request = self.request
        if request.keeps_batch:
            by_rank = gather_object(to_device(batch.micros, "cpu"))
            if is_main():
                micros = [micro for own in by_rank for micro in own]
                saved = [{"data": micro.data, "indices": micro.indices.tolist()} for micro in micros]
                torch.save(saved, self.folder / BATCH)
        if request.debugs and is_main():
            _debug(self.task, batch, self.state.train.dataset)
        if request.look_inside and self.task.recipe.compile:  # Hooks are not called inside compiled code.
            self._eager.enter_context(torch.compiler.set_stance("force_eager"))
        if request.look_inside == "report":
            self._observer = StepReport(self.task, batch, self.state.train.dataset)
        elif request.look_inside == "capture":
            self._observer = StepCapture(self.task, batch)

    def _keep_only_useful_saves(self) -> None:
        """Once a step after a save is done, only that save and the one before the worst step can still be needed."""
        if self._step - 1 not in self.request.saves or self.request.fingerprints:
            return
        self.state.checkpointer.wait()
        store = self.state.recorder.folder.checkpoints
        if is_main():
            before_worst = max((step for step in store.steps() if step < self._worst[1]), default=None)
            for step in store.steps()[:-1]:
                if step != before_worst:
                    store.delete(step)

    def _leave(self) -> NoReturn:
        self._eager.close()
        self.state.checkpointer.wait()
        barrier()
        raise Inspected


def _loss_of(values: Mapping[str, Any], step: int) -> float | None:
    """Return a step's mean `loss` over all ranks, or else the sum of its other losses. Any NaN among them wins."""
    means = RunningMeans()
    means.add({name: value for name, value in values.items() if name.endswith("loss")}, step)
    losses = means.flush()
    if not losses:
        return None
    total = sum(losses.values())
    return losses.get("loss", total) if math.isfinite(total) else math.nan


def _debug(task: Task, batch: Batch, dataset: Any) -> None:
    print(f"Step {batch.step} comes next. `task`, `batch` and `dataset` are defined, and `c` runs it.", file=sys.stderr)
    breakpoint()
    return  # The debugger stops at the line after the call.
