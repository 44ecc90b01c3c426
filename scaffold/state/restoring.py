"""Applies a checkpoint's change records to a newly constructed task. `changes.py` explains the records."""

import io
import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scaffold.distributed.collectives import shard_like
from scaffold.errors import comma_list, one_line
from scaffold.state import changes, edits, objects
from scaffold.state.attribute_names import declared_names, describe_renaming, is_named_tuple
from scaffold.state.changes import Action, Baseline, Change, Lost, array_summary
from scaffold.state.packing import Description, Piece
from scaffold.state.renames import current_name
from scaffold.state.snapshot import ObjectPath, Snapshot, TrackedObject, copy_values, key_of, listed_as, name_of
from scaffold.state.unpacking import NOT_STORED, Builders, Unpacker


class StateToLoad(NamedTuple):
    """An object, and the saved state to pass to its `load_state_dict`."""

    name: str
    owner: Any
    state: Any


@dataclass
class RestoreResult:
    """What remains to be done, and to be reported, once the changes have been applied."""

    states_to_load: list[StateToLoad] = field(default_factory=list)
    expected_hashes: dict[str, str] = field(default_factory=dict)  # by name, for `Action.EXPECT_HASH`
    # These name the tensors that no step had changed, but to which the constructor now gives other values.
    differing_constants: list[str] = field(default_factory=list)
    # This has a pair of the holder's id and the key for each changed entry, and for each entry on the path to it.
    changed_entries: set[tuple[int, Any]] = field(default_factory=set)
    lost: Lost = field(default_factory=dict)


def restore_changes(
    baseline: Baseline, pieces: dict[str, Piece], sharded: list[Tensor], device: torch.device, follow_config: bool
) -> RestoreResult:
    """Put the task's objects into the saved state. With `follow_config`, unchanged tensors are left alone."""
    baseline.snapshot.resolve_listed_paths()
    restorer = _ChangeRestorer(baseline.snapshot, device, follow_config)
    usable_changes = restorer.unpack(pieces, sharded)
    # The changes are relative to the baseline, and the task may have changed since then, as it has in `load_best`.
    baseline.snapshot.roll_back()
    # Arrays come last, because one whose shape has changed is replaced in its holder, which must be up to date by then.
    usable_changes.sort(key=lambda change: change.action in (Action.FILL_ARRAY, Action.KEEP_CONSTANT))
    for change in usable_changes:
        try:
            restorer.apply(change)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            reason = f"the constructor now creates it differently ({one_line(error)})"
            restorer.result.lost[name_of(change.path)] = reason
    return restorer.result


