"""Brings the copy of a run folder in a store up to date.

The copy has the folder's layout, except that it has no links and keeps frozen weights once, beside the checkpoints.

Readers use a checkpoint only if it has its manifest and is no newer than the `saved` step in `status.json`. An upload
sends the records, then each missing checkpoint with its manifest last, and then the status. Only then does it prune.
So after a kill at any point, the copy has the step that its status names, and the best and the milestones up to it.

A checkpoint up to that step is never replaced unless it is broken. A later one is *stale*: its upload was cut off, and
the steps may since have been done otherwise. It is removed when the run passes its step.

A store has no locks. Instead, each launch writes its own token into OWNER, and stops writing once it finds another.
"""

import io
import json
import logging
import platform
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from scaffold.base.remote import Remote, StoreError, in_parallel
from scaffold.errors import Mistake
from scaffold.files import strict_json
from scaffold.folder.checkpoints import (
    KEEP,
    MANIFEST,
    NEXT_STEP,
    Checksums,
    Damaged,
    check_files,
    copy_checkpoint,
    link_or_copy,
    mirrored_name,
    read_checksums,
    step_in,
)
from scaffold.folder.download import FROZEN_FILE, OWNER
from scaffold.folder.folder import RunFolder
from scaffold.folder.status import Status
from scaffold.folder.upgrade import last_saved_step
from scaffold.mirror.files import UPLOADING, Files, LocalFile, additions_to, other_runs_among, records_of

log = logging.getLogger(__name__)


class Superseded(Exception):
    """Another launch has the copy, so this one must leave it alone. The argument says what that launch has done."""


