"""Matches dotted names, such as those of parameters and config keys, against patterns."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(name: str, pattern: str) -> bool:
    """Return whether a glob pattern matches `name` or a parent of it: `head` and `*.bias` both match `head.bias`."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Return whether any of the glob patterns matches `name` or a parent of it."""
    return any(matches(name, pattern) for pattern in patterns)


def is_within(name: str, names: Iterable[str]) -> bool:
    """Return whether `name` or a parent of it is among `names`, which are literal names and not patterns."""
    return any(f"{name}.".startswith(f"{outer}.") for outer in names)
