"""Record the code that a launch runs, so that it can be compared with another launch's, and run again.

A `code/` folder holds these files:

    sources.zip     the source files that `sources.py` has chosen. They are enough to run the code again.
    hashes.json     the hash of each of them
    left_out.json   the files that are too large or seem to hold a secret, each with the reason
    commit.txt      the git commit
    diff.patch      the uncommitted changes to tracked files
    untracked/      the source files that git neither tracks nor ignores
    packages.txt    the version of each installed package
    library.txt     the version of this library, if it is not part of the project
    source.json     the Python version, where the script and the project were, and which files had been imported
"""

import os
import shutil
import sys
import zipfile
import zlib
from pathlib import Path
from typing import Any

from scaffold.base.pinning import Pin, share
from scaffold.base.secrecy import holds_secret
from scaffold.config.resolve import working_folder
from scaffold.env import TEMPLATE, git, head_commit, packages, project_folder, source_folder, without_credentials
from scaffold.errors import Mistake
from scaffold.files import strict_json
from scaffold.folder.checkpoints import link_or_copy
from scaffold.folder.code import ARCHIVE, HASHES, LEFT_OUT, SOURCE, Code, json_in, load_code
from scaffold.records.library import requirement, version_in
from scaffold.records.sources import (
    IS_IGNORED,
    OUTPUT_MARKERS,
    imported_files,
    leave_out_ignored_files,
    pin_imported_modules,
)

SOURCE_SUFFIXES = (".py", ".pyi", ".yaml", ".yml", ".toml", ".cfg", ".sh", ".sbatch", ".c", ".cpp", ".h", ".cu", ".cuh")
LARGEST_FILE = 2**20  # bytes of one file, or of its diff
LARGEST_DIFF = 10 * 2**20  # bytes of the whole diff
SEEMS_SECRET = "seems to hold a secret"
# These options override the user's git config, which could produce a diff that cannot be applied.
DIFF_OPTIONS = ("--binary", "--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/", "-U3")

LeftOut = dict[str, str]  # the reason why each file is not recorded, by the file's name


def snapshot_code(pin: Pin) -> Code:
    """Return the files of a `code/` folder for the running process, except for the archive."""
    code = {}
    if pin.archive is not None:  # The repository may have changed since this pin was taken.
        code = load_code(Path(pin.archive).parent)
    if SOURCE not in code:
        code = _snapshot_of_repository(pin)
    if pin_imported_modules(pin):
        pin.archive = None

    source = json_in(code, SOURCE) | {
        "python": sys.version.split()[0],
        "cwd": working_folder(),
        "folder": pin.root,
        "imported": [pin.name_of(path) for path in imported_files()],
    }
    if source_folder() != TEMPLATE:  # The project depends on the library instead of containing it.
        source["library"] = requirement()
        code["library.txt"] = _encode(version_in(requirement()) + "\n")
    versions = [f"{name}=={version}\n" for name, version in packages().items()]
    code["packages.txt"] = _encode("".join(versions))
    code[HASHES] = _as_json(pin.hashes())
    code[SOURCE] = _as_json(source)
    return code


def store_code(code: Code, pin: Pin, folder: Path) -> LeftOut:
    """Write a `code/` folder, replacing whatever it holds, and return the files that are left out of it.

    The Python processes that this one starts from now on import the files from there.
    """
    staging = folder.with_name(f"{folder.name}.tmp")  # The pin's archive may be in the folder that is replaced.
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    if pin.archive is not None and Path(pin.archive).exists():
        link_or_copy(Path(pin.archive), staging / ARCHIVE)  # The jobs of a sweep thus share one file.
    else:
        (staging / ARCHIVE).write_bytes(_archive_of(pin))

    left_out = json_in(code, LEFT_OUT)
    left_out |= {pin.name_of(path): reason for path, reason in pin.left_out.items() if reason != IS_IGNORED}
    if left_out:
        code = code | {LEFT_OUT: _as_json(left_out)}
    for name, content in code.items():
        path = staging / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    shutil.rmtree(folder, ignore_errors=True)
    staging.rename(folder)
    share(pin, str(folder.absolute() / ARCHIVE))
    return left_out


def open_archive(code_folder: Path, root: str) -> Pin:
    """Load the files of a `code/` folder, for a project in `root`."""
    try:
        return Pin.load(str(code_folder.absolute() / ARCHIVE), root)
    except (OSError, zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError) as error:
        raise Mistake(f"{code_folder / ARCHIVE} is missing or damaged: {error}") from error


def check_nothing_needed_is_missing(recorded: Pin, code: Code) -> None:
    """Raise a Mistake if a module that the launch imported was left out of its record, and has changed since."""
    for name in json_in(code, SOURCE).get("imported", []):
        if recorded.path_of(name) in recorded.unavailable:
            raise Mistake(recorded.describe_unavailable(recorded.path_of(name)))


def is_recorded_here(code: Code) -> bool:
    """Return whether a launch was made from this project's folder, and from this working directory."""
    source = json_in(code, SOURCE)
    return source.get("project") == str(project_folder()) and source.get("cwd") == str(working_folder())


