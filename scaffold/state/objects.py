"""The kinds of Python object, and reading and changing what one holds without running any code of its class."""

import datetime
import decimal
import enum
import functools
import random
import re
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from scaffold.base.markers import Handle

T = TypeVar("T")
Items = dict[Any, Any] | list[Any]
PLAIN = frozenset({type(None), bool, int, float, str, bytes})
TIMES = (datetime.date, datetime.time, datetime.timedelta, datetime.timezone)
MADE_FROM_ARGUMENTS = (complex, range, slice, decimal.Decimal, PurePath, torch.Size, torch.device, *TIMES)
TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
RNG_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
MAPPINGS = (dict, OrderedDict, defaultdict)
SEQUENCES = (list, deque, set, bytearray)
IMMUTABLES = (tuple, frozenset, int, float, str, bytes)
# Classes that are written in C, but show all that they hold: as items, in a `__dict__`, or in these fields.
FIELDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((object, types.SimpleNamespace, *MAPPINGS, *SEQUENCES, *IMMUTABLES), ()),
    defaultdict: ("default_factory",),
    types.CellType: ("cell_contents",),
    types.FunctionType: ("__closure__", "__defaults__"),
    **dict.fromkeys((types.MethodType, types.BuiltinMethodType, types.MethodWrapperType), ("__self__",)),
    functools.partial: ("func", "args", "keywords"),
}
# How the full names of a class's bases begin. Names, because most of these packages need not be installed.
HANDLES = (
    *("_io.", "io.", "_csv.", "csv.", "tempfile.", "socket.", "subprocess.", "sqlite3.", "mmap.", "numpy.memmap"),
    *("_thread.", "threading.", "concurrent.", "multiprocessing.pool.", "multiprocessing.synchronize."),
    *("logging.", "loguru.", "tqdm.", "rich.", "matplotlib.", "wandb.", "mlflow.", "tensorboardX."),
    *("weakref.Weak", "_weakrefset.", "random.SystemRandom", "tokenizers.", "torch.Stream", "torch.Event"),
    *(f"torch.{name}." for name in ("_dynamo", "cuda.graphs", "distributed", "jit", "profiler", "utils.tensorboard")),
)
DATASETS = ("torch.utils.data.dataset.", "torch.utils.data.dataloader.DataLoader", "datasets.arrow_dataset.")
# Python classes whose attributes are only a part of their state. To restore those alone would do harm.
PARTLY_HIDDEN = (
    "torch.utils.data.dataloader.",
    "multiprocessing.connection.",
    "pandas.",
    "omegaconf.",
    "numpy.random.",
)
IS_HEAP_TYPE = 1 << 9  # bits of a class's `__flags__`
IS_IMMUTABLE_TYPE = 1 << 8


class Kind(enum.Enum):
    VALUE = "never changes, as a number, a path or a class"
    ARRAY = "a tensor or a NumPy array"
    RNG = "of random numbers"
    HOLDER = "is nothing but its attributes and items"
    HANDLE = "stands for something outside the experiment, as a file, a lock or a logger"
    DATASET = "a dataset or a loader"
    OPAQUE = "keeps state where Python cannot see it"


VALUE, ARRAY, RNG, HOLDER, HANDLE, DATASET, OPAQUE = Kind


def once_per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.cache(function)  # mypy would not take a class for hashable.


@once_per_class
def kind_of(cls: type) -> Kind:
    names = [f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__]
    values = (*MADE_FROM_ARGUMENTS, *TORCH_CONSTANTS, np.generic, np.dtype, enum.Enum, re.Pattern, types.EllipsisType)
    if cls in PLAIN or issubclass(cls, (*values, types.ModuleType)):
        return VALUE
    if cls is np.ndarray or issubclass(cls, Tensor):
        return ARRAY
    if issubclass(cls, Handle):
        return HANDLE
    for kind, beginnings in ((HANDLE, HANDLES), (DATASET, DATASETS)):
        if any(name.startswith(beginnings) for name in names) and not issubclass(cls, torch.nn.Module):
            return kind
    if issubclass(cls, RNG_TYPES):
        return RNG
    is_hidden = base_of(cls) not in FIELDS or any(name.startswith(PARTLY_HIDDEN) for name in names)
    return OPAQUE if is_hidden else HOLDER


