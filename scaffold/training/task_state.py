"""All that a checkpoint holds of a task.

It is of three kinds. *Parts* have a `state_dict`, which is saved by the part's name. *Objects* are whatever else the
steps have changed, which `changes.py` finds. *Differences* are the entries of either in which another rank's state is
not rank 0's, as with a queue.
"""

import copy
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from scaffold.base.imports import gc_paused
from scaffold.base.patterns import is_within
from scaffold.checkpoint.upgrade import restore_old_attributes
from scaffold.distributed.collectives import (
    all_gather_object,
    broadcast_object,
    gather_object,
    rank,
    shard_like,
    world_size,
)
from scaffold.errors import Mistake, comma_list, one_line
from scaffold.nested import detach, map_leaves, to_device
from scaffold.nested.tree import KeyPath, back_to_device, leaves, paths_on_device
from scaffold.state import objects
from scaffold.state.changes import Changes, Elsewhere, Lost, Restored
from scaffold.state.encoding import MOST_ITEMS, Unstorable, decode, encode
from scaffold.state.hashing import hash_of
from scaffold.state.snapshot import LIBRARY_CACHES, entry_at, listed_as
from scaffold.training.learner import Ema, Learner
from scaffold.training.metric_objects import settle_metrics
from scaffold.training.optimizers import load_optimizer

log = logging.getLogger(__name__)
# torch's and this library's own. What the `state_dict` of any other part does is not known.
KNOWN_PARTS = (nn.Module, Learner, Ema, torch.optim.Optimizer, LRScheduler)
REMEDIES = 'List "{}" in the task\'s `pickled` to save it with pickle, or in `unsaved` if a resume can do without it.'

Differences = list[tuple[KeyPath, Any]]  # one rank's own values, each with the keys that lead to it
Parts = dict[str, Any]  # by a name such as `model` or `extras.counters.0`


class TaskState:
    """Make it right after the task, before anything has changed that. Every rank must make the same calls.

    `keeps_constants` is for a constructor that reads what it will not see again, as the weights of `init_from`.
    """

    def __init__(self, task: Any, keeps_constants: bool = False) -> None:
        self.task = task
        self._named_as_lost: set[str] = set()
        parts = saved_parts(task)
        _check_unsaved_are_no_weights(task, parts)
        with gc_paused():
            self._changes = Changes(task, self._elsewhere(parts), keeps_constants)

    def check_storable(self) -> None:
        try:
            self._own_state(saved_parts(self.task))
        except Unstorable as error:
            raise Mistake(str(error)) from None

    def state_dict(self) -> dict[str, Any]:
        """All keys of a checkpoint but `data` and `progress`, encoded."""
        settle_metrics(self.task)
        parts = saved_parts(self.task)
        state = self._own_state(parts)
        state["lost"] = _of_all_ranks(state["lost"])
        for name in sorted(state["lost"].keys() - self._named_as_lost):
            self._named_as_lost.add(name)
            log.warning("task.%s is not saved: %s. %s", name, state["lost"][name], REMEDIES.format(name))
        trained = {learner.module for learner in of_kind(parts, Learner).values()}
        kept_alike = {name for name, module in of_kind(parts, nn.Module).items() if module in trained}
        state["next_hook_id"] = RemovableHandle.next_id
        return state | {"ranks": _gather_differences(state, kept_alike | of_kind(parts, Learner | Ema).keys())}

    def load_state_dict(self, state: dict[str, Any], follow_config: bool = False) -> list[str]:
        """Give the task this rank's state. With `follow_config`, a tensor that no step has changed is left as it is.

        Returns the names of what is not as it was at the save, on any rank, and warns of each.
        """
        task = self.task
        settle_metrics(task)
        _apply_differences(state)
        restored = self._changes.make(state, follow_config)
        # A hook that a step has registered comes back under its number, which a new one must not take.
        RemovableHandle.next_id = max(RemovableHandle.next_id, state.get("next_hook_id", 0))
        restore_old_attributes(task, state, follow_config)
        saved = {name: part for name, part in state["task"].items() if not _is_unsaved(task, name)}
        for name in saved.keys() & state["on_device"].keys():
            saved[name] = back_to_device(saved[name], state["on_device"][name], task.recipe.device)
        try:
            task.load_state_dict(decode(saved, task.recipe.device))
        except Mistake as error:  # A part that a step has made may be missing for one of these reasons.
            causes = "".join(f" task.{name} is not restored: {why}." for name, why in restored.lost.items())
            raise Mistake(f"{error}{causes}") from error
        for name, holder, holder_state in restored.states:
            load_parts({name: holder}, {name: holder_state})
        loaded = [*saved_parts(task).values(), *(holder for _, holder, _ in restored.states)]
        if not all(isinstance(part, KNOWN_PARTS) for part in loaded) or _overrides_loading(task):
            self._changes.make(state, follow_config, is_repeat=True)
        return self._report(restored, state["lost"], follow_config)

    def weights(self) -> dict[str, dict[str, Any]]:
        """By part and key, the tensors that a checkpoint can be read straight into."""
        parts = saved_parts(self.task)
        weights = {name: module.state_dict() for name, module in of_kind(parts, nn.Module).items()}
        return weights | {name: ema.named_averages() for name, ema in of_kind(parts, Ema).items()}

    def make_room(self) -> None:
        """Free the gradients and the optimizers' moments, so that a checkpoint's do not stand beside them."""
        for learner in self.task.parts(Learner).values():
            learner.module.zero_grad()
            for updater in learner.updaters:
                updater.free_state()

    def _own_state(self, parts: Parts) -> dict[str, Any]:
        saved = {
            name: encode(state, f"task.{name}", packs=not isinstance(parts.get(name), KNOWN_PARTS))
            for name, state in self.task.state_dict().items()
        }
        changes, lost = self._changes.state_dict(self._elsewhere(parts))
        on_device = {} if self.task.recipe.device.type == "cpu" else _paths_on_device(saved, parts)
        return {"task": saved, **changes, "lost": lost, "on_device": on_device}

    def _elsewhere(self, parts: Parts) -> Elsewhere:
        weights = []
        for module in of_kind(parts, nn.Module).values():
            weights += module.parameters()
            weights += (entry for entry in module.state_dict(keep_vars=True).values() if isinstance(entry, Tensor))
        seeded = getattr(vars(self.task).get("_generators_found"), "own", [])
        generators = {id(generator) for _, generator in seeded}
        return Elsewhere(set(map(id, parts.values())), set(map(objects.memory_of, weights)), generators)

    def _report(self, restored: Restored, lost_at_save: Lost, follow_config: bool) -> list[str]:
        if restored.rebuilt:
            source = "the constructor's new value" if follow_config else "the checkpoint's value"
            names = comma_list(f"task.{name}" for name in restored.rebuilt)
            log.info("%s is not built as it was before; it takes %s.", names, source)
        lost = lost_at_save | restored.lost
        for name, expected in restored.expected.items():
            if hash_of(entry_at(self.task, name)[2]) != expected:
                lost[name] = "a checkpoint cannot hold it, and no `load_state_dict` has brought it back"
        lost = {name: why for name, why in _of_all_ranks(lost).items() if not _is_unsaved(self.task, name)}
        for name, why in lost.items():
            log.warning("task.%s is not restored: %s.", name, why)
        return [f"task.{name}" for name in lost]


