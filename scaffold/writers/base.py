"""Define the `Writer` base class, which builds tags, converts values, and writes only on rank 0."""

import hashlib
import logging
import re
from collections.abc import Iterable, Mapping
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
    """A writer's `start` method receives this description of the run that starts or resumes."""

    id: str  # the same on every launch of one run
    folder: Path
    config: dict[str, Any]  # by dotted key
    sizes: dict[str, tuple[int, int]]  # for each module, the number of all parameters and of trainable ones
    step: int  # the number of steps already done
    steps: int  # the total number of steps
    has_changed: bool = False  # whether this launch may train differently than the previous one did


class Writer(Handle):
    """A writer records scalars, images and text.

    Callers use the `write_` methods. A subclass overrides the `add_` methods that it needs, and these receive finished
    tags and converted values, on rank 0 only.
    """

    essential = True  # If False, an error disables this writer with a warning instead of ending the run.

    def write_scalar(
        self, name: str, scalar: Any, step: int, group: str | None = None, prefix: str | None = None
    ) -> None:
        """Write a number, or a tensor of one element, under the tag `group/` + `prefix` + `name`."""
        if is_main():
            value = float(to_float(scalar))
            self.add_scalars({tag(name, group, prefix): value}, int(step))

    def write_scalar_dict(
        self, scalars: Mapping[str, Any], step: int, group: str | None = None, prefix: str | None = None
    ) -> None:
        """Write several scalars by name, with one device sync for all of them."""
        if not is_main() or not scalars:
            return
        # The training loop passes plain floats, which need no conversion.
        if any(type(value) is not float for value in scalars.values()):
            scalars = to_float(dict(scalars))
        by_tag = {tag(name, group, prefix): float(value) for name, value in scalars.items()}
        self.add_scalars(by_tag, int(step))

    def write_image(
        self, name: str, image: Image, step: int, group: str | None = None, prefix: str | None = None
    ) -> None:
        """Write an H×W×C or H×W image that holds floats in 0..1 or uint8."""
        if is_main():
            self.add_image(tag(name, group, prefix), pixels(image), int(step))

    def write_text(self, name: str, text: str, step: int, group: str | None = None, prefix: str | None = None) -> None:
        """Write plain text, which is not rendered as Markdown or HTML."""
        if is_main():
            self.add_text(tag(name, group, prefix), text, int(step))

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        """Record floats by tag. Like the other `add_` methods, this one is called only on rank 0."""

    def add_image(self, tag: str, image: np.ndarray, step: int) -> None:
        """Record an H×W×C uint8 image."""

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Record text."""

    def start(self, run: RunInfo) -> None:
        """Prepare for a launch. This is called once for each launch, before its first step."""

    def finish(self, results: dict[str, float]) -> None:
        """Record the final metrics. This is called only when the run has reached its end."""

    def fail(self) -> None:
        """Record that the launch has ended with an error. This is called before `close`."""

    def mark(self) -> int:
        """Return how much has been written so far, such as a file's size. A checkpoint stores this for `rewind`."""
        return 0

    def sync(self) -> None:
        """Flush everything written so far to the disk. This is called from the thread that writes a checkpoint."""

    def rewind(self, mark: int, step: int) -> None:
        """Discard what was written after `mark`, which was taken at `step`. The resumed run redoes the later steps."""

    def close(self) -> None:
        """Release files and connections. This is called at the end of each launch, however it ends."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object = None, error: BaseException | None = None, _traceback: object = None) -> None:
        if isinstance(error, Exception):
            self.fail()
        self.close()


class Writers(Writer):
    """This writer forwards every call to several others. If one that is not `essential` raises, it is dropped."""

    def __init__(self, writers: Iterable[Writer] | Mapping[str, Writer] = ()) -> None:
        if isinstance(writers, Mapping):
            self.writers = {str(name): writer for name, writer in writers.items()}
        else:
            self.writers = {str(index): writer for index, writer in enumerate(writers)}
        self._held_calls: list[tuple[Any, ...]] | None = None

    def hold(self) -> None:
        """Keep the calls from now on, instead of forwarding them, until `release`."""
        self._held_calls = []

    def release(self, writers: dict[str, Writer], run: RunInfo) -> None:
        """Start these writers, and forward the calls that were kept, and all later ones, to them."""
        held_calls, self._held_calls = self._held_calls or [], None
        self.writers = writers
        self.start(run)
        for call in held_calls:
            self._call_all(*call)

    def write_scalar(
        self, name: str, scalar: Any, step: int, group: str | None = None, prefix: str | None = None
    ) -> None:
        """Write a scalar to every writer."""
        self._call_all("write_scalar", name, scalar, step, group, prefix)

    def write_scalar_dict(
        self, scalars: Mapping[str, Any], step: int, group: str | None = None, prefix: str | None = None
    ) -> None:
        """Write several scalars to every writer."""
        self._call_all("write_scalar_dict", scalars, step, group, prefix)

    def write_image(
        self, name: str, image: Image, step: int, group: str | None = None, prefix: str | None = None
    ) -> None:
        """Write an image to every writer."""
        self._call_all("write_image", name, image, step, group, prefix)

    def write_text(self, name: str, text: str, step: int, group: str | None = None, prefix: str | None = None) -> None:
        """Write text to every writer."""
        self._call_all("write_text", name, text, step, group, prefix)

    def start(self, run: RunInfo) -> None:
        """Tell every writer that a launch starts."""
        self._call_all("start", run)

    def finish(self, results: dict[str, float]) -> None:
        """Give every writer the run's final metrics."""
        self._call_all("finish", results)

    def fail(self) -> None:
        """Tell every writer that the launch has ended with an error."""
        self._call_all("fail")

    def sync(self) -> None:
        """Flush every writer to the disk."""
        self._call_all("sync")

    def close(self) -> None:
        """Close every writer."""
        self._call_all("close")

    def _call_all(self, method: str, *args: Any) -> None:
        if not is_main():
            return
        if self._held_calls is not None:
            self._held_calls.append((method, *args))
        for name, writer in list(self.writers.items()):
            try:
                getattr(writer, method)(*args)
            except Exception as error:
                if writer.essential:
                    raise
                log.warning("%s failed, and is disabled until the next launch: %r", type(writer).__name__, error)
                self.writers.pop(name, None)


def tag(name: str, group: str | None = None, prefix: str | None = None) -> str:
    """Return the full name of a logged value, `group/` + `prefix` + `name`, such as `val/ema_loss`."""
    prefix = prefix or ""
    if group:
        return f"{group}/{prefix}{name}"
    return f"{prefix}{name}"


def folder_name(tag: str) -> str:
    """Return a relative path for a tag. The path cannot lead out of its parent folder, and no other tag gets it."""
    parts = []
    for part in tag.split("/"):
        # Replace special characters, a dot at either end, and an empty part.
        safe_part = re.sub(r"[^\w.-]|^\.|\.$|^$", "_", part)
        parts.append(safe_part[:50])
    path = "/".join(parts)
    if path == tag:
        return path
    tag_hash = hashlib.sha256(tag.encode()).hexdigest()
    return f"{path}-{tag_hash[:8]}"
