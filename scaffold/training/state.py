"""All that a checkpoint holds of a task. Only this file walks a task to find it.

It is of three kinds. *Parts* have a `state_dict`. *Attributes* are the tensors, arrays, numbers and containers beside
them. *Differences* are the entries of either in which another rank's state is not rank 0's, as with a queue.

A resume builds the task anew, from a config that may have changed. So a number that is still as the constructor
left it is not saved, and the new constructor's value stands. Tensors and arrays are always saved, since they may
come from weights or draws that the constructor will not see again.
"""

import copy
import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from scaffold.checkpoint.encoding import Unstorable, decode, encode, fields_of, is_record_class, make_record
from scaffold.distributed.collectives import broadcast_object, gather_object, local_part, rank, shard_like, world_size
from scaffold.errors import Mistake, listed, one_line
from scaffold.loading.generators import Generators
from scaffold.nested import detach, map_leaves, to_device
from scaffold.nested.digest import digest
from scaffold.nested.tree import MAX_DEPTH, KeyPath, back_to_device, leaves, paths_on_device
from scaffold.training.learner import Ema, Learner
from scaffold.training.optimizers import load_optimizer
from scaffold.training.recipe import Recipe

log = logging.getLogger(__name__)
ABSENT: Any = object()
LIBRARY_CACHES = ("_learners_found", "_frozen_until_then")

# A value is saved in one of these forms:
#   None                              the constructor's value is to stand
#   3, "text"                         a number or a string
#   {"value": …}                      any other plain value
#   {"tensor": …, "initial": …, …}    a tensor or an array, with the digest that it had after the constructor
#   {"items": {key: …}, "empty": …}   a container, with an empty one to fill; None for the constructor's own
Saved = Any
Differences = list[tuple[KeyPath, Any]]  # one rank's own values, each with the keys that lead to it
Parts = dict[str, Any]  # by a name such as `model` or `extras.counters.0`


class TaskState:
    """Make it right after the task, before anything has changed that. Every rank must make the same calls."""

    def __init__(self, task: Any) -> None:
        self.task = task
        self._attributes = _Attributes(task, task.parts())

    def check_storable(self) -> None:
        try:
            self._own_state(self.task.parts())
        except Unstorable as error:
            raise Mistake(str(error)) from None

    def state_dict(self) -> dict[str, Any]:
        """The keys `task`, `attributes`, `on_device` and `ranks` of a checkpoint, encoded."""
        parts = self.task.parts()
        state = self._own_state(parts)
        trained = {learner.module for learner in of_kind(parts, Learner).values()}
        kept_alike = {name for name, module in of_kind(parts, nn.Module).items() if module in trained}
        return state | {"ranks": _gather_differences(state, kept_alike | of_kind(parts, Learner | Ema).keys())}

    def load_state_dict(self, state: dict[str, Any], follow_config: bool = False) -> None:
        """Give the task this rank's state. With `follow_config`, a tensor that no step has changed is left as it is."""
        _apply_differences(state)
        if state["attributes"] is not None:
            self._attributes.load_state_dict(decode(state["attributes"]), follow_config)
        saved = state["task"]
        for name in saved.keys() & state["on_device"].keys():
            saved[name] = back_to_device(saved[name], state["on_device"][name], self.task.recipe.device)
        self.task.load_state_dict(decode(saved))

    def weights(self) -> dict[str, dict[str, Any]]:
        """By part and key, the tensors that a checkpoint can be read straight into."""
        parts = self.task.parts()
        weights = {name: module.state_dict() for name, module in of_kind(parts, nn.Module).items()}
        return weights | {name: ema.named_averages() for name, ema in of_kind(parts, Ema).items()}

    def make_room(self) -> None:
        """Free the gradients and the optimizers' moments, so that a checkpoint's do not stand beside them."""
        for learner in self.task.parts(Learner).values():
            learner.module.zero_grad()
            for updater in learner.updaters:
                updater.free_state()

    def _own_state(self, parts: Parts) -> dict[str, Any]:
        saved = encode(self.task.state_dict(), "task")
        attributes = encode(self._attributes.state_dict(parts), "task")
        on_device = {} if self.task.recipe.device.type == "cpu" else _paths_on_device(saved, parts)
        return {"task": saved, "attributes": attributes, "on_device": on_device}


