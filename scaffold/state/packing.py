"""Any Python objects, with their sharing and their cycles, as a tensor of bytes and a list of the large tensors.

The bytes are written by pickle, for its speed, but as nothing more than numbers, text and builtin containers. Anything
else is a *description* in those terms, such as `("array", "<f4", (2,), b"…")`, which `Unpacker` builds. An instance is
described as a blank one of its class, and is filled afterwards. So no class's `__reduce__`, `__setstate__` or
constructor runs, and a long chain of objects needs no recursion.
"""

import enum
import functools
import importlib
import inspect
import io
import logging
import pickle
import re
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from scaffold.state import objects
from scaffold.state.objects import ARRAY, HANDLE, HOLDER, PLAIN, RNG, VALUE, base_of, kind_of, memory_of

Description = tuple[Any, ...]
Piece = dict[str, Any]  # "bytes", "tensors", and its "place" among the pieces
LARGE = 2**16  # bytes. A tensor or an array of so many stays a tensor, which is saved without a further copy.
UNSTORABLE: Description = ("unstorable",)  # `known` may give it too.
NOT_STORED = "it could not be stored"
CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial)
LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}


class Values(NamedTuple):
    """Stands for the values of a tensor or an array, rather than for that very object."""

    array: Any


class Packer(pickle.Pickler):
    """Packs records, in pieces. An object that several of them hold is packed once.

    `known` may give its own description of any object, for the unpacker's `makers`. `whole` has tensors and arrays
    that it knows, by their memory, so that a view of one stays a view.
    """

    def __init__(
        self, known: Callable[[Any], Description | None] = lambda _: None, whole: dict[int, Any] | None = None
    ) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self.pieces: dict[str, Piece] = {}
        self.sharded: list[Tensor] = []  # They are kept apart, because no rank has a list of its own of them.
        self._known = known
        self._whole = dict(whole or {})
        self._tensors: list[Tensor] = []
        self._descriptions: dict[int, Description] = {}
        self._described: list[Any] = []  # It holds the objects, so that their ids are not used again.
        self._unfilled: list[Any] = []
        self._unstorable: list[Any] = []

    def add(self, record: Any) -> list[Any]:
        """Returns what it holds that cannot be stored. If there is any, the record will not be unpacked."""
        self._unstorable = []
        self.dump(record)
        while self._unfilled:
            blanks, self._unfilled = self._unfilled, []
            self.dump([part for blank in blanks for part in (blank, *_contents_of(blank))])
        self.dump(None)
        return self._unstorable

    def end_piece(self, name: str) -> None:
        if self._file.tell():
            data = torch.frombuffer(bytearray(self._file.getbuffer()), dtype=torch.uint8)
            self.pieces[name] = {"place": len(self.pieces), "bytes": data, "tensors": self._tensors}
            self._tensors = []
            self._file.seek(0)
            self._file.truncate()

    def persistent_id(self, value: Any) -> Description | None:
        """Pickle calls this for every object. It writes a description that it has seen before as a reference."""
        cls = type(value)
        if cls in PLAIN or cls is tuple or cls is frozenset:
            return None
        description = self._descriptions.get(id(value))
        if description is not None:
            return description
        description = self._known(value)
        if description is None:
            # A key that is an object can be hashed only once it is filled, so its dict has to wait for that.
            if cls is list or cls is bytearray or (cls is dict and PLAIN.issuperset(map(type, value))):
                return None
            description = self._describe(value)
        if description is None or description is UNSTORABLE:
            self._unstorable.append(value)
            return UNSTORABLE
        self._descriptions[id(value)] = description
        self._described.append(value)
        return description

    def _describe(self, value: Any) -> Description | None:
        cls = type(value)
        kind = kind_of(cls)
        if kind is ARRAY:
            return self._describe_array(value) if cls is np.ndarray else self._describe_tensor(value)
        if cls is Values:
            array = value.array
            return self._values_of_array(array) if type(array) is np.ndarray else self._values_of_tensor(array, "cpu")
        if kind is VALUE:
            return _describe_value(value)
        if kind is RNG:
            return _describe_generator(value)
        if kind is HOLDER and base_of(cls) not in CALLABLES:
            self._unfilled.append(value)
            base = base_of(cls)
            if base in objects.IMMUTABLES:
                return "blank", cls, tuple(value) if base in (tuple, frozenset) else base.__getnewargs__(value)[0]
            return ("blank", cls, value.maxlen) if base is deque else ("blank", cls)
        if isinstance(value, logging.Logger):
            return "logger", value.name
        if cls in LOCKS:
            return "lock", cls.__name__
        return None if kind is HANDLE else _describe_callable(value)

    def _describe_array(self, array: np.ndarray) -> Description | None:
        if array.dtype == object:
            self._unfilled.append(array)
            return "objects", array.shape
        if array.base is None:
            self._whole[id(array)] = array
        elif (whole := self._whole.get(id(array.base))) is not None and whole.flags.c_contiguous and array.size:
            offset = array.ctypes.data - whole.ctypes.data
            return "array view", whole, dtype_to_descr(array.dtype), array.shape, array.strides, offset
        return self._values_of_array(array)

    def _values_of_array(self, array: np.ndarray) -> Description | None:
        dtype = array.dtype
        if dtype.hasobject:
            return None
        if array.ndim > 1 and array.flags.fnc:
            return "transposed", Values(array.T)
        data = array.tobytes() if array.nbytes < LARGE else self._keep(objects.as_bytes(array))
        return "array", sys.intern(dtype.str) if dtype.names is None else dtype_to_descr(dtype), array.shape, data

    def _describe_tensor(self, tensor: Tensor) -> Description | None:
        if nn.parameter.is_lazy(tensor):
            return None
        memory = memory_of(tensor)
        whole = self._whole.get(memory)
        if whole is not None and whole.dtype == tensor.dtype and memory_of(whole) == memory:
            values: Any = "tensor view", whole, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        else:
            values = self._values_of_tensor(tensor, "cpu" if tensor.is_cpu else "device")
            if owns_memory(tensor):
                self._whole[memory] = tensor
        requires_grad = tensor.requires_grad and tensor.is_leaf
        if values is None or (type(tensor) in (Tensor, DTensor) and not requires_grad and not vars(tensor)):
            return values
        self._unfilled.append(tensor)
        return "dressed", values, type(tensor), requires_grad

    def _values_of_tensor(self, tensor: Tensor, place: str) -> Description | None:
        if isinstance(tensor, DTensor):
            self.sharded.append(tensor.detach())
            return "sharded", len(self.sharded) - 1
        if tensor.is_meta or tensor.is_nested or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if type(tensor) is not Tensor:
            tensor = tensor.as_subclass(Tensor)
        is_packed = tensor.layout == torch.strided and tensor.is_contiguous() and not tensor.is_quantized
        if not is_packed or not 0 < tensor.nbytes < LARGE:
            return "kept", self._keep(tensor), place
        data = tensor.as_strided((tensor.numel(),), (1,)).cpu().view(torch.uint8).numpy().tobytes()
        return "tensor", tensor.dtype, tuple(tensor.shape), data, place

    def _keep(self, tensor: Tensor) -> tuple[int, int]:
        self._tensors.append(tensor)
        return len(self.pieces), len(self._tensors) - 1


