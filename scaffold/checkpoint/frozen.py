"""Implements `checkpoint.frozen=once`: frozen weights go into one `frozen.pt`, to which each checkpoint links."""

import copy
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from scaffold.checkpoint.contents import CheckpointState
from scaffold.folder.checkpoints import FROZEN
from scaffold.nested.wrappers import plain_tensors
from scaffold.state.encoding import is_encoded_wrapper
from scaffold.state.hashing import hash_of
from scaffold.state.snapshot import is_dense

TensorsByPart = dict[str, dict[str, Any]]  # tensors and encoded wrapper tensors, by the part's name and their key


class FrozenWeights:
    """Tracks which tensors are in `frozen.pt`.

    A frozen parameter can still change, as in a teacher that follows its student. So each is compared by its hash at
    every save, and one that has changed is stored with the trained weights from then on.
    """

    def __init__(self) -> None:
        self.hashes: dict[str, dict[str, str]] = {}  # by the part's name, and the key in its state dict

    def separate(self, state: CheckpointState, modules: dict[str, nn.Module], previous: Path) -> CheckpointState:
        """Return the state with its frozen tensors in `frozen_weights`, or without them if `previous` has them."""
        frozen = _frozen_tensors(state["task"], modules)
        separated = state.copy()
        if (previous / FROZEN).exists() and any(self.hashes.values()):
            self._forget_changed(frozen)
            separated["frozen_from"] = previous
        else:
            self._remember(frozen)
            separated["frozen_weights"] = frozen
        if not any(self.hashes.values()):
            return state

        parts = dict(state["task"])
        for name, keys in self.hashes.items():
            parts[name] = copy.copy(parts[name])
            for key in keys:
                del parts[name][key]
        separated["task"] = parts
        separated["frozen"] = self.hashes
        return separated

    def _remember(self, frozen: TensorsByPart) -> None:
        self.hashes = {}
        for name, tensors in frozen.items():
            self.hashes[name] = {key: hash_of(tensor) for key, tensor in tensors.items()}

    def _forget_changed(self, frozen: TensorsByPart) -> None:
        unchanged = {}
        for name, hashes in self.hashes.items():
            tensors = frozen.get(name, {})
            unchanged[name] = {key: stored for key, stored in hashes.items() if hash_of(tensors.get(key)) == stored}
        self.hashes = unchanged


def _frozen_tensors(parts: dict[str, Any], modules: dict[str, nn.Module]) -> TensorsByPart:
    """Return the entries of all state dicts, including the EMA's, that share their memory with a frozen parameter."""
    addresses: set[int] = set()
    for module in modules.values():
        for parameter in module.parameters():
            if not parameter.requires_grad:
                addresses.update(_addresses_of(parameter))

    frozen = {}
    for name, entries in parts.items():
        if isinstance(entries, dict):
            frozen[name] = {key: value for key, value in entries.items() if _addresses_of(value) & addresses}
    return frozen


def _addresses_of(value: Any) -> set[int]:
    """Return where a tensor's values are in memory. A wrapper tensor, encoded or not, may have several addresses."""
    if not isinstance(value, Tensor) and not is_encoded_wrapper(value):
        return set()
    return {tensor.data_ptr() for tensor in plain_tensors(value) if is_dense(tensor)}
