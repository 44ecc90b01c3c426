"""Several writers as one."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from scaffold.distributed import is_main
from scaffold.writers.base import RunInfo, Writer

log = logging.getLogger(__name__)


class Writers(Writer):
    """Sends everything to several writers."""

    def __init__(self, writers: Iterable[Writer] | Mapping[str, Writer] = ()) -> None:
        named = writers.items() if isinstance(writers, Mapping) else enumerate(writers)
        self.writers = {str(name): writer for name, writer in named}

    def write_scalar(self, *args: Any, **kwargs: Any) -> None:
        """Call each writer's `write_scalar`."""
        self._call_all("write_scalar", *args, **kwargs)

    def write_scalar_dict(self, *args: Any, **kwargs: Any) -> None:
        """Call each writer's `write_scalar_dict`."""
        self._call_all("write_scalar_dict", *args, **kwargs)

    def write_image(self, *args: Any, **kwargs: Any) -> None:
        """Call each writer's `write_image`."""
        self._call_all("write_image", *args, **kwargs)

    def write_text(self, *args: Any, **kwargs: Any) -> None:
        """Call each writer's `write_text`."""
        self._call_all("write_text", *args, **kwargs)

    def start(self, run: RunInfo) -> None:
        """Call each writer's `start`."""
        self._call_all("start", run)

    def finish(self, results: dict[str, float]) -> None:
        """Call each writer's `finish`."""
        self._call_all("finish", results)

    def fail(self) -> None:
        """Call each writer's `fail`."""
        self._call_all("fail")

    def sync(self) -> None:
        """Call each writer's `sync`."""
        self._call_all("sync")

    def close(self) -> None:
        """Call each writer's `close`."""
        self._call_all("close")

    def _call_all(self, method: str, *args: Any, **kwargs: Any) -> None:
        if not is_main():
            return
        for name, writer in list(self.writers.items()):
            try:
                getattr(writer, method)(*args, **kwargs)
            except Exception as error:
                if writer.essential:
                    raise
                log.warning("%s failed, and is off until the next launch: %r", type(writer).__name__, error)
                self.writers.pop(name, None)
