"""Reads and compares the `code/` folders that `records/code.py` writes."""

import hashlib
import json
import re
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from scaffold.base.pinning import member_name
from scaffold.errors import Mistake, comma_list

ARCHIVE = "sources.zip"  # the source files, as `base/pinning.py` stores them. Releases before 0.4 have none.
HASHES = "hashes.json"  # the hash of each source file, by name
SOURCE = "source.json"
LEFT_OUT = "left_out.json"  # the files that are not recorded, each with the reason
Code = dict[str, bytes]  # the files of a `code/` folder, by name
Hashes = dict[str, str]


def load_code(folder: Path) -> Code:
    """Read the files of a `code/` folder, except for the archive."""
    code = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and name != ARCHIVE:
            code[name] = path.read_bytes()
    return code


def readable_code(folder: Path) -> Code:
    """Return the files of a `code/` folder that are worth showing, with the source files in place of the archive."""
    code = load_code(folder)
    code.pop(SOURCE, None)
    hashes = json_in(code, HASHES)
    if not hashes:
        return code
    del code[HASHES]
    if "diff.patch" in code:
        parts = re.split(rb"(?m)^(?=diff --git )", code["diff.patch"])
        source_files = tuple(f" b/{name}".encode(errors="surrogateescape") for name in hashes)
        code["diff.patch"] = b"".join(part for part in parts if not part.partition(b"\n")[0].endswith(source_files))
    try:
        with zipfile.ZipFile(folder / ARCHIVE) as archive:
            members = set(archive.namelist())
            for name, file_hash in hashes.items():
                code.pop(f"untracked/{name}", None)
                member = member_name(name)
                code[name] = archive.read(member) if member in members else f"not recorded; hash {file_hash}".encode()
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise Mistake(f"{folder / ARCHIVE} is damaged: {error}") from error
    return code


def json_in(code: Code, name: str) -> dict[str, Any]:
    """Return the content of one of the JSON files, or {} if it is missing or damaged."""
    try:
        found = json.loads(code.get(name, b""))
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def hashes_of(code: Code) -> Hashes:
    """Return the hash of each recorded source file. Releases before 0.4 know only those that git did not track."""
    if HASHES in code:
        return json_in(code, HASHES)
    hashes = {}
    for recorded_name, content in code.items():
        folder, _, name = recorded_name.partition("/")
        if folder == "ignored":
            hashes[f"/{name.removesuffix('.sha256')}"] = content.decode(errors="replace").strip()
        elif folder in ("untracked", "outside") and name.endswith(".py"):
            hashes[f"/{name}"] = hashlib.sha256(content).hexdigest()  # The slash says that its folder is not known.
    return hashes


def edited_files(old: Hashes, new: Hashes) -> list[str]:
    """Return the names of the old files that have been changed or deleted.

    A file outside the project has an absolute name, which may differ between machines. So if that name is gone, the
    file is compared with the new ones that have its base name. If there are none, it is just not in use.
    """
    new_by_base_name: dict[str, dict[str, str]] = {}
    for name, file_hash in new.items():
        new_by_base_name.setdefault(PurePosixPath(name).name, {})[name] = file_hash

    edited = []
    for name, file_hash in old.items():
        if name in new or not Path(name).anchor:
            if new.get(name) != file_hash:
                edited.append(name)
            continue
        namesakes = new_by_base_name.get(PurePosixPath(name).name, {})
        if file_hash not in namesakes.values():
            edited += [other for other in namesakes if other not in old and _may_be_same_module(name, other)]
    return sorted(set(edited))


def edited_files_in_use(old: Code, new: Hashes) -> list[str]:
    """Return those of `edited_files` that the recorded launch had imported when it began."""
    hashes = hashes_of(old)
    imported = json_in(old, SOURCE).get("imported", hashes)
    return edited_files({name: hashes[name] for name in imported if name in hashes}, new)


def changed_files(old: Code, new: Code) -> list[str]:
    """Return the edited source files or, if there are none, the records of the repository that differ."""
    return edited_files(hashes_of(old), hashes_of(new)) or changed_git_records(old, new)


def describe_drift(old: Code, new: Code) -> list[str]:
    """Return one line for the changed code files and one for the changed packages, each only if there are any."""
    files = changed_files(old, new)
    packages = package_changes(old, new)
    lines = []
    if files:
        lines.append(f"code: {comma_list(files)}")
    if packages:
        lines.append(f"packages: {comma_list(packages)}")
    return lines


def git_records(code: Code) -> Code:
    """Return the records of the repository. They also cover the files that are not source code."""
    records = {}
    for name, content in code.items():
        if name in ("commit.txt", "diff.patch", "library.txt") or name.startswith("untracked/"):
            records[name] = content
    return records


def changed_git_records(old: Code, new: Code) -> list[str]:
    """Return the names of the records of the repository that differ."""
    return [name for name in sorted(git_records(old | new)) if old.get(name) != new.get(name)]


def package_changes(old: Code, new: Code) -> list[str]:
    """Return a line such as "torch 2.8.0 -> 2.9.0" for each package whose version differs."""
    if ("packages.txt" in old) != ("packages.txt" in new):
        return ["unknown, since packages.txt is missing"]
    old_versions = _package_versions(old)
    new_versions = _package_versions(new)
    lines = []
    for name in sorted(old_versions | new_versions):
        before = old_versions.get(name, "absent")
        after = new_versions.get(name, "absent")
        if before != after:
            lines.append(f"{name} {before} -> {after}")
    return lines


def _may_be_same_module(name: str, other: str) -> bool:
    """Compare two files with one base name. Each package has an `__init__.py`, so there the folder's name decides."""
    first, second = PurePosixPath(name), PurePosixPath(other)
    return first.name != "__init__.py" or first.parent.name == second.parent.name


def _package_versions(code: Code) -> dict[str, str]:
    text = code.get("packages.txt", b"").decode(errors="replace")
    versions = {}
    for line in text.splitlines():
        name, separator, version = line.partition("==")
        if separator:
            versions[name] = version
    return versions
