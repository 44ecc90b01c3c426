"""Classifies Python objects, and reads and changes what they hold without running any code of their classes.

An object holds attributes (`attributes_of`) and, if it is a container, items (`items_of`). Everything that looks inside
objects uses these two functions, so there is one definition of a container.
"""

import datetime
import decimal
import enum
import functools
import random
import re
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from scaffold.base.markers import Handle

T = TypeVar("T")
Items = dict[Any, Any] | list[Any]

PLAIN = frozenset({type(None), bool, int, float, str, bytes})
TIMES = (datetime.date, datetime.time, datetime.timedelta, datetime.timezone)
MADE_FROM_ARGUMENTS = (complex, range, slice, decimal.Decimal, PurePath, torch.Size, torch.device, *TIMES)
CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, types.EllipsisType, types.ModuleType)
VALUE_TYPES = (*MADE_FROM_ARGUMENTS, *CONSTANTS, np.generic, np.dtype, enum.Enum, re.Pattern)
RNG_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
MAPPINGS = (dict, OrderedDict, defaultdict)
SEQUENCES = (list, deque, set, bytearray)
IMMUTABLES = (tuple, frozenset, int, float, str, bytes)
MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # An nn.Module keeps some of its attributes in these dicts.

# These classes are written in C, but expose all their state: as items, in a `__dict__`, or in the listed fields.
FIELDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((object, types.SimpleNamespace, *MAPPINGS, *SEQUENCES, *IMMUTABLES), ()),
    defaultdict: ("default_factory",),
    types.CellType: ("cell_contents",),
    types.FunctionType: ("__closure__", "__defaults__"),
    types.MethodType: ("__self__",),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
}

# The next three tuples hold prefixes of the full names of classes. They use names because most of these packages are
# optional. This library's own classes are marked with `Handle` instead.
HANDLES = (
    *("_io.", "io.", "_csv.", "csv.", "tempfile.", "socket.", "subprocess.", "sqlite3.", "mmap.", "numpy.memmap"),
    *("_thread.", "threading.", "concurrent.", "multiprocessing.pool.", "multiprocessing.synchronize."),
    *("logging.", "loguru.", "tqdm.", "rich.", "matplotlib.", "wandb.", "mlflow.", "tensorboardX."),
    *("weakref.Weak", "_weakrefset.", "random.SystemRandom", "tokenizers.", "torch.Stream", "torch.Event"),
    *("torch._dynamo.", "torch.cuda.graphs.", "torch.distributed.", "torch.jit.", "torch.profiler."),
    "torch.utils.tensorboard.",
)
DATASETS = ("torch.utils.data.dataset.", "torch.utils.data.dataloader.DataLoader", "datasets.arrow_dataset.")
# The attributes of these Python classes are only a part of their state, so restoring them alone would do harm.
PARTLY_HIDDEN = (
    "torch.utils.data.dataloader.",
    "multiprocessing.connection.",
    "pandas.",
    "omegaconf.",
    "numpy.random.",
)

# These are bits of a class's `__flags__`.
IS_HEAP_TYPE = 1 << 9
IS_IMMUTABLE_TYPE = 1 << 8


class Kind(enum.Enum):
    """The kinds of object that checkpoints treat differently."""

    VALUE = "an immutable value, such as a number or a path"
    ARRAY = "a tensor or a NumPy array"
    RNG = "a random number generator"
    HOLDER = "an object whose whole state is its attributes and items"
    HANDLE = "a reference to something outside the experiment, such as a file, a lock or a logger"
    DATASET = "a dataset or a loader"
    OPAQUE = "an object with state that Python cannot see"


VALUE, ARRAY, RNG, HOLDER, HANDLE, DATASET, OPAQUE = Kind


