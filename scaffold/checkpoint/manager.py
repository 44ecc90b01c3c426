"""The order in which a save is committed, which checkpoints are kept, and how one reaches every rank."""

import functools
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from scaffold.checkpoint import storage
from scaffold.checkpoint.async_writer import AsyncWriter
from scaffold.checkpoint.directory import KEEP, CheckpointDirectory
from scaffold.checkpoint.frozen import FrozenWeights
from scaffold.checkpoint.soundness import damage_of
from scaffold.distributed import is_main
from scaffold.distributed.collectives import broadcast_object, broadcast_state
from scaffold.distributed.parallel import local_part
from scaffold.errors import Failure
from scaffold.nested.tree import Path, leaves, spell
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
            return storage.read(self.directory.path(step), mesh, into={"task": weights})
        # Only rank 0 reads, so that the ranks need no shared disk. The others hold one tensor at a time on the CPU.
        state = storage.read(self.directory.path(step)) if is_main() else {}
        on_device = broadcast_object(state.get("on_device", {}))
        targets = leaves({"task": weights})

        def place(path: Path, tensor: Tensor) -> Tensor:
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
                storage.add_plain_weights(self.directory.path(step), in_pieces=self.task.recipe.parallel.meta_init)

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
            storage.write(state, staging, self._shard_group)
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