def parts_of(task: Any) -> Parts:
    parts = dict(_with_state_dict(vars(task)))
    held = {inner for module in of_kind(parts, nn.Module).values() for inner in module.modules()}
    learners = of_kind(parts, Learner).items()
    return parts | {f"{name}.module": learner.module for name, learner in learners if learner.module not in held}


def of_kind(parts: Parts, kind: Any) -> Parts:
    return {name: part for name, part in parts.items() if isinstance(part, kind)}


def save_parts(parts: Parts) -> dict[str, Any]:
    state = {name: part.state_dict() for name, part in parts.items()}
    for learner in of_kind(parts, Learner).values():
        if any(updater.is_schedule_free for updater in learner.updaters):
            with learner.evaluation_weights():
                for name in (name for name, part in parts.items() if part is learner.module):
                    state[name] = copy.deepcopy(learner.module.state_dict())
    return state


def load_parts(parts: Parts, state: dict[str, Any]) -> None:
    if unknown := sorted(state.keys() - parts.keys()):
        raise Mistake(f"The checkpoint has state for {listed(unknown)}, but the task has no such attribute.")
    if missing := sorted(parts.keys() - state.keys()):
        raise Mistake(f"The task has {listed(missing)}, but the checkpoint has no state for it.")
    modules_first = sorted(parts.items(), key=lambda item: not isinstance(item[1], nn.Module))
    for name, part in modules_first:
        if isinstance(part, nn.Module):
            for key, current in part.state_dict().items():
                if key in state[name]:
                    state[name][key] = shard_like(state[name][key], current)
        try:
            if isinstance(part, torch.optim.Optimizer):
                load_optimizer(part, state[name])
            else:
                part.load_state_dict(state[name])
        except RuntimeError as error:
            raise Mistake(f"The checkpoint does not fit {name}: {one_line(error)[:400]}") from error


def _paths_on_device(saved: dict[str, Any], parts: Parts) -> dict[str, list[str]]:
    """By part, the tensors to hand back on the GPU, as `torch.load` would. Weights are copied into place anyway."""
    to_place = dict(saved)
    for name in saved.keys() & of_kind(parts, nn.Module | Ema).keys():
        to_place[name] = {key: value for key, value in saved[name].items() if key.endswith("_extra_state")}
    paths = {name: paths_on_device(state) for name, state in to_place.items()}
    return {name: found for name, found in paths.items() if found}


@dataclass
class _Initial:
    """A value as the constructor left it."""

    value: Any = ABSENT
    items: "dict[Any, _Initial] | None" = None  # of a container
    digest: str | None = None  # of a tensor or an array

    def item(self, key: Any) -> "_Initial":
        return (self.items or {}).get(key, _Initial())


