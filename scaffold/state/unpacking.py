"""Rebuilds the objects that `packing.py` has packed. Each tag of a description has a builder here."""

import functools
import importlib
import io
import logging
import pickle
import re
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from scaffold.state import objects
from scaffold.state.packing import LOCK_FACTORIES, TENSOR_WITH_EXTRAS, Description, Piece, code_objects_named, look_up
from scaffold.state.renames import current_name
from scaffold.state.wrapper_parts import build_wrapper

NOT_STORED = "it could not be stored"
Builders = dict[str, Callable[..., Any]]  # by tag. A builder takes the rest of the description as its arguments.


class Unpacked(NamedTuple):
    """A record that `Packer.add` was given."""

    record: Any  # None stands in for each object that could not be rebuilt.
    problem: str | None  # why the record is incomplete, if it is


class Unpacker(pickle.Unpickler):
    """Unpacks the `pieces` and `sharded` of a `Packer`. Tensors that were not on the CPU go to `device`.

    `extra_builders` handle the descriptions that came from the packer's `describe_known`.
    """

    def __init__(
        self,
        pieces: dict[str, Piece],
        sharded: list[Tensor],
        device: torch.device,
        extra_builders: Builders | None = None,
    ) -> None:
        self._pieces = sorted(pieces.values(), key=lambda piece: piece["place"])
        data = b"".join(piece["bytes"].numpy().tobytes() for piece in self._pieces)
        self._file = io.BytesIO(data)
        self._length = len(data)
        super().__init__(self._file)
        self._devices = {"cpu": torch.device("cpu"), "device": device}
        self._built: dict[int, Any] = {}  # by the id of the description
        self._descriptions: list[Description] = []  # This keeps them alive, so that their ids are not reused.
        self._problems: list[str] = []
        self._builders: Builders = {
            **BUILDERS,
            **(extra_builders or {}),
            "array": self._build_array,
            "tensor": self._build_small_tensor,
            "kept": self._kept_tensor,
            "sharded": sharded.__getitem__,
            TENSOR_WITH_EXTRAS: self._build_tensor_with_extras,
            "generator": self._build_rng,
        }

    def records(self) -> Iterator[Unpacked]:
        """Yield the records in the order in which they were packed."""
        while self._file.tell() < self._length:
            self._problems = []
            record = self.load()
            contents = []
            for more_contents in iter(self.load, None):  # None marks the end of the record.
                contents += more_contents
            self._problems += _fill_blanks(contents)
            if self._problems:
                yield Unpacked(record, self._problems[0])
            else:
                yield Unpacked(record, None)

    def find_class(self, module: str, name: str) -> Any:
        """Raise an error. Packed data never names a global, so pickle must not import or call one."""
        raise pickle.UnpicklingError(f"A checkpoint's objects hold only descriptions, and not {module}.{name}.")

    def persistent_load(self, description: Description) -> Any:
        """Return the object for a description, and build it the first time. Pickle calls this."""
        if id(description) not in self._built:
            try:
                build = self._builders[description[0]]
                self._built[id(description)] = build(*description[1:])
            except Exception as error:  # The code may have changed since the save, which can raise anything.
                self._problems.append(str(error))
                return None
            self._descriptions.append(description)
        return self._built[id(description)]

    def _build_array(self, dtype: Any, shape: tuple[int, ...], data: Any) -> np.ndarray:
        if not isinstance(data, bytes):
            data = self._kept_tensor(data, "cpu").numpy()
        return np.ndarray(shape, descr_to_dtype(dtype), data).copy()

    def _build_small_tensor(self, dtype: torch.dtype, shape: tuple[int, ...], data: bytes, device_label: str) -> Tensor:
        tensor = torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
        return tensor.to(self._devices[device_label], copy=True)

    def _kept_tensor(self, indices: tuple[int, int], device_label: str) -> Tensor:
        piece_index, tensor_index = indices
        tensor = self._pieces[piece_index]["tensors"][tensor_index]
        return tensor.to(self._devices[device_label])

    def _build_tensor_with_extras(self, values: Description, cls: type, requires_grad: bool) -> Tensor:
        tensor = self.persistent_load(values).detach()
        if cls is nn.Parameter:
            return nn.Parameter(tensor, requires_grad)
        if cls is not DTensor:
            tensor = tensor.as_subclass(cls)
        return tensor.requires_grad_(requires_grad)

    def _build_rng(self, cls: Any, argument: Any, state: Any) -> Any:
        """Build an RNG. `argument` is a device label for torch's, and the bit generator's class for NumPy's."""
        if issubclass(cls, torch.Generator):
            rng: Any = torch.Generator(self._devices[argument])
        elif issubclass(cls, np.random.Generator):
            rng = np.random.Generator(argument())
        else:
            rng = objects.base_of(cls).__new__(cls)
        if isinstance(rng, np.random.RandomState):
            np.random.RandomState.__init__(rng)
        objects.set_rng_state(rng, state)
        return rng


