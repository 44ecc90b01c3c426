"""A launch's log: on the console, and in `train.log`."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path

from scaffold.base.secrecy import masked
from scaffold.writers.console import say


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        say(f"{'Warning: ' if is_warning else ''}{self.format(record)}", error=is_warning)


class _MaskingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))


def append_to_log(folder: Path, rank: int, message: str) -> None:
    with log_path(folder, rank).open("a", encoding="utf-8", errors="replace") as file:
        file.write(masked(message) + "\n")


def log_path(folder: Path, rank: int = 0) -> Path:
    return folder / (f"train.rank{rank}.log" if rank else "train.log")


@contextmanager
def logging_to(folder: Path, rank: int) -> Iterator[Callable[[], None]]:
    """Yield a function that opens the log file. Lines are held until then, so that a mistake leaves no folder."""
    file = logging.FileHandler(log_path(folder, rank), encoding="utf-8", errors="replace", delay=True)
    file.setFormatter(_MaskingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    held_lines = MemoryHandler(capacity=1)
    root = logging.getLogger()
    theirs = list(root.handlers)  # as after logging.basicConfig
    has_console = any(map(_is_console, theirs))
    handlers = [held_lines] if rank or has_console else [held_lines, _ConsoleHandler(logging.INFO)]

    def open_file() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        held_lines.setTarget(file)
        held_lines.flush()

    def is_for_them(record: logging.LogRecord) -> bool:
        is_ours = record.name.startswith("scaffold")
        return not (is_ours and (rank or record.levelno < min(previous_level, logging.INFO)))

    previous_level = root.level
    for handler in theirs:
        handler.addFilter(is_for_them)
    root.setLevel(logging.WARNING if rank else min(previous_level, logging.INFO))
    root.handlers += handlers
    logging.getLogger("scaffold").setLevel(logging.WARNING if rank else logging.DEBUG)  # DEBUG reaches only the file.
    logging.getLogger("hydra.utils").disabled = True  # It logs each import error that it also raises.
    logging.captureWarnings(True)
    try:
        yield open_file
    finally:
        logging.captureWarnings(False)
        root.setLevel(previous_level)
        for handler in theirs:
            handler.removeFilter(is_for_them)
        for handler in (*handlers, file):
            root.removeHandler(handler)
            handler.close()


def _is_console(handler: logging.Handler) -> bool:
    return getattr(handler, "stream", None) in (sys.stdout, sys.stderr) or hasattr(handler, "console")  # as rich's has
