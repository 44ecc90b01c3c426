"""Finding the mistakes in every point of a sweep before its first job."""

import math
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

from scaffold.config.check import as_one_process, checked
from scaffold.errors import Mistake
from scaffold.launch.compose import Composer, as_job
from scaffold.launch.hydra_adapter import grid_points
from scaffold.launch.job_launcher import JobLauncher, prepare_to_fork
from scaffold.launch.naming import job_name
from scaffold.launch.supervisor import supervise
from scaffold.runs.branching import Parent
from scaffold.runs.build import build, check_before_training
from scaffold.runs.devices import choose_device
from scaffold.runs.job import REFUSED, Outcome
from scaffold.runs.surroundings import add_import_paths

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


def is_grid(sweep: DictConfig) -> bool:
    """Whether the sweep's points are known in advance, as opposed to picked by a search."""
    return "BasicSweeper" in sweep.hydra.sweeper._target_


def swept_keys_of(composer: Composer, sweep: DictConfig, overrides: list[str]) -> list[str]:
    """The keys that are swept, on the command line or in `hydra.sweeper.params`."""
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
            build_values = tuple(str(OmegaConf.select(config, key)) for key in BUILD_KEYS)
            if jobs_run_here and build_values not in built:
                built.add(build_values)
                _try_building(config)
        except Mistake as error:
            return Outcome(REFUSED, message=f"{error}\n(in the job with {' '.join(point) or 'no overrides'})")
        except Exception:  # An error in the user's code is that job's failure, with its traceback in its log.
            continue
    return Outcome()


def _try_building(config: DictConfig) -> None:
    config.seed = max(config.seed or 0, 0)
    config.compile = False
    as_one_process(config)
    device = choose_device(config.device, local_rank=0, processes=1)
    if config.branch_from is not None:
        Parent.find(config.branch_from)
    task, data = build(
        config, torch.device("cpu") if config.distributed.nproc > 1 else device, fresh=config.branch_from is None
    )
    check_before_training(task, data, config.monitor.metric)