def once_per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a function of a class. With `functools.cache` itself, mypy would not accept a class as hashable."""
    return functools.cache(function)


@once_per_class
def kind_of(cls: type) -> Kind:
    """Return the kind of a class's instances."""
    if cls in PLAIN or issubclass(cls, VALUE_TYPES):
        return VALUE
    if cls is np.ndarray or issubclass(cls, Tensor):
        return ARRAY
    if issubclass(cls, Handle):
        return HANDLE
    if not issubclass(cls, nn.Module):
        if _inherits_from(cls, HANDLES):
            return HANDLE
        if _inherits_from(cls, DATASETS):
            return DATASET
    if issubclass(cls, RNG_TYPES):
        return RNG
    if base_of(cls) not in FIELDS or _inherits_from(cls, PARTLY_HIDDEN):
        return OPAQUE
    return HOLDER


def kind_of_value(value: Any) -> Kind:
    """Return the kind of one object. Unlike `kind_of`, this sees that a NumPy array of objects is a container."""
    kind = kind_of(type(value))
    if kind is ARRAY and is_object_array(value):
        return HOLDER
    return kind


def is_object_array(value: Any) -> bool:
    """Return whether a value is a NumPy array of Python objects."""
    return type(value) is np.ndarray and value.dtype == object


def is_handle(value: Any) -> bool:
    """Return whether a value is a handle, a handle's method, or a function from a package of handles.

    The hooks that FSDP adds to a module are such functions.
    """
    while isinstance(value, functools.partial | types.MethodType | types.BuiltinMethodType):
        value = value.func if isinstance(value, functools.partial) else value.__self__
    if kind_of(type(value)) is HANDLE:
        return True
    if not callable(value) or isinstance(value, nn.Module | type):
        return False
    module = getattr(value, "__module__", "")
    return f"{module}.".startswith(HANDLES)


@once_per_class
def has_state_dict(cls: type) -> bool:
    """Return whether a class has both `state_dict` and `load_state_dict`."""
    return hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")


@once_per_class
def base_of(cls: type) -> Any:
    """Return the C class that determines an instance's layout: `dict` for a Counter, and `object` for most classes."""
    if issubclass(cls, tuple):  # A subclass written in C, such as the result of `torch.max`, only adds field names.
        return tuple
    for base in cls.__mro__:
        is_python = base.__flags__ & (IS_HEAP_TYPE | IS_IMMUTABLE_TYPE) == IS_HEAP_TYPE
        has_native_constructor = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        is_native = not is_python or has_native_constructor
        adds_fields = base.__basicsize__ > object.__basicsize__
        if base in FIELDS or (is_native and adds_fields):
            return base
    return object


def attributes_of(value: Any) -> dict[str, Any]:
    """Return a new dict with an object's attributes: its `__dict__`, its slots and its `FIELDS`."""
    cls = type(value)
    attributes = {}
    if cls.__dictoffset__:
        try:
            attributes = dict(_instance_dict(value))
        except AttributeError:  # A proxy forwards `__dict__` to an object that may have none.
            attributes = {}
    for name, field in _all_fields(cls).items():
        try:
            attributes[name] = field.__get__(value)
        except (AttributeError, ValueError):  # The slot or the cell is empty.
            continue
    return attributes


def change_attributes(value: Any, changed: dict[str, Any], removed: Iterable[str] = ()) -> None:
    """Remove and then set attributes, bypassing `__delattr__`, `__setattr__` and properties."""
    fields = _all_fields(type(value))
    if removed:
        for name in attributes_of(value).keys() & removed:
            if name in fields:
                fields[name].__delete__(value)
            else:
                del _instance_dict(value)[name]
    for name, attribute in changed.items():
        if name in fields:
            fields[name].__set__(value, attribute)
        else:
            _instance_dict(value)[name] = attribute


def items_of(value: Any, limit: int | None = None) -> Items | None:
    """Return a container's items as a plain dict or list, or None if the value is not a container.

    `limit` keeps only the first items. Without it, the result may be the container itself.
    """
    cls = type(value)
    if limit is None and (cls is dict or cls is list):
        return value
    base = base_of(cls)
    if base in MAPPINGS:
        return dict(islice(base.items(value), limit))
    if base in SEQUENCES or base is tuple or base is frozenset:
        return list(islice(base.__iter__(value), limit))
    if base is np.ndarray and value.dtype.hasobject:
        return list(islice(value.flat, limit))
    return None


