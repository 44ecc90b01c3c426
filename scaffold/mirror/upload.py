"""Brings the copy of a run folder in a store up to date.

The copy has the folder's layout, except that it has no links and keeps frozen weights once, beside the checkpoints.

An upload goes in this order: the checkpoints' files, the records and curves, the manifests, `status.json`, and pruning.
Readers use a checkpoint only if it has its manifest and is no newer than the `saved` step in `status.json`. So a kill
at any point leaves a copy that can be resumed.

A store has no locks. Instead, each launch writes its own token into OWNER, and stops writing once it finds another.
"""

import io
import json
import os
import platform
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from scaffold.base.remote import Remote, StoreError, in_parallel
from scaffold.errors import Mistake
from scaffold.files import strict_json
from scaffold.folder.checkpoints import (
    KEEP,
    MANIFEST,
    NEXT_STEP,
    Checksums,
    copy_checkpoint,
    link_or_copy,
    mirrored_name,
    read_checksums,
    step_in,
)
from scaffold.folder.download import OWNER
from scaffold.folder.folder import RunFolder
from scaffold.folder.status import Status
from scaffold.folder.upgrade import last_saved_step


class _Stat(NamedTuple):
    """Identifies the version of a file that has no checksum."""

    size: int
    modified_ns: int


class _LocalFile(NamedTuple):
    """Describes a file to upload."""

    path: Path
    version: Any  # changes whenever the file does: a `_Stat`, a checksum or, for a manifest, its checksums


Files = dict[str, _LocalFile]  # by name in the store


class Superseded(Exception):
    """A newer launch owns the copy. The argument is that launch's host."""


