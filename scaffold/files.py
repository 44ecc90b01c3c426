"""File operations that a crash cannot leave half done."""

import errno
import json
import os
import secrets
import struct
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        yield temporary
        _rename(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def symlink(src: StrPath, dst: StrPath, overwrite: bool = True) -> None:
    """Make `dst` a link to `src`, atomically but on Windows. With `overwrite=False`, anything at `dst` is an error."""
    link = Path(dst)
    if not overwrite:
        link.symlink_to(src)
        return
    with replacing(link) as temporary:
        temporary.symlink_to(src)


def write_text(path: Path, text: str) -> None:
    """Replace a file atomically and durably."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="surrogateescape", newline="")
        sync(temporary)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, are on the disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON that every parser accepts: NaN and the infinities become null."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)


@contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Hold a lock, or raise BlockingIOError. It ends with this process, and forks do not inherit it.

    It belongs to the open file. A POSIX lock would be lost as soon as the process closed any other handle of it.
    """
    with path.open("ab", buffering=0) as file:
        try:
            _lock(file.fileno(), wait)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):  # mounts without locks
                raise BlockingIOError(f"{path} is locked") from error
        _lock_files.add(file)
        yield


def is_locked(path: Path) -> bool:
    """Whether any process holds the lock."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        try:
            if sys.platform == "win32":
                file.read(1)
            else:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
    return False


def _rename(source: Path, target: Path) -> None:
    """Rename over what is there. Windows refuses that for a link to a folder, and while a reader has a file open."""
    for pause in (0, 0.01, 0.1, 1, 3):
        try:
            source.replace(target)
            return
        except PermissionError:
            if target.is_symlink():
                target.unlink()
            time.sleep(pause)
    source.replace(target)


def _lock(descriptor: int, wait: bool) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
        return
    import fcntl

    if sys.platform == "linux":  # Unlike flock, this kind is seen by `lockf`, as flock is on macOS.
        whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, whole_file)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _close_lock_files() -> None:
    for file in _lock_files:
        file.close()


_lock_files: "weakref.WeakSet[Any]" = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_lock_files)
