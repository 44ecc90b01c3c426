"""Lists every config key of the library, with its type, its default, and whether a resume may change it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

from scaffold.base.findings import FINDINGS
from scaffold.base.formats import fill_missing, unflatten
from scaffold.base.patterns import matches_any

AUTO = "auto"  # as `batch.micro`, until the launch has replaced it with a number


@dataclass(frozen=True)
class Type:
    """The type of a config value. Parsing is lenient: "3" and 3.0 both give 3, and MAX gives max."""

    description: str  # completes the error message "steps must be …"
    parse: Callable[[Any], Any]  # returns the converted value, or raises ValueError
    counts_steps: bool = False  # whether the value may also be a length such as 3ep or 10%; see `lengths.py`


def integer(least: int | None = None, most: int | None = None) -> Type:
    """Return the type of a whole number between two optional bounds, which are inclusive."""

    def parse(value: Any) -> int:
        parsed = _parse_number(value)
        is_too_small = least is not None and parsed < least
        is_too_large = most is not None and parsed > most
        if parsed % 1 != 0 or is_too_small or is_too_large:
            raise ValueError(value)
        return int(parsed)

    description = "a whole number"
    if least is not None:
        description += f", at least {least:g}"
    if most is not None:
        description += f" and at most {most:g}"
    description = re.sub(r"e\+0?", "e", description)  # Write 1e7 and not 1e+07.
    return Type(description, parse)


def number(least: float | None = None, above: float | None = None, below: float | None = None) -> Type:
    """Return the type of a number within optional bounds. With a lower bound, the number must also be finite."""

    def parse(value: Any) -> float:
        parsed = _parse_number(value)
        # Each test is written so that NaN fails it.
        if least is not None and not least <= parsed < math.inf:
            raise ValueError(value)
        if above is not None and not above < parsed < math.inf:
            raise ValueError(value)
        if below is not None and not parsed < below:
            raise ValueError(value)
        return parsed

    description = "a number"
    if least is not None:
        description += f", at least {least}"
    if above is not None:
        description += f" above {above}"
    if below is not None:
        description += f" and below {below}"
    return Type(description, parse)


def choice(*options: Any) -> Type:
    """Return the type of a value that is one of `options`, in upper or lower case."""
    by_word = {str(option).lower(): option for option in options}

    def parse(value: Any) -> Any:
        typed_word = str(value).strip().lower()
        for word, option in by_word.items():
            if value == option or typed_word == word:
                return option
        raise ValueError(value)

    return Type(f"one of {', '.join(by_word)}", parse)


def list_of(item: Type, example: str) -> Type:
    """Return the type of a list whose entries have the type `item`."""

    def parse(value: Any) -> list[Any]:
        return [item.parse(entry) for entry in _must_be(list, value)]

    return Type(f"a list such as {example}", parse)


def dict_of(item: Type, example: str) -> Type:
    """Return the type of a dict whose values have the type `item`."""

    def parse(value: Any) -> dict[str, Any]:
        return {str(name): item.parse(entry) for name, entry in _must_be(dict, value).items()}

    return Type(f"like {example}", parse)


def or_null(inner: Type) -> Type:
    """Return a type that accepts null as well as the values of `inner`."""

    def parse(value: Any) -> Any:
        if str(value).lower() in ("none", "null"):  # YAML reads Python's `None` as text.
            return None
        return inner.parse(value)

    return Type(f"null or {inner.description}", parse)


def steps(inner: Type) -> Type:
    """Return `inner` as a type that counts steps, so that its values may also be written in epochs or in percent."""
    description = f"{inner.description}; or epochs, such as 2ep, or a share of the run, such as 10%"
    return Type(description, inner.parse, counts_steps=True)


def _must_be(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(value)
    return value


def _parse_stages(value: Any) -> list[dict[str, int]]:
    stages = []
    for stage in _must_be(list, value):
        if _must_be(dict, stage).keys() != {"from_step", "size"}:
            raise ValueError(value)
        from_step = COUNT.parse(stage["from_step"])
        size = SAMPLES.parse(stage["size"])
        stages.append({"from_step": from_step, "size": size})
    return stages


def _parse_micro_batch(value: Any) -> int | str:
    if str(value).strip().lower() == AUTO:
        return AUTO
    return SAMPLES.parse(value)


def _parse_device(value: Any) -> str:
    text = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", text):
        raise ValueError(value)
    return text


def _parse_folder_name(value: Any) -> Any:
    """Accept any single value, since a folder's name may look like a number. The launcher checks the path itself."""
    if isinstance(value, dict | list):
        raise ValueError(value)
    return value


