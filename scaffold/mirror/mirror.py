"""Decides where a run is mirrored and when it is uploaded. `upload.py` does the uploads, and `fetch.py` the reverse."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from scaffold.base.remote import Remote, StoreError
from scaffold.config.resolve import absolute_address
from scaffold.errors import Mistake, one_line
from scaffold.folder.checkpoints import KEEP
from scaffold.folder.folder import RunFolder
from scaffold.folder.status import Status
from scaffold.mirror.upload import Superseded, Upload

log = logging.getLogger(__name__)
POLL_SECONDS = 0.2
LONGEST_PAUSE = 5.0  # seconds between two attempts
PATIENCE_SECONDS = 20.0  # A launch that is ending keeps retrying a failing store for this long.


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
    best_step: int | None
    status: str
    is_ending: bool


class Mirror:
    """Uploads a run from a background thread.

    The thread polls the run's status, so training never waits for it, and a slow store skips to the newest checkpoint.
    """

    def __init__(self, upload: Upload, fetched_step: int = 0) -> None:
        self.upload = upload
        self.failure = ""  # why the last upload failed; empty if it succeeded
        self.superseded_by: str | None = None  # the host of a newer launch that has taken the mirror over
        self._fetched_step = fetched_step  # the step that the mirror had when this launch started
        self._is_ending = threading.Event()
        self._thread = threading.Thread(target=self._upload_until_closed, name="mirror", daemon=True)
        self._has_scanned = False  # whether `upload` knows what the store holds
        self._uploaded: _RunState | None = None
        self._step_to_pass = -1  # If the mirror is ahead at this step, uploads wait until the run has passed it.
        self._is_milestone_sent: dict[int, bool] = {}  # by step

    def start(self, get_status: Callable[[], Status], update: Callable[[Status], None]) -> None:
        """Start the thread. It polls `get_status`, and reports each finished upload to `update`."""
        self._get_status = get_status
        self._update = update
        self._first_step = get_status().saved
        self._thread.start()

    def close(self) -> None:
        """Wait until everything is uploaded, or until the store has failed for `PATIENCE_SECONDS`."""
        self._ended_at = time.monotonic()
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

    def _upload_until_closed(self) -> None:
        url = self.upload.remote.url
        pause = POLL_SECONDS
        while True:
            is_ending = self._is_ending.is_set()
            status = self._get_status()
            try:
                self._catch_up(status, is_ending)
            except Superseded as host:
                log.warning("A newer launch, on %s, now owns the mirror %s, so this one stops uploading.", host, url)
                self.superseded_by = str(host)
                self.failure = ""
                return
            except Exception as error:
                has_saved_since = status.saved != self._get_status().saved
                if has_saved_since and not isinstance(error, StoreError):
                    continue  # The run has pruned the checkpoint that was to be sent, so send the newer one.
                self._note_failure(error)
                pause = min(2 * pause, LONGEST_PAUSE)
                if not is_ending:
                    self._is_ending.wait(pause)
                elif time.monotonic() > self._ended_at + PATIENCE_SECONDS:
                    return
                else:
                    time.sleep(pause)
                continue

            if self.failure:
                log.info("The mirror works again.")
            self.failure = ""
            pause = POLL_SECONDS
            if not all(self._is_milestone_sent.values()):
                continue
            if is_ending:
                safe_step = max(self._get_status().mirrored, self._step_to_pass)
                log.info("Step %d is safe at %s", safe_step, url)
                return
            self._is_ending.wait(pause)

    def _catch_up(self, status: Status, is_ending: bool) -> None:
        """Send the newest state and then one milestone, so that neither kind delays the other for long."""
        if not self._has_scanned:
            self._scan(status)
        if status.saved <= self._step_to_pass and status.status != "finished":
            return
        state = _RunState(status.saved, status.best.get("step"), status.status, is_ending)
        if state != self._uploaded:
            safe_step = self.upload.commit(status)
            self._update(Status(mirrored=safe_step, mirror_token=self.upload.token))
            self._uploaded = state
            self._step_to_pass = -1
            self._find_milestones(up_to=status.saved)
        self._send_one_milestone()
        self.upload.send_additions(status.saved)  # A checkpoint gets its fingerprint one step after it is saved.

    def _scan(self, status: Status) -> None:
        """Find out what the store holds, at the start and after each failure."""
        theirs = self.upload.scan_store(status, self._first_step)
        self._has_scanned = True
        self._uploaded = None
        self._is_milestone_sent = {}
        if theirs.saved > max(self._fetched_step, status.saved):  # Another launch saved while this one was starting.
            self._step_to_pass = theirs.saved

    def _find_milestones(self, up_to: int) -> None:
        store = self.upload.folder.checkpoints
        for step in store.steps():
            if step <= up_to and (store.path(step) / KEEP).exists():
                self._is_milestone_sent.setdefault(step, False)

    def _send_one_milestone(self) -> None:
        for step, is_sent in self._is_milestone_sent.items():
            if not is_sent:
                self.upload.send_checkpoint(step)
                self._is_milestone_sent[step] = True
                return

    def _note_failure(self, error: Exception) -> None:
        cause = one_line(error).rstrip(".")
        if not self.failure and not self._is_ending.is_set():
            log.warning("The mirror fails. Training continues, and the upload will be retried. %s.", cause)
        self.failure = f"The last upload failed, and the mirror has step {self._get_status().mirrored}. {cause}."
        self._has_scanned = False


def send_sweep(remote: Remote, folder: Path) -> None:
    """Upload a sweep's own files, if they exist. Each job uploads its folder itself."""
    for name in ("sweep.json", "summary.csv"):
        with suppress(FileNotFoundError), (folder / name).open("rb") as file:
            remote.put(name, file)
