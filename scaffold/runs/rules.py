"""What each config key may hold."""

import math
import re
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from scaffold.errors import Mistake

Rule = tuple[str, Callable[[Any], bool]]  # in words, and as a test


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _whole(least: int) -> Rule:
    return f"a whole number, at least {least}", lambda v: _is_number(v) and v == int(v) and v >= least


def _one_of(*choices: Any) -> Rule:
    return f"one of {', '.join(str(each).lower() for each in choices)}", lambda v: v in choices


def _or_null(rule: Rule) -> Rule:
    return f"null or {rule[0]}", lambda v: v is None or rule[1](v)


POSITIVE: Rule = "a number above 0", lambda v: _is_number(v) and v > 0
NOT_NEGATIVE: Rule = "a number, at least 0", lambda v: _is_number(v) and v >= 0
FLAG: Rule = "true or false", lambda v: isinstance(v, bool)
TEXT: Rule = "text", lambda v: isinstance(v, str)
NAMES: Rule = "a list such as [head]", lambda v: isinstance(v, ListConfig) and all(map(TEXT[1], v))
RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("steps", "stop_at", "threads", "batch.micro", "every.log", "every.eval", "every.save"), _or_null(_whole(1))
    ),
    **dict.fromkeys(("checkpoint.keep_every", "monitor.patience", "diagnose.eval_batches"), _or_null(_whole(1))),
    **dict.fromkeys(("batch.size", "checkpoint.keep", "distributed.nproc"), _whole(1)),
    **dict.fromkeys(("epochs", "clip_norm", "checkpoint.minutes"), _or_null(POSITIVE)),
    **dict.fromkeys(("decay_biases_and_norms", "stop_on_failure", "diagnose.overfit", "diagnose.anomaly"), FLAG),
    **dict.fromkeys(("diagnose.profile", "distributed.sync_batchnorm", "distributed.unused_parameters"), FLAG),
    **dict.fromkeys(("freeze", "init_skip", "distributed.blocks"), NAMES),
    **dict.fromkeys(("init_from", "monitor.metric"), _or_null(TEXT)),
    "seed": ("null or a whole number", lambda v: v is None or (_is_number(v) and v == int(v))),
    "batch.workers": _whole(0),
    "determinism": _one_of("fast", "repeatable", "exact"),
    "precision": _one_of("fp32", "bf16", "fp16"),
    "compile": _one_of(False, True, "dynamic"),
    "device": ("auto, cpu, cuda, cuda:N or mps", lambda v: bool(re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(v)))),
    "ema": _or_null(("a decay between 0 and 1", lambda v: _is_number(v) and 0 < v < 1)),
    "lr_factors": ("like {head:10}", lambda v: isinstance(v, DictConfig) and all(map(NOT_NEGATIVE[1], v.values()))),
    "monitor.mode": _one_of("min", "max"),
    "distributed.strategy": _one_of("ddp", "fsdp"),
    "distributed.timeout": POSITIVE,
    "distributed.activation_checkpointing": FLAG,
}
# For arguments of a target, where the config has them.
ARGUMENT_RULES: dict[str, Rule] = {
    "optimizer.lr": NOT_NEGATIVE,
    "optimizer.weight_decay": NOT_NEGATIVE,
    "schedule.warmup": _whole(0),
    "schedule.every": _whole(1),
    "schedule.floor": NOT_NEGATIVE,
}
TYPE_RULES: dict[str, Rule] = {
    "int": ("a whole number", lambda v: _is_number(v) and v == int(v)),
    "float": ("a number", lambda v: type(v) in (int, float)),
    "bool": FLAG,
}


def written(config: DictConfig) -> dict[str, Any]:
    """The config as it may be saved or shown: `${oc.env:…}` and all other interpolations left as typed."""
    return OmegaConf.to_container(config, resolve=False)  # type: ignore[return-value]


def require(rule: Rule, config: DictConfig, key: str) -> None:
    """A Mistake unless the key follows the rule. A whole number written as a float becomes an int."""
    value = OmegaConf.select(config, key)
    parent, _, name = key.rpartition(".")
    node = OmegaConf.select(config, parent) if parent else config
    if not isinstance(node, DictConfig) or name not in node:
        raise Mistake(f"The config has no {key}, which must be {rule[0]}.")
    if not rule[1](value):
        raise Mistake(f"{key}={written(node)[name]} must be {rule[0]}.")
    if "whole" in rule[0] and isinstance(value, float):
        node[name] = int(value)
