"""The device, threads and kernels that a config means for this process."""

import os

import torch
from omegaconf import DictConfig

from scaffold.errors import Mistake
from scaffold.seeding import set_determinism


def set_up_torch(config: DictConfig, threads: int, local_rank: int = 0, processes: int = 1) -> torch.device:
    """Set torch's determinism, threads and current device as the config says. Returns the device."""
    set_determinism(config.determinism)
    # Kernels round by their thread count, which launchers vary with the number of processes.
    torch.set_num_threads(config.threads or (1 if config.determinism == "exact" else threads))
    torch.autograd.set_detect_anomaly(config.diagnose.anomaly)
    device = choose_device(config.device, local_rank, processes)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def choose_device(name: str, local_rank: int, processes: int) -> torch.device:
    """The device that the `device` key means for this process."""
    if name == "auto":
        name = _best_device_type(processes)
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if not torch.get_device_module(device).is_available():
        raise Mistake(f"device={name}, but this torch finds no such GPU; use device=auto or device=cpu.")
    index = local_rank + (device.index or 0)
    count = torch.get_device_module(device).device_count()
    if processes > 1 and count == 1 and "SLURM_GPUS_PER_TASK" in os.environ:
        index = 0  # Slurm shows each task only its own GPU.
    if index >= count:
        raise Mistake(f"device={name} means GPU {index} for local rank {local_rank}, but there are only {count}.")
    return torch.device(device.type, index)


def _best_device_type(processes: int) -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if processes == 1 and torch.backends.mps.is_available() else "cpu"
