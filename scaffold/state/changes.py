"""What the steps have changed in the objects that a task holds, for a checkpoint, and making those changes again.

A change is recorded for one object that the constructor made, named by the path that led to it then. A resume builds
the task anew, and makes each change to the object at that path. So objects are restored in place, and a value that no
step has changed is as the new constructor makes it, from a config that may differ. An object that a step has made is
packed whole, as a part of the change that brought it in.
"""

import inspect
import io
import logging
import pickle
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from scaffold.base.imports import gc_paused
from scaffold.base.markers import SavesOwnState
from scaffold.distributed.collectives import shard_like
from scaffold.errors import Mistake, comma_list, one_line, type_name
from scaffold.state import objects, snapshot
from scaffold.state.encoding import is_record_class
from scaffold.state.hashing import hash_of
from scaffold.state.objects import ARRAY, DATASET, HOLDER, OPAQUE, RNG, base_of, kind_of, memory_of
from scaffold.state.packing import (
    LARGE,
    NOT_STORED,
    UNSTORABLE,
    Description,
    Packer,
    Unpacker,
    Values,
    owns_memory,
)
from scaffold.state.snapshot import Node, Path, Snapshot, listed_as, name_of
from scaffold.state.walk import is_own_code

log = logging.getLogger(__name__)
MOST_COMPARED = 100  # objects within a pickled one
Lost = dict[str, str]  # why, by a name such as `env.simulator`


@dataclass(frozen=True)
class Elsewhere:
    """What a checkpoint or a resume takes care of in another way."""

    parts: Collection[int]  # the ids of the objects whose `state_dict` is saved by name
    memory: Collection[int]  # of those parts' weights
    generators: Collection[int]  # the ids of those that are seeded for each step


@dataclass
class Restored:
    """What is left to do, and to tell, once the changes are made."""

    states: list[tuple[str, Any, Any]] = field(default_factory=list)  # a name, its object, and that one's state dict
    expected: dict[str, str] = field(default_factory=dict)  # by name, the digest of what a `state_dict` is to restore
    rebuilt: list[str] = field(default_factory=list)  # the unchanged tensors that the constructor now makes otherwise
    lost: Lost = field(default_factory=dict)