def parts_of(task: Any) -> Parts:
    parts = dict(
        _with_state_dict({name: value for name, value in vars(task).items() if name not in LIBRARY_CACHES}, "", ())
    )
    held = {inner for module in of_kind(parts, nn.Module).values() for inner in module.modules()}
    learners = of_kind(parts, Learner).items()
    return parts | {f"{name}.module": learner.module for name, learner in learners if learner.module not in held}


def saved_parts(task: Any) -> Parts:
    return {name: part for name, part in task.parts().items() if not _is_unsaved(task, name)}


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
        raise Mistake(f"The checkpoint has state for {comma_list(unknown)}, but the task has no such attribute.")
    if missing := sorted(parts.keys() - state.keys()):
        raise Mistake(f"The task has {comma_list(missing)}, but the checkpoint has no state for it.")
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
        except (KeyError, RuntimeError, ValueError) as error:
            raise Mistake(f"The checkpoint does not fit {name}: {one_line(error)[:400]}") from error


def _paths_on_device(saved: dict[str, Any], parts: Parts) -> dict[str, list[str]]:
    """By part, the tensors to hand back on the GPU, as `torch.load` would. Weights are copied into place anyway."""
    to_place = dict(saved)
    for name in saved.keys() & of_kind(parts, nn.Module | Ema).keys():
        to_place[name] = {key: value for key, value in saved[name].items() if key.endswith("_extra_state")}
    paths = {name: paths_on_device(state) for name, state in to_place.items()}
    return {name: found for name, found in paths.items() if found}


def _with_state_dict(container: Any, prefix: str, outer: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """A long container is judged by its first item, and one that is within itself is not gone through again."""
    has_parts = False
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if hasattr(value, "state_dict"):
            found = [(f"{prefix}{key}", value)]
        elif isinstance(value, dict | list | tuple) and id(value) not in outer:
            found = list(_with_state_dict(value, f"{prefix}{key}.", (*outer, id(value))))
        else:
            found = []
        yield from found
        has_parts = has_parts or bool(found)
        if not has_parts and len(container) > MOST_ITEMS:
            return


def _is_unsaved(task: Any, name: str) -> bool:
    return is_within(name, listed_as(task, "unsaved"))


def _check_unsaved_are_no_weights(task: Any, parts: Parts) -> None:
    if not listed_as(task, "unsaved"):
        return
    for name, module in of_kind(parts, nn.Module).items():
        for key in module.state_dict():
            if _is_unsaved(task, f"{name}.{key}"):
                raise Mistake(
                    f"The task's `unsaved` covers {name}.{key}, which is in that module's state dict. "
                    "Make it a plain attribute, or a buffer with persistent=False."
                )


def _overrides_loading(task: Any) -> bool:
    return sum("load_state_dict" in vars(cls) for cls in type(task).__mro__) > 1


def _of_all_ranks(lost: Lost) -> Lost:
    return {name: why for of_rank in all_gather_object(lost) for name, why in of_rank.items()}


def _gather_differences(state: dict[str, Any], kept_alike: set[str]) -> list[Differences]:
    """On rank 0, each rank's differences from it; elsewhere []. Every rank must call it.

    `kept_alike` names the parts of the task whose tensors the library keeps the same on all ranks.
    """
    if world_size() == 1:
        return [[]]
    entries: dict[KeyPath, Any] = {
        (section, name): value for section in ("objects", "task", "on_device") for name, value in state[section].items()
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
        log.warning(message, comma_list(names), len(by_rank), world_size(), outcome)
    for (*parents, key), value in by_rank[rank() % len(by_rank)]:
        node = state
        for parent in parents:
            node = node[parent]
        node[key] = value
        if value is None and len(parents) == 1:  # Only rank 0 has this part or attribute.
            del node[key]


def _digest_without(left_out: type, value: Any) -> str:
    return hash_of(map_leaves(lambda leaf: None if isinstance(leaf, left_out) else leaf, value))
