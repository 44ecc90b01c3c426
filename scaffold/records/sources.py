"""Chooses the files that make up the user's code, and reads them into a `Pin`.

They are the Python files of the project, the YAML files of its config folders and, outside the project, each module or
package that the config or another of these files names. Installed packages and data files are not among them.
"""

import itertools
import json
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from scaffold.base.imports import is_installed
from scaffold.base.ownership import KNOWN_LIBRARIES, NEVER_USER_CODE
from scaffold.base.pinning import FileChanged, Pin, active_pin, key_of
from scaffold.config.resolve import working_folder
from scaffold.env import git, source_folder

IS_IGNORED = "is ignored by git"
MOST_ENTRIES = 20_000  # files and folders that one search looks at, so that a large dataset does not delay the launch
# A folder with one of these files is a run, a sweep or a virtual environment, so nothing in it is source code.
OUTPUT_MARKERS = ("status.json", "sweep.json", "pyvenv.cfg", "conda-meta")
SKIPPED_FOLDERS = ("__pycache__", "tests", "outputs", "node_modules")
NEVER_PINNED = KNOWN_LIBRARIES | NEVER_USER_CODE  # even if they are installed from a checkout


def pin_project(config_folders: Iterable[Path]) -> Pin:
    """Read the project's Python files, the modules that are already imported, and the config files."""
    pin = Pin(str(source_folder()))
    ignored = _ignored_paths(pin.root)
    if ignored is not None or os.path.exists(f"{pin.root}/pyproject.toml"):  # It is no mere working directory.
        _add(pin, _files_below(pin.root, (".py",), skipped=ignored or set()))
    for folder in config_folders:
        _add(pin, _files_below(os.path.realpath(folder), (".yaml", ".yml")))
    _add(pin, imported_files())

    main = sys.modules["__main__"]
    module = getattr(getattr(main, "__spec__", None), "name", None)  # after `python -m MODULE`
    script = getattr(main, "__file__", None)
    pin.start = {"script": pin.name_of(key_of(script)) if script else None, "module": module}
    _note_search_path(pin)
    return pin


def pin_named_modules(pin: Pin, config_text: str) -> None:
    """Add each importable module or package of the user's whose name occurs in `config_text` or in a pinned file."""
    _note_search_path(pin)
    candidates: dict[str, list[str]] = {}
    for folder in [*filter(_is_user_folder, sys.path), *_editable_folders()]:
        for name, path in _top_level_modules(os.path.realpath(folder)):
            if name not in NEVER_PINNED:
                candidates.setdefault(name, []).append(path)

    text = b"\n".join([config_text.encode(errors="replace"), *pin.files.values()])
    while text:
        known = set(pin.files)
        for name in [name for name in candidates if os.fsencode(name) in text]:
            for path in candidates.pop(name):
                if os.path.isfile(path):
                    _add(pin, [path])
                elif not pin.entries(path) or not path.startswith(pin.root):
                    _add(pin, _files_below(path, (".py",)))
        text = b"\n".join(content for path, content in pin.files.items() if path not in known)


def pin_imported_modules(pin: Pin) -> bool:
    """Add the user's imported modules that the pin lacks. Return whether there were any."""
    count = len(pin.files)
    _add(pin, imported_files())
    return len(pin.files) > count


def leave_out_ignored_files(pin: Pin) -> None:
    """Mark the files that git ignores. People keep secrets in such files, so their text is not recorded."""
    ignored = _ignored_paths(pin.root)
    if not ignored:
        return
    folders = tuple(f"{path}{os.sep}" for path in ignored)
    for path in pin.files:
        if path in ignored or path.startswith(folders):
            pin.left_out[path] = IS_IGNORED


def imported_files() -> list[str]:
    """Return the file of each imported module, except for the standard library and installed packages."""
    start_folder = working_folder()
    pin = active_pin()
    files = []
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in NEVER_PINNED:
            continue
        # Reading `__dict__` avoids a module's own `__getattr__`, which may import more modules.
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        if not file.endswith(".py") or is_installed(file):
            continue
        path = key_of(start_folder / file)
        if pin.has(path) or os.path.isfile(path):
            files.append(path)
    return sorted(set(files))