def refill(container: Any, items: Items) -> None:
    """Replace all items of a mutable container, in place."""
    base = base_of(type(container))
    if base is np.ndarray:
        container.flat = np.fromiter(items, object, len(items))
        return
    base.clear(container)
    if isinstance(items, dict):
        for key, item in items.items():
            base.__setitem__(container, key, item)
    elif base is set:
        set.update(container, items)
    else:
        base.extend(container, items)


def rng_state(rng: Any) -> Any:
    """Return the state of an RNG of torch, NumPy or `random`."""
    if isinstance(rng, np.random.Generator):
        return rng.bit_generator.state
    if isinstance(rng, random.Random):
        return rng.getstate()
    return rng.get_state()


def set_rng_state(rng: Any, state: Any) -> None:
    """Give an RNG a state that `rng_state` has returned."""
    if isinstance(rng, np.random.Generator):
        rng.bit_generator.state = state
    elif isinstance(rng, random.Random):
        rng.setstate(state)
    else:
        rng.set_state(state)


def global_rngs() -> list[Any]:
    """Return the global CPU RNGs of torch, NumPy and `random`. The functions of the last two are methods of theirs."""
    functions: list[Any] = [np.random.random, random.random]
    return [torch.default_generator, *(getattr(function, "__self__", None) for function in functions)]


def is_global_rng(value: Any) -> bool:
    """Return whether a value is the global RNG of torch, NumPy or `random`."""
    return any(value is rng for rng in global_rngs())


def memory_of(array: Any) -> int:
    """Return a number that a tensor or an array shares with its views. Without plain storage, that is its id."""
    if isinstance(array, np.ndarray):
        if isinstance(array.base, np.ndarray):
            return id(array.base)
        return id(array)
    is_plain = type(array).__torch_dispatch__ is Tensor.__torch_dispatch__ and array.layout == torch.strided
    if not is_plain or nn.parameter.is_lazy(array) or array.is_nested:
        return id(array)
    return array.untyped_storage().data_ptr() or id(array)


def move_in_place(tensor: Tensor, device: torch.device) -> None:
    """Move a tensor to a device as `module.to` moves a parameter, so that all references to it stay valid."""
    if isinstance(tensor, nn.Parameter):
        nn.ParameterList([tensor]).to(device)  # This also moves its gradient, and the tensors inside a subclass.
    else:
        tensor.data = tensor.data.to(device)


def as_bytes(array: np.ndarray) -> Tensor:
    """Return an array's bytes as a tensor, which shares the array's memory if possible."""
    contiguous = np.require(array, requirements=("C", "W"))
    return torch.from_numpy(contiguous.reshape(-1).view(np.uint8))


def code_objects_in(code: types.CodeType) -> list[types.CodeType]:
    """Return a function's code and the code of all functions that are defined inside it, outermost first."""
    found = [code]
    for outer in found:  # The list grows during the loop.
        for constant in outer.co_consts:
            if isinstance(constant, types.CodeType):
                found.append(constant)
    return found


@once_per_class
def fields_declared_by(cls: type) -> dict[str, Any]:
    """Return the descriptors of the slots and `FIELDS` that this class adds to those of its bases."""
    members = vars(cls)
    fields = {name: members[name] for name in FIELDS.get(cls, ())}
    if "__slots__" in members:
        for name, member in members.items():
            if type(member) is types.MemberDescriptorType:
                fields[name] = member
    return fields


@once_per_class
def _all_fields(cls: type) -> dict[str, Any]:
    """Return the descriptors of all attributes that an instance keeps outside its `__dict__`."""
    fields = dict(fields_declared_by(base_of(cls)))
    for base in cls.__mro__:
        fields.update(fields_declared_by(base))
    return fields


def _instance_dict(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")


def _inherits_from(cls: type, name_prefixes: tuple[str, ...]) -> bool:
    full_names = [f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__]
    return any(name.startswith(name_prefixes) for name in full_names)
