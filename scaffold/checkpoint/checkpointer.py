"""Saves checkpoints in the background, reads them on every rank, and decides which ones are kept.

The training loop only waits for the state to be copied in memory, and for the previous save. A thread then runs
`_write`, whose steps are ordered so that a kill at any point leaves a folder that can be resumed. Only rank 0 writes,
unless the model is sharded: then each rank's thread writes its shards, and rank 0's commits once all have finished.

The files are written into a staging folder (`format.py`). To *commit* is to rename that folder to its final name, such
as `step_00000600` (`folder/checkpoints.py`). A *milestone* is a checkpoint that `checkpoint.keep_every` asks for.
"""

import logging
import secrets
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scaffold.checkpoint.buffers import SaveBuffers, distinct_tensors
from scaffold.checkpoint.contents import CheckpointState
from scaffold.checkpoint.format import add_plain_weights, read_state, write_state
from scaffold.checkpoint.frozen import FrozenWeights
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
from scaffold.errors import Failure, Mistake, NotFinite
from scaffold.files import write_text
from scaffold.folder.checkpoints import KEEP, CheckpointStore, Damaged, check_files
from scaffold.nested.tree import KeyPath, format_path, leaves
from scaffold.state.hashing import hash_of
from scaffold.state.packed_weights import is_packed_weight

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SaveRequest:
    """What `Checkpointer.save` needs to know besides the state."""

    step: int
    modules: dict[str, nn.Module]  # the task's modules, under the names that they have in the state
    best_steps: Sequence[int] = ()  # the best first
    is_milestone: bool = False  # A milestone is never pruned.
    before_commit: Callable[[], None] = lambda: None
    after_commit: Callable[[], None] = lambda: None  # This runs once the links point to the new checkpoint.


