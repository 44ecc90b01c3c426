"""Decide what a launch continues: the run in its folder or mirror, a parent's checkpoint, or nothing.

`job.py` calls `plan_launch`, and hands the plan's config and step to `Run`, whose `start` restores that checkpoint.
The code has been chosen before, by `launch/code_choice.py`. If it was edited, `checks/edits.py` decides what follows.
"""

import pkgutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from omegaconf import DictConfig, OmegaConf

from scaffold.base.findings import Finding, report
from scaffold.base.formats import flatten
from scaffold.base.pinning import active_pin
from scaffold.base.remote import Remote, is_url
from scaffold.base.secrecy import remember_secrets
from scaffold.building.device import layout_of
from scaffold.checkpoint.checkpointer import check_disk_is_shared, newest_valid_step
from scaffold.config.changes import accepted_changes, gives_more_work
from scaffold.config.check import OwnKeys
from scaffold.config.monitor import mode_from_name
from scaffold.config.resolve import as_written, find_pins, is_typed, pinned, timestamped_keys, with_pins
from scaffold.config.schema import AUTO, FREE, UNLESS_SCHEDULER, WITH_RESUME, OnResume, affects_metrics
from scaffold.distributed.collectives import broadcast_object, is_main, world_size
from scaffold.errors import Mistake, comma_list
from scaffold.folder.code import SOURCE, edited_files_in_use, hashes_of, json_in, load_code
from scaffold.folder.folder import CONTENTS, RunFolder
from scaffold.folder.status import History, Status
from scaffold.folder.upgrade import first_batch_sizes
from scaffold.mirror.fetch import fetch_run
from scaffold.mirror.mirror import mirror_of
from scaffold.records.code import is_recorded_here
from scaffold.records.sources import current_hashes
from scaffold.runs.branch import Parent, has_started
from scaffold.seeding import draw_seed
from scaffold.training.rates import is_scheduler


@dataclass(frozen=True)
class LaunchPlan:
    """Describes what a launch continues. Every rank has the same plan."""

    folder: RunFolder
    config: DictConfig  # with the run's seed, and the values that `${now:…}` and `${hydra:…}` had in its first launch
    status: Status  # before this launch
    history: History  # the earlier launches, and how `config` differs from the last one's
    parent: Parent | None  # what a new branch must still copy; None once `plan_launch` has copied it
    is_finished: bool  # True if the run has finished, and `config` asks for nothing more
    start_step: int = 0  # the step of the checkpoint to restore, or 0 if there is nothing to restore
    mirrored_step: int = 0  # the newest step that was found in the mirror


def plan_launch(
    folder: RunFolder, config: DictConfig, own_keys: OwnKeys, origin: Status, stack: ExitStack
) -> LaunchPlan:
    """Decide what this launch continues, and see that the checkpoint for it is in `folder`.

    Every rank must call this, and rank 0 must hold the folder's lock. Raises a Mistake if `config` cannot continue the
    run that is there. `origin` has the status fields that the config depends on, such as the import paths. `stack`
    must stay open until the job ends: if a Mistake closes it, a new branch's copy of its parent is removed.
    """
    plan = None
    if is_main():
        plan_for = partial(plan_from_records, config=config, own_keys=own_keys, origin=origin, stack=stack)

        def check_remote(copy: RunFolder) -> None:
            plan_for(copy)
            if not folder.status_or_recovered().own_launches:
                check_is_same_project(copy, config)

        mirrored_step = _fetch_if_remote_is_ahead(folder, config, check_remote)
        plan = plan_for(folder)
        if plan.parent is not None:
            metrics_are_comparable = not any(affects_metrics(key) for key in plan.history.changes)
            stack.enter_context(plan.parent.copied_into(folder, plan.status, with_best=metrics_are_comparable))
        plan = replace(plan, parent=None, mirrored_step=mirrored_step)
    plan = broadcast_object(plan)
    plan = replace(plan, folder=folder)  # Another node may have the folder at another path.
    if plan.is_finished:
        return plan

    layout = layout_of(plan.config)
    check_disk_is_shared(folder.path, layout)
    start_step = newest_valid_step(folder.checkpoints, layout, plan.status.saved)
    return replace(plan, start_step=start_step)


