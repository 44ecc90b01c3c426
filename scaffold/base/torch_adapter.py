"""Wrap every private torch API that this package uses. Each docstring says why no public API will do."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.distributed.fsdp import FSDPModule
from torch.distributions import Distribution
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from scaffold.base.imports import gc_paused

REDUCTION_MEAN = 1  # how torch's kernels are told `reduction="mean"`
ONE_ON_CPU = torch.ones((), dtype=torch.float32, device="cpu")


class MeanOverLabels(NamedTuple):
    """One call of `cross_entropy` or `nll_loss` that has returned a mean."""

    result: Tensor
    target: Tensor
    weight: Tensor | None
    ignore_index: int


@contextmanager
def watching_label_losses() -> Iterator[list[MeanOverLabels]]:
    """Yield a list that collects the block's calls of `cross_entropy` and `nll_loss` that average over class labels.

    The public way is a TorchFunctionMode, but that slows all other operations, and turns off attention's fast path.
    """
    calls: list[MeanOverLabels] = []
    kernels: Any = torch._C._nn
    originals = kernels.cross_entropy_loss, kernels.nll_loss_nd
    kernels.cross_entropy_loss = functools.partial(_call_and_note, calls, kernels.cross_entropy_loss)
    kernels.nll_loss_nd = functools.partial(_call_and_note, calls, kernels.nll_loss_nd)
    try:
        yield calls
    finally:
        kernels.cross_entropy_loss, kernels.nll_loss_nd = originals


def _call_and_note(
    calls: list[MeanOverLabels],
    kernel: Callable[..., Tensor],
    scores: Tensor,
    target: Tensor,
    *options: Any,
    **named: Any,
) -> Tensor:
    result = kernel(scores, target, *options, **named)
    if len(options) >= 3 and options[1] == REDUCTION_MEAN and not target.is_floating_point():
        calls.append(MeanOverLabels(result, target, weight=options[0], ignore_index=options[2]))
    return result


def is_changed_in_place(tensor: Tensor) -> bool:
    """Return whether a tensor has been written to since it was computed. No public API has the version counter."""
    return not tensor.is_inference() and tensor._version > 0


def gradient_hooks(parameter: Tensor) -> list[Callable[..., Any]]:
    """Return the hooks on a parameter's gradient. No public API lists them."""
    hooks: list[Callable[..., Any]] = []
    for table in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
        hooks += (table or {}).values()
    return hooks


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target. A loop of `copy_` would launch one GPU kernel for each tensor."""
    torch._foreach_copy_(targets, sources)


def multiply_all(tensors: list[Tensor], factor: Any) -> None:
    """Multiply each tensor in place by a number or a 0-d tensor, with one GPU kernel for all of them."""
    torch._foreach_mul_(tensors, factor)


def make_wrapper_tensor(cls: Any, shape: tuple[int, ...], **properties: Any) -> Tensor:
    """Create a tensor of a subclass, with no memory and no attributes. No public API skips the class's constructor."""
    return Tensor._make_wrapper_subclass(cls, shape, **properties)


def backward(loss: Tensor, gradient: Tensor, create_graph: bool) -> None:
    """Do what `loss.backward(gradient)` does, given a gradient of the right shape and dtype.

    The public method spends 3% of a small model's step on checking its arguments in Python.
    """
    if torch.overrides.has_torch_function_unary(loss):  # A tensor subclass or a mode wants to see the call.
        loss.backward(gradient, create_graph=create_graph)
        return
    keep_graph = create_graph
    _engine_run_backward(
        (loss,), (gradient,), keep_graph, create_graph, (), allow_unreachable=True, accumulate_grad=True
    )


