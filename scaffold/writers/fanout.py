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
        self._each("write_scalar", *args, **kwargs)

    def write_scalar_dict(self, *args: Any, **kwargs: Any) -> None:
        self._each("write_scalar_dict", *args, **kwargs)

    def write_image(self, *args: Any, **kwargs: Any) -> None:
        self._each("write_image", *args, **kwargs)

    def write_text(self, *args: Any, **kwargs: Any) -> None:
        self._each("write_text", *args, **kwargs)

    def start(self, run: RunInfo) -> None:
        self._each("start", run)

    def finish(self, results: dict[str, float]) -> None:
        self._each("finish", results)

    def sync(self) -> None:
        self._each("sync")

    def close(self) -> None:
        self._each("close")

    def _each(self, method: str, *args: Any, **kwargs: Any) -> None:
        for name, writer in list(self.writers.items()) if is_main() else ():
            try:
                getattr(writer, method)(*args, **kwargs)
            except Exception as error:
                if writer.essential:
                    raise
                log.warning("%s failed, and is off until the next launch: %r", type(writer).__name__, error)
                self.writers.pop(name, None)
