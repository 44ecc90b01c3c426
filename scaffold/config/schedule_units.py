"""A scheduler is stepped after each training step, but most configs come from a loop that steps it each epoch."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf

from scaffold.base.findings import Finding
from scaffold.config.lengths import parse_epochs
from scaffold.config.resolve import as_written, writable_copy

# These are the arguments of torch's, timm's and our own schedules that are a number of steps, and names like them.
COUNT_ARGUMENT = re.compile(
    r"step_size(_up|_down)?|\w*milestones|T_max|T_0|total_iters|t_initial|\w+_t|\w*epochs?|every|\w*period"
)
NEGLIGIBLE_FACTOR = 1e-6


def with_epochs_as_whole_run(config: DictConfig) -> DictConfig:
    """Return the config with `${steps}` in place of each `${epochs}` that is an argument of the schedule."""
    keys = [key for key, text in _counting_arguments(config) if text == "${epochs}"]
    if not keys:
        return config
    changed = writable_copy(config)
    for key in keys:
        OmegaConf.update(changed, key, "${steps}")
    return changed


def find_counts_without_unit(config: DictConfig, steps: int) -> Iterator[Finding]:
    """Yield a finding for each argument of the schedule that seems to be meant in epochs. `config` is as written."""
    epochs = config.epochs if config.steps is None else parse_epochs(str(config.steps))
    if not epochs or steps <= epochs:
        return
    for key, text in _counting_arguments(config):
        value = OmegaConf.select(config, key, throw_on_resolution_failure=False)
        name = re.sub(r"(\.\d+)+$", "", key).rpartition(".")[2]
        if text == "${epochs}" or type(value) not in (int, float) or name == "last_epoch":
            continue
        if COUNT_ARGUMENT.fullmatch(name) and 0 < value <= epochs:
            message = f"{key}={value} would count steps, in a run of {epochs} epochs. Write {value}ep or {value}steps."
            yield Finding("schedule_unit", message)
        is_exponential = name == "gamma" and _target_of(config, key).endswith("ExponentialLR")
        if is_exponential and 0 < value < 1 and value**steps < NEGLIGIBLE_FACTOR:
            yield Finding(
                "schedule_unit",
                f"{key}={value} acts at each step, so the learning rate would end at {value**steps:.0e} of its start. "
                f"To decay by that factor in each epoch, write {value ** float(epochs / steps):.8f}.",
            )


def _counting_arguments(config: DictConfig) -> list[tuple[str, Any]]:
    """Return the schedule's arguments as written, by dotted key. Each item of a list has a key of its own."""
    arguments = list(_leaves_under(as_written(config)["schedule"], "schedule"))
    if any("per_epoch" in key for key, _ in arguments):  # OneCycleLR multiplies `epochs` by such a one.
        return []
    return [(key, text) for key, text in arguments if not _counts_evaluations(_target_of(config, key))]


def _leaves_under(node: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        yield key, node
        return
    for name, child in node.items():
        yield from _leaves_under(child, f"{key}.{name}")


def _target_of(config: DictConfig, key: str) -> str:
    """Return the `_target_` that a key is an argument of."""
    section = re.sub(r"(\.\d+)+$", "", key).rpartition(".")[0]
    return str(OmegaConf.select(config, f"{section}._target_", default=""))


def _counts_evaluations(target: str) -> bool:
    """Return whether this is a scheduler that waits for a score to improve, and so is stepped at each evaluation."""
    try:
        return any("patience" in name for name in inspect.signature(get_object(target)).parameters)
    except (ImportError, TypeError, ValueError):
        return False
