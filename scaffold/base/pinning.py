"""Makes Python import source files as they were at one moment, whatever has happened to them on the disk since.

A `Pin` holds the text of those files, and serves it under their real paths. So `sys.path`, `__file__` and the working
directory stay as they are, and the user's folders are never written to.

A pin is stored as a zip archive, which also holds a copy of this file and two entry points. With the archive on
PYTHONPATH, a new interpreter installs the pin before it imports anything, through `sitecustomize`. Run as a script, the
archive starts the training script. For that reason, this file may import only the standard library.
"""

import atexit
import functools
import hashlib
import importlib.util
import io
import json
import linecache
import os
import runpy
import shutil
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

VARIABLE = "SCAFFOLD_CODE"  # JSON, with the keys "archive" and "root"
RESTART_VARIABLE = "SCAFFOLD_RESTART"  # JSON, with the keys "command" and "temporary"
INDEX = "index.json"
ENTRY_POINTS = {"sitecustomize.py": "install_in_child", "__main__.py": "run_script"}
NAME_IN_ARCHIVE = "scaffold_pinning"

_real_folder = functools.cache(os.path.realpath)


class FileChanged(RuntimeError):
    """A file that was left out of an archive is needed, and the disk no longer has it as it was."""


class Pin:
    """The source files of one version of the user's code. It is also a finder for `sys.meta_path`.

    Its members are keyed by `key_of` each file. An archive names a file inside `root` by its relative path, so that the
    project can be moved.
    """

    def __init__(self, root: str) -> None:
        self.root = os.path.realpath(root)
        self.files: dict[str, bytes] = {}
        self.left_out: dict[str, str] = {}  # the reason why an archive has only the hash of a file
        self.unavailable: dict[str, str] = {}  # the hash of each such file that has changed since
        self.start: dict[str, Any] = {}  # how the script was started; see `run_script`
        self.archive: str | None = None  # where the pin is stored, if it is
        self._entries: dict[str, set[str]] = {}  # the names in each folder that holds or leads to a file
        self._names: set[str] = set()  # of all modules and packages, without their parents' names

    @classmethod
    def load(cls, archive: str, root: str) -> "Pin":
        """Read an archive. A file that it has left out is taken from the disk, if its hash is unchanged."""
        pin = cls(root)
        pin.archive = archive
        with zipfile.ZipFile(archive) as file:
            index = json.loads(file.read(INDEX))
            pin.start = index["start"]
            for name, file_hash in index["hashes"].items():
                path = pin.path_of(name)
                if name not in index["left_out"]:
                    pin.add(path, file.read(member_name(name)))
                    continue
                pin.left_out[path] = index["left_out"][name]
                content = read_if_present(path)
                if content is not None and hash_of_file(content) == file_hash:
                    pin.add(path, content)
                else:
                    pin.unavailable[path] = file_hash
                    pin._list(path)
        return pin

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.archive is not None:  # Each job of a sweep would otherwise be sent all the files.
            return Pin.load, (self.archive, self.root)
        return super().__reduce_ex__(protocol)

    def to_archive(self) -> bytes:
        """Return the content of an archive. It is the same for the same files."""
        left_out = {self.name_of(path): reason for path, reason in self.left_out.items()}
        index = {"hashes": self.hashes(), "left_out": left_out, "start": self.start}
        members = {INDEX: json.dumps(index, indent=1, sort_keys=True).encode()}
        members[f"{NAME_IN_ARCHIVE}.py"] = self.read(__file__)
        for name, function in ENTRY_POINTS.items():
            members[name] = f"from {NAME_IN_ARCHIVE} import {function}\n\n{function}()\n".encode()
        for path in sorted(self.files.keys() - self.left_out.keys()):
            members[member_name(self.name_of(path))] = self.files[path]
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as file:
            for name, content in members.items():
                file.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
        return buffer.getvalue()

    def add(self, path: str, content: bytes) -> None:
        """Pin a file, given its `key_of`."""
        self.files[path] = content
        self._list(path)

    def has(self, path: str | os.PathLike[str]) -> bool:
        """Return whether a file is pinned."""
        key = key_of(path)
        return key in self.files or key in self.unavailable

    def read(self, path: str | os.PathLike[str]) -> bytes:
        """Return a file's pinned content. Any other file is read from the disk."""
        key = key_of(path)
        if key in self.files:
            return self.files[key]
        if key in self.unavailable:
            raise FileChanged(self.describe_unavailable(key))
        with open(path, "rb") as file:
            return file.read()

    def entries(self, folder: str | os.PathLike[str]) -> set[str]:
        """Return the names in a folder that are pinned files, or lead to some."""
        return self._entries.get(os.path.realpath(folder), set())

    def hashes(self) -> dict[str, str]:
        """Return the hash of each file, by its name."""
        by_path = {path: hash_of_file(content) for path, content in self.files.items()} | self.unavailable
        return {self.name_of(path): by_path[path] for path in sorted(by_path)}

    def name_of(self, path: str) -> str:
        """Return the name of a file or folder in an archive."""
        if path == self.root:
            return "."
        return path.removeprefix(os.path.join(self.root, "")).replace(os.sep, "/")

    def path_of(self, name: str) -> str:
        """Do the reverse of `name_of`."""
        return os.path.normpath(os.path.join(self.root, name))

    def describe_unavailable(self, path: str) -> str:
        """Return the message for a key of `unavailable`."""
        return (
            f"{self.name_of(path)} has changed, and the run's record lacks it because it {self.left_out[path]}. "
            "Put the file back as it was, or launch with code=current."
        )

    def find_spec(
        self, name: str, search_path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find a module as if the pinned files were on the disk. Python calls this for each import."""
        last_name = name.rpartition(".")[2]
        if last_name not in self._names:
            return None
        on_disk = _find_on_disk(name, search_path, target)
        if on_disk is not None and on_disk.origin in ("built-in", "frozen"):
            return on_disk
        origin = key_of(on_disk.origin) if on_disk is not None and on_disk.origin else ""
        namespace_folders = []
        for folder in sys.path if search_path is None else search_path:
            stem = os.path.join(os.path.abspath(folder), last_name)
            candidates = os.path.join(stem, "__init__.py"), f"{stem}.py"
            for candidate in candidates:
                if self.has(candidate):
                    return self._spec(name, candidate)
            if origin in map(key_of, candidates):
                return on_disk
            if self.entries(stem):
                namespace_folders.append(stem)
        if self.has(origin):  # An editable install may have a finder of its own, instead of a folder on the path.
            return self._spec(name, origin)
        if on_disk is None and namespace_folders:
            on_disk = ModuleSpec(name, None, is_package=True)
            on_disk.submodule_search_locations = namespace_folders
        return on_disk

    def open_code(self, path: str) -> Any:
        """Replaces `io.open_code`, with which `runpy` reads a script, as it does in a spawned process."""
        return io.BytesIO(self.read(path))

    def _spec(self, name: str, path: str) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, path, loader=_Loader(name, path, self.read(path)))

    def _list(self, path: str) -> None:
        folder, name = os.path.split(path)
        while name and name not in self._entries.setdefault(folder, set()):
            self._entries[folder].add(name)
            self._names.add(name.removesuffix(".py"))
            folder, name = os.path.split(folder)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self.source = source

    def get_code(self, fullname: str) -> CodeType | None:
        if read_if_present(self.path) == self.source:
            return super().get_code(fullname)  # This uses the cached bytecode.
        _show_in_tracebacks(self.path, self.source)
        return self.source_to_code(self.source, self.path)


def key_of(path: str | os.PathLike[str]) -> str:
    """Return the one path by which a pin knows a file, however links lead to its folder."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(_real_folder(folder), name)


def hash_of_file(content: bytes) -> str:
    """Return the hash by which a record knows a file's content."""
    return hashlib.sha256(content).hexdigest()


def read_if_present(path: str) -> bytes | None:
    """Return a file's content on the disk, or None if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def active_pin() -> Pin:
    """Return the pin of the launch in progress, or else the one that the environment names, or else an empty one."""
    for finder in sys.meta_path:
        if isinstance(finder, Pin):
            return finder
    return _pin_named_by(os.environ.get(VARIABLE))


@contextmanager
def pinned(pin: Pin) -> Iterator[None]:
    """Within the block, import the pin's files. So do any new Python processes, once the pin has an archive."""
    environment = {name: os.environ.get(name) for name in (VARIABLE, "PYTHONPATH")}
    open_code = io.open_code
    _install(pin)
    if pin.archive is not None:
        share(pin, pin.archive)
    try:
        yield
    finally:
        sys.meta_path.remove(pin)
        io.open_code = open_code
        for name, value in environment.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def share(pin: Pin, archive: str) -> None:
    """Note where a pin is stored, and have the Python processes that start from now on install it."""
    pin.archive = archive
    os.environ.update(_variables_for(archive, pin.root, os.environ))


def environment_to_run(
    archive: str, root: str, shown_command: Sequence[str], temporary_folders: Iterable[str] = ()
) -> dict[str, str]:
    """Return the environment in which `python ARCHIVE ARGUMENTS` runs the archive's script on its files.

    The script gets `shown_command` as `sys.orig_argv`, and removes the `temporary_folders` at its exit.
    """
    restart = json.dumps({"command": list(shown_command), "temporary": list(temporary_folders)})
    return {**os.environ, **_variables_for(archive, root, os.environ), RESTART_VARIABLE: restart}


def is_started_by_archive() -> bool:
    """Return whether `run_script` has started this process's script."""
    return getattr(sys.modules.get(NAME_IN_ARCHIVE), "_has_started_script", False)


def install_in_child() -> None:
    """Install the pin that the environment names, and then run the `sitecustomize` that the archive's hides."""
    _install(active_pin())
    archive = os.path.dirname(__file__)
    hidden = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if not _is_archive(entry, archive)])
    if hidden is not None and hidden.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(module)


