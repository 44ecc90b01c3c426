"""The Weights & Biases tracker, which needs the `wandb` extra."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import wandb

from scaffold.files import StrPath
from scaffold.writers.base import RunInfo, Writer


class WandbWriter(Writer):
    """Weights & Biases. `options` go to `wandb.init`."""

    essential = False

    def __init__(self, save_dir: StrPath, **options: Any) -> None:
        self.folder = Path(save_dir)
        self.options = options
        self.client: Any = None
        self.ending = "finished"  # or "stopped" or "failed"

    def start(self, run: RunInfo) -> None:
        self._open(id=run.id, name=run.folder.name, resume="allow")
        self.client.config.update(run.config, allow_val_change=True)
        self.ending = "stopped"  # until `finish` or `fail` says otherwise

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        self._log(scalars, step)

    def add_image(self, tag: str, image: np.ndarray, step: int) -> None:
        self._log({tag: wandb.Image(image)}, step)

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Log the text as a table of one cell, which W&B does not read as HTML."""
        self._log({tag: wandb.Table(columns=["text"], data=[[text]])}, step)

    def finish(self, results: dict[str, float]) -> None:
        self.ending = "finished"

    def fail(self) -> None:
        self.ending = "failed"

    def close(self) -> None:
        """End the W&B run. One that has stopped, to be continued, shows as preempted."""
        if self.client is not None:
            if self.ending == "stopped":
                self.client.mark_preempting()
            self.client.finish(exit_code=0 if self.ending == "finished" else 1)
            self.client = None

    def _open(self, **defaults: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.client = wandb.init(dir=self.folder, **(defaults | self.options))
        self.client.define_metric("*", step_metric="step")  # wandb's own step cannot go back on a resume

    def _log(self, values: dict[str, Any], step: int) -> None:
        if self.client is None:
            self._open()
        self.client.log({"step": step, **values})
