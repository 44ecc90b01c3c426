"""Every private torch API that this package uses, each with the reason why no public one will do."""

import importlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributions import Distribution


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target. A loop of `copy_` would launch one GPU kernel for each tensor."""
    torch._foreach_copy_(targets, sources)


def multiply_all(tensors: list[Tensor], factor: Any) -> None:
    """Multiply each tensor in place by a number or a 0-d tensor, with one GPU kernel for all of them."""
    torch._foreach_mul_(tensors, factor)


def stop_workers(iterator: Any) -> None:
    """End the worker processes of a DataLoader's iterator.

    A DataLoader has no public way to end persistent workers. At exit it sends them SIGTERM and waits, which
    would hang, because our workers ignore that signal.
    """
    iterator._shutdown_workers()
    for worker in iterator._workers:
        worker.kill()


def set_worker_info(**fields: Any) -> None:
    """Change what `get_worker_info()` returns in this worker. That object is frozen, and has no public setter."""
    for name, value in fields.items():
        object.__setattr__(torch.utils.data.get_worker_info(), name, value)


def collectives_so_far() -> int:
    """How many collectives this process has made, in any group. Nothing public tells whether some code makes one."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    groups = dist.distributed_c10d._world.pg_map
    backends: list[Any] = [group._get_backend(device) for group in groups for device in group._device_types]
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def was_made_from_probs(distribution: Distribution) -> bool:
    """Whether a distribution was given `probs` rather than `logits`. Its public attributes offer both."""
    return getattr(distribution, "_param", None) is distribution.probs  # type: ignore[attr-defined]


def preload_compiler() -> None:
    """Import what the first optimizer of a process would import, which takes about a second."""
    importlib.import_module("torch._dynamo")