def _parse_module_name(value: Any) -> str:
    """Accept a whole number too, since that is how a Sequential names its layers. 1.1 could have been typed as 1.10."""
    if type(value) is int:
        return str(value)
    return _must_be(str, value)


def _parse_number(value: Any) -> Any:
    if isinstance(value, str):
        if re.fullmatch(r"\s*[-+]?\d+\s*", value):
            return int(value)
        return float(value)
    if type(value) not in (int, float):  # `isinstance` would accept True and False.
        raise ValueError(value)
    return value


class OnResume(Enum):
    """A key's resume policy: what happens if a later launch of a run gives the key another value."""

    LAUNCH_ONLY = "The value applies to one launch only, and is stored as null."
    FREE = "Any launch may change the value."
    WITH_RESUME = "The value affects the weights, so changing it needs resume=FOLDER."
    UNLESS_SCHEDULER = "Like WITH_RESUME, but an error with a torch scheduler, whose saved state would override it."
    FIXED = "Changing the value is an error."


LAUNCH_ONLY, FREE, WITH_RESUME, UNLESS_SCHEDULER, FIXED = OnResume


@dataclass(frozen=True)
class Key:
    """One config key of the library."""

    type: Type
    default: Any
    on_resume: OnResume


FLAG = Type("true or false", choice(True, False).parse)
TEXT = Type("text", partial(_must_be, str))
FOLDER = Type("null or the name of a folder", _parse_folder_name)
COUNT = integer(least=1)
SAMPLES = integer(least=1, most=10**7)
MOST_PER_MACHINE = 1024  # threads, workers or processes
STEPS = steps(or_null(integer(least=1, most=10**12)))
RUN_LENGTH = Type(
    "null or a whole number, at least 0 and at most 1e12; or epochs, such as 2ep",
    or_null(integer(least=0, most=10**12)).parse,
    counts_steps=True,
)
STAGES = Type("a list such as [{from_step:101,size:512}]", _parse_stages, counts_steps=True)
POSITIVE = number(above=0)
NOT_NEGATIVE = number(least=0)
NAMES = list_of(Type("a name", _parse_module_name), example="[head], with quotes around a name such as '0.1'")
FINDING_NAMES = Type(f"a list of some of {', '.join(FINDINGS)}", list_of(choice(*FINDINGS), example="").parse)

