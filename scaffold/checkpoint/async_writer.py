"""Saving in the background: the loop waits only for a copy in memory, or for the save before it."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from scaffold.nested.tree import map_with_path


class AsyncWriter:
    """Copies a state into CPU buffers that every save reuses, and has a thread write one copy at a time."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "checkpoint")
        self.pending: Future[None] | None = None
        self.buffers: dict[Any, Tensor] = {}

    def submit(self, write: Callable[[dict[str, Any]], None], state: dict[str, Any]) -> None:
        """Have the thread call `write` with a copy of `state`. The caller may change `state` once this returns."""
        self.wait()  # The last save may still be reading the buffers.
        self.pending = self.thread.submit(write, self._copy(state))

    def run_after_save(self, function: Callable[[], None]) -> None:
        """Have the thread call a function once the write in progress has ended. Only `close` waits for it."""
        self.thread.submit(function)

    def wait(self) -> None:
        """Let the write in progress end, and raise its error if it had one."""
        pending = self.pending
        self.pending = None
        if pending is not None:
            pending.result()

    def raise_if_failed(self) -> None:
        """Raise the error of a write that has ended, without waiting for one that has not."""
        if self.pending is not None and self.pending.done():
            self.wait()

    def close(self, wait: bool = True) -> None:
        """End the thread."""
        self.thread.shutdown(wait=wait)

    def _copy(self, state: dict[str, Any]) -> dict[str, Any]:
        reusable = self.buffers
        self.buffers = {}
        copies: dict[Any, Tensor] = {}  # by the memory copied, so that tied weights are written once

        def copy_leaf(path: Any, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return copy.deepcopy(leaf)
            if isinstance(leaf, DTensor) or leaf.layout != torch.strided:
                return leaf.detach().to("cpu", copy=True)
            memory = leaf.device, leaf.data_ptr(), leaf.shape, leaf.stride(), leaf.dtype
            if memory not in copies:
                key = path, leaf.shape, leaf.dtype
                buffer = reusable.pop(key, None)
                if buffer is None:
                    buffer = torch.empty_like(leaf, device="cpu", pin_memory=leaf.is_cuda)
                buffer.copy_(leaf.detach(), non_blocking=leaf.is_cuda)
                self.buffers[key] = buffer
                copies[memory] = buffer
            return copies[memory]

        copied = map_with_path(copy_leaf, state)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return copied
