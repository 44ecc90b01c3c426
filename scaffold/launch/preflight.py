"""Check every point of a sweep before its first job starts, so that a mistake does not show only hours later.

A point is one combination of the swept values, given as the overrides of its job.
"""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

from scaffold.base.findings import allowing
from scaffold.building.build import build
from scaffold.building.data import build_source, check_batch_fits_processes
from scaffold.building.device import choose_device
from scaffold.building.origins import initial_weights
from scaffold.building.stored import add_import_paths
from scaffold.checks.trial_evaluation import check_before_training
from scaffold.config.check import checked, for_one_process
from scaffold.config.monitor import check_mode_is_known, mode_of
from scaffold.config.schema import AUTO
from scaffold.errors import Mistake
from scaffold.folder.status import Status
from scaffold.launch.compose import Composer, enter_job_config
from scaffold.launch.grid import points_of
from scaffold.launch.job_launcher import JobLauncher, read_before_checks
from scaffold.launch.processes import prepare_to_fork, supervise
from scaffold.runs.branch import Parent
from scaffold.runs.job import EXIT_BAD_INPUT, Outcome

# Of the points that agree in these keys, only the first is built: building every point could take as long as training.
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
    """Return whether the sweep's points are known in advance, as opposed to picked by a search such as Optuna's."""
    return "BasicSweeper" in sweep.hydra.sweeper._target_


def swept_keys_of(composer: Composer, sweep: DictConfig, overrides: list[str]) -> list[str]:
    """Return the keys that differ between the sweep's jobs, sorted."""
    keys = set()
    for override in _job_overrides(composer, sweep, overrides):
        if override.is_sweep_override():
            keys.add(override.key_or_group)
    if "name" in keys:
        raise Mistake("name= names the whole sweep, so it cannot be swept.")
    return sorted(keys)


def preflight(launcher: JobLauncher, composer: Composer, sweep: DictConfig, overrides: list[str]) -> list[list[str]]:
    """Return the points, or raise a Mistake if any has one. A search has one point: the values that all jobs share."""
    parsed = _job_overrides(composer, sweep, overrides)
    zip_keys = list(read_before_checks(sweep, "zip_keys"))
    if not is_grid(sweep):
        if zip_keys or sweep.halving.at:
            raise Mistake("zip_keys and halving need a grid of values, so they cannot be combined with search=.")
        parsed = [override for override in parsed if not override.is_sweep_override()]
    with composer.short_errors([]):
        points = points_of(parsed, zip_keys)
    # The points are checked in a child process, because that imports the user's code and may initialise CUDA.
    prepare_to_fork()
    check_points = partial(_check_points, launcher, composer, sweep, points)
    outcome = supervise(check_points, [None], stop_signal=lambda: 0)
    if outcome.code:
        raise Mistake(outcome.message)
    return points


def _job_overrides(composer: Composer, sweep: DictConfig, overrides: list[str]) -> list[Override]:
    """Return the overrides that reach the jobs, from `hydra.sweeper.params` and from the command line."""
    params = sweep.hydra.sweeper.get("params") or {}
    from_files = [f"{key}={value}" for key, value in params.items()]
    parsed = composer.parse(from_files + overrides)
    return [override for override in parsed if not override.is_hydra_override()]


def _check_points(
    launcher: JobLauncher, composer: Composer, sweep: DictConfig, points: list[list[str]], *_: object
) -> Outcome:
    """Check each point's config, and build those that differ in `BUILD_KEYS`. The outcome has the first mistake."""
    add_import_paths(launcher.import_paths)
    setup_globals()
    can_build = _can_build_here(launcher, sweep)
    already_built = set()
    for number, point in enumerate(points):
        try:
            config = enter_job_config(composer.compose_job(sweep, point), Path.cwd(), number)
            processes = launcher.processes(config)
            config = checked(config, launcher.own_keys, processes)
            check_batch_fits_processes(config, processes)
            _check_direction(sweep, config)
            build_values = tuple(str(OmegaConf.select(config, key)) for key in BUILD_KEYS)
            if can_build and build_values not in already_built:
                already_built.add(build_values)
                with allowing(config.allow):
                    _check_parent(config, composer)
                    _try_building(config)
            check_mode_is_known(config.monitor)
        except Mistake as error:
            description = " ".join(point) or "no overrides"
            return Outcome(EXIT_BAD_INPUT, message=f"{error}\n(in the job with {description})")
        except Exception:  # An error in the user's code fails only that job, which logs the traceback.
            continue
    return Outcome()


def _can_build_here(launcher: JobLauncher, sweep: DictConfig) -> bool:
    """Return whether a task that is built in this process would find what it finds in its job."""
    if launcher.rank_info is not None or "submitit" in sweep.hydra.launcher._target_:
        return False
    return not sweep.hydra.job.chdir  # Relative paths would start at the job's folder, which does not exist yet.


def _check_direction(sweep: DictConfig, config: DictConfig) -> None:
    """Raise a Mistake if a search minimises what `monitor.mode` maximises, or the reverse."""
    direction = str(sweep.hydra.sweeper.get("direction", ""))
    direction = direction.rpartition(".")[2]  # Optuna's is an enum, such as `Direction.minimize`.
    mode = mode_of(config.monitor)
    if direction.endswith("imize") and not direction.startswith(mode):
        raise Mistake(
            f"hydra.sweeper.direction={direction} contradicts monitor.mode={mode}, by which each job "
            "picks the value that it returns. Set only monitor.mode and monitor.metric."
        )


def _check_parent(config: DictConfig, composer: Composer) -> None:
    """Raise a Mistake if a branch that has yet to start cannot read the checkpoint in `branch_from`."""
    parent = composer.parents.get(str(config.branch_from))
    if parent is not None and not parent.is_recorded_parent:
        with ExitStack() as stack:
            Parent.find(config.branch_from, stack)


def _try_building(config: DictConfig) -> None:
    """Build a job's task and data in this one process, and check them as the job will before its first step."""
    config = for_one_process(config)  # a copy
    config.seed = max(config.seed or 0, 0)
    config.compile = False
    if config.batch.micro == AUTO:
        config.batch.micro = 1
    device = choose_device(config.device, local_rank=0, processes=1)
    if config.distributed.nproc > 1:  # The model may be too large for one GPU.
        device = torch.device("cpu")
    with ExitStack() as stack:
        weights = None
        if config.branch_from is None:  # A branch takes its weights from its parent, whatever `init_from` says.
            weights = stack.enter_context(initial_weights(config, Status()))
        built = build(config, device, build_source(config), weights)
    check_before_training(built.task, built.data, built.config.monitor.metric)
