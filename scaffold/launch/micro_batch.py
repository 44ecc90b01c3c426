"""Find the largest micro-batch that fits in memory, for `batch.micro=auto`.

The search trains a copy of the task in a child process, so nothing that it changes, draws or allocates reaches the run.
Each rank searches on its own device, and the job takes the smallest result.
"""

import gc
import logging
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from scaffold.base.findings import FINDINGS, allowing
from scaffold.base.pinning import pinned
from scaffold.base.signals import Signals
from scaffold.building.build import Built, build
from scaffold.building.data import build_source
from scaffold.building.device import set_up_torch
from scaffold.checks.memory import is_out_of_memory
from scaffold.config.check import checked, for_one_process
from scaffold.config.schema import AUTO
from scaffold.distributed.rendezvous import RankInfo
from scaffold.errors import one_line
from scaffold.folder.folder import RunFolder
from scaffold.launch.processes import prepare_to_fork, set_up_child, supervise
from scaffold.runs.job import EXIT_FAILED, Job, Outcome
from scaffold.writers.console import say

SPARE_SHARE = 0.05  # of a GPU's memory, left for fragmentation and for NCCL
SMALLEST = 2  # BatchNorm cannot train on one sample, so 1 is not tried. It is the result if this does not fit.


def with_micro_batch(job: Job, rank_info: RankInfo | None, signals: Signals) -> Job:
    """Return the job with the result of the search, if it needs one. Call this before CUDA is used."""
    is_auto = str(OmegaConf.select(job.config, "batch.micro", throw_on_resolution_failure=False)).lower() == AUTO
    if not is_auto or any(RunFolder(job.folder).checkpoints.steps()):  # A run that has saved has stored the size.
        return job
    prepare_to_fork()
    search = partial(_search_in_child, job, HydraConfig.instance().cfg, rank_info)
    outcome = supervise(search, [None], stop_signal=lambda: signals.first)
    if rank_info is None or rank_info.rank == 0:
        if outcome.fitting_micro:
            say(f"A micro-batch of {outcome.fitting_micro} fits.")
        elif not signals.first:  # The launch itself explains an error in the config or the code.
            say(f"batch.micro=auto could not try a step, so batches are not split. {outcome.message}", error=True)
    return replace(job, fitting_micro=outcome.fitting_micro)


def _search_in_child(job: Job, hydra_config: Any, rank_info: RankInfo | None, _: None, signals: Signals) -> Outcome:
    set_up_child(job, hydra_config)
    logging.disable(logging.WARNING)
    place = (0, 1) if rank_info is None else (rank_info.local_rank, rank_info.world_size)
    try:
        with pinned(job.pin), allowing(FINDINGS):
            return Outcome(fitting_micro=_search(job, place, signals))
    except Exception as error:
        return Outcome(EXIT_FAILED, message=f"{type(error).__name__}: {one_line(error)}")


def _search(job: Job, place: tuple[int, int], signals: Signals) -> int | None:
    processes = place[1]
    config = for_one_process(checked(job.config, job.own_keys, processes))
    config.seed = max(config.seed or 0, 0)
    config.merge_with({"compile": False, "skip_steps": [], "batch": {"micro": None, "workers": 0}})
    if config.freeze_until is not None:  # The steps after it need the most.
        config.merge_with({"freeze": [], "freeze_until": None})
    device = set_up_torch(config, job.threads, *place)
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(1 - SPARE_SHARE, device)
    built = build(config, device, build_source(config))
    if built.data.train.batch_sampler is not None:
        raise ValueError("data.batch_sampler sets the sizes.")
    trained = [each for each in built.task.model.parameters() if each.requires_grad]
    _buckets = [torch.empty_like(each) for each in trained if processes > 1]  # DDP keeps a copy of the gradients.

    sizes = [size for _, size in built.data.train.plan.sizes]
    most = math.ceil(max(sizes) / processes)
    if config.determinism == "exact":  # Each process needs a whole micro-batch in every step.
        most = max(min(sizes) // processes, 1) if processes > 1 else most
    if most < SMALLEST or not _fits(built, SMALLEST, passes=2):  # This also creates the optimizer's state.
        return 1
    if _fits(built, most, passes=1 if most * processes >= max(sizes) else 2):
        return most
    fits, fails = SMALLEST, most
    while fails - fits > 1 and not signals.first:
        middle = (fits + fails) // 2
        fits, fails = (middle, fails) if _fits(built, middle, passes=2) else (fits, middle)
    return None if signals.first else fits


def _fits(built: Built, micro: int, passes: int) -> bool:
    """Return whether two steps work, each with this many passes. A second pass has the first one's gradients too."""
    batches = replace(built.data.train, size=micro * passes, micro=micro, stages=(), steps=2)
    try:
        for _, batch in batches.after():
            built.task.step(batch)
        return True
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    finally:
        batches.close()
    gc.collect()  # The error's frames held the activations.
    if built.task.recipe.device.type == "cuda":
        torch.cuda.empty_cache()
    return False
