"""Messages and warnings: rank 0's go to the console and `train.log`, the others' to files of their own."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path

from scaffold.writers.console import say


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        say(f"{'Warning: ' if warning else ''}{self.format(record)}", error=warning)


def log_path(folder: Path, rank: int = 0) -> Path:
    return folder / (f"train.rank{rank}.log" if rank else "train.log")


@contextmanager
def logging_to(folder: Path, rank: int) -> Iterator[Callable[[], None]]:
    """Yield a function that opens the file. Until then lines are held, so a mistake leaves no folder."""
    held, root = MemoryHandler(capacity=1), logging.getLogger()
    file = logging.FileHandler(log_path(folder, rank), encoding="utf-8", errors="replace", delay=True)
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    handlers, level = [held, _Console(logging.INFO)] if rank == 0 else [held], root.level

    def open_file() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        held.setTarget(file)
        held.flush()

    root.setLevel(logging.WARNING if rank else min(level, logging.INFO))
    logging.getLogger("scaffold").setLevel(logging.WARNING if rank else logging.DEBUG)  # DEBUG is for the file alone
    root.handlers += handlers
    logging.captureWarnings(True)
    logging.getLogger("hydra.utils").disabled = True  # It logs each import error that it also raises.
    try:
        yield open_file
    finally:
        logging.captureWarnings(False)
        root.setLevel(level)
        for handler in (*handlers, file):
            root.removeHandler(handler)
            handler.close()
