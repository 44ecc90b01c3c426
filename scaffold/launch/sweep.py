"""A sweep: Hydra's sweeper and launcher choose and place the jobs; this checks, names and sums them up."""

import hashlib
import json
import math
import os
import re
import secrets
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

from scaffold.base.formats import flatten, read_record
from scaffold.base.remote import StoreError
from scaffold.base.secrecy import masked_by_form, masked_value
from scaffold.base.signals import Signals, catching, die_with_parent
from scaffold.building.build import build
from scaffold.building.data import build_source, check_batch_fits_processes
from scaffold.building.device import choose_device
from scaffold.building.origins import initial_weights
from scaffold.building.stored import add_import_paths
from scaffold.checks.trial_evaluation import check_before_training
from scaffold.config.changes import as_stored
from scaffold.config.check import checked, for_one_process
from scaffold.config.resolve import as_written
from scaffold.distributed.rendezvous import external_world_size, rendezvous
from scaffold.errors import Failure, Mistake
from scaffold.files import locked, write_text
from scaffold.folder.folder import RunFolder, lock_folder
from scaffold.folder.status import Status
from scaffold.launch.compose import QUIET, Composer, as_job, path_override, without_hydra
from scaffold.launch.hydra_adapter import FORGET_JOBS, grid_points, register_resolver
from scaffold.launch.processes import JobLauncher, distributed_timeout, mirror_key, prepare_to_fork, supervise
from scaffold.mirror.fetch import fetch_sweep
from scaffold.mirror.mirror import mirror_of, send_sweep
from scaffold.reports.records import find_runs
from scaffold.reports.summary import Summary
from scaffold.runs.job import EXIT_BAD_INPUT, EXIT_FAILED, Outcome
from scaffold.runs.loop import EXIT_PAUSED
from scaffold.runs.plan import Parent
from scaffold.writers.console import say

MOST_POINTS = 100_000
# Points that agree in these keys are built only once: building every point could take as long as training it.
BUILD_KEYS = (
    "data",
    "monitor",
    "branch_from",
    "init_from",
    "init_skip",
    "freeze",
    "device",
    "task._target_",
    "model._target_",
)
LONGEST_WORDS = 80  # characters of a job's name, before its digest


def run_sweep(
    launcher: JobLauncher, composer: Composer, overrides: list[str], config: DictConfig, folder: Path
) -> Outcome:
    if RunFolder(folder).holds_run():
        raise Mistake(f"{folder} holds a single run; choose another name for the sweep.")
    preflight(launcher, composer, config, overrides)
    swept_keys = swept_keys_of(composer, config, overrides)
    mirror = mirror_key(config)
    remote = mirror_of(mirror, folder) if mirror and launcher.is_main and "mirror" not in swept_keys else None
    mirrored_keys = []
    if remote:
        with lock_folder(folder):
            mirrored_keys = fetch_sweep(remote, folder)
    sweep = Sweep(launcher, folder, swept_keys)
    register_resolver("job_name", sweep.name_job)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # joblib's workers share the cores, so they must not spin.
    with lock_folder(folder) if launcher.is_main else nullcontext(), catching(on_signal=sweep.halt) as signals:
        if launcher.is_main:
            sweep.summary.add_keys([*swept_keys, *mirrored_keys], list(config.average_over))
        if remote:
            send_sweep(remote, folder)
        try:
            code = _run_jobs(sweep, composer, overrides, is_search=not is_grid(config))
        finally:
            sweep.halt_file.unlink(missing_ok=True)
        if launcher.is_main:
            sweep.summary.write()
            say(f"\n{sweep.summary.ranking()}")
        if remote:
            try:
                send_sweep(remote, folder)
            except StoreError as error:
                say(f"The summary is not in the mirror. {error}", error=True)
    if signals.first:
        code = 128 + signals.first
    if code > 128 or code == EXIT_PAUSED:
        is_named = isinstance(as_written(config)["name"], str | int) and "${now:" not in str(as_written(config))
        typed = sys.argv[1:] if launcher.is_command else ["-m", *overrides[:-1]]
        launcher.say_how_to_continue(*typed, *([] if is_named else [path_override("hydra.sweep.dir", folder)]))
        return Outcome(code, interrupted=True)
    return Outcome(code, message="A job of the sweep has failed." if code else "")