def plan_from_records(
    folder: RunFolder, config: DictConfig, own_keys: OwnKeys, origin: Status, stack: ExitStack
) -> LaunchPlan:
    """Make the part of the plan that follows from the stored status and config, without fetching or copying.

    `start_step` and `mirrored_step` are left at 0. This writes nothing and needs no other rank, so it also serves to
    test whether a config may continue a folder, and raises a Mistake if not. The arguments are those of `plan_launch`.
    """
    if folder.holds_sweep():
        raise Mistake(f"{folder.path} holds a sweep; add -m, or choose another name.")
    status = folder.status_or_recovered()
    if not status.is_written and not folder.launch(1).exists():
        _check_nothing_is_overwritten(folder, config)

    parent = None
    stored: dict[str, Any] = {}  # the config of the run that is continued; empty for a new run
    if has_started(folder, status):
        stored = _config_of_last_launch(folder, status)
    elif config.branch_from is not None:
        parent = Parent.find(config.branch_from, stack)
        status = parent.branch_status
        stored = parent.config()

    status = _with_pins_recorded(status, config, stored)
    stored = pinned(stored, status.pins)
    config = with_pins(config, status.pins)  # a copy
    seed = _choose_seed(config, stored)
    if stored and stored["seed"] == as_written(config)["seed"]:
        stored["seed"] = seed  # The first release stored a seed such as `${fold}` as written, and not as its value.
    config.seed = seed

    changes = {}
    is_unsaved = bool(stored) and _died_before_first_save(folder, status, stored, config)
    _fill_in_stored_defaults(config, stored, keeps_them=bool(stored) and not (is_unsaved and _first_step(status) == 0))
    if stored and config.batch.micro == AUTO and not (is_unsaved and _first_step(status) == 0):
        config.batch.micro = stored["batch"]["micro"]
    if stored:
        starts_branch = parent is not None or (is_unsaved and _first_step(status) > 0)
        if is_unsaved and not starts_branch:
            allowed = set(OnResume)  # No saved step was trained with the old values, so any of them may be corrected.
        else:
            allowed = _allowed_changes(stored, config, starts_branch)
        changes = accepted_changes(stored, config, own_keys, folder.path, starts_branch, allowed)
    _check_new_values(config, list(changes) if stored else None)

    # If the user's loop ended early with `break`, only `resume=` trains further. Repeating the command does not.
    continues_after_break = status.loop_left_at is not None and config.resume is not None
    has_more_to_do = gives_more_work(changes) or continues_after_break
    batch_sizes = _batch_sizes_so_far(status, stored)
    return LaunchPlan(
        folder=folder,
        config=config,
        status=(status | origin).with_id(folder.path),
        history=History(status.launches, changes, world_size(), batch_sizes),
        parent=parent,
        is_finished=status.status == "finished" and not has_more_to_do,
    )


def check_is_same_project(mirrored: RunFolder, config: DictConfig) -> None:
    """Raise a Mistake if a run that has only its name and config in common with this launch was made by other code.

    In the folder that it was launched from, the code has just been edited, and the redone step decides.
    """
    if config.resume is not None or config.code in ("recorded", "current"):
        return
    code = load_code(mirrored.path / mirrored.status().latest_code)
    edited = edited_files_in_use(code, current_hashes(active_pin(), hashes_of(code)))
    if edited and not is_recorded_here(code):
        folder = json_in(code, SOURCE).get("cwd")
        raise Mistake(
            f"{mirrored.address} holds a run of another project: it was launched in {folder}, "
            f"and its code differs in {comma_list(edited)}. Choose another name or another mirror. "
            "If it is your run, add code=recorded or code=current."
        )


def _fetch_if_remote_is_ahead(folder: RunFolder, config: DictConfig, check: Callable[[RunFolder], object]) -> int:
    """Download the run from the URLs in `resume=` and `mirror=`, if it is further on there than in `folder`.

    Returns the newest step in the mirror, or 0. `check` is given each remote copy before it replaces anything.
    """
    mirror = None
    if config.mirror:
        mirror = mirror_of(config.mirror, folder.path)
    if is_url(config.resume):
        resumes_from_mirror = mirror is not None and mirror.url == config.resume.rstrip("/")
        if not resumes_from_mirror:
            fetch_run(Remote(config.resume), folder, check)
    if mirror is None:
        return 0
    return fetch_run(mirror, folder, check)


def _check_nothing_is_overwritten(folder: RunFolder, config: DictConfig) -> None:
    """Raise a Mistake if a folder that holds no run has files with the names that a run writes."""
    existing = [name for name in CONTENTS if (folder.path / name).exists()]
    if existing == ["config.yaml"] and config.resume is not None:
        return  # `resume=` on a folder with only a config starts the run of that config.
    if existing:
        raise Mistake(
            f"{folder.path} is not a run folder, and a run would overwrite its {comma_list(existing)}. "
            "Choose another folder."
        )


def _config_of_last_launch(folder: RunFolder, status: Status) -> dict[str, Any]:
    """Return the config that the last launch ran with.

    The launch's own copy is preferred to the top-level `config.yaml`, so that an edit of that file counts as a change.
    """
    last_launch = len(status.launches)
    if folder.config(last_launch):
        return folder.whole_config(last_launch)
    return folder.whole_config()


