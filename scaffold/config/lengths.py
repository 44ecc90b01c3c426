"""Decides which values of a config are lengths: numbers of steps written in epochs (`3ep`) or in percent (`10%`).

`3ep` is a length in the library's keys that count steps, in `schedule.*`, and in the arguments of a `_target_` that
are annotated `int` or `float`. It is text in the library's other keys, under `data` and `writers`, and in arguments
annotated `str`. Pretrained weights often have such names.

A key that the user has added to the config has no annotation, so the keys that refer to it decide. If nothing
declares what a value is, `check_lengths_are_declared` raises an error, since a wrong guess could change the result.

`10%` is a length only in the library's own keys, including `schedule.warmup`, `schedule.decay` and `schedule.every`.
`10steps` is a length wherever `3ep` is declared to be one, and is text anywhere else.
"""

import inspect
import re
from collections.abc import Iterator
from enum import Enum, auto
from fractions import Fraction
from inspect import Parameter
from typing import Any, NamedTuple

from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf

from scaffold.base.patterns import is_within
from scaffold.config.references import KeyPath, dotted, referenced_paths, value_at
from scaffold.config.schema import ARGUMENT_TYPES, KEYS
from scaffold.errors import Mistake

EPOCHS = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*ep\s*", re.IGNORECASE)
PERCENT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*")
STEPS = re.compile(r"\s*(\d+)\s*steps?\s*", re.IGNORECASE)
DICT_KEY_TYPE = re.compile(r"(?:[Dd]ict|Mapping)\[\w+,")  # in an annotation, where only the values' type matters
# An epoch's length is not known until the data is built, and neither writers nor Hydra's own keys count steps.
TEXT_SECTIONS = ("data", "writers", "hydra")


class StringValue(NamedTuple):
    """A string in a config, with its interpolations unresolved."""

    path: KeyPath
    text: str

    @property
    def key(self) -> str:
        return dotted(self.path)


class Meaning(Enum):
    """What a key's declaration says about a value such as `3ep`."""

    STEPS = auto()
    TEXT = auto()
    UNANNOTATED = auto()  # an argument of a `_target_` whose signature says neither
    OWN_KEY = auto()  # a key that the user has added, and that is not an argument


def parse_epochs(text: str) -> Fraction | None:
    """Return the number of epochs in a text such as `1.5ep`, or None if the text has another form."""
    match = EPOCHS.fullmatch(text)
    if match is None:
        return None
    return Fraction(match[1])


def parse_percent(text: str) -> Fraction | None:
    """Return the fraction of the run that a text such as `10%` means, or None if the text has another form."""
    match = PERCENT.fullmatch(text)
    if match is None:
        return None
    return Fraction(match[1]) / 100


def parse_steps(text: str) -> int | None:
    """Return the number in a text such as `10steps`, or None if the text has another form."""
    match = STEPS.fullmatch(text)
    if match is None:
        return None
    return int(match[1])


def find_lengths(config: DictConfig) -> list[StringValue]:
    """Return the values that must be converted to steps.

    Undeclared values are included. A launch rejects those, so only stored runs of earlier releases have any, and
    those releases converted them. `load_model` therefore builds the model that such a run trained.
    """
    strings = _strings_of(config)
    lengths = []
    for value in strings:
        if EPOCHS.fullmatch(value.text):
            meanings = _meanings_in_use(config, value, strings)
            is_length = _overall_meaning(meanings) is not Meaning.TEXT
        elif STEPS.fullmatch(value.text):
            is_length = _overall_meaning(_meanings_in_use(config, value, strings)) is Meaning.STEPS
        else:
            is_length = PERCENT.fullmatch(value.text) is not None and _accepts_percent(config, value)
        if is_length:
            lengths.append(value)
    return lengths


def check_lengths_are_declared(config: DictConfig) -> None:
    """Raise a Mistake if a value looks like `3ep`, and nothing declares whether it is a number of steps or text."""
    strings = _strings_of(config)
    for value in strings:
        if not EPOCHS.fullmatch(value.text):
            continue
        meanings = _meanings_in_use(config, value, strings)
        meaning = _overall_meaning(meanings)
        problem = f"{value.key}={value.text} could be a length in epochs or text."
        if meaning is Meaning.UNANNOTATED:
            unannotated = [path for path in meanings if meanings[path] is Meaning.UNANNOTATED]
            raise Mistake(f"{problem} {_advice_to_annotate(config, unannotated[0])}")
        if meaning is Meaning.OWN_KEY:
            name = value.key.replace(".", "_")
            raise Mistake(
                f"{problem} To convert it to steps, add `{name}: ${{{value.key}}}` under `every:` in conf/config.yaml. "
                "If it is text, pass it to an argument that is annotated as str, or spell it differently."
            )


def _advice_to_annotate(config: DictConfig, path: KeyPath) -> str:
    argument = _enclosing_argument(config, path)
    assert argument is not None
    target = value_at(config, argument[:-1])["_target_"]
    if argument[-1] == "_args_":
        return f"Pass it to {target} by name, as an argument that is annotated as int or str."
    return f"Annotate the argument `{argument[-1]}` of {target} as int or str."


