"""Packs any Python objects, with their shared references and cycles, into bytes and a list of large tensors.

Pickle writes the bytes, because it is fast, but it is only given numbers, strings and builtin containers. Any other
object is replaced by a *description* in those terms, such as `("array", "<f4", (2,), b"…")`. Its first item is a tag,
which selects the function in `unpacking.py` that rebuilds the object. Checkpoints store the tags: never change one.

An instance is described as a blank instance of its class, and is filled in afterwards. As a result, no `__reduce__`,
`__setstate__` or constructor runs, and a long chain of objects needs no recursion.
"""

import enum
import functools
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
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from numpy.lib.format import dtype_to_descr
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from scaffold.nested.wrappers import is_wrapper
from scaffold.state import objects
from scaffold.state.objects import ARRAY, HANDLE, HOLDER, PLAIN, RNG, VALUE, base_of, kind_of, memory_of
from scaffold.state.wrapper_parts import split_wrapper

Description = tuple[Any, ...]

LARGE_BYTES = 2**16  # A tensor or an array of this size stays a tensor, which is saved without another copy.
UNSTORABLE: Description = ("unstorable",)
TENSOR_WITH_EXTRAS = "dressed"  # the tag of a tensor that has a subclass, attributes or `requires_grad`
CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial)
LOCK_FACTORIES: dict[type, Callable[[], Any]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
}


class Piece(TypedDict):
    """A part of the packed data. Each of the task's attributes gets one, so that ranks can compare them one by one."""

    place: int  # its index among the pieces
    bytes: Tensor
    tensors: list[Tensor]


class Values(NamedTuple):
    """Wraps a tensor or an array, so that its values are packed instead of a reference to the object."""

    array: Any