class Upload:
    """Tracks what the store holds for one launch, and changes it. All calls must come from one thread.

    `damaged` has the steps that the store had when the launch began, and that it found unusable.
    """

    def __init__(
        self, remote: Remote, folder: RunFolder, keep: int, token: str = "", damaged: range = range(0)
    ) -> None:
        self.remote = remote
        self.folder = folder
        self.token = token or secrets.token_hex(8)
        self._keep = keep
        self._damaged = damaged
        self._theirs = Status()  # the store's status
        self._versions: dict[str, Any] = {}  # the version of each file in the store, or None if it is unknown
        self._complete: dict[int, Checksums] = {}  # this run's complete checkpoints in the store, by step
        self._stale: set[int] = set()
        self._has_warned = False

    def claim(self, status: Status) -> None:
        """Make this launch the owner of the copy. This also proves that the store is writable."""
        theirs = self._their_status(status)
        if theirs.id not in ("", status.id):
            raise Mistake(f"{self.remote.url} holds another run. Choose another name.")
        if status.status == "running" and status.replace(saved=sys.maxsize).has_diverged_from(theirs):
            raise Mistake(
                f"Another launch has saved step {theirs.saved} in {self.remote.url} while this one was starting. "
                "Stop that launch, and repeat the command."
            )
        self._put_record(OWNER, {"token": self.token, "host": platform.node()})

    def is_owner(self) -> bool:
        """Return whether the copy still has this launch's token."""
        return self._read_record(OWNER).get("token") == self.token

    def has_end_of(self, status: Status) -> bool:
        """Return whether another launch has finished the run in the store, with the same training."""
        theirs = self._their_status(status)
        is_same_run = theirs.id == status.id and not status.has_diverged_from(theirs)
        return is_same_run and theirs.status == "finished" and theirs.saved >= status.saved

    def scan(self, status: Status) -> None:
        """Find out what the store holds. Call this at first, and after each failure."""
        local_folder = self.remote.local_folder
        is_unmounted = local_folder is not None and not local_folder.parent.exists()
        if not self._read_record(OWNER) and not is_unmounted:
            self.claim(status)
        self._check_owner()
        theirs = self._their_status(status)
        if "saved" not in vars(theirs):  # It is lost, or of release 0.1. The launch has fetched by the checkpoints.
            theirs = status.replace(saved=max(self._theirs.saved, status.launches[-1].step), updated=0.0)
        self._theirs = theirs

        sizes = self.remote.sizes()
        other_runs = other_runs_among(sizes)
        with suppress(StoreError):  # This takes rights that the upload itself does not need.
            self.remote.discard_unfinished(except_in=other_runs)
        self._versions = {name: self._versions.get(name) for name in sizes if not name.startswith(other_runs)}
        self._note_checkpoints(sizes)
        if status.continues(theirs):
            self._note_unchanged_records(sizes)
        if local_folder is not None:  # If that was once the run's own folder, its links would now mislead.
            for link in ("latest", "best"):
                with suppress(OSError):
                    (local_folder / "checkpoints" / link).unlink()

    def commit(self, status: Status) -> int:
        """Bring the store up to this status, unless it is further on. Return the step that it then has."""
        saved = last_saved_step(status, self.folder.checkpoints.steps())
        status = status.replace(saved=saved, mirrored=saved, mirror_token="")
        if status.has_diverged_from(self._theirs):
            raise Superseded(f"another launch has trained differently, up to step {self._theirs.saved}")
        if self._theirs.saved > saved:  # Another launch saved while this one was starting.
            return self._theirs.saved

        best = status.best_steps
        with self._holding_checkpoints(saved, best) as held:
            self._send(records_of(self.folder.path))
            for step in sorted(self._stale):
                if step <= saved:
                    self._remove_checkpoint(step)
            for step, folder in held.items():
                self._send_checkpoint(step, folder)
        self.send_additions(self._complete)
        self._check_owner()
        self._put_record("status.json", status.record())
        self._theirs = status
        self._prune(saved, best)
        return saved

    def send_additions(self, steps: Iterable[int]) -> None:
        """Send the files that these checkpoints have gained since they were uploaded."""
        self._send(self._additions(steps))

    def _additions(self, steps: Iterable[int]) -> Files:
        files: Files = {}
        for step in self._complete.keys() & set(steps):
            files |= additions_to(self.folder.checkpoints.path(step), self._complete[step])
        return files

    def _note_unchanged_records(self, sizes: dict[str, int]) -> None:
        """Mark as sent each file that is older than the store's status, and has the same size there."""
        for name, file in (records_of(self.folder.path) | self._additions(self._complete)).items():
            if file.version.size == sizes.get(name) and file.version.modified_ns < self._theirs.updated * 1e9:
                self._versions[name] = file.version

    def _note_checkpoints(self, sizes: dict[str, int]) -> None:
        """Find the checkpoints that are complete, and those that are stale."""
        steps = sorted(self._stored_steps())
        manifests = in_parallel(self._read_record, [mirrored_name(step, MANIFEST) for step in steps])
        self._complete = {}
        self._stale = set()
        for step, manifest in zip(steps, manifests, strict=True):
            checksums = manifest.get("sha256") or {}
            is_on_disk = bool(checksums) and checksums.items() <= self._local_checksums(step).items()
            if not is_on_disk and (step > self._theirs.saved or not self._theirs.saved):
                self._stale.add(step)
            elif checksums and self._has_all_files(step, checksums, sizes, is_on_disk):
                self._complete[step] = checksums
        for name in self._versions:
            is_of_complete_step = step_in(name) in self._complete
            if (step_in(name) is not None and not is_of_complete_step) or FROZEN_FILE.fullmatch(name):
                self._versions[name] = None
        for step, checksums in self._complete.items():
            files = _by_mirrored_name(step, checksums)
            self._versions |= {name: file_hash for name, file_hash in files.items() if name in sizes}

    def _has_all_files(self, step: int, checksums: Checksums, sizes: dict[str, int], is_on_disk: bool) -> bool:
        """Return whether each file is in the store, with the size that it has in a sound checkpoint on the disk."""
        local = self.folder.checkpoints.path(step)
        stored = {}
        for name, file_hash in checksums.items():
            size_in_run_folder = sizes.get(f"checkpoints/{local.name}/{name}")
            stored[name] = sizes.get(mirrored_name(step, name, file_hash), size_in_run_folder)
        if not all(stored.values()):
            return False
        with suppress(OSError, Damaged):
            if is_on_disk and any((local / name).stat().st_size != size for name, size in stored.items()):
                check_files(local)
                return False
        return True

    def _local_checksums(self, step: int) -> Checksums:
        try:
            return read_checksums(self.folder.checkpoints.path(step))
        except Damaged:
            return {}

    @contextmanager
    def _holding_checkpoints(self, saved: int, best: list[int]) -> Iterator[dict[int, Path]]:
        """Yield links to the checkpoints that the store needs, oldest first. The run may prune the originals."""
        store = self.folder.checkpoints
        held = self.folder.path / UPLOADING
        shutil.rmtree(held, ignore_errors=True)
        try:
            milestones = [step for step in store.steps() if (store.path(step) / KEEP).exists()]
            folders = {}
            for step in sorted({saved, *best, *(step for step in milestones if step not in self._complete)}):
                checksums = self._local_checksums(step)
                if step > saved or (step in self._complete and not checksums.items() > self._complete[step].items()):
                    continue
                if checksums:
                    folders[step] = held / str(step)
                    copy_checkpoint(store.path(step), folders[step], link_or_copy)
                elif step and (step == saved or (step in best and step not in self.folder.status().best_steps)):
                    raise Damaged(f"{store.path(step)} is gone or damaged.")
            yield folders
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def _send_checkpoint(self, step: int, folder: Path) -> None:
        checksums = read_checksums(folder)
        if step not in self._complete and step in self._stored_steps():
            check_files(folder)  # What is there is broken, but must not make way for something worse.
            self._remove_checkpoint(step)
        files = additions_to(self.folder.checkpoints.path(step), checksums)
        for name, file_hash in checksums.items():
            files[mirrored_name(step, name, file_hash)] = LocalFile(folder / name, file_hash)
        self._send(files)
        self._send({mirrored_name(step, MANIFEST): LocalFile(folder / MANIFEST, checksums)})
        self._complete[step] = checksums

    def _send(self, files: Files) -> None:
        """Upload each file unless the store is known to have that version."""

        def send(name: str) -> None:
            path, version = files[name]
            try:
                with path.open("rb") as file:
                    self._versions[name] = None
                    self.remote.put(name, file)
                self._versions[name] = version
            except (FileNotFoundError, StoreError):
                if path.exists() or UPLOADING in path.parts:  # Otherwise the run has deleted it since it was listed.
                    raise

        changed = [name for name, file in files.items() if self._versions.get(name) != file.version]
        if changed:
            self._check_owner()
            in_parallel(send, changed)

    def _remove_checkpoint(self, step: int) -> None:
        """Delete a checkpoint. In a store that may not delete, empty the files that give it a meaning."""
        try:
            self._delete_checkpoints([step])
        except StoreError:
            for name in (mirrored_name(step, MANIFEST), mirrored_name(step, NEXT_STEP)):
                if name in self._versions:
                    self.remote.put(name, io.BytesIO())
            self._versions |= {name: None for name in self._versions if step_in(name) == step}
        self._stale.discard(step)

    def _prune(self, saved: int, best: list[int]) -> None:
        """Delete the checkpoints up to `saved` but the newest, the best and the milestones, and unused weights."""
        newest = sorted(step for step in self._complete if step <= saved)[-self._keep :]
        unwanted = []
        for step in self._stored_steps():
            if step < saved and step not in (*newest, *best) and mirrored_name(step, KEEP) not in self._versions:
                unwanted.append(step)
        try:
            self._delete_checkpoints(unwanted)
            if self._stored_steps() <= self._complete.keys():
                in_use = {name for step, files in self._complete.items() for name in _by_mirrored_name(step, files)}
                self._delete([name for name in self._versions.keys() - in_use if FROZEN_FILE.fullmatch(name)])
        except StoreError as error:  # A bucket of backups often lacks the right to delete.
            if not self._has_warned:
                log.warning("Old checkpoints stay in the mirror. %s", error)
            self._has_warned = True

    def _stored_steps(self) -> set[int]:
        return {step for step in map(step_in, self._versions) if step is not None}

    def _delete_checkpoints(self, steps: list[int]) -> None:
        names = [name for name in self._versions if step_in(name) in steps]
        for step in steps:
            self._complete.pop(step, None)
        # The manifests go first, so that a half-deleted checkpoint never looks complete.
        self._delete([name for name in names if name.endswith(MANIFEST)])
        self._delete([name for name in names if not name.endswith(MANIFEST)])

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
            raise Superseded(f"a newer launch, on {owner.get('host')}, has taken it over")

    def _their_status(self, ours: Status) -> Status:
        """Return the store's status. Until this launch has written it, it may name a step that is damaged."""
        theirs = Status.from_record(self._read_record("status.json"), f"{self.remote.url}/status.json")
        if theirs.saved in self._damaged and not theirs.continues(ours):
            return theirs.replace(saved=self._damaged.start - 1)
        return theirs

    def _read_record(self, name: str) -> dict[str, Any]:
        """Return the content of a JSON file in the store, or {} if the file is missing or holds no JSON object."""
        content = self.remote.read(name)
        try:
            record = json.loads(content or "{}")
        except ValueError:
            return {}
        return record if isinstance(record, dict) else {}

    def _put_record(self, name: str, record: dict[str, Any]) -> None:
        text = strict_json(record, indent=1) + "\n"
        self.remote.put(name, io.BytesIO(text.encode()))


def _by_mirrored_name(step: int, checksums: Checksums) -> dict[str, str]:
    """Return a checkpoint's checksums, keyed by the names that its files have in the store."""
    return {mirrored_name(step, name, file_hash): file_hash for name, file_hash in checksums.items()}
