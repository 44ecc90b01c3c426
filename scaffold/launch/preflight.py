"""Finding the mistakes in every point of a sweep before its first job."""

from functools import partial
from pathlib import Path

import torch
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

from scaffold.config.check import checked
from scaffold.errors import Mistake
from scaffold.launch.compose import Composer, as_job
from scaffold.launch.hydra_adapter import grid_points
from scaffold.launch.job_launcher import JobLauncher, prepare_to_fork
from scaffold.launch.supervisor import supervise
from scaffold.runs.build import build, check_before_training
from scaffold.runs.devices import choose_device
from scaffold.runs.job import REFUSED, Outcome
from scaffold.runs.stored import add_import_paths

# Points that agree in these keys are built only once: building every point could take as long as training it.
BUILD_KEYS = ("data", "monitor", "init_from", "init_skip", "freeze", "device", "task._target_", "model._target_")


def is_grid(sweep: DictConfig) -> bool:
    """Whether the sweep's points are known in advance, as opposed to picked by a search."""
    return "BasicSweeper" in sweep.hydra.sweeper._target_


def preflight(launcher: JobLauncher, composer: Composer, sweep: DictConfig, overrides: list[str]) -> list[str]:
    """The swept keys, or a Mistake. Of a search, only what all its points share can be checked."""
    from_files = [f"{key}={value}" for key, value in (sweep.hydra.sweeper.get("params") or {}).items()]
    parsed = [override for override in composer.parse(from_files + overrides) if not override.is_hydra_override()]
    swept_keys = sorted({override.key_or_group for override in parsed if override.is_sweep_override()})
    if "name" in swept_keys:
        raise Mistake("name= names the whole sweep, so it cannot be swept.")
    if not is_grid(sweep):
        parsed = [override for override in parsed if not override.is_sweep_override()]
    with composer.short_errors([]):
        points = grid_points(parsed)
    prepare_to_fork()
    # In a child process, because checking imports the user's code and may touch the GPU.
    outcome = supervise(partial(_check_points, launcher, composer, sweep, points), [None], stop_signal=lambda: 0)
    if outcome.code:
        raise Mistake(outcome.message)
    return swept_keys


def _check_points(
    launcher: JobLauncher, composer: Composer, sweep: DictConfig, points: list[list[str]], *_: object
) -> Outcome:
    add_import_paths(launcher.import_paths)
    setup_globals()
    jobs_run_here = launcher.rank_info is None and "submitit" not in sweep.hydra.launcher._target_
    built = set()
    for point in points:
        try:
            config = as_job(composer.compose_job(sweep, point), Path.cwd())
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
    config.distributed.strategy = "ddp"
    device = choose_device(config.device, local_rank=0, processes=1)
    task, data = build(config, torch.device("cpu") if config.distributed.nproc > 1 else device, fresh=True)
    check_before_training(task, data, config.monitor.metric)
