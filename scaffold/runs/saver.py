"""Saving in the background: the loop waits only for a copy in memory, or for the save before it."""

import copy
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from scaffold.distributed import is_main
from scaffold.distributed.parallel import local
from scaffold.errors import Failure
from scaffold.nested.tree import map_with_path
from scaffold.runs import storage
from scaffold.runs.checkpoints import Checkpoints
from scaffold.training import Task


class Saver:
    """Writes one checkpoint at a time, from buffers that every save reuses."""

    def __init__(self, checkpoints: Checkpoints, task: Task, timeout: float) -> None:
        self.checkpoints = checkpoints
        self.thread = ThreadPoolExecutor(1, "checkpoint")
        self.pending: Future[None] | None = None
        self.buffers: dict[Any, Tensor] = {}
        # Buffers may hold infinities by design, as attention masks do; parameters may not.
        modules = task.parts(nn.Module).items()
        self.parameters = {(name, key) for name, each in modules for key, _ in each.named_parameters()}
        self.modules = [name for name, _ in modules]
        # The thread's collectives get a group of their own, or they would cross those of the next steps.
        sharded = task.recipe.parallel.sharded
        self.group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout)) if sharded else None

    def save(self, state: dict[str, Any], step: int, before: Callable[[], None], after: Callable[[], None]) -> None:
        """Every rank calls this. Rank 0's thread calls `before` and `after` around making the save count."""
        self.wait()
        if is_main() or self.group is not None:
            self.pending = self.thread.submit(self._write, self._copy(state), step, before, after)

    def wait(self) -> None:
        """Let the save in progress end, and raise its error if it had one."""
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.result()

    def check(self) -> None:
        """Raise the error of a save that has ended, without waiting for one that has not."""
        if self.pending is not None and self.pending.done():
            self.wait()

    def close(self) -> None:
        self.thread.shutdown(wait=self.group is None)  # After an error, other ranks may never join a save.

    def _copy(self, state: dict[str, Any]) -> dict[str, Any]:
        old, self.buffers = self.buffers, {}
        copies: dict[Any, Tensor] = {}  # Tied weights share one copy, so they are written once.

        def stage(path: Any, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return copy.deepcopy(leaf)
            if isinstance(leaf, DTensor) or leaf.layout != torch.strided:
                return leaf.detach().to("cpu", copy=True)
            identity = leaf.device, leaf.data_ptr(), leaf.shape, leaf.stride(), leaf.dtype
            if identity not in copies:
                buffer = old.pop(key := (path, leaf.shape, leaf.dtype), None)
                if buffer is None:
                    buffer = torch.empty_like(leaf, device="cpu", pin_memory=leaf.is_cuda)
                copies[identity] = self.buffers[key] = buffer.copy_(leaf.detach(), non_blocking=leaf.is_cuda)
            return copies[identity]

        staged = map_with_path(stage, state)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return staged

    def _write(self, state: dict[str, Any], step: int, before: Callable[[], None], after: Callable[[], None]) -> None:
        self._require_finite(state["task"], step)
        aside = self.checkpoints.aside(step)
        try:
            aside.mkdir(parents=True, exist_ok=True)
            storage.write(state, aside, self.group)
            if is_main():
                before()
                self.checkpoints.commit(step)
                after()
        except OSError as error:
            shutil.rmtree(aside, ignore_errors=True)
            raise Failure(f"Could not save step {step} in {aside.parent}: {error}") from error

    def _require_finite(self, parts: dict[str, Any], step: int) -> None:
        for name in self.modules:
            for key, value in parts[name].items():
                dense = isinstance(value, Tensor) and value.layout == torch.strided
                if dense and value.is_floating_point() and local(value).numel():
                    extremes = torch.stack(local(value).aminmax())  # NaN spreads to them, and nothing is allocated
                    if extremes.isnan().any() or ((name, key) in self.parameters and extremes.isinf().any()):
                        raise Failure(f"{name}.{key} is not finite at step {step}, so that step was not saved.")
