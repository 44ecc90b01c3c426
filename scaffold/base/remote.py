"""Files at an fsspec URL, and a local view of them that fetches each file when it is first needed.

An object store has no rename, link or lock, but a file appears there whole or not at all. `Remote.put` gives other
file systems that property too.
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
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

from scaffold.base.secrecy import masked, masked_by_form
from scaffold.errors import Failure, Mistake, missing_extra, one_line
from scaffold.files import replacing

T = TypeVar("T")
EXTRA_BY_PROTOCOL = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
PART_BYTES = 2**24  # what an upload holds in memory at a time
MOST_PARTS = 9000  # S3 allows 10,000, so a file of more than 150 GB gets larger parts.
PARALLEL_REQUESTS = 8
for _client in ("botocore", "aiobotocore"):  # They say where they have found each setting, which a run would print.
    logging.getLogger(_client).setLevel(logging.WARNING)


class StoreError(Mistake):
    """A store could not be reached, or has refused a request."""


def is_url(address: object) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.:-]+:/", str(address)))  # With one slash, it has been through `Path`.


def local_path(text: object, what: str) -> Path:
    if is_url(text):
        raise Mistake(f"{what} must be a local path, not a URL. To keep a run in a store too, use mirror=URL.")
    return Path(str(text))


def in_parallel(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    with ThreadPoolExecutor(PARALLEL_REQUESTS, "store") as pool:
        return list(pool.map(function, items))


class Remote:
    """The files under a URL or a path, by their names within it. Make it in the process that uses it."""

    def __init__(self, url: str) -> None:
        import fsspec  # Most launches need no store.

        self.url = url.rstrip("/")
        if masked_by_form(url) != url:
            raise Mistake(f"{masked_by_form(url)} holds a credential. Give that in the store's own environment.")
        if is_url(url) and "://" not in url:
            raise Mistake(f"{url} needs two slashes after its colon.")
        try:
            self._fs, root = fsspec.url_to_fs(self.url)
        except Exception as error:
            extra = EXTRA_BY_PROTOCOL.get(url.partition("://")[0]) if isinstance(error, ImportError) else None
            raise Mistake(missing_extra(url, extra) if extra else f"Cannot open {url}: {one_line(error)}") from error
        self._root = root.rstrip("/")
        self._has_folders = not self._fs.async_impl  # The clients of object stores are asynchronous.
        self.local_folder = Path(root).resolve() if getattr(self._fs, "local_file", False) else None

    def sizes(self) -> dict[str, int]:
        """Of all files. If the URL is itself one, its name is the empty one."""
        with self._errors_named("list"), suppress(FileNotFoundError):
            self._fs.invalidate_cache()
            found = self._fs.find(self._root, detail=True)
            names = {path[len(self._root) + 1 :]: info for path, info in found.items() if not path.endswith("/")}
            return {name: info["size"] for name, info in names.items() if ".." not in name.split("/")}
        return {}

    def read(self, name: str) -> bytes | None:
        with self._errors_named("read"), suppress(FileNotFoundError):
            return self._fs.cat_file(self._path(name))
        return None

    def get(self, name: str, path: Path) -> None:
        """Download a file, if it is still there."""
        with self._errors_named("fetch from"), suppress(FileNotFoundError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                self._fs.get_file(self._path(name), str(temporary))

    def put(self, name: str, source: BinaryIO) -> None:
        size = source.seek(0, os.SEEK_END)
        source.seek(0)
        folder, _, file_name = self._path(name).rpartition("/")
        target = f"{folder}/.{file_name}.{secrets.token_hex(4)}.tmp" if self._has_folders else self._path(name)
        with self._errors_named("write to"):
            if self._has_folders:  # On S3 this would make a bucket whose name is mistyped.
                self._fs.makedirs(folder, exist_ok=True)
            part_bytes = PART_BYTES * max(math.ceil(size / MOST_PARTS / PART_BYTES), 1)
            with self._fs.open(target, "wb", block_size=part_bytes) as file:
                shutil.copyfileobj(source, file, 2**20)
            if self._has_folders:
                self._fs.mv(target, self._path(name))

    def delete(self, name: str) -> None:
        with self._errors_named("delete from"), suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))
        while self._has_folders and (name := name.rpartition("/")[0]):
            with suppress(OSError):  # It is not empty.
                self._fs.rmdir(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    @contextmanager
    def _errors_named(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each store's client has errors of its own.
            raise StoreError(f"Cannot {action} {self.url}: {masked(one_line(error)) or repr(error)}") from error


class View:
    """A scratch folder that stands for a `Remote` within a `with` block. Messages name the URL in its place."""

    def __init__(self, remote: Remote, path: Path) -> None:
        self.remote = remote
        self.path = path
        self.sizes = remote.sizes()

    def __enter__(self) -> Self:
        _views.append(self)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        _views.remove(self)
        if isinstance(error, Mistake | Failure):
            error.args = (str(error).replace(str(self.path), self.remote.url),)

    def size_of(self, folder: Path) -> int:
        prefix = "".join(f"{part}/" for part in folder.relative_to(self.path).parts)
        return sum(size for name, size in self.sizes.items() if name.startswith(prefix))

    def fetch(self, names: Iterable[str]) -> None:
        missing = [name for name in names if name in self.sizes and not (self.path / name).exists()]
        in_parallel(lambda name: self.remote.get(name, self.path / name), missing)


_views: list[View] = []  # those that are open


def view_of(path: Path) -> View | None:
    return next((view for view in _views if path.is_relative_to(view.path)), None)


def fetched(path: Path) -> Path:
    """The same path, once the file is there, if it lies in a view."""
    if view := view_of(path):
        view.fetch([path.relative_to(view.path).as_posix()])
    return path


def address_of(path: Path) -> str:
    """A path as the user knows it."""
    view = view_of(path)
    return "/".join([view.remote.url, *path.relative_to(view.path).parts]) if view else str(path)
