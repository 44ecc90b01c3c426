"""Saves and restores everything that a task holds.

A checkpoint stores the task's state in three ways:

- The *parts* are the task's attributes that have a `state_dict`. Each state dict is saved under its part's name.
- The *objects* are whatever else the steps have changed. `state/changes.py` explains how they are recorded.
- The *rank differences* are the parts and objects in which another rank differs from rank 0 (`checkpoint/ranks.py`).

A value is *lost* if a resume cannot give it the state that it had at the save. `checks/resume.py` decides what follows.
"""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from scaffold.base.imports import gc_paused
from scaffold.base.patterns import is_within
from scaffold.checkpoint.contents import CheckpointState
from scaffold.checkpoint.ranks import apply_rank_differences, gather_rank_differences
from scaffold.checkpoint.upgrade import restore_old_attributes
from scaffold.distributed.collectives import all_gather_object, shard_like
from scaffold.errors import Mistake, comma_list, one_line
from scaffold.nested.tree import back_to_device, paths_on_device
from scaffold.state.changes import Baseline, Lost, SavedSeparately, has_custom_method
from scaffold.state.encoding import Unstorable, decode, encode
from scaffold.state.hashing import hash_of
from scaffold.state.objects import DATASET, HOLDER, OPAQUE, kind_of, memory_of
from scaffold.state.packed_weights import load_weights
from scaffold.state.recording import record_changes
from scaffold.state.restoring import RestoreResult, StateToLoad, restore_changes
from scaffold.state.round_trip import RoundTrip, independent_copy
from scaffold.state.snapshot import entry_at, listed_as
from scaffold.training.ema import Ema
from scaffold.training.learner import Learner
from scaffold.training.parts import Parts, of_type, parts_by_name
from scaffold.training.stepper import stepper_of
from scaffold.training.updater import load_optimizer

log = logging.getLogger(__name__)
# These classes of torch and of this library are trusted to load their state. Any other `load_state_dict` is checked.
STANDARD_PARTS = (nn.Module, Learner, Ema, torch.optim.Optimizer, LRScheduler)
PartsByName = dict[str, Any]  # The names are paths such as `model` or `extras.counters.0`.


