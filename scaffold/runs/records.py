"""Rank 0's hold on the run folder: `status.json`, and the record of each launch."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import torch
from omegaconf import OmegaConf

from scaffold.distributed import world_size
from scaffold.files import write_text
from scaffold.runs import provenance
from scaffold.runs.changes import described
from scaffold.runs.drift import drift, load_code
from scaffold.runs.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass
class Records:
    folder: RunFolder
    status: dict[str, Any]
    changes: dict[str, list[Any]]  # in the config, since the last launch
    finished: bool  # with nothing more asked of it
    env: str = ""
    refreshed_at: float = 0.0
    # Both the loop and the thread that saves report here; one more thread puts them in order.
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "status"))

    def update(self, **fields: Any) -> None:
        self.thread.submit(self._write, fields).result()

    def refresh(self, **fields: Any) -> None:
        """`update` for those who watch a run: now and then, and without waiting for the disk."""
        if time.monotonic() - self.refreshed_at > 2:
            self.refreshed_at = time.monotonic()
            self.thread.submit(self._write, fields)

    def begin_launch(self, config: dict[str, Any], step: int, **fields: Any) -> None:
        """Record this launch's config, environment and code, and warn of what differs from the last one's."""
        earlier, top = self.status["launches"], self.folder.path
        here = self.folder.launch(len(earlier) + 1)
        here.mkdir(parents=True, exist_ok=True)
        launch = {"time": datetime.now().astimezone().isoformat(timespec="seconds"), "step": step}
        launch |= {"processes": world_size(), "threads": torch.get_num_threads(), "changes": self.changes}
        launch |= self._record_code(launch, earlier[-1] if earlier else None, len(earlier) + 1)
        if self.changes:
            log.info("Changed after step %d: %s", step, described(self.changes))
        text = OmegaConf.to_yaml(config)
        for folder in (here,) if earlier else (here, top):
            write_text(folder / "env.txt", self.env)
            write_text(folder / "config.yaml", text)
        self.status.pop("error", None)
        self.update(status="running", step=step, launches=[*earlier, launch], **fields)
        if earlier:  # Only now, so that a kill cannot leave a changed config in a run that says it is finished.
            write_text(top / "config.yaml", text)

    def _record_code(self, launch: dict[str, Any], last: dict[str, Any] | None, number: int) -> dict[str, Any]:
        code = provenance.snapshot(self.status["import_paths"])
        if last is None:
            provenance.store(code, self.folder.path / "code")
            return {"code": "code", "drift": []}
        where, drifted = last["code"], drift(load_code(self.folder.path / last["code"]), code)
        if drifted:
            provenance.store(code, self.folder.path / (where := f"launches/{number}/code"))
        drifted += [
            f"{key}: {last[key]} -> {launch[key]}" for key in ("processes", "threads") if last[key] != launch[key]
        ]
        for line in drifted:
            log.warning("Changed since the last launch, %s", line)
        return {"code": where, "drift": drifted}

    def _write(self, fields: dict[str, Any]) -> None:
        self.status |= fields
        self.folder.write_status(self.status)
