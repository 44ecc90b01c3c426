"""What to try when memory has run out, by where that happened."""

import traceback
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig

from scaffold.base.imports import is_installed
from scaffold.errors import one_line
from scaffold.training import Learner, Task
from scaffold.training.evaluation import Evaluator, evaluate_set
from scaffold.training.optimizers import Updater

SHARDING = ["distributed=fsdp"]


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU and on MPS, torch raises a plain RuntimeError for it."""
    is_plain = type(error) is RuntimeError and any(
        words in str(error) for words in ("t allocate memory", "out of memory")
    )
    return is_plain or isinstance(error, torch.OutOfMemoryError | MemoryError)


def advice_on_memory(error: Exception, config: DictConfig) -> tuple[str, list[str]]:
    """A message, and the overrides to try, if any will do."""
    frames = {frame.f_code: frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)}
    if in_pass := frames.get(Evaluator._call.__code__):
        where, (advice, overrides) = "an evaluation's forward pass", _for_evaluation(in_pass)
    elif evaluate_set.__code__ in frames:
        where, advice, overrides = "an evaluation", 'Return smaller "outputs", or move them with `.cpu()`.', []
    elif Updater.step.__code__ in frames:
        where, advice, overrides = "the optimizer's step", "Its state is too large: shard it over more GPUs.", SHARDING
    elif in_step := frames.get(Learner.update.__code__) or frames.get(Task.step.__code__):
        where, (advice, overrides) = f"step {in_step['batch'].step}", _for_training(in_step["batch"], config)
    else:
        return "".join(traceback.format_exception(error)).rstrip(), []
    last = traceback.extract_tb(error.__traceback__)
    own = [
        frame
        for frame in last
        if not is_installed(frame.filename) and "scaffold" not in Path(frame.filename).parts[-3:]
    ]
    line = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {one_line(error)}\nMemory ran out in {where}{line}. {advice}", overrides


def _for_evaluation(variables: dict[str, Any]) -> tuple[str, list[str]]:
    size = variables["micro"].size
    if variables["self"].batches.lists:
        return "Give data.eval_batch_sampler a smaller budget.", []
    if size == 1:
        return "Even one sample is too much; try a lower precision, or shorter samples.", []
    return "A smaller batch.eval gives the same scores.", [f"batch.eval={size // 2}"]


def _for_training(batch: Any, config: DictConfig) -> tuple[str, list[str]]:
    size = max((micro.size for micro in batch.micros), default=1)
    if size > 1 and not batch.has_own_sizes:
        return "A smaller batch.micro makes the same step in more passes.", [f"batch.micro={size // 2}"]
    smaller = "Give data.batch_sampler a smaller budget. " if batch.has_own_sizes else ""
    if not config.distributed.activation_checkpointing:
        advice = "Activation checkpointing recomputes the model's blocks in the backward pass."
        return smaller + advice, ["distributed.activation_checkpointing=true"]
    return smaller + "The model may need to be sharded over more GPUs.", SHARDING