def _with_pins_recorded(status: Status, config: DictConfig, stored: dict[str, Any]) -> Status:
    """Add the *pins* to the status: the value of each `${now:…}` and `${hydra:…}` in the config.

    A continued run keeps its earlier values.
    """
    earlier_pins = {}
    if stored:
        earlier_pins = status.pins
    written = as_written(config)
    pins = find_pins({"now": written, "then": stored}, earlier_pins)
    if not pins:
        return status
    timestamped = {*status.timestamped, *timestamped_keys(written)}
    return status.replace(pins=pins, timestamped=sorted(timestamped))


def _choose_seed(config: DictConfig, stored: dict[str, Any]) -> int:
    """Return the run's seed. A null or negative seed asks for a random one, which later launches then reuse."""
    if config.seed is not None and config.seed >= 0:
        return config.seed
    if stored:
        return stored["seed"]
    return draw_seed()


def _fill_in_stored_defaults(config: DictConfig, stored: dict[str, Any], keeps_them: bool) -> None:
    """Decide what null means for the keys whose default has changed. A run that `keeps_them` goes on as it began."""
    if stored:
        stored["ema_warmup"] = bool(stored["ema_warmup"])  # The first release had no such key.
    if as_written(config)["ema_warmup"] is None:
        config.ema_warmup = stored["ema_warmup"] if keeps_them else True

    monitor = as_written(config)["monitor"]
    if keeps_them and monitor["metric"] == stored["monitor"]["metric"]:
        is_same_mode = stored["monitor"]["mode"] is None and monitor["mode"] == mode_from_name(monitor["metric"])
        if monitor["mode"] is None or is_same_mode:
            config.monitor.mode = stored["monitor"]["mode"]


def _check_new_values(config: DictConfig, changed_keys: list[str] | None) -> None:
    """Report what is wrong with the values that this launch brings in. For a new run, `changed_keys` is None."""
    written = flatten(as_written(config))
    if changed_keys is not None:
        written = {key: value for key, value in written.items() if key in changed_keys}
    secret_keys = remember_secrets(written)
    if secret_keys:
        message = (
            f"{comma_list(secret_keys)} seems to hold a secret, which would be stored in the run folder and in any "
            "mirror. Put it in an environment variable, and write ${oc.env:NAME} in its place."
        )
        report(Finding("secret_in_config", message))

    # A mode that comes from a YAML file or from a parent run may have been meant for another metric.
    metric, mode = config.monitor.metric, config.monitor.mode
    implied = mode_from_name(metric)
    is_opposite = metric and mode and implied not in (None, mode)
    if is_opposite and "monitor.metric" in written and config.resume is None and not is_typed("monitor.mode"):
        message = f"With monitor.mode={mode}, `best` would have the worst {metric}. Set monitor.mode={implied}."
        report(Finding("monitor_mode", message))


def _first_step(status: Status) -> int:
    """Return the step that the run began after: 0, or for a branch the step of its parent's checkpoint."""
    if status.parent is None:
        return 0
    return status.parent.step


def _died_before_first_save(folder: RunFolder, status: Status, stored: dict[str, Any], config: DictConfig) -> bool:
    """Return whether the run failed or was killed before it saved a step, and `config` starts it at the same point."""
    if status.status not in ("failed", "running"):
        return False
    newest_step = max([status.saved, *folder.checkpoints.steps()])
    if newest_step > _first_step(status):
        return False
    return stored["branch_from"] == as_written(config)["branch_from"]


def _allowed_changes(stored: dict[str, Any], config: DictConfig, starts_branch: bool) -> set[OnResume]:
    """Return the kinds of config key that this launch may change."""
    if starts_branch:
        return {FREE, WITH_RESUME, UNLESS_SCHEDULER}
    if config.resume is None:  # The command is only being repeated.
        return {FREE}
    stored_schedule = stored.get("schedule", {}).get("_target_", "")
    if _is_torch_scheduler(stored_schedule) or _is_torch_scheduler(config.schedule._target_):
        return {FREE, WITH_RESUME}
    return {FREE, WITH_RESUME, UNLESS_SCHEDULER}


def _is_torch_scheduler(target: str) -> bool:
    try:
        return is_scheduler(pkgutil.resolve_name(target))
    except (ImportError, AttributeError, ValueError):  # A stored schedule may have moved; then its new name decides.
        return False


def _batch_sizes_so_far(status: Status, stored: dict[str, Any]) -> list[list[int]]:
    """Return the batch sizes that the run has trained with, as in `Status.sizes`. The list is empty for a new run."""
    if status.sizes or not stored:
        return status.sizes
    size = OmegaConf.select(OmegaConf.create(stored), "batch.size", throw_on_resolution_failure=False)
    return first_batch_sizes({"batch": {"size": size}})
