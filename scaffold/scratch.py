"""A temporary folder that is removed also after a stop signal, and the programs that write into it."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from scaffold.signals import Signals, catching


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
            while errors is None:
                if self.signals.first:
                    process.kill()
                # The program's children share its stderr, so reading that to its end waits for them too.
                with suppress(subprocess.TimeoutExpired):
                    _, errors = process.communicate(timeout=0.1)
        _exit_if_signalled(self.signals)
        return subprocess.CompletedProcess(command, process.returncode, stderr=errors)


@contextmanager
def scratch_folder(prefix: str) -> Iterator[Scratch]:
    """A new temporary folder, for the length of the block."""
    # The handler only notes a signal. An exception from it could come while a program is being started, which nobody
    # would then end, or halfway through the folder's removal.
    with catching() as signals, tempfile.TemporaryDirectory(prefix=prefix) as path:
        yield Scratch(Path(path), signals)
    _exit_if_signalled(signals)


def _exit_if_signalled(signals: Signals) -> None:
    if signals.first:
        sys.exit(128 + signals.first)
