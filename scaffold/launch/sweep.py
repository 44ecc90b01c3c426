"""A sweep: Hydra's sweeper and launcher choose and place the jobs; this checks, names and sums them up."""

import json
import math
import os
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from scaffold.distributed.meeting import launched_size, meet
from scaffold.errors import Failure, Mistake
from scaffold.files import locked
from scaffold.launch.compose import QUIET, Composer, without_hydra
from scaffold.launch.crew import Crew, override, timeout_of
from scaffold.launch.loader import FORGET
from scaffold.launch.naming import job_name
from scaffold.launch.preflight import is_grid, preflight
from scaffold.reports.records import find_runs
from scaffold.reports.summary import Summary
from scaffold.runs.changes import recorded
from scaffold.runs.folder import RunFolder, claimed, flatten
from scaffold.runs.job import FAILED
from scaffold.signals import catching, die_with_parent
from scaffold.writers.console import say


def run_sweep(crew: Crew, composer: Composer, overrides: list[str], config: DictConfig, folder: Path) -> int:
    """Returns the exit status."""
    if RunFolder(folder).holds_run():
        raise Mistake(f"{folder} holds a single run; choose another name for the sweep.")
    keys = preflight(crew, composer, config, overrides)
    existing = {_fingerprint(each.config): each.folder.path.name for each in find_runs([folder])}
    sweep = Sweep(crew, folder, keys, existing)
    OmegaConf.register_new_resolver("job_name", sweep.name_job, replace=True)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # for joblib's workers, which share the cores
    with claimed(folder) if crew.is_main else ExitStack(), catching(on_signal=sweep.halt) as signals:
        if crew.is_main:
            sweep.summary.add_keys(keys)
        try:
            composer.hydra.multirun(composer.name, sweep, [*QUIET, FORGET, *overrides])
            code = FAILED if not is_grid(config) and sweep.summary.has_failures() else 0  # A search hides them.
        except Failure:  # Hydra raises the first job's once the others have run.
            code = FAILED
        except Halted as halt:
            code = halt.code
        finally:
            sweep.stop_file.unlink(missing_ok=True)
        if crew.is_main:
            sweep.summary.write()
            say(f"\n{sweep.summary.ranking()}")
    if (code := 128 + signals.first if signals.first else code) > 128:
        named = [] if config.name is not None else [override("hydra.sweep.dir", folder)]
        crew.say_how_to_continue(*sys.argv[1:], *named)
    return code


class Halted(SystemExit):
    """No more jobs are to start. Hydra goes on to the next job after any plain Exception."""

    code: int


@dataclass
class Sweep:
    """The function that Hydra calls for each job, perhaps in another process or on another machine."""

    crew: Crew
    folder: Path
    keys: list[str]
    existing: dict[str, str]  # folders by config, so that a job is found again when a new key is swept
    leader: int = field(default_factory=os.getpid)
    token: str = field(default_factory=lambda: secrets.token_hex(4))

    def __post_init__(self) -> None:
        self.summary = Summary(self.folder)
        self.stop_file = self.folder / f".stop-{self.token}"  # how the leader reaches jobs elsewhere

    def __call__(self, config: DictConfig) -> float:
        """Run one job, and return its monitored metric."""
        crew, leading, parallel = self.crew, os.getpid() == self.leader, os.getppid() == self.leader
        if parallel:
            die_with_parent()
        elif not leading:  # a Slurm job, with its own cores and perhaps several tasks
            seat, _store = meet(timeout_of(config)) if launched_size() else (None, None)
            crew = replace(crew, seat=seat, threads=torch.get_num_threads())
        job, number = crew.job(config), HydraConfig.get().job.num
        if self.halted() and crew.seat is None:
            with suppress(OSError):
                job.folder.rmdir()
            return self._stop(128 + self.halted(), leading)
        if crew.is_main:
            say(f"\nJob {number + 1}: {job.folder.name}")
        with catching() as signals, self._own_gpu(parallel and crew.processes(config) == 1):
            outcome = crew.run(job, signals, lambda: signals.first or self.halted(), f"job{number}")
        if crew.is_main:
            self.summary.write()
        for received in signals.received:  # to the handler from before: the leader's, or submitit's, which requeues
            if leading or (callable(signal.getsignal(received)) and received != signal.SIGINT):
                signal.raise_signal(received)
        if outcome.interrupted and outcome.code > 128:
            return self._stop(outcome.code, leading)
        if outcome.code and config.stop_on_failure:
            if leading:
                raise Halted(FAILED)
            self.halt(signal.SIGTERM)
        if outcome.code:
            raise Failure(outcome.message)
        return math.nan if outcome.score is None else outcome.score

    def halt(self, number: int) -> None:
        self.stop_file.write_text(str(int(number)))

    def halted(self) -> int:
        """The signal that stopped the sweep, or 0."""
        return int(self.stop_file.read_text() or 0) if self.stop_file.exists() else 0

    def name_job(self, *, _root_: DictConfig) -> str:
        chosen = OverridesParser.create().parse_overrides(list(_root_.hydra.overrides.task))
        values = {each.key_or_group: each.value() for each in chosen if each.key_or_group in self.keys}
        return self.existing.get(_fingerprint(flatten(recorded(without_hydra(_root_))))) or job_name(values)

    def _stop(self, code: int, leading: bool) -> float:
        if leading:
            raise Halted(code)
        raise Failure("The sweep was stopped.")  # A SystemExit would make joblib kill jobs that are still saving.

    @contextmanager
    def _own_gpu(self, wanted: bool) -> Iterator[None]:
        """Show a parallel job one GPU: the first that has the fewest jobs."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count() if wanted else 0)))
        with ExitStack() as stack:
            for slot in count() if wanted and len(gpus) > 1 else ():
                with suppress(BlockingIOError):
                    stack.enter_context(locked(self.folder / f".gpu-{slot}"))
                    stack.enter_context(mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=gpus[slot % len(gpus)]))
                    break
            yield


def _fingerprint(flat: dict[str, Any]) -> str:
    return json.dumps(flat | {"name": None}, sort_keys=True, default=str)
