"""Send a launch's log messages to the console and to `train.log`."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path

from scaffold.base.secrecy import masked
from scaffold.writers.console import say

FILE_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


class _ConsoleHandler(logging.Handler):
    """This handler prints above the progress bar. Warnings go to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        message = masked(self.format(record))  # A tracker such as W&B uploads the console too.
        if record.levelno >= logging.WARNING:
            say(f"Warning: {message}", error=True)
        else:
            say(message)


class _MaskingFormatter(logging.Formatter):
    """This formatter replaces secrets by ***."""

    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))


def append_to_log(folder: Path, rank: int, message: str) -> None:
    """Append a message directly to a rank's log file, with its secrets masked."""
    with log_path(folder, rank).open("a", encoding="utf-8", errors="replace") as file:
        file.write(masked(message) + "\n")


def log_path(folder: Path, rank: int = 0) -> Path:
    """Return the path of a rank's log file in a run folder."""
    if rank == 0:
        return folder / "train.log"
    return folder / f"train.rank{rank}.log"


@contextmanager
def logging_to(folder: Path, rank: int) -> Iterator[Callable[[], None]]:
    """Set up logging for one launch, and yield a function that opens the log file.

    Messages are buffered until that function is called, so that a launch with a wrong config leaves no folder behind.
    Only rank 0 logs to the console. The other ranks log only warnings and errors, each to its own file.
    """
    root = logging.getLogger()
    previous_level = root.level
    console_level = min(previous_level, logging.INFO)
    user_handlers = list(root.handlers)  # The user's script may have called logging.basicConfig.

    file_handler = logging.FileHandler(log_path(folder, rank), encoding="utf-8", errors="replace", delay=True)
    file_handler.setFormatter(_MaskingFormatter(FILE_FORMAT))
    buffer = MemoryHandler(capacity=1)  # Without a target it keeps every record. With one it passes each on at once.
    our_handlers: list[logging.Handler] = [buffer]
    if rank == 0 and not any(map(_is_console, user_handlers)):
        our_handlers.append(_ConsoleHandler(logging.INFO))

    def open_file() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        buffer.setTarget(file_handler)
        buffer.flush()

    def reaches_user_handlers(record: logging.LogRecord) -> bool:
        """Let the user's handlers see only those of the library's messages that our console would show."""
        if not record.name.startswith("scaffold"):
            return True
        return rank == 0 and record.levelno >= console_level

    for handler in user_handlers:
        handler.addFilter(reaches_user_handlers)
    root.handlers += our_handlers
    library_logger = logging.getLogger("scaffold")
    if rank == 0:
        root.setLevel(console_level)
        library_logger.setLevel(logging.DEBUG)  # Debug messages reach only the file.
    else:
        root.setLevel(logging.WARNING)
        library_logger.setLevel(logging.WARNING)
    logging.getLogger("hydra.utils").disabled = True  # Hydra logs each import error that it also raises.
    if root.level == logging.INFO < previous_level:  # Hugging Face's client would now log each request.
        logging.getLogger("httpx").setLevel(logging.WARNING)
    logging.captureWarnings(True)
    try:
        yield open_file
    finally:
        logging.captureWarnings(False)
        root.setLevel(previous_level)
        for handler in user_handlers:
            handler.removeFilter(reaches_user_handlers)
        for handler in our_handlers:
            root.removeHandler(handler)
            handler.close()
        file_handler.close()


def _is_console(handler: logging.Handler) -> bool:
    if hasattr(handler, "console"):  # rich's handler has this attribute instead of a stream.
        return True
    return getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
