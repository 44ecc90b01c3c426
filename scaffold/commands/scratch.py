"""A temporary folder that is removed also after a stop signal, and the programs that write into it."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from scaffold.base.signals import Signals, catching

GRACE_SECONDS = 5.0  # for a killed program's children to end. One that the user's code has started may never do so.


@dataclass
class Scratch:
    """Start each program that writes into `path` with `run`, so that none still writes when the folder is removed."""

    path: Path
    signals: Signals

    def run(
        self, command: Sequence[str], cwd: Path | None = None, env: Mapping[str, str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Run a program to its end, and keep its stderr. A stop signal kills it, and then raises SystemExit."""
        null = subprocess.DEVNULL
        with subprocess.Popen(
            command, cwd=cwd, env=env, stdin=null, stdout=null, stderr=subprocess.PIPE, errors="replace"
        ) as process:
            errors = None
            while errors is None and not self.signals.first:
                errors = _stderr_once_ended(process, timeout=0.1)
            if errors is None:
                process.kill()
                _stderr_once_ended(process, timeout=GRACE_SECONDS)
        _exit_if_signalled(self.signals)
        return subprocess.CompletedProcess(command, process.returncode, stderr=errors)


@contextmanager
def scratch_folder(prefix: str) -> Iterator[Scratch]:
    # The handler only notes a signal. An exception from it could come while a program is being started, which nobody
    # would then end, or halfway through the folder's removal.
    with catching() as signals, tempfile.TemporaryDirectory(prefix=prefix) as path:
        yield Scratch(Path(path), signals)
    _exit_if_signalled(signals)


def _stderr_once_ended(process: subprocess.Popen[str], timeout: float) -> str | None:
    """Wait for a program, and for its children, which share its stderr. Returns None if any of them still runs."""
    try:
        return process.communicate(timeout=timeout)[1]
    except subprocess.TimeoutExpired:
        return None


def _exit_if_signalled(signals: Signals) -> None:
    if signals.first:
        sys.exit(128 + signals.first)
