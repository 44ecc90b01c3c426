"""Log to Weights & Biases. This module needs the `wandb` extra."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import wandb

from scaffold.base.client import PATIENCE_SECONDS
from scaffold.base.secrecy import masked_arguments
from scaffold.files import StrPath
from scaffold.writers.base import RunInfo
from scaffold.writers.tracker import Tracker, logged_since


class WandbWriter(Tracker):
    """This writer logs to Weights & Biases. It passes `options` to `wandb.init`."""

    service = "wandb"

    def __init__(self, save_dir: StrPath, **options: Any) -> None:
        self.folder = Path(save_dir)
        self.options = options
        self.client: Any = None
        self.status = "finished"  # or "stopped" or "failed"
        self._run: RunInfo | None = None

    def start(self, run: RunInfo) -> None:
        """Continue the W&B run of an earlier launch, or create one."""
        self._run = run
        first_unsent_step = self.note_start(run)
        self._open(id=run.id, name=run.folder.name, resume="allow")
        self.client.config.update(run.config, allow_val_change=True)
        if first_unsent_step is not None and self.client.resumed:  # Online, the server says how far it has got.
            first_unsent_step = max(first_unsent_step, self.client.summary.get("step", 0))
        for step, scalars in logged_since(run.folder, first_unsent_step):
            self._log(scalars, step)
        self.status = "stopped"  # `finish` or `fail` changes this.

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        """Log the scalars."""
        self._log(scalars, step)

    def add_image(self, tag: str, image: np.ndarray, step: int) -> None:
        """Log the image."""
        self._log({tag: wandb.Image(image)}, step)

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Log the text as a table of one cell, which W&B does not render as HTML."""
        table = wandb.Table(columns=["text"], data=[[text]])
        self._log({tag: table}, step)

    def finish(self, results: dict[str, float]) -> None:
        """Make `close` mark the run as finished."""
        self.status = "finished"

    def fail(self) -> None:
        """Make `close` mark the run as failed."""
        self.status = "failed"

    def close(self) -> None:
        """End the W&B run. A run that has stopped to be resumed later shows as preempted."""
        if self.client is None:
            return
        if self.status == "stopped":
            self.client.mark_preempting()
        exit_code = 0 if self.status == "finished" else 1
        self.client.finish(exit_code=exit_code)
        self.client = None
        self.note_delivered(self._run)

    def _open(self, **defaults: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        # By default, `finish` waits for a dead server for ever.
        os.environ.setdefault("WANDB_INIT_TIMEOUT", str(PATIENCE_SECONDS))
        os.environ.setdefault("WANDB_FINISH_TIMEOUT", str(PATIENCE_SECONDS))
        os.environ.setdefault("WANDB_FINISH_TIMEOUT_RAISES", "true")
        self.folder.mkdir(parents=True, exist_ok=True)
        options = defaults | self.options
        with _masked_command_line():
            self.client = wandb.init(dir=self.folder, **options)
        # Plot against a metric named "step", because wandb's own step cannot go back when a run is resumed.
        self.client.define_metric("*", step_metric="step")

    def _log(self, values: dict[str, Any], step: int) -> None:
        if self.client is None:  # A script that uses this writer alone never calls `start`.
            self._open()
        self.client.log({"step": step, **values})


@contextmanager
def _masked_command_line() -> Iterator[None]:
    """Mask the secrets in `sys.argv`, which `wandb.init` uploads. No setting of W&B replaces the arguments."""
    original = sys.argv
    sys.argv = original[:1] + masked_arguments(original[1:])
    try:
        yield
    finally:
        sys.argv = original
