"""The processes of a launch, and how a job is handed to them."""

import functools
import importlib
import shlex
import sys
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
from omegaconf import DictConfig, OmegaConf

from scaffold.distributed.meeting import Seat, host
from scaffold.env import packages
from scaffold.errors import Mistake
from scaffold.launch.supervise import LostContact, supervise
from scaffold.runs.job import FAILED, Job, Outcome, execute, record_failure
from scaffold.runs.logs import log_path
from scaffold.runs.run import Run
from scaffold.runs.stored import add_import_paths
from scaffold.signals import Signals
from scaffold.writers.console import say


@dataclass
class Crew:
    train: Callable[[Run], None]
    declared: dict[str, Any]
    import_paths: list[str]
    seat: Seat | None  # this process's, under torchrun or srun
    threads: int = field(default_factory=torch.get_num_threads)

    @property
    def is_main(self) -> bool:
        return self.seat is None or self.seat.rank == 0

    def processes(self, config: DictConfig) -> int:
        nproc = config.distributed.nproc
        return self.seat.size if self.seat else nproc if isinstance(nproc, int) and nproc > 0 else 1

    def job(self, config: DictConfig) -> Job:
        """The job that Hydra is running now."""
        runtime = HydraConfig.get().runtime
        choices = {group: name for group, name in runtime.choices.items() if not group.startswith("hydra/")}
        origin = {"import_paths": self.import_paths} | ({"choices": choices} if choices else {})
        threads = self.threads if self.seat else max(self.threads // self.processes(config), 1)
        return Job(self.train, config, self.declared, Path(runtime.output_dir), threads, origin)

    def run(self, job: Job, signals: Signals, stop: Callable[[], int] | None = None, name: str = "") -> Outcome:
        """Run a job, record its failure if it fails, and say how it ended. A `stop` asks for a child process."""
        processes, lost = self.processes(job.config), None
        if processes == 1 and stop is None and self.seat is None:
            outcome = execute(job, None, signals)  # in this process, where a debugger can reach it
        else:
            prepare_to_fork()
            seats: list[Any] = [self.seat and self.seat.within(name or "job")]
            if self.seat is None and processes > 1:
                seats, _server = host(processes, timeout_of(job.config))
            try:
                work = functools.partial(_work, job, HydraConfig.instance().cfg)
                outcome = supervise(work, seats, stop or (lambda: signals.first))
            except LostContact as error:
                outcome, lost = Outcome(FAILED, message=str(error)), error
        if self.is_main and outcome.code == FAILED:
            record_failure(job, outcome.message)
        if outcome.message and (self.is_main or lost):
            say(outcome.message, error=True)
        if lost:
            raise SystemExit(FAILED)
        return outcome

    def say_how_to_continue(self, *arguments: str) -> None:
        typed = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]  # up to the first argument
        where = f" (under the same launcher, as {self.seat.size} processes)" if self.seat else ""
        if self.is_main:
            say(f"To continue{where}: {shlex.join([*typed, *arguments])}", error=True)


def prepare_to_fork() -> None:
    """Do once here what every child would otherwise spend seconds on."""
    importlib.import_module("torch._dynamo")  # which the first optimizer imports
    imageio.imwrite("<bytes>", np.zeros((1, 1), np.uint8), extension=".png")  # which loads all of Pillow's formats
    packages()
    sys.stdout.flush()


def timeout_of(config: DictConfig) -> float:
    timeout = OmegaConf.select(config, "distributed.timeout", default=1800)  # absent while `distributed` is swept
    if not isinstance(timeout, int | float) or timeout <= 0:
        raise Mistake(f"distributed.timeout={timeout} must be a number above 0.")
    return timeout


def override(key: str, path: Path) -> str:
    """`key=path`, quoted if Hydra would otherwise read part of the path as syntax."""
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    if all(each.isascii() and (each.isalnum() or each in "/._-") for each in text):
        return f"{key}={text}"
    return "{}='{}'".format(key, text.replace("'", r"\'").replace("${", r"\${"))


def enter_job(hydra: Any, import_paths: list[str]) -> None:
    """Give a process that was spawned, rather than forked, what its parent had set up."""
    add_import_paths(import_paths)
    if not HydraConfig.initialized():
        setup_globals()
        HydraConfig.instance().set_config(hydra)


def _work(job: Job, hydra: Any, seat: Seat | None, signals: Signals) -> Outcome:
    enter_job(hydra, job.origin["import_paths"])
    outcome = execute(job, seat, signals)
    if seat and seat.rank and outcome.code == FAILED:
        with suppress(OSError), log_path(job.folder, seat.rank).open("a", encoding="utf-8") as file:
            file.write(outcome.message + "\n")
    return outcome
