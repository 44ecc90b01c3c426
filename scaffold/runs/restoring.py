"""Taking a run back to a checkpoint, under a config that may have changed since it was saved."""

from typing import Any

from omegaconf import DictConfig

from scaffold.checkpoint.manager import CheckpointManager
from scaffold.checkpoint.soundness import fall_back_to_sound
from scaffold.config.changes import check_past_steps
from scaffold.config.schema import UNLESS_SCHEDULER, alters_scores, alters_steps, on_resume
from scaffold.distributed import is_main
from scaffold.distributed.collectives import broadcast_object
from scaffold.errors import Mistake, listed
from scaffold.patterns import matches
from scaffold.runs.recorder import RunRecorder
from scaffold.runs.state import RunState
from scaffold.training import Learner


def step_to_continue_after(recorder: RunRecorder, config: DictConfig) -> int:
    """That of the newest sound checkpoint, or 0 for a new run. Every rank must call it."""
    folder = recorder.folder
    step = fall_back_to_sound(folder.checkpoints, shared_disk=config.distributed.strategy == "fsdp")
    saved = recorder.status.get("saved")
    if saved and not step:
        raise Mistake(
            f"{folder.path} was saved at step {saved}, but has no checkpoint. To start over, choose another name."
        )
    return step


def restore(
    run_state: RunState, step: int, checkpoints: CheckpointManager, recorder: RunRecorder, config: DictConfig
) -> dict[str, Any]:
    """Load a step's checkpoint into the run, and return its state. Every rank must call it."""
    if run_state.train.steps < step:
        raise Mistake(f"steps={run_state.train.steps} is fewer than the {step} that this run has done.")
    state = checkpoints.read(step, run_state.task_state.weights())
    parent = recorder.status.get("parent", {})
    is_branch_point = step == parent.get("step")
    saved_by = parent["launches"] if is_branch_point else state["progress"].get("launch", 0)
    changed_keys = recorder.changed_keys_since(saved_by)
    if {"skip_steps", "freeze_until"} & set(changed_keys):
        earlier = broadcast_object(recorder.folder.whole_config(saved_by or 1) if is_main() else None)
        order = run_state.train.order
        check_past_steps(earlier, config, step, order.epoch_length if order else None)

    learners = run_state.task_state.task.parts(Learner)
    has_new_schedule = is_branch_point and any(on_resume(key) is UNLESS_SCHEDULER for key in changed_keys)
    if has_new_schedule:
        for name in learners.keys() & state["task"].keys():
            state["task"][name]["scheduler"] = None
    data_changed = any(matches(key, "data") for key in changed_keys)
    run_state.load_state_dict(state, follows_config(state, recorder, config), data_changed, is_branch_point)
    checkpoints.continue_from(step, state)
    if has_new_schedule:
        for learner in learners.values():
            learner.restart_schedule(step)

    progress = run_state.progress
    if is_branch_point:  # A branch that differs from its parent is ranked by its own scores.
        has_best = broadcast_object(progress.best_step in checkpoints.directory.steps())
        if not has_best or any(map(alters_scores, changed_keys)):
            progress.best = {}
            progress.stale = 0
    return state


def follows_config(state: dict[str, Any], recorder: RunRecorder, config: DictConfig) -> bool:
    """Whether a tensor that the task's constructor makes, and no step changes, is to follow a changed config.

    It may copy a setting. With `init_from` it may copy those weights, which only the first launch loads.
    """
    launch = state["progress"].get("launch", 0)
    has_changed = any(map(alters_scores, recorder.changed_keys_since(launch)))
    return config.init_from is None and (has_changed or recorder.processes_changed_since(launch))


def check_changes_are_used(recorder: RunRecorder, step: int, saved_by: int) -> None:
    """For a run that has no step left to do: refuse to label it with values that no step has used."""
    changed_keys = recorder.changed_keys_since(saved_by) if saved_by else recorder.changes
    if unused := [key for key in changed_keys if alters_steps(key) and key not in ("steps", "epochs")]:
        raise Mistake(
            f"No step is left to use {listed(unused)} as changed after step {step}. "
            "Lengthen the run too, or go back to an earlier checkpoint with branch_from=."
        )
