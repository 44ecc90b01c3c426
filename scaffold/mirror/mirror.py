"""Decides where a run is mirrored and when it is uploaded. `upload.py` does the uploads, and `fetch.py` the reverse."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from scaffold.base import client
from scaffold.base.remote import Remote, StoreError
from scaffold.config.resolve import absolute_address
from scaffold.errors import Failure, Mistake, one_line
from scaffold.folder.checkpoints import Damaged
from scaffold.folder.folder import RunFolder
from scaffold.folder.status import Status
from scaffold.mirror.upload import Superseded, Upload

log = logging.getLogger(__name__)
POLL_SECONDS = 0.2
LONGEST_PAUSE = 5.0  # seconds between two attempts


def mirror_name(folder: Path) -> str:
    """Return a run's name in a mirror, which is its path after `outputs/`.

    A run outside `outputs/` is named by its folder, preceded by its sweep's folder if it is a job of a sweep.
    """
    for parent in folder.parents:
        if parent.name == "outputs":
            return folder.relative_to(parent).as_posix()
    for parent in folder.parents:
        if RunFolder(parent).holds_sweep():
            return folder.relative_to(parent.parent).as_posix()
    return folder.relative_to(folder.parent).as_posix()


def mirror_url(mirror: str, folder: Path) -> str:
    """Return the URL at which a run is kept, given the config's `mirror`."""
    root = absolute_address(mirror).removesuffix("/")
    return f"{root}/{mirror_name(folder)}"


def mirror_of(mirror: str, folder: Path) -> Remote:
    """Open a run's mirror. Raise a Mistake if the mirror would be the run's own folder, or lie inside it."""
    remote = Remote(mirror_url(mirror, folder))
    if remote.local_folder and remote.local_folder.is_relative_to(folder.resolve()):
        raise Mistake(
            f"mirror={mirror} leads to the run's own folder. To resume from a mirror, use resume=file://PATH."
        )
    return remote


class _RunState(NamedTuple):
    """Holds the facts about a run that call for a new upload whenever one of them changes."""

    saved: int
    best_steps: list[int]
    status: str
    is_ending: bool


class Mirror:
    """Uploads a run from a background thread.

    The thread polls the run's status, so training never waits for it, and a slow store skips to the newest checkpoint.
    """

    def __init__(self, upload: Upload, fetched_step: int = 0) -> None:
        self.upload = upload
        self.failure = ""  # why the last upload failed; empty if it succeeded
        self.superseded = ""  # what another launch has done to the mirror, if this one has had to stop uploading
        self._fetched_step = fetched_step  # the step that the mirror had when this launch started
        self._is_ending = threading.Event()
        self._thread = threading.Thread(target=self._upload_until_closed, name="mirror", daemon=True)
        self._has_scanned = False  # whether `upload` knows what the store holds
        self._uploaded: _RunState | None = None
        self._safe_step = 0

    def start(self, get_status: Callable[[], Status], update: Callable[[Status], None]) -> None:
        """Start the thread. It polls `get_status`, and reports each finished upload to `update`."""
        self._get_status = get_status
        self._update = update
        if get_status().mirrored > self._fetched_step:  # That was another mirror, or this one has lost the step.
            update(Status(mirrored=self._fetched_step))
        self._thread.start()

    def close(self) -> None:
        """Wait until everything is uploaded, or until the store has failed or been silent for `PATIENCE_SECONDS`."""
        self._give_up_at = time.monotonic() + client.PATIENCE_SECONDS
        self.upload.remote.hurry()
        self._is_ending.set()
        self._thread.join(2)
        if self._thread.is_alive():
            log.info("Waiting for the upload to %s", self.upload.remote.url)
        self._thread.join()

    def send_now(self) -> None:
        """Upload a run that has already ended, and wait for the upload."""
        folder = self.upload.folder

        def update(change: Status) -> None:
            folder.write_status(folder.status() | change)

        self.start(folder.status, update)
        self.close()

    def check_has_end(self, status: Status) -> None:
        """Raise a Failure unless a finished run's end is in the mirror. Whoever sees a 0 may delete the machine."""
        if self.failure:
            raise Failure(f"{self.failure} The run is finished on this disk; repeat the command here to upload it.")
        if self.superseded or self._safe_step > status.saved:
            with suppress(StoreError):
                if self.upload.has_end_of(status):
                    return
            raise Failure(
                f"The run is finished, but only on this disk. In {self.upload.remote.url}, "
                f"{self.superseded or 'another launch has saved a later step'}. "
                "Let that launch finish, or stop it and repeat the command here."
            )

    def _upload_until_closed(self) -> None:
        url = self.upload.remote.url
        pause = POLL_SECONDS
        while True:
            is_ending = self._is_ending.is_set()
            status = self._get_status()
            try:
                self._catch_up(status, is_ending)
            except Superseded as reason:
                log.warning("This launch stops uploading to %s, because %s.", url, reason)
                self.superseded = str(reason)
                self.failure = ""
                return
            except Exception as error:
                if isinstance(error, OSError | Damaged) and self._has_saved_since(status):
                    continue  # The run has pruned a checkpoint that was to be sent, so send the newer one.
                self._note_failure(error)
                pause = min(2 * pause, LONGEST_PAUSE)
                if not self._is_ending.is_set():
                    self._is_ending.wait(pause)
                elif time.monotonic() + pause > self._give_up_at and (is_ending or isinstance(error, StoreError)):
                    return
                else:
                    time.sleep(pause)
                continue

            if self.failure:
                log.info("The mirror works again.")
            self.failure = ""
            pause = POLL_SECONDS
            if is_ending:
                log.info("Step %d is safe at %s", self._safe_step, url)
                return
            self._is_ending.wait(pause)

    def _catch_up(self, status: Status, is_ending: bool) -> None:
        if not self._has_scanned:
            self.upload.scan(status)
            self._has_scanned = True
            self._uploaded = None
        state = _RunState(status.saved, status.best_steps, status.status, is_ending)
        if state != self._uploaded:
            self._safe_step = self.upload.commit(status)
            self._update(Status(mirrored=self._safe_step, mirror_token=self.upload.token))
            self._uploaded = state
        if self._safe_step == status.saved:  # A checkpoint gets its fingerprint one step after it is saved.
            self.upload.send_additions([status.saved])

    def _has_saved_since(self, earlier: Status) -> bool:
        now = self._get_status()
        return (now.saved, now.best_steps) != (earlier.saved, earlier.best_steps)

    def _note_failure(self, error: Exception) -> None:
        cause = one_line(error).rstrip(".")
        if not self.failure and not self._is_ending.is_set():
            log.warning("The mirror fails. Training continues, and the upload will be retried. %s.", cause)
        self.failure = f"The last upload failed, and the mirror has step {self._get_status().mirrored}. {cause}."
        self._has_scanned = False


def send_sweep(remote: Remote, folder: Path) -> None:
    """Upload a sweep's own files, if they exist. Each job uploads its folder itself."""
    remote.hurry()
    for name in ("sweep.json", "summary.csv"):
        with suppress(FileNotFoundError), (folder / name).open("rb") as file:
            remote.put(name, file)
