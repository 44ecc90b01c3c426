"""Saving in the background, reading on every rank, and which checkpoints are kept.

The loop waits only for a copy of the state in memory, or for the save before. A thread then goes through `_write`, in
whose order a kill at any point leaves a folder that resumes. Rank 0 alone does that, unless the layout is sharded: then
each rank's thread writes its shards, and rank 0's commits once it has heard from all.
"""

import copy
import logging
import secrets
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

from scaffold.checkpoint.format import add_plain_weights, read_state, write_state
from scaffold.distributed.collectives import (
    all_gather_object,
    barrier,
    broadcast_object,
    broadcast_state,
    is_main,
    local_part,
    rank,
    world_size,
)
from scaffold.distributed.layout import Layout
from scaffold.errors import Failure, Mistake
from scaffold.files import write_text
from scaffold.folder.checkpoints import FROZEN, KEEP, CheckpointStore, Damaged, check_files
from scaffold.nested.tree import KeyPath, format_path, leaves, map_with_path
from scaffold.state.hashing import hash_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SaveRequest:
    step: int
    modules: dict[str, nn.Module]  # of the task, by the names that the state has for them
    best_step: int | None = None
    is_milestone: bool = False  # whether it is kept for good
    before_commit: Callable[[], None] = lambda: None
    after_commit: Callable[[], None] = lambda: None  # once the links point to it


