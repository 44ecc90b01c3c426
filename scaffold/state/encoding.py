"""Converts the values that `torch.load(weights_only=True)` rejects into dicts that it accepts, and back.

Such a dict names its type under the key `TAG`. Decoding weights imports nothing, and calls none of the user's code.
"""

import copy
import dataclasses
import enum
import io
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scaffold.errors import Failure, Mistake, comma_list, type_name
from scaffold.nested.wrappers import is_wrapper
from scaffold.state import objects
from scaffold.state.packing import LARGE_BYTES, Packer
from scaffold.state.renames import current_name
from scaffold.state.unpacking import Unpacker
from scaffold.state.wrapper_parts import build_wrapper, split_wrapper

TAG = "__scaffold__"
SAFE_TYPES = (type(None), bool, int, float, complex, str, bytes, bytearray, torch.Size, torch.dtype, torch.device)
MAX_UNPACKED_ITEMS = 1000
DICT_TYPES = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
DEFAULT_FACTORIES = {"int": int, "float": float, "list": list, "dict": dict, "set": set}  # for a defaultdict


class Unstorable(Failure):
    """Raised for a value that no checkpoint can hold."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(
            f"{name} is a {type_name(value)}, which a checkpoint cannot hold; "
            "keep its state in tensors, arrays, numbers, strings and containers of them."
        )


class _Options(NamedTuple):
    pack_large: bool = False
    # With this, an instance of a class from `add_safe_globals` is kept as it is, even if it could be encoded.
    prefers_safe_globals: bool = True


def encode(value: Any, name: str, pack_large: bool = False) -> Any:
    """Return the value in a form that loads safely, without copying tensors. `name` is used in error messages.

    With `pack_large`, long containers and large arrays go through `packing.py`. That is faster, but only a resume can
    read the result.
    """
    return _encode(value, name, _Options(pack_large))


def decode(value: Any, device: torch.device | None = None) -> Any:
    """Undo `encode`.

    Only a resume passes `device`. Without `device`, a packed object raises a Mistake, because it may be of any class.
    """
    if type(value) in (list, tuple):
        return type(value)(decode(item, device) for item in value)
    if not isinstance(value, dict):
        return value
    tag = value.get(TAG)
    if tag is None:
        return _with_values(value, {key: decode(item, device) for key, item in value.items()})
    if tag == "packed":
        return _decode_packed(value, device)
    if tag == "scalar":
        return np.ndarray((), value["dtype"], bytes.fromhex(value["hex"]))[()]
    if tag == "array":
        return np.load(io.BytesIO(value["npy"].numpy()))
    if tag == "wrapper":
        return _decode_wrapper(value, device)
    if tag in ("enum", "record"):
        return _decode_instance(value, device)

    items = decode(value["items"], device)
    if tag == "deque":
        return deque(items, value["maxlen"])
    if tag == "set":
        return set(items)
    if tag == "frozenset":
        return frozenset(items)
    if tag == "defaultdict":
        return defaultdict(DEFAULT_FACTORIES.get(value["factory"]), items)
    return DICT_TYPES[tag](dict(items))


def is_encoded_wrapper(value: Any) -> bool:
    """Return whether a value is what `encode` returns for a wrapper tensor."""
    return isinstance(value, dict) and value.get(TAG) == "wrapper"


def is_record_class(cls: Any) -> bool:
    """Return whether a class only has named fields: it is a named tuple, a dataclass or a namespace."""
    if not isinstance(cls, type):
        return False
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_make")
    return is_named_tuple or dataclasses.is_dataclass(cls) or cls is SimpleNamespace


def fields_of(record: Any) -> dict[str, Any]:
    """Return the fields of a named tuple, a dataclass or a namespace, by name."""
    if isinstance(record, tuple):
        return record._asdict()  # type: ignore[attr-defined]
    return objects.attributes_of(record)


def _encode(value: Any, name: str, options: _Options) -> Any:
    cls = type(value)
    if options.pack_large and _is_large(value):
        return _encode_packed(value, name)
    if is_wrapper(value):
        return _encode_wrapper(value, name)
    if isinstance(value, Tensor) or cls in SAFE_TYPES:
        return value
    if options.prefers_safe_globals and _is_allowed_by_user(cls):
        return value
    if cls in (list, tuple):
        return cls(_encode(item, f"{name}.{index}", options) for index, item in enumerate(value))
    if cls in (dict, OrderedDict, Counter, defaultdict):
        return _encode_dict(value, name, options)
    if cls in (deque, set, frozenset):
        items = _encode(list(value), name, options)
        return {TAG: cls.__name__, "items": items, "maxlen": getattr(value, "maxlen", None)}
    if isinstance(value, np.number | np.bool_ | np.str_):
        return {TAG: "scalar", "dtype": value.dtype.str, "hex": value.tobytes().hex()}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        file = io.BytesIO()
        np.save(file, value)
        return {TAG: "array", "npy": torch.frombuffer(file.getbuffer(), dtype=torch.uint8)}

    class_name = _stored_name(cls)
    if isinstance(value, enum.Enum) and _imported_class(class_name) is cls:
        return {TAG: "enum", "class": class_name, "name": value.name}
    if is_record_class(cls) and _imported_class(class_name) is cls:
        return {TAG: "record", "class": class_name, "fields": _encode(fields_of(value), name, options)}
    if _is_allowed_by_user(cls):
        return value
    raise Unstorable(name, value)


def _is_large(value: Any) -> bool:
    if isinstance(value, list | tuple | dict | deque | set):
        return len(value) > MAX_UNPACKED_ITEMS
    return type(value) is np.ndarray and value.nbytes >= LARGE_BYTES


def _encode_packed(value: Any, name: str) -> dict[str, Any]:
    packer = Packer()
    unstorable = packer.add(value)
    if unstorable:
        raise Unstorable(f"An item of {name}", unstorable[0])
    packer.end_piece(name)
    return {TAG: "packed", "pieces": packer.pieces, "sharded": packer.sharded}


def _decode_packed(encoded: dict[str, Any], device: torch.device | None) -> Any:
    if device is None:
        raise Mistake("The file holds packed objects, where only weights were expected.")
    [unpacked] = Unpacker(encoded["pieces"], encoded["sharded"], device).records()
    if unpacked.problem:
        raise Mistake(f"The checkpoint's {comma_list(encoded['pieces'])} cannot be restored: {unpacked.problem}.")
    return unpacked.record


def _encode_wrapper(wrapper: Tensor, name: str) -> dict[str, Any]:
    cls = type(wrapper)
    if _imported_class(_stored_name(cls)) is not cls:
        raise Unstorable(name, wrapper)
    # A library adds its classes to the safe globals when it is imported, but the file must load without that library.
    parts = _encode(split_wrapper(wrapper), name, _Options(prefers_safe_globals=False))
    return {TAG: "wrapper", "class": _stored_name(cls), "parts": parts}


def _decode_wrapper(encoded: dict[str, Any], device: torch.device | None) -> Tensor:
    cls = _imported_class(encoded["class"])
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise Mistake(f"The checkpoint holds a {encoded['class']}, but the code has not imported such a tensor class.")
    return build_wrapper(cls, decode(encoded["parts"], device))


def _encode_dict(mapping: dict[Any, Any], name: str, options: _Options) -> dict[Any, Any]:
    cls = type(mapping)
    values = {key: _encode(item, f"{name}.{key}", options) for key, item in mapping.items()}
    has_simple_keys = all(type(key) in (str, int) for key in mapping)
    if has_simple_keys and cls is not defaultdict:
        return _with_values(mapping, values)
    pairs = [(encode(key, f"A key of {name}"), item) for key, item in values.items()]
    factory = getattr(mapping, "default_factory", None)
    return {TAG: cls.__name__, "items": pairs, "factory": getattr(factory, "__name__", None)}


def _decode_instance(encoded: dict[str, Any], device: torch.device | None) -> Any:
    """Rebuild an enum member or a record. A record's constructor is not called, since it might recompute fields."""
    cls = _imported_class(encoded["class"])
    if isinstance(cls, enum.EnumMeta):
        return cls[encoded["name"]]
    if not is_record_class(cls):
        raise Mistake(f"The checkpoint holds a {encoded['class']}, but the code has no such class now.")
    fields = decode(encoded["fields"], device)
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    record = objects.base_of(cls).__new__(cls)
    objects.change_attributes(record, fields)
    return record


def _with_values(mapping: dict[Any, Any], values: dict[Any, Any]) -> dict[Any, Any]:
    """Return a copy of a dict with other values. Copying keeps the `_metadata` of a module's state dict."""
    clone = copy.copy(mapping)
    for key, value in values.items():
        clone[key] = value
    return clone


def _stored_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _imported_class(stored_name: str) -> Any:
    """Return the class with a name such as `module:Outer.Inner`, or None. This imports nothing and runs no code."""
    module, _, qualified_name = stored_name.partition(":")
    module, qualified_name = current_name(module, qualified_name)
    found: Any = sys.modules.get(module)
    for word in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(word)
    return found


def _is_allowed_by_user(cls: type) -> bool:
    """Return whether the user has passed the class to `torch.serialization.add_safe_globals`."""
    return cls not in (dict, OrderedDict, list, tuple) and cls in torch.serialization.get_safe_globals()
