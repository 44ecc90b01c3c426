"""Advice for a run that has run out of memory, based on where that happened."""

import traceback
from pathlib import Path
from typing import Any, NamedTuple

import torch
from omegaconf import DictConfig

from scaffold.base.imports import is_installed
from scaffold.errors import one_line
from scaffold.training import Batch, Learner, Task
from scaffold.training.evaluation import Evaluator, evaluate_set
from scaffold.training.updater import Updater

SHARDING = ["distributed=fsdp"]


class _Advice(NamedTuple):
    text: str
    overrides: list[str]  # to try in the next launch


def is_out_of_memory(error: Exception) -> bool:
    """Return whether an error means that memory ran out. On a CPU and on MPS, torch raises a plain RuntimeError."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if type(error) is not RuntimeError:
        return False
    return "t allocate memory" in str(error) or "out of memory" in str(error)


def advice_on_memory(error: Exception, config: DictConfig) -> tuple[str, list[str]]:
    """Return the message to show, and the overrides that may solve the problem."""
    # The local variables of each function in the traceback, by its code object.
    frames = {frame.f_code: frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)}
    in_evaluation_pass = frames.get(Evaluator._call.__code__)
    in_step = frames.get(Learner.update.__code__) or frames.get(Task.step.__code__)
    if in_evaluation_pass:
        place = "an evaluation's forward pass"
        advice = _advice_for_evaluation(in_evaluation_pass)
    elif evaluate_set.__code__ in frames:
        place = "an evaluation"
        advice = _Advice('Return smaller "outputs", or move them with `.cpu()`.', [])
    elif Updater.step.__code__ in frames:
        place = "the optimizer's step"
        advice = _Advice("Its state is too large: shard it over more GPUs.", SHARDING)
    elif in_step:
        place = f"step {in_step['batch'].step}"
        advice = _advice_for_training(in_step["batch"], config)
    else:
        return "".join(traceback.format_exception(error)).rstrip(), []
    cause = f"{type(error).__name__}: {one_line(error)}"
    return f"{cause}\nMemory ran out in {place}{_last_user_line(error)}. {advice.text}", advice.overrides


def _last_user_line(error: Exception) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if not is_installed(frame.filename) and "scaffold" not in path.parts[-3:]:
            return f" ({path.name}, line {frame.lineno})"
    return ""


def _advice_for_evaluation(variables: dict[str, Any]) -> _Advice:
    size = variables["micro"].size
    if variables["self"].batches.lists:
        return _Advice("Give data.eval_batch_sampler a smaller budget.", [])
    if size == 1:
        return _Advice("Even one sample is too much; try a lower precision, or shorter samples.", [])
    return _Advice("A smaller batch.eval gives the same metrics.", [f"batch.eval={size // 2}"])


def _advice_for_training(batch: Batch, config: DictConfig) -> _Advice:
    size = max((micro.size for micro in batch.micros), default=1)
    if size > 1 and not batch.has_own_sizes:
        return _Advice("A smaller batch.micro makes the same step in more passes.", [f"batch.micro={size // 2}"])
    text = "Give data.batch_sampler a smaller budget. " if batch.has_own_sizes else ""
    if config.distributed.activation_checkpointing:
        return _Advice(text + "The model may need to be sharded over more GPUs.", SHARDING)
    text += "Activation checkpointing recomputes the model's blocks in the backward pass."
    return _Advice(text, ["distributed.activation_checkpointing=true"])
