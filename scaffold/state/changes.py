"""Defines how a checkpoint stores what the training steps have changed in the objects that a task holds.

A `Baseline` remembers the objects as the task's constructor made them. A change is recorded against one of these
objects, which is named by the path that led to it then (`recording.py`). A resume constructs the task again, and
applies each change to the object at that path (`restoring.py`). So objects are restored in place, and a value that no
step has changed comes from the new constructor, whose config may differ. An object that a step has created is packed
whole, as a part of the change that attached it to the task.

For example, if the constructor sets `self.buffer = Buffer()` and the steps raise its `size` to 7, the checkpoint holds
`Change(Action.SET_ATTRIBUTE, path=("buffer",), key="size", content=7)`.

`Kind` in `objects.py` defines the terms *holder*, *handle* and *opaque*. A *part* is an object whose `state_dict` is
saved by name (`training/task_state.py`). A *summary* is a hash or a short form of a value, to see if it changes.
"""

import inspect
import pickle
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from scaffold.base.ownership import is_library_core
from scaffold.nested.wrappers import is_wrapper
from scaffold.state import objects
from scaffold.state.hashing import hash_of
from scaffold.state.objects import ARRAY, DATASET, HOLDER, OPAQUE, kind_of, memory_of
from scaffold.state.packing import LARGE_BYTES, owns_memory
from scaffold.state.snapshot import ObjectPath, Snapshot, check_listed_paths, is_dense
from scaffold.state.walk import Node, attribute_nodes, traverse

MAX_COMPARED_OBJECTS = 100  # `hashes_of_numbers` visits at most this many objects inside a pickled one.
Lost = dict[str, str]  # the reason why each value is not restored, by a name such as `env.simulator`


class Action:
    """The kinds of change. Checkpoints store these strings."""

    SET_ATTRIBUTE = "attribute"  # The key is the attribute's name, and the content is its new value.
    REMOVE_ATTRIBUTE = "removed"  # The key is the attribute's name.
    EDIT_ITEMS = "items"  # The content is an edit from `edits.py`.
    SET_RNG_STATE = "generator"
    SET_REQUIRES_GRAD = "requires_grad"
    MOVE_TENSOR = "moved"  # The content is True if the tensor is now on the CPU, and False if on the run's device.
    LOAD_STATE_DICT = "state"  # The content is the `state_dict` of an object that is not a part.
    FILL_ARRAY = "array"  # The content has the values of a tensor or an array that has changed.
    KEEP_CONSTANT = "constant"  # The content has the values of an unchanged tensor or array, or only their hash.
    # The content has a name for messages, the attributes that a class had, and those that are saved. The key is that
    # class, or None for the class of the object at the path. See `attribute_names.py`.
    EXPECT_NAMES = "names"
    EXPECT_HASH = "expected"  # The key names an unstorable value, which a `load_state_dict` should bring back.


class Change(NamedTuple):
    """One record of a checkpoint's `objects`, where it is stored as a plain tuple."""

    action: str
    path: ObjectPath  # the object that the change applies to
    key: Any
    content: Any


# `packing.py` stores an object as a tuple, called a description, that begins with a tag. Change records add these tags.
CONSTRUCTED = "constructed"  # an object that the constructor made, by its path
CLASS_OF_CONSTRUCTED = "class of"  # the class of such an object
PICKLED = "pickled"  # an object that the task lists in `pickled`


@dataclass(frozen=True)
class SavedSeparately:
    """The state that needs no change records, because a checkpoint or a resume handles it in another way."""

    part_ids: Collection[int]  # the objects whose `state_dict` is saved by name
    weight_memory: Collection[int]  # the `memory_of` of those parts' weights
    seeded_rng_ids: Collection[int]  # the RNGs that are reseeded at every step


