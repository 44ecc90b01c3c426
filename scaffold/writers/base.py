"""What every writer shares: tags, conversions, and silence off the main rank."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from scaffold.base.markers import Handle
from scaffold.distributed import is_main
from scaffold.images import Image, pixels
from scaffold.nested import to_float

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunInfo:
    """What a writer is told when a run starts or continues."""

    id: str  # the same on every launch of one run
    folder: Path
    config: dict[str, Any]  # by dotted key
    sizes: dict[str, tuple[int, int]]  # each module's parameters: all, trainable
    step: int  # steps already done
    steps: int


class Writer(Handle):
    """Callers use the `write_` methods; a subclass fills in the `add_` methods that it has a use for."""

    essential = True  # If False, an error drops this writer with a warning instead of ending the run.

    def write_scalar(
        self, name: str, scalar: Any, step: int, group: str | None = None, prefix: str | None = None
    ) -> None:
        """Write a number, or a tensor of one element, under the tag `group/` + `prefix` + `name`."""
        if is_main():
            self.add_scalars({tag(name, group, prefix): float(to_float(scalar))}, int(step))

    def write_scalar_dict(
        self, scalars: Mapping[str, Any], step: int, group: str | None = None, prefix: str | None = None
    ) -> None:
        """Write several scalars by name, with one device sync for all of them."""
        if not is_main():
            return
        if type(self).write_scalar is not Writer.write_scalar:  # A subclass's own must see every scalar.
            for name, scalar in scalars.items():
                self.write_scalar(name, scalar, step, group, prefix)
        elif scalars:
            if any(type(value) is not float for value in scalars.values()):
                scalars = to_float(dict(scalars))
            self.add_scalars({tag(name, group, prefix): float(scalars[name]) for name in scalars}, int(step))

    def write_image(
        self, name: str, image: Image, step: int, group: str | None = None, prefix: str | None = None
    ) -> None:
        """Write an H×W×C or H×W image, of floats in 0..1 or of uint8."""
        if is_main():
            self.add_image(tag(name, group, prefix), pixels(image), int(step))

    def write_text(self, name: str, text: str, step: int, group: str | None = None, prefix: str | None = None) -> None:
        """Write text, to be shown as it is."""
        if is_main():
            self.add_text(tag(name, group, prefix), text, int(step))

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        """Record floats by tag. Like the other `add_` methods, it is called only on rank 0."""

    def add_image(self, tag: str, image: np.ndarray, step: int) -> None:
        """Record an H×W×C uint8 image."""

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Record text."""

    def start(self, run: RunInfo) -> None:
        """Called once a launch, before its first step."""

    def finish(self, results: dict[str, float]) -> None:
        """Called when the run has reached its end, with its final metrics."""

    def fail(self) -> None:
        """Called before `close` when the launch ends with an error."""

    def mark(self) -> int:
        """How much has been written. A checkpoint keeps this for `rewind`."""
        return 0

    def sync(self) -> None:
        """Make what has been written durable. Called from the thread that writes a checkpoint."""

    def rewind(self, mark: int, step: int) -> None:
        """Forget what was written after `mark`, which was taken at `step`: it is about to be redone."""

    def close(self) -> None:
        """Release files and connections. Called at the end of each launch, however it ends."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object = None, error: BaseException | None = None, _traceback: object = None) -> None:
        if isinstance(error, Exception):
            self.fail()
        self.close()


def tag(name: str, group: str | None = None, prefix: str | None = None) -> str:
    """The full name of a value, such as `val/ema_loss`."""
    return f"{group + '/' if group else ''}{prefix or ''}{name}"


def folder_name(tag: str) -> str:
    """A relative path for a tag that cannot lead out of a folder, and that no other tag has."""
    parts = [re.sub(r"[^\w.-]|^\.|\.$|^$", "_", part)[:50] for part in tag.split("/")]
    safe = "/".join(parts)
    return safe if safe == tag else f"{safe}-{hashlib.sha256(tag.encode()).hexdigest()[:8]}"


def _sent_to_all(method: str) -> Callable[..., None]:
    return lambda self, *args, **kwargs: self._call_all(method, *args, **kwargs)


class Writers(Writer):
    """Sends everything to several writers."""

    def __init__(self, writers: Iterable[Writer] | Mapping[str, Writer] = ()) -> None:
        named = writers.items() if isinstance(writers, Mapping) else enumerate(writers)
        self.writers = {str(name): writer for name, writer in named}

    write_scalar = _sent_to_all("write_scalar")
    write_scalar_dict = _sent_to_all("write_scalar_dict")
    write_image = _sent_to_all("write_image")
    write_text = _sent_to_all("write_text")
    fail = _sent_to_all("fail")
    sync = _sent_to_all("sync")
    close = _sent_to_all("close")

    def start(self, run: RunInfo) -> None:
        self._call_all("start", run)

    def finish(self, results: dict[str, float]) -> None:
        self._call_all("finish", results)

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