class _ChangeRestorer:
    """Unpacks and applies the changes of one checkpoint."""

    def __init__(self, snapshot: Snapshot, device: torch.device, follow_config: bool) -> None:
        self.snapshot = snapshot
        self.device = device
        self.follow_config = follow_config
        self.result = RestoreResult()

    def unpack(self, pieces: dict[str, Piece], sharded: list[Tensor]) -> list[Change]:
        """Return the changes that can be applied, and report the others as lost."""
        builders: Builders = {
            changes.CONSTRUCTED: self._constructed_object,
            changes.CLASS_OF_CONSTRUCTED: self._class_of_constructed,
            changes.PICKLED: self._unpickle,
        }
        usable = []
        for record, problem in Unpacker(pieces, sharded, self.device, builders).records():
            change = Change(*record)
            try:
                target = self.snapshot.at(change.path)
            except LookupError as error:
                if change.action not in (Action.KEEP_CONSTANT, Action.EXPECT_NAMES):
                    self.result.lost[name_of(change.path)] = str(error)
                continue
            if problem is None:
                usable.append(change)
                continue
            if change.action == Action.EXPECT_NAMES:  # The class is gone, which its instances report.
                continue
            path = change.path
            if change.action == Action.SET_ATTRIBUTE:
                # Do not roll the attribute back, since the user's script may have set it.
                self.snapshot.hide(target.value, change.key)
            if change.key:
                path = (*path, change.key)
            if problem != NOT_STORED:  # The save has already dealt with what it could not store.
                self.result.lost[name_of(path)] = problem
        return usable

    def apply(self, change: Change) -> None:
        """Apply one change. A `state_dict` or an expected hash is only added to the result, for `TaskState` to use."""
        action, path, key, content = change
        target = self.snapshot.at(path)
        changes_attribute = action in (Action.SET_ATTRIBUTE, Action.REMOVE_ATTRIBUTE)
        if changes_attribute and key in self.snapshot.hidden_keys(target.value):
            return

        if action == Action.LOAD_STATE_DICT:
            self.result.states_to_load.append(StateToLoad(name_of(target.path), target.value, content))
        elif action == Action.EXPECT_HASH:
            self.result.expected_hashes[key] = content
        elif action == Action.EXPECT_NAMES:
            self._check_attribute_names(target, key, *content)
        elif action == Action.KEEP_CONSTANT:
            self._restore_constant(target, content)
        elif action == Action.MOVE_TENSOR:
            objects.move_in_place(target.value, torch.device("cpu") if content else self.device)
        else:
            _change_object(target, change)
            self._note_changed(target, key)

    def _check_attribute_names(
        self, target: TrackedObject, cls: type | None, name: str, before: list[str], saved: list[str]
    ) -> None:
        if cls is None:
            cls = type(target.value)
            now = [*declared_names(cls), *target.attributes]
        else:
            now = list(declared_names(cls))
        renaming = describe_renaming(saved, before, now)
        # A named tuple is saved by position, so its fields may be renamed, but not moved.
        has_moved_field = any(field in now and now.index(field) != index for index, field in enumerate(before))
        if is_named_tuple(cls) and (has_moved_field or len(before) != len(now)):
            renaming = f"the fields were {comma_list(before)}, and are {comma_list(now)}"
        if renaming:
            self.result.lost[name] = f"in the class {cls.__name__}, {renaming}"

    def _note_changed(self, target: TrackedObject, key: Any) -> None:
        self.result.changed_entries.add((id(target.value), key))
        for tracked in target.lineage():
            if tracked.parent:
                self.result.changed_entries.add((id(tracked.parent.value), tracked.element))

    def _restore_constant(self, target: TrackedObject, values_or_hash: Any) -> None:
        """Restore a tensor or an array that no step had changed, or check it if only its hash was saved."""
        name = name_of(target.path)
        if isinstance(values_or_hash, str):
            if not self.follow_config and values_or_hash != array_summary(target.value):
                self.result.lost[name] = "no step had changed it, so it was not saved, but now it differs"
            return
        is_constructed_identically = target.summary == array_summary(values_or_hash)
        if not is_constructed_identically:
            self.result.differing_constants.append(name)
        if is_constructed_identically or not self.follow_config:
            _fill_array(target, values_or_hash)

    def _constructed_object(self, path: ObjectPath, base_type_name: str) -> Any:
        value = self.snapshot.at(path).value
        if changes.base_type_name(value) != base_type_name:
            raise LookupError(f"the constructor now creates {name_of(path)} with another type")
        return value

    def _class_of_constructed(self, path: ObjectPath) -> type:
        return type(self.snapshot.at(path).value)

    def _unpickle(self, path: str, data: bytes, saved_hashes: dict[str, str]) -> Any:
        """Unpickle an object, but only if the task lists it in `pickled`, since unpickling can run any code."""
        if path not in listed_as(self.snapshot.task, "pickled"):
            raise LookupError(f"it was saved with pickle, and the task's `pickled` does not list {path} now")

        class UnpicklerWithReferences(pickle.Unpickler):
            def persistent_load(_, description: Description) -> Any:
                return self._constructed_object(*description[1:])

            def find_class(self, module: str, name: str) -> Any:
                return super().find_class(*current_name(module, name))

        value = UnpicklerWithReferences(io.BytesIO(data)).load()
        hashes = changes.hashes_of_numbers(value, path, self.snapshot.tracked)
        differing = [name for name in hashes if name in saved_hashes and saved_hashes[name] != hashes[name]]
        if differing:
            raise LookupError(f"pickle does not bring back its {comma_list(differing, 3)}")
        return value


def _change_object(target: TrackedObject, change: Change) -> None:
    if change.action == Action.SET_ATTRIBUTE:
        objects.change_attributes(target.value, {change.key: change.content})
    elif change.action == Action.REMOVE_ATTRIBUTE:
        objects.change_attributes(target.value, {}, removed=[change.key])
    elif change.action == Action.EDIT_ITEMS:
        edits.apply_to_items(target.value, change.content)
    elif change.action == Action.SET_RNG_STATE:
        objects.set_rng_state(target.value, change.content)
    elif change.action == Action.SET_REQUIRES_GRAD:
        target.value.requires_grad_(change.content)
    elif change.action == Action.FILL_ARRAY:
        _fill_array(target, change.content)


def _fill_array(target: TrackedObject, values: Any) -> None:
    """Give a tensor or an array new values. That is done in place, since an optimizer or a view may refer to it too."""
    array = target.value
    values = shard_like(values, array)
    if array.shape == values.shape and array.dtype == values.dtype:
        copy_values(array, values)
        return
    if isinstance(array, Tensor):
        array.data = values.to(array.device, copy=True)
        return
    # A NumPy array cannot change its size or dtype in place, so it is replaced in its holder.
    assert target.parent is not None
    if isinstance(target.element, str):
        objects.change_attributes(target.parent.value, {target.element: values})
    else:
        edits.apply_to_items(target.parent.value, edits.EntryEdit({key_of(target.element): values}, []))