class _Attributes:
    def __init__(self, task: Any, parts: Parts) -> None:
        self.task = task
        self._warned: set[str] = set()
        self._module_memory = _memory_of_modules(parts)
        self._initial = _Initial(items={name: self._note(value, 0) for name, value in self._attributes().items()})

    def state_dict(self, parts: Parts) -> dict[str, Saved]:
        """What to save, by attribute. One that has come to hold something unstorable is warned of, once."""
        self._module_memory = _memory_of_modules(parts)
        attributes = self._attributes()
        return {name: self._save(value, self._initial.item(name), f"task.{name}") for name, value in attributes.items()}

    def load_state_dict(self, state: dict[str, Saved], follow_config: bool) -> None:
        for name in self._attributes().keys() - state.keys() - (self._initial.items or {}).keys():
            delattr(self.task, name)  # It was made after this state was saved.
        for name, saved in (dict.fromkeys(self._initial.items or ()) | state).items():
            value = self._restore(saved, self._initial.item(name), f"task.{name}", follow_config)
            if value is not ABSENT:
                vars(self.task)[name] = value

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.task).items() if name not in LIBRARY_CACHES}

    def _note(self, value: Any, depth: int) -> _Initial:
        if self._is_own_tensor(value):
            # A shard's digest would differ from rank to rank, so a sharded tensor always counts as changed.
            return _Initial(value, digest="sharded" if isinstance(value, DTensor) else digest(value))
        items = _items_of(value)
        if items is None or depth == MAX_DEPTH:
            return _Initial(value)
        return _Initial(value, items={key: self._note(item, depth + 1) for key, item in items.items()})

    def _save(self, value: Any, initial: _Initial, name: str) -> Saved:
        if self._is_own_tensor(value):
            on_device = isinstance(value, Tensor) and value.device.type == self.task.recipe.device.type
            return {"tensor": value, "initial": initial.digest, "same": value is initial.value, "on_device": on_device}
        items = _items_of(value)
        if items is not None and (initial.items is not None or value is not initial.value):
            return self._save_container(value, items, initial, name)
        if value is initial.value or _is_saved_elsewhere(value) or not self._can_store(value, name):
            return None
        if type(value) is type(initial.value) and digest(value) == digest(initial.value):
            return None
        return value if isinstance(value, int | float | str) else {"value": value}

    def _save_container(self, container: Any, items: dict[Any, Any], initial: _Initial, name: str) -> Saved:
        saved = {key: self._save(item, initial.item(key), f"{name}.{key}") for key, item in items.items()}
        is_same_kind = type(container) is type(initial.value)
        if is_same_kind and list(saved) == list(initial.items or ()) and all(item is None for item in saved.values()):
            return None
        # The constructor's container is refilled if the task still holds it, or if no other of its kind could be made.
        refills = container is initial.value or (is_same_kind and type(container) not in (list, dict, set, deque))
        empty = None if refills else _emptied(container)
        if not (self._can_store(list(saved), f"A key of {name}") and self._can_store(empty, name)):
            return None
        return {"items": saved, "empty": empty}

    def _restore(self, saved: Saved, initial: _Initial, name: str, follow_config: bool) -> Any:
        if saved is None and initial.items is None:
            return initial.value
        if saved is None:  # Steps since the save may have changed the constructor's container.
            saved = {"items": dict.fromkeys(initial.items or ()), "empty": None}
        if not isinstance(saved, dict):
            return saved
        if "value" in saved:
            return saved["value"]
        if "tensor" in saved:
            return self._restore_tensor(saved, initial, name, follow_config)
        items = {
            key: self._restore(item, initial.item(key), f"{name}.{key}", follow_config)
            for key, item in saved["items"].items()
        }
        container = initial.value if saved["empty"] is None else saved["empty"]
        if _items_of(container) is None:
            log.warning("The checkpoint's %s is left out, since the task's constructor no longer makes it.", name)
            return initial.value
        return _refilled(container, {key: item for key, item in items.items() if item is not ABSENT})

    def _restore_tensor(self, saved: dict[str, Any], initial: _Initial, name: str, follow_config: bool) -> Any:
        target = initial.value
        value = shard_like(saved["tensor"], target)
        if initial.digest is not None and digest(value) == saved["initial"]:  # No step has changed it.
            if initial.digest != saved["initial"]:
                source = "the constructor's new value" if follow_config else "the checkpoint's value"
                log.info("%s is not built as it was before; it takes %s.", name, source)
            if follow_config or digest(target) == saved["initial"]:
                return target
        fits = initial.digest is not None and (target.shape, target.dtype) == (value.shape, value.dtype)
        if not (saved["same"] and fits):
            return value.to(self.task.recipe.device) if saved["on_device"] else value
        # The steps changed the constructor's own tensor, which an optimizer or a view may refer to as well.
        if isinstance(target, Tensor):
            with torch.no_grad():
                return target.copy_(value)
        np.copyto(target, value)
        return target

    def _can_store(self, value: Any, name: str) -> bool:
        try:
            encode(value, name)
        except Unstorable as error:
            attribute = ".".join(name.split(".")[:2])
            if attribute not in self._warned:
                self._warned.add(attribute)
                log.warning("%s A resume will not bring it back.", error)
            return False
        return True

    def _is_own_tensor(self, value: Any) -> bool:
        """Whether it is a tensor or an array that steps can change, and that no module of the task saves."""
        if isinstance(value, np.ndarray):
            return value.flags.writeable and not isinstance(value, np.memmap) and not value.dtype.hasobject
        return isinstance(value, Tensor) and not value.is_meta and _memory_of(value) not in self._module_memory


