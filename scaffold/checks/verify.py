"""Observers of the loop, which take a step's fingerprint: digests of its batch, and of what it computed.

`Verifier` checks each resume: the step after a checkpoint leaves its fingerprint there, and a resume redoes that step.
If it makes no update, as three in four of a DQN's do, the first step that makes one puts its own in that one's place.
`Trace` takes its place under `scaffold check`, and writes down every step.
"""

import logging
import os
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from scaffold.base.formats import read_record
from scaffold.base.patterns import matches_any
from scaffold.building.data import Data
from scaffold.config.schema import affects_training
from scaffold.distributed.collectives import (
    all_gather_object,
    all_reduce_max,
    broadcast_object,
    is_main,
    main_only,
    world_size,
)
from scaffold.errors import Mistake, comma_list
from scaffold.files import strict_json
from scaffold.folder.checkpoints import NEXT_STEP
from scaffold.folder.status import Launch
from scaffold.runs.loop import STOPPING, Phase
from scaffold.runs.run_state import RunState
from scaffold.state.hashing import hash_of
from scaffold.state.objects import DATASET, HANDLE, RNG_TYPES, kind_of
from scaffold.state.rngs import RngSet
from scaffold.state.snapshot import listed_as
from scaffold.state.walk import walk
from scaffold.training import Batch, Learner, Recipe, Task
from scaffold.training.learner import Ema
from scaffold.training.task_state import of_kind, saved_parts

log = logging.getLogger(__name__)

# These keys are FREE to change, but a step may then round differently.
LAYOUT_KEYS = tuple(f"distributed.{name}" for name in ("strategy", "blocks", "activation_checkpointing", "shard_size"))
BATCH_KEYS = ("data", "batch.size", "batch.stages", "batch.micro")  # A change of these may alter its batch too.

BUFFERS_DIFFER = (
    "Step %d was redone with the same weights, but the buffers differ. Buffers, such as BatchNorm's running "
    "statistics, follow rank 0's micro-batches, so they and all that reads them, such as the scores, depend on the "
    "number of processes."
)
LONGEST_WAIT_FOR_UPDATE = 100  # steps
RESULTS = ("loss", "weights", "buffers")  # The parts of a fingerprint that the step computes. The other is "batch".
TRACE_VARIABLE = "SCAFFOLD_TRACE"  # A launch that has it in its environment appends to that file, and opens no writer.
# What the library saves or seeds itself. These also hold counters that differ between launches, to no effect.
NOT_TRACED = (Learner, Recipe, Ema, RngSet, torch.optim.Optimizer, LRScheduler, *RNG_TYPES)


