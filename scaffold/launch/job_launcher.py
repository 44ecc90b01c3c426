"""Handing a job to the processes that are to run it."""

import ctypes
import functools
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import imageio.v3 as imageio
import numpy as np
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from omegaconf import DictConfig

from scaffold.config.check import OwnKeys
from scaffold.config.schema import KEYS
from scaffold.config.values import convert
from scaffold.distributed.rendezvous import RankInfo, local_ranks
from scaffold.env import packages
from scaffold.launch.supervisor import LostContact, supervise
from scaffold.runs.job import FAILED, Job, Outcome, execute, record_failure
from scaffold.runs.logs import append_to_log
from scaffold.runs.run import Run
from scaffold.runs.surroundings import add_import_paths
from scaffold.signals import Signals
from scaffold.torch_adapter import preload_compiler
from scaffold.writers.console import say

OMP_PAUSE_SOFT = 1


@dataclass
class JobLauncher:
    """Runs the jobs of one launch: in this process, as its child, or as several children that it starts."""

    train: Callable[[Run], None]
    own_keys: OwnKeys
    import_paths: list[str]
    rank_info: RankInfo | None  # of this process, if torchrun or srun started it
    is_command: bool  # as opposed to a call with a list of overrides
    threads: int = field(default_factory=torch.get_num_threads)
    launched_at: float = field(default_factory=time.time)

    @property
    def is_main(self) -> bool:
        """Whether this is the one process of the launch that prints and records outcomes."""
        return self.rank_info is None or self.rank_info.rank == 0

    def processes(self, config: DictConfig) -> int:
        """How many ranks a job with this config has."""
        return self.rank_info.world_size if self.rank_info else _distributed_key(config, "nproc")

    def current_job(self, config: DictConfig) -> Job:
        """The job that Hydra is running now."""
        runtime = HydraConfig.get().runtime
        origin: dict[str, Any] = {"import_paths": self.import_paths, "cwd": runtime.cwd}
        origin["chdir"] = bool(HydraConfig.get().job.chdir)
        choices = {group: option for group, option in runtime.choices.items() if not group.startswith("hydra/")}
        if choices:
            origin["choices"] = choices
        threads = self.threads if self.rank_info else max(self.threads // self.processes(config), 1)
        return Job(self.train, config, self.own_keys, Path(runtime.output_dir), threads, origin, self.launched_at)

    def run(self, job: Job, signals: Signals) -> Outcome:
        """Run a launch's only job. A single process is this one, where a debugger can reach it."""
        if self.rank_info is None and self.processes(job.config) == 1:
            return self._report(job, execute(job, None, signals))
        return self.run_in_children(job, "job", stop_signal=lambda: signals.first)

    def run_in_children(self, job: Job, name: str, stop_signal: Callable[[], int]) -> Outcome:
        """Run a job in child processes, and send them the signal that `stop_signal` returns, once it returns one."""
        prepare_to_fork()
        ranks: list[Any] = [self.rank_info.for_job(name) if self.rank_info else None]
        if self.rank_info is None and self.processes(job.config) > 1:
            ranks, _store_server = local_ranks(self.processes(job.config), distributed_timeout(job.config))
        work = functools.partial(_execute_in_child, job, HydraConfig.instance().cfg)
        try:
            return self._report(job, supervise(work, ranks, stop_signal))
        except LostContact as error:
            self._report(job, Outcome(FAILED, message=str(error)))
            if not self.is_main:  # Rank 0 may be the one that is gone.
                say(str(error), error=True)
            raise SystemExit(FAILED) from None

    def say_how_to_continue(self, *arguments: str) -> None:
        """Print the command that was typed, with these arguments in the place of its own."""
        program = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        where = f" (under the same launcher, as {self.rank_info.world_size} processes)" if self.rank_info else ""
        if self.is_main and self.is_command:
            say(f"To continue{where}: {shlex.join([*program, *arguments])}", error=True)
        elif self.is_main:
            say(f"To continue, launch with the overrides {list(arguments)}", error=True)

    def _report(self, job: Job, outcome: Outcome) -> Outcome:
        if self.is_main and outcome.code == FAILED:
            record_failure(job, outcome.message)
        if self.is_main and outcome.message:
            say(outcome.message, error=True)
        return outcome


def prepare_to_fork() -> None:
    """Do once here what every child would otherwise spend seconds on."""
    preload_compiler()
    imageio.imwrite("<bytes>", np.zeros((1, 1), np.uint8), extension=".png")  # This loads all of Pillow's formats.
    packages()
    sys.stdout.flush()
    # If torch has computed in this process, as in a notebook, a fork would wait for OpenMP threads that it lacks.
    if sys.platform == "linux" and (end_threads := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        end_threads(OMP_PAUSE_SOFT)


def distributed_timeout(config: DictConfig) -> float:
    """`distributed.timeout`, which the launcher needs before the config has been checked."""
    return _distributed_key(config, "timeout")


def _distributed_key(config: DictConfig, name: str) -> Any:
    convert(config, f"distributed.{name}", KEYS[f"distributed.{name}"].type)
    return config.distributed[name]


def _execute_in_child(job: Job, hydra_config: Any, rank_info: RankInfo | None, signals: Signals) -> Outcome:
    add_import_paths(job.origin["import_paths"])
    if not HydraConfig.initialized():  # A child that was spawned, rather than forked, has inherited nothing.
        setup_globals()
        HydraConfig.instance().set_config(hydra_config)
    outcome = execute(job, rank_info, signals)
    if rank_info and rank_info.rank > 0 and outcome.code == FAILED:
        with suppress(OSError):
            append_to_log(job.folder, rank_info.rank, outcome.message)
    return outcome
