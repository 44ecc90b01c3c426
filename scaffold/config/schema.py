"""The types of config values. Each reads a value as people write it: "3" and 3.0 are 3, and MAX is max."""

import math
import re
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

from scaffold.formats import fill_missing, unflatten
from scaffold.patterns import matches_any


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


class OnResume(Enum):
    """What happens when a later launch of a run has another value for a key."""

    LAUNCH_ONLY = "It belongs to one launch, and is stored as null."
    FREE = "Any launch may change it."
    WITH_RESUME = "It changes the weights, so it takes effect only with resume=FOLDER."
    UNLESS_SCHEDULER = "As WITH_RESUME, but refused under a torch scheduler, whose saved state would override it."
    FIXED = "The launch is refused."


LAUNCH_ONLY, FREE, WITH_RESUME, UNLESS_SCHEDULER, FIXED = OnResume


@dataclass(frozen=True)
class Key:
    """One entry of the schema."""

    type: Type
    default: Any
    on_resume: OnResume


COUNT = Integer(least=1)
SAMPLES = Integer(least=1, most=10**7)
MOST_PER_MACHINE = 1024  # threads, workers or processes
STEPS = Steps(OrNull(Integer(least=1, most=10**12)))
POSITIVE = Number(above=0)
NOT_NEGATIVE = Number(least=0)
NAMES = ListOf(Text(), example="[head]")

KEYS = {
    "name": Key(FolderName(), None, FREE),
    "resume": Key(FolderName(), None, LAUNCH_ONLY),
    "branch_from": Key(FolderName(), None, FIXED),
    "stop_at": Key(STEPS, None, LAUNCH_ONLY),
    "max_minutes": Key(OrNull(POSITIVE), None, LAUNCH_ONLY),
    "stop_on_failure": Key(Flag(), False, FREE),
    "average_over": Key(ListOf(Text(), example="[data.fold]"), [], FREE),
    "seed": Key(OrNull(Integer()), 0, FIXED),
    "determinism": Key(Choice("fast", "repeatable", "exact"), "repeatable", WITH_RESUME),
    "steps": Key(STEPS, None, WITH_RESUME),
    "epochs": Key(OrNull(Number(above=0, below=10**12)), 30, WITH_RESUME),
    "batch.size": Key(SAMPLES, 60, FIXED),
    "batch.micro": Key(OrNull(SAMPLES), None, WITH_RESUME),
    "batch.eval": Key(OrNull(SAMPLES), None, WITH_RESUME),
    "batch.workers": Key(Integer(least=0, most=MOST_PER_MACHINE), 0, FREE),
    "every.log": Key(STEPS, 10, FREE),
    "every.eval": Key(STEPS, 100, FREE),
    "every.save": Key(STEPS, 200, FREE),
    "checkpoint.keep": Key(COUNT, 3, FREE),
    "checkpoint.keep_every": Key(STEPS, None, FREE),
    "checkpoint.minutes": Key(OrNull(POSITIVE), 30, FREE),
    "checkpoint.frozen": Key(Choice("always", "once"), "always", FREE),
    "monitor.metric": Key(OrNull(Text()), "val/loss", FIXED),
    "monitor.mode": Key(Choice("min", "max"), "min", FIXED),
    "monitor.patience": Key(OrNull(COUNT), None, WITH_RESUME),
    "clip_norm": Key(OrNull(POSITIVE), None, WITH_RESUME),
    "skip_steps": Key(Steps(ListOf(COUNT, example="[120,121]")), [], WITH_RESUME),
    "on_nonfinite": Key(Choice("fail", "skip"), "fail", WITH_RESUME),
    "decay_biases_and_norms": Key(Flag(), True, FIXED),
    "ema": Key(OrNull(Number(above=0, below=1)), None, FIXED),
    "init_from": Key(OrNull(Text()), None, FIXED),
    "init_skip": Key(NAMES, [], FIXED),
    "freeze": Key(NAMES, [], FIXED),
    "freeze_until": Key(Steps(OrNull(Integer(least=0))), None, WITH_RESUME),
    "lr_factors": Key(DictOf(NOT_NEGATIVE, example="{head:10}"), {}, FIXED),
    "device": Key(Pattern(r"auto|cpu|mps|cuda(:\d+)?", "auto, cpu, cuda, cuda:N or mps"), "auto", WITH_RESUME),
    "precision": Key(Choice("fp32", "bf16", "fp16"), "fp32", FIXED),
    "tf32": Key(Flag(), False, WITH_RESUME),
    "compile": Key(Choice(False, True, "dynamic"), False, WITH_RESUME),
    "threads": Key(OrNull(Integer(least=1, most=MOST_PER_MACHINE)), None, WITH_RESUME),
    "diagnose.overfit": Key(Flag(), False, FIXED),
    "diagnose.eval_batches": Key(OrNull(COUNT), None, WITH_RESUME),
    "diagnose.anomaly": Key(Flag(), False, FREE),
    "diagnose.profile": Key(Flag(), False, FREE),
    # These have their commented lines in conf/distributed/ddp.yaml.
    "distributed.strategy": Key(Choice("ddp", "fsdp"), "ddp", FREE),
    "distributed.nproc": Key(Integer(least=1, most=MOST_PER_MACHINE), 1, FREE),
    "distributed.timeout": Key(Number(above=0, below=10**9), 1800, FREE),
    "distributed.unused_parameters": Key(Flag(), False, FREE),
    "distributed.sync_batchnorm": Key(Flag(), False, FIXED),
    "distributed.blocks": Key(NAMES, [], FREE),
    "distributed.activation_checkpointing": Key(Flag(), False, FREE),
    "distributed.shard_size": Key(OrNull(COUNT), None, FREE),
    "distributed.meta_init": Key(Flag(), False, FREE),
}