def run_script() -> None:
    """Run the pinned script as it was started then, with this process's arguments."""
    global _has_started_script
    _has_started_script = True
    restart = json.loads(os.environ.pop(RESTART_VARIABLE))
    pin = active_pin()
    if pin not in sys.meta_path:  # An option such as -I has made Python skip `sitecustomize`.
        _install(pin)
    for folder in restart["temporary"]:
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    sys.orig_argv = restart["command"]
    sys.path[:1] = map(pin.path_of, pin.start["first_paths"])
    sys.path += map(pin.path_of, pin.start["last_paths"])
    if pin.start["module"]:
        runpy.run_module(pin.start["module"], run_name="__main__", alter_sys=True)
    else:
        script = pin.path_of(pin.start["script"])
        _show_in_tracebacks(script, pin.read(script))
        runpy.run_path(script, run_name="__main__")


_has_started_script = False


def _install(pin: Pin) -> None:
    sys.meta_path.insert(0, pin)
    io.open_code = pin.open_code


@functools.lru_cache(maxsize=1)
def _pin_named_by(variable: str | None) -> Pin:
    location = json.loads(variable or "{}")
    if not os.path.exists(location.get("archive", "")):
        return Pin(os.sep)
    return Pin.load(location["archive"], location["root"])


def _variables_for(archive: str, root: str, environment: Mapping[str, str]) -> dict[str, str]:
    entries = environment.get("PYTHONPATH", "").split(os.pathsep)
    others = [entry for entry in entries if entry and not _is_archive(entry, archive)]
    return {VARIABLE: json.dumps({"archive": archive, "root": root}), "PYTHONPATH": os.pathsep.join([archive, *others])}


def _is_archive(entry: str, archive: str) -> bool:
    """Return whether an entry of the search path is this archive, or that of another pin."""
    return os.path.basename(entry) == os.path.basename(archive)


def _find_on_disk(name: str, search_path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
    for finder in sys.meta_path:
        is_pin = type(finder).__name__ == Pin.__name__  # The archive's copy of this file has a class of its own.
        if not is_pin and hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, search_path, target)
            if spec is not None:
                return spec
    return None


def _show_in_tracebacks(path: str, source: bytes) -> None:
    """Make tracebacks and `inspect` show this source. Without a modification time, the entry is never dropped."""
    lines = importlib.util.decode_source(source).splitlines(keepends=True)
    linecache.cache[path] = (len(source), None, lines, path)


def member_name(name: str) -> str:
    """Return where an archive has the file of this name."""
    if os.path.isabs(name):
        return f"outside/{name.lstrip('/')}"
    return f"project/{name}"
