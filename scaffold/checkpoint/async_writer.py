"""Saving in the background: the loop waits only for a copy in memory, or for the save before it."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from scaffold.distributed.parallel import local_part
from scaffold.nested.tree import Path, leaves, map_with_path


class AsyncWriter:
    """Copies a state into CPU buffers that every save reuses, and has a thread write one copy at a time."""

    def __init__(self) -> None:
        self.thread = _thread_on_one_core()
        self.pending: Future[None] | None = None
        self.buffers: dict[Any, Tensor] = {}

    def prepare(self, state: dict[str, Any]) -> None:
        """Have the thread make the buffers for a state like this one, so that the first save need not wait for that."""
        if self.pending is not None or self.buffers:
            return
        first_by_memory: dict[Any, tuple[Path, Tensor]] = {}
        for path, leaf in leaves(state).items():
            if type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_quantized:
                first_by_memory.setdefault(_view_of(leaf), (path, leaf))
        self.pending = self.thread.submit(self._allocate, dict(first_by_memory.values()))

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

    def _allocate(self, tensors: dict[Path, Tensor]) -> None:
        for path, tensor in tensors.items():
            # Writing to a buffer makes the system map its pages.
            self.buffers[_buffer_key(path, tensor)] = _new_buffer(tensor).zero_()

    def _copy(self, state: dict[str, Any]) -> dict[str, Any]:
        reusable = self.buffers
        self.buffers = {}
        copies: dict[Any, Tensor] = {}  # by the memory copied, so that tied weights are written once

        def copy_leaf(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return copy.deepcopy(leaf)
            if leaf.layout != torch.strided:
                return leaf.detach().to("cpu", copy=True)
            memory = _view_of(leaf)
            if memory not in copies:
                buffer = reusable.pop(_buffer_key(path, leaf), None)
                if buffer is None:
                    buffer = _new_buffer(leaf)
                local_part(buffer).copy_(local_part(leaf), non_blocking=leaf.is_cuda)
                self.buffers[_buffer_key(path, leaf)] = buffer
                copies[memory] = buffer
            return copies[memory]

        with torch.no_grad():
            copied = map_with_path(copy_leaf, state)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return copied


def _thread_on_one_core() -> ThreadPoolExecutor:
    """A thread whose torch calls start no further threads.

    Otherwise it would get OpenMP threads of its own. GNU OpenMP would then have more threads than cores, and from then
    on let them sleep between kernels, which can make every training step on a CPU take half as long again.
    """
    thread = ThreadPoolExecutor(1, "checkpoint")
    threads = torch.get_num_threads()
    thread.submit(torch.get_num_threads).result()  # A thread's first use of torch would undo the next line.
    thread.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(threads)  # That has also changed the default for threads to come.
    return thread


def _buffer_key(path: Path, tensor: Tensor) -> Any:
    return path, tensor.shape, tensor.dtype


def _view_of(tensor: Tensor) -> Any:
    """A value that two tensors share if they are the same view of the same memory."""
    if isinstance(tensor, DTensor):  # A rank's part may be empty, and then has no address of its own.
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _new_buffer(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        return tensor.detach().to("cpu", copy=True)
    if not tensor.is_cuda:
        return torch.empty_like(tensor, device="cpu")
    with torch.cuda.device(tensor.device):  # A thread's current device begins as GPU 0, which pinning would touch.
        return torch.empty_like(tensor, device="cpu", pin_memory=True)
