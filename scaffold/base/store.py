"""Makes the requests of a `Remote` through fsspec. It runs in the helper process of `client.py`.

An object store has no rename, link or lock, but a file appears there either complete or not at all. `put` gives other
file systems that property too.
"""

import base64
import hashlib
import io
import logging
import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from scaffold.base.client import report_progress
from scaffold.files import is_safe_name, is_temporary, replacing, temporary_name

PART_BYTES = 2**23  # An upload holds this much in memory at a time, and reports its progress after each part.
MAX_PARTS = 9000  # S3 allows 10,000 parts, so a file of more than 75 GB gets larger ones.
DOWNLOAD_PAUSES = (0.2, 1, 3)  # seconds before each further attempt. s3fs does not repeat a range that breaks off.

# These clients log where they found each setting, which would clutter a run's output.
logging.getLogger("botocore").setLevel(logging.WARNING)
logging.getLogger("aiobotocore").setLevel(logging.WARNING)


class Store:
    """Holds the file system of a URL."""

    def __init__(self, url: str) -> None:
        import fsspec

        self._fs, root = fsspec.url_to_fs(url)
        self._root = root.rstrip("/")
        self._has_folders = not self._fs.async_impl  # Object stores, which have no folders, have asynchronous clients.
        self._is_web = url.startswith(("http://", "https://"))

    def sizes(self) -> dict[str, int]:
        """List the files, except temporary ones and those whose names would lead out of a folder."""
        listed = self._list().items()
        return {name: size for name, size in listed if not name or (is_safe_name(name) and not is_temporary(name))}

    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None."""
        try:
            return self._fs.cat_file(self._path(name))
        except FileNotFoundError:
            return None

    def get(self, name: str, path: Path) -> None:
        """Download a file, in several attempts if need be."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError), replacing(path) as temporary:
            for seconds in DOWNLOAD_PAUSES:
                try:
                    self._fs.get_file(self._path(name), str(temporary))
                    return
                except (FileNotFoundError, PermissionError):
                    raise
                except Exception:
                    time.sleep(seconds)
            self._fs.get_file(self._path(name), str(temporary))

    def put(self, name: str, source: Path | bytes) -> None:
        """Upload a file, or these bytes."""
        target = self._path(name)
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            if not self._has_folders:  # On S3, `makedirs` would create a bucket whose name was mistyped.
                self._write(target, file)
                return
            folder, _, file_name = target.rpartition("/")
            temporary = f"{folder}/{temporary_name(file_name)}"
            self._fs.makedirs(folder, exist_ok=True)
            try:
                self._write(temporary, file)
                self._fs.mv(temporary, target)
            except Exception:
                with suppress(Exception):
                    self._fs.rm_file(temporary)
                raise

    def delete(self, name: str) -> None:
        """Delete a file if it exists, and the folders that this leaves empty."""
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))
        folder = name.rpartition("/")[0]
        while self._has_folders and folder:
            with suppress(OSError):  # The folder is not empty.
                self._fs.rmdir(self._path(folder))
            folder = folder.rpartition("/")[0]

    def discard_unfinished(self, except_in: tuple[str, ...]) -> None:
        """Delete temporary files, and abort multipart uploads, which S3 would keep and bill without listing them."""
        if self._has_folders:
            for name in self._list():
                if is_temporary(name) and is_safe_name(name) and not name.startswith(except_in):
                    self.delete(name)
        elif hasattr(self._fs, "call_s3"):
            bucket, prefix, _ = self._fs.split_path(self._root)
            listing = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/")
            for upload in listing.get("Uploads", []):
                key = upload["Key"]
                if key.startswith(f"{prefix}/") and not key.removeprefix(f"{prefix}/").startswith(except_in):
                    self._fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])

    def _list(self) -> dict[str, int]:
        self._fs.invalidate_cache()
        try:
            if self._is_web:  # `find` would download the whole file, to look for links in it.
                info = self._fs.info(self._root)
                if info.get("mimetype") != "text/html":
                    return {"": info["size"] or 0}
            listing = self._fs.find(self._root, detail=True)
        except FileNotFoundError:
            return {}
        except OSError:  # Published weights often come with the right to read them, and no other.
            with suppress(OSError):
                info = self._fs.info(self._root)
                if info["type"] == "file":
                    return {"": info["size"]}
            raise
        files = {path: info for path, info in listing.items() if not path.endswith("/")}
        return {path[len(self._root) + 1 :]: info["size"] or 0 for path, info in files.items()}

    def _write(self, target: str, source: BinaryIO) -> None:
        size = source.seek(0, os.SEEK_END)
        source.seek(0)
        part_bytes = max(math.ceil(size / MAX_PARTS / PART_BYTES), 1) * PART_BYTES
        if size < part_bytes and hasattr(self._fs, "call_s3"):
            # Without the checksum, SeaweedFS stores an empty file if we are killed between the headers and the body.
            content = source.read()
            checksum = hashlib.md5(content, usedforsecurity=False).digest()
            self._fs.pipe_file(target, content, ContentMD5=base64.b64encode(checksum).decode())
            return
        file = self._fs.open(target, "wb", block_size=part_bytes)
        try:
            while part := source.read(part_bytes):
                file.write(part)
                if len(part) == part_bytes:
                    report_progress()
            file.close()
        except Exception:
            self._abandon(file)
            raise

    def _abandon(self, file: Any) -> None:
        """Closing a file of an object store, or collecting it as garbage, would store the part that it has."""
        with suppress(Exception):
            if self._has_folders:
                file.close()
            else:
                file.closed = True
                file.discard()

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root
