"""Write, link and lock files in ways that a crash cannot leave half done."""

import errno
import json
import os
import re
import secrets
import struct
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

StrPath = str | os.PathLike[str]

_LOCKS_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)  # Some mounts have no locks, and give these errors.
_TEMPORARY = re.compile(r"\..*\.[0-9a-f]{8}\.tmp")
_lock_files: "weakref.WeakSet[Any]" = weakref.WeakSet()  # A forked child closes these, so that it holds no lock.


def temporary_name(name: str) -> str:
    """Return a new name under which to write a file before it is renamed to `name`."""
    return f".{name}.{secrets.token_hex(4)}.tmp"


def is_temporary(name: str) -> bool:
    """Return whether the last part of a path was made by `temporary_name`."""
    return bool(_TEMPORARY.fullmatch(name.rpartition("/")[2]))


def is_safe_name(name: str) -> bool:
    """Return whether a relative name from a store or a manifest stays within the folder that it is joined to."""
    return {"", ".", ".."}.isdisjoint(re.split(r"[/\\]", name)) and not Path(name).anchor


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, that file atomically replaces `path`."""
    temporary = path.with_name(temporary_name(path.name))
    try:
        yield temporary
        _rename(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def symlink(src: StrPath, dst: StrPath, overwrite: bool = True) -> None:
    """Make `dst` a symbolic link to `src`.

    An existing `dst` is replaced, atomically except on Windows. With `overwrite=False`, it raises FileExistsError.
    """
    link = Path(dst)
    if not overwrite:
        link.symlink_to(src)
        return
    with replacing(link) as temporary:
        temporary.symlink_to(src)


def write_text(path: Path, text: str) -> None:
    """Replace a file's contents atomically, and wait until the new bytes are on the disk."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="surrogateescape", newline="")
        sync(temporary)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, are on the disk."""
    flags = os.O_RDWR
    if path.is_dir():
        if sys.platform == "win32":  # Windows cannot open a folder.
            return
        flags = os.O_RDONLY
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def strict_json(value: Any, indent: int | None = None) -> str:
    """Return `value` as JSON that every parser accepts. NaN and the infinities become null."""
    with_nan = json.dumps(value, default=str)
    without_nan = json.loads(with_nan, parse_constant=lambda _: None)
    return json.dumps(without_nan, indent=indent)


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Hold an exclusive lock on `path`. If another process holds it, raise BlockingIOError, or wait if `wait` is set.

    The lock ends with this process, and forked children do not inherit it. It belongs to the open file, because a
    POSIX lock would be lost as soon as the process closed any other handle of the same file. On a mount that does not
    support locks, the block runs without one.
    """
    with path.open("ab", buffering=0) as file:
        try:
            _lock(file.fileno(), wait)
        except OSError as error:
            if error.errno not in _LOCKS_UNSUPPORTED:
                raise BlockingIOError(f"{path} is locked") from error
        _lock_files.add(file)
        yield


def is_locked(path: Path) -> bool:
    """Return whether any process holds the lock that `locked` takes on `path`."""
    try:
        file = path.open("rb", buffering=0)
    except OSError:
        return False
    with file:
        try:
            if sys.platform == "win32":
                file.read(1)
            else:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:  # Any other error means that the mount has no locks.
            return isinstance(error, BlockingIOError | PermissionError)
    return False


def _rename(source: Path, target: Path) -> None:
    """Rename `source` over `target`, with the retries that Windows needs.

    Windows raises PermissionError if the target is a link to a folder, or while a reader has the target open.
    """
    for seconds in (0, 0.01, 0.1, 1, 3):
        try:
            source.replace(target)
            return
        except PermissionError:
            if target.is_symlink():
                target.unlink()
            time.sleep(seconds)
    source.replace(target)


def _lock(descriptor: int, wait: bool) -> None:
    if sys.platform == "win32":
        import msvcrt

        mode = msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK
        msvcrt.locking(descriptor, mode, 1)
        return

    import fcntl

    if sys.platform == "linux":
        # `is_locked` tests with lockf. That sees an flock on macOS but not on Linux, where it sees an OFD lock.
        command = fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK
        whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        fcntl.fcntl(descriptor, command, whole_file)
    elif wait:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _close_lock_files() -> None:
    for file in _lock_files:
        file.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_lock_files)
