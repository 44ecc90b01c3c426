"""train.py, with a store at lab://PATH that is a folder, and that misbehaves as the environment asks.

DELAY is the seconds that each request takes. Requests fail while the file `outage` exists. Each file that arrives is
listed in `arrived`, and the process is killed once KILL_AT matches such a name. A process that
forks after it has opened the store leaves the file `client_was_forked`.
"""

import functools
import os
import re
import runpy
import signal
import time
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem


def request(method):
    @functools.wraps(method)
    def call(*args, **kwargs):
        time.sleep(float(os.environ.get("DELAY", 0)))
        if Path("outage").exists():
            raise ConnectionError("the store is down")
        return method(*args, **kwargs)

    return call


class LabStore(LocalFileSystem):
    protocol = "lab"
    find, _open, get_file, rm_file = (
        request(getattr(LocalFileSystem, name)) for name in ("find", "_open", "get_file", "rm_file")
    )

    def __init__(self):
        super().__init__()
        os.register_at_fork(before=Path("client_was_forked").touch)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("lab://"))

    def mv(self, source, target):
        super().mv(source, target)
        with Path("arrived").open("a") as file:
            print(target, file=file)
        if re.search(os.environ.get("KILL_AT", "$."), target):
            os.killpg(0, signal.SIGKILL)


fsspec.register_implementation("lab", LabStore, clobber=True)
runpy.run_module("train", run_name="__main__")
