"""Patterns for dotted names: of parameters, and of config keys."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern such as `head` or `*.bias` fits `name`, or something above it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Whether any of the patterns `matches` the name."""
    return any(matches(name, pattern) for pattern in patterns)


def is_within(name: str, names: Iterable[str]) -> bool:
    """As `matches_any`, for names that are no patterns."""
    return any(f"{name}.".startswith(f"{outer}.") for outer in names)