class Checkpointer:
    """Saves and reads a run's checkpoints. Every rank makes the same calls."""

    def __init__(
        self, store: CheckpointStore, layout: Layout, device: torch.device, keep: int, frozen_once: bool = False
    ) -> None:
        self.saved_step = 0  # the newest step that is saved, or being saved
        self._store = store
        self._layout = layout
        self._device = device
        self._keep = keep
        self._retained = store.steps()  # what pruning looks at; milestones drop out, so they do not slow it
        self._thread = _thread_on_one_core()
        self._pending: Future[None] | None = None
        self._buffers = _Buffers()
        self._copied: dict[str, Any] | None = None  # the state that this launch saved last
        self._frozen = None
        self._shard_group = None
        if layout.is_sharded:  # The thread's collectives must not cross those of the next steps.
            self._shard_group = dist.new_group(backend="gloo", timeout=timedelta(seconds=layout.timeout))
            if frozen_once:
                log.warning("checkpoint.frozen=once has no effect under FSDP: each checkpoint holds all weights.")
        elif frozen_once:
            self._frozen = _FrozenWeights()

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def prepare(self, get_state: Callable[[], dict[str, Any]]) -> None:
        """Have the thread make the buffers for a state like this one, so that the first save need not wait for that."""
        if self._layout.is_sharded or self._frozen:
            return
        state = get_state()
        if is_main() and self._pending is None and not self._buffers.tensors:
            self._pending = self._thread.submit(self._buffers.allocate, _distinct_tensors(state))

    def save(self, state: dict[str, Any], request: SaveRequest) -> None:
        if is_main() or self._layout.is_sharded:
            self.wait()  # The last save may still be reading the buffers, and has the frozen weights to link to.
            if self._frozen:
                state = self._frozen.set_apart(state, request.modules, previous=self._store.path(self.saved_step))
            weight_names = {name: set(dict(module.named_parameters())) for name, module in request.modules.items()}
            self._copied = self._buffers.copy(state)
            self._pending = self._thread.submit(self._write, self._copied, request, weight_names)
        self.saved_step = request.step

    def has_saved(self, state: dict[str, Any]) -> bool:
        """On rank 0, whether this launch's last save had these values, as far as it has copied any."""
        if self._copied is None:
            return True
        now = leaves(state)
        then = leaves({key: self._copied[key] for key in state})
        is_whole = now.keys() == then.keys() or self._frozen is not None
        return is_whole and all(hash_of(now.get(path)) == hash_of(value) for path, value in then.items())

    def add_file(self, step: int, name: str, text: str) -> None:
        """Put a file into a checkpoint once that is written, if it is. Only `close` waits for this."""
        self._thread.submit(write_text, self._store.path(step) / name, text)

    def wait(self) -> None:
        """Let the write in progress end, and raise its error if it had one."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def raise_if_failed(self) -> None:
        if not self.is_writing:
            self.wait()

    def read(self, step: int, weights: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint's state, on every rank. To spare memory, it may be read straight into these `weights`."""
        if self._layout.is_sharded:
            return read_state(self._store.path(step), self._layout.mesh(self._device), into={"task": weights})
        # Only rank 0 reads, so that the ranks need no shared disk. The others hold one tensor at a time on the CPU.
        state = read_state(self._store.path(step)) if is_main() else {}
        on_device = broadcast_object(state.get("on_device"))
        targets = leaves({"task": weights})

        def place(path: KeyPath, tensor: Tensor) -> Tensor:
            target = targets.get(path)
            if type(target) is Tensor and (target.shape, target.dtype) == (tensor.shape, tensor.dtype):
                return target.copy_(tensor)
            is_on_device = path[0] == "task" and format_path("", path[2:]) in on_device.get(path[1], ())
            return tensor.to(self._device) if is_on_device else tensor

        return broadcast_state(state, place)

    def continue_from(self, step: int, weights: dict[str, Any]) -> dict[str, Any]:
        """As `read`, for the checkpoint that the next save is to follow."""
        state = self.read(step, weights)
        self.saved_step = step
        if self._frozen:
            self._frozen.digests = state.get("frozen", {})
        return state

    def damage_of(self, step: int) -> str | None:
        return _damage_of(self._store.path(step), self._layout)

    def update_links(self, best_step: int | None) -> None:
        self.wait()
        if is_main():
            self._store.update_links(self.saved_step, best_step)

    def tidy(self, best_step: int | None) -> None:
        """On rank 0, before the first save: remove what a killed launch had half written, or not yet pruned."""
        self._store.clear_leftovers()
        if self.saved_step:
            self._prune(self.saved_step, best_step)
        else:  # A run that has saved only its baseline begins anew.
            self._store.prune(0)

    def add_plain_weights(self, *steps: int | None) -> None:
        """Wait for the save in progress, and see that these steps' checkpoints have a `model.pt`."""
        self.wait()
        if is_main():
            for step in set(self._store.steps()).intersection(steps):
                add_plain_weights(self._store.path(step), in_pieces=self._layout.meta_init)

    def close(self) -> None:
        """End the thread. A sharded save is not waited for: after an error, other ranks may never join."""
        self._thread.shutdown(wait=not self._layout.is_sharded)

    def _write(self, state: dict[str, Any], request: SaveRequest, weight_names: dict[str, set[str]]) -> None:
        step = request.step
        if self._device.type == "cuda":  # Each thread has its own current device, which begins as GPU 0.
            torch.cuda.set_device(self._device)
        _check_finite(state["task"], weight_names, step)
        staging = self._store.staging_path(step)
        try:
            staging.mkdir(parents=True, exist_ok=True)
            write_state(state, staging, self._shard_group)
            if not is_main():
                return
            if request.is_milestone:
                (staging / KEEP).touch()
            request.before_commit()
            self._store.commit(step)
        except OSError as error:
            shutil.rmtree(staging, ignore_errors=True)
            raise Failure(f"Could not save step {step} in {staging.parent}: {error}") from error
        try:
            self._store.update_links(step, request.best_step)
            request.after_commit()
            self._prune(step, request.best_step)
        except OSError as error:
            raise Failure(f"Could not update {staging.parent} after saving step {step}: {error}") from error

    def _prune(self, newest_step: int, best_step: int | None) -> None:
        """Delete all checkpoints but the newest `keep`, the best and the milestones."""
        steps = sorted({*self._retained, newest_step})
        self._retained = [step for step in steps if step == best_step or step in steps[-self._keep :]]
        for step in steps:
            if step not in self._retained:
                self._store.prune(step)


def newest_valid_step(store: CheckpointStore, layout: Layout, last_saved: int) -> int:
    """The step to continue after, or 0 for a new run. Newer checkpoints are set aside. Every rank must call it.

    The folders' names decide, so a copy that has lost its links still resumes. A run that has saved never starts over.
    """
    damages: dict[int, str] = {}
    for step in reversed(broadcast_object(store.steps())):
        if damage := _damage_of(store.path(step), layout):
            damages[step] = damage
            continue
        if is_main():
            for damaged_step, damage in damages.items():
                log.warning("%s It is set aside, and the run goes on from step %d.", damage, step)
                store.set_aside(damaged_step)
        return step
    advice = "To start over, choose another name."
    if damages:  # They keep their names, so that the next launch is refused too.
        raise Mistake(f"No checkpoint is sound: {damages[max(damages)]} {advice}")
    if last_saved:
        raise Mistake(f"{store.folder.parent} was saved at step {last_saved}, but has no checkpoint. {advice}")
    return 0


