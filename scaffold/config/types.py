"""The types of config values. Each reads a value as people write it: "3" and 3.0 are 3, and MAX is max."""

import math
import re
from dataclasses import dataclass
from typing import Any, Protocol


class Type(Protocol):
    """`str(type)` says what a value must be, as the end of the sentence "steps must be …"."""

    def parse(self, value: Any) -> Any:
        """The value in its plain form. Raises ValueError if it is not of this type."""


@dataclass(frozen=True)
class Integer:
    """A whole number, which may be written as 1e4."""

    least: int | None = None
    most: int | None = None

    def __str__(self) -> str:
        bounds = {", at least": self.least, " and at most": self.most}
        text = "".join(f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None)
        return "a whole number" + text.replace("e+0", "e").replace("e+", "e")

    def parse(self, value: Any) -> int:
        """An int."""
        number = _number(value)
        is_too_large = self.most is not None and number > self.most
        if number % 1 != 0 or is_too_large or (self.least is not None and number < self.least):
            raise ValueError(value)
        return int(number)


@dataclass(frozen=True)
class Number:
    """Any number or, if it has bounds, a finite one within them."""

    least: float | None = None
    above: float | None = None
    below: float | None = None

    def __str__(self) -> str:
        bounds = {", at least": self.least, " above": self.above, " and below": self.below}
        return "a number" + "".join(f"{words} {bound}" for words, bound in bounds.items() if bound is not None)

    def parse(self, value: Any) -> float:
        """An int or a float."""
        number = _number(value)
        within = [
            self.least is None or self.least <= number < math.inf,
            self.above is None or self.above < number < math.inf,
            self.below is None or number < self.below,
        ]
        if not all(within):
            raise ValueError(value)
        return number


class Choice:
    """One of a few values, in any letter case."""

    def __init__(self, *options: Any) -> None:
        self.options = {str(option).lower(): option for option in options}

    def __str__(self) -> str:
        return f"one of {', '.join(self.options)}"

    def parse(self, value: Any) -> Any:
        """The option itself."""
        for word, option in self.options.items():
            if value == option or str(value).strip().lower() == word:
                return option
        raise ValueError(value)


class Flag(Choice):
    """True or false."""

    def __init__(self) -> None:
        super().__init__(True, False)

    def __str__(self) -> str:
        return "true or false"


class Text:
    """Any string."""

    def __str__(self) -> str:
        return "text"

    def parse(self, value: Any) -> str:
        """The string, unchanged."""
        if not isinstance(value, str):
            raise ValueError(value)
        return value


@dataclass(frozen=True)
class Pattern:
    """A string that a regular expression matches, in any letter case."""

    regex: str
    description: str

    def __str__(self) -> str:
        return self.description

    def parse(self, value: Any) -> str:
        """The string in lower case."""
        text = str(value).strip().lower()
        if not re.fullmatch(self.regex, text):
            raise ValueError(value)
        return text


class FolderName:
    """A name or a path, which may look like a number. `launch/` checks where it leads."""

    def __str__(self) -> str:
        return "null or the name of a folder"

    def parse(self, value: Any) -> Any:
        """The value, unchanged."""
        if isinstance(value, dict | list):
            raise ValueError(value)
        return value


@dataclass(frozen=True)
class ListOf:
    """A list whose items have one type."""

    item: Type
    example: str

    def __str__(self) -> str:
        return f"a list such as {self.example}"

    def parse(self, value: Any) -> list[Any]:
        """A list of the parsed items."""
        if not isinstance(value, list):
            raise ValueError(value)
        return [self.item.parse(item) for item in value]


@dataclass(frozen=True)
class DictOf:
    """A mapping from any names to values of one type."""

    item: Type
    example: str

    def __str__(self) -> str:
        return f"like {self.example}"

    def parse(self, value: Any) -> dict[str, Any]:
        """A dict of the parsed values."""
        if not isinstance(value, dict):
            raise ValueError(value)
        return {name: self.item.parse(item) for name, item in value.items()}


@dataclass(frozen=True)
class OrNull:
    """Another type, or null."""

    inner: Type

    def __str__(self) -> str:
        return f"null or {self.inner}"

    def parse(self, value: Any) -> Any:
        """None, also for Python's spelling of it, which YAML reads as text; otherwise the inner type's value."""
        return None if str(value).lower() in ("none", "null") else self.inner.parse(value)


@dataclass(frozen=True)
class Steps:
    """Another type, whose numbers count steps. So each may be written in epochs, which `lengths.py` converts."""

    inner: Type

    def __str__(self) -> str:
        return f"{self.inner}; or epochs, such as 2ep"

    def parse(self, value: Any) -> Any:
        """The inner type's value."""
        return self.inner.parse(value)


def _number(value: Any) -> Any:
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"\s*[-+]?\d+\s*", value) else float(value)
    if type(value) not in (int, float):  # not `isinstance`, for which true is a number
        raise ValueError(value)
    return value
