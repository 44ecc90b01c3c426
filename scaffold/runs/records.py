"""Rank 0's hold on the run folder."""

import threading
import time
from dataclasses import dataclass, field
from typing import Any

from scaffold.runs.folder import RunFolder


@dataclass
class Records:
    """`status.json`, kept current by the loop and by the thread that saves."""

    folder: RunFolder
    status: dict[str, Any]
    changes: dict[str, list[Any]]  # in the config, since the last launch
    finished: bool  # with nothing more asked of it
    written_at: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def update(self, **fields: Any) -> None:
        with self.lock:
            self.status |= fields
            self.folder.write_status(self.status)
            self.written_at = time.monotonic()

    def is_stale(self) -> bool:
        return time.monotonic() - self.written_at > 2