class TaskState:
    """Tracks the changes to a task. Create it immediately after the task. Every rank must make the same calls.

    Set `keeps_constants` to save large unchanged tensors too. That is needed if the constructor has read something that
    a resume will not read again, such as the weights of `init_from`.
    """

    def __init__(self, task: Any, keeps_constants: bool = False) -> None:
        self.task = task
        self._keeps_constants = keeps_constants
        parts = saved_parts(task)
        _check_unsaved_has_no_weights(task, parts)
        with gc_paused():
            self._baseline = Baseline(task, weight_memory(parts))

    def object_ids(self) -> set[int]:
        """Return the ids of the objects that the task's constructor has made or was given, except datasets."""
        tracked = self._baseline.snapshot.tracked
        return {key for key, each in tracked.items() if kind_of(type(each.value)) is not DATASET}

    def check_storable(self) -> None:
        """Raise a Mistake if a `state_dict` returns something that a checkpoint cannot hold."""
        try:
            self._state_of_this_rank(saved_parts(self.task))
        except Unstorable as error:
            raise Mistake(str(error)) from None

    def state_dict(self, parts: PartsByName | None = None) -> CheckpointState:
        """Return a checkpoint's contents, except `data` and `progress`. Pass `saved_parts(task)` if you have it."""
        stepper_of(self.task).settle_metrics()
        if parts is None:
            parts = saved_parts(self.task)
        state = self._state_of_this_rank(parts)
        state["lost"] = lost_on_any_rank(state["lost"])
        state["next_hook_id"] = RemovableHandle.next_id
        state["ranks"] = gather_rank_differences(state, _synchronized_parts(parts))
        return state

    def load_state_dict(self, state: CheckpointState, follow_config: bool = False) -> Lost:
        """Give the task this rank's saved state.

        Set `follow_config` if the config has changed since the save. A tensor outside the parts' state dicts then keeps
        the value that the constructor has given it, unless a step had changed it.

        Return the values that could not be restored, on any rank, and log each of them.
        """
        task = self.task
        stepper_of(task).settle_metrics()
        apply_rank_differences(state)
        # The objects come first, because the steps may have added parts, or changed the structure of a module.
        result = restore_changes(self._baseline, state["objects"], state["sharded"], task.recipe.device, follow_config)
        # A hook that a step has registered comes back with its id, which a new hook must not reuse.
        RemovableHandle.next_id = max(RemovableHandle.next_id, state["next_hook_id"])
        restore_old_attributes(task, dict(state), follow_config)
        self._load_state_dicts(self._decode_parts(state), result, follow_config)
        return self._report_not_restored(result, state["lost"], follow_config)

    def weights(self) -> dict[str, dict[str, Any]]:
        """Return the tensors that a checkpoint can be read directly into, by part and key."""
        parts = saved_parts(self.task)
        weights = {name: module.state_dict() for name, module in of_type(parts, nn.Module).items()}
        for name, ema in of_type(parts, Ema).items():
            weights[name] = ema.named_averages()
        return weights

    def free_optimizer_state(self) -> None:
        """Free the gradients and the optimizers' state, so that they are not in memory alongside a checkpoint's."""
        for learner in Parts.of(self.task).learners.values():
            learner.module.zero_grad()
            for updater in learner.updaters:
                updater.free_state()

    def _state_of_this_rank(self, parts: PartsByName) -> CheckpointState:
        task = self.task
        encoded = {}
        for name, state_dict in self._state_dicts(parts).items():
            is_standard = isinstance(parts.get(name), STANDARD_PARTS)
            encoded[name] = encode(state_dict, f"task.{name}", pack_large=not is_standard)

        separate = SavedSeparately(
            part_ids=set(map(id, parts.values())),
            weight_memory=weight_memory(parts),
            seeded_rng_ids={id(rng) for _, rng in stepper_of(task).rngs.held},
        )
        changes = record_changes(self._baseline, separate, self._keeps_constants)
        on_device = {}
        if task.recipe.device.type != "cpu":
            on_device = _paths_on_device(encoded, parts)
        return CheckpointState(
            task=encoded, objects=changes.pieces, sharded=changes.sharded, lost=changes.lost, on_device=on_device
        )

    def _state_dicts(self, parts: PartsByName) -> dict[str, Any]:
        if _overrides(self.task, "state_dict"):
            return self.task.state_dict()
        return save_parts(parts)  # `Task.state_dict` does the same, but would search for the parts again.

    def _decode_parts(self, state: CheckpointState) -> dict[str, Any]:
        """Return what to pass to the task's `load_state_dict`, with tensors from the GPU back on the GPU."""
        device = self.task.recipe.device
        encoded = {}
        for name, state_dict in state["task"].items():
            if not _is_unsaved(self.task, name):
                encoded[name] = back_to_device(state_dict, state["on_device"].get(name, []), device)
        return decode(encoded, device)

    def _load_state_dicts(self, task_state: dict[str, Any], result: RestoreResult, follow_config: bool) -> None:
        """Call each `load_state_dict`, and check that the custom ones have restored what was saved.

        The task's own method loads the parts. The *inner* states belong to objects that have a `state_dict` but are not
        parts, because another object lies between them and the task.
        """
        inner_states = []
        for inner in result.states_to_load:
            if _has_custom_loading(inner.owner):
                inner = inner._replace(state=independent_copy(inner.state))
            inner_states.append(inner)
        round_trips = self._begin_round_trips(task_state, inner_states, result.changed_entries)

        try:
            self.task.load_state_dict(task_state)
        except Mistake as error:  # A part that a step had created may be missing for one of these reasons.
            causes = "".join(f" task.{name} is not restored: {reason}." for name, reason in result.lost.items())
            raise Mistake(f"{error}{causes}") from error
        for name, owner, state_dict in inner_states:
            load_part(name, owner, state_dict)

        errors = []
        for round_trip in round_trips:
            round_trip.finish(follow_config)
            result.lost.update(round_trip.lost)
            if round_trip.error:
                errors.append(round_trip.error)
        for errors_of_rank in all_gather_object(errors):
            if errors_of_rank:
                raise Mistake(errors_of_rank[0])

    def _begin_round_trips(
        self, task_state: dict[str, Any], inner_states: list[StateToLoad], changed_entries: set[tuple[int, Any]]
    ) -> list[RoundTrip]:
        """Return a check for each `load_state_dict` that is not torch's or this library's."""
        loads = list(inner_states)
        parts = saved_parts(self.task)
        for name, part in parts.items():
            if name in task_state:
                loads.append(StateToLoad(name, part, task_state[name]))
        loads = [load for load in loads if _has_custom_loading(load.owner)]
        if _overrides(self.task, "load_state_dict"):
            own_entries = {key: value for key, value in task_state.items() if key not in parts}
            loads.append(StateToLoad("", self.task, own_entries))

        def was_changed(holder: Any, key: str) -> bool:
            was_created_by_step = id(holder) not in self._baseline.snapshot.tracked
            return was_created_by_step or (id(holder), key) in changed_entries

        return [RoundTrip(load.name, load.owner, load.state, was_changed) for load in loads]

    def _report_not_restored(self, result: RestoreResult, lost_at_save: Lost, follow_config: bool) -> Lost:
        if result.differing_constants:
            names = comma_list(f"task.{name}" for name in result.differing_constants)
            source = "the constructor's new value" if follow_config else "the checkpoint's value"
            log.info("The constructor now creates %s differently than before; %s is used.", names, source)

        lost = lost_at_save | result.lost
        for name, expected in result.expected_hashes.items():
            if hash_of(entry_at(self.task, name).value) != expected:
                lost[name] = "a checkpoint cannot hold it, and no `load_state_dict` has brought it back"
        reported = {}
        for name, reason in lost_on_any_rank(lost).items():
            if not _is_unsaved(self.task, name):
                log.warning("task.%s is not restored: %s.", name, reason)
                reported[f"task.{name}"] = reason
        return reported