def _run_jobs(sweep: "Sweep", composer: Composer, overrides: list[str], is_search: bool) -> int:
    """Returns the exit status. Hydra raises the error of the first job that had one, once the others have run."""
    try:
        composer.hydra.multirun(composer.name, sweep, [*QUIET, FORGET_JOBS, *overrides])
    except Halted as halted:
        return halted.code
    except Paused:
        return EXIT_FAILED if sweep.summary.has_failures() else EXIT_PAUSED
    except Failure:
        return EXIT_FAILED
    except RuntimeError as error:
        if not type(error).__module__.startswith("submitit"):
            raise
        say(f"Slurm has refused or ended a job: {error}", error=True)
        return EXIT_FAILED
    return EXIT_FAILED if is_search and sweep.summary.has_failures() else 0  # A search hides its jobs' errors.


class Paused(Failure):
    """A job has stopped at `stop_at` or `max_minutes`."""


class Halted(SystemExit):
    """No more jobs are to start. After any plain Exception, Hydra would go on to the next job."""

    code: int


class Sweep:
    """The function that Hydra calls for each job: in the sweep's leading process, a joblib worker or a Slurm job."""

    def __init__(self, launcher: JobLauncher, folder: Path, swept_keys: list[str]) -> None:
        self.launcher = launcher
        self.folder = folder
        self.swept_keys = swept_keys
        self.summary = Summary(folder)
        self.leader_pid = os.getpid()
        self.halt_file = folder / f".stop-{secrets.token_hex(4)}"  # how the leader reaches jobs in other processes
        # A job's name changes when a further key is swept, so earlier jobs are found again by their config.
        self.names_by_config: dict[str, list[str]] = {}
        for run in find_runs([folder]):
            self.names_by_config.setdefault(self._identity(run.config), []).append(run.folder.path.name)

    def __call__(self, config: DictConfig) -> float:
        launcher = self.launcher
        in_joblib_worker = os.getppid() == self.leader_pid
        in_slurm_job = not in_joblib_worker and not self._in_leader()
        if in_joblib_worker:
            die_with_parent(self.leader_pid)
        if in_slurm_job:  # It has its own cores and its own clock, and perhaps several tasks.
            launcher = replace(launcher, rank_info=None, threads=torch.get_num_threads(), launched_at=time.time())
            if external_world_size():
                launcher.rank_info, _store_server = rendezvous(distributed_timeout(config))
        job = launcher.current_job(config)
        number = HydraConfig.get().job.num
        if launcher.rank_info is None and self.halt_signal():
            self._leave(128 + self.halt_signal(), unused_folder=job.folder)
        if in_joblib_worker and time.time() > job.deadline:
            self._leave(EXIT_PAUSED, unused_folder=job.folder)
        if launcher.is_main:
            _mask_secrets(self.folder / "multirun.yaml")
            say(f"\nJob {number + 1}: {job.folder.name}")
        shares_gpus = in_joblib_worker and launcher.processes(config) == 1
        with catching() as signals, self._one_gpu() if shares_gpus else nullcontext():
            outcome = launcher.run_in_children(job, f"job{number}", lambda: signals.first or self.halt_signal())
        if launcher.is_main:
            self.summary.write()
        self._pass_on(signals)
        if in_slurm_job and signal.SIGTERM in signals.received and "SLURM_JOB_ID" in os.environ:
            # Slurm requeues a job that it has preempted. A result would make submitit take the job for ended.
            os._exit(outcome.code)
        if outcome.code > 128 or outcome.out_of_time:
            self._leave(outcome.code)
        if outcome.interrupted:
            raise Paused(outcome.message)
        if outcome.code and config.stop_on_failure:
            if self._in_leader():
                raise Halted(EXIT_FAILED)
            self.halt(signal.SIGTERM)
        if outcome.code:
            raise Failure(outcome.message)
        return math.nan if outcome.score is None else outcome.score

    def halt(self, signal_number: int) -> None:
        """Have the running jobs save and stop, and no more start."""
        self.halt_file.write_text(str(int(signal_number)))

    def halt_signal(self) -> int:
        return int(self.halt_file.read_text() or 0) if self.halt_file.exists() else 0

    def name_job(self, *, _root_: DictConfig) -> str:
        """The resolver `${job_name:}`. OmegaConf passes the job's whole config as `_root_`."""
        overrides = OverridesParser.create().parse_overrides(list(_root_.hydra.overrides.task))
        values = {item.key_or_group: item.value() for item in overrides if item.key_or_group in self.swept_keys}
        identity = self._identity(flatten(as_stored(without_hydra(_root_))))
        names = self.names_by_config.get(identity, [])
        return names[0] if names and job_name(values) not in names else job_name(values)

    def _identity(self, flat_config: dict[str, Any]) -> str:
        filled = flatten(self.launcher.own_keys.defaults) | flat_config
        comparable = {
            key: value for key, value in filled.items() if value != {} and key not in ("name", "average_over", "mirror")
        }
        return json.dumps(comparable, sort_keys=True, default=str)

    def _in_leader(self) -> bool:
        return os.getpid() == self.leader_pid

    def _pass_on(self, signals: Signals) -> None:
        """Now that the job has saved, give its signals to the leader's handler, or to submitit's, which requeues."""
        for number in signals.received:
            if self._in_leader() or (callable(signal.getsignal(number)) and number != signal.SIGINT):
                signal.raise_signal(number)

    def _leave(self, code: int, unused_folder: Path | None = None) -> NoReturn:
        if unused_folder:
            with suppress(OSError):
                unused_folder.rmdir()
        if self._in_leader():
            raise Halted(code)
        # A SystemExit would make joblib kill jobs that are still saving.
        raise (Paused if code == EXIT_PAUSED else Failure)("The sweep was stopped.")

    @contextmanager
    def _one_gpu(self) -> Iterator[None]:
        """Show a parallel job only one GPU: the first of those that have the fewest jobs."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(index) for index in range(torch.cuda.device_count())]
        with ExitStack() as stack:
            for slot in count() if len(gpus) > 1 else ():
                with suppress(BlockingIOError):  # Another job holds this slot.
                    stack.enter_context(locked(self.folder / f".gpu-{slot}"))
                    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[slot % len(gpus)]
                    stack.callback(os.environ.update, CUDA_VISIBLE_DEVICES=",".join(gpus))
                    break
            yield


def _mask_secrets(path: Path) -> None:
    """Hydra's sweeper stores the config and the overrides in this file, which nothing needs for a resume."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    if masked_by_form(text) != text:
        write_text(path, OmegaConf.to_yaml(masked_value("", read_record(path))))