def is_handle(value: Any) -> bool:
    """A handle's method counts too, and a function from such a package, as the hooks are that FSDP adds."""
    while isinstance(value, functools.partial | types.MethodType | types.BuiltinMethodType):
        value = value.func if isinstance(value, functools.partial) else value.__self__
    if callable(value) and not isinstance(value, torch.nn.Module | type):
        return f"{getattr(value, '__module__', '')}.".startswith(HANDLES) or kind_of(type(value)) is HANDLE
    return kind_of(type(value)) is HANDLE


@once_per_class
def base_of(cls: type) -> Any:
    """The class written in C that gives an instance its form: `dict` for a Counter, and `object` for most."""
    if issubclass(cls, tuple):  # Those that are written in C, as `torch.max` returns, add only names.
        return tuple
    for base in cls.__mro__:
        is_python = base.__flags__ & (IS_HEAP_TYPE | IS_IMMUTABLE_TYPE) == IS_HEAP_TYPE
        is_native = not is_python or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if base in FIELDS or (is_native and base.__basicsize__ > object.__basicsize__):
            return base
    return object


def attributes_of(value: Any) -> dict[str, Any]:
    cls = type(value)
    attributes = dict(object.__getattribute__(value, "__dict__")) if cls.__dictoffset__ else {}
    for name, field in _fields_of(cls).items():
        with suppress(AttributeError, ValueError):  # The slot or the cell is empty.
            attributes[name] = field.__get__(value)
    return attributes


def change_attributes(value: Any, changed: dict[str, Any], removed: Any = ()) -> None:
    fields = _fields_of(type(value))
    for name in attributes_of(value).keys() & removed if removed else ():
        if name in fields:
            fields[name].__delete__(value)
        else:
            del object.__getattribute__(value, "__dict__")[name]
    for name, attribute in changed.items():
        if name in fields:
            fields[name].__set__(value, attribute)
        else:
            object.__getattribute__(value, "__dict__")[name] = attribute


def items_of(value: Any) -> Items | None:
    """A container's items as a plain dict or list, which may be the container itself."""
    cls = type(value)
    if cls is dict or cls is list:
        return value
    base = base_of(cls)
    if base in MAPPINGS:
        return dict(base.items(value))
    if base in SEQUENCES or base is tuple or base is frozenset:
        return list(base.__iter__(value))
    return list(value.flat) if base is np.ndarray and value.dtype.hasobject else None


def refill(container: Any, items: Items) -> None:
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


def rng_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_rng_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def is_global_rng(value: Any) -> bool:
    # Those of NumPy and `random` are the objects that these modules' functions are bound to.
    functions: list[Any] = [np.random.random, random.random]
    return value is torch.default_generator or any(value is getattr(each, "__self__", None) for each in functions)


def memory_of(array: Any) -> int:
    """A number that a tensor or an array shares with its views."""
    if isinstance(array, np.ndarray):
        return id(array.base if isinstance(array.base, np.ndarray) else array)
    is_plain = type(array).__torch_dispatch__ is Tensor.__torch_dispatch__ and array.layout == torch.strided
    has_storage = is_plain and not torch.nn.parameter.is_lazy(array) and not array.is_nested
    return (has_storage and array.untyped_storage().data_ptr()) or id(array)


def as_bytes(array: np.ndarray) -> Tensor:
    """A tensor of an array's bytes, in the same memory if that can be."""
    return torch.from_numpy(np.require(array, requirements=("C", "W")).reshape(-1).view(np.uint8))


@once_per_class
def _fields_of(cls: type) -> dict[str, Any]:
    """The descriptors of the attributes that are not in the `__dict__`."""
    base = base_of(cls)
    fields = {name: vars(base)[name] for name in FIELDS.get(base, ())}
    for owner in cls.__mro__:
        if "__slots__" in vars(owner):
            fields |= {name: each for name, each in vars(owner).items() if type(each) is types.MemberDescriptorType}
    return fields
