"""The types of what a checkpoint holds. docs/runs.md describes the same keys for users."""

from pathlib import Path
from typing import Any, TypedDict

from torch import Tensor

from scaffold.nested.tree import KeyPath
from scaffold.state.packing import Piece

RankDifferences = list[tuple[KeyPath, Any]]  # one rank's own values, each with the keys that lead to it


class CheckpointState(TypedDict, total=False):
    """A checkpoint's contents, encoded so that `torch.load(weights_only=True)` accepts them."""

    # `TaskState` provides these.
    task: dict[str, Any]  # the `state_dict` of each of the task's parts, by a name such as `model`
    objects: dict[str, Piece]  # the changes to all other objects, which `state/changes.py` describes
    sharded: list[Tensor]  # the DTensors that `objects` refers to
    lost: dict[str, str]  # why a changed value could not be stored, by its name
    on_device: dict[str, list[str]]  # for each part, the paths of the tensors that were on the GPU
    next_hook_id: int  # torch's counter of hooks
    ranks: list[RankDifferences]  # for each rank, the entries in which it differs from rank 0

    # `RunState` adds these.
    data: dict[str, Any]  # the position in the training data
    progress: dict[str, Any]  # the step, the launch, and the state of the metrics and writers
    splits: dict[str, dict[str, Any]]  # the length of each split, and a summary of a few samples
    script: list[dict[str, Any]]  # the state outside the task, for each rank, or once if all ranks have the same
    findings: dict[str, str]  # the message of each finding that has stopped the run at this step, by its name

    # These exist only with `checkpoint.frozen=once`. The last two are instructions for `write_state`, and not stored.
    frozen: dict[str, dict[str, str]]  # the hash of each tensor that is in `frozen.pt`, by part and key
    frozen_weights: dict[str, dict[str, Tensor]]  # the contents of a new `frozen.pt`
    frozen_from: Path  # the checkpoint whose `frozen.pt` to link to instead