def is_grid(sweep: DictConfig) -> bool:
    """Whether the sweep's points are known in advance, as opposed to picked by a search."""
    return "BasicSweeper" in sweep.hydra.sweeper._target_


def swept_keys_of(composer: Composer, sweep: DictConfig, overrides: list[str]) -> list[str]:
    keys = sorted(
        {item.key_or_group for item in _job_overrides(composer, sweep, overrides) if item.is_sweep_override()}
    )
    if "name" in keys:
        raise Mistake("name= names the whole sweep, so it cannot be swept.")
    return keys


def preflight(launcher: JobLauncher, composer: Composer, sweep: DictConfig, overrides: list[str]) -> None:
    """Raise a Mistake if any point has one. Of a search, only what all its points share can be checked."""
    parsed = _job_overrides(composer, sweep, overrides)
    if not is_grid(sweep):
        parsed = [override for override in parsed if not override.is_sweep_override()]
    with composer.short_errors([]):
        _check_grid([override for override in parsed if override.is_discrete_sweep()])
        points = grid_points(parsed)
    prepare_to_fork()
    # In a child process, because checking imports the user's code and may touch the GPU.
    outcome = supervise(partial(_check_points, launcher, composer, sweep, points), [None], stop_signal=lambda: 0)
    if outcome.code:
        raise Mistake(outcome.message)


def _job_overrides(composer: Composer, sweep: DictConfig, overrides: list[str]) -> list[Override]:
    from_files = [f"{key}={value}" for key, value in (sweep.hydra.sweeper.get("params") or {}).items()]
    return [override for override in composer.parse(from_files + overrides) if not override.is_hydra_override()]


