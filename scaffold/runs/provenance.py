"""The code that a launch ran: commit, diff, untracked source and package versions."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

from scaffold.env import git, packages, project_folder, source_folder, without_credentials
from scaffold.files import strict_json

SOURCE = (".py", ".pyi", ".yaml", ".yml", ".toml", ".cfg", ".sh", ".sbatch", ".c", ".cpp", ".h", ".cu", ".cuh")
LARGEST = 2**20  # bytes of an untracked file
NOT_SOURCE = ("status.json", "sweep.json", "pyvenv.cfg")  # They mark run folders and environments.


def snapshot(import_paths: list[str]) -> dict[str, bytes]:
    """The files of `code/`, by name."""
    files = {"packages.txt": "".join(f"{name}=={version}\n" for name, version in packages().items())}
    source: dict[str, Any] = {"python": sys.version.split()[0], "cwd": Path.cwd(), "project": project_folder()}
    untracked, root = {}, None
    if top := git(source_folder(), "rev-parse", "--show-toplevel"):
        root = Path(top.rstrip("\n"))
        commit = (git(root, "rev-parse", "--verify", "HEAD") or "").strip() or None
        remote = without_credentials((git(root, "remote", "get-url", "origin") or "").strip()) or None
        # Spelled out, because a user's git config could otherwise make a diff that cannot be applied.
        plain = ("--binary", "--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/")
        files["diff.patch"] = git(root, "diff", *plain, "-U3", "HEAD") or ""
        names = git(root, "ls-files", "-z", "--exclude-standard", "--others", *([] if commit else ["--cached"]))
        found = [name for name in (names or "").split("\0") if _is_source(root, Path(name))]
        untracked = {f"untracked/{name}": (root / name).read_bytes() for name in found}
        source |= {"root": root, "commit": commit, "remote": remote}
    files["commit.txt"] = (source.get("commit") or "This code is not in a git commit.") + "\n"
    files["source.json"] = strict_json(source, indent=1) + "\n"
    encoded = {name: text.encode(errors="surrogateescape") for name, text in files.items()}
    return encoded | untracked | _outside(root, [*import_paths, str(project_folder())])


def store(files: dict[str, bytes], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # what a launch that was killed here had written
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _outside(root: Path | None, import_paths: list[str]) -> dict[str, bytes]:
    """The user's modules that have been imported from beyond the repository, such as those of --config-dir."""
    mine, found = tuple(f"{path}{os.sep}" for path in import_paths), {}
    others = (sysconfig.get_path("stdlib"), *([f"{root}{os.sep}"] if root else []))
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        if file.startswith(mine) and not file.startswith(others) and "-packages" not in file and file.endswith(".py"):
            path = Path(file)
            if not name.startswith("__") and path.is_file() and path.stat().st_size <= LARGEST:
                stem = name.replace(".", "/") + ("/__init__" if path.stem == "__init__" else "")
                found[f"outside/{stem}.py"] = path.read_bytes()
    return found


def _is_source(root: Path, name: Path) -> bool:
    path = root / name
    if name.suffix not in SOURCE or path.is_symlink() or not path.is_file() or path.stat().st_size > LARGEST:
        return False
    return not any((root / parent / mark).exists() for parent in name.parents[:-1] for mark in NOT_SOURCE)
