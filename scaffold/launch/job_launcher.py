"""Start the jobs of a launch, in this process or in child processes, and tell the user how each one ended."""

import copy
import functools
import json
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from scaffold.base.pinning import Pin
from scaffold.base.signals import Signals
from scaffold.config.check import OwnKeys
from scaffold.config.resolve import convert
from scaffold.config.schema import KEYS
from scaffold.distributed.rendezvous import RankInfo, local_ranks
from scaffold.folder.status import Status
from scaffold.launch.compose import path_override
from scaffold.launch.micro_batch import with_micro_batch
from scaffold.launch.processes import LostContact, prepare_to_fork, set_up_child, supervise
from scaffold.records.log import append_to_log
from scaffold.runs.job import EXIT_FAILED, Job, Outcome, execute, record_failure
from scaffold.runs.run import Run
from scaffold.writers.console import say


@dataclass
class JobLauncher:
    """Runs the jobs of one launch. A job runs in this process, in one child process, or in a child for each rank."""

    train: Callable[[Run], None]
    own_keys: OwnKeys
    import_paths: list[str]
    rank_info: RankInfo | None  # of this process, if torchrun or srun started it
    is_command: bool  # False if `launch` was called with a list of overrides
    pin: Pin  # the code that the jobs run
    threads: int = field(default_factory=torch.get_num_threads)
    launched_at: float = field(default_factory=time.time)

    @property
    def is_main(self) -> bool:
        """Return whether this process prints and writes for the launch: it is rank 0, or the only one."""
        return self.rank_info is None or self.rank_info.rank == 0

    def processes(self, config: DictConfig) -> int:
        """Return the number of ranks that a job with this config has."""
        if self.rank_info is not None:
            return self.rank_info.world_size
        return read_before_checks(config, "distributed.nproc")

    def current_job(self, config: DictConfig) -> Job:
        """Describe the job that Hydra is running now, given the config that Hydra has passed for it."""
        hydra = HydraConfig.get()
        origin = Status(import_paths=self.import_paths, cwd=hydra.runtime.cwd, chdir=bool(hydra.job.chdir))
        choices = {group: option for group, option in hydra.runtime.choices.items() if not group.startswith("hydra/")}
        if choices:
            origin = origin.replace(choices=choices)
        threads = self.threads
        if self.rank_info is None:  # The ranks that we start share this process's cores.
            threads = max(threads // self.processes(config), 1)
        folder = Path(hydra.runtime.output_dir)
        return Job(self.train, config, self.own_keys, folder, threads, origin, self.pin, self.launched_at)

    def run(self, job: Job, signals: Signals) -> Outcome:
        """Run a launch's only job. A job with one rank runs in this process, where a debugger can reach it."""
        if self.rank_info is not None or self.processes(job.config) > 1:
            return self.run_in_children(job, "job", stop_signal=lambda: signals.first)
        outcome = execute(with_micro_batch(job, None, signals), None, signals)
        self._report(job, outcome)
        return outcome

    def run_in_children(self, job: Job, name: str, stop_signal: Callable[[], int]) -> Outcome:
        """Run a job in child processes. Once `stop_signal` returns a signal's number, they are sent that signal.

        `name` must differ between the jobs of a launch, because they may share one key-value store.
        """
        prepare_to_fork()
        processes = self.processes(job.config)
        ranks: Sequence[RankInfo | None]
        if self.rank_info is not None:
            ranks = [self.rank_info.for_job(name)]
        elif processes > 1:
            ranks, _store_server = local_ranks(processes, distributed_timeout(job.config))
        else:
            ranks = [None]

        work = functools.partial(_execute_in_child, job, HydraConfig.instance().cfg)
        try:
            outcome = supervise(work, ranks, stop_signal)
        except LostContact as error:
            self._report(job, Outcome(EXIT_FAILED, message=str(error)))
            if not self.is_main:  # Rank 0 may be the one that is gone.
                say(str(error), error=True)
            raise SystemExit(EXIT_FAILED) from None
        self._report(job, outcome)
        return outcome

    def from_main(self, name: str, compute: Callable[[], Any]) -> Any:
        """Return on every rank the JSON value that rank 0 computes. Each `name` serves once in a launch."""
        if self.rank_info is None:
            return compute()
        store = self.rank_info.store()
        if self.is_main:
            store.set(name, json.dumps(compute()))
        value = json.loads(store.get(name))
        store.add(f"{name}/read", 1)
        while self.is_main and store.add(f"{name}/read", 0) < self.rank_info.world_size:  # It may serve the store.
            time.sleep(0.02)
        return value

    def say_how_to_continue(self, *arguments: str) -> None:
        """Print the command that continues a stopped run or sweep. `arguments` are those after the script's name."""
        if not self.is_main:
            return
        if not self.is_command:
            say(f"To continue, launch with the overrides {list(arguments)}", error=True)
            return
        interpreter_words = len(sys.orig_argv) - len(sys.argv)
        program = sys.orig_argv[: interpreter_words + 1]  # such as ["python", "train.py"]
        command = shlex.join([*program, *arguments])
        condition = ""
        if self.rank_info is not None:
            condition = f" (under the same launcher, as {self.rank_info.world_size} processes)"
        say(f"To continue{condition}: {command}", error=True)

    def _report(self, job: Job, outcome: Outcome) -> None:
        """Print how a job has ended, and record a failure in its folder."""
        if not self.is_main:
            return
        if outcome.code == EXIT_FAILED or outcome.has_begun:
            record_failure(job, outcome.message)
        if outcome.message:
            say(outcome.message, error=True)
        if outcome.overrides_to_try:
            self.say_how_to_continue(*overrides_to_resume(job), *outcome.overrides_to_try)


def _execute_in_child(job: Job, hydra_config: Any, rank_info: RankInfo | None, signals: Signals) -> Outcome:
    set_up_child(job, hydra_config)
    outcome = execute(with_micro_batch(job, rank_info, signals), rank_info, signals)
    if rank_info is not None and rank_info.rank > 0 and outcome.code == EXIT_FAILED:
        with suppress(OSError):  # `record_failure` writes rank 0's log.
            append_to_log(job.folder, rank_info.rank, outcome.message)
    return outcome


def overrides_to_resume(job: Job) -> list[str]:
    """Return the overrides that resume a job. They include its mirror, so that they work on another machine too."""
    overrides = [path_override("resume", job.folder)]
    mirror = mirror_key(job.config)
    if mirror:
        overrides.append(path_override("mirror", mirror))
    return overrides


def distributed_timeout(config: DictConfig) -> float:
    """Return `distributed.timeout` from a config that has not been checked yet."""
    return read_before_checks(config, "distributed.timeout")


def mirror_key(config: DictConfig) -> str | None:
    """Return `mirror` from a config that has not been checked yet. A bad value gives None; the checks report it."""
    mirror = OmegaConf.select(config, "mirror", throw_on_resolution_failure=False)
    if isinstance(mirror, str):
        return mirror
    return None


def read_before_checks(config: DictConfig, key: str) -> Any:
    """Return one of the library's keys, converted to its type. Raises a Mistake if the value is not of that type."""
    config = copy.deepcopy(config)  # `convert` works in place.
    convert(config, key, KEYS[key].type)
    return OmegaConf.select(config, key)
