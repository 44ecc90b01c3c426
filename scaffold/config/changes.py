"""Whether two configs are the same run, and which of their differences a resume can take."""

import math
from inspect import Parameter
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from scaffold.base.formats import ConfigChanges, fill_missing, flatten
from scaffold.base.patterns import matches_any
from scaffold.base.secrecy import masked_value
from scaffold.config.check import OwnKeys, argument_defaults
from scaffold.config.resolve import ToSteps, as_written, resolve_lengths, with_stand_in_lengths
from scaffold.config.schema import FREE, FREE_IN_A_BRANCH, KEYS, LAUNCH_ONLY, UNLESS_SCHEDULER, OnResume, on_resume
from scaffold.errors import Mistake, comma_list


def as_stored(config: DictConfig) -> dict[str, Any]:
    """What a run's `config.yaml` holds."""
    return as_written(config) | {name: None for name, key in KEYS.items() if key.on_resume is LAUNCH_ONLY}


def differences(old: dict[str, Any], new: dict[str, Any]) -> ConfigChanges:
    """The keys whose values differ. A key that one config lacks counts as null there."""
    old_values = flatten(old)
    new_values = flatten(new)
    pairs = {key: [old_values.get(key), new_values.get(key)] for key in old_values | new_values}
    return {key: pair for key, pair in pairs.items() if not _same(*pair)}


def describe(changes: ConfigChanges) -> str:
    return comma_list(f"{key} ({old} -> {new})" for key, (old, new) in masked_changes(changes).items())


def masked_changes(changes: ConfigChanges) -> ConfigChanges:
    return {key: [masked_value(key, value) for value in pair] for key, pair in changes.items()}


def accepted_changes(
    stored: dict[str, Any],
    config: DictConfig,
    own_keys: OwnKeys,
    folder: Path,
    starts_branch: bool,
    allowed: set[OnResume],
) -> ConfigChanges:
    """How `config` differs from that of the run in `folder`, or a Mistake if that run cannot go on with it."""
    stored = fill_missing(stored, own_keys.defaults)
    changes = differences(stored, as_stored(config))
    if changes:
        changes = _without_new_arguments(changes, stored, config)
    if changes:
        changes |= _changed_through_interpolations(stored, config, changes)
    refused = {key: pair for key, pair in changes.items() if on_resume(key) not in allowed}
    if starts_branch:
        refused = {key: pair for key, pair in refused.items() if not matches_any(key, FREE_IN_A_BRANCH)}
    if refused and (config.resume is not None or starts_branch):
        is_schedule = all(on_resume(key) is UNLESS_SCHEDULER for key in refused)
        advice = f"Start a new run with {'branch_from' if is_schedule else 'init_from'}=."
        raise Mistake(f"A {'branch' if starts_branch else 'resume'} cannot change {describe(refused)}. {advice}")
    if refused:
        raise Mistake(
            f"{folder} holds a different run: {describe(refused)}. "
            "Choose another name, or change that run with resume=FOLDER."
        )
    if "epochs" in changes and config.steps is not None and "steps" not in changes:
        raise Mistake(f"epochs has no effect while steps={config.steps}; change steps, or add steps=null.")
    return changes


def asks_for_more(changes: ConfigChanges) -> bool:
    """Whether these changes give a finished run anything more to do."""
    return any(on_resume(key) is not FREE for key in changes)


def check_past_steps(earlier: dict[str, Any], config: DictConfig, done: int, to_steps: ToSteps) -> None:
    """Refuse a `skip_steps` or `freeze_until` that says of the steps done so far what was not so."""
    old = OmegaConf.create(earlier)
    resolve_lengths(old, to_steps)
    steps = set(old.skip_steps) ^ set(config.skip_steps)
    if min(steps, default=math.inf) <= done:
        key, step = "skip_steps", min(steps)
    elif old.freeze_until != config.freeze_until:
        key, step = "freeze_until", 1 + min(end for end in (old.freeze_until, config.freeze_until) if end is not None)
    else:
        return
    if step <= done:
        raise Mistake(
            f"This {key} would change step {step}, but the run is at step {done}. "
            f"Go back with branch_from= and a checkpoint from before step {step}."
        )


def _without_new_arguments(changes: ConfigChanges, stored: dict[str, Any], config: DictConfig) -> ConfigChanges:
    """Drop the arguments that a target's YAML has gained since the run was stored, if they change nothing.

    The stored run had the default in the target's signature. An argument that has none is new in the code too.
    """
    stored_keys = flatten(stored)
    defaults = argument_defaults(config)
    kept = {}
    for key, (old, new) in changes.items():
        target_changed = f"{key.rpartition('.')[0]}._target_" in changes
        is_new = key in defaults and key not in stored_keys and not target_changed
        if not (is_new and (defaults[key] is Parameter.empty or _same(defaults[key], new))):
            kept[key] = [old, new]
    return kept


def _changed_through_interpolations(
    stored: dict[str, Any], config: DictConfig, changes: ConfigChanges
) -> ConfigChanges:
    """A key such as `T_max: ${steps}` reads the same as before, but changes with the key that it refers to."""
    earlier = with_stand_in_lengths(OmegaConf.create(stored))
    config = with_stand_in_lengths(config)
    found = {}
    for key, text in flatten(stored).items():
        if "${" in str(text) and key not in changes and on_resume(key) is not FREE:
            old_value = OmegaConf.select(earlier, key, throw_on_resolution_failure=False)
            if old_value != OmegaConf.select(config, key):
                found[key] = [text, text]
    return found


def _same(first: Any, second: Any) -> bool:
    return repr(first) == repr(second) or (first == second) is True  # by repr too, so that NaN is NaN