class _WeightNames(NamedTuple):
    """The keys of a module's state dict that `_check_finite` treats specially."""

    parameters: set[str]
    packed: set[str]  # Whatever their dtype, the bytes of these parameters are not numbers of that dtype.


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
        # These are the steps that `_prune` considers. Old milestones leave the list, so they do not slow pruning down.
        self._retained = store.steps()
        self._thread = _single_core_thread()
        self._pending: Future[None] | None = None
        self._buffers = SaveBuffers()
        self._last_copy: CheckpointState | None = None  # the state that this launch saved last
        self._frozen = None
        self._shard_group = None
        if layout.is_sharded:  # The thread needs its own group, or its collectives would mix with those of the steps.
            self._shard_group = dist.new_group(backend="gloo", timeout=timedelta(seconds=layout.timeout))
            if frozen_once:
                log.warning("checkpoint.frozen=once has no effect under FSDP: each checkpoint holds all weights.")
        elif frozen_once:
            self._frozen = FrozenWeights()

    @property
    def is_writing(self) -> bool:
        """Whether the background thread is still busy."""
        return self._pending is not None and not self._pending.done()

    def prepare(self, get_state: Callable[[], Any]) -> None:
        """Allocate the buffers for a state in the background, so that the first save does not have to."""
        if self._layout.is_sharded or self._frozen:
            return
        state = get_state()
        if is_main() and self._pending is None and not self._buffers.tensors:
            self._pending = self._thread.submit(self._buffers.allocate, distinct_tensors(state))

    def save(self, state: CheckpointState, request: SaveRequest) -> None:
        """Copy the state, and start writing it in the background."""
        if is_main() or self._layout.is_sharded:
            self.wait()  # The last save may still be reading the buffers, or writing the `frozen.pt` to link to.
            if self._frozen:
                state = self._frozen.separate(state, request.modules, previous=self._store.path(self.saved_step))
            weight_names = {name: _weight_names(module) for name, module in request.modules.items()}
            self._last_copy = self._buffers.copy(state)
            self._pending = self._thread.submit(self._write, self._last_copy, request, weight_names)
        self.saved_step = request.step

    def has_saved(self, state: Mapping[str, Any]) -> bool:
        """Return whether this launch's last save had the same values under the keys of `state`. Call it on rank 0.

        The result is True if this launch has saved nothing. Tensors in `frozen.pt` are not compared.
        """
        if self._last_copy is None:
            return True
        current = leaves(state)
        saved = leaves({key: value for key, value in self._last_copy.items() if key in state})
        if current.keys() != saved.keys() and self._frozen is None:
            return False
        return all(hash_of(current.get(path)) == hash_of(value) for path, value in saved.items())

    def add_file(self, step: int, name: str, text: str) -> None:
        """Add a file to a checkpoint once that is written. Errors are ignored, and only `close` waits for this."""
        self._thread.submit(write_text, self._store.path(step) / name, text)

    def wait(self) -> None:
        """Wait for the write in progress, and raise its error if it had one."""
        pending = self._pending
        self._pending = None
        if pending is not None:
            pending.result()

    def raise_if_failed(self) -> None:
        """Raise the error of a write that has ended, without waiting for one that has not."""
        if not self.is_writing:
            self.wait()

    def read(self, step: int, weights: dict[str, Any]) -> CheckpointState:
        """Return a checkpoint's state on every rank. To save memory, tensors may be read directly into `weights`."""
        folder = self._store.path(step)
        if self._layout.is_sharded:
            return read_state(folder, self._layout.mesh(self._device), into={"task": weights})
        # Only rank 0 reads, so that the ranks need no shared disk. The others hold one tensor at a time on the CPU.
        state: CheckpointState = {}
        if is_main():
            state = read_state(folder)
        on_device = broadcast_object(state.get("on_device"))
        targets = leaves({"task": weights})

        def place(path: KeyPath, tensor: Tensor) -> Tensor:
            target = targets.get(path)
            if type(target) is Tensor and target.shape == tensor.shape and target.dtype == tensor.dtype:
                return target.copy_(tensor)
            if path[0] == "task" and format_path("", path[2:]) in on_device.get(path[1], ()):
                return tensor.to(self._device)
            return tensor

        return broadcast_state(state, place)

    def continue_from(self, step: int, weights: dict[str, Any]) -> CheckpointState:
        """Read a checkpoint like `read`, and record it as the newest saved one."""
        state = self.read(step, weights)
        self.saved_step = step
        if self._frozen:
            self._frozen.hashes = state.get("frozen", {})
        return state

    def damage_of(self, step: int) -> str | None:
        """Return what is wrong with a checkpoint's files, or None if they are valid."""
        return _damage_of(self._store.path(step), self._layout)

    def update_links(self, best_step: int | None) -> None:
        """Wait for the write in progress, and then update the links `latest` and `best`."""
        self.wait()
        if is_main():
            self._store.update_links(self.saved_step, best_step)

    def remove_leftovers(self, best_steps: Sequence[int]) -> None:
        """Remove what a killed launch left half written or not yet pruned. Call it on rank 0, before the first save."""
        self._store.clear_leftovers()
        if self.saved_step:
            self._prune(self.saved_step, best_steps)
        else:  # A run that has saved only step 0 starts over.
            self._store.delete(0)

    def add_plain_weights(self, *steps: int | None) -> None:
        """Wait for the write in progress, and make sure that the checkpoints of these steps have a `model.pt`."""
        self.wait()
        if is_main():
            for step in set(self._store.steps()).intersection(steps):
                add_plain_weights(self._store.path(step), in_pieces=self._layout.meta_init)

    def close(self) -> None:
        """End the thread. This does not wait for a sharded save, which other ranks may never join after an error."""
        self._thread.shutdown(wait=not self._layout.is_sharded)

    def _write(self, state: CheckpointState, request: SaveRequest, weight_names: dict[str, _WeightNames]) -> None:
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
            self._store.update_links(step, next(iter(request.best_steps), None))
            request.after_commit()
            self._prune(step, request.best_steps)
        except OSError as error:
            raise Failure(f"Could not update {staging.parent} after saving step {step}: {error}") from error

    def _prune(self, newest_step: int, best_steps: Sequence[int]) -> None:
        """Delete all checkpoints except the newest `keep`, the best and the milestones."""
        steps = sorted({*self._retained, newest_step})
        wanted = {*steps[-self._keep :], *best_steps}
        self._retained = [step for step in steps if step in wanted]
        for step in steps:
            if step not in wanted:
                self._store.prune(step)