class Upload:
    """Tracks what the store holds for one launch, and changes it. All calls must come from one thread."""

    def __init__(self, remote: Remote, folder: RunFolder, keep: int, token: str = "") -> None:
        self.remote = remote
        self.folder = folder
        self.token = token or secrets.token_hex(8)
        self._keep = keep
        self._began_at = time.time_ns()
        self._versions: dict[str, Any] = {}  # the version of each file in the store, or None if it is unknown
        self._complete: dict[int, Checksums] = {}  # this run's complete checkpoints in the store, by step

    def claim(self, run_id: str) -> None:
        """Make this launch the owner of the copy. This also proves that the store is writable."""
        if self._their_status().id not in ("", run_id):
            raise Mistake(f"{self.remote.url} holds another run. Choose another name.")
        self._put_record(OWNER, {"token": self.token, "host": platform.node()})

    def is_owner(self) -> bool:
        """Return whether the copy still has this launch's token."""
        return self._read_record(OWNER).get("token") == self.token

    def has_finished_run(self) -> bool:
        """Return whether the store holds the end of the run, whichever launch has put it there."""
        return self._their_status().status == "finished"

    def scan_store(self, status: Status, first_step: int) -> Status:
        """Find out which files the store already has, and return the status that it has.

        `first_step` is the step at which this launch began. A later checkpoint that this launch did not upload comes
        from steps that are now being redone, so it is not trusted.
        """
        local_folder = self.remote.local_folder
        is_unmounted = local_folder is not None and not local_folder.parent.exists()
        if not self._read_record(OWNER) and not is_unmounted:
            self.claim(status.id)
        theirs = self._their_status()
        sizes = self.remote.sizes()
        self._versions = {name: self._versions.get(name) for name in sizes}
        if status.continues(theirs):
            self._note_unchanged_records(sizes)
        last_shared_step = min(theirs.saved, first_step, status.last_step_shared_with(theirs))
        self._note_complete_checkpoints(sizes, last_shared_step)
        return theirs

    def commit(self, status: Status) -> int:
        """Send the newest and the best checkpoint, the records and the status. Return the step that is now safe."""
        local_steps = set(self.folder.checkpoints.steps())
        saved = last_saved_step(status, local_steps)
        best = status.best.get("step", saved)
        steps = {saved, best} & local_steps
        if saved:
            steps.add(saved)  # If this checkpoint is gone, the upload must fail, and not report the step as safe.
        with self._sending_checkpoints(steps):
            additions = self._additions(local_steps & self._complete.keys())
            self._send(self._records() | additions)
        self._check_owner()
        mirrored_status = status.replace(saved=saved, mirrored=saved, mirror_token="")
        self._put_record("status.json", mirrored_status.record())
        self._prune(best)
        return saved

    def send_checkpoint(self, step: int) -> None:
        """Send one checkpoint, unless the store already has it."""
        with self._sending_checkpoints([step]):
            pass

    def send_additions(self, step: int) -> None:
        """Send the files that a checkpoint has gained since it was uploaded."""
        if step in self._complete:
            self._send(self._additions([step]))

    def _note_unchanged_records(self, sizes: dict[str, int]) -> None:
        """Mark as sent each file that is older than this launch and has the same size in the store."""
        files = self._records() | self._additions(self.folder.checkpoints.steps())
        files.pop("config.yaml", None)  # This is the one record that a launch rewrites, and it may keep its size.
        for name, file in files.items():
            stat = file.version
            if stat.size == sizes.get(name) and stat.modified_ns < self._began_at:
                self._versions[name] = stat

    def _note_complete_checkpoints(self, sizes: dict[str, int], last_shared_step: float) -> None:
        """Find this run's checkpoints that have a manifest in the store, and every file that the manifest lists."""
        steps = []
        for name in sizes:
            step = step_in(name)
            if step is None or not name.endswith(MANIFEST):
                continue
            if step in self._complete or step <= last_shared_step:
                steps.append(step)
        manifest_names = [mirrored_name(step, MANIFEST) for step in steps]
        manifests = in_parallel(self._read_record, manifest_names)

        self._complete = {}
        for step, manifest in zip(steps, manifests, strict=True):
            checksums = manifest.get("sha256", {})
            files = _by_mirrored_name(step, checksums)
            if files and files.keys() <= sizes.keys():
                self._complete[step] = checksums
                self._versions |= files

    @contextmanager
    def _sending_checkpoints(self, steps: Iterable[int]) -> Iterator[None]:
        """Send the files of these checkpoints before the block, and their manifests after it."""
        store = self.folder.checkpoints
        # The files are hard-linked into this folder first, because the run may prune them during the upload.
        held = self.folder.path / ".uploading"
        shutil.rmtree(held, ignore_errors=True)
        try:
            new: dict[int, Checksums] = {}
            for step in steps:
                if self._complete.get(step) != read_checksums(store.path(step)):
                    new[step] = copy_checkpoint(store.path(step), held / str(step), link_or_copy)

            files: Files = {}
            manifests: Files = {}
            for step, checksums in new.items():
                only_gains_files = step in self._complete and self._complete[step].items() <= checksums.items()
                if not only_gains_files:
                    # Whatever the store has of this step is a partial upload, or comes from steps that were redone.
                    self._delete_checkpoints({step})
                folder = held / str(step)
                for name, file_hash in checksums.items():
                    files[mirrored_name(step, name, file_hash)] = _LocalFile(folder / name, file_hash)
                manifests[mirrored_name(step, MANIFEST)] = _LocalFile(folder / MANIFEST, checksums)

            self._send(files)
            yield
            self._send(self._additions(new))
            self._send(manifests)
            self._complete |= new
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def _records(self) -> Files:
        """Return the run's files, except checkpoints, the status, links, and hidden entries at the folder's top."""
        top = self.folder.path
        paths = {}
        for parent, folders, files in os.walk(top):
            if parent == str(top):
                folders[:] = _visible(folders, but_not=("checkpoints",))
                files = _visible(files, but_not=("status.json", OWNER))
            for name in files:
                if not name.endswith(".tmp"):
                    path = Path(parent, name)
                    paths[path.relative_to(top).as_posix()] = path
        return _existing_files(paths)

    def _additions(self, steps: Iterable[int]) -> Files:
        """Return the files that these checkpoints gained after their manifests were written."""
        paths = {}
        for step in steps:
            for name in (KEEP, NEXT_STEP):
                paths[mirrored_name(step, name)] = self.folder.checkpoints.path(step) / name
        return _existing_files(paths)

    def _send(self, files: Files) -> None:
        """Upload each file unless the store is known to have that version."""

        def send(name: str) -> None:
            path, version = files[name]
            with suppress(FileNotFoundError), path.open("rb") as file:  # A record may be gone since it was listed.
                self._versions[name] = None
                self.remote.put(name, file)
                self._versions[name] = version

        changed = [name for name, file in files.items() if self._versions.get(name) != file.version]
        if changed:
            self._check_owner()
            in_parallel(send, changed)

    def _prune(self, best: int) -> None:
        """Delete all checkpoints but the newest, the best and the milestones, and then any unused frozen weights."""
        kept_steps = set(sorted(self._complete)[-self._keep :])
        for step in self._complete:
            is_milestone = mirrored_name(step, KEEP) in self._versions
            if step == best or is_milestone:
                kept_steps.add(step)
        stored_steps = {step for step in map(step_in, self._versions) if step is not None}
        self._delete_checkpoints(stored_steps - kept_steps)

        in_use: set[str] = set()
        for step in kept_steps:
            in_use.update(_by_mirrored_name(step, self._complete[step]))
        frozen = {name for name in self._versions if name.startswith("checkpoints/frozen_")}
        self._delete(sorted(frozen - in_use))

    def _delete_checkpoints(self, steps: set[int]) -> None:
        for step in steps:
            self._complete.pop(step, None)
        manifests = []
        other_files = []
        for name in self._versions:
            if step_in(name) not in steps:
                continue
            if name.endswith(MANIFEST):
                manifests.append(name)
            else:
                other_files.append(name)
        self._delete(manifests)  # These go first, so that a half-deleted checkpoint never looks complete.
        self._delete(other_files)

    def _delete(self, names: list[str]) -> None:
        if not names:
            return
        self._check_owner()
        in_parallel(self.remote.delete, names)
        for name in names:
            del self._versions[name]

    def _check_owner(self) -> None:
        owner = self._read_record(OWNER)
        if not owner:
            raise StoreError(f"{self.remote.url} is gone.")
        if owner.get("token") != self.token:
            raise Superseded(owner.get("host"))

    def _their_status(self) -> Status:
        return Status.from_record(self._read_record("status.json"), f"{self.remote.url}/status.json")

    def _read_record(self, name: str) -> dict[str, Any]:
        """Return the content of a JSON file in the store, or {} if the file is missing or is not valid JSON."""
        try:
            return json.loads(self.remote.read(name) or "{}")
        except json.JSONDecodeError:
            return {}

    def _put_record(self, name: str, record: dict[str, Any]) -> None:
        text = strict_json(record, indent=1) + "\n"
        self.remote.put(name, io.BytesIO(text.encode()))


def _by_mirrored_name(step: int, checksums: Checksums) -> dict[str, str]:
    """Return a checkpoint's checksums, keyed by the names that its files have in the store."""
    return {mirrored_name(step, name, file_hash): file_hash for name, file_hash in checksums.items()}


def _visible(names: list[str], but_not: tuple[str, ...]) -> list[str]:
    return [name for name in names if not name.startswith(".") and name not in but_not]


def _existing_files(paths: dict[str, Path]) -> Files:
    """Return the paths that are regular files, each with its size and modification time as its version."""
    files = {}
    for name, path in paths.items():
        if not path.is_file() or path.is_symlink():
            continue
        try:
            stat = path.stat()
        except FileNotFoundError:  # The run has just deleted the file.
            continue
        files[name] = _LocalFile(path, _Stat(stat.st_size, stat.st_mtime_ns))
    return files