class Packer(pickle.Pickler):
    """Packs records into pieces. An object that several records hold is packed once.

    A *record* is any value that is passed to `add`, such as one `Change` of `changes.py`.

    `describe_known` may return its own description of any object, or `UNSTORABLE`. The unpacker then needs a builder
    for that description's tag. `memory_owners` holds the tensors and arrays that `describe_known` describes, keyed by
    their `memory_of`, so that a view of one of them stays a view.
    """

    def __init__(
        self,
        describe_known: Callable[[Any], Description | None] = lambda _: None,
        memory_owners: dict[int, Any] | None = None,
    ) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self.pieces: dict[str, Piece] = {}
        self.sharded: list[Tensor] = []  # DTensors stay outside the pieces, since a piece may be stored for one rank.
        self._describe_known = describe_known
        self._memory_owners = dict(memory_owners or {})
        self._tensors: list[Tensor] = []
        self._descriptions: dict[int, Description] = {}
        self._described: list[Any] = []  # This keeps the objects alive, so that their ids are not reused.
        self._unfilled: list[Any] = []
        self.instances: dict[type, Any] = {}  # one of each class that has been packed whole
        self._unstorable: list[Any] = []

    def add(self, record: Any) -> list[Any]:
        """Pack a record, and return the objects in it that cannot be stored. Each of those will unpack as None."""
        self._unstorable = []
        self.dump(record)
        while self._unfilled:  # Packing the contents of blank instances may describe further ones.
            blanks = self._unfilled
            self._unfilled = []
            contents: list[Any] = []
            for blank in blanks:
                contents += (blank, objects.attributes_of(blank) or None, _flat_items(blank))
            self.dump(contents)
        self.dump(None)  # This marks the end of the record.
        return self._unstorable

    def end_piece(self, name: str) -> None:
        """Store the records that were added since the last call, if there are any, as a piece with this name."""
        if not self._file.tell():
            return
        data = torch.frombuffer(bytearray(self._file.getbuffer()), dtype=torch.uint8)
        self.pieces[name] = Piece(place=len(self.pieces), bytes=data, tensors=self._tensors)
        self._tensors = []
        self._file.seek(0)
        self._file.truncate()

    def persistent_id(self, value: Any) -> Description | None:
        """Return an object's description, or None to let pickle write it. Pickle calls this for every object.

        An object always gets the same description tuple, which pickle writes once and then refers to.
        """
        cls = type(value)
        if cls in PLAIN or cls is tuple or cls is frozenset:
            return None
        description = self._descriptions.get(id(value))
        if description is not None:
            return description
        description = self._describe_known(value)
        if description is None:
            # Pickle cannot write a dict with an object as a key, which is only hashable once it has been filled in.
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
        """Return an object's description, or None if it cannot be stored."""
        cls = type(value)
        kind = kind_of(cls)
        if cls is np.ndarray:
            return self._describe_array(value)
        if kind is ARRAY:
            return self._describe_tensor(value)
        if cls is Values:
            if type(value.array) is np.ndarray:
                return self._describe_array_values(value.array)
            return self._describe_tensor_values(value.array, "cpu")
        if kind is VALUE:
            return _describe_value(value)
        if kind is RNG:
            return _describe_rng(value)
        if kind is HOLDER and base_of(cls) not in CALLABLES:
            self._unfilled.append(value)
            self.instances[cls] = value
            return _describe_blank(value)
        if isinstance(value, logging.Logger):
            return "logger", value.name
        if cls in LOCK_FACTORIES:
            return "lock", cls.__name__
        if kind is HANDLE:
            return None
        return _describe_callable(value)

    def _describe_array(self, array: np.ndarray) -> Description | None:
        if array.dtype == object:
            self._unfilled.append(array)
            return "objects", array.shape
        if array.base is None:
            self._memory_owners[id(array)] = array
            return self._describe_array_values(array)
        owner = self._memory_owners.get(id(array.base))
        if owner is not None and owner.flags.c_contiguous and array.size:
            offset = array.ctypes.data - owner.ctypes.data
            return "array view", owner, dtype_to_descr(array.dtype), array.shape, array.strides, offset
        return self._describe_array_values(array)

    def _describe_array_values(self, array: np.ndarray) -> Description | None:
        dtype = array.dtype
        if dtype.hasobject:
            return None
        if array.ndim > 1 and array.flags.fnc:  # It is in Fortran order, which must be kept.
            return "transposed", Values(array.T)
        if dtype.names is None:
            stored_dtype: Any = sys.intern(dtype.str)  # Pickle writes the very same string only once.
        else:
            stored_dtype = dtype_to_descr(dtype)
        if array.nbytes < LARGE_BYTES:
            return "array", stored_dtype, array.shape, array.tobytes()
        return "array", stored_dtype, array.shape, self._keep_as_tensor(objects.as_bytes(array))

    def _describe_tensor(self, tensor: Tensor) -> Description | None:
        if nn.parameter.is_lazy(tensor):
            return None
        if is_wrapper(tensor):
            return _describe_wrapper(tensor)
        memory = memory_of(tensor)
        owner = self._memory_owners.get(memory)
        if owner is not None and owner.dtype == tensor.dtype and memory_of(owner) == memory:
            values: Any = "tensor view", owner, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        else:
            values = self._describe_tensor_values(tensor, _device_label(tensor.device))
            if owns_memory(tensor):
                self._memory_owners[memory] = tensor
        requires_grad = tensor.requires_grad and tensor.is_leaf
        has_extras = type(tensor) not in (Tensor, DTensor) or requires_grad or vars(tensor)
        if values is None or not has_extras:
            return values
        self._unfilled.append(tensor)
        return TENSOR_WITH_EXTRAS, values, type(tensor), requires_grad

    def _describe_tensor_values(self, tensor: Tensor, device_label: str) -> Description | None:
        if isinstance(tensor, DTensor):
            self.sharded.append(tensor.detach())
            return "sharded", len(self.sharded) - 1
        if is_wrapper(tensor):
            return _describe_wrapper(tensor)
        if tensor.is_meta or tensor.is_nested or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if type(tensor) is not Tensor:
            tensor = tensor.as_subclass(Tensor)
        has_plain_bytes = tensor.layout == torch.strided and tensor.is_contiguous() and not tensor.is_quantized
        if not has_plain_bytes or not 0 < tensor.nbytes < LARGE_BYTES:
            return "kept", self._keep_as_tensor(tensor), device_label
        flat = tensor.as_strided((tensor.numel(),), (1,))
        data = flat.cpu().view(torch.uint8).numpy().tobytes()
        return "tensor", tensor.dtype, tuple(tensor.shape), data, device_label

    def _keep_as_tensor(self, tensor: Tensor) -> tuple[int, int]:
        """Add a tensor to the current piece. Return the piece's index, and the tensor's index in it."""
        self._tensors.append(tensor)
        return len(self.pieces), len(self._tensors) - 1


def owns_memory(array: Any) -> bool:
    """Return whether a tensor or an array spans all its memory, so that any view of that can be made from it."""
    if isinstance(array, np.ndarray):
        return array.base is None
    has_storage = memory_of(array) != id(array)
    return has_storage and array.is_contiguous() and array.untyped_storage().nbytes() == array.nbytes