def newest_valid_step(store: CheckpointStore, layout: Layout, last_saved: int) -> int:
    """Return the step to continue after, or 0 for a new run. Every rank must call this.

    Newer checkpoints that are damaged are set aside by renaming them. The steps are read from the folders' names, so a
    copy of a run that has lost its `latest` link still resumes. If a run has saved before but has no valid checkpoint,
    this raises a Mistake instead of starting over.
    """
    damages: dict[int, str] = {}
    for step in reversed(broadcast_object(store.steps())):
        damage = _damage_of(store.path(step), layout)
        if damage:
            damages[step] = damage
            continue
        if is_main():
            for damaged_step, damage in damages.items():
                log.warning("%s It is set aside, and the run goes on from step %d.", damage, step)
                store.set_aside(damaged_step)
        return step

    advice = "To start over, choose another name."
    if damages:  # These checkpoints are not set aside, so that the next launch raises this error too.
        raise Mistake(f"No checkpoint is valid: {damages[max(damages)]} {advice}")
    if last_saved:
        raise Mistake(f"{store.folder.parent} was saved at step {last_saved}, but has no checkpoint. {advice}")
    return 0


def check_disk_is_shared(folder: Path, layout: Layout) -> None:
    """Raise a Mistake if each rank must write its own shards, but one of them does not see rank 0's folder."""
    if not layout.is_sharded:
        return
    probe = folder / broadcast_object(f".visible-{secrets.token_hex(8)}")
    if is_main():
        probe.touch()
    barrier()
    # This lists the folder, because a network file system may answer `exists` from its cache.
    is_visible = folder.is_dir() and probe in folder.iterdir()
    visible_by_rank = all_gather_object(is_visible)
    if is_main():
        probe.unlink()
    if not all(visible_by_rank):
        blind_rank = visible_by_rank.index(False)
        raise Mistake(f"Rank {blind_rank} does not share a disk with rank 0 at {folder}, which distributed=fsdp needs.")


def _damage_of(checkpoint: Path, layout: Layout) -> str | None:
    """Verify a checkpoint's checksums. The ranks of a sharded run share a disk, so they divide the files among them."""
    own_damage = None
    try:
        if layout.is_sharded:
            check_files(checkpoint, lambda names: names[rank() :: world_size()])
        elif is_main():
            check_files(checkpoint)
    except Damaged as error:
        own_damage = str(error)
    for damage in all_gather_object(own_damage):
        if damage:
            return damage
    return None


def _single_core_thread() -> ThreadPoolExecutor:
    """Return a thread whose torch calls start no further threads.

    The thread would otherwise get OpenMP threads of its own. GNU OpenMP would then have more threads than cores, and
    would let them sleep between kernels from then on, which can make every training step on a CPU 50% slower.
    """
    thread = ThreadPoolExecutor(1, "checkpoint")
    thread_count = torch.get_num_threads()
    thread.submit(torch.get_num_threads).result()  # A thread's first use of torch would undo the next line.
    thread.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(thread_count)  # The previous line also changed the default for future threads.
    return thread


def _weight_names(module: nn.Module) -> _WeightNames:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    packed = {name for name, parameter in parameters.items() if is_packed_weight(parameter)}
    return _WeightNames(set(parameters), packed)


def _check_finite(parts: dict[str, Any], weight_names: dict[str, _WeightNames], step: int) -> None:
    """Raise a Failure for a NaN in a module, or an infinite parameter. A buffer may be infinite, as masks are."""
    for name, keys in weight_names.items():
        for key, value in parts[name].items():
            if key in keys.packed or not _has_extremes(value):
                continue
            extremes = torch.stack(local_part(value).aminmax())  # A NaN propagates to these, and nothing is allocated.
            if extremes.isnan().any() or (key in keys.parameters and extremes.isinf().any()):
                raise NotFinite(f"{name}.{key} is not finite at step {step}, so that step was not saved.", step)


def _has_extremes(value: Any) -> bool:
    """Return whether a value is a dense tensor of floats that `aminmax` accepts. Those of 8 bits only store values."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return value.is_floating_point() and value.itemsize > 1 and local_part(value).numel() > 0
