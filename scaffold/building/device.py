"""Chooses a run's device and its DDP or FSDP layout, and applies torch's global settings, as the config says."""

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
    """Return the DDP or FSDP layout that the `distributed` section describes."""
    distributed: Any = OmegaConf.to_container(config.distributed, resolve=True)
    layout_class = LAYOUTS[distributed["strategy"]]
    options = {field.name: distributed[field.name] for field in fields(layout_class)}
    return layout_class(**options)


def set_up_torch(config: DictConfig, threads: int, local_rank: int = 0, processes: int = 1) -> torch.device:
    """Set torch's determinism, thread count and current device, and return the device.

    `threads` is the thread count to use if the config sets none.
    """
    set_determinism(config.determinism)
    if config.determinism == "exact":
        # A kernel's rounding depends on the thread count, which launchers vary with the number of processes.
        threads = 1
    torch.set_num_threads(config.threads or threads)
    torch.autograd.set_detect_anomaly(config.diagnose.anomaly)
    if config.tf32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        torch.backends.cuda.matmul.allow_tf32 = True
    needs_group = layout_of(config).needs_process_group
    device = choose_device(config.device, local_rank, processes, needs_group)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@contextmanager
def restoring_torch_settings() -> Iterator[None]:
    """Restore torch's global settings after the block, for a process that outlives the run, such as a notebook."""
    cudnn = torch.backends.cudnn
    threads = torch.get_num_threads()
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    cudnn_deterministic = cudnn.deterministic
    cudnn_benchmark = cudnn.benchmark
    matmul = torch.backends.cuda.matmul
    precision = matmul.fp32_precision  # Reading `allow_tf32` raises an error once the user has set this.
    try:
        with torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled()):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(is_deterministic, warn_only=warn_only)
        cudnn.deterministic = cudnn_deterministic
        cudnn.benchmark = cudnn_benchmark
        if matmul.fp32_precision != precision:
            matmul.allow_tf32 = precision == "tf32"
            matmul.fp32_precision = precision


def choose_device(name: str, local_rank: int, processes: int, needs_group: bool = False) -> torch.device:
    """Return this rank's device for the config value `name`. Raise a Mistake if the machine has no such device."""
    can_use_mps = processes == 1 and not needs_group  # MPS has no collective operations.
    if name == "auto":
        name = _best_device_type(can_use_mps)
    if name == "mps" and not can_use_mps:
        raise Mistake("device=mps works with neither several processes nor distributed=fsdp; use device=cpu.")
    device = torch.device(name)
    if device.type == "cpu":
        return device
    backend = torch.get_device_module(device)
    if not backend.is_available():
        raise Mistake(f"device={name}, but this torch finds no such GPU; use device=auto or device=cpu.")
    index = device.index or 0
    if not _has_own_gpus(processes):
        index += local_rank
    count = backend.device_count()
    if index >= count:
        raise Mistake(f"device={name} means GPU {index} for local rank {local_rank}, but there are only {count}.")
    return torch.device(device.type, index)


def gpu_name(device: torch.device) -> str | None:
    """Return the model name of a CUDA device, the type of any other accelerator, or None for the CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return None
    return device.type


def _has_own_gpus(processes: int) -> bool:
    """Return whether each rank is a Slurm task that sees only its own GPUs, due to --gpus-per-task or --gpu-bind."""
    env = os.environ
    binding = env.get("SLURM_TRES_BIND", "") + env.get("SLURM_TRES_PER_TASK", "")
    is_bound = "SLURM_GPUS_PER_TASK" in env or "SLURM_GPU_BIND" in env or "gpu" in binding
    is_unbound = "none" in env.get("SLURM_GPU_BIND", "") + binding
    return is_bound and not is_unbound and env.get("SLURM_STEP_NUM_TASKS") == str(processes)


def _best_device_type(can_use_mps: bool) -> str:
    if torch.cuda.is_available():
        return "cuda"
    if can_use_mps and torch.backends.mps.is_available():
        return "mps"
    return "cpu"