def look_up(module: Any, qualified_name: str) -> Any:
    """Return what a dotted name refers to in a module, or None. The empty name refers to the module itself."""
    found = module
    for word in qualified_name.split("."):
        if word:
            found = getattr(found, word, None)
    return found


def code_objects_named(module: Any, qualified_name: str) -> list[types.CodeType]:
    """Return the code of each inner function that has a name such as `Agent.reset.<locals>.<lambda>`."""
    outermost_name = qualified_name.partition(".<locals>")[0]
    outermost = inspect.unwrap(look_up(module, outermost_name))
    if not hasattr(outermost, "__code__"):
        return []
    return [code for code in objects.code_objects_in(outermost.__code__) if code.co_qualname == qualified_name]


def _device_label(device: torch.device) -> str:
    """Return "cpu" for the CPU, and otherwise "device", which stands for the device that the resumed run uses."""
    if device.type == "cpu":
        return "cpu"
    return "device"


def _flat_items(value: Any) -> list[Any] | None:
    """Return the items with which a blank container is filled. For a dict, these are its keys and then its values."""
    if isinstance(value, tuple | frozenset):  # Their items are a part of their description.
        return None
    items = objects.items_of(value)
    if isinstance(items, dict):
        return [*items, *items.values()]
    if items and isinstance(value, set) and all(type(item) is str for item in items):
        items.sort()  # The order of a set of strings differs between processes.
    return items


def _describe_blank(value: Any) -> Description:
    """Describe an instance by its class, and by those of its contents that cannot be set afterwards."""
    cls = type(value)
    base = base_of(cls)
    if base is tuple or base is frozenset:
        return "blank", cls, tuple(value)
    if base in objects.IMMUTABLES:
        return "blank", cls, base.__getnewargs__(value)[0]
    if base is deque:
        return "blank", cls, value.maxlen
    return "blank", cls


def _describe_wrapper(wrapper: Tensor) -> Description:
    return "wrapper", type(wrapper), split_wrapper(wrapper)


def _describe_value(value: Any) -> Description | None:
    if isinstance(value, enum.Enum):
        return "value", type(value), value.value
    if isinstance(value, np.generic):
        if value.dtype.hasobject:
            return None
        return "scalar", value.dtype, value.tobytes()
    if isinstance(value, np.dtype):
        return "dtype", dtype_to_descr(value)
    if type(value) is complex:
        return "value", complex, value.real, value.imag
    if isinstance(value, objects.MADE_FROM_ARGUMENTS):
        arguments = value.__reduce__()[1]
        return "value", type(value), *arguments
    if isinstance(value, re.Pattern):
        return "pattern", value.pattern, value.flags
    if isinstance(value, types.ModuleType):
        return "named", value.__name__, ""
    if value is Ellipsis:
        return "named", "builtins", "Ellipsis"
    return "named", "torch", str(value).removeprefix("torch.")  # a dtype, a layout or a memory format


def _describe_rng(rng: Any) -> Description:
    argument: Any = None
    if isinstance(rng, torch.Generator):
        argument = _device_label(rng.device)
    elif isinstance(rng, np.random.Generator):
        argument = type(rng.bit_generator)
    return "generator", type(rng), argument, objects.rng_state(rng)


def _describe_callable(value: Any) -> Description | None:
    """Describe a class or a function by its name or, for an inner function, by its code and its closure."""
    if type(value) is functools.partial:
        return "partial", value.func, value.args, value.keywords
    if type(value) is types.MethodType:
        return "method", value.__func__, value.__self__
    if type(value) is weakref.ref:
        return "weak", value()
    if not callable(value):
        return None
    own_module = getattr(value, "__module__", None) or type(value).__module__
    for module_name in (own_module, "types"):  # Builtin classes such as `cell` only have a name in `types`.
        name = _name_in(module_name, value)
        if name is not None:
            return "named", module_name, name
    if type(value) is types.FunctionType:
        return _describe_inner_function(value)
    return None


def _name_in(module_name: str, value: Any) -> str | None:
    """Return a name under which an imported module has the value, or None."""
    module = sys.modules.get(module_name)
    if module is None:
        return None
    for name in [getattr(value, "__qualname__", ""), *vars(module)]:
        if name and look_up(module, name) is value:
            return name
    return None


def _describe_inner_function(function: types.FunctionType) -> Description | None:
    module_name = function.__globals__["__name__"]
    name = function.__code__.co_qualname
    for index, code in enumerate(code_objects_named(sys.modules.get(module_name), name)):
        if code is function.__code__:
            defaults = function.__defaults__, function.__kwdefaults__
            return "function", module_name, name, index, function.__closure__, *defaults
    return None