class Verifier:
    def __init__(self, state: RunState, restored_step: int, determinism: str) -> None:
        self.state = state
        self.recorder = state.recorder
        self.history = state.recorder.history
        self.restored_step = restored_step
        self.determinism = determinism
        self._known = broadcast_object(self._known_fingerprint()) if restored_step else None
        self._step_to_redo = self._known.get("step", restored_step + 1) if self._known else None
        self._restored_weights = _fingerprint(state.task, {}, {}) if self._known else {}
        self._waiting: int | None = None  # the checkpoint that lacks the fingerprint of an update
        self._micro_digests: dict[str, str] | None = None  # of a step that may leave a fingerprint

    def before_step(self, batch: Batch) -> None:
        if batch.step == self.restored_step + 1 and self.state.lost:
            log.warning("The run may not continue bit for bit, since it has lost %s.", comma_list(self.state.lost))
            self.recorder.record_verdict(Launch(verified=False, lost=self.state.lost))
        is_known = self._known is not None and batch.step - 1 == self.restored_step
        if batch.step > 1 and self.state.is_saved(batch.step - 1) and not is_known:
            self._waiting = batch.step - 1
        if self._waiting is not None or batch.step == self._step_to_redo:
            self._micro_digests = _batch_digests(batch)
            self._optimizer_steps = steps = list[None]()
            self._hook = register_optimizer_step_post_hook(lambda *_: steps.append(None))

    def after_step(self, step: int, values: Mapping[str, Any], phase: Phase) -> None:
        if self._micro_digests is None:
            return
        micro_digests, self._micro_digests = self._micro_digests, None
        self._hook.remove()
        [has_updated] = all_reduce_max(bool(self._optimizer_steps))
        is_wanted = self._waiting is not None and (has_updated or step == self._waiting + 1)
        if is_wanted or step == self._step_to_redo:
            fingerprint = _fingerprint(self.state.task, micro_digests, values)
            if self._known and step == self._step_to_redo and not self.state.lost and is_main():
                self.recorder.record_verdict(self._compare(step, self._known, fingerprint))
            if self._waiting is not None and is_wanted and is_main():
                text = strict_json(fingerprint | {"step": step, "launch": self.history.number}, indent=1) + "\n"
                self.state.checkpointer.add_file(self._waiting, NEXT_STEP, text)
        if self._waiting is not None and (has_updated or step == self._waiting + LONGEST_WAIT_FOR_UPDATE):
            self._waiting = None

    @main_only
    def _known_fingerprint(self) -> dict[str, Any] | None:
        with suppress(Mistake, OSError):
            known = read_record(self.recorder.folder.checkpoints.path(self.restored_step) / NEXT_STEP)
            is_whole = isinstance(known.get("batch"), dict) and known.keys() >= set(RESULTS)
            if is_whole and known.get("launch") in range(1, self.history.number):
                return known
        return None

    def _compare(self, step: int, known: dict[str, Any], redone: dict[str, Any]) -> Launch:
        """`verified` is True if the step is the same, False if it breaks a promise, and None if it shows nothing."""
        differing = [part for part in ("batch", *RESULTS) if known[part] != redone[part]]
        promised, reasons = self._promised_parts(known, redone)
        broken = [part for part in differing if part in promised]
        # A batch may carry something that no step reads, such as a timing.
        if not set(differing) & set(RESULTS) or (not broken and "weights" in promised):
            if redone["weights"] == self._restored_weights["weights"]:
                log.info(
                    "Step %d was redone with the same result, but it updates no weights, so it proves little.", step
                )
                return Launch(verified=None)
            if "buffers" in differing:
                log.warning(BUFFERS_DIFFER, step)
                return Launch(verified=True, buffers_differ=True)
            same = "weights and buffers" if "loss" in differing else "loss, weights and buffers"
            log.info("Verified: the saved state is restored, and step %d was redone with the same %s.", step, same)
            return Launch(verified=True)
        if not broken:
            same_batch = "has the same batch as before, but " if "batch" not in differing else ""
            log.info("Step %d %sis not expected to repeat its result, given %s.", step, same_batch, comma_list(reasons))
            return Launch(verified=None)
        if "batch" in broken:
            finding = "its data differs: the batch is not the one that it had before"
            suspect = "the data's files, or state in the dataset"
        else:
            finding = f"its batch is the same, but its computation differs, in the {comma_list(broken)}"
            suspect = "state that is not saved"
            if self.state.task.recipe.device.type == "mps":
                suspect = f"a kernel that does not repeat, of which torch does not always warn on MPS, or {suspect}"
        drift = "; ".join(self.recorder.status.drift_since(known["launch"]))
        cause = f"Changed since then: {drift}." if drift else f"Nothing recorded has changed, so suspect {suspect}."
        advice = "`scaffold check` tests an experiment for such faults."
        log.warning(
            "The run does not continue bit for bit. Step %d was redone, and %s. %s %s", step, finding, cause, advice
        )
        return Launch(verified=False)

    def _promised_parts(self, known: dict[str, Any], redone: dict[str, Any]) -> tuple[set[str], list[str]]:
        """The parts of the fingerprint that must be as before, and the reasons why the others need not be."""
        changed_keys = self.history.changed_keys_since(known["launch"])
        altering = [key for key in changed_keys if affects_training(key) or key in LAYOUT_KEYS]
        reasons = [f"the change of {key}" for key in altering]
        if self.determinism == "fast":
            reasons.append("determinism=fast")
        processes_changed = self.history.processes_changed_since(known["launch"])
        if processes_changed and (self.determinism != "exact" or self.state.ranks_differed):
            reasons.append("the other number of processes")
        if known["batch"].keys() != redone["batch"].keys():  # Random draws follow the micro-batches.
            return set(), reasons or ["the other micro-batches"]
        if any(matches_any(key, BATCH_KEYS) for key in altering):
            return set(), reasons
        if reasons:
            return {"batch"}, reasons
        # Each rank sums its own losses, and BatchNorm's statistics follow rank 0's micro-batches.
        return ({"batch", "weights"} if processes_changed else {"batch", *RESULTS}), reasons