class Changes:
    """Make it right after the task. `keeps_constants` is for a constructor that reads what a resume will not."""

    def __init__(self, task: Any, elsewhere: Elsewhere, keeps_constants: bool) -> None:
        snapshot.check_lists(task)
        self.task = task
        self.keeps_constants = keeps_constants
        self.constructed = Snapshot(task, lambda array: memory_of(array) not in elsewhere.memory)
        self.whole: dict[int, Any] = {}
        for node in self.constructed.nodes.values():
            kind = kind_of(type(node.value))
            if kind is ARRAY and memory_of(node.value) not in elsewhere.memory and _is_savable(node.value):
                node.mark = _mark_of_array(node.value)
            elif kind is OPAQUE or kind is DATASET:
                node.mark = _mark_of_opaque(node.value)
            if kind is ARRAY and owns_memory(node.value):
                self.whole.setdefault(memory_of(node.value), node.value)

    def state_dict(self, elsewhere: Elsewhere) -> tuple[dict[str, Any], Lost]:
        """The keys `objects` and `sharded` of a checkpoint, and the changes that they lack."""
        self.constructed.read_lists()
        recorder = _Recorder(self, elsewhere)
        with gc_paused(objects_stay=False):
            state = recorder.record_task()
        return state, recorder.lost

    def make(self, state: dict[str, Any], follow_config: bool, is_repeat: bool = False) -> Restored:
        """Put the objects into the saved state. With `follow_config`, a tensor that no step changed is not touched.

        A repeat makes up for whatever a user's `load_state_dict` has forgotten, or has done twice, since the first.
        """
        constructed = self.constructed
        constructed.read_lists()
        restored = Restored()
        makers: Any = {"constructed": self._constructed, "class of": self._class_of, "pickled": self._unpickled}
        records = []
        for record, problem in Unpacker(state["objects"], state["sharded"], self.task.recipe.device, makers).records():
            verb, path, key, content = record
            try:
                node = constructed.at(path)
            except LookupError as error:
                if verb != "constant":
                    restored.lost[name_of(path)] = str(error)
                continue
            if problem is None:
                records.append((verb, node, key, content))
                continue
            if verb == "attribute":  # It stays as it is, since the script may have set it.
                constructed.hidden.setdefault(id(node.value), set()).add(key)
            if problem != NOT_STORED:  # The save has dealt with that.
                restored.lost[name_of((*path, key) if key else path)] = problem
        if is_repeat:
            self._put_back_replaced({node for verb, node, _, _ in records if verb != "constant"})
        else:
            constructed.roll_back()
        for verb, node, key, content in sorted(records, key=lambda record: record[0] in ("array", "constant")):
            try:
                self._make_one(verb, node, key, content, restored, follow_config)
            except (AttributeError, IndexError, TypeError, ValueError) as error:
                restored.lost[name_of(node.path)] = f"the constructor now makes it otherwise ({one_line(error)})"
        return restored

    def _put_back_replaced(self, changed: set[Node]) -> None:
        """A `load_state_dict` may have bound an attribute to a copy, while another name still has the original."""
        for holder in self.constructed.nodes.values():
            attributes = objects.attributes_of(holder.value) if holder.attributes else {}
            for name in holder.attributes.keys() & holder.children.keys() & attributes.keys():
                node, now = holder.children[name], attributes[name]
                if now is not node.value and (node in changed or hash_of(now) == hash_of(node.value)):
                    objects.change_attributes(holder.value, {name: node.value})

    def _make_one(self, verb: str, node: Node, key: Any, content: Any, restored: Restored, follow_config: bool) -> None:
        if verb in ("attribute", "removed") and key in self.constructed.hidden.get(id(node.value), ()):
            return
        if verb == "attribute":
            objects.change_attributes(node.value, {key: content})
        elif verb == "removed":
            objects.change_attributes(node.value, {}, [key])
        elif verb == "items":
            snapshot.edit_items(node.value, content)
        elif verb == "generator":
            objects.set_rng_state(node.value, content)
        elif verb == "requires_grad":
            node.value.requires_grad_(content)
        elif verb == "state":
            restored.states.append((name_of(node.path), node.value, content))
        elif verb == "expected":
            restored.expected[key] = content
        elif verb == "array":
            self._fill(node, content)
        elif isinstance(content, str):  # Only the digest of this constant was saved.
            if content != _mark_of_array(node.value) and not follow_config:
                restored.lost[name_of(node.path)] = "no step had changed it, so it was not saved, but now it differs"
        else:
            if node.mark != _mark_of_array(content):
                restored.rebuilt.append(name_of(node.path))
            if not follow_config or node.mark == _mark_of_array(content):
                self._fill(node, content)

    def _fill(self, node: Node, values: Any) -> None:
        """In place, since an optimizer or a view may refer to it too."""
        target = node.value
        values = shard_like(values, target)
        if (target.shape, target.dtype) == (values.shape, values.dtype):
            snapshot.copy_values(target, values)
        elif isinstance(target, Tensor):
            target.data = values.to(target.device, copy=True)
        elif node.parent and isinstance(node.step, str):
            objects.change_attributes(node.parent.value, {node.step: values})
        elif node.parent:
            snapshot.edit_items(node.parent.value, ({snapshot.key_of(node.step): values}, []))

    def _constructed(self, path: Path, form: str) -> Any:
        value = self.constructed.at(path).value
        if _form_of(value) != form:
            raise LookupError(f"the constructor now makes {name_of(path)} otherwise")
        return value

    def _class_of(self, path: Path) -> type:
        return type(self.constructed.at(path).value)

    def _unpickled(self, path: str, data: bytes, numbers: dict[str, str]) -> Any:
        if path not in listed_as(self.task, "pickled"):
            raise LookupError(f"it was saved with pickle, and the task's `pickled` does not list {path} now")

        class WithConstructed(pickle.Unpickler):
            def persistent_load(_, description: Description) -> Any:
                return self._constructed(*description[1:])

        value = WithConstructed(io.BytesIO(data)).load()
        found = _numbers_in(value, path, self.constructed.nodes)
        if differing := [name for name, text in found.items() if numbers.get(name, text) != text]:
            raise LookupError(f"pickle does not bring back its {comma_list(differing, 3)}")
        return value


