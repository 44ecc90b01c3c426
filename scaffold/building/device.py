"""Where a config has its run computed: the device, the layout over the processes, and torch's global settings."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from scaffold.distributed.layout import Layout
from scaffold.distributed.sharded import ShardedLayout
from scaffold.errors import Mistake
from scaffold.seeding import set_determinism

LAYOUTS = {"ddp": Layout, "fsdp": ShardedLayout}


def layout_of(config: DictConfig) -> Layout:
    distributed: Any = OmegaConf.to_container(config.distributed, resolve=True)
    layout = LAYOUTS[distributed["strategy"]]
    return layout(**{field.name: distributed[field.name] for field in fields(layout)})


def set_up_torch(config: DictConfig, threads: int, local_rank: int = 0, processes: int = 1) -> torch.device:
    """Set torch's determinism, threads and current device as the config says. Returns the device."""
    set_determinism(config.determinism)
    # Kernels round by their thread count, which launchers vary with the number of processes.
    torch.set_num_threads(config.threads or (1 if config.determinism == "exact" else threads))
    torch.autograd.set_detect_anomaly(config.diagnose.anomaly)
    if config.tf32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        torch.backends.cuda.matmul.allow_tf32 = True
    device = choose_device(config.device, local_rank, processes, layout_of(config).needs_process_group)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@contextmanager
def torch_settings_kept() -> Iterator[None]:
    """Undo `set_up_torch` afterwards, for a process that lives on, as a notebook's does."""
    cudnn = torch.backends.cudnn
    threads = torch.get_num_threads()
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    switches = cudnn.deterministic, cudnn.benchmark
    matmul = torch.backends.cuda.matmul
    precision = matmul.fp32_precision  # Reading `allow_tf32` raises once the user has set this.
    try:
        with torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled()):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(is_deterministic, warn_only=warn_only)
        cudnn.deterministic, cudnn.benchmark = switches
        if matmul.fp32_precision != precision:
            matmul.allow_tf32 = precision == "tf32"
            matmul.fp32_precision = precision


def choose_device(name: str, local_rank: int, processes: int, needs_group: bool = False) -> torch.device:
    can_use_mps = processes == 1 and not needs_group  # It has no collectives.
    if name == "auto":
        name = _best_device_type(can_use_mps)
    if name == "mps" and not can_use_mps:
        raise Mistake("device=mps works with neither several processes nor distributed=fsdp; use device=cpu.")
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if not torch.get_device_module(device).is_available():
        raise Mistake(f"device={name}, but this torch finds no such GPU; use device=auto or device=cpu.")
    index = (0 if _has_own_gpus(processes) else local_rank) + (device.index or 0)
    count = torch.get_device_module(device).device_count()
    if index >= count:
        raise Mistake(f"device={name} means GPU {index} for local rank {local_rank}, but there are only {count}.")
    return torch.device(device.type, index)


def gpu_name(device: torch.device) -> str | None:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return None if device.type == "cpu" else device.type


def _has_own_gpus(processes: int) -> bool:
    """Whether each rank is a Slurm task that is shown only its own GPUs, by --gpus-per-task or --gpu-bind."""
    env = os.environ
    binding = env.get("SLURM_TRES_BIND", "") + env.get("SLURM_TRES_PER_TASK", "")
    is_bound = "SLURM_GPUS_PER_TASK" in env or "SLURM_GPU_BIND" in env or "gpu" in binding
    is_unbound = "none" in env.get("SLURM_GPU_BIND", "") + binding
    return is_bound and not is_unbound and env.get("SLURM_STEP_NUM_TASKS") == str(processes)


def _best_device_type(can_use_mps: bool) -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if can_use_mps and torch.backends.mps.is_available() else "cpu"
