"""Recording the code that a launch ran: commit, diff, untracked source and package versions."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

from scaffold.env import git, packages, project_folder, source_folder, without_credentials
from scaffold.files import strict_json
from scaffold.runs.drift import Code

SOURCE_SUFFIXES = (
    *(".py", ".pyi", ".yaml", ".yml", ".toml", ".cfg", ".sh", ".sbatch"),
    *(".c", ".cpp", ".h", ".cu", ".cuh"),
)
LARGEST_FILE = 2**20  # bytes
OUTPUT_MARKERS = ("status.json", "sweep.json", "pyvenv.cfg")  # A folder with one of these is no source folder.
# Spelled out, because a user's git config could otherwise make a diff that cannot be applied.
DIFF_OPTIONS = "--binary --no-color --no-ext-diff --no-textconv --src-prefix=a/ --dst-prefix=b/ -U3".split()  # noqa: SIM905


def snapshot(import_paths: list[str]) -> Code:
    """The files of a `code/` folder for this process, by name."""
    texts = {"packages.txt": "".join(f"{name}=={version}\n" for name, version in packages().items())}
    source: dict[str, Any] = {"python": sys.version.split()[0], "cwd": Path.cwd(), "project": project_folder()}
    root = repository_root(source_folder())
    untracked = {}
    if root is not None:
        commit = (git(root, "rev-parse", "--verify", "HEAD") or "").strip() or None
        remote = without_credentials((git(root, "remote", "get-url", "origin") or "").strip()) or None
        source |= {"root": root, "commit": commit, "remote": remote}
        texts["diff.patch"] = git(root, "diff", *DIFF_OPTIONS, "HEAD") or ""
        untracked = _untracked_source(root, has_commit=commit is not None)
    texts["commit.txt"] = (source.get("commit") or "This code is not in a git commit.") + "\n"
    texts["source.json"] = strict_json(source, indent=1) + "\n"
    files = {name: text.encode(errors="surrogateescape") for name, text in texts.items()}
    return files | untracked | _modules_outside(root, [*import_paths, str(project_folder())])


def store(code: Code, folder: Path) -> None:
    """Write a snapshot as a `code/` folder."""
    shutil.rmtree(folder, ignore_errors=True)  # A launch that was killed here may have written a part of one.
    for name, content in code.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def repository_root(folder: Path) -> Path | None:
    """The top of the git repository that a folder is in, if any."""
    top = git(folder, "rev-parse", "--show-toplevel")
    return Path(top.rstrip("\n")) if top else None


def _untracked_source(root: Path, has_commit: bool) -> Code:
    """The source files that neither the commit nor the diff holds, and that git does not ignore."""
    selection = ["--others"] if has_commit else ["--others", "--cached"]
    names = (git(root, "ls-files", "-z", "--exclude-standard", *selection) or "").split("\0")
    return {f"untracked/{name}": (root / name).read_bytes() for name in names if _is_source(root, Path(name))}


def _modules_outside(root: Path | None, import_paths: list[str]) -> Code:
    """The user's modules that have been imported from beyond the repository, such as those of --config-dir."""
    own_folders = tuple(f"{path}{os.sep}" for path in import_paths)
    excluded_folders = (sysconfig.get_path("stdlib"), *([f"{root}{os.sep}"] if root else []))
    found = {}
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        is_own = file.startswith(own_folders) and not file.startswith(excluded_folders) and "-packages" not in file
        if not is_own or not file.endswith(".py") or name.startswith("__"):
            continue
        path = Path(file)
        if path.is_file() and path.stat().st_size <= LARGEST_FILE:
            stem = name.replace(".", "/") + ("/__init__" if path.stem == "__init__" else "")
            found[f"outside/{stem}.py"] = path.read_bytes()
    return found


def _is_source(root: Path, name: Path) -> bool:
    path = root / name
    if name.suffix not in SOURCE_SUFFIXES or path.is_symlink() or not path.is_file():
        return False
    is_output = any((root / parent / marker).exists() for parent in name.parents[:-1] for marker in OUTPUT_MARKERS)
    return path.stat().st_size <= LARGEST_FILE and not is_output
