"""Ask Slurm for the right number of GPUs."""

import subprocess


def gpus_to_ask_for(device: str, partition: str | None, tasks: int, processes: int) -> int | None:
    """Resolve `${gpus_to_ask_for:…}` to the GPUs for each node: one for each rank, or None for a job on the CPU.

    With `device=auto`, a job asks for GPUs only if its partition has any.
    """
    if device == "auto":
        wants_gpus = _partition_has_gpus(partition)
    else:
        wants_gpus = device.startswith("cuda")
    if not wants_gpus:
        return None
    return max(tasks, processes)


def _partition_has_gpus(partition: str | None) -> bool:
    """Ask Slurm whether a partition has GPUs, because the login node seldom has one itself."""
    try:
        sinfo = subprocess.run(["sinfo", "--noheader", "--format=%P %G"], capture_output=True, text=True)
    except OSError:  # Slurm is not installed here.
        return False
    for line in sinfo.stdout.splitlines():
        name, resources = line.split(maxsplit=1)
        if partition:
            is_chosen = name.rstrip("*") in partition.split(",")
        else:
            is_chosen = name.endswith("*")  # A star marks the default partition.
        if is_chosen and "gpu" in resources:
            return True
    return False