class _Recorder:
    """One save. It follows only what the task still holds, and gives each of the task's attributes a piece."""

    def __init__(self, changes: Changes, elsewhere: Elsewhere) -> None:
        self.constructed = changes.constructed
        self.keeps_constants = changes.keeps_constants
        self.elsewhere = elsewhere
        self.packer = Packer(self._describe, changes.whole)
        self.lost: Lost = {}
        self.reached: list[Node] = []

    def record_task(self) -> dict[str, Any]:
        root = self.constructed.root
        changed, removed = self.constructed.edits(root)[0] or ({}, [])
        visited = {root}
        for name in vars(root.value) | dict.fromkeys([*removed, *map(str, root.children)]):
            if name in changed:
                self._add("attribute", root, name, changed[name])
            elif name in removed:
                self._add("removed", root, name)
            elif name in root.children:
                self.reached.append(root.children[name])
            while self.reached:
                node = self.reached.pop()
                if node not in visited:
                    visited.add(node)
                    self._record(node)
            self.packer.end_piece(name)
        packer = vars(self).pop("packer")  # It refers to this recorder, and so would stay until a collection.
        return {"objects": packer.pieces, "sharded": packer.sharded}

    def _record(self, node: Node) -> None:
        value = node.value
        kind = kind_of(type(value))
        if node.has_contents:
            self._record_contents(node)
        elif kind is ARRAY:
            self._record_array(node)
        elif kind is RNG and node.copy is not None and id(value) not in self.elsewhere.generators:
            self._add("generator", node, None, objects.rng_state(value))
        elif kind in (OPAQUE, DATASET) and not _has_state_dict(type(value)) and node.mark != _mark_of_opaque(value):
            self._lose(node, node.path, value, value)
        if kind in (HOLDER, OPAQUE) and _has_state_dict(type(value)) and not isinstance(value, nn.Module):
            is_of_learner = node.parent is not None and isinstance(node.parent.value, SavesOwnState)
            if id(value) not in self.elsewhere.parts and not is_of_learner:
                self._add("state", node, None, value.state_dict())

    def _record_contents(self, node: Node) -> None:
        of_attributes, of_items = self.constructed.edits(node)
        if of_attributes is None and of_items is None:
            self.reached += node.children.values()
            return
        changed, removed = of_attributes or ({}, [])
        for name in removed:
            self._add("removed", node, name)
        for name, value in changed.items():
            self._add("attribute", node, name, value)
        if of_items is not None:
            self._add("items", node, None, of_items)
        if node.children:
            items = objects.items_of(node.value) or ()
            attributes = snapshot.also_held_by(node.value) | objects.attributes_of(node.value)
            held_ids = set(
                map(id, [*attributes.values(), *items, *(items.values() if isinstance(items, dict) else ())])
            )
            self.reached += (child for child in node.children.values() if id(child.value) in held_ids)

    def _record_array(self, node: Node) -> None:
        array = node.value
        if node.requires_grad is not None and node.requires_grad != array.requires_grad and array.is_leaf:
            self._add("requires_grad", node, None, array.requires_grad)
        if memory_of(array) in self.elsewhere.memory or not _is_savable(array):
            return
        # A shard's digest would differ from rank to rank, so a sharded tensor always counts as changed.
        if isinstance(array, DTensor) or node.mark != _mark_of_array(array):
            self._add("array", node, None, Values(array))
        elif isinstance(node.mark, str) and not self.keeps_constants and _is_inside_an_object(node):
            self._add("constant", node, None, node.mark)  # such as a frozen model's weights
        else:  # It may come from a file or from draws that the constructor will not see again.
            self._add("constant", node, None, Values(array))

    def _add(self, verb: str, node: Node, key: Any, content: Any = None) -> None:
        path = node.path
        unstorable = self.packer.add((verb, path, key, content))
        if unstorable and not (all(map(objects.is_handle, unstorable)) and _only_wraps_handles(content)):
            is_attribute = verb == "attribute"
            self._lose(
                node, (*path, key) if is_attribute else path, content if is_attribute else node.value, *unstorable
            )

    def _lose(self, node: Node, path: Path, value: Any, cause: Any, *_further_causes: Any) -> None:
        """Name it now or, if a `state_dict` may be taking care of it, leave it to the resume to see whether it does."""
        if id(value) in self.elsewhere.parts and isinstance(value, SavesOwnState):
            return  # Its state goes into the one that the constructor makes.
        holders = [each.value for each in node.lineage() if each.value is not value]
        if id(value) in self.elsewhere.parts or any(map(_saves_itself, holders)):
            self.packer.add(("expected", (), name_of(path), hash_of(value)))
            return
        while isinstance(path[-1], int):  # A task cannot list an item of a list.
            path = path[:-1]
        self.lost[name_of(path)] = f"it has changed, and a checkpoint cannot hold a {type_name(cause)}"

    def _describe(self, value: Any) -> Description | None:
        if id(value) in self.constructed.pickled:
            return self._pickled(value, self.constructed.pickled[id(value)])
        node = self.constructed.nodes.get(id(value))
        if node is not None and not isinstance(value, tuple):
            self.reached.append(node)
            return "constructed", node.path, _form_of(value)
        if isinstance(value, SavesOwnState):
            return UNSTORABLE
        if isinstance(value, type) and getattr(inspect.getmodule(value), value.__qualname__, None) is not value:
            # It may have been made in a function, as a named tuple's class often is.
            instances = (node for node in self.constructed.nodes.values() if type(node.value) is value)
            return next((("class of", node.path) for node in instances), None)
        return None

    def _pickled(self, value: Any, path: str) -> Description:
        class WithoutConstructed(pickle.Pickler):
            def persistent_id(_, inner: Any) -> Description | None:
                is_constructed = id(inner) in self.constructed.nodes and inner is not value
                return self._describe(inner) if is_constructed and not isinstance(inner, type | tuple) else None

        file = io.BytesIO()
        try:
            WithoutConstructed(file, protocol=5).dump(value)
        except Exception as error:  # An object may refuse in any way.
            raise Mistake(f"The task's `pickled` lists {path}, but pickle refuses it: {one_line(error)}") from error
        return "pickled", path, file.getvalue(), _numbers_in(value, path, self.constructed.nodes)


