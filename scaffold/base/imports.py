"""Helpers that concern this Python process: where its packages are installed, garbage collection, and notebooks."""

import functools
import gc
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def is_installed(file: str) -> bool:
    """Return whether a file or folder lies in the standard library, or in a folder where packages are installed."""
    return f"{file}{os.sep}".startswith(_installation_folders(tuple(sys.path)))


@functools.cache
def _installation_folders(search_path: tuple[str, ...]) -> tuple[str, ...]:
    """Return the folders that hold installed code, each with a separator at its end."""
    folders = {Path(site.getusersitepackages())}
    folders.update(map(Path, site.getsitepackages()))
    folders.discard(Path(sys.prefix))  # On Windows, `site` also lists the environment's root.
    for name in ("stdlib", "platstdlib", "purelib", "platlib"):
        folders.add(Path(sysconfig.get_path(name)))

    # `site` does not know the folders that Spack, Nix or `pip install --target` put on the search path.
    script_folder = Path(sys.argv[0]).absolute().parent
    for entry in search_path:
        folder = Path(entry).absolute()
        holds_project = folder == script_folder or Path.cwd().is_relative_to(folder)
        if not holds_project and any(folder.glob("*.dist-info")):
            folders.add(folder)

    folders |= {folder.resolve() for folder in folders}
    return tuple(f"{folder}{os.sep}" for folder in folders)


@contextmanager
def gc_paused(promote: bool = True) -> Iterator[None]:
    """Disable garbage collection within the block. Repeated collections add a second to importing torch.

    With `promote`, all objects then move to the oldest generation, so that the next collections skip them.
    Garbage among them may stay for a long time, so turn that off in code that runs often.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if promote:
            # Together, these calls move every object to the oldest generation without examining it.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def in_notebook() -> bool:
    """Return whether this process is a notebook's kernel, or a fork of one."""
    return type(sys.stdout).__module__.startswith("ipykernel")


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of `owner` for the duration of the block."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
