"""`mirror=URL`: where a run is kept, and the thread that uploads it. `fetch.py` brings it back."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from scaffold.base.remote import Remote, StoreError
from scaffold.config.resolve import typed_address
from scaffold.errors import Mistake, one_line
from scaffold.folder.checkpoints import KEEP
from scaffold.folder.folder import RunFolder
from scaffold.folder.status import Status
from scaffold.mirror.upload import Superseded, Upload

log = logging.getLogger(__name__)
POLL_SECONDS = 0.2
LONGEST_PAUSE = 5.0  # seconds between two attempts
PATIENCE_SECONDS = 20.0  # for which a launch that is ending goes on trying a store that fails


def mirror_name(folder: Path) -> str:
    """The path after `outputs/`. Elsewhere it is the folder's name, after its sweep's if it has one."""
    for parent in folder.parents:
        if parent.name == "outputs":
            return folder.relative_to(parent).as_posix()
    top = next((parent for parent in folder.parents if RunFolder(parent).holds_sweep()), folder)
    return folder.relative_to(top.parent).as_posix()


def mirror_url(mirror: str, folder: Path) -> str:
    return f"{typed_address(mirror).removesuffix('/')}/{mirror_name(folder)}"


def mirror_of(mirror: str, folder: Path) -> Remote:
    remote = Remote(mirror_url(mirror, folder))
    if remote.local_folder and remote.local_folder.is_relative_to(folder.resolve()):
        raise Mistake(f"mirror={mirror} leads to the run's own folder. To go on from a mirror, use resume=file://PATH.")
    return remote


class Mirror:
    """Uploads in the background. It looks at the run's status, so nothing waits for it, and the newest always wins."""

    def __init__(self, upload: Upload, fetched_step: int = 0) -> None:
        self.upload = upload
        self.failure = ""  # why the last upload has not arrived
        self._fetched_step = fetched_step  # what the mirror had when this launch looked
        self._is_ending = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="mirror", daemon=True)
        self._committed: object = None  # the part of the status that the last upload was for; None: unknown
        self._step_to_pass = -1
        self._milestones: dict[int, bool] = {}  # whether each has been sent

    def start(self, get_status: Callable[[], Status], update: Callable[[Status], None]) -> None:
        self._get_status = get_status
        self._update = update
        self._first_step = get_status().saved
        self._thread.start()

    def close(self) -> None:
        """Wait until all has arrived, or the store has failed for `PATIENCE_SECONDS`."""
        self._ended_at = time.monotonic()
        self._is_ending.set()
        self._thread.join(2)
        if self._thread.is_alive():
            log.info("Waiting for the upload to %s", self.upload.remote.url)
        self._thread.join()

    def send_now(self) -> None:
        """For a run that has ended."""
        folder = self.upload.folder
        self.start(folder.status, lambda change: folder.write_status(folder.status() | change))
        self.close()

    def _keep_up(self) -> None:
        url = self.upload.remote.url
        pause = POLL_SECONDS
        while True:
            is_ending = self._is_ending.is_set()
            status = self._get_status()
            try:
                self._catch_up(status, is_ending)
            except Superseded as host:
                log.warning("A newer launch, on %s, now owns the mirror %s, so this one stops uploading.", host, url)
                self.failure = ""
                return
            except Exception as error:
                if isinstance(error, StoreError) or status.saved == self._get_status().saved:  # Else it was pruned.
                    self._note_failure(one_line(error).rstrip("."))
                    if is_ending and time.monotonic() > self._ended_at + PATIENCE_SECONDS:
                        return
                    pause = min(2 * pause, LONGEST_PAUSE)
                    (time.sleep if is_ending else self._is_ending.wait)(pause)
                continue
            if self.failure:
                log.info("The mirror works again.")
            self.failure = ""
            pause = POLL_SECONDS
            if all(self._milestones.values()):
                if is_ending:
                    log.info("Step %d is safe at %s", max(self._get_status().mirrored, self._step_to_pass), url)
                    return
                self._is_ending.wait(pause)

    def _catch_up(self, status: Status, is_ending: bool) -> None:
        """Send the newest state, and then one milestone, so that neither kind holds up the other for long."""
        if self._committed is None:
            theirs = self.upload.take_stock(status, self._first_step)
            self._milestones = {}
            self._committed = ()
            if theirs.saved > max(self._fetched_step, status.saved):  # It was saved while this launch started.
                self._step_to_pass = theirs.saved
        if status.saved <= self._step_to_pass and status.status != "finished":
            return
        store = self.upload.folder.checkpoints
        state = status.saved, status.best.get("step"), status.status, is_ending
        if state != self._committed:
            self._update(Status(mirrored=self.upload.commit(status), mirror_token=self.upload.token))
            self._committed = state
            self._step_to_pass = -1
            new = [step for step in store.steps() if step <= status.saved and step not in self._milestones]
            self._milestones |= {step: False for step in new if (store.path(step) / KEEP).exists()}
        if waiting := [step for step, is_sent in self._milestones.items() if not is_sent]:
            self.upload.send_checkpoint(waiting[0])
            self._milestones[waiting[0]] = True
        self.upload.send_additions(status.saved)  # The fingerprint comes a step after its checkpoint.

    def _note_failure(self, cause: str) -> None:
        if not self.failure and not self._is_ending.is_set():
            log.warning("The mirror fails. Training goes on, and the upload is tried again. %s.", cause)
        self.failure = f"The last upload failed, and the mirror has step {self._get_status().mirrored}. {cause}."
        self._committed = None


def send_sweep(remote: Remote, folder: Path) -> None:
    for name in ("sweep.json", "summary.csv"):
        with suppress(FileNotFoundError), (folder / name).open("rb") as file:
            remote.put(name, file)