def _only_wraps_handles(value: Any) -> bool:
    """A library's object around a handle, such as a tokenizer, is left alone as a handle is. The user's has state."""
    items = objects.items_of(value)
    if items is not None:
        inner = items.values() if isinstance(items, dict) else items
        return all(objects.is_handle(item) or _only_wraps_handles(item) for item in inner)
    is_of_library = not is_own_code(type(value).__module__) and not is_record_class(type(value))
    return kind_of(type(value)) is HOLDER and is_of_library and not isinstance(value, nn.Module)


def _is_savable(array: Any) -> bool:
    return snapshot.is_dense(array) or isinstance(array, DTensor) or getattr(array, "is_sparse", False)


def _mark_of_array(array: Any) -> Any:
    """Something that is equal for equal values: a digest if they are many."""
    if type(array) is not np.ndarray:
        is_large = snapshot.is_dense(array) and array.nbytes >= LARGE
        return hash_of(array) if is_large else [hash_of(array)]
    if array.nbytes < LARGE:
        return array.dtype, array.shape, array.tobytes()
    return hash_of([str(array.dtype), array.shape, objects.as_bytes(array)])


def _mark_of_opaque(value: Any) -> Any:
    """Something that is equal only while it has not changed, as far as that can be told."""
    if kind_of(type(value)) is DATASET:
        with suppress(TypeError, NotImplementedError):
            return len(value)
        return None
    if inspect.isgenerator(value):
        return inspect.getgeneratorstate(value) == inspect.GEN_CREATED or object()
    if isinstance(value, Iterator | Connection):  # These are there to be moved on, so in doubt they have been.
        try:
            return pickle.dumps(value) if isinstance(value, Iterator) else object()
        except Exception:  # An object may refuse in any way.
            return object()
    return repr(value) if isinstance(value, Mapping | Sequence) else hash_of(value)  # A config's caches do not count.


def _form_of(value: Any) -> str:
    """What must stay the same for a change to fit. The class need not: FSDP gives a module another."""
    return "Tensor" if isinstance(value, Tensor) else base_of(type(value)).__name__


def _numbers_in(value: Any, name: str, constructed: Collection[int]) -> dict[str, str]:
    """Digests that show if a class pickles less than its state, as gymnasium's `EzPickle` does."""
    numbers = {}
    seen: set[int] = set()
    queue = deque([(name, value)])
    while queue and len(seen) < MOST_COMPARED:
        name, value = queue.popleft()
        if isinstance(value, int | float | np.number | np.ndarray):
            numbers[name] = hash_of(value)
        elif kind_of(type(value)) is HOLDER and id(value) not in seen and id(value) not in constructed:
            seen.add(id(value))
            queue += ((f"{name}.{key}", attribute) for key, attribute in objects.attributes_of(value).items())
    return numbers


def _is_inside_an_object(node: Node) -> bool:
    """As opposed to one that the task holds itself, or in containers."""
    holders = [each.value for each in node.lineage() if each.parent and each is not node]
    return any(base_of(type(holder)) is object and not is_record_class(type(holder)) for holder in holders)


@objects.once_per_class
def _has_state_dict(cls: type) -> bool:
    return hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")


def _saves_itself(value: Any) -> bool:
    """Whether it has a `state_dict` of the user's, or of another library's, rather than a plain module's or task's."""
    owners = [base for base in type(value).__mro__ if {"state_dict", "get_extra_state"} & vars(base).keys()]
    return bool(owners) and owners[0] is not nn.Module and not owners[0].__module__.startswith("scaffold.training.")