def saved_parts(task: Any) -> PartsByName:
    """Return the task's parts by name, without those that it lists in `unsaved`."""
    return {name: part for name, part in parts_by_name(task).items() if not _is_unsaved(task, name)}


def save_parts(parts: PartsByName) -> dict[str, Any]:
    """Return each part's `state_dict`. A module with a schedule-free optimizer is saved with its evaluation weights."""
    state = {name: part.state_dict() for name, part in parts.items()}
    for learner in of_type(parts, Learner).values():
        if not any(updater.is_schedule_free for updater in learner.updaters):
            continue
        with learner.evaluation_weights():
            for name, part in parts.items():
                if part is learner.module:
                    state[name] = _with_trained_weights_copied(part, learner)
    return state


def _with_trained_weights_copied(module: nn.Module, learner: Learner) -> dict[str, Any]:
    """Return a module's state dict. Frozen weights keep their memory, by which `checkpoint.frozen=once` knows them."""
    trained = {parameter for updater in learner.updaters for parameter in updater.parameters}
    copies = {parameter: parameter.detach().clone() for parameter in trained}  # one each, so that tied keys stay tied
    state = module.state_dict()
    for key, value in module.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor) and value in copies:
            state[key] = copies[value]
    return state


def load_parts(parts: PartsByName, state: dict[str, Any]) -> None:
    """Load each part's state, the modules' first. Raise a Mistake unless the names match exactly."""
    unknown = sorted(state.keys() - parts.keys())
    if unknown:
        raise Mistake(f"The checkpoint has state for {comma_list(unknown)}, but the task has no such attribute.")
    missing = sorted(parts.keys() - state.keys())
    if missing:
        raise Mistake(f"The task has {comma_list(missing)}, but the checkpoint has no state for it.")
    modules_first = of_type(parts, nn.Module) | parts
    for name, part in modules_first.items():
        load_part(name, part, state[name])


def load_part(name: str, part: Any, state: Any) -> None:
    """Call an object's `load_state_dict`. Raise a Mistake if the state does not fit."""
    if isinstance(part, nn.Module):
        for key, current in part.state_dict().items():
            if key in state:
                state[key] = shard_like(state[key], current)
    try:
        if isinstance(part, torch.optim.Optimizer):
            load_optimizer(part, state)
        elif isinstance(part, nn.Module):
            load_weights(part, state)
        else:
            part.load_state_dict(state)
    except (KeyError, RuntimeError, ValueError) as error:
        raise Mistake(f"The checkpoint does not fit {name}: {one_line(error)[:400]}") from error


def _has_custom_loading(part: Any) -> bool:
    """Return whether a part's loading is checked. A dataset's is not, since it may apply a position only later."""
    return not isinstance(part, STANDARD_PARTS) and kind_of(type(part)) in (HOLDER, OPAQUE)


def _overrides(task: Any, method_name: str) -> bool:
    return method_name in vars(task) or has_custom_method(task, method_name)


def weight_memory(parts: PartsByName) -> set[int]:
    """Return the `memory_of` of each tensor that is saved as a part of a module."""
    memory: set[int] = set()
    for module in of_type(parts, nn.Module).values():
        memory.update(map(memory_of, module.parameters()))
        for entry in module.state_dict(keep_vars=True).values():
            if isinstance(entry, Tensor):
                memory.add(memory_of(entry))
    return memory


def _synchronized_parts(parts: PartsByName) -> set[str]:
    """Return the names of the parts whose tensors the library keeps identical on all ranks."""
    names = set(of_type(parts, Learner | Ema))
    trained_modules = {learner.module for learner in of_type(parts, Learner).values()}
    for name, module in of_type(parts, nn.Module).items():
        if module in trained_modules:
            names.add(name)
    return names


def _paths_on_device(state_dicts: dict[str, Any], parts: PartsByName) -> dict[str, list[str]]:
    """Return, by part, the paths of the tensors that must return to the GPU, as they would with `torch.load`."""
    paths_by_part = {}
    for name, state_dict in state_dicts.items():
        if isinstance(parts.get(name), nn.Module | Ema):  # Weights are copied into place, wherever they are loaded.
            state_dict = {key: value for key, value in state_dict.items() if key.endswith("_extra_state")}
        paths = paths_on_device(state_dict)
        if paths:
            paths_by_part[name] = paths
    return paths_by_part


def _is_unsaved(task: Any, name: str) -> bool:
    return is_within(name, listed_as(task, "unsaved"))


def _check_unsaved_has_no_weights(task: Any, parts: PartsByName) -> None:
    if not listed_as(task, "unsaved"):
        return
    for name, module in of_type(parts, nn.Module).items():
        for key in module.state_dict():
            if _is_unsaved(task, f"{name}.{key}"):
                raise Mistake(
                    f"The task's `unsaved` covers {name}.{key}, which is in that module's state dict. "
                    "Make it a plain attribute, or a buffer with persistent=False."
                )


def lost_on_any_rank(own_lost: Lost) -> Lost:
    """Merge what each rank has lost. Every rank must call it."""
    lost: Lost = {}
    for lost_on_rank in all_gather_object(own_lost):
        lost.update(lost_on_rank)
    return lost