def _memory_of_modules(parts: Parts) -> set[int]:
    modules = of_kind(parts, nn.Module).values()
    return {_memory_of(tensor) for module in modules for tensor in (*module.parameters(), *module.buffers())}


def _memory_of(tensor: Tensor) -> int:
    """A number that a tensor shares with its views."""
    has_storage = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor) and local_part(tensor).numel()
    return local_part(tensor).untyped_storage().data_ptr() if has_storage else id(tensor)


def _is_saved_elsewhere(value: Any) -> bool:
    return hasattr(value, "state_dict") or isinstance(value, Tensor | Recipe | Generators)


def _with_state_dict(container: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if hasattr(value, "state_dict"):
            yield f"{prefix}{key}", value
        elif isinstance(value, dict | list | tuple):
            yield from _with_state_dict(value, f"{prefix}{key}.")


def _items_of(value: Any) -> dict[Any, Any] | None:
    if _is_saved_elsewhere(value) or isinstance(value, torch.Size):
        return None
    if is_record_class(type(value)):
        return fields_of(value)
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, set):
        return {item: item for item in value}
    return dict(enumerate(value)) if isinstance(value, list | tuple | deque) else None


def _emptied(container: Any) -> Any:
    if is_record_class(type(container)):
        return make_record(type(container), dict.fromkeys(fields_of(container)))
    return _refilled(copy.copy(container), {})


def _refilled(container: Any, items: dict[Any, Any]) -> Any:
    """The container with these items: the same object, unless it is a tuple, since others may refer to it."""
    if isinstance(container, tuple):
        return tuple.__new__(type(container), items.values())
    if is_record_class(type(container)):
        for name, item in items.items():
            object.__setattr__(container, name, item)
        return container
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items.values())
    return container


def _gather_differences(state: dict[str, Any], kept_alike: set[str]) -> list[Differences]:
    """On rank 0, each rank's differences from it; elsewhere []. Every rank must call it.

    `kept_alike` names the parts of the task whose tensors the library keeps the same on all ranks.
    """
    if world_size() == 1:
        return [[]]
    entries: dict[KeyPath, Any] = {
        (section, name): value
        for section in ("attributes", "task", "on_device")
        for name, value in state[section].items()
    }
    digests = {}
    for path, value in entries.items():
        left_out = Tensor if path[0] == "task" and path[1] in kept_alike else DTensor
        # A state dict is compared key by key, so that one buffer of a large module does not bring the rest along.
        pieces = value if path[0] == "task" and isinstance(value, dict) else {None: value}
        digests[path] = {key: _digest_without(left_out, piece) for key, piece in pieces.items()}
    main_digests = broadcast_object(digests)

    differences: Differences = [(path, None) for path in main_digests.keys() - digests.keys()]
    for path, own in digests.items():
        main = main_digests.get(path, {})
        if own != main and (None in own or own.keys() != main.keys()):
            differences.append((path, entries[path]))
        elif own != main:
            differences += [((*path, key), entries[path][key]) for key in own if own[key] != main[key]]
    # A sharded tensor cannot be stored for one rank alone, so an entry that holds one stays rank 0's.
    differences = [entry for entry in differences if not any(type(leaf) is DTensor for leaf in leaves(entry).values())]
    return gather_object(to_device(detach(differences), "cpu"))


def _apply_differences(state: dict[str, Any]) -> None:
    by_rank: list[Differences] = state["ranks"]
    if any(by_rank) and len(by_rank) != world_size():
        names = sorted({".".join(map(str, path[1:])) for differences in by_rank for path, _ in differences})
        if world_size() < len(by_rank):
            outcome = f"the state of ranks {world_size()} and up is dropped"
        else:
            outcome = f"ranks {len(by_rank)} and up start from copies of theirs"
        message = "%s differed between the %d ranks that saved it. Of today's %d, each rank gets its own, and %s."
        log.warning(message, listed(names), len(by_rank), world_size(), outcome)
    for (*parents, key), value in by_rank[rank() % len(by_rank)]:
        node = state
        for parent in parents:
            node = node[parent]
        node[key] = value
        if value is None and len(parents) == 1:  # Only rank 0 has this part or attribute.
            del node[key]


def _digest_without(left_out: type, value: Any) -> str:
    return digest(map_leaves(lambda leaf: None if isinstance(leaf, left_out) else leaf, value))
