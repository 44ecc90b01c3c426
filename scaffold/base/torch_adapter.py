"""The private torch functions that this package calls, each with the reason why no public one will do."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributions import Distribution
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from scaffold.base.imports import gc_paused


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target. A loop of `copy_` would launch one GPU kernel for each tensor."""
    torch._foreach_copy_(targets, sources)


def multiply_all(tensors: list[Tensor], factor: Any) -> None:
    """Multiply each tensor in place by a number or a 0-d tensor, with one GPU kernel for all of them."""
    torch._foreach_mul_(tensors, factor)


def call_after_backward(function: Callable[[], None]) -> None:
    """From within a backward pass, have a function called as that pass ends. No public hook knows which is the last."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def is_step_watched(optimizer: Any, own_hooks: int) -> bool:
    """Whether a further hook, a wrapper or a profiler would miss a call of its `step`. Nothing public lists those."""
    hooks = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    if hooks != own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return True
    is_torchs = getattr(type(optimizer).step, "__globals__", {}).get("__name__") == "torch.optim.optimizer"
    return not is_torchs or "step" in vars(optimizer) or torch.autograd._profiler_enabled()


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
    count = 0
    for backend in backends:
        with suppress(RuntimeError):  # gloo and NCCL keep this count. Some other backends do not.
            count += backend._get_sequence_number_for_group()
    return count


def refresh_fsdp_dtypes(module: torch.nn.Module) -> None:
    """Call it after unfreezing. Before torch 2.14, a unit that began frozen would get its gradients in bf16."""
    for unit in module.modules():
        if isinstance(unit, FSDPModule):
            state: Any = unit._get_fsdp_state()
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            for group in filter(None, groups):
                group._init_mp_dtypes()


def was_made_from_probs(distribution: Distribution) -> bool:
    """Whether a distribution was given `probs` rather than `logits`. Its public attributes offer both."""
    return getattr(distribution, "_param", None) is distribution.probs  # type: ignore[attr-defined]


@functools.cache  # The cache also keeps the Library alive, whose kernel would otherwise be removed again.
def make_strictly_deterministic(operator: str, backend: str) -> torch.library.Library:
    """Have one of torch's operators run without `warn_only`, a switch that torch has only for all of them at once."""
    kernel = torch.library.get_kernel(f"aten::{operator}", backend)

    def strictly(keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_enabled = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        torch.use_deterministic_algorithms(is_enabled, warn_only=False)
        try:
            return kernel.call_boxed(keys, *args, **kwargs)
        finally:
            torch.use_deterministic_algorithms(is_enabled, warn_only=warn_only)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # It warns that a kernel is being replaced.
        library.impl(operator, strictly, backend, with_keyset=True)
    return library


def fork_breaks_cuda() -> bool:
    """Whether this process has touched CUDA, so that a fork of it cannot. Only such a fork can tell."""
    if not torch.version.cuda:
        return False
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    os._exit(torch.cuda._is_in_bad_fork())


@functools.cache
def preload_compiler() -> None:
    """Import what the first optimizer of a process would import, which takes about a second."""
    with gc_paused():
        importlib.import_module("torch._dynamo")