def _strings_of(config: DictConfig) -> list[StringValue]:
    tree = OmegaConf.to_container(config, resolve=False)
    return list(_strings_under(tree, ()))


def _strings_under(node: Any, path: KeyPath) -> Iterator[StringValue]:
    if isinstance(node, str):
        yield StringValue(path, node)
    elif isinstance(node, dict):
        for name, item in node.items():
            yield from _strings_under(item, (*path, name))
    elif isinstance(node, list):
        for index, item in enumerate(node):
            yield from _strings_under(item, (*path, index))


def _accepts_percent(config: DictConfig, value: StringValue) -> bool:
    """Return whether `10%` is a fraction of the run at this key. In the user's own keys it may mean anything."""
    if value.key == "steps":
        return False
    is_library_key = value.key in ARGUMENT_TYPES and ARGUMENT_TYPES[value.key].counts_steps
    if is_library_key or _library_meaning(value.path) is not None:
        return _declared_meaning(config, value.path) is Meaning.STEPS
    return False


def _overall_meaning(meanings: dict[KeyPath, Meaning]) -> Meaning:
    """Combine the meanings that `_meanings_in_use` found for one value."""
    for meaning in (Meaning.STEPS, Meaning.UNANNOTATED, Meaning.TEXT):
        if meaning in meanings.values():
            return meaning
    return Meaning.OWN_KEY


def _meanings_in_use(config: DictConfig, value: StringValue, strings: list[StringValue]) -> dict[KeyPath, Meaning]:
    """Return the declared meaning of the value's key and, if that leaves it open, of the keys that refer to it."""
    meanings = {value.path: _declared_meaning(config, value.path)}
    pending = [value.path]
    while pending:
        path = pending.pop()
        if meanings[path] in (Meaning.STEPS, Meaning.TEXT):
            continue
        for reader in strings:
            if reader.path in meanings or not _refers_to(reader, path):
                continue
            meaning = _declared_meaning(config, reader.path)
            # A run's name or a tracker's label may show any key, so it says nothing about that key's type.
            is_label = meaning is Meaning.TEXT and (reader.key in KEYS or reader.path[0] == "writers")
            if not is_label:
                meanings[reader.path] = meaning
                pending.append(reader.path)
    return meanings


def _refers_to(reader: StringValue, path: KeyPath) -> bool:
    """Return whether a string has an interpolation of the key at `path`, or of a section that contains it."""
    referenced = referenced_paths(reader.text, reader.path)
    return is_within(dotted(path), map(dotted, referenced))


def _declared_meaning(config: DictConfig, path: KeyPath) -> Meaning:
    """Return what the library, or the signature of the enclosing `_target_`, says about the key at `path`."""
    meaning = _library_meaning(path)
    if meaning is not None:
        return meaning
    meaning = Meaning.OWN_KEY
    argument = _enclosing_argument(config, path)
    if argument is not None:
        meaning = _argument_meaning(config, argument)
    if path[0] == "schedule" and meaning is not Meaning.TEXT:
        return Meaning.STEPS
    return meaning


def _library_meaning(path: KeyPath) -> Meaning | None:
    """Return the meaning that the library gives to the key at `path`, or None if it is not the library's key."""
    if path[0] in TEXT_SECTIONS:
        return Meaning.TEXT
    if path[0] == "every":  # This includes the periods that the user adds.
        return Meaning.STEPS
    if path[:2] == ("batch", "stages") and path[-1] == "size":
        return Meaning.TEXT
    for end in range(1, len(path) + 1):
        key = KEYS.get(dotted(path[:end]))
        if key is not None:
            return Meaning.STEPS if key.type.counts_steps else Meaning.TEXT
    return None


def _enclosing_argument(config: DictConfig, path: KeyPath) -> KeyPath | None:
    """Return the path of the innermost argument of a `_target_` that is, or contains, the key at `path`."""
    for end in range(len(path), 1, -1):
        section = value_at(config, path[: end - 1])
        if isinstance(section, DictConfig) and "_target_" in section.keys():  # noqa: SIM118  # `in` would resolve it.
            return path[:end]
    return None


def _argument_meaning(config: DictConfig, argument: KeyPath) -> Meaning:
    """Return what an argument's annotation says or, if it has none, the type of its default."""
    section = value_at(config, argument[:-1])
    try:
        target = get_object(section["_target_"])
        parameter = inspect.signature(target).parameters[argument[-1]]
    except (ImportError, KeyError, TypeError, ValueError):  # `check_targets` reports a wrong target or argument.
        return Meaning.UNANNOTATED
    annotation = parameter.annotation
    if annotation is Parameter.empty:
        annotation = type(parameter.default)
    # An annotation may be a string that cannot be evaluated, so go by the names in it. This also covers `list[int]`.
    annotation = DICT_KEY_TYPE.sub("", str(annotation))
    type_names = set(re.findall(r"\w+", annotation))
    if type_names & {"int", "float"}:
        return Meaning.STEPS
    if type_names & {"str", "Literal", "Path"} and "Any" not in type_names:
        return Meaning.TEXT
    return Meaning.UNANNOTATED
