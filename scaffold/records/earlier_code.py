"""Rebuilds the code of a launch from before release 0.4, which recorded a commit and a diff instead of the files."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from scaffold.base.formats import read_record
from scaffold.base.ownership import is_library_core
from scaffold.base.pinning import Pin, key_of
from scaffold.env import git, source_folder
from scaffold.errors import Mistake
from scaffold.folder.code import ARCHIVE, HASHES, LEFT_OUT, SOURCE
from scaffold.records.code import repository_root


def is_from_earlier_release(code_folder: Path) -> bool:
    """Return whether a `code/` folder has never had an archive, as opposed to having lost it."""
    return not (code_folder / ARCHIVE).exists() and not (code_folder / HASHES).exists()


def check_out(code_folder: Path, tree: Path) -> dict[str, Any]:
    """Put the recorded files into the new folder `tree`, and return `source.json`. The repository is only read.

    The modules from outside the repository go into `tree/outside`.
    """
    source = read_record(code_folder / SOURCE)
    tree.mkdir()
    if source.get("commit"):
        _check_out_commit(code_folder, source, tree)
    if (code_folder / "untracked").exists():
        shutil.copytree(code_folder / "untracked", tree, dirs_exist_ok=True)
    if (code_folder / "outside").exists():
        shutil.copytree(code_folder / "outside", tree / "outside", dirs_exist_ok=True)

    for name, reason in read_record(code_folder / LEFT_OUT).items():
        current_file = Path(source.get("root", ""), name)
        is_inside_repository = not Path(name).is_absolute() and ".." not in Path(name).parts
        if is_inside_repository and current_file.is_file():
            print(f"{name} was not recorded, since it {reason}; today's file is used.")
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(current_file, tree / name)
    return source


def with_current_library(code_folder: Path, current: Pin) -> Pin:
    """Return `current` with the user's recorded files in place of today's. The library's own files stay as they are."""
    pin = Pin(current.root)
    pin.start = current.start
    for key, content in current.files.items():
        pin.add(key, content)
    search_path = [pin.path_of(name) for name in (*pin.start["first_paths"], *pin.start["last_paths"])]

    with tempfile.TemporaryDirectory(prefix="scaffold-") as scratch:
        tree = Path(scratch, "tree")
        check_out(code_folder, tree)
        root = repository_root(Path(pin.root)) or Path(pin.root)
        for file in tree.rglob("*"):
            name = file.relative_to(tree)
            path = root / name
            if name.parts[0] == "outside":  # Only the module's name was recorded.
                name = name.relative_to("outside")
                candidates = [Path(folder, name) for folder in search_path]
                path = next(filter(Path.exists, candidates), candidates[-1])
            is_library = is_library_core(".".join(name.with_suffix("").parts))
            if file.is_file() and not is_library and file.suffix in (".py", ".yaml", ".yml"):
                pin.add(key_of(path), file.read_bytes())
    return pin


def _check_out_commit(code_folder: Path, source: dict[str, Any], tree: Path) -> None:
    """Check out the recorded commit in `tree`, and apply the recorded diff."""
    commands = [
        ["clone", "--shared", "--no-checkout", str(_repository_with_commit(source)), "."],
        ["checkout", "--detach", source["commit"]],
    ]
    patch = code_folder / "diff.patch"
    if patch.stat().st_size > 0:
        commands.append(["apply", "--whitespace=nowarn", str(patch.absolute())])
    for command in commands:
        if git(tree, *command) is None:
            raise Mistake(f"Could not rebuild the code from source.json and diff.patch in {code_folder}.")


def _repository_with_commit(source: dict[str, Any]) -> Path:
    """Return a repository that has the recorded commit: the run's own, this project's or the current directory's."""
    for folder in (Path(source["root"]), source_folder(), Path.cwd()):
        root = repository_root(folder)
        if root is not None and git(root, "cat-file", "-e", source["commit"]) is not None:
            return root
    origin = source.get("remote") or "its author"
    raise Mistake(f"Commit {source['commit']} is not in this repository; fetch it from {origin}.")
