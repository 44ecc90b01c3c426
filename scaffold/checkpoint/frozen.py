"""`checkpoint.frozen=once`: frozen weights are written into one file, to which later checkpoints link."""

import copy
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from scaffold.checkpoint.storage import FROZEN
from scaffold.nested.digest import digest
from scaffold.training import Task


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
