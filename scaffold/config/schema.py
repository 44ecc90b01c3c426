"""Every key of the library: its type, its default, and what a resume does when it differs."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

from scaffold.base.formats import fill_missing, unflatten
from scaffold.base.patterns import matches_any


@dataclass(frozen=True)
class Type:
    """It reads a value as people write it: "3" and 3.0 are 3, and MAX is max."""

    description: str  # the end of the sentence "steps must be …"
    parse: Callable[[Any], Any]  # gives the plain form, or raises ValueError
    counts_steps: bool = False  # If so, it may be written in epochs or percent, which `resolve.py` converts.


def integer(least: int | None = None, most: int | None = None) -> Type:
    def parse(value: Any) -> int:
        parsed = _number(value)
        is_too_large = most is not None and parsed > most
        if parsed % 1 != 0 or is_too_large or (least is not None and parsed < least):
            raise ValueError(value)
        return int(parsed)

    bounds = {", at least": least, " and at most": most}
    text = "".join(f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None)
    return Type("a whole number" + text.replace("e+0", "e").replace("e+", "e"), parse)


def number(least: float | None = None, above: float | None = None, below: float | None = None) -> Type:
    """Any number or, if it has bounds, a finite one within them."""

    def parse(value: Any) -> float:
        parsed = _number(value)
        within = [
            least is None or least <= parsed < math.inf,
            above is None or above < parsed < math.inf,
            below is None or parsed < below,
        ]
        if not all(within):
            raise ValueError(value)
        return parsed

    bounds = {", at least": least, " above": above, " and below": below}
    text = "".join(f"{words} {bound}" for words, bound in bounds.items() if bound is not None)
    return Type("a number" + text, parse)


def choice(*options: Any) -> Type:
    by_word = {str(option).lower(): option for option in options}

    def parse(value: Any) -> Any:
        for word, option in by_word.items():
            if value == option or str(value).strip().lower() == word:
                return option
        raise ValueError(value)

    return Type(f"one of {', '.join(by_word)}", parse)


def list_of(item: Type, example: str) -> Type:
    return Type(f"a list such as {example}", lambda value: [item.parse(entry) for entry in _must_be(list, value)])


def dict_of(item: Type, example: str) -> Type:
    def parse(value: Any) -> dict[str, Any]:
        return {name: item.parse(entry) for name, entry in _must_be(dict, value).items()}

    return Type(f"like {example}", parse)


def or_null(inner: Type) -> Type:
    def parse(value: Any) -> Any:
        is_null = str(value).lower() in ("none", "null")  # YAML reads Python's spelling as text.
        return None if is_null else inner.parse(value)

    return Type(f"null or {inner.description}", parse)


def steps(inner: Type) -> Type:
    return Type(
        f"{inner.description}; or epochs, such as 2ep, or a share of the run, such as 10%",
        inner.parse,
        counts_steps=True,
    )


def _must_be(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(value)
    return value


def _stages(value: Any) -> list[dict[str, int]]:
    stages = []
    for stage in _must_be(list, value):
        if _must_be(dict, stage).keys() != {"from_step", "size"}:
            raise ValueError(value)
        stages.append({"from_step": COUNT.parse(stage["from_step"]), "size": SAMPLES.parse(stage["size"])})
    return stages


def _device(value: Any) -> str:
    text = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", text):
        raise ValueError(value)
    return text


def _folder_name(value: Any) -> Any:
    """A name or a path, which may look like a number. `launch/` checks where it leads."""
    if isinstance(value, dict | list):
        raise ValueError(value)
    return value


def _number(value: Any) -> Any:
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"\s*[-+]?\d+\s*", value) else float(value)
    if type(value) not in (int, float):  # not `isinstance`, for which true is a number
        raise ValueError(value)
    return value


class OnResume(Enum):
    LAUNCH_ONLY = "It belongs to one launch, and is stored as null."
    FREE = "Any launch may change it."
    WITH_RESUME = "It changes the weights, so it takes effect only with resume=FOLDER."
    UNLESS_SCHEDULER = "As WITH_RESUME, but refused under a torch scheduler, whose saved state would override it."
    FIXED = "The launch is refused."


LAUNCH_ONLY, FREE, WITH_RESUME, UNLESS_SCHEDULER, FIXED = OnResume


@dataclass(frozen=True)
class Key:
    type: Type
    default: Any
    on_resume: OnResume


FLAG = Type("true or false", choice(True, False).parse)
TEXT = Type("text", partial(_must_be, str))
FOLDER = Type("null or the name of a folder", _folder_name)
COUNT = integer(least=1)
SAMPLES = integer(least=1, most=10**7)
MOST_PER_MACHINE = 1024  # threads, workers or processes
STEPS = steps(or_null(integer(least=1, most=10**12)))
STAGES = Type("a list such as [{from_step:101,size:512}]", _stages, counts_steps=True)
POSITIVE = number(above=0)
NOT_NEGATIVE = number(least=0)
NAMES = list_of(TEXT, example="[head]")

KEYS = {
    "name": Key(FOLDER, None, FREE),
    "resume": Key(FOLDER, None, LAUNCH_ONLY),
    "branch_from": Key(FOLDER, None, FIXED),
    "mirror": Key(or_null(Type("a URL or a path", TEXT.parse)), None, FREE),
    "stop_at": Key(STEPS, None, LAUNCH_ONLY),
    "max_minutes": Key(or_null(POSITIVE), None, LAUNCH_ONLY),
    "stop_on_failure": Key(FLAG, False, FREE),
    "average_over": Key(list_of(TEXT, example="[data.fold]"), [], FREE),
    "seed": Key(or_null(integer()), 0, FIXED),
    "determinism": Key(choice("fast", "repeatable", "exact"), "repeatable", WITH_RESUME),
    "steps": Key(
        Type(
            "null or a whole number, at least 0 and at most 1e12; or epochs, such as 2ep",
            or_null(integer(0, 10**12)).parse,
            True,
        ),
        None,
        WITH_RESUME,
    ),
    "epochs": Key(or_null(number(above=0, below=10**12)), 30, WITH_RESUME),
    "batch.size": Key(SAMPLES, 60, WITH_RESUME),
    "batch.micro": Key(or_null(SAMPLES), None, WITH_RESUME),
    "batch.eval": Key(or_null(SAMPLES), None, WITH_RESUME),
    "batch.workers": Key(integer(least=0, most=MOST_PER_MACHINE), 0, FREE),
    "batch.stages": Key(STAGES, [], WITH_RESUME),
    "batch.per_step": Key(SAMPLES, 1, FIXED),
    "every.log": Key(STEPS, 10, FREE),
    "every.eval": Key(STEPS, 100, FREE),
    "every.save": Key(STEPS, 200, FREE),
    "evaluate_first": Key(FLAG, False, FREE),
    "checkpoint.keep": Key(COUNT, 3, FREE),
    "checkpoint.keep_every": Key(STEPS, None, FREE),
    "checkpoint.minutes": Key(or_null(POSITIVE), 30, FREE),
    "checkpoint.frozen": Key(choice("always", "once"), "always", FREE),
    "monitor.metric": Key(or_null(TEXT), "val/loss", FIXED),
    "monitor.mode": Key(choice("min", "max"), "min", FIXED),
    "monitor.patience": Key(or_null(COUNT), None, WITH_RESUME),
    "clip_norm": Key(or_null(POSITIVE), None, WITH_RESUME),
    "skip_steps": Key(steps(list_of(COUNT, example="[120,121]")), [], WITH_RESUME),
    "on_nonfinite": Key(choice("fail", "skip"), "fail", WITH_RESUME),
    "decay_biases_and_norms": Key(FLAG, True, FIXED),
    "ema": Key(or_null(number(above=0, below=1)), None, FIXED),
    "ema_warmup": Key(FLAG, False, FIXED),
    "init_from": Key(or_null(TEXT), None, FIXED),
    "init_skip": Key(NAMES, [], FIXED),
    "freeze": Key(NAMES, [], FIXED),
    "freeze_until": Key(steps(or_null(integer(least=0))), None, WITH_RESUME),
    "lr_factors": Key(dict_of(NOT_NEGATIVE, example="{head:10}"), {}, FIXED),
    "device": Key(Type("auto, cpu, cuda, cuda:N or mps", _device), "auto", WITH_RESUME),
    "precision": Key(choice("fp32", "bf16", "fp16"), "fp32", FIXED),
    "tf32": Key(FLAG, False, WITH_RESUME),
    "compile": Key(choice(False, True, "dynamic"), False, WITH_RESUME),
    "threads": Key(or_null(integer(least=1, most=MOST_PER_MACHINE)), None, WITH_RESUME),
    "diagnose.overfit": Key(FLAG, False, FIXED),
    "diagnose.eval_batches": Key(or_null(COUNT), None, WITH_RESUME),
    "diagnose.anomaly": Key(FLAG, False, FREE),
    "diagnose.profile": Key(FLAG, False, FREE),
    # These have their commented lines in conf/distributed/ddp.yaml.
    "distributed.strategy": Key(choice("ddp", "fsdp"), "ddp", FREE),
    "distributed.nproc": Key(integer(least=1, most=MOST_PER_MACHINE), 1, FREE),
    "distributed.timeout": Key(number(above=0, below=10**9), 1800, FREE),
    "distributed.unused_parameters": Key(FLAG, False, FREE),
    "distributed.sync_batchnorm": Key(FLAG, False, FIXED),
    "distributed.blocks": Key(NAMES, [], FREE),
    "distributed.activation_checkpointing": Key(FLAG, False, FREE),
    "distributed.shard_size": Key(or_null(COUNT), None, FREE),
    "distributed.meta_init": Key(FLAG, False, FREE),
}

# The keys in these sections are the arguments of a `_target_`, whose signature says which there are.
BUILT = ("task", "model", "data", "optimizer", "schedule", "writers")
WITH_TARGET = ("task", "model", "optimizer", "schedule")  # `data` may be a dict of splits, and `writers` is a dict.

# What the library knows of some such arguments, for the targets that take them.
ARGUMENT_TYPES: dict[str, Type] = {
    "optimizer.lr": NOT_NEGATIVE,
    "optimizer.weight_decay": NOT_NEGATIVE,
    "schedule.warmup": steps(integer(least=0)),
    "schedule.decay": steps(NOT_NEGATIVE),
    "schedule.every": steps(COUNT),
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


def affects_training(name: str) -> bool:
    return on_resume(name) not in (FREE, LAUNCH_ONLY) and not matches_any(name, EVALUATION_KEYS)


def affects_metrics(name: str) -> bool:
    """Whether scores from before a change of this dotted key may not be comparable with those after it."""
    return on_resume(name) not in (FREE, LAUNCH_ONLY) and name != "branch_from"


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    return fill_missing(config, DEFAULTS)
