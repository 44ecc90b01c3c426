"""Errors whose message says it all, so they are shown without a traceback."""

import difflib
from collections.abc import Iterable


class Mistake(ValueError):
    """Something wrong in what was asked for: a key, a value, a file."""


class Failure(RuntimeError):
    """A run cannot go on, for a known reason."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def comma_list(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def missing_extra(what: str, extra: str) -> str:
    return f'{what} needs an extra; install it with: pip install ".[{extra}]"'


def one_line(error: object) -> str:
    return " ".join(str(error).split())


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