class Baseline:
    """The task's objects as its constructor made them. Create it immediately after the task.

    `weight_memory` is as in `SavedSeparately`. Those tensors are neither copied nor hashed.
    """

    def __init__(self, task: Any, weight_memory: Collection[int], foreign: Collection[int] = ()) -> None:
        check_listed_paths(task)

        def is_not_weight(array: Any) -> bool:
            return memory_of(array) not in weight_memory

        self.snapshot = Snapshot(task, needs_copy=is_not_weight, foreign=foreign)
        self.memory_owners: dict[int, Any] = {}  # by `memory_of`; `Packer` keeps a view of one of these a view
        for tracked in self.snapshot.tracked.values():
            value = tracked.value
            kind = kind_of(type(value))
            if kind is ARRAY and is_not_weight(value) and has_savable_values(value):
                tracked.summary = array_summary(value)
            elif kind is OPAQUE or kind is DATASET:
                tracked.summary = opaque_summary(value)
            if kind is ARRAY and owns_memory(value):
                self.memory_owners.setdefault(memory_of(value), value)


def has_savable_values(array: Any) -> bool:
    """Return whether a tensor or an array is dense, a wrapper tensor, sharded or sparse."""
    return is_dense(array) or is_wrapper(array) or isinstance(array, DTensor) or getattr(array, "is_sparse", False)


def array_summary(array: Any) -> Any:
    """Return a summary of a tensor or an array that is equal for equal values.

    The summary is a string if and only if the array is large, and dense or a wrapper. `recording.py` relies on that.
    """
    if type(array) is np.ndarray:
        if array.nbytes < LARGE_BYTES:
            return array.dtype, array.shape, array.tobytes()
        return hash_of([str(array.dtype), array.shape, objects.as_bytes(array)])
    if (is_dense(array) or is_wrapper(array)) and array.nbytes >= LARGE_BYTES:
        return hash_of(array)
    return [hash_of(array)]


def opaque_summary(value: Any) -> Any:
    """Return something that stays equal while a dataset or an opaque object is unchanged, as far as one can see.

    An iterator or a connection exists to be advanced. So in doubt it gets a new `object()`, which equals nothing.
    """
    if kind_of(type(value)) is DATASET:
        try:
            return len(value)
        except (TypeError, NotImplementedError):
            return None
    if inspect.isgenerator(value):
        if inspect.getgeneratorstate(value) == inspect.GEN_CREATED:
            return inspect.GEN_CREATED
        return object()
    if isinstance(value, Iterator):
        try:
            return pickle.dumps(value)
        except Exception:  # An object that cannot be pickled may raise anything.
            return object()
    if isinstance(value, Connection):
        return object()
    if isinstance(value, Mapping | Sequence):  # Unlike a hash, `repr` leaves out the caches of a config object.
        return repr(value)
    return hash_of(value)


def base_type_name(value: Any) -> str:
    """Return the name of an object's underlying type, such as `dict`, `Tensor` or `object`.

    A saved reference to an object is restored only if this name is unchanged. The class may change, as under FSDP.
    """
    if isinstance(value, Tensor):
        return "Tensor"
    return objects.base_of(type(value)).__name__


def hashes_of_numbers(value: Any, name: str, constructed_ids: Collection[int]) -> dict[str, str]:
    """Hash the numeric attributes in an object, by name.

    The hashes reveal a class that pickles less than its state, as gymnasium's `EzPickle` does.
    """

    def children_of(node: Node) -> Iterator[Node]:
        if node.kind is HOLDER and id(node.value) not in constructed_ids:
            yield from attribute_nodes(node)

    hashes = {}
    root = Node(name, value, objects.kind_of_value(value))
    for node in traverse(root, children_of, MAX_COMPARED_OBJECTS):
        if isinstance(node.value, int | float | np.number | np.ndarray):
            hashes[node.name] = hash_of(node.value)
    return hashes


def has_custom_method(value: Any, *method_names: str) -> bool:
    """Return whether the user or another library defines one of these methods, and not nn.Module or this library."""
    for base in type(value).__mro__:
        if vars(base).keys() & method_names:
            return base is not nn.Module and not is_library_core(base.__module__)
    return False
