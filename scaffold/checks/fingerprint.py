"""A step's fingerprint: hashes of its batch, and of the loss, weights and buffers that it produced."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from scaffold.base.patterns import is_within
from scaffold.distributed.collectives import all_gather_object
from scaffold.state.hashing import hash_of
from scaffold.state.snapshot import listed_as
from scaffold.training import Batch, Task
from scaffold.training.parts import Parts, of_type

RESULTS = ("loss", "weights", "buffers")  # the keys of what a step computes. The other key is "batch".


def hash_batch(batch: Batch) -> dict[str, str]:
    """Hash each of this rank's micro-batches, by its position. Call it before the step, which may change the batch."""
    return {f"{micro.start}+{micro.size}": hash_of(micro.data) for micro in batch.micros}


def take_fingerprint(task: Task, batch_hashes: dict[str, str], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fingerprint of the step that has just returned `values`. Every rank must call it.

    What may differ between two correct runs is left out: other metrics and plain attributes can hold timings, and
    buffers that are not saved can be caches.
    """
    parts = Parts.of(task)
    weights: list[Any] = []
    buffers: list[Any] = []
    for module in _saved_modules(parts):
        for tensor in module.state_dict(keep_vars=True).values():
            if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor):
                continue
            if isinstance(tensor, nn.Parameter):
                weights.append(tensor)
            else:
                buffers.append(tensor)
    for optimizer in _optimizers(parts):
        state = optimizer.state_dict().get("state", {})
        weights += sorted(state.items(), key=lambda item: str(item[0]))  # A restored optimizer has another order.
    losses = {name: value for name, value in values.items() if name.endswith("loss")}
    own = {"loss": hash_of(losses), "weights": hash_of(weights, quick=True), "buffers": hash_of(buffers, quick=True)}

    by_rank = all_gather_object((batch_hashes, own))
    fingerprint: dict[str, Any] = {"batch": {}}
    for rank_batch_hashes, _ in by_rank:
        fingerprint["batch"].update(rank_batch_hashes)
    for key in RESULTS:
        # A set, so that what is the same on all ranks gives one hash for any number of ranks.
        fingerprint[key] = hash_of({hashes[key] for _, hashes in by_rank})
    return fingerprint


def _saved_modules(parts: Parts) -> list[nn.Module]:
    """Stored fingerprints depend on this order: the checkpoint's own keys first, and then modules in other objects."""
    modules = of_type(parts.by_name, nn.Module) | parts.modules
    unsaved = listed_as(parts.task, "unsaved")
    return [module for name, module in modules.items() if not is_within(name, unsaved)]


def _optimizers(parts: Parts) -> list[Any]:
    optimizers = []
    for learner in parts.learners.values():
        optimizers += [updater.optimizer for updater in learner.updaters]
    return [*optimizers, *parts.optimizers.values()]
