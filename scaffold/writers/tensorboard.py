"""Write TensorBoard event files."""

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
    """This writer saves TensorBoard event files in `save_dir`.

    Unlike torch's SummaryWriter it has no queue, so a checkpoint knows exactly what the files hold.
    """

    def __init__(self, save_dir: StrPath) -> None:
        self.folder = Path(save_dir)
        self.records: RecordWriter | None = None  # this launch's event file, opened by the first write
        self.config: dict[str, Any] = {}
        self.step = 0
        self.first_redone_step: int | None = None

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        """Write one event that holds all the scalars."""
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._write_summary(Summary(value=values), step)

    def add_image(self, tag: str, image: np.ndarray, step: int) -> None:
        """Write an image event."""
        self._write_summary(summary.image(tag, image, dataformats="HWC"), step)

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Write a text event, indented so that TensorBoard does not render it as Markdown."""
        with_plain_newlines = "\n".join(text.splitlines())
        indented = textwrap.indent(with_plain_newlines, "    ")
        self._write_summary(summary.text(tag, indented), step)

    def start(self, run: RunInfo) -> None:
        """Keep the config for `finish`. A new run also writes the config as text."""
        self.config = run.config
        self.step = run.step
        if run.step == 0:
            lines = [f"{key}: {value}" for key, value in run.config.items()]
            self.add_text("config", "\n".join(lines), 0)

    def finish(self, results: dict[str, float]) -> None:
        """Write the config and the names of the results for the HParams tab."""
        hparams = {}
        for key, value in self.config.items():
            hparams[key] = value if isinstance(value, int | float) else str(value)
        # The tab takes each result's value from the scalar with the same tag.
        for part in summary.hparams(hparams, results):
            self._write_summary(part, self.step)

    def mark(self) -> int:
        """Return the total size of all event files in bytes."""
        return sum(path.stat().st_size for path in self._event_files())

    def sync(self) -> None:
        """Flush the newest event file to the disk."""
        paths = self._event_files()
        if paths:
            sync(paths[-1])

    def rewind(self, mark: int, step: int) -> None:
        """Truncate the event files so that they hold `mark` bytes in total."""
        self.first_redone_step = step + 1 if mark else 0
        bytes_left = mark
        for path in self._event_files():
            size = min(bytes_left, path.stat().st_size)
            os.truncate(path, size)
            bytes_left -= size

    def close(self) -> None:
        """Close the event file."""
        if self.records is not None:
            self.records.close()
            self.records = None

    def _event_files(self) -> list[Path]:
        return sorted(self.folder.glob("events.out.tfevents.*.scaffold"))

    def _write_summary(self, values: Summary, step: int) -> None:
        if self.records is None:
            self.records = self._open_next_file()
        self.step = step
        _write_event(self.records, step=step, summary=values)
        self.records.flush()

    def _open_next_file(self) -> RecordWriter:
        """Start a new event file. Files are numbered rather than timestamped, so no node's clock can reorder them."""
        self.folder.mkdir(parents=True, exist_ok=True)
        numbers = [int(path.name.split(".")[3]) for path in self._event_files()]
        number = max(numbers, default=0) + 1
        path = self.folder / f"events.out.tfevents.{number:06d}.scaffold"
        records = RecordWriter(path.open("ab"))
        _write_event(records, file_version="brain.Event:2")
        if self.first_redone_step is not None:
            # This event makes a running TensorBoard discard that step and all later ones.
            restart = SessionLog(status=SessionLog.START)
            _write_event(records, step=self.first_redone_step, session_log=restart)
        return records


def _write_event(records: RecordWriter, **fields: Any) -> None:
    event = Event(wall_time=time.time(), **fields)
    records.write(event.SerializeToString())