def owns_memory(array: Any) -> bool:
    """Whether any view of its memory can be made from it."""
    if isinstance(array, np.ndarray):
        return array.base is None
    return memory_of(array) != id(array) and array.is_contiguous() and array.untyped_storage().nbytes() == array.nbytes


def _contents_of(value: Any) -> tuple[dict[str, Any] | None, list[Any] | None]:
    """Its attributes and its items. A dict gives its keys, and then its values."""
    items = None if isinstance(value, tuple | frozenset) else objects.items_of(value)
    if isinstance(items, dict):
        items = [*items, *items.values()]
    elif items and isinstance(value, set) and all(type(item) is str for item in items):
        items.sort()  # Their order differs from process to process.
    return objects.attributes_of(value) or None, items


def _describe_value(value: Any) -> Description | None:
    if isinstance(value, enum.Enum):
        return "value", type(value), value.value
    if isinstance(value, np.generic):
        return None if value.dtype.hasobject else ("scalar", value.dtype, value.tobytes())
    if isinstance(value, np.dtype):
        return "dtype", dtype_to_descr(value)
    if isinstance(value, objects.MADE_FROM_ARGUMENTS):
        return "value", type(value), *((value.real, value.imag) if type(value) is complex else value.__reduce__()[1])
    if isinstance(value, re.Pattern):
        return "pattern", value.pattern, value.flags
    if isinstance(value, types.ModuleType):
        return "named", value.__name__, ""
    return "named", "builtins" if value is ... else "torch", str(value).removeprefix("torch.")


