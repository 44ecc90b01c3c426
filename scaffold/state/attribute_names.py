"""Notices that the user has renamed an attribute or a field whose value a checkpoint holds.

Restoring would put the value under its old name, and the code would go on from the constructor's value under the new
one. So a checkpoint has the names that each of the user's classes had. Adding a name, or removing one, is harmless.
"""

import dis
from collections.abc import Collection, Iterable
from types import FunctionType

from scaffold.base.ownership import is_user_code
from scaffold.errors import comma_list
from scaffold.state.objects import code_objects_in, once_per_class


@once_per_class
def declared_names(cls: type) -> tuple[str, ...]:
    """Return a named tuple's fields in order, or else the attributes that the user's methods and annotations give."""
    if is_named_tuple(cls):
        return tuple(cls._fields)  # type: ignore[attr-defined]
    names: set[str] = set()
    for base in cls.__mro__:
        if not is_user_code(base.__module__):
            continue
        names.update(getattr(base, "__dataclass_fields__", ()))
        for member in vars(base).values():
            if isinstance(member, FunctionType):
                names.update(_assigned_attributes(member))
    return tuple(sorted(names))


def is_named_tuple(cls: type) -> bool:
    """Return whether a class was made by `namedtuple` or `NamedTuple`."""
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def describe_renaming(saved: Collection[str], before: Iterable[str], now: Iterable[str]) -> str | None:
    """Say which of the `saved` names are gone, if others have come in their place."""
    before, now = set(before), set(now)
    gone = sorted((before - now).intersection(saved))
    new = sorted(now - before)
    if not gone or not new:
        return None
    return f"the code had {comma_list(gone)}, and has {comma_list(new)} instead"


def _assigned_attributes(function: FunctionType) -> Iterable[str]:
    for code in code_objects_in(function.__code__):
        for instruction in dis.get_instructions(code):
            if instruction.opname == "STORE_ATTR":
                yield instruction.argval
