"""Run programs in a temporary folder that is removed afterwards, even if the command gets a stop signal."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scaffold.base.signals import Signals, catch_stop_signals

# A killed program's children get this long to exit. A process that the user's code has started may never exit.
GRACE_SECONDS = 5.0


@dataclass
class Scratch:
    """Use `run` to start each program that writes into `path`, so that none still runs when the folder is removed."""

    path: Path
    signals: Signals

    def new_folder(self) -> Path:
        """Return an empty folder within the scratch folder."""
        return Path(tempfile.mkdtemp(dir=self.path))

    def run(
        self,
        command: Sequence[str],
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        should_stop: Callable[[], bool] = lambda: False,
        is_interactive: bool = False,
    ) -> subprocess.CompletedProcess[str]:
        """Run a program until it exits, and capture its stderr. On a stop signal, kill it and raise SystemExit.

        `should_stop` is called several times a second, and has the program killed by returning True.
        An interactive program gets this process's terminal, and nothing is captured.
        """
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            command, cwd=cwd, env=env, errors="replace", **({} if is_interactive else streams)
        ) as process:
            stderr = None
            while stderr is None and not self.signals.first and not should_stop():
                stderr = _wait_for_stderr(process, timeout=0.1)
            if stderr is None:
                process.kill()
                _wait_for_stderr(process, timeout=GRACE_SECONDS)
        _exit_if_signalled(self.signals)
        return subprocess.CompletedProcess(command, process.returncode, stderr=stderr or "")


@contextmanager
def scratch_folder(prefix: str) -> Iterator[Scratch]:
    """Yield a temporary folder, and remove it after the block. If a stop signal came, then raise SystemExit."""
    # The signal handler only records the signal. If it raised, the exception could come while a program is being
    # started, so that nobody would kill that program, or halfway through the removal of the folder.
    with catch_stop_signals() as signals, tempfile.TemporaryDirectory(prefix=prefix) as path:
        yield Scratch(Path(path), signals)
    _exit_if_signalled(signals)


def _wait_for_stderr(process: subprocess.Popen[str], timeout: float) -> str | None:
    """Return a program's stderr once the program and its children, which share it, have exited. On timeout, None."""
    try:
        _, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        return None
    return stderr or ""


def _exit_if_signalled(signals: Signals) -> None:
    if signals.first:
        sys.exit(128 + signals.first)
