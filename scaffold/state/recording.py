"""Records how a task's objects differ from their `Baseline`, for a checkpoint. `changes.py` explains the records."""

import inspect
import io
import pickle
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from scaffold.base.imports import gc_paused
from scaffold.base.markers import SavesOwnState
from scaffold.base.ownership import is_user_code
from scaffold.errors import Mistake, one_line, type_name
from scaffold.state import changes, objects
from scaffold.state.attribute_names import declared_names
from scaffold.state.changes import Action, Baseline, Lost, SavedSeparately
from scaffold.state.edits import EntryEdit
from scaffold.state.encoding import is_record_class
from scaffold.state.hashing import hash_of
from scaffold.state.objects import ARRAY, DATASET, HOLDER, OPAQUE, RNG, has_state_dict, kind_of
from scaffold.state.packing import UNSTORABLE, Description, Packer, Piece, Values
from scaffold.state.snapshot import ObjectPath, TrackedObject, name_of


class RecordedChanges(NamedTuple):
    """The checkpoint's entries `objects`, `sharded` and `lost`."""

    pieces: dict[str, Piece]
    sharded: list[Tensor]
    lost: Lost  # the changes that could not be stored


def record_changes(baseline: Baseline, separate: SavedSeparately, keeps_constants: bool) -> RecordedChanges:
    """Pack what has changed since the baseline. With `keeps_constants`, large unchanged tensors are stored too."""
    baseline.snapshot.resolve_listed_paths()
    with gc_paused(promote=False):
        return _ChangeRecorder(baseline, separate, keeps_constants).record_task()