def _archive_of(pin: Pin) -> bytes:
    """Return a pin's archive, without the files that must not be recorded."""
    leave_out_ignored_files(pin)
    for path, content in pin.files.items():
        reason = _reason_to_leave_out(Path(path), content)
        if reason:
            pin.left_out.setdefault(path, reason)
    return pin.to_archive()


def _snapshot_of_repository(pin: Pin) -> Code:
    script = pin.start.get("script")
    source: dict[str, Any] = {"project": project_folder(), "script": script and pin.path_of(script)}
    code: Code = {}
    left_out: LeftOut = {}
    commit = None
    root = repository_root(Path(pin.root))
    if root is not None:
        commit = head_commit(root)
        source |= {"root": root, "commit": commit, "remote": _remote_url(root)}
        code["diff.patch"] = _encode(_uncommitted_diff(root, left_out))
        code |= _untracked_files(root, commit, left_out)
    if left_out:
        code[LEFT_OUT] = _as_json(left_out)
    code["commit.txt"] = _encode((commit or "This code is not in a git commit.") + "\n")
    code[SOURCE] = _as_json(source)
    return code


def repository_root(folder: Path) -> Path | None:
    """Return the top folder of the git repository that contains `folder`, or None if there is none."""
    output = git(folder, "rev-parse", "--show-toplevel")
    if not output:
        return None
    return Path(output.rstrip("\n"))


def _remote_url(root: Path) -> str | None:
    output = git(root, "remote", "get-url", "origin")
    if not output:
        return None
    return without_credentials(output.strip())


def _uncommitted_diff(root: Path, left_out: LeftOut) -> str:
    """Return the diff of the tracked files against HEAD. Add the files that it omits to `left_out`."""
    diff = ""
    for name in _git_file_names(root, "diff", "--name-only", "--no-renames", "-z", "HEAD"):
        path = root / name
        size = path.lstat().st_size if os.path.lexists(path) else 0
        # A long file may have a short diff, so it is worth waiting for git, unless the file is huge.
        patch = None
        if size <= LARGEST_DIFF:
            patch = git(root, "diff", *DIFF_OPTIONS, "HEAD", "--", f":(literal){name}")
        room = min(LARGEST_FILE, LARGEST_DIFF - len(diff))
        if patch is None or len(patch) > room:
            left_out[name] = _too_large(size)
        elif _diff_holds_secret(name, patch):
            left_out[name] = SEEMS_SECRET
        else:
            diff += patch
    return diff


def _diff_holds_secret(name: str, patch: str) -> bool:
    # A removed line can stand between a name and its new value, so the diff is also read without those lines.
    kept_lines = [line for line in patch.split("\n") if not line.startswith("-")]
    return holds_secret(name, patch) or holds_secret(name, "\n".join(kept_lines))


def _untracked_files(root: Path, commit: str | None, left_out: LeftOut) -> Code:
    """Return the source files that git does not ignore, and that neither the commit nor the diff holds."""
    arguments = ["ls-files", "-z", "--exclude-standard", "--others"]
    if commit is None:  # Before the first commit there is no diff, so staged files count as well.
        arguments.append("--cached")
    files = {}
    for name in _git_file_names(root, *arguments):
        if not _is_source_file(root, Path(name)):
            continue
        content = _read_source(root / name, name, left_out)
        if content is not None:
            files[f"untracked/{name}"] = content
    return files


def _is_source_file(root: Path, relative_path: Path) -> bool:
    path = root / relative_path
    if path.suffix not in SOURCE_SUFFIXES or path.is_symlink() or not path.is_file():
        return False
    for parent in relative_path.parents[:-1]:  # The last parent is the repository's root.
        for marker in OUTPUT_MARKERS:
            if (root / parent / marker).exists():
                return False
    return True


def _read_source(path: Path, name: str, left_out: LeftOut) -> bytes | None:
    """Return a file's bytes. If it must not be recorded, put the reason in `left_out[name]` and return None."""
    size = path.stat().st_size
    if size > LARGEST_FILE:
        left_out[name] = _too_large(size)
        return None
    content = path.read_bytes()
    reason = _reason_to_leave_out(path, content)
    if reason:
        left_out[name] = reason
        return None
    return content


def _reason_to_leave_out(path: Path, content: bytes) -> str | None:
    if len(content) > LARGEST_FILE:
        return _too_large(len(content))
    if holds_secret(path.name, content.decode(errors="replace")):
        return SEEMS_SECRET
    return None


def _too_large(size: int) -> str:
    """Return the reason to record for a large file. A deleted file has size 0, and its diff was too large."""
    if size == 0:
        return "is deleted, and was too large"
    return f"is too large, at {size:,} bytes"


def _git_file_names(root: Path, *arguments: str) -> list[str]:
    """Run a git command that has the option -z, and return the names that it lists. If git fails, there are none."""
    output = git(root, *arguments) or ""
    return output.split("\0")[:-1]  # Each name ends with a NUL.


def _as_json(value: Any) -> bytes:
    return _encode(strict_json(value, indent=1) + "\n")


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")  # This restores any bytes of git's output that were not UTF-8.
