"""Compares a launch's config with a stored run's, and decides whether the launch may continue that run."""

from inspect import Parameter
from pathlib import Path
from typing import Any, NoReturn

from omegaconf import DictConfig, OmegaConf

from scaffold.base.formats import ConfigChanges, fill_missing, flatten
from scaffold.base.patterns import matches_any
from scaffold.base.secrecy import masked_value
from scaffold.config.check import OwnKeys
from scaffold.config.resolve import ToSteps, as_written, resolve_lengths, with_stand_in_lengths
from scaffold.config.schedule_units import with_epochs_as_whole_run
from scaffold.config.schema import FREE, FREE_IN_A_BRANCH, KEYS, LAUNCH_ONLY, UNLESS_SCHEDULER, OnResume, on_resume
from scaffold.config.targets import argument_defaults
from scaffold.errors import Mistake, comma_list


def as_stored(config: DictConfig) -> dict[str, Any]:
    """Return the contents of a run's `config.yaml`: the config as written, with null for the keys of one launch."""
    stored = as_written(config)
    for name, key in KEYS.items():
        if key.on_resume is LAUNCH_ONLY:
            stored[name] = None
    return stored


def differences(old: dict[str, Any], new: dict[str, Any]) -> ConfigChanges:
    """Return the old and the new value of each key that differs. A key that one config lacks counts as null there."""
    old_values = flatten(old)
    new_values = flatten(new)
    changes = {}
    for key in old_values | new_values:
        old_value = old_values.get(key)
        new_value = new_values.get(key)
        if not _same(old_value, new_value):
            changes[key] = [old_value, new_value]
    return changes


def describe(changes: ConfigChanges) -> str:
    """Return the changes as text for a message, such as `seed (0 -> 1)`, with secrets masked."""
    descriptions = []
    for key, (old, new) in masked_changes(changes).items():
        descriptions.append(f"{key} ({old} -> {new})")
    return comma_list(descriptions)


def masked_changes(changes: ConfigChanges) -> ConfigChanges:
    """Return the changes with each value that looks like a secret masked."""
    masked = {}
    for key, (old, new) in changes.items():
        masked[key] = [masked_value(key, old), masked_value(key, new)]
    return masked


def accepted_changes(
    stored: dict[str, Any],
    config: DictConfig,
    own_keys: OwnKeys,
    folder: Path,
    starts_branch: bool,
    allowed: set[OnResume],
) -> ConfigChanges:
    """Return how `config` differs from `stored`, the config of the run in `folder`.

    Raise a Mistake if a key has changed whose resume policy is not in `allowed`.
    """
    stored = fill_missing(stored, own_keys.defaults)
    changes = differences(stored, as_stored(config))
    if changes:
        changes = _without_new_arguments(changes, stored, config)
    if changes:
        changes |= _changed_through_interpolations(stored, config, changes)

    rejected = {}
    for key, values in changes.items():
        is_free_in_branch = starts_branch and matches_any(key, FREE_IN_A_BRANCH)
        if on_resume(key) not in allowed and not is_free_in_branch:
            rejected[key] = values
    if rejected:
        _reject(rejected, config, folder, starts_branch)
    if "epochs" in changes and "steps" not in changes and config.steps is not None:
        raise Mistake(f"epochs has no effect while steps={config.steps}; change steps, or add steps=null.")
    return changes


def _reject(changes: ConfigChanges, config: DictConfig, folder: Path, starts_branch: bool) -> NoReturn:
    """Raise a Mistake that names the changes, with the remedy for this kind of launch."""
    if config.resume is None and not starts_branch:
        raise Mistake(
            f"{folder} holds a different run: {describe(changes)}. "
            "Choose another name, or change that run with resume=FOLDER."
        )
    launch = "branch" if starts_branch else "resume"
    remedy = "init_from"
    if all(on_resume(key) is UNLESS_SCHEDULER for key in changes):
        remedy = "branch_from"
    raise Mistake(f"A {launch} cannot change {describe(changes)}. Start a new run with {remedy}=.")


def gives_more_work(changes: ConfigChanges) -> bool:
    """Return whether these changes give a finished run more work to do."""
    return any(on_resume(key) is not FREE for key in changes)


def check_past_steps(earlier: dict[str, Any], config: DictConfig, done: int, to_steps: ToSteps) -> None:
    """Raise a Mistake if a new `skip_steps` or `freeze_until` would change one of the `done` steps already trained.

    `earlier` is the stored config that those steps were trained with, and `config` is resolved.
    """
    old = resolve_lengths(OmegaConf.create(earlier), to_steps)
    first_changed_steps = {}
    changed_skips = set(old.skip_steps) ^ set(config.skip_steps)
    if changed_skips:
        first_changed_steps["skip_steps"] = min(changed_skips)
    if old.freeze_until != config.freeze_until:
        last_frozen_steps = {old.freeze_until, config.freeze_until} - {None}
        first_changed_steps["freeze_until"] = min(last_frozen_steps) + 1

    for key, step in first_changed_steps.items():
        if step <= done:
            raise Mistake(
                f"This {key} would change step {step}, but the run is at step {done}. "
                f"Go back with branch_from= and a checkpoint from before step {step}."
            )


def _without_new_arguments(changes: ConfigChanges, stored: dict[str, Any], config: DictConfig) -> ConfigChanges:
    """Drop the arguments that a target's YAML file has gained since the run was stored, if they change nothing.

    The stored run used the default in the target's signature. An argument with no default must be new in the code too.
    """
    stored_values = flatten(stored)
    defaults = argument_defaults(config)
    kept = {}
    for key, (old, new) in changes.items():
        section = key.rpartition(".")[0]
        target_changed = f"{section}._target_" in changes
        is_new_argument = key in defaults and key not in stored_values and not target_changed
        if is_new_argument and (defaults[key] is Parameter.empty or _same(defaults[key], new)):
            continue
        kept[key] = [old, new]
    return kept


def _changed_through_interpolations(
    stored: dict[str, Any], config: DictConfig, changes: ConfigChanges
) -> ConfigChanges:
    """Return the keys such as `T_max: ${steps}`, whose text is the same as before but whose value has changed."""
    old_config = with_stand_in_lengths(with_epochs_as_whole_run(OmegaConf.create(stored)))
    new_config = with_stand_in_lengths(with_epochs_as_whole_run(config))
    found = {}
    for key, text in flatten(stored).items():
        if "${" not in str(text) or key in changes or on_resume(key) is FREE:
            continue
        old_value = OmegaConf.select(old_config, key, throw_on_resolution_failure=False)
        if old_value != OmegaConf.select(new_config, key):
            found[key] = [text, text]
    return found


def _same(first: Any, second: Any) -> bool:
    if repr(first) == repr(second):  # This makes NaN equal to NaN.
        return True
    return (first == second) is True  # Comparing with an array gives an array.
