"""Whether two configs are the same run, and which of their differences a resume can take."""

from typing import Any

from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf

from scaffold.errors import Mistake, listed
from scaffold.patterns import matches_any
from scaffold.runs.folder import FREE, RunFolder, flatten
from scaffold.runs.rules import written
from scaffold.training.recipe import is_scheduler

LAUNCH_ONLY = ("resume", "stop_at")  # They belong to one launch, so they are saved as null.
# Beyond the FREE keys, these change the weights, so they take effect only when asked for with resume=.
CHANGEABLE = (
    *("steps", "epochs", "data", "batch.micro", "clip_norm", "monitor.patience", "diagnose.eval_batches"),
    *("determinism", "compile", "device", "threads"),
)
# So do these, unless a torch scheduler's saved state would override them.
UNSCHEDULED = ("schedule", "optimizer.lr", "optimizer.weight_decay", "optimizer.betas", "optimizer.eps")


def recorded(config: DictConfig) -> dict[str, Any]:
    """What `config.yaml` holds."""
    return written(config) | dict.fromkeys(LAUNCH_ONLY)


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, list[Any]]:
    """[old, new] for each dotted key that differs."""
    before, after = flatten(old), flatten(new)
    pairs = {key: [before.get(key), after.get(key)] for key in before | after}
    return {key: [a, b] for key, (a, b) in pairs.items() if a != b and repr(a) != repr(b)}  # NaN is NaN here


def described(changes: dict[str, list[Any]]) -> str:
    return listed(f"{key} ({old} -> {new})" for key, (old, new) in changes.items())


def accepted_changes(folder: RunFolder, config: DictConfig) -> dict[str, list[Any]]:
    """How `config` differs from the run in `folder`, or a Mistake if that run cannot go on with it."""
    old = folder.config()
    changes = differences(old, recorded(config))
    earlier = OmegaConf.create(old)
    for key, text in flatten(old).items():  # A key such as `T_max: ${steps}` changes with what it refers to.
        if changes and key not in changes and "${" in str(text) and not matches_any(key, FREE):
            then = OmegaConf.select(earlier, key, throw_on_resolution_failure=False)
            if then != OmegaConf.select(config, key):
                changes[key] = [text, text]
    allowed = [*FREE]
    if config.resume is not None:
        scheduled = any(is_scheduler(get_object(each.schedule._target_)) for each in (earlier, config))
        allowed += CHANGEABLE if scheduled else CHANGEABLE + UNSCHEDULED
    if refused := {key: change for key, change in changes.items() if not matches_any(key, allowed)}:
        if config.resume is not None:
            raise Mistake(f"A resume cannot change {described(refused)}. Start a new run with init_from=.")
        raise Mistake(
            f"{folder.path} holds a different run: {described(refused)}. "
            "Choose another name, or change that run with resume=FOLDER."
        )
    if "epochs" in changes and config.steps is not None and "steps" not in changes:
        raise Mistake(f"epochs has no effect while steps={config.steps}; change steps, or add steps=null.")
    return changes


def lengthens_or_alters(changes: dict[str, list[Any]]) -> bool:
    """Whether a finished run has anything more to do."""
    return any(not matches_any(key, FREE) for key in changes)
