"""The fingerprint of a step: digests of its batch, and of what it computed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from scaffold.distributed.collectives import all_gather_object
from scaffold.nested.digest import digest
from scaffold.training import Batch, Learner, Task

RESULTS = ("loss", "weights", "buffers")  # The parts of a fingerprint that the step computes. The other is "batch".


def batch_digests(batch: Batch) -> dict[str, str]:
    """A digest of each of this rank's micro-batches, by its place. Take them before a step can change the batch."""
    return {f"{micro.start}+{micro.size}": digest(micro.data) for micro in batch.micros}


def fingerprint(task: Task, micro_digests: dict[str, str], values: Mapping[str, Any]) -> dict[str, Any]:
    """Call it on every rank, right after a step that returned these `values`.

    It leaves out what may differ between two faithful runs: other metrics and plain attributes can hold timings,
    and buffers that are not saved can be caches.
    """
    weights: list[Any] = []
    buffers: list[Any] = []
    for module in task.parts(nn.Module).values():
        for tensor in module.state_dict(keep_vars=True).values():
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                (weights if isinstance(tensor, nn.Parameter) else buffers).append(tensor)
    optimizers = [updater.optimizer for learner in task.parts(Learner).values() for updater in learner.updaters]
    optimizers += task.parts(torch.optim.Optimizer).values()
    for optimizer in optimizers:  # by index, because a restored optimizer may list its state in another order
        weights += sorted(optimizer.state_dict().get("state", {}).items(), key=lambda item: str(item[0]))
    losses = {name: value for name, value in values.items() if name.endswith("loss")}
    own: dict[str, Any] = {
        "batch": micro_digests,
        "loss": digest(losses),
        "weights": digest(weights),
        "buffers": digest(buffers),
    }

    by_rank = all_gather_object(own)
    # As sets, so that what all ranks hold alike gives one fingerprint on any number of them.
    results = {part: digest({digests[part] for digests in by_rank}) for part in RESULTS}
    return {"batch": {place: text for digests in by_rank for place, text in digests["batch"].items()}, **results}