def call_after_backward(function: Callable[[], None]) -> None:
    """Call `function` when the backward pass that is now running ends. No public hook knows that it runs last."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def is_step_watched(optimizer: Any, own_hooks: int) -> bool:
    """Return whether a hook, a wrapper or a profiler observes `optimizer.step()`, so that it must not be bypassed.

    `own_hooks` is the number of step hooks that the caller has registered itself. No public API lists the hooks.
    """
    hooks = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    if hooks != own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return True
    # torch wraps each optimizer's `step` in a function from this module. Any other `step` is someone else's wrapper.
    step_globals = getattr(type(optimizer).step, "__globals__", {})
    if step_globals.get("__name__") != "torch.optim.optimizer" or "step" in vars(optimizer):
        return True
    return torch.autograd._profiler_enabled()


def run_fused_adam(weights: list[Tensor], states: list[dict[str, Tensor]], group: dict[str, Any]) -> None:
    """Run Adam's fused kernel on weights of one dtype and device, with the settings of their parameter group.

    The public `torch.optim.adam.adam` spends twice as long in Python as a small model spends in this kernel.
    """
    gradients: list[Any] = []
    averages = []
    squared_averages = []
    steps = []
    for weight, state in zip(weights, states, strict=True):
        gradients.append(weight.grad)
        averages.append(state["exp_avg"])
        squared_averages.append(state["exp_avg_sq"])
        steps.append(state["step"])
    if steps[0].is_cpu:  # A plain 1 would be converted to a tensor once for each weight.
        torch._foreach_add_(steps, ONE_ON_CPU, alpha=1.0)
    else:
        torch._foreach_add_(steps, 1)
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    beta1, beta2 = group["betas"]
    was_enabled = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)  # `torch.no_grad` takes a third as long as the kernel.
    try:
        kernel(
            weights,
            gradients,
            averages,
            squared_averages,
            [],
            steps,
            lr=group["lr"],
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=group["maximize"],
        )
    finally:
        torch._C._set_grad_enabled(was_enabled)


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
    worker_info = torch.utils.data.get_worker_info()
    for name, value in fields.items():
        object.__setattr__(worker_info, name, value)


def collectives_so_far() -> int:
    """Return how many collective operations this process has run, in all process groups.

    No public API tells whether a piece of code runs a collective.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    count = 0
    for group in dist.distributed_c10d._world.pg_map:
        for device in group._device_types:
            backend: Any = group._get_backend(device)
            try:
                count += backend._get_sequence_number_for_group()
            except RuntimeError:  # gloo and NCCL keep this count, but some other backends do not.
                continue
    return count


def refresh_fsdp_dtypes(module: torch.nn.Module) -> None:
    """Make FSDP work out its mixed-precision dtypes again. Call this after unfreezing parameters.

    Before torch 2.14, an FSDP unit that started out frozen would get its gradients in bf16.
    """
    for unit in module.modules():
        if not isinstance(unit, FSDPModule):
            continue
        state: Any = unit._get_fsdp_state()
        # The attribute's name depends on the version of torch.
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for group in groups:
            if group:
                group._init_mp_dtypes()


def was_made_from_probs(distribution: Distribution) -> bool:
    """Return whether a distribution was built from `probs` rather than `logits`. Its public attributes offer both."""
    return getattr(distribution, "_param", None) is distribution.probs  # type: ignore[attr-defined]


@functools.cache  # The cache also keeps the Library alive. Its kernel is unregistered when it is garbage collected.
def make_strictly_deterministic(operator: str, backend: str) -> torch.library.Library:
    """Make one torch operator run with `warn_only=False`. torch has that switch only for all operators at once."""
    kernel = torch.library.get_kernel(f"aten::{operator}", backend)

    def strict_kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_enabled = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        torch.use_deterministic_algorithms(is_enabled, warn_only=False)
        try:
            return kernel.call_boxed(keys, *args, **kwargs)
        finally:
            torch.use_deterministic_algorithms(is_enabled, warn_only=warn_only)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is being replaced.
        library.impl(operator, strict_kernel, backend, with_keyset=True)
    return library


def fork_breaks_cuda() -> bool:
    """Return whether this process has touched CUDA, in which case a forked child cannot use CUDA.

    Only a forked child can tell, so this forks one and reads the answer from its exit status.
    """
    if not torch.version.cuda:
        return False
    child_pid = os.fork()
    if child_pid == 0:
        os._exit(torch.cuda._is_in_bad_fork())
    _, exit_status = os.waitpid(child_pid, 0)
    return exit_status != 0


@functools.cache
def preload_compiler() -> None:
    """Import `torch._dynamo`, which takes about a second. A process's first optimizer would import it anyway."""
    with gc_paused():
        importlib.import_module("torch._dynamo")
