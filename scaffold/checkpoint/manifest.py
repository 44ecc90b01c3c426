"""`checkpoint.json`, which gives a checkpoint's format and the checksum of each file. It needs no torch."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from scaffold.errors import Mistake
from scaffold.files import strict_json, write_text
from scaffold.formats import FORMAT, check_format, read_record

MANIFEST = "checkpoint.json"


class Damaged(Mistake):
    """A checkpoint's files are not the ones that were written."""


def checksum(path: Path) -> str:
    """The SHA-256 of a file. `torch.load` itself accepts tensor data with a flipped bit."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_manifest(folder: Path, checksums: dict[str, str]) -> None:
    """Record the checksums of a checkpoint's files, by their paths within it."""
    write_text(folder / MANIFEST, strict_json({"format": FORMAT, "sha256": checksums}, indent=1) + "\n")


def read_checksums(folder: Path) -> dict[str, str]:
    """What `write_manifest` recorded. Raises `Damaged` if that cannot be read."""
    try:
        manifest = read_record(folder / MANIFEST)
    except Mistake as error:
        raise Damaged(str(error)) from error
    check_format(manifest, folder)
    checksums = manifest.get("sha256")
    if manifest.get("format") != FORMAT or not isinstance(checksums, dict) or "training.pt" not in checksums:
        raise Damaged(f"{folder} is damaged: {MANIFEST} is missing or incomplete.")
    return checksums


def check_files(folder: Path, select: Callable[[list[str]], list[str]] = list) -> None:
    """Raise `Damaged` unless each file of a checkpoint, or each that `select` picks, matches its checksum."""
    checksums = read_checksums(folder)
    for name in select(sorted(checksums)):
        if not (folder / name).is_file():
            raise Damaged(f"{folder} is damaged: {name} is missing.")
        if checksum(folder / name) != checksums[name]:
            raise Damaged(f"{folder} is damaged: {name} does not match its checksum.")
