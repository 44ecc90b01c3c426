"""Mistakes that show in a config alone, found before anything is built."""

import copy
import inspect
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from hydra.utils import get_object
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scaffold.errors import Mistake, listed, nearest
from scaffold.runs.folder import flatten
from scaffold.training.batches import share

BUILT = ("task", "model", "data", "optimizer", "schedule", "writers")  # Their keys are their targets' arguments.
FROM_DATA = ("task", "model")  # Here, an argument left as ??? is the data's attribute of that name.
EXTRAS = ("wandb", "mlflow")
Rule = tuple[str, Callable[[Any], bool]]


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


def checked(config: DictConfig, declared: dict[str, Any], processes: int) -> DictConfig:
    """A copy of `config` in which counts such as 1e4 are ints, or else a Mistake."""
    config = copy.deepcopy(config)
    _check_keys(written(config), declared)
    for key, value in flatten(written(config)).items():
        if value == "???" and key.split(".")[0] not in FROM_DATA:
            raise Mistake(f"{key} has no value; add {key}=… to the command.")
    try:
        OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        raise Mistake(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    for key, rule in RULES.items():
        _apply(rule, config, key)
    for key, rule in ARGUMENT_RULES.items():
        if OmegaConf.select(config, key) is not None:
            _apply(rule, config, key)
    for key, node in _targets(config):
        _check_target(config, key, node)
    _check_together(config, processes)
    return config


def _check_keys(tree: dict[str, Any], declared: dict[str, Any]) -> None:
    known = {*flatten(declared), *RULES}
    for key in flatten({name: value for name, value in tree.items() if name not in BUILT}):
        if not any(key == each or key.startswith(f"{each}.") for each in known):
            if key.split(".")[0] in ("experiment", "debug"):
                raise Mistake(f"The {key.split('.')[0]} file needs `# @package _global_` as its first line.")
            advice = nearest(key, {*known, *flatten(tree)} - {key}) or " Declare your own keys in conf/config.yaml."
            raise Mistake(f"Unknown key {key}.{advice}")
    if "_target_" in tree["writers"]:
        raise Mistake("A writer's YAML file nests its keys under a name, as conf/writers/local.yaml does.")
    nodes = {name: tree.get(name) for name in ("task", "model", "optimizer", "schedule")}
    for key, node in (nodes | {f"writers.{name}": node for name, node in tree["writers"].items()}).items():
        if not isinstance(node, dict) or "_target_" not in node:
            raise Mistake(f"{key} has no _target_, the class or function that builds it.")


def _apply(rule: Rule, config: DictConfig, key: str) -> None:
    value = OmegaConf.select(config, key)
    parent, _, name = key.rpartition(".")
    node = OmegaConf.select(config, parent) if parent else config
    if not isinstance(node, DictConfig) or name not in node:
        raise Mistake(f"The config has no {key}, which must be {rule[0]}.")
    if not rule[1](value):
        raise Mistake(f"{key}={written(node)[name]} must be {rule[0]}.")
    if "whole" in rule[0] and isinstance(value, float):
        node[name] = int(value)


def _targets(node: Any, key: str = "") -> Iterator[tuple[str, DictConfig]]:
    if isinstance(node, DictConfig) and "_target_" in node:
        yield key, node
    if isinstance(node, DictConfig | ListConfig):
        names: Any = node if isinstance(node, DictConfig) else range(len(node))
        for name in names:
            if not OmegaConf.is_missing(node, name):
                yield from _targets(node[name], f"{key}.{name!s}".lstrip("."))


def _check_target(config: DictConfig, key: str, node: DictConfig) -> None:
    target = _locate(key, node._target_)
    try:
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):  # Some builtins have no signature.
        return
    open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    given = [str(name) for name in written(node) if not re.fullmatch(r"_\w+_", str(name))]
    for name in given:
        if name not in parameters and not open_ended:
            advice = nearest(name, parameters) or f" It takes {listed(parameters, 12) or 'none'}."
            raise Mistake(f"{key}.{name}: {node._target_} takes no such argument.{advice}")
        if name in parameters and not OmegaConf.is_missing(node, name) and node[name] is not None:
            kind = getattr(parameters[name].annotation, "__name__", parameters[name].annotation)
            if kind in TYPE_RULES and (not node._target_.startswith("torch.") or isinstance(node[name], str)):
                _apply(TYPE_RULES[kind], config, f"{key}.{name}")
    supplied = {"model", "recipe", "params", "optimizer", "step", "steps", "save_dir", *given}
    for name, each in parameters.items() if key != "optimizer" and not {"_args_", "_partial_"} & set(node) else ():
        if (
            each.default is each.empty
            and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            and name not in supplied
        ):
            raise Mistake(f"{key}: {node._target_} needs the argument {name}; add {key}.{name} to its config.")


def _locate(key: str, path: str) -> Any:
    try:
        return get_object(path)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        if not isinstance(cause, ImportError | AttributeError | ValueError):
            raise cause from None  # The module is there, and its own code failed.
        if getattr(cause, "name", None) in EXTRAS:
            raise Mistake(f'{key} needs an extra; install it with: pip install ".[{cause.name}]"') from error  # type: ignore[union-attr]
        raise Mistake(
            f"{key}._target_: cannot import {path}: {str(error).splitlines()[1 if error.__cause__ else 0]}"
        ) from error


def _check_together(config: DictConfig, processes: int) -> None:
    if config.steps is None and config.epochs is None:
        raise Mistake("Both steps and epochs are null; set one.")
    if config.monitor.patience and not config.monitor.metric:
        raise Mistake("monitor.patience needs a monitor.metric to wait on.")
    share(config.batch.size, processes)
    if config.determinism != "exact":
        return
    size, micro = config.batch.size, config.batch.micro
    if config.distributed.strategy == "fsdp" or config.distributed.sync_batchnorm:
        culprit = "distributed.sync_batchnorm" if config.distributed.sync_batchnorm else "distributed=fsdp"
        raise Mistake(f"determinism=exact cannot hold with {culprit}; use determinism=repeatable.")
    if processes & (processes - 1):
        raise Mistake(f"determinism=exact needs a power of two of processes, not {processes}.")
    if processes > 1 and (micro is None or size % (micro * processes)):
        raise Mistake(
            f"determinism=exact on {processes} processes needs a batch.micro that divides "
            f"{size // processes}, each one's share; it is {micro or 'null'}."
        )


def choose_device(name: str, local_rank: int, processes: int) -> torch.device:
    """The device that the `device` key means for this process."""
    if name == "auto":
        mps = processes == 1 and torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if not torch.get_device_module(device).is_available():
        raise Mistake(f"device={name}, but this torch finds no such GPU; use device=auto or device=cpu.")
    index, count = local_rank + (device.index or 0), torch.get_device_module(device).device_count()
    if processes > 1 and count == 1 and "SLURM_GPUS_PER_TASK" in os.environ:
        index = 0  # Slurm shows each task only its own GPU.
    if index >= count:
        raise Mistake(f"device={name} means GPU {index} for local rank {local_rank}, but there are only {count}.")
    return torch.device(device.type, index)
