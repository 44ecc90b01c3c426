"""Reads and writes the files at an fsspec URL, and downloads them into a local folder."""

import io
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

from scaffold.base.client import Client, ClientError
from scaffold.base.secrecy import masked, masked_by_format
from scaffold.base.store import Store
from scaffold.errors import Failure, Mistake, missing_extra, one_line

T = TypeVar("T")
EXTRA_BY_PROTOCOL = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
PARALLEL_REQUESTS = 8
NO_CLIENT = ("file", "local", "memory")  # These protocols need no helper process.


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
    """Call `function` on each item in several threads, and return the results in order. An error ends it early."""
    pending = list(enumerate(items))[::-1]
    results: dict[int, T] = {}
    errors: list[Exception] = []

    def work() -> None:
        while not errors:
            try:
                index, item = pending.pop()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except Exception as error:
                errors.append(error)

    # A ThreadPoolExecutor would go through all the items after an error or a Ctrl-C.
    threads = [threading.Thread(target=work, daemon=True) for _ in pending[:PARALLEL_REQUESTS]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in sorted(results)]


class Remote:
    """Gives access to the files under a URL or path, by their relative names. `store.py` describes each request."""

    def __init__(self, url: str) -> None:
        import fsspec  # Imported late, because most launches need no store.

        self.url = url.rstrip("/")
        if masked_by_format(url) != url:
            raise Mistake(f"{masked_by_format(url)} holds a credential. Set it in the store's environment variables.")
        if is_url(url) and "://" not in url:
            raise Mistake(f"{url} needs two slashes after its colon.")
        protocol = re.split("::|://", url)[0] if is_url(url) else "file"
        try:
            kind = fsspec.get_filesystem_class(protocol)
        except Exception as error:
            if isinstance(error, ImportError) and protocol in EXTRA_BY_PROTOCOL:
                raise Mistake(missing_extra(url, EXTRA_BY_PROTOCOL[protocol])) from error
            raise Mistake(f"Cannot open {url}: {one_line(error)}") from error
        self.local_folder: Path | None = None  # set only if the URL leads to this machine's disk
        if getattr(kind, "local_file", False) and "::" not in url:
            self.local_folder = Path(kind._strip_protocol(self.url)).resolve()
        self._client = Client(partial(Store, self.url), PARALLEL_REQUESTS, is_forked=protocol not in NO_CLIENT)

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self.url,)

    def hurry(self) -> None:
        """Give up on a store that does not answer, because the launch is ending."""
        self._client.hurry()

    def sizes(self) -> dict[str, int]:
        """Return the size of every file, by name. If the URL is itself a file, its name is the empty string."""
        return self._request("list", "sizes")

    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None if there is no such file."""
        return self._request("read", "read", name)

    def get(self, name: str, path: Path) -> None:
        """Download a file to `path`. Do nothing if the file no longer exists."""
        self._request("fetch from", "get", name, path.absolute())

    def put(self, name: str, source: BinaryIO) -> None:
        """Upload an open file. A reader never sees only a part of it, and a failure leaves the stored file alone."""
        is_on_disk = isinstance(source, io.BufferedReader)
        self._request("write to", "put", name, Path(source.name).absolute() if is_on_disk else source.read())

    def delete(self, name: str) -> None:
        """Delete a file if it exists."""
        self._request("delete from", "delete", name)

    def discard_unfinished(self, except_in: tuple[str, ...]) -> None:
        """Delete what killed uploads have left, but not under these prefixes."""
        self._request("delete from", "discard_unfinished", except_in)

    def _request(self, action: str, method: str, *arguments: Any) -> Any:
        try:
            return self._client.call(method, *arguments)
        except ClientError as error:
            raise StoreError(f"Cannot {action} {self.url}: {masked(str(error))}") from error


class Download:
    """Copies chosen files of a URL into the scratch folder `path`. Only `fetch` downloads anything.

    Inside a `with` block, an error message that names the scratch folder is rewritten to name the URL. The object
    can be pickled and sent to other ranks.
    """

    def __init__(self, remote: Remote, path: Path) -> None:
        self.url = remote.url
        self._remote = remote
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
        in_parallel(lambda name: self._remote.get(name, self.path / name), missing)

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