def _fill_blanks(contents: list[Any]) -> list[str]:
    """Fill in blank instances, and return a reason for each that could not be filled.

    `contents` has three entries for each: the instance, its attributes and its items.
    """
    problems = []
    dicts_and_sets = []
    for blank, attributes, items in zip(contents[::3], contents[1::3], contents[2::3], strict=True):
        if blank is None:  # It could not be built.
            continue
        if attributes:
            try:
                objects.change_attributes(blank, attributes)
            except AttributeError:  # The class has `__slots__` now.
                problems.append(f"the class {type(blank).__name__} no longer has all the attributes that were saved")
        if isinstance(blank, dict | set):
            dicts_and_sets.append((blank, items))
        elif items:
            objects.refill(blank, items)

    # These come last, innermost first, because a key can only be hashed once it has been filled in.
    for blank, items in reversed(dicts_and_sets):
        if isinstance(blank, dict):
            count = len(items) // 2
            items = dict(zip(items[:count], items[count:], strict=True))
        objects.refill(blank, items)
    return problems


def _import_named(module: str, name: str) -> Any:
    module, name = current_name(module, name)
    found = look_up(importlib.import_module(module), name)
    if found is None:
        raise LookupError(f"the code has no {module}.{name} now")
    return found


def _build_blank(cls: Any, *arguments: Any) -> Any:
    base = objects.base_of(cls)
    if base is deque:
        blank = deque.__new__(cls)
        deque.__init__(blank, (), *arguments)
        return blank
    if hasattr(cls, "n_fields"):  # It is a named tuple written in C, such as the result of `torch.max`.
        return cls(*arguments)
    return base.__new__(cls, *arguments)


def _build_inner_function(
    module_name: str, name: str, index: int, closure: Any, defaults: Any, keyword_defaults: Any
) -> types.FunctionType:
    module_name, name = current_name(module_name, name)
    module = importlib.import_module(module_name)
    code = code_objects_named(module, name)[index]
    function = types.FunctionType(code, vars(module), None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    return function


def _build_array_view(owner: np.ndarray, dtype: Any, shape: Any, strides: Any, offset: int) -> np.ndarray:
    return np.ndarray(shape, descr_to_dtype(dtype), owner, offset, strides)


def _build_tensor_view(owner: Tensor, shape: Any, strides: Any, offset: int) -> Tensor:
    return owner.detach().as_strided(shape, strides, offset)


def _build_weak_reference(target: Any) -> Any:
    if target is None:  # The reference was dead. This set is freed on return, so the new one is dead too.
        target = set()
    return weakref.ref(target)


def _build_lock(class_name: str) -> Any:
    factories = {cls.__name__: factory for cls, factory in LOCK_FACTORIES.items()}
    return factories[class_name]()


def _raise_not_stored() -> None:
    raise LookupError(NOT_STORED)


BUILDERS: Builders = {
    "named": _import_named,
    "blank": _build_blank,
    "function": _build_inner_function,
    "unstorable": _raise_not_stored,
    "value": lambda cls, *arguments: cls(*arguments),
    "scalar": lambda dtype, data: np.ndarray((), dtype, data)[()],
    "dtype": descr_to_dtype,
    "pattern": re.compile,
    "objects": lambda shape: np.empty(shape, object),
    "transposed": lambda array: array.T,
    "array view": _build_array_view,
    "tensor view": _build_tensor_view,
    "wrapper": build_wrapper,
    "partial": lambda function, arguments, keywords: functools.partial(function, *arguments, **keywords),
    "method": types.MethodType,
    "weak": _build_weak_reference,
    "logger": logging.getLogger,
    "lock": _build_lock,
}
