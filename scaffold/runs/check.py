"""Mistakes that show in a config alone, found before anything is built."""

import copy
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scaffold.errors import Mistake, nearest
from scaffold.runs.folder import flatten
from scaffold.runs.rules import ARGUMENT_RULES, RULES, require, written
from scaffold.runs.targets import check_targets
from scaffold.training.batches import share

BUILT = ("task", "model", "data", "optimizer", "schedule", "writers")  # Their keys are their targets' arguments.
FROM_DATA = ("task", "model")  # Here, an argument left as ??? is the data's attribute of that name.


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
        require(rule, config, key)
    for key, rule in ARGUMENT_RULES.items():
        if OmegaConf.select(config, key) is not None:
            require(rule, config, key)
    check_targets(config)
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
