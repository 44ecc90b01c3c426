"""Prepares one version of a stored run's training script, as an archive that Python can start (`base/pinning.py`)."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

from scaffold.base.formats import read_record
from scaffold.base.pinning import Pin
from scaffold.commands.scratch import Scratch
from scaffold.env import TEMPLATE, source_folder
from scaffold.errors import Mistake
from scaffold.folder.code import ARCHIVE, SOURCE, load_code
from scaffold.records.code import check_nothing_needed_is_missing, open_archive
from scaffold.records.earlier_code import check_out, is_from_earlier_release, with_current_library


class Program(NamedTuple):
    """Describes how to start one version of the training script."""

    archive: Path
    root: Path  # where the archive's project is taken to be
    knows_key_code: bool = True  # False for the library of an earlier release


def recorded_program(code_folder: Path, import_paths: list[str], scratch: Scratch) -> Program:
    """Return the code that a launch ran, with its own version of this library if the project contains that."""
    if is_from_earlier_release(code_folder):
        return _checked_out_program(code_folder, import_paths, scratch)
    root = project_of(code_folder)
    check_nothing_needed_is_missing(open_archive(code_folder, str(root)), load_code(code_folder))
    copy = scratch.new_folder() / "code"  # The rerun's own record links to it, and the run is only read.
    shutil.copytree(code_folder, copy, copy_function=shutil.copyfile)
    return Program(copy / ARCHIVE, root)


def inspectable_program(code_folder: Path, import_paths: list[str], scratch: Scratch) -> Program:
    """Return the recorded code, but with today's library in place of an earlier release's, which answers no request."""
    if not is_from_earlier_release(code_folder):
        return recorded_program(code_folder, import_paths, scratch)
    pin = _pin_without_files(code_folder, import_paths)
    try:
        pin = with_current_library(code_folder, pin)
    except Mistake as error:
        print(f"{error} Today's code is used instead.", file=sys.stderr)
    return _program_of(pin, scratch)


def current_program(code_folder: Path, import_paths: list[str], scratch: Scratch) -> Program:
    """Return the working tree, started with the script and the import paths that the launch had."""
    pin = _pin_without_files(code_folder, import_paths)
    script = Path(pin.path_of(pin.start["script"]))
    if not script.is_file():
        raise Mistake(f"The run was launched by {script}, which is no longer there.")
    return _program_of(pin, scratch)


def project_of(code_folder: Path) -> Path:
    """Return the project in which the command was typed or, outside any, the one that the run was launched from."""
    source = source_of(code_folder)
    recorded = Path(source.get("folder") or source["project"])
    current = source_folder()
    is_in_project = (current / "pyproject.toml").exists() and Path.cwd().is_relative_to(current)
    if is_in_project or not recorded.is_dir():
        return current
    return recorded


def source_of(code_folder: Path) -> dict[str, Any]:
    """Return the content of a `source.json`, or raise a Mistake."""
    source = read_record(code_folder / SOURCE)
    if not isinstance(source.get("cwd"), str) or not isinstance(source.get("project"), str):
        raise Mistake(f"{code_folder / SOURCE} is missing or damaged.")
    if "folder" in source and not source.get("script"):
        raise Mistake("This run was launched from a notebook, so there is no script to run again.")
    return source


def _pin_without_files(code_folder: Path, import_paths: list[str]) -> Pin:
    pin = Pin(str(project_of(code_folder)))
    if not is_from_earlier_release(code_folder):
        pin.start = open_archive(code_folder, pin.root).start
        return pin
    source = source_of(code_folder)
    script = Path(source.get("script") or Path(source["project"], "train.py"))
    if script.is_relative_to(source["project"]) and Path(pin.root, script.relative_to(source["project"])).exists():
        script = Path(pin.root, script.relative_to(source["project"]))
    elif script == Path(source["project"], "train.py"):
        script = TEMPLATE / "train.py"
    last_paths = [str(script.parent), *import_paths, str(Path.cwd())]
    pin.start = {"script": str(script), "module": None, "first_paths": [], "last_paths": last_paths}
    return pin


def _program_of(pin: Pin, scratch: Scratch) -> Program:
    archive = scratch.new_folder() / ARCHIVE
    archive.write_bytes(pin.to_archive())
    return Program(archive, Path(pin.root))


def _checked_out_program(code_folder: Path, import_paths: list[str], scratch: Scratch) -> Program:
    """Check out the commit that an earlier release has recorded, and start the script in there."""
    source = source_of(code_folder)
    if "root" not in source:
        raise Mistake("This run was not made in a git repository, so its release did not record its code.")
    tree = scratch.new_folder() / "tree"
    check_out(code_folder, tree)

    def locate(path: str) -> Path:
        original = Path(os.path.abspath(path))  # noqa: PTH100  # `resolve` would follow links.
        if original.is_relative_to(source["root"]) and (tree / original.relative_to(source["root"])).exists():
            return tree / original.relative_to(source["root"])
        return original

    project = locate(source["project"])
    script = locate(source.get("script") or str(project / "train.py"))
    if (tree / "outside" / script.name).exists():
        script = tree / "outside" / script.name
    first = [str(tree / "outside"), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    is_clone = project.name != "scaffold" or (project / "pyproject.toml").exists()  # and not the installed package
    if is_clone:
        first = [str(script.parent), source["project"], *first]
    elif script.parent == project:
        script = TEMPLATE / "train.py"

    # As in the run, installed packages come before the import paths. Ignored modules are only in the originals.
    pin = Pin(str(tree))
    pin.start = {
        "script": str(script),
        "module": None,
        "first_paths": [str(locate(path)) for path in first],
        "last_paths": [*(str(locate(path)) for path in import_paths), *first, *import_paths],
    }
    has_old_library = (project / "scaffold").is_dir()
    return _program_of(pin, scratch)._replace(knows_key_code=not has_old_library)
