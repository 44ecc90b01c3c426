"""The order in which a save is committed, which checkpoints are kept, and how one reaches every rank."""

import copy
import functools
import logging
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from scaffold.checkpoint.format import FROZEN, add_plain_weights, read_state, write_state
from scaffold.distributed import is_main, rank, world_size
from scaffold.distributed.collectives import all_gather_object, broadcast_object, broadcast_state
from scaffold.distributed.layout import local_part
from scaffold.errors import Failure, Mistake
from scaffold.folder.checkpoints import KEEP, CheckpointDirectory, Damaged, check_files
from scaffold.nested.digest import digest
from scaffold.nested.tree import KeyPath, leaves, map_with_path, spell
from scaffold.training import Step, Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SaveRequest:
    """Which step to save, and what rank 0's background thread is to call around the commit."""

    step: int
    best_step: int | None = None
    flush_metric_files: Callable[[], None] = lambda: None  # before: a checkpoint records how long those files are
    record_in_status: Callable[[], None] = lambda: None  # after, once the links point to it


class CheckpointManager:
    """Saves and reads a run's checkpoints. Every rank makes the same calls; only rank 0 commits and prunes."""

    def __init__(
        self,
        directory: CheckpointDirectory,
        task: Task,
        keep: int,
        keep_every: int | None,
        timeout: float,
        frozen_once: bool = False,
    ) -> None:
        self.directory = directory
        self.task = task
        self.keep = keep
        self.keep_every = keep_every
        self.writer = AsyncWriter()
        self.saved_step = 0  # the newest step that is saved, or being saved
        self._retained = directory.steps()  # what pruning looks at; milestones drop out, so they do not slow it
        self._frozen = FrozenWeights(task) if frozen_once and not task.recipe.parallel.sharded else None
        if frozen_once and task.recipe.parallel.sharded:
            log.warning("checkpoint.frozen=once has no effect under FSDP: each checkpoint holds all weights.")
        self._shard_group = None
        if task.recipe.parallel.sharded:  # The thread's collectives must not cross those of the next steps.
            self._shard_group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))

    def is_milestone(self, step: int) -> bool:
        """Whether `checkpoint.keep_every` asks for this step to be saved, and kept for good."""
        return Step(step).due(self.keep_every)

    def prepare(self) -> None:
        """Make the buffers of the first save, in the background. Call it once a step has given the optimizer state."""
        if self._shard_group is None and self._frozen is None:
            state = {"task": self.task.state_dict()}
            if is_main():
                self.writer.prepare(state)

    def save(self, state: dict[str, Any], request: SaveRequest) -> None:
        """Copy `state`, and return while the copy is written."""
        if is_main() and self._frozen:
            self.writer.wait()  # The last save has the file to link to.
            state = self._frozen.set_apart(state, previous=self.directory.path(self.saved_step))
        if is_main() or self._shard_group is not None:
            self.writer.submit(functools.partial(self._write, request, self._weight_names()), state)
        self.saved_step = request.step

    def read(self, step: int, weights: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint's state, on every rank. To spare memory, it may be read straight into these `weights`."""
        device = self.task.recipe.device
        if self._shard_group is not None:
            mesh = self.task.recipe.parallel.mesh(device)
            return read_state(self.directory.path(step), mesh, into={"task": weights})
        # Only rank 0 reads, so that the ranks need no shared disk. The others hold one tensor at a time on the CPU.
        state = read_state(self.directory.path(step)) if is_main() else {}
        on_device = broadcast_object(state.get("on_device", {}))
        targets = leaves({"task": weights})

        def place(path: KeyPath, tensor: Tensor) -> Tensor:
            target = targets.get(path)
            if type(target) is Tensor and (target.shape, target.dtype) == (tensor.shape, tensor.dtype):
                return target.copy_(tensor)
            is_on_device = path[0] == "task" and spell("", path[2:]) in on_device.get(path[1], ())
            return tensor.to(device) if is_on_device else tensor

        return broadcast_state(state, place)

    def continue_from(self, step: int, state: dict[str, Any]) -> None:
        """Note that this checkpoint has been restored, so the next save follows it."""
        self.saved_step = step
        if self._frozen:
            self._frozen.digests = state.get("frozen", {})

    def is_sound(self, step: int) -> bool:
        """Whether a step's checkpoint still matches its checksums. If not, this warns."""
        if damage := damage_of(self.directory.path(step), shared_disk=self._shard_group is not None):
            log.warning("The weights of step %d are lost, so they cannot be scored: %s", step, damage)
        return damage is None

    def prune(self, newest_step: int, best_step: int | None) -> None:
        """Delete all checkpoints but the newest `keep`, the best and the milestones. Rank 0 alone calls it."""
        steps = sorted({*self._retained, newest_step})
        self._retained = [step for step in steps if step == best_step or step in steps[-self.keep :]]
        for step in steps:
            if step not in self._retained:
                self.directory.prune(step)

    def add_plain_weights(self, *steps: int | None) -> None:
        """Wait for the save in progress, and see that these steps' checkpoints have a `model.pt`."""
        self.writer.wait()
        if is_main():
            for step in set(self.directory.steps()).intersection(steps):
                add_plain_weights(self.directory.path(step), in_pieces=self.task.recipe.parallel.meta_init)

    def close(self) -> None:
        """End the background thread. A sharded save is not waited for: after an error, other ranks may never join."""
        self.writer.close(wait=self._shard_group is None)

    def _write(self, request: SaveRequest, weight_names: dict[str, set[str]], state: dict[str, Any]) -> None:
        """The background thread's part. In this order, a kill at any point leaves a folder that resumes."""
        step = request.step
        if self.task.recipe.device.type == "cuda":  # Each thread has its own current device, which begins as GPU 0.
            torch.cuda.set_device(self.task.recipe.device)
        _check_finite(state["task"], weight_names, step)
        staging = self.directory.staging_path(step)
        try:
            staging.mkdir(parents=True, exist_ok=True)
            write_state(state, staging, self._shard_group)
            if not is_main():
                return
            if self.is_milestone(step):
                (staging / KEEP).touch()
            request.flush_metric_files()
            self.directory.commit(step)
        except OSError as error:
            shutil.rmtree(staging, ignore_errors=True)
            raise Failure(f"Could not save step {step} in {staging.parent}: {error}") from error
        try:
            self.directory.update_links(step, request.best_step)
            request.record_in_status()
            self.prune(step, request.best_step)
        except OSError as error:
            raise Failure(f"Could not update {staging.parent} after saving step {step}: {error}") from error

    def _weight_names(self) -> dict[str, set[str]]:
        """For each module of the task, the keys of its state dict that are parameters rather than buffers."""
        modules = self.task.parts(nn.Module)
        return {name: {key for key, _ in module.named_parameters()} for name, module in modules.items()}


def _check_finite(parts: dict[str, Any], weight_names: dict[str, set[str]], step: int) -> None:
    """Refuse a NaN in a module, and an infinite parameter. A buffer may be infinite, as attention masks are."""
    for name, parameter_keys in weight_names.items():
        for key, value in parts[name].items():
            is_dense = isinstance(value, Tensor) and value.layout == torch.strided
            if not (is_dense and value.is_floating_point() and local_part(value).numel()):
                continue
            extremes = torch.stack(local_part(value).aminmax())  # A NaN spreads to them, and nothing is allocated.
            if extremes.isnan().any() or (key in parameter_keys and extremes.isinf().any()):
                raise Failure(f"{name}.{key} is not finite at step {step}, so that step was not saved.")


def damage_of(checkpoint: Path, shared_disk: bool) -> str | None:
    """What is wrong with a checkpoint, if anything. On a shared disk, each rank checks its share of the files."""
    damage = None
    try:
        if shared_disk:
            check_files(checkpoint, lambda names: names[rank() :: world_size()])
        elif is_main():
            check_files(checkpoint)
    except Damaged as error:
        damage = str(error)
    return next(filter(None, all_gather_object(damage)), None)


def fall_back_to_sound(directory: CheckpointDirectory, shared_disk: bool) -> int:
    """The newest step whose checkpoint is sound, or 0 if none was saved. Newer ones are set aside.

    The folders' names decide, so a copy that has lost its links still resumes.
    """
    damages: dict[int, str] = {}
    for step in reversed(broadcast_object(directory.steps())):
        if damage := damage_of(directory.path(step), shared_disk):
            damages[step] = damage
            continue
        if is_main():
            for damaged_step, damage in damages.items():
                log.warning("%s It is set aside, and the run goes on from step %d.", damage, step)
                directory.set_aside(damaged_step)
        return step
    if damages:  # They keep their names, so that the next launch is refused too instead of starting over.
        raise Mistake(f"No checkpoint is sound: {damages[max(damages)]} To start over, choose another name.")
    return 0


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
        first_by_memory: dict[Any, tuple[KeyPath, Tensor]] = {}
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

    def _allocate(self, tensors: dict[KeyPath, Tensor]) -> None:
        for path, tensor in tensors.items():
            # Writing to a buffer makes the system map its pages.
            self.buffers[_buffer_key(path, tensor)] = _new_buffer(tensor).zero_()

    def _copy(self, state: dict[str, Any]) -> dict[str, Any]:
        reusable = self.buffers
        self.buffers = {}
        copies: dict[Any, Tensor] = {}  # by the memory copied, so that tied weights are written once

        def copy_leaf(path: KeyPath, leaf: Any) -> Any:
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


def _buffer_key(path: KeyPath, tensor: Tensor) -> Any:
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


class FrozenWeights:
    """Knows which tensors the newest checkpoint's `frozen.pt` holds.

    A frozen parameter can still change, as a teacher that follows its student does. So each is compared by its
    digest at every save, and one that has changed is stored with the trained weights from then on.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        self.digests: dict[str, dict[str, str]] = {}  # by the task's part, and the key in its state dict

    def set_apart(self, state: dict[str, Any], previous: Path) -> dict[str, Any]:
        """`state`, with its frozen tensors moved to `frozen_weights`, or dropped if `previous` has them."""
        frozen = self._frozen_entries(state["task"])
        if (previous / FROZEN).exists() and any(self.digests.values()):
            self.digests = {
                part: {key: text for key, text in known.items() if digest(frozen.get(part, {}).get(key)) == text}
                for part, known in self.digests.items()
            }
            source: dict[str, Any] = {"frozen_from": previous}
        else:
            self.digests = {part: {key: digest(tensor) for key, tensor in frozen[part].items()} for part in frozen}
            source = {"frozen_weights": frozen}
        if not any(self.digests.values()):
            return state
        parts = dict(state["task"])
        for part, keys in self.digests.items():
            parts[part] = copy.copy(parts[part])
            for key in keys:
                del parts[part][key]
        return state | {"task": parts, "frozen": self.digests} | source

    def _frozen_entries(self, parts: dict[str, Any]) -> dict[str, dict[str, Tensor]]:
        """The entries of any state dict, the EMA's too, that are the memory of a frozen parameter."""
        parameters = [parameter for module in self.task.parts(nn.Module).values() for parameter in module.parameters()]
        memory = {_address_of(parameter) for parameter in parameters if not parameter.requires_grad} - {None}
        return {
            part: {key: value for key, value in entries.items() if _address_of(value) in memory}
            for part, entries in parts.items()
            if isinstance(entries, dict)
        }


def _address_of(value: Any) -> int | None:
    is_plain = type(value) in (Tensor, nn.Parameter) and not value.is_sparse
    return value.data_ptr() if is_plain else None
