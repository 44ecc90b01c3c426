"""Writing `status.json`, and the record of each launch: its config, its machine and its code."""

import hashlib
import json
import logging
import os
import platform
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from scaffold.base.formats import flatten
from scaffold.base.imports import is_installed
from scaffold.base.secrecy import environment_variables, holds_secret
from scaffold.building.device import gpu_name
from scaffold.config.changes import describe, masked_changes
from scaffold.config.resolve import working_folder
from scaffold.config.schema import FREE, on_resume
from scaffold.distributed import main_only
from scaffold.env import TEMPLATE, git, packages, project_folder, source_folder, without_credentials
from scaffold.files import strict_json, write_text
from scaffold.folder.folder import LAUNCH_RECORD, LEFT_OUT, Code, RunFolder, describe_drift, load_code
from scaffold.folder.status import History, Launch, Status
from scaffold.loading.plan import Sizes
from scaffold.records.library import requirement, version_in

log = logging.getLogger(__name__)
REFRESH_SECONDS = 2
SOURCE_SUFFIXES = (
    *(".py", ".pyi", ".yaml", ".yml", ".toml", ".cfg", ".sh", ".sbatch"),
    *(".c", ".cpp", ".h", ".cu", ".cuh"),
)
LARGEST_FILE = 2**20  # bytes, of one file or of its diff
LARGEST_DIFF = 10 * 2**20  # bytes, of the whole diff
SEEMS_SECRET = "seems to hold a secret"
OUTPUT_MARKERS = ("status.json", "sweep.json", "pyvenv.cfg")  # A folder with one of these is no source folder.
# Spelled out, because a user's git config could otherwise make a diff that cannot be applied.
DIFF_OPTIONS = "--binary --no-color --no-ext-diff --no-textconv --src-prefix=a/ --dst-prefix=b/ -U3".split()  # noqa: SIM905


class Recorder:
    """Keeps the run folder's records up to date. Every rank has one, but only rank 0's writes."""

    def __init__(self, folder: RunFolder, status: Status, history: History, env: str) -> None:
        self.folder = folder
        self.status = status
        self.history = history
        self.env = env  # the text of env.txt
        self.has_begun = False  # whether this launch has come so far that it writes into the folder
        self._refreshed_at = 0.0
        # Both the loop and the thread that saves report here, so one more thread puts their writes in order.
        self._thread = ThreadPoolExecutor(1, "status")

    @main_only
    def begin_launch(self, config: dict[str, Any], device: torch.device, progress: Status, sizes: Sizes) -> None:
        """Record this launch's config, environment and code, and warn of what differs from the last launch's."""
        history = self.history
        launch_folder = self.folder.launch(history.number)
        launch_folder.mkdir(parents=True, exist_ok=True)
        launch = Launch(
            time=datetime.now().astimezone().isoformat(timespec="seconds"),
            host=platform.node(),
            step=progress.step,
            processes=history.processes,
            threads=torch.get_num_threads(),
            cpu_kernels=torch.backends.cpu.get_cpu_capability(),
            gpu=gpu_name(device),
            environment=_environment_digests(config, self.status.salt),
            changes=masked_changes(history.changes),
            sizes=[list(pair) for pair in sizes],
            verified=None,
        )
        launch = self._with_code_recorded(launch)
        if history.changes:
            log.info("Changed after step %d: %s", launch.step, describe(history.changes))
        config_text = OmegaConf.to_yaml(config)
        for folder in [launch_folder] if history.earlier else [launch_folder, self.folder.path]:
            write_text(folder / "env.txt", self.env)
            write_text(folder / "config.yaml", config_text)
        self.status = self.status.running(launch) | progress.replace(updated=time.time())
        write_text(launch_folder / LAUNCH_RECORD, strict_json(self.status.launch_record(), indent=1) + "\n")
        self.folder.write_status(self.status)
        if history.earlier:  # Only now, so that a kill cannot leave a changed config in a run marked as finished.
            write_text(self.folder.path / "config.yaml", config_text)

    @main_only
    def update(self, change: Status) -> None:
        """Change fields of `status.json`, and wait until they are on the disk."""
        self._thread.submit(self._write, change).result()

    @main_only
    def refresh(self, change: Status) -> None:
        """Like `update`, for those who watch a run: only every few seconds, and without waiting."""
        if time.monotonic() - self._refreshed_at > REFRESH_SECONDS:
            self._refreshed_at = time.monotonic()
            self._thread.submit(self._write, change)

    @main_only
    def record_verdict(self, verdict: Launch) -> None:
        self.update(Status(launches=[*self.history.earlier, self.status.launches[-1] | verdict]))

    def close(self) -> None:
        self._thread.shutdown()

    def _with_code_recorded(self, launch: Launch) -> Launch:
        """Store the code unless it is the last launch's. Returns the launch with its place, and what has drifted."""
        code = _snapshot(self.status.import_paths)
        for name, reason in json.loads(code.get(LEFT_OUT, "{}")).items():
            log.info("%s %s, so the record of the code leaves it out.", name, reason)
        if not self.history.earlier:
            _store(code, self.folder.path / "code")
            return launch.replace(code="code", drift=[])
        last_launch = self.history.earlier[-1]
        place = last_launch.code
        if drift := describe_drift(load_code(self.folder.path / place), code):
            place = f"launches/{self.history.number}/code"
            _store(code, self.folder.path / place)
        drift += launch.machine_drift(last_launch)
        for line in drift:
            log.warning("Changed since the last launch, %s", line)
        return launch.replace(code=place, drift=drift)

    def _write(self, change: Status) -> None:
        self.status |= change.replace(updated=time.time())
        self.folder.write_status(self.status)