class _ChangeRecorder:
    """Records the changes for one save. It only visits the objects that the task still holds."""

    def __init__(self, baseline: Baseline, separate: SavedSeparately, keeps_constants: bool) -> None:
        self.snapshot = baseline.snapshot
        self.separate = separate
        self.keeps_constants = keeps_constants
        self.packer = Packer(self._describe_known, baseline.memory_owners)
        self.lost: Lost = {}
        self.pending: list[TrackedObject] = []
        self.visited = {self.snapshot.root}
        self.changed_attributes: dict[type, tuple[TrackedObject, set[str]]] = {}  # with one object of each class

    def record_task(self) -> RecordedChanges:
        """Record all changes. Those under each of the task's attributes are packed into one `Piece`."""
        root = self.snapshot.root
        edit = self.snapshot.attribute_edit(root) or EntryEdit({}, [])
        names = [*vars(root.value), *edit.removed, *map(str, root.children), *edit.changed]
        for name in dict.fromkeys(names):
            if name in edit.changed:
                self._add(Action.SET_ATTRIBUTE, root, edit.changed[name], key=name)
            elif name in edit.removed:
                self._add(Action.REMOVE_ATTRIBUTE, root, key=name)
            elif name in root.children:
                self.pending.append(root.children[name])
            self._record_pending()
            self._record_attribute_names(name)
            self.packer.end_piece(name)
        recorded = RecordedChanges(self.packer.pieces, self.packer.sharded, self.lost)
        del self.packer  # The packer refers to this recorder, and that cycle would keep both until a collection.
        return recorded

    def _record_attribute_names(self, name: str) -> None:
        """Record the attributes of the user's classes whose objects have been saved since the last call."""
        for cls, (tracked, saved) in self.changed_attributes.items():
            if is_user_code(cls.__module__):
                names = sorted({*declared_names(cls), *tracked.attributes})
                self.packer.add((Action.EXPECT_NAMES, tracked.path, None, (name, names, sorted(saved))))
        for cls, instance in list(self.packer.instances.items()):
            if is_user_code(cls.__module__) and declared_names(cls):
                content = name, list(declared_names(cls)), sorted(objects.attributes_of(instance))
                self.packer.add((Action.EXPECT_NAMES, (), cls, content))
        self.changed_attributes.clear()
        self.packer.instances.clear()

    def _record_pending(self) -> None:
        while self.pending:
            tracked = self.pending.pop()
            if tracked not in self.visited:
                self.visited.add(tracked)
                self._record(tracked)

    def _record(self, tracked: TrackedObject) -> None:
        value = tracked.value
        kind = kind_of(type(value))
        is_stateful = has_state_dict(type(value))
        if tracked.has_contents:
            self._record_contents(tracked)
        elif kind is ARRAY:
            self._record_array(tracked)
        elif kind is RNG:
            # The snapshot has no copy of a global RNG. Those RNGs are reseeded at every step, so they are not saved.
            if tracked.copy is not None and id(value) not in self.separate.seeded_rng_ids:
                self._add(Action.SET_RNG_STATE, tracked, objects.rng_state(value))
        elif kind in (OPAQUE, DATASET) and not is_stateful and tracked.summary != changes.opaque_summary(value):
            self._note_unstorable(tracked, tracked.path, value, culprit=value)
        if is_stateful and kind in (HOLDER, OPAQUE) and not self._is_state_dict_covered(tracked):
            self._add(Action.LOAD_STATE_DICT, tracked, value.state_dict())

    def _is_state_dict_covered(self, tracked: TrackedObject) -> bool:
        """Return whether an object's `state_dict` needs no record. A module's tensors are tracked one by one."""
        if isinstance(tracked.value, nn.Module) or id(tracked.value) in self.separate.part_ids:
            return True
        # A learner's optimizer is saved in the learner's own state dict.
        return tracked.parent is not None and isinstance(tracked.parent.value, SavesOwnState)

    def _record_contents(self, tracked: TrackedObject) -> None:
        attribute_edit = self.snapshot.attribute_edit(tracked)
        item_edit = self.snapshot.item_edit(tracked)
        if attribute_edit is None and item_edit is None:
            self.pending += tracked.children.values()
            return

        if attribute_edit is not None:
            for name in attribute_edit.removed:
                self._add(Action.REMOVE_ATTRIBUTE, tracked, key=name)
            for name, value in attribute_edit.changed.items():
                self._add(Action.SET_ATTRIBUTE, tracked, value, key=name)
        if isinstance(item_edit, EntryEdit):
            self._add(Action.EDIT_ITEMS, tracked, tuple(item_edit))
        elif item_edit is not None:
            self._add(Action.EDIT_ITEMS, tracked, item_edit)
        if tracked.children:
            self.pending += self._children_still_held(tracked)

    def _children_still_held(self, tracked: TrackedObject) -> list[TrackedObject]:
        attributes = self.snapshot.indirect_children(tracked.value) | objects.attributes_of(tracked.value)
        held_ids = set(map(id, attributes.values()))
        items = objects.items_of(tracked.value) or ()
        held_ids.update(map(id, items))
        if isinstance(items, dict):
            held_ids.update(map(id, items.values()))
        return [child for child in tracked.children.values() if id(child.value) in held_ids]

    def _record_array(self, tracked: TrackedObject) -> None:
        array = tracked.value
        if tracked.has_toggled_requires_grad():
            self._add(Action.SET_REQUIRES_GRAD, tracked, array.requires_grad)
        if tracked.has_moved():
            self._add(Action.MOVE_TENSOR, tracked, array.is_cpu)
        if objects.memory_of(array) in self.separate.weight_memory or not changes.has_savable_values(array):
            return
        # The hash of a shard would differ between ranks, so a sharded tensor always counts as changed.
        if isinstance(array, DTensor) or tracked.summary != changes.array_summary(array):
            self._add(Action.FILL_ARRAY, tracked, Values(array))
            return
        is_large = isinstance(tracked.summary, str)
        if is_large and not self.keeps_constants and _is_inside_helper_object(tracked):
            # Only the hash is stored, so that a frozen model in a wrapper takes no disk space.
            self._add(Action.KEEP_CONSTANT, tracked, tracked.summary)
        else:
            # The values may come from a file or from random numbers that the constructor will not see again.
            self._add(Action.KEEP_CONSTANT, tracked, Values(array))

    def _add(self, action: str, tracked: TrackedObject, content: Any = None, key: Any = None) -> None:
        """Pack one `Change`, and note if it holds something that cannot be stored."""
        path = tracked.path
        if action == Action.SET_ATTRIBUTE:
            self.changed_attributes.setdefault(type(tracked.value), (tracked, set()))[1].add(key)
        unstorable = self.packer.add((action, path, key, content))
        if not unstorable:
            return
        if all(map(objects.is_handle, unstorable)) and _only_wraps_handles(content):
            return
        if action == Action.SET_ATTRIBUTE:
            self._note_unstorable(tracked, (*path, key), content, culprit=unstorable[0])
        else:
            self._note_unstorable(tracked, path, tracked.value, culprit=unstorable[0])

    def _note_unstorable(self, tracked: TrackedObject, path: ObjectPath, value: Any, culprit: Any) -> None:
        """Report a changed value as lost. If a `state_dict` may cover it, store its hash for the resume to check."""
        is_part = id(value) in self.separate.part_ids
        if is_part and isinstance(value, SavesOwnState):
            return  # A resume loads its state dict into the object that the constructor makes.
        holders = [each.value for each in tracked.lineage() if each.value is not value]
        if is_part or any(map(_has_custom_state_dict, holders)):
            self.packer.add((Action.EXPECT_HASH, (), name_of(path), hash_of(value)))
            return
        while isinstance(path[-1], int):  # The remedy is to list the path, and a task cannot list an item of a list.
            path = path[:-1]
        self.lost[name_of(path)] = f"it has changed, and a checkpoint cannot hold a {type_name(culprit)}"

    def _describe_known(self, value: Any) -> Description | None:
        """Return the description of an object that must not be packed by its contents, or None for any other object.

        An object that the constructor made is described by its path, and is queued so that its changes are recorded.
        """
        if id(value) in self.snapshot.pickled:
            return self._describe_pickled(value, self.snapshot.pickled[id(value)])
        tracked = self.snapshot.tracked.get(id(value))
        if tracked is not None and not isinstance(value, tuple):
            self.pending.append(tracked)
            return changes.CONSTRUCTED, tracked.path, changes.base_type_name(value)
        if isinstance(value, SavesOwnState):
            return UNSTORABLE
        if isinstance(value, type):
            return self._describe_local_class(value)
        return None

    def _describe_local_class(self, cls: type) -> Description | None:
        """Describe a class that was defined in a function, as named tuples often are, by one of its instances."""
        if getattr(inspect.getmodule(cls), cls.__qualname__, None) is cls:
            return None
        for tracked in self.snapshot.tracked.values():
            if type(tracked.value) is cls:
                return changes.CLASS_OF_CONSTRUCTED, tracked.path
        return None

    def _describe_pickled(self, value: Any, path: str) -> Description:
        """Pickle an object. Other objects that the constructor made, such as the model, are only referred to."""

        class PicklerWithReferences(pickle.Pickler):
            def persistent_id(_, inner: Any) -> Description | None:
                if inner is value or id(inner) not in self.snapshot.tracked or isinstance(inner, type | tuple):
                    return None
                return self._describe_known(inner)

        file = io.BytesIO()
        try:
            PicklerWithReferences(file, protocol=5).dump(value)
        except Exception as error:  # An object that cannot be pickled may raise anything.
            raise Mistake(f"The task's `pickled` lists {path}, but pickling it fails: {one_line(error)}") from error
        return changes.PICKLED, path, file.getvalue(), changes.hashes_of_numbers(value, path, self.snapshot.tracked)


def _has_custom_state_dict(value: Any) -> bool:
    return changes.has_custom_method(value, "state_dict", "get_extra_state")


def _only_wraps_handles(value: Any) -> bool:
    """Return whether a value can be left out of the checkpoint, like the handles, such as open files, inside it.

    That is true of a library's wrapper, such as a tokenizer. The user's own object is assumed to have state as well.
    """
    items = objects.items_of(value)
    if isinstance(items, dict):
        items = list(items.values())
    if items is not None:
        return all(objects.is_handle(item) or _only_wraps_handles(item) for item in items)
    cls = type(value)
    if is_user_code(cls.__module__) or is_record_class(cls) or isinstance(value, nn.Module):
        return False
    return kind_of(cls) is HOLDER


def _is_inside_helper_object(tracked: TrackedObject) -> bool:
    """Return whether an ordinary object lies between the task and this value.

    Containers, dataclasses, named tuples and namespaces do not count as ordinary objects.
    """
    _itself, *holders, _task = tracked.lineage()
    for holder in holders:
        cls = type(holder.value)
        if objects.base_of(cls) is object and not is_record_class(cls):
            return True
    return False