def check_disk_is_shared(folder: Path, layout: Layout) -> None:
    """Raise a Mistake if each rank is to write its own shards, but one does not see rank 0's folder."""
    if not layout.is_sharded:
        return
    probe = folder / broadcast_object(f".visible-{secrets.token_hex(8)}")
    if is_main():
        probe.touch()
    barrier()
    # The folder is listed, because a network file system may answer `exists` from its cache.
    seen = all_gather_object(folder.is_dir() and probe.name in {path.name for path in folder.iterdir()})
    if is_main():
        probe.unlink()
    if not all(seen):
        raise Mistake(
            f"Rank {seen.index(False)} does not share a disk with rank 0 at {folder}, which distributed=fsdp needs."
        )


class _Buffers:
    """Memory on the CPU that every save reuses."""

    def __init__(self) -> None:
        self.tensors: dict[Any, Tensor] = {}

    def allocate(self, tensors: dict[KeyPath, Tensor]) -> None:
        for path, tensor in tensors.items():
            self.tensors[_buffer_key(path, tensor)] = _new_buffer(tensor).zero_()  # Writing maps its pages.

    def copy(self, state: dict[str, Any]) -> dict[str, Any]:
        reusable = self.tensors
        self.tensors = {}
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
                self.tensors[_buffer_key(path, leaf)] = buffer
                copies[memory] = buffer
            return copies[memory]

        with torch.no_grad():
            copied = map_with_path(copy_leaf, state)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return copied


class _FrozenWeights:
    """`checkpoint.frozen=once`: knows which tensors are in the `frozen.pt` to which each checkpoint links.

    A frozen parameter can still change, as a teacher that follows its student does. So each is compared by its
    digest at every save, and one that has changed is stored with the trained weights from then on.
    """

    def __init__(self) -> None:
        self.digests: dict[str, dict[str, str]] = {}  # by the task's part, and the key in its state dict

    def set_apart(self, state: dict[str, Any], modules: dict[str, nn.Module], previous: Path) -> dict[str, Any]:
        """`state`, with its frozen tensors moved to `frozen_weights`, or dropped if `previous` has them."""
        frozen = _frozen_entries(state["task"], modules)
        if (previous / FROZEN).exists() and any(self.digests.values()):
            self.digests = {
                part: {key: text for key, text in known.items() if hash_of(frozen.get(part, {}).get(key)) == text}
                for part, known in self.digests.items()
            }
            source: dict[str, Any] = {"frozen_from": previous}
        else:
            self.digests = {part: {key: hash_of(tensor) for key, tensor in frozen[part].items()} for part in frozen}
            source = {"frozen_weights": frozen}
        if not any(self.digests.values()):
            return state
        parts = dict(state["task"])
        for part, keys in self.digests.items():
            parts[part] = copy.copy(parts[part])
            for key in keys:
                del parts[part][key]
        return state | {"task": parts, "frozen": self.digests} | source


def _frozen_entries(parts: dict[str, Any], modules: dict[str, nn.Module]) -> dict[str, dict[str, Tensor]]:
    """The entries of any state dict, the EMA's too, that are the memory of a frozen parameter."""
    parameters = [parameter for module in modules.values() for parameter in module.parameters()]
    memory = {_address_of(parameter) for parameter in parameters if not parameter.requires_grad} - {None}
    return {
        part: {key: value for key, value in entries.items() if _address_of(value) in memory}
        for part, entries in parts.items()
        if isinstance(entries, dict)
    }


def _damage_of(checkpoint: Path, layout: Layout) -> str | None:
    """The ranks of a sharded layout share a disk, so each checks its share of the files."""
    damage = None
    try:
        if layout.is_sharded:
            check_files(checkpoint, lambda names: names[rank() :: world_size()])
        elif is_main():
            check_files(checkpoint)
    except Damaged as error:
        damage = str(error)
    return next(filter(None, all_gather_object(damage)), None)


def _distinct_tensors(state: dict[str, Any]) -> dict[KeyPath, Tensor]:
    first_by_memory: dict[Any, tuple[KeyPath, Tensor]] = {}
    for path, leaf in leaves(state).items():
        if type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_quantized:
            first_by_memory.setdefault(_view_of(leaf), (path, leaf))
    return dict(first_by_memory.values())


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


def _buffer_key(path: KeyPath, tensor: Tensor) -> Any:
    return path, tensor.shape, tensor.dtype


def _view_of(tensor: Tensor) -> Any:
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


def _address_of(value: Any) -> int | None:
    is_plain = type(value) in (Tensor, nn.Parameter) and not value.is_sparse
    return value.data_ptr() if is_plain else None
