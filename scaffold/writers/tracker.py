"""Define `Tracker`, the base of the writers that send to a service, which a kill or an outage can leave behind."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from scaffold.base.formats import read_record
from scaffold.errors import Mistake
from scaffold.files import strict_json, write_text
from scaffold.writers.base import RunInfo, Writer

SERVICES = ("mlflow", "wandb")
Row = tuple[int, dict[str, float]]  # a step, and scalars by tag


class Tracker(Writer):
    """A tracker notes in the run folder from which step on the service may lack points, until a launch has sent all.

    The next launch takes those points from `metrics.jsonl`.
    """

    essential = False
    service: ClassVar[str]  # one of SERVICES

    def note_start(self, run: RunInfo) -> int | None:
        """Return the first step whose points an earlier launch may not have delivered, or None."""
        unsent = first_unsent_step(run.folder, self.service, run.id)
        self._write_note(run, run.step if unsent is None else min(unsent, run.step))
        return unsent

    def note_delivered(self, run: RunInfo | None) -> None:
        """Record that the service has everything. `run` is None for a writer that is used alone."""
        if run is not None:
            self._write_note(run, None)

    def _write_note(self, run: RunInfo, step: int | None) -> None:
        if run.folder.is_dir():
            write_text(run.folder / f".{self.service}.json", strict_json({"id": run.id, "unsent_from": step}) + "\n")


def first_unsent_step(folder: Path, service: str, run_id: str) -> int | None:
    """Return the step from which a service may lack a run's points, or None if it has them all."""
    with suppress(Mistake):
        note = read_record(folder / f".{service}.json")
        if note.get("id") == run_id:  # A copy of a run has another id, and is another run there.
            return note.get("unsent_from")
    return None


def logged_since(folder: Path, first_step: int | None) -> Iterator[Row]:
    """Yield the lines of a run's `metrics.jsonl` from a step on, or none for None."""
    if first_step is None:
        return
    with suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
        for line in file:
            row = json.loads(line)
            step = row.pop("step")
            if step >= first_step:
                yield step, {tag: math.nan if value is None else value for tag, value in row.items()}