KEYS = {
    "name": Key(FOLDER, None, FREE),
    "resume": Key(FOLDER, None, LAUNCH_ONLY),
    "branch_from": Key(FOLDER, None, FIXED),
    "mirror": Key(or_null(Type("a URL or a path", TEXT.parse)), None, FREE),
    "stop_at": Key(STEPS, None, LAUNCH_ONLY),
    "max_minutes": Key(or_null(POSITIVE), None, LAUNCH_ONLY),
    "code": Key(or_null(choice("auto", "recorded", "current")), "auto", LAUNCH_ONLY),
    "stop_on_failure": Key(FLAG, False, FREE),
    "average_over": Key(list_of(TEXT, example="[data.fold]"), [], FREE),
    "zip_keys": Key(list_of(TEXT, example="[optimizer.lr,batch.size]"), [], FREE),
    "halving.at": Key(steps(list_of(COUNT, example="[100,200]")), [], FREE),
    "halving.keep": Key(number(above=0, below=1), 0.5, FREE),
    "allow": Key(FINDING_NAMES, [], FREE),
    "seed": Key(or_null(integer()), 0, FIXED),
    "determinism": Key(choice("fast", "repeatable", "exact"), "repeatable", WITH_RESUME),
    "steps": Key(RUN_LENGTH, None, WITH_RESUME),
    "epochs": Key(or_null(number(above=0, below=10**12)), 30, WITH_RESUME),
    "batch.size": Key(SAMPLES, 60, WITH_RESUME),
    "batch.micro": Key(or_null(Type(f"auto or {SAMPLES.description}", _parse_micro_batch)), None, WITH_RESUME),
    "batch.eval": Key(or_null(SAMPLES), None, WITH_RESUME),
    "batch.workers": Key(integer(least=0, most=MOST_PER_MACHINE), 0, FREE),
    "batch.stages": Key(STAGES, [], WITH_RESUME),
    "batch.per_step": Key(SAMPLES, 1, FIXED),
    "every.log": Key(STEPS, 10, FREE),
    "every.eval": Key(STEPS, 100, FREE),
    "every.save": Key(STEPS, 200, FREE),
    "every.norms": Key(STEPS, None, FREE),
    "evaluate_first": Key(FLAG, False, FREE),
    "checkpoint.keep": Key(COUNT, 3, FREE),
    "checkpoint.keep_best": Key(COUNT, 1, FREE),
    "checkpoint.keep_every": Key(STEPS, None, FREE),
    "checkpoint.minutes": Key(or_null(POSITIVE), 30, FREE),
    "checkpoint.frozen": Key(choice("always", "once"), "always", FREE),
    "monitor.metric": Key(or_null(TEXT), "val/loss", FIXED),
    "monitor.mode": Key(or_null(choice("min", "max")), None, FIXED),
    "monitor.patience": Key(or_null(COUNT), None, WITH_RESUME),
    "clip_norm": Key(or_null(POSITIVE), None, WITH_RESUME),
    "skip_steps": Key(steps(list_of(COUNT, example="[120,121]")), [], WITH_RESUME),
    "on_nonfinite": Key(choice("fail", "skip"), "fail", WITH_RESUME),
    "decay_biases_and_norms": Key(FLAG, True, FIXED),
    "ema": Key(or_null(number(above=0, below=1)), None, FIXED),
    "ema_warmup": Key(or_null(FLAG), None, FIXED),
    "init_from": Key(or_null(TEXT), None, FIXED),
    "init_skip": Key(NAMES, [], FIXED),
    "freeze": Key(NAMES, [], FIXED),
    "freeze_until": Key(steps(or_null(integer(least=0))), None, WITH_RESUME),
    "lr_factors": Key(dict_of(NOT_NEGATIVE, example="{head:10}"), {}, FIXED),
    "device": Key(Type("auto, cpu, cuda, cuda:N or mps", _parse_device), "auto", WITH_RESUME),
    "precision": Key(choice("fp32", "bf16", "fp16"), "fp32", FIXED),
    "tf32": Key(FLAG, False, WITH_RESUME),
    "compile": Key(choice(False, True, "dynamic"), False, WITH_RESUME),
    "threads": Key(or_null(integer(least=1, most=MOST_PER_MACHINE)), None, WITH_RESUME),
    "diagnose.overfit": Key(FLAG, False, FIXED),
    "diagnose.eval_batches": Key(or_null(COUNT), None, WITH_RESUME),
    "diagnose.anomaly": Key(FLAG, False, FREE),
    "diagnose.profile": Key(FLAG, False, FREE),
    # These keys are described in conf/distributed/ddp.yaml.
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

# The keys in these sections are the arguments of a `_target_`, so its signature decides which keys are valid.
BUILT_SECTIONS = ("task", "model", "data", "optimizer", "schedule", "writers")
# `data` may be a dict of splits, and `writers` is a dict.
SECTIONS_WITH_TARGET = ("task", "model", "optimizer", "schedule")

# The types of some common arguments. They are checked for any target that is given them.
ARGUMENT_TYPES: dict[str, Type] = {
    "optimizer.lr": NOT_NEGATIVE,
    "optimizer.weight_decay": NOT_NEGATIVE,
    "schedule.warmup": steps(integer(least=0)),
    "schedule.decay": steps(NOT_NEGATIVE),
    "schedule.every": steps(COUNT),
    "schedule.floor": NOT_NEGATIVE,
}

# The resume policies of targets' arguments, and of keys that a user adds to a section. Any other key is FIXED.
SECTION_POLICIES = {
    "every": FREE,
    "halving": FREE,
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

# A branch may change these keys, and all that a resume may change, even with a torch scheduler.
FREE_IN_A_BRANCH = ("branch_from", "monitor")
# These keys are not FREE, but they do not affect any training step.
EVALUATION_KEYS = ("batch.eval", "diagnose.eval_batches", "monitor", "branch_from")
ROUNDING_KEYS = ("device", "threads", "compile", "tf32", "determinism")  # A change of these alters only the rounding.

DEFAULTS = unflatten({name: key.default for name, key in KEYS.items()})
STORED_DEFAULTS = DEFAULTS | {name: None for name, key in KEYS.items() if key.on_resume is LAUNCH_ONLY}


def on_resume(name: str) -> OnResume:
    """Return the resume policy of a dotted key: its own, or that of the nearest section above it."""
    while name:
        if name in KEYS:
            return KEYS[name].on_resume
        if name in SECTION_POLICIES:
            return SECTION_POLICIES[name]
        name = name.rpartition(".")[0]
    return FIXED


def affects_training(name: str) -> bool:
    """Return whether changing this dotted key may change the result of a training step."""
    return on_resume(name) not in (FREE, LAUNCH_ONLY) and not matches_any(name, EVALUATION_KEYS)


def affects_metrics(name: str) -> bool:
    """Return whether changing this dotted key may make later metrics incomparable with earlier ones."""
    return on_resume(name) not in (FREE, LAUNCH_ONLY) and name != "branch_from"


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with the default of each library key that it lacks, as that of an older run may."""
    return fill_missing(config, STORED_DEFAULTS)
