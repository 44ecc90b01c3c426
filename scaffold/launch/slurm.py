"""What `launcher=slurm` asks the cluster for."""

import subprocess
from contextlib import suppress


def gpus_to_ask_for(device: str, partition: str | None, tasks: int, processes: int) -> int | None:
    """The GPUs of each node: one for each rank. With `device=auto`, that is only if the partition has any."""
    wants_gpus = _partition_has_gpus(partition) if device == "auto" else device.startswith("cuda")
    return max(tasks, processes) if wants_gpus else None


def _partition_has_gpus(partition: str | None) -> bool:
    """A login node seldom has a GPU itself, so Slurm is asked. It marks the default partition with a star."""
    with suppress(OSError):
        listing = subprocess.run(["sinfo", "--noheader", "--format=%P %G"], capture_output=True, text=True).stdout
        for name, resources in (line.split(maxsplit=1) for line in listing.splitlines()):
            is_chosen = name.rstrip("*") in partition.split(",") if partition else name.endswith("*")
            if is_chosen and "gpu" in resources:
                return True
    return False