def _check_grid(swept: list[Override]) -> None:
    counts = {override.key_or_group: _count_values(override) for override in swept}
    if math.prod(counts.values()) > MOST_POINTS:
        raise Mistake(f"This sweep has {math.prod(counts.values()):,} points, more than the limit of {MOST_POINTS:,}.")
    for override in swept:
        key = override.key_or_group
        names = Counter(job_name({key: value}) for value in override.sweep_iterator())
        if len(names) < names.total():
            advice = " For several seeds, write seed=range(3)." if key == "seed" else ""
            raise Mistake(f"{override.input_line} has a value twice, and those points would be one job.{advice}")


def _count_values(override: Override) -> int:
    values: Any = override.value()
    if override.is_range_sweep():  # It may be too long to go through.
        if values.step == 0:
            raise Mistake(f"{override.input_line} has a step of 0.")
        return max(math.ceil((values.stop - values.start) / values.step), 0)
    return len(list(override.sweep_iterator()))


def _check_points(
    launcher: JobLauncher, composer: Composer, sweep: DictConfig, points: list[list[str]], *_: object
) -> Outcome:
    add_import_paths(launcher.import_paths)
    setup_globals()
    jobs_run_here = launcher.rank_info is None and "submitit" not in sweep.hydra.launcher._target_
    jobs_run_here &= not sweep.hydra.job.chdir  # Paths would lead from the job's folder, which is not there yet.
    built = set()
    for number, point in enumerate(points):
        try:
            config = as_job(composer.compose_job(sweep, point), Path.cwd(), number)
            config = checked(config, launcher.own_keys, launcher.processes(config))
            check_batch_fits_processes(config, launcher.processes(config))
            _check_direction(sweep, config)
            build_values = tuple(str(OmegaConf.select(config, key)) for key in BUILD_KEYS)
            if jobs_run_here and build_values not in built:
                built.add(build_values)
                _try_building(config, composer)
        except Mistake as error:
            return Outcome(EXIT_BAD_INPUT, message=f"{error}\n(in the job with {' '.join(point) or 'no overrides'})")
        except Exception:  # An error in the user's code is that job's failure, with its traceback in its log.
            continue
    return Outcome()


def _check_direction(sweep: DictConfig, config: DictConfig) -> None:
    direction = str(sweep.hydra.sweeper.get("direction", "")).rpartition(".")[2]  # Optuna's is an enum.
    if direction.endswith("imize") and not direction.startswith(config.monitor.mode):
        raise Mistake(
            f"hydra.sweeper.direction={direction} contradicts monitor.mode={config.monitor.mode}, by which each job "
            "picks its score. Set only monitor.mode and monitor.metric."
        )


def _try_building(config: DictConfig, composer: Composer) -> None:
    config = for_one_process(config)
    config.seed = max(config.seed or 0, 0)
    config.compile = False
    device = choose_device(config.device, local_rank=0, processes=1)
    parent = composer.parents.get(str(config.branch_from))
    if parent and not parent.is_recalled:
        with ExitStack() as stack:
            Parent.find(config.branch_from, stack)
    with nullcontext() if config.branch_from is not None else initial_weights(config, Status()) as weights:
        device = torch.device("cpu") if config.distributed.nproc > 1 else device
        task, data = build(config, device, build_source(config), weights)
    check_before_training(task, data, config.monitor.metric)


def job_name(values: dict[str, Any]) -> str:
    """Such as `lr-0.001_seed-0_5d41402a`. The words are for reading; the digest keeps names distinct."""
    pairs = []
    for key in sorted(values):
        is_whole_float = isinstance(values[key], float) and values[key].is_integer()  # 1e3 and 1000 are one job.
        pairs.append((key, int(values[key]) if is_whole_float else values[key]))
    words = "_".join(f"{key.rpartition('.')[2]}-{masked_value(key, value)}" for key, value in pairs) or "job"
    safe_words = re.sub(r"[^A-Za-z0-9._-]+", "-", words)[:LONGEST_WORDS].strip(".-")
    return f"{safe_words}_{short_hash(pairs)}"


def short_hash(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
