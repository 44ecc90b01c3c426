"""Writing `status.json`, and the record of each launch."""

import json
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any

import torch
from omegaconf import OmegaConf

from scaffold.config.changes import Changes, describe, masked_changes
from scaffold.distributed import main_only, world_size
from scaffold.files import strict_json, write_text
from scaffold.formats import FORMAT
from scaffold.runs import provenance
from scaffold.runs.devices import gpu_name
from scaffold.runs.drift import LEFT_OUT, describe_drift, describe_machine_drift, load_code
from scaffold.runs.folder import LAUNCH_RECORD, RunFolder
from scaffold.secrecy import MASK

log = logging.getLogger(__name__)
REFRESH_SECONDS = 2


class RunRecorder:
    """Keeps the run folder's records up to date. Every rank has one, but only rank 0's writes."""

    def __init__(self, folder: RunFolder, status: dict[str, Any], changes: Changes, env: str) -> None:
        self.folder = folder
        self.status = status
        self.changes = changes  # in the config, since the last launch
        self.env = env  # the text of env.txt
        self.earlier_launches = list(status["launches"])
        self.launch_number = len(self.earlier_launches) + 1
        self._refreshed_at = 0.0
        # Both the loop and the thread that saves report here, so one more thread puts their writes in order.
        self._thread = ThreadPoolExecutor(1, "status")

    @main_only
    def begin_launch(self, config: dict[str, Any], device: torch.device, step: int, **fields: Any) -> None:
        """Record this launch's config, environment and code, and warn of what differs from the last launch's."""
        earlier_launches = self.earlier_launches
        number = self.launch_number
        self.folder.launch(number).mkdir(parents=True, exist_ok=True)
        launch = {
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "step": step,
            "processes": world_size(),
            "threads": torch.get_num_threads(),
            "cpu_kernels": torch.backends.cpu.get_cpu_capability(),
            "gpu": gpu_name(device),
            "environment": provenance.environment_digests(config, salt=self.status.get("salt", self.status["id"])),
            "changes": masked_changes(self.changes),
            "verified": None,
        }
        self._record_code(launch, number)
        if self.changes:
            log.info("Changed after step %d: %s", step, describe(self.changes))
        config_text = OmegaConf.to_yaml(config)
        folders = [self.folder.launch(number)] if earlier_launches else [self.folder.launch(number), self.folder.path]
        for folder in folders:
            write_text(folder / "env.txt", self.env)
            write_text(folder / "config.yaml", config_text)
        self.status.pop("error", None)
        backup = self.status | fields | {"format": FORMAT, "status": "running", "step": step, "launch": launch}
        backup.pop("launches")
        write_text(self.folder.launch(number) / LAUNCH_RECORD, strict_json(backup, indent=1) + "\n")
        self.update(status="running", step=step, launches=[*earlier_launches, launch], **fields)
        if earlier_launches:  # Only now, so that a kill cannot leave a changed config in a run marked as finished.
            write_text(self.folder.path / "config.yaml", config_text)

    @main_only
    def update(self, **fields: Any) -> None:
        """Change fields of `status.json`, and wait until they are on the disk."""
        self._thread.submit(self._write, fields).result()

    @main_only
    def update_launch(self, **fields: Any) -> None:
        """Change fields of this launch's entry in `status.json`."""
        self.update(launches=[*self.earlier_launches, self.status["launches"][-1] | fields])

    @main_only
    def refresh(self, **fields: Any) -> None:
        """Like `update`, for those who watch a run: only every few seconds, and without waiting."""
        if time.monotonic() - self._refreshed_at > REFRESH_SECONDS:
            self._refreshed_at = time.monotonic()
            self._thread.submit(self._write, fields)

    def changed_keys_since(self, launch_number: int) -> list[str]:
        """The config keys whose values now are not those of an earlier launch."""
        later_changes = [launch["changes"] for launch in self.earlier_launches[launch_number:]] + [self.changes]
        then: dict[str, Any] = {}
        now: dict[str, Any] = {}
        for changes in later_changes:
            for key, (old, new) in changes.items():
                then.setdefault(key, old)
                now[key] = new
        # A key that changed through an interpolation, or within a secret, has the same text as before.
        return [key for key in now if then[key] != now[key] or "${" in str(now[key]) or MASK in str(now[key])]

    def processes_changed_since(self, launch_number: int) -> bool:
        """Whether an earlier launch had another number of processes."""
        return any(launch["processes"] != world_size() for launch in self.earlier_launches[launch_number - 1 :][:1])

    def drift_since(self, launch_number: int) -> list[str]:
        """On rank 0: what the launches after an earlier one found changed in the code and on the machine."""
        later_launches = self.status["launches"][launch_number:]
        return list(dict.fromkeys(line for launch in later_launches for line in launch.get("drift", [])))

    def close(self) -> None:
        """Wait for the last write."""
        self._thread.shutdown()

    def _record_code(self, launch: dict[str, Any], number: int) -> None:
        """Store the code unless it is the last launch's. Give `launch` its place, and all that has drifted."""
        code = provenance.snapshot(self.status["import_paths"])
        for name, reason in json.loads(code.get(LEFT_OUT, "{}")).items():
            log.info("%s %s, so the record of the code leaves it out.", name, reason)
        if number == 1:
            provenance.store(code, self.folder.path / "code")
            launch.update(code="code", drift=[])
            return
        last_launch = self.status["launches"][-1]
        drift = describe_drift(load_code(self.folder.path / last_launch["code"]), code)
        launch["code"] = f"launches/{number}/code" if drift else last_launch["code"]
        if drift:
            provenance.store(code, self.folder.path / launch["code"])
        drift += describe_machine_drift(last_launch, launch)
        for line in drift:
            log.warning("Changed since the last launch, %s", line)
        launch["drift"] = drift

    def _write(self, fields: dict[str, Any]) -> None:
        self.status |= fields
        self.folder.write_status(self.status)
