"""TensorBoard event files."""

import os
import textwrap
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from scaffold.files import StrPath, sync
from scaffold.writers.base import RunInfo, Writer


class TensorboardWriter(Writer):
    """Event files, written with no queue between, so that a checkpoint knows exactly what they hold."""

    def __init__(self, save_dir: StrPath) -> None:
        self.folder = Path(save_dir)
        self.records: RecordWriter | None = None
        self.config: dict[str, Any] = {}
        self.step = 0
        self.first_redone_step: int | None = None

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        self._add(Summary(value=[{"tag": tag, "simple_value": value} for tag, value in scalars.items()]), step)

    def add_image(self, tag: str, image: np.ndarray, step: int) -> None:
        self._add(summary.image(tag, image, dataformats="HWC"), step)

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Write a text event, indented so that TensorBoard does not read it as Markdown."""
        self._add(summary.text(tag, textwrap.indent("\n".join(text.splitlines()), "    ")), step)

    def start(self, run: RunInfo) -> None:
        self.config = run.config
        self.step = run.step
        if run.step == 0:
            self.add_text("config", "\n".join(f"{key}: {value}" for key, value in run.config.items()), 0)

    def finish(self, results: dict[str, float]) -> None:
        """Write the config and the results for the HParams tab."""
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in self.config.items()}
        for part in summary.hparams(plain, results):  # The metrics are the scalars of the same tags.
            self._add(part, self.step)

    def mark(self) -> int:
        """The bytes in all event files."""
        return sum(path.stat().st_size for path in self._files())

    def sync(self) -> None:
        for path in self._files()[-1:]:
            sync(path)

    def rewind(self, mark: int, step: int) -> None:
        self.first_redone_step = step + 1 if mark else 0
        for path in self._files():
            kept = min(mark, path.stat().st_size)
            os.truncate(path, kept)
            mark -= kept

    def close(self) -> None:
        if self.records is not None:
            self.records.close()
            self.records = None

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("events.out.tfevents.*.scaffold"))

    def _add(self, values: Summary, step: int) -> None:
        if self.records is None:  # Numbered rather than timed, so that no node's clock can reorder them.
            self.folder.mkdir(parents=True, exist_ok=True)
            number = max((int(path.name.split(".")[3]) for path in self._files()), default=0) + 1
            self.records = RecordWriter((self.folder / f"events.out.tfevents.{number:06d}.scaffold").open("ab"))
            self.records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            if self.first_redone_step is not None:  # A TensorBoard that is running forgets that step and later ones.
                restart = SessionLog(status=SessionLog.START)
                event = Event(wall_time=time.time(), step=self.first_redone_step, session_log=restart)
                self.records.write(event.SerializeToString())
        self.step = step
        self.records.write(Event(wall_time=time.time(), step=step, summary=values).SerializeToString())
        self.records.flush()