def _snapshot(import_paths: list[str]) -> Code:
    texts = {"packages.txt": "".join(f"{name}=={version}\n" for name, version in packages().items())}
    source: dict[str, Any] = {"python": sys.version.split()[0], "cwd": working_folder(), "project": project_folder()}
    imported = _imported_files()
    source["script"] = imported.get("__main__")
    root = repository_root(source_folder())
    untracked = {}
    left_out: dict[str, str] = {}  # why, by the file's name in the repository
    if root is not None:
        commit = (git(root, "rev-parse", "--verify", "HEAD") or "").strip() or None
        remote = without_credentials((git(root, "remote", "get-url", "origin") or "").strip()) or None
        source |= {"root": root, "commit": commit, "remote": remote}
        texts["diff.patch"] = _diff(root, left_out)
        untracked = _untracked_source(root, commit is not None, left_out)
    if source_folder() != TEMPLATE:  # The library is no part of the project.
        source["library"] = requirement()
        texts["library.txt"] = version_in(requirement()) + "\n"
    outside = _modules_outside(imported, root, [*import_paths, str(project_folder())], left_out)
    if left_out:
        texts[LEFT_OUT] = strict_json(left_out, indent=1) + "\n"
    texts["commit.txt"] = (source.get("commit") or "This code is not in a git commit.") + "\n"
    texts["source.json"] = strict_json(source, indent=1) + "\n"
    files = {name: text.encode(errors="surrogateescape") for name, text in texts.items()}
    files |= untracked
    if root is not None:
        files |= _digests_of_ignored_modules(imported, root, untracked)
    return files | outside


def _environment_digests(config: dict[str, Any], salt: str) -> dict[str, str]:
    """A digest of each `${oc.env:…}` value that can affect training, by a name such as "RATE (for optimizer.lr)".

    The value may be a secret. So the digest is salted, slow to compute, and too short to confirm a guess with.
    """
    digests = {}
    for key, text in flatten(config).items():
        for variable in environment_variables(text) if on_resume(key) is not FREE else []:
            value = repr(os.environ.get(variable)).encode()
            digests[f"{variable} (for {key})"] = hashlib.pbkdf2_hmac("sha256", value, salt.encode(), 50_000, 3).hex()
    return digests


