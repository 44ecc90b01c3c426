"""Write `status.json`, and record each launch's config, machine and code in the run folder."""

import hashlib
import json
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
from scaffold.base.secrecy import environment_variables
from scaffold.building.device import gpu_name
from scaffold.config.changes import describe, masked_changes
from scaffold.config.schema import FREE, on_resume
from scaffold.distributed import main_only
from scaffold.files import strict_json, write_text
from scaffold.folder.folder import LAUNCH_RECORD, LEFT_OUT, RunFolder, describe_drift, load_code
from scaffold.folder.status import History, Launch, Status
from scaffold.loading.plan import Sizes
from scaffold.records.code import snapshot_code, store_code

log = logging.getLogger(__name__)
REFRESH_SECONDS = 2


class Recorder:
    """A recorder keeps the run folder's records up to date. Every rank has one, but only rank 0's writes."""

    def __init__(self, folder: RunFolder, status: Status, history: History, env: str) -> None:
        self.folder = folder
        self.status = status
        self.history = history
        self.env = env  # the text of env.txt
        self.has_begun = False  # True once this launch has started to write into the folder
        self._refreshed_at = 0.0
        # Both the training loop and the checkpoint thread update the status. One extra thread orders their writes.
        self._thread = ThreadPoolExecutor(1, "status")

    @main_only
    def begin_launch(self, config: dict[str, Any], device: torch.device, progress: Status, sizes: Sizes) -> None:
        """Record this launch's config, environment and code. Log a warning for what differs from the last launch."""
        history = self.history
        is_first_launch = not history.earlier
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
            environment=_environment_hashes(config, self.status.salt),
            changes=masked_changes(history.changes),
            sizes=[list(pair) for pair in sizes],
            verified=None,
        )
        launch = self._record_code(launch)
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

    def _record_code(self, launch: Launch) -> Launch:
        """Store the code, unless it is the same as the last launch's.

        Return `launch` with two more fields: `code`, the folder that holds its code, and `drift`, the list of what
        has changed in the code and on the machine since the last launch.
        """
        code = snapshot_code(self.status.import_paths)
        left_out = json.loads(code.get(LEFT_OUT, "{}"))
        for name, reason in left_out.items():
            log.info("%s %s, so it is left out of the recorded code.", name, reason)
        if not self.history.earlier:
            store_code(code, self.folder.path / "code")
            return launch.replace(code="code", drift=[])

        last_launch = self.history.earlier[-1]
        code_folder = last_launch.code
        last_code = load_code(self.folder.path / code_folder)
        drift = describe_drift(last_code, code)
        if drift:
            code_folder = f"launches/{self.history.number}/code"
            store_code(code, self.folder.path / code_folder)
        drift += launch.machine_drift(last_launch)
        for line in drift:
            log.warning("Changed since the last launch, %s", line)
        return launch.replace(code=code_folder, drift=drift)

    def _write_env_and_config(self, folder: Path, config_text: str) -> None:
        write_text(folder / "env.txt", self.env)
        write_text(folder / "config.yaml", config_text)

    def _write(self, change: Status) -> None:
        self.status |= self._stamped(change)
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
