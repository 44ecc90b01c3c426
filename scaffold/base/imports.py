"""This Python process: importing quickly, telling the user's modules from installed ones, and notebooks."""

import gc
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager

STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_installed(file: str) -> bool:
    return "-packages" in file or file.startswith(STANDARD_LIBRARY)


@contextmanager
def gc_paused(objects_stay: bool = True) -> Iterator[None]:
    """Collect no garbage within the block. Going through torch's objects again and again costs its import a second.

    With `objects_stay`, garbage that is there at its end may stay for long, so that is not for code that runs often.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if objects_stay:
            gc.freeze()
            gc.unfreeze()  # Together, these make every object old without looking at it.
        if was_enabled:
            gc.enable()


def in_notebook() -> bool:
    """Whether this process is a notebook's kernel, or a fork of one."""
    return type(sys.stdout).__module__.startswith("ipykernel")


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