def _store(code: Code, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # A launch that was killed here may have written a part of one.
    for name, content in code.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def repository_root(folder: Path) -> Path | None:
    top = git(folder, "rev-parse", "--show-toplevel")
    return Path(top.rstrip("\n")) if top else None


def _diff(root: Path, left_out: dict[str, str]) -> str:
    diff = ""
    for name in filter(None, (git(root, "diff", "--name-only", "--no-renames", "-z", "HEAD") or "").split("\0")):
        size = (root / name).lstat().st_size if os.path.lexists(root / name) else 0
        # A small change to a long file is worth the wait, up to a point.
        patch = git(root, "diff", *DIFF_OPTIONS, "HEAD", "--", f":(literal){name}") if size <= LARGEST_DIFF else None
        if patch is None or len(patch) > min(LARGEST_FILE, LARGEST_DIFF - len(diff)):
            left_out[name] = f"is too large, at {size:,} bytes" if size else "is deleted, and was too large"
        elif holds_secret(name, patch):
            left_out[name] = SEEMS_SECRET
        else:
            diff += patch
    return diff


def _read_source(path: Path, name: str, left_out: dict[str, str]) -> bytes | None:
    if path.stat().st_size > LARGEST_FILE:
        left_out[name] = f"is too large, at {path.stat().st_size:,} bytes"
    elif holds_secret(path.name, (content := path.read_bytes()).decode(errors="replace")):
        left_out[name] = SEEMS_SECRET
    else:
        return content
    return None


def _untracked_source(root: Path, has_commit: bool, left_out: dict[str, str]) -> Code:
    """The source files that neither the commit nor the diff holds, and that git does not ignore."""
    selection = ["--others"] if has_commit else ["--others", "--cached"]
    names = (git(root, "ls-files", "-z", "--exclude-standard", *selection) or "").split("\0")
    contents = {name: _read_source(root / name, name, left_out) for name in names if _is_source(root, Path(name))}
    return {f"untracked/{name}": content for name, content in contents.items() if content is not None}


def _imported_files() -> dict[str, Path]:
    """By module name, the imported Python files that are neither Python's own nor in an installed package."""
    files = {}
    start = working_folder()
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        if file.endswith(".py") and not is_installed(file) and name != "__mp_main__" and (start / file).is_file():
            files[name] = start / file
    return files


def _digests_of_ignored_modules(imported: dict[str, Path], root: Path, untracked: Code) -> Code:
    """The imported modules in the repository that git does not record. They may hold secrets, so no text is kept."""
    tracked = set((git(root, "ls-files", "-z") or "").split("\0"))
    found = {}
    for path in map(Path.resolve, imported.values()):
        name = path.relative_to(root).as_posix() if path.is_relative_to(root) else None
        if name is not None and name not in tracked and f"untracked/{name}" not in untracked:
            found[f"ignored/{name}.sha256"] = hashlib.sha256(path.read_bytes()).hexdigest().encode() + b"\n"
    return found


def _modules_outside(
    files: dict[str, Path], root: Path | None, import_paths: list[str], left_out: dict[str, str]
) -> Code:
    """The script, and the user's imported modules, that are beyond the repository, such as those of --config-dir."""
    own_folders = [Path(path) for path in import_paths]
    if "__main__" in files:
        own_folders.append(files["__main__"].parent)
    found = {}
    for name, path in files.items():
        is_own = any(path.is_relative_to(folder) for folder in own_folders)
        in_repository = root is not None and path.resolve().is_relative_to(root)
        if is_own and not in_repository and (content := _read_source(path, str(path), left_out)) is not None:
            stem = path.stem if name == "__main__" else name.replace(".", "/")
            found[f"outside/{stem}{'/__init__' if path.stem == '__init__' else ''}.py"] = content
    return found


def _is_source(root: Path, name: Path) -> bool:
    path = root / name
    if name.suffix not in SOURCE_SUFFIXES or path.is_symlink() or not path.is_file():
        return False
    is_output = any((root / parent / marker).exists() for parent in name.parents[:-1] for marker in OUTPUT_MARKERS)
    return not is_output
