"""Storing the values that `torch.load(weights_only=True)` would refuse, as dicts that it takes.

Such a dict names its kind under the key `TAG`. Decoding weights imports nothing and calls no code of the user's.
"""

import copy
import dataclasses
import enum
import io
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scaffold.errors import Failure, Mistake, comma_list, type_name
from scaffold.state import objects
from scaffold.state.packing import LARGE, Packer, Unpacker

TAG = "__scaffold__"
PLAIN = (type(None), bool, int, float, complex, str, bytes, bytearray, torch.Size, torch.dtype, torch.device)
MOST_ITEMS = 1000  # of a container that is not packed
FACTORIES = {factory.__name__: factory for factory in (int, float, list, dict, set)}  # of a defaultdict


class Unstorable(Failure):
    """A value that no checkpoint can hold."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(
            f"{name} is a {type_name(value)}, which a checkpoint cannot hold; "
            "keep its state in tensors, arrays, numbers, text and containers of them."
        )


def encode(value: Any, name: str, packs: bool = False) -> Any:
    """`value` in a form that loads safely. Tensors are not copied. `name` is for the message of `Unstorable`.

    With `packs`, large containers and arrays are packed, which is quick, but is only for what a resume reads.
    """
    kind = type(value)
    is_long = isinstance(value, list | tuple | dict | deque | set) and len(value) > MOST_ITEMS
    if packs and (is_long or (kind is np.ndarray and value.nbytes >= LARGE)):
        packer = Packer()
        if unstorable := packer.add(value):
            raise Unstorable(f"An item of {name}", unstorable[0])
        packer.end_piece(name)
        return {TAG: "packed", "pieces": packer.pieces, "sharded": packer.sharded}
    if isinstance(value, Tensor) or kind in PLAIN or _is_allowed_by_user(kind):
        return value
    if kind in (list, tuple):
        return kind(encode(item, f"{name}.{index}", packs) for index, item in enumerate(value))
    if kind in (dict, OrderedDict, Counter) and all(type(key) in (str, int) for key in value):
        return _with_values(value, {key: encode(item, f"{name}.{key}", packs) for key, item in value.items()})
    if isinstance(value, np.number | np.bool_ | np.str_):
        return {TAG: "scalar", "dtype": value.dtype.str, "hex": value.tobytes().hex()}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        file = io.BytesIO()
        np.save(file, value)
        data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        return {TAG: "array", "npy": data}
    if kind in (dict, OrderedDict, Counter, defaultdict):
        pairs = [(encode(key, f"A key of {name}"), encode(item, f"{name}.{key}", packs)) for key, item in value.items()]
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        return {TAG: kind.__name__, "items": pairs, "factory": factory}
    if kind in (deque, set, frozenset):
        return {TAG: kind.__name__, "items": encode(list(value), name, packs), "maxlen": getattr(value, "maxlen", None)}
    class_name = f"{kind.__module__}:{kind.__qualname__}"
    if isinstance(value, enum.Enum) and _imported_class(class_name) is kind:
        return {TAG: "enum", "class": class_name, "name": value.name}
    if is_record_class(kind) and _imported_class(class_name) is kind:
        return {TAG: "record", "class": class_name, "fields": encode(fields_of(value), name, packs)}
    raise Unstorable(name, value)


def decode(value: Any, device: torch.device | None = None) -> Any:
    """Only a resume gives a `device`. Without one, packed objects are refused, since they may be of any class."""
    if type(value) in (list, tuple):
        return type(value)(decode(item, device) for item in value)
    if not isinstance(value, dict):
        return value
    kind = value.get(TAG)
    if kind is None:
        return _with_values(value, {key: decode(item, device) for key, item in value.items()})
    if kind == "packed":
        if device is None:
            raise Mistake("The file holds packed objects, where only weights were expected.")
        [(unpacked, problem)] = Unpacker(value["pieces"], value["sharded"], device).records()
        if problem:
            raise Mistake(f"The checkpoint's {comma_list(value['pieces'])} cannot be restored: {problem}.")
        return unpacked
    if kind == "scalar":
        return np.ndarray((), value["dtype"], bytes.fromhex(value["hex"]))[()]
    if kind == "array":
        return np.load(io.BytesIO(value["npy"].numpy()))
    if kind in ("enum", "record"):
        cls = _imported_class(value["class"])
        if isinstance(cls, enum.EnumMeta):
            return cls[value["name"]]
        if not is_record_class(cls):
            raise Mistake(f"The checkpoint holds a {value['class']}, but the code has no such class now.")
        return _make_record(cls, decode(value["fields"], device))
    items = decode(value["items"], device)
    if kind == "deque":
        return deque(items, value["maxlen"])
    if kind == "defaultdict":
        return defaultdict(FACTORIES.get(value["factory"]), items)
    if kind in ("set", "frozenset"):
        return set(items) if kind == "set" else frozenset(items)
    return {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}[kind](dict(items))


def is_record_class(cls: Any) -> bool:
    """Whether it is a named tuple, a dataclass or a namespace: nothing but named fields."""
    if not isinstance(cls, type):
        return False
    return dataclasses.is_dataclass(cls) or cls is SimpleNamespace or (issubclass(cls, tuple) and hasattr(cls, "_make"))


def fields_of(record: Any) -> dict[str, Any]:
    return record._asdict() if isinstance(record, tuple) else objects.attributes_of(record)  # type: ignore[attr-defined]


def _make_record(cls: Any, fields: dict[str, Any]) -> Any:
    """Its constructor is not called, since that could compute the fields anew."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    record = objects.base_of(cls).__new__(cls)
    objects.change_attributes(record, fields)
    return record


def _with_values(mapping: dict[Any, Any], values: dict[Any, Any]) -> dict[Any, Any]:
    clone = copy.copy(mapping)  # This keeps the `_metadata` of a module's state dict.
    for key, value in values.items():
        clone[key] = value
    return clone


def _imported_class(name: str) -> Any:
    module, _, qualified_name = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _is_allowed_by_user(cls: type) -> bool:
    """Whether `torch.serialization.add_safe_globals` has been told of the class."""
    return cls not in (dict, OrderedDict, list, tuple) and cls in torch.serialization.get_safe_globals()
