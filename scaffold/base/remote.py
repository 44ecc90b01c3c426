"""Reads and writes the files at an fsspec URL, and downloads them into a local folder.

An object store has no rename, link or lock, but a file appears there either complete or not at all. `Remote.put` gives
other file systems that property too.
"""

import logging
import math
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

from scaffold.base.secrecy import masked, masked_by_format
from scaffold.errors import Failure, Mistake, missing_extra, one_line
from scaffold.files import replacing

T = TypeVar("T")
EXTRA_BY_PROTOCOL = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
PART_BYTES = 2**24  # An upload holds this much in memory at a time.
MAX_PARTS = 9000  # S3 allows 10,000 parts, so a file of more than 150 GB gets larger ones.
PARALLEL_REQUESTS = 8

# These clients log where they found each setting, which would clutter a run's output.
logging.getLogger("botocore").setLevel(logging.WARNING)
logging.getLogger("aiobotocore").setLevel(logging.WARNING)


class StoreError(Mistake):
    """A store could not be reached, or it rejected a request."""


def is_url(address: object) -> bool:
    """Return whether an address is a URL. One slash after the colon is enough, because `Path` drops the second."""
    return bool(re.match(r"[A-Za-z][\w+.:-]+:/", str(address)))


def local_path(text: object, what: str) -> Path:
    """Return `text` as a path. If it is a URL, raise a Mistake that names `what`, the key or flag that gave it."""
    if is_url(text):
        raise Mistake(f"{what} must be a local path, not a URL. To keep a run in a store too, use mirror=URL.")
    return Path(str(text))


def in_parallel(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Call `function` on each item in a pool of threads, and return the results in order."""
    with ThreadPoolExecutor(PARALLEL_REQUESTS, "store") as pool:
        return list(pool.map(function, items))


class Remote:
    """Gives access to the files under a URL or path, by their relative names. Create it in the process that uses it."""

    def __init__(self, url: str) -> None:
        import fsspec  # Imported late, because most launches need no store.

        self.url = url.rstrip("/")
        if masked_by_format(url) != url:
            raise Mistake(f"{masked_by_format(url)} holds a credential. Set it in the store's environment variables.")
        if is_url(url) and "://" not in url:
            raise Mistake(f"{url} needs two slashes after its colon.")
        try:
            self._fs, root = fsspec.url_to_fs(self.url)
        except Exception as error:
            protocol = url.partition("://")[0]
            if isinstance(error, ImportError) and protocol in EXTRA_BY_PROTOCOL:
                raise Mistake(missing_extra(url, EXTRA_BY_PROTOCOL[protocol])) from error
            raise Mistake(f"Cannot open {url}: {one_line(error)}") from error
        self._root = root.rstrip("/")
        self._has_folders = not self._fs.async_impl  # Object stores, which have no folders, have asynchronous clients.
        self.local_folder: Path | None = None  # set only if the URL leads to this machine's disk
        if getattr(self._fs, "local_file", False):
            self.local_folder = Path(root).resolve()

    def sizes(self) -> dict[str, int]:
        """Return the size of every file, by name. If the URL is itself a file, its name is the empty string."""
        with self._naming_errors("list"):
            try:
                self._fs.invalidate_cache()
                listing = self._fs.find(self._root, detail=True)
            except FileNotFoundError:
                return {}
            sizes = {}
            for path, info in listing.items():
                name = path[len(self._root) + 1 :]
                is_folder = path.endswith("/")
                if not is_folder and ".." not in name.split("/"):
                    sizes[name] = info["size"]
            return sizes

    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None if there is no such file."""
        with self._naming_errors("read"):
            try:
                return self._fs.cat_file(self._path(name))
            except FileNotFoundError:
                return None

    def get(self, name: str, path: Path) -> None:
        """Download a file to `path`. Do nothing if the file no longer exists."""
        with self._naming_errors("fetch from"), suppress(FileNotFoundError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                self._fs.get_file(self._path(name), str(temporary))

    def put(self, name: str, source: BinaryIO) -> None:
        """Upload an open file, so that a reader never sees only a part of it."""
        target = self._path(name)
        if not self._has_folders:  # On S3, `makedirs` would create a bucket whose name was mistyped.
            self._write(target, source)
            return
        folder, _, file_name = target.rpartition("/")
        temporary = f"{folder}/.{file_name}.{secrets.token_hex(4)}.tmp"
        with self._naming_errors("write to"):
            self._fs.makedirs(folder, exist_ok=True)
        self._write(temporary, source)
        with self._naming_errors("write to"):
            self._fs.mv(temporary, target)

    def delete(self, name: str) -> None:
        """Delete a file if it exists, and the folders that this leaves empty."""
        with self._naming_errors("delete from"), suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))
        folder = name.rpartition("/")[0]
        while self._has_folders and folder:
            with suppress(OSError):  # The folder is not empty.
                self._fs.rmdir(self._path(folder))
            folder = folder.rpartition("/")[0]

    def _write(self, target: str, source: BinaryIO) -> None:
        size = source.seek(0, os.SEEK_END)
        source.seek(0)
        multiple = max(math.ceil(size / MAX_PARTS / PART_BYTES), 1)
        with self._naming_errors("write to"), self._fs.open(target, "wb", block_size=multiple * PART_BYTES) as file:
            shutil.copyfileobj(source, file, 2**20)

    def _path(self, name: str) -> str:
        if not name:
            return self._root
        return f"{self._root}/{name}"

    @contextmanager
    def _naming_errors(self, action: str) -> Iterator[None]:
        """Turn any error in the block into a StoreError that names the action and the URL."""
        try:
            yield
        except Exception as error:  # Each store's client has its own error classes.
            cause = masked(one_line(error)) or repr(error)
            raise StoreError(f"Cannot {action} {self.url}: {cause}") from error