def _describe_generator(generator: Any) -> Description:
    if isinstance(generator, torch.Generator):
        source: Any = "cpu" if generator.device.type == "cpu" else "device"
    else:
        source = type(generator.bit_generator) if isinstance(generator, np.random.Generator) else None
    return "generator", type(generator), source, objects.rng_state(generator)


def _describe_callable(value: Any) -> Description | None:
    """A class or a function by its name or, if it was made within a function, by its code and its closure."""
    if type(value) is functools.partial:
        return "partial", value.func, value.args, value.keywords
    if type(value) is types.MethodType:
        return "method", value.__func__, value.__self__
    if type(value) is weakref.ref:
        return "weak", value()
    if not callable(value):
        return None
    for module in (getattr(value, "__module__", None) or type(value).__module__, "types"):
        names = [getattr(value, "__qualname__", ""), *vars(sys.modules.get(module, types))]
        if name := next((name for name in names if name and _look_up(sys.modules.get(module), name) is value), None):
            return "named", module, name
    if type(value) is types.FunctionType:
        module, name = value.__globals__["__name__"], value.__code__.co_qualname
        for number, code in enumerate(_codes_named(sys.modules.get(module), name)):
            if code is value.__code__:
                return "function", module, name, number, value.__closure__, value.__defaults__, value.__kwdefaults__
    return None


def _look_up(module: Any, name: str) -> Any:
    return functools.reduce(lambda owner, word: getattr(owner, word, None), filter(None, name.split(".")), module)


def _codes_named(module: Any, name: str) -> list[types.CodeType]:
    """The code of the functions with a name such as `Agent.reset.<locals>.<lambda>`."""
    outermost = inspect.unwrap(_look_up(module, name.partition(".<locals>")[0]))
    codes = [outermost.__code__] if hasattr(outermost, "__code__") else []
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return [code for code in codes if code.co_qualname == name]


