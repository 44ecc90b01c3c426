"""Bringing the copy of a run folder in a store up to date.

The copy is laid out as the folder is, but has no links, and frozen weights lie beside the checkpoints, once.

An upload goes in the order: checkpoints' files, records and curves, manifests, `status.json`, pruning. A checkpoint
counts only with its manifest, and up to the step that `status.json` has as `saved`. So a kill at any point leaves a
copy that resumes.

A store has no locks. Instead each launch writes a token of its own into OWNER, and stops writing once it finds another.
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
from typing import Any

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
from scaffold.folder.folder import OWNER, RunFolder
from scaffold.folder.status import Status

Files = dict[str, tuple[Path, Any]]  # by name in the store: the local file, and a stamp that changes whenever it does


class Superseded(Exception):
    """A newer launch owns the copy. The argument is its host."""


class Upload:
    """What one launch knows of the copy, and its changes to it. One thread makes all the calls."""

    def __init__(self, remote: Remote, folder: RunFolder, keep: int, token: str = "") -> None:
        self.remote = remote
        self.folder = folder
        self.token = token or secrets.token_hex(8)
        self._keep = keep
        self._began_at = time.time_ns()
        self._sent: dict[str, Any] = {}  # each file in the store, with its stamp if that is known
        self._whole: dict[int, Checksums] = {}  # the checkpoints there that count

    def claim(self, run_id: str) -> None:
        """Become the owner. This also shows that the store can be written."""
        if self._their_status().id not in ("", run_id):
            raise Mistake(f"{self.remote.url} holds another run. Choose another name.")
        self._put_record(OWNER, {"token": self.token, "host": platform.node()})

    def is_owner(self) -> bool:
        return self._read_record(OWNER).get("token") == self.token

    def take_stock(self, status: Status, first_step: int) -> Status:
        """Find what is there, and return its status. Checkpoints after the launch's `first_step` are not this run's."""
        root = self.remote.local_folder
        if not self._read_record(OWNER) and (root is None or root.parent.exists()):  # not under a mount that has gone
            self.claim(status.id)
        theirs = self._their_status()
        sizes = self.remote.sizes()
        self._sent = {name: self._sent.get(name) for name in sizes}
        local = self._records() | self._additions(self.folder.checkpoints.steps())
        for name, (_, stamp) in local.items() if status.continues(theirs) else ():
            size, changed_at = stamp
            # The config is the one record that a launch rewrites, and it may keep its size.
            if size == sizes.get(name) and changed_at < self._began_at and name != "config.yaml":
                self._sent[name] = stamp
        last_shared = min(theirs.saved, first_step, status.last_step_shared_with(theirs))
        steps = [step for name in sizes if (step := step_in(name)) is not None and name.endswith(MANIFEST)]
        steps = [step for step in steps if step in self._whole or step <= last_shared]
        manifests = in_parallel(lambda step: self._read_record(mirrored_name(step, MANIFEST)), steps)
        self._whole = {}
        for step, manifest in zip(steps, manifests, strict=True):
            files = {mirrored_name(step, *entry): entry[1] for entry in manifest.get("sha256", {}).items()}
            if files and files.keys() <= sizes.keys():
                self._whole[step] = manifest["sha256"]
                self._sent |= files
        return theirs

    def commit(self, status: Status) -> int:
        """Send the newest and the best checkpoint of this status, with the records. Returns the step that is safe."""
        steps = set(self.folder.checkpoints.steps())
        saved = status.saved or max(steps, default=0)  # The first release did not record it.
        best = status.best.get("step", saved)
        with self._sending(({saved, best} & steps) | ({saved} - {0})):
            self._send(self._records() | self._additions(steps & self._whole.keys()))
        self._check_owner()
        self._put_record("status.json", status.replace(saved=saved, mirrored=saved, mirror_token="").record())
        self._prune(best)
        return saved

    def send_checkpoint(self, step: int) -> None:
        with self._sending([step]):
            pass

    def send_additions(self, step: int) -> None:
        self._send(self._additions({step} & self._whole.keys()))

    @contextmanager
    def _sending(self, steps: Iterable[int]) -> Iterator[None]:
        """Send checkpoints' files before the block, and their manifests after. Links hold what the run may prune."""
        store = self.folder.checkpoints
        held = self.folder.path / ".uploading"
        shutil.rmtree(held, ignore_errors=True)
        try:
            steps = [step for step in steps if self._whole.get(step) != read_checksums(store.path(step))]
            new = {step: copy_checkpoint(store.path(step), held / str(step), link_or_copy) for step in steps}
            files: Files = {}
            for step, checksums in new.items():
                only_gains_files = step in self._whole and self._whole[step].items() <= checksums.items()
                if not only_gains_files:
                    self._delete_checkpoints({step})  # It is half of one, or is from steps that were done again.
                for name, digest in checksums.items():
                    files[mirrored_name(step, name, digest)] = held / str(step) / name, digest
            self._send(files)
            yield
            self._send(self._additions(new))
            self._send({mirrored_name(step, MANIFEST): (held / str(step) / MANIFEST, new[step]) for step in new})
            self._whole |= new
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def _records(self) -> Files:
        """All in the folder but the checkpoints, the status, links, and what is hidden at its top."""
        paths = {}
        for parent, folders, files in os.walk(top := self.folder.path):
            if parent == str(top):
                folders[:] = [name for name in folders if name != "checkpoints" and not name.startswith(".")]
                files = [name for name in files if name not in ("status.json", OWNER) and not name.startswith(".")]
            for path in (Path(parent, name) for name in files if not name.endswith(".tmp")):
                paths[path.relative_to(top).as_posix()] = path
        return _stamped(paths)

    def _additions(self, steps: Iterable[int]) -> Files:
        """The files that a checkpoint gets after its manifest."""
        store = self.folder.checkpoints
        names = [(step, name) for step in steps for name in (KEEP, NEXT_STEP)]
        return _stamped({mirrored_name(step, name): store.path(step) / name for step, name in names})

    def _send(self, files: Files) -> None:
        def send(name: str) -> None:
            path, stamp = files[name]
            with suppress(FileNotFoundError), path.open("rb") as file:  # A record may have gone since it was listed.
                self._sent[name] = None
                self.remote.put(name, file)
                self._sent[name] = stamp

        if changed := [name for name, (_, stamp) in files.items() if self._sent.get(name) != stamp]:
            self._check_owner()
            in_parallel(send, changed)

    def _prune(self, best: int) -> None:
        kept = {step for step in self._whole if step == best or mirrored_name(step, KEEP) in self._sent}
        kept.update(sorted(self._whole)[-self._keep :])
        self._delete_checkpoints({step for step in map(step_in, self._sent) if step is not None} - kept)
        in_use = {mirrored_name(step, *entry) for step in kept for entry in self._whole[step].items()}
        self._delete([name for name in self._sent if name.startswith("checkpoints/frozen_") and name not in in_use])

    def _delete_checkpoints(self, steps: set[int]) -> None:
        names = [name for name in self._sent if step_in(name) in steps]
        self._whole = {step: checksums for step, checksums in self._whole.items() if step not in steps}
        self._delete([name for name in names if name.endswith(MANIFEST)])
        self._delete([name for name in names if not name.endswith(MANIFEST)])

    def _delete(self, names: list[str]) -> None:
        if names:
            self._check_owner()
            in_parallel(self.remote.delete, names)
        for name in names:
            del self._sent[name]

    def _check_owner(self) -> None:
        owner = self._read_record(OWNER)
        if not owner:
            raise StoreError(f"{self.remote.url} is gone.")
        if owner.get("token") != self.token:
            raise Superseded(owner.get("host"))

    def _their_status(self) -> Status:
        return Status.from_record(self._read_record("status.json"), f"{self.remote.url}/status.json")

    def _read_record(self, name: str) -> dict[str, Any]:
        with suppress(json.JSONDecodeError):
            return json.loads(self.remote.read(name) or "{}")
        return {}

    def _put_record(self, name: str, record: dict[str, Any]) -> None:
        self.remote.put(name, io.BytesIO(strict_json(record, indent=1).encode() + b"\n"))


def _stamped(paths: dict[str, Path]) -> Files:
    files = {}
    for name, path in paths.items():
        with suppress(FileNotFoundError):
            if path.is_file() and not path.is_symlink():
                files[name] = path, ((found := path.stat()).st_size, found.st_mtime_ns)
    return files