# The keys in these sections are the arguments of a `_target_`, whose signature says which there are.
BUILT = ("task", "model", "data", "optimizer", "schedule", "writers")
WITH_TARGET = ("task", "model", "optimizer", "schedule")  # `data` may be a dict of splits, and `writers` is a dict.

# What the library knows of some such arguments, for the targets that take them.
ARGUMENT_TYPES: dict[str, Type] = {
    "optimizer.lr": NOT_NEGATIVE,
    "optimizer.weight_decay": NOT_NEGATIVE,
    "schedule.warmup": Steps(Integer(least=0)),
    "schedule.decay": Steps(NOT_NEGATIVE),
    "schedule.every": Steps(COUNT),
    "schedule.floor": NOT_NEGATIVE,
}

# The resume policy of what is not in `KEYS`: arguments, and keys that a user adds to a section. The rest is FIXED.
SECTION_POLICIES = {
    "every": FREE,
    "checkpoint": FREE,
    "distributed": FREE,
    "writers": FREE,
    "data": WITH_RESUME,
    "schedule": UNLESS_SCHEDULER,
    "optimizer.lr": UNLESS_SCHEDULER,
    "optimizer.weight_decay": UNLESS_SCHEDULER,
    "optimizer.betas": UNLESS_SCHEDULER,
    "optimizer.eps": UNLESS_SCHEDULER,
}

# A branch may change what a resume may, even under a scheduler, and these keys too.
FREE_IN_A_BRANCH = ("branch_from", "monitor")
# These are not FREE, but alter no step.
EVALUATION_KEYS = ("batch.eval", "diagnose.eval_batches", "monitor", "branch_from")

DEFAULTS = unflatten({name: key.default for name, key in KEYS.items()})


def on_resume(name: str) -> OnResume:
    """The policy of a dotted key: its own, or that of the nearest section above it."""
    while name:
        if name in KEYS:
            return KEYS[name].on_resume
        if name in SECTION_POLICIES:
            return SECTION_POLICIES[name]
        name = name.rpartition(".")[0]
    return FIXED


def alters_steps(name: str) -> bool:
    """Whether a step may come out differently when this dotted key changes."""
    return on_resume(name) not in (FREE, LAUNCH_ONLY) and not matches_any(name, EVALUATION_KEYS)


def alters_scores(name: str) -> bool:
    """Whether scores from before a change of this dotted key may not be comparable with those after it."""
    return on_resume(name) not in (FREE, LAUNCH_ONLY) and name != "branch_from"


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of `config` in which each library key that it lacked has its default."""
    return fill_missing(config, DEFAULTS)