class Unpacker(pickle.Unpickler):
    def __init__(
        self,
        pieces: dict[str, Piece],
        sharded: list[Tensor],
        device: torch.device,
        makers: dict[str, Callable[..., Any]] | None = None,
    ) -> None:
        self._pieces = sorted(pieces.values(), key=lambda piece: piece["place"])
        data = b"".join(piece["bytes"].numpy().tobytes() for piece in self._pieces)
        self._file = io.BytesIO(data)
        self._length = len(data)
        super().__init__(self._file)
        self._devices = {"cpu": torch.device("cpu"), "device": device}
        self._made: dict[int, tuple[Description, Any]] = {}  # by the description's id
        self._problems: list[str] = []
        self._makers = MAKERS | (makers or {})
        self._makers |= {"array": self._array, "tensor": self._tensor, "kept": self._kept, "dressed": self._dressed}
        self._makers |= {"generator": self._generator, "sharded": sharded.__getitem__}

    def records(self) -> Iterator[tuple[Any, str | None]]:
        """Each record, with the reason why it is not whole, if it is not. None stands in for what it lacks."""
        while self._file.tell() < self._length:
            self._problems = []
            record = self.load()
            parts = [part for batch in iter(self.load, None) for part in batch]
            hashed = []
            for blank, attributes, items in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
                if blank is not None and attributes:
                    objects.change_attributes(blank, attributes)
                if isinstance(blank, dict | set):
                    hashed.append((blank, items))
                elif blank is not None and items:
                    objects.refill(blank, items)
            for blank, items in reversed(hashed):
                half = len(items) // 2
                is_dict = isinstance(blank, dict)
                objects.refill(blank, dict(zip(items[:half], items[half:], strict=True)) if is_dict else items)
            yield record, next(iter(self._problems), None)

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"A checkpoint's objects hold only descriptions, and not {module}.{name}.")

    def persistent_load(self, description: Description) -> Any:
        if id(description) not in self._made:
            try:
                self._made[id(description)] = description, self._makers[description[0]](*description[1:])
            except Exception as error:  # The code has changed since the save, which may show in any way.
                self._problems.append(str(error))
                return None
        return self._made[id(description)][1]

    def _array(self, dtype: Any, shape: tuple[int, ...], data: Any) -> np.ndarray:
        memory = data if isinstance(data, bytes) else self._kept(data, "cpu").numpy()
        return np.ndarray(shape, descr_to_dtype(dtype), memory).copy()

    def _tensor(self, dtype: torch.dtype, shape: tuple[int, ...], data: bytes, place: str) -> Tensor:
        return torch.frombuffer(bytearray(data), dtype=dtype).view(shape).to(self._devices[place], copy=True)

    def _kept(self, index: tuple[int, int], place: str) -> Tensor:
        return self._pieces[index[0]]["tensors"][index[1]].to(self._devices[place])

    def _dressed(self, values: Description, cls: type, requires_grad: bool) -> Tensor:
        tensor = self.persistent_load(values).detach()
        if cls is nn.Parameter:
            return nn.Parameter(tensor, requires_grad)
        return (tensor if cls is DTensor else tensor.as_subclass(cls)).requires_grad_(requires_grad)

    def _generator(self, cls: Any, source: Any, state: Any) -> Any:
        if issubclass(cls, torch.Generator):
            generator: Any = torch.Generator(self._devices[source])
        else:
            generator = np.random.Generator(source()) if source else base_of(cls).__new__(cls)
        if isinstance(generator, np.random.RandomState):
            np.random.RandomState.__init__(generator)
        objects.set_rng_state(generator, state)
        return generator


def _named(module: str, name: str) -> Any:
    found = _look_up(importlib.import_module(module), name)
    if found is None:
        raise LookupError(f"the code has no {module}.{name} now")
    return found


def _blank(cls: Any, *arguments: Any) -> Any:
    base = base_of(cls)
    if base is deque:
        blank = deque.__new__(cls)
        deque.__init__(blank, (), *arguments)
        return blank
    return cls(*arguments) if hasattr(cls, "n_fields") else base.__new__(cls, *arguments)  # as `torch.max` returns


def _function(module: str, name: str, number: int, closure: Any, defaults: Any, keyword_defaults: Any) -> Any:
    code = _codes_named(_named(module, ""), name)[number]
    function = types.FunctionType(code, vars(sys.modules[module]), None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    return function


def _unstorable() -> None:
    raise LookupError(NOT_STORED)


MAKERS: dict[str, Callable[..., Any]] = {
    "named": _named,
    "blank": _blank,
    "function": _function,
    "unstorable": _unstorable,
    "value": lambda cls, *arguments: cls(*arguments),
    "scalar": lambda dtype, data: np.ndarray((), dtype, data)[()],
    "dtype": descr_to_dtype,
    "pattern": re.compile,
    "objects": lambda shape: np.empty(shape, object),
    "transposed": lambda array: array.T,
    "array view": lambda whole, dtype, shape, strides, at: np.ndarray(shape, descr_to_dtype(dtype), whole, at, strides),
    "tensor view": lambda whole, shape, strides, at: whole.detach().as_strided(shape, strides, at),
    "partial": lambda function, arguments, keywords: functools.partial(function, *arguments, **keywords),
    "method": types.MethodType,
    "weak": lambda target: weakref.ref(set() if target is None else target),  # The set is gone at once.
    "logger": logging.getLogger,
    "lock": lambda name: next(make() for cls, make in LOCKS.items() if cls.__name__ == name),
}
