"""Record the code that a launch runs, so that it can be compared with another launch's and rebuilt.

A `code/` folder holds these files:

    commit.txt      the git commit
    diff.patch      the uncommitted changes to tracked files
    untracked/      the source files that git neither tracks nor ignores
    ignored/        a hash of each imported module in the repository that is recorded in no other way
    outside/        the script and the user's imported modules that are not in the repository
    packages.txt    the version of each installed package
    library.txt     the version of this library, if it is not part of the project
    source.json     the Python version, and where the script, the project and the repository were
    left_out.json   the files that are too large or seem to hold a secret, each with the reason
"""

import hashlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from scaffold.base.imports import is_installed
from scaffold.base.secrecy import holds_secret
from scaffold.config.resolve import working_folder
from scaffold.env import TEMPLATE, git, head_commit, packages, project_folder, source_folder, without_credentials
from scaffold.files import strict_json
from scaffold.folder.folder import LEFT_OUT, Code
from scaffold.records.library import requirement, version_in

SOURCE_SUFFIXES = (".py", ".pyi", ".yaml", ".yml", ".toml", ".cfg", ".sh", ".sbatch", ".c", ".cpp", ".h", ".cu", ".cuh")
LARGEST_FILE = 2**20  # bytes of one file, or of its diff
LARGEST_DIFF = 10 * 2**20  # bytes of the whole diff
SEEMS_SECRET = "seems to hold a secret"
# A folder with one of these files is a run, a sweep or a virtual environment, so nothing in it is source code.
OUTPUT_MARKERS = ("status.json", "sweep.json", "pyvenv.cfg")
# These options override the user's git config, which could produce a diff that cannot be applied.
DIFF_OPTIONS = ("--binary", "--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/", "-U3")

LeftOut = dict[str, str]  # the reason why each file is not recorded, by the file's name


def snapshot_code(import_paths: list[str]) -> Code:
    """Return the files of a `code/` folder for the running process.

    `import_paths` are the folders, beside the project's, from which the user's own modules are imported.
    """
    modules = _imported_modules()
    root = repository_root(source_folder())
    source: dict[str, Any] = {
        "python": sys.version.split()[0],
        "cwd": working_folder(),
        "project": project_folder(),
        "script": modules.get("__main__"),
    }
    code: Code = {}
    left_out: LeftOut = {}

    commit = None
    if root is not None:
        commit = head_commit(root)
        source |= {"root": root, "commit": commit, "remote": _remote_url(root)}
        code["diff.patch"] = _encode(_uncommitted_diff(root, left_out))
        untracked = _untracked_files(root, commit, left_out)
        code |= untracked
        code |= _hashes_of_ignored_modules(modules, root, untracked)
    code |= _modules_outside(modules, root, import_paths, left_out)

    if source_folder() != TEMPLATE:  # The project depends on the library instead of containing it.
        source["library"] = requirement()
        code["library.txt"] = _encode(version_in(requirement()) + "\n")
    if left_out:
        code[LEFT_OUT] = _encode(strict_json(left_out, indent=1) + "\n")
    pins = [f"{name}=={version}\n" for name, version in packages().items()]
    code["packages.txt"] = _encode("".join(pins))
    code["commit.txt"] = _encode((commit or "This code is not in a git commit.") + "\n")
    code["source.json"] = _encode(strict_json(source, indent=1) + "\n")
    return code


def store_code(code: Code, folder: Path) -> None:
    """Write the files into `folder`, replacing whatever it holds."""
    shutil.rmtree(folder, ignore_errors=True)  # A launch that was killed at this point may have left some files.
    for name, content in code.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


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


def _imported_modules() -> dict[str, Path]:
    """Return the file of each imported module, by name, except for the standard library and installed packages."""
    start_folder = working_folder()
    files = {}
    for name, module in list(sys.modules.items()):
        if name == "__mp_main__":  # This is multiprocessing's second name for the script.
            continue
        # Reading `__dict__` avoids a module's own `__getattr__`, which may import more modules.
        attributes = getattr(module, "__dict__", {})
        file = str(attributes.get("__file__"))
        if not file.endswith(".py") or is_installed(file):
            continue
        path = start_folder / file
        if path.is_file():
            files[name] = path
    return files


def _hashes_of_ignored_modules(modules: dict[str, Path], root: Path, untracked: Code) -> Code:
    """Return a hash of each imported module in the repository that is neither tracked by git nor in `untracked`.

    Such files may hold secrets, so their text is not recorded.
    """
    tracked = set(_git_file_names(root, "ls-files", "-z"))
    hashes = {}
    for path in modules.values():
        path = path.resolve()
        if not path.is_relative_to(root):
            continue
        name = path.relative_to(root).as_posix()
        if name in tracked or f"untracked/{name}" in untracked:
            continue
        file_hash = hashlib.sha256(path.read_bytes()).hexdigest()
        hashes[f"ignored/{name}.sha256"] = _encode(file_hash + "\n")
    return hashes


def _modules_outside(modules: dict[str, Path], root: Path | None, import_paths: list[str], left_out: LeftOut) -> Code:
    """Return the script and the user's imported modules that are not in the repository, such as in a --config-dir."""
    user_folders = [*map(Path, import_paths), project_folder()]
    if "__main__" in modules:
        user_folders.append(modules["__main__"].parent)
    files = {}
    for name, path in modules.items():
        if not any(map(path.is_relative_to, user_folders)):
            continue
        if root is not None and path.resolve().is_relative_to(root):
            continue
        content = _read_source(path, str(path), left_out)
        if content is not None:
            files[f"outside/{_importable_path(name, path)}"] = content
    return files


def _importable_path(module_name: str, path: Path) -> str:
    """Return the relative path from which Python would import this module, such as `package/__init__.py`."""
    stem = module_name.replace(".", "/")
    if module_name == "__main__":
        stem = path.stem
    if path.stem == "__init__":
        return f"{stem}/__init__.py"
    return f"{stem}.py"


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
    if holds_secret(path.name, content.decode(errors="replace")):
        left_out[name] = SEEMS_SECRET
        return None
    return content


def _too_large(size: int) -> str:
    """Return the reason to record for a large file. A deleted file has size 0, and its diff was too large."""
    if size == 0:
        return "is deleted, and was too large"
    return f"is too large, at {size:,} bytes"


def _git_file_names(root: Path, *arguments: str) -> list[str]:
    """Run a git command that has the option -z, and return the names that it lists. If git fails, there are none."""
    output = git(root, *arguments) or ""
    return output.split("\0")[:-1]  # Each name ends with a NUL.


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")  # This restores any bytes of git's output that were not UTF-8.