def current_hashes(pin: Pin, names: Iterable[str]) -> dict[str, str]:
    """Return the pin's hashes, and those of the files on the disk that have these names and are not pinned.

    A file outside the project is not read if the pin has another of its base name, which may have taken its place.
    """
    paths = set(map(pin.path_of, names))
    replacements = {os.path.basename(path) for path in pin.files.keys() - paths}
    others = Pin(pin.root)
    for path in paths:
        is_replaced = os.path.isabs(pin.name_of(path)) and os.path.basename(path) in replacements
        if not pin.has(path) and not is_replaced:
            _add(others, [path])
    return pin.hashes() | others.hashes()


def _note_search_path(pin: Pin) -> None:
    """Note the user's folders in `sys.path`: those before the installed packages, and those after them."""
    first_paths = list(itertools.takewhile(lambda entry: not is_installed(entry), sys.path))
    for key, entries in (("first_paths", first_paths), ("last_paths", sys.path[len(first_paths) :])):
        folders = map(os.path.realpath, filter(_is_user_folder, entries))
        pin.start[key] = [pin.name_of(folder) for folder in dict.fromkeys(folders)]


def _add(pin: Pin, paths: Iterable[str]) -> None:
    """Pin files as this process would import them. It may have inherited a pin from the launch that started it."""
    inherited = active_pin()
    for path in paths:
        if not pin.has(path):
            with suppress(OSError, FileChanged):  # Whoever needs such a file gets the error.
                pin.add(key_of(path), inherited.read(path))


def _files_below(top: str, suffixes: tuple[str, ...], skipped: Iterable[str] = ()) -> Iterator[str]:
    """Yield the files with these suffixes in a folder. Packages are searched first, then other folders by depth."""
    pending = deque([top])
    seen = 0
    while pending and seen < MOST_ENTRIES:
        folder = pending.popleft()
        entries = _entries(folder, limit=MOST_ENTRIES // 10)
        seen += len(entries)
        if folder != top and any(entry.name in OUTPUT_MARKERS for entry in entries):
            continue
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.name.endswith(suffixes) and entry.is_file():
                yield entry.path
            elif not entry.is_dir() or entry.name in SKIPPED_FOLDERS or entry.path in skipped:
                continue
            elif os.path.exists(f"{entry.path}/__init__.py"):
                pending.appendleft(entry.path)
            elif not entry.is_symlink():
                pending.append(entry.path)


def _top_level_modules(folder: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the path of each module in a folder, and of each subfolder that holds Python files."""
    for entry in _entries(folder, limit=MOST_ENTRIES // 10):
        name = entry.name.removesuffix(".py")
        if not name.isidentifier() or name in SKIPPED_FOLDERS:
            continue
        if entry.name.endswith(".py") or any(inner.name.endswith(".py") for inner in _entries(entry.path, limit=100)):
            yield name, entry.path


def _entries(folder: str, limit: int) -> list[os.DirEntry[str]]:
    entries = []
    with suppress(OSError), os.scandir(folder) as listing:
        for entry in listing:
            entries.append(entry)
            if len(entries) == limit:
                break
    return sorted(entries, key=lambda entry: entry.name)


def _ignored_paths(folder: str) -> set[str] | None:
    """Return the files and the outermost folders below `folder` that git ignores, or None outside a repository."""
    output = git(Path(folder), "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    if output is None:
        return None
    return {os.path.normpath(os.path.join(folder, name)) for name in output.split("\0")[:-1]}


def _is_user_folder(entry: str) -> bool:
    folder = os.path.abspath(entry)
    return os.path.isdir(folder) and not is_installed(folder)


def _editable_folders() -> Iterator[str]:
    """Yield the folders of the projects that `pip install -e` has installed, which PEP 610 records."""
    for entry in filter(is_installed, sys.path):
        for path in Path(entry).glob("*.dist-info/direct_url.json"):
            with suppress(OSError, ValueError, KeyError):
                source = json.loads(path.read_bytes())
                if source["dir_info"]["editable"]:
                    yield url2pathname(urlparse(source["url"]).path)
