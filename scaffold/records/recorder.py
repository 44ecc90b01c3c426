"""Write `status.json`, and record each launch's config, machine and code in the run folder."""

import hashlib
import logging
import os
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from scaffold.base.findings import allowed_so_far
from scaffold.base.formats import flatten
from scaffold.base.pinning import Pin, share
from scaffold.base.secrecy import environment_variables
from scaffold.building.device import gpu_name
from scaffold.config.changes import describe, masked_changes
from scaffold.config.schema import FREE, on_resume
from scaffold.distributed import main_only
from scaffold.distributed.collectives import broadcast_object, is_main
from scaffold.files import strict_json, write_text
from scaffold.folder.code import ARCHIVE, HASHES, Code, changed_files, describe_drift, hashes_of, load_code
from scaffold.folder.folder import LAUNCH_RECORD, RunFolder
from scaffold.folder.status import History, Launch, Status
from scaffold.loading.plan import Sizes
from scaffold.records.code import snapshot_code, store_code
from scaffold.records.earlier_code import is_from_earlier_release
from scaffold.records.sources import current_hashes

log = logging.getLogger(__name__)
REFRESH_SECONDS = 2


class Recorder:
    """A recorder keeps the run folder's records up to date. Every rank has one, but only rank 0's writes."""

    def __init__(self, folder: RunFolder, status: Status, history: History, pin: Pin, env: str) -> None:
        self.folder = folder
        self.status = status
        self.history = history
        self.pin = pin
        self.env = env  # the text of env.txt
        self.has_begun = False  # True once this launch has started to write into the folder
        self._refreshed_at = 0.0
        self._code: Code = {}  # Rank 0 has this launch's code here, if no earlier launch has recorded it.
        # Both the training loop and the checkpoint thread update the status. One extra thread orders their writes.
        self._thread = ThreadPoolExecutor(1, "status")

    def describe_launch(self, config: dict[str, Any], device: torch.device, step: int, sizes: Sizes) -> Launch:
        """Return this launch's entry for `status.json`, without writing anything. Every rank must call this.

        Its `edited` names all the files that differ from the last launch's.
        """
        launch = None
        if is_main():
            launch = Launch(
                time=datetime.now().astimezone().isoformat(timespec="seconds"),
                host=platform.node(),
                step=step,
                processes=self.history.processes,
                threads=torch.get_num_threads(),
                cpu_kernels=torch.backends.cpu.get_cpu_capability(),
                gpu=gpu_name(device),
                environment=_environment_hashes(config, self.status.salt),
                changes=masked_changes(self.history.changes),
                sizes=[list(pair) for pair in sizes],
                verified=None,
            )
            launch |= self._compare_with_last_launch(launch)
        return broadcast_object(launch)

    @main_only
    def begin_launch(self, config: dict[str, Any], launch: Launch, progress: Status) -> None:
        """Record this launch's config, environment and code. Log a warning for what differs from the last launch."""
        history = self.history
        is_first_launch = not history.earlier
        launch_folder = self.folder.launch(history.number)
        launch_folder.mkdir(parents=True, exist_ok=True)
        self._record_code(self.folder.path / launch.code)
        for line in launch.drift:
            log.warning("Changed since the last launch, %s", line)
        if history.changes:
            log.info("Changed after step %d: %s", launch.step, describe(history.changes))

        config_text = OmegaConf.to_yaml(config)
        self._write_env_and_config(launch_folder, config_text)
        if is_first_launch:
            self._write_env_and_config(self.folder.path, config_text)

        self.status = self.status.running(launch) | self._stamped(progress)
        launch_record = strict_json(self.status.launch_record(), indent=1)
        write_text(launch_folder / LAUNCH_RECORD, launch_record + "\n")
        self.folder.write_status(self.status)
        if not is_first_launch:
            # The status is written first, so that a kill cannot leave a changed config in a run marked as finished.
            write_text(self.folder.path / "config.yaml", config_text)

    @main_only
    def update(self, change: Status) -> None:
        """Change fields of `status.json`, and wait until they are on the disk."""
        self._thread.submit(self._write, change).result()

    @main_only
    def refresh(self, change: Status) -> None:
        """Report progress to people who watch the run. Unlike `update`, write only every few seconds and never wait."""
        if time.monotonic() - self._refreshed_at > REFRESH_SECONDS:
            self._refreshed_at = time.monotonic()
            self._thread.submit(self._write, change)

    @main_only
    def record_verification(self, verdict: Launch) -> None:
        """Add the result of verifying the resume to this launch's entry in `status.json`."""
        this_launch = self.status.launches[-1] | verdict
        self.update(Status(launches=[*self.history.earlier, this_launch]))

    def close(self) -> None:
        """Wait for the pending writes, and end the thread that makes them."""
        self._thread.shutdown()

    def _compare_with_last_launch(self, launch: Launch) -> Launch:
        """Return the fields `code`, `drift` and `edited`. Unchanged code is not recorded again."""
        self._code = snapshot_code(self.pin)
        if not self.history.earlier:
            return Launch(code="code", drift=[])
        last_launch = self.history.earlier[-1]
        last_code = load_code(self.folder.path / last_launch.code)
        last_hashes = hashes_of(last_code)
        code = self._code | {HASHES: strict_json(current_hashes(self.pin, last_hashes)).encode()}
        drift = describe_drift(last_code, code)

        code_folder = f"launches/{self.history.number}/code"
        has_same_files = last_hashes.items() >= hashes_of(self._code).items()
        if not drift and has_same_files and (self.folder.path / last_launch.code / ARCHIVE).exists():
            code_folder = last_launch.code
            self._code = {}
        drift += launch.machine_drift(last_launch)
        fields = Launch(code=code_folder, drift=drift, edited=changed_files(last_code, code))
        if is_from_earlier_release(self.folder.path / last_launch.code):
            return fields.replace(is_upgrade=True)
        return fields

    def _record_code(self, code_folder: Path) -> None:
        if not self._code:
            share(self.pin, str(code_folder / ARCHIVE))
            return
        for name, reason in store_code(self._code, self.pin, code_folder).items():
            log.info("%s %s, so it is left out of the recorded code.", name, reason)

    def _write_env_and_config(self, folder: Path, config_text: str) -> None:
        write_text(folder / "env.txt", self.env)
        write_text(folder / "config.yaml", config_text)

    def _write(self, change: Status) -> None:
        self.status |= self._stamped(change)
        if self.has_begun:
            self.folder.write_status(self.status)

    def _stamped(self, change: Status) -> Status:
        """Add the time to a change, and any finding that has been allowed since the last write."""
        allowed = sorted({*self.status.allowed, *allowed_so_far()})
        if allowed:
            change = change.replace(allowed=allowed)
        return change.replace(updated=time.time())


def _environment_hashes(config: dict[str, Any], salt: str) -> dict[str, str]:
    """Return a hash of each `${oc.env:…}` value that can affect training, under a name such as "LR (for optimizer.lr)".

    The value may be a secret, so the hash is salted, slow to compute, and too short to confirm a guess.
    """
    hashes = {}
    for key, text in flatten(config).items():
        if on_resume(key) is FREE:
            continue
        for variable in environment_variables(text):
            value = repr(os.environ.get(variable))
            value_hash = hashlib.pbkdf2_hmac("sha256", value.encode(), salt.encode(), iterations=50_000, dklen=3)
            hashes[f"{variable} (for {key})"] = value_hash.hex()
    return hashes