class Trace:
    """Writes a line for every step, with its fingerprint and the values that the task and the data hold."""

    def __init__(self, path: Path, state: RunState, data: Data) -> None:
        self.path = path
        self.state = state
        self.task = state.task
        self.data = data

    @classmethod
    def if_requested(cls, state: RunState, data: Data) -> "Trace | None":
        """A check has only a few steps. So they count from a branch's start, and the first two cross epochs' ends."""
        if TRACE_VARIABLE not in os.environ:
            return None
        branch = state.recorder.status.parent
        first = branch.step if branch else 0
        state.config.stop_at += first
        state.guards.cuts_each_launch = True
        data.train.source.leap_over_epochs(first, data.train.steps)
        return cls(Path(os.environ[TRACE_VARIABLE]), state, data)

    def before_step(self, batch: Batch) -> None:
        self._micro_digests = _batch_digests(batch)
        self._values_before = self._values()

    def after_step(self, step: int, values: Mapping[str, Any], phase: Phase) -> None:
        if phase is STOPPING:
            return
        line = {
            "step": step,
            "fingerprint": _fingerprint(self.task, self._micro_digests, values),
            "before": self._values_before,
            "after": self._values(),
            "follows_evaluations": any(learner.rates.follows_scores for learner in self.task.parts(Learner).values()),
            "follows_workers": any(len(stream.loaders) > 1 for stream in self.data.streams()),
            "cut": self.state.guards.cut.name,
            "unsaved": [_shortened(f"task.{path}") for path in listed_as(self.task, "unsaved")],
            "lost": self.state.lost,
        }
        if is_main():
            with self.path.open("a", encoding="utf-8") as file:
                file.write(strict_json(line) + "\n")

    def _values(self) -> dict[str, str]:
        """Each number, tensor and container within reach, in short, by a name such as `model.calls`."""
        found = {}
        train = self.data.train
        for root, root_name in ((train.dataset, "data.train"), (train.sampler, "data.sampler"), (self.task, "task")):
            outside: tuple[str, ...] = ()  # the names of the task's files, loggers and datasets
            for name, value, _ in walk(root, root_name, stop_at=NOT_TRACED):
                if kind_of(type(value)) is HANDLE or (kind_of(type(value)) is DATASET and root is self.task):
                    outside += (f"{name}.",)
                elif not name.startswith(outside) and (text := _in_short(value)):
                    found[_shortened(name)] = text
        if world_size() == 1:
            return found
        by_rank = all_gather_object(found)
        return {f"{name} on rank {rank}": text for rank, values in enumerate(by_rank) for name, text in values.items()}


def _shortened(name: str) -> str:
    return name.replace("task.model.", "model.", 1)


def _batch_digests(batch: Batch) -> dict[str, str]:
    """A digest of each of this rank's micro-batches, by its place. Take them before a step can change the batch."""
    return {f"{micro.start}+{micro.size}": hash_of(micro.data) for micro in batch.micros}


def _fingerprint(task: Task, micro_digests: dict[str, str], values: Mapping[str, Any]) -> dict[str, Any]:
    """Call it on every rank, right after a step that returned these `values`.

    It leaves out what may differ between two faithful runs: other metrics and plain attributes can hold timings,
    and buffers that are not saved can be caches.
    """
    weights: list[Any] = []
    buffers: list[Any] = []
    for module in of_kind(saved_parts(task), nn.Module).values():
        for tensor in module.state_dict(keep_vars=True).values():
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                (weights if isinstance(tensor, nn.Parameter) else buffers).append(tensor)
    for learner in task.parts(Learner).values():
        weights += learner.moments()
    for optimizer in task.parts(torch.optim.Optimizer).values():  # by index, since a restored one has another order
        weights += sorted(optimizer.state_dict().get("state", {}).items(), key=lambda item: str(item[0]))
    losses = {name: value for name, value in values.items() if name.endswith("loss")}
    own: dict[str, Any] = {
        "batch": micro_digests,
        "loss": hash_of(losses),
        "weights": hash_of(weights),
        "buffers": hash_of(buffers),
    }

    by_rank = all_gather_object(own)
    # As sets, so that what all ranks hold alike gives one fingerprint on any number of them.
    results = {part: hash_of({digests[part] for digests in by_rank}) for part in RESULTS}
    return {"batch": {place: text for digests in by_rank for place, text in digests["batch"].items()}, **results}


def _in_short(value: Any) -> str | None:
    if isinstance(value, int | float | np.number):
        return str(value)
    if isinstance(value, Tensor | np.ndarray):
        is_unread = isinstance(value, np.memmap) or nn.parameter.is_lazy(value)  # type: ignore[arg-type]
        return None if is_unread else f"#{hash_of(value)}"
    if isinstance(value, list | dict | set | deque):
        return f"{len(value)} items"
    return f"#{hash_of(value)}" if isinstance(value, str) else None
