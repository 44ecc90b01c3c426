"""Define the errors that are shown without a traceback, and helpers for wording their messages."""

import difflib
from collections.abc import Iterable


class Mistake(ValueError):
    """The user's input is wrong, such as a config key, a value or a file. The message is shown without a traceback."""


class Failure(RuntimeError):
    """A run cannot continue, for a known reason. The message is shown without a traceback."""


class NotFinite(Failure):
    """A loss or a weight is NaN or infinite at `step`."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" with the known word closest to `word`, or "" if none is close."""
    matches = difflib.get_close_matches(word.lower(), list(known), n=1)
    if not matches:
        return ""
    return f" Did you mean {matches[0]}?"


def comma_list(names: Iterable[str], most: int = 8) -> str:
    """Join the names with commas. Show at most `most` of them, and count the rest, as in "a, b and 3 more"."""
    names = list(names)
    shown = ", ".join(names[:most])
    if len(names) > most:
        return f"{shown} and {len(names) - most} more"
    return shown


def missing_extra(what: str, extra: str) -> str:
    """Return a message that says how to install the optional dependencies that `what` needs."""
    return f'{what} needs an extra; install it with: pip install ".[{extra}]"'


def one_line(error: object) -> str:
    """Return the error's message on a single line."""
    return " ".join(str(error).split())


def type_name(value: object) -> str:
    """Return the full name of the value's class, such as `torch.Tensor` or `dict`."""
    cls = type(value)
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