class Download:
    """Copies chosen files of a URL into the scratch folder `path`. Only `fetch` downloads anything.

    Inside a `with` block, an error message that names the scratch folder is rewritten to name the URL. The object
    keeps no connection, so it can be pickled and sent to other ranks.
    """

    def __init__(self, remote: Remote, path: Path) -> None:
        self.url = remote.url
        self.path = path
        self.sizes = remote.sizes()  # of every file at the URL, by name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Mistake | Failure):
            message = str(error).replace(str(self.path), self.url)
            error.args = (message,)

    def fetch(self, names: Iterable[str]) -> None:
        """Download the named files. Skip those that the URL does not have, and those that are already here."""
        listed = self.sizes.keys() & set(names)
        missing = [name for name in sorted(listed) if not (self.path / name).exists()]
        if missing:
            remote = Remote(self.url)
            in_parallel(lambda name: remote.get(name, self.path / name), missing)

    def size_of(self, folder: Path) -> int:
        """Return the bytes that the URL holds in a folder, whether or not they have been downloaded."""
        prefix = "".join(f"{part}/" for part in folder.relative_to(self.path).parts)
        return sum(size for name, size in self.sizes.items() if name.startswith(prefix))


@dataclass(frozen=True)
class Location:
    """Pairs a local path with the download that it is a part of, if the user named it by a URL."""

    path: Path
    download: Download | None = field(default=None, compare=False, repr=False)

    @property
    def address(self) -> str:
        """Return the name that the user knows: the URL if there is one, and otherwise the path."""
        if self.download is None:
            return str(self.path)
        parts = self.path.relative_to(self.download.path).parts
        return "/".join([self.download.url, *parts])

    def fetch(self, *paths: Path) -> None:
        """Download the files that belong at these local paths, if the URL has them. Without a URL, do nothing."""
        if self.download is None:
            return
        names = []
        for path in paths:
            if path.is_relative_to(self.download.path):
                parts = path.relative_to(self.download.path).parts
                names.append("/".join(parts))  # If the URL is itself a file, the name is empty.
        self.download.fetch(names)
