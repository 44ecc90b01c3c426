"""Finding the mistakes in every point of a sweep before its first job."""

import json
from functools import partial
from pathlib import Path

import torch
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

from scaffold.errors import Mistake
from scaffold.launch.compose import Composer, as_job
from scaffold.launch.crew import Crew, prepare_to_fork
from scaffold.launch.supervise import supervise
from scaffold.runs.build import build, rehearse
from scaffold.runs.check import checked
from scaffold.runs.devices import choose_device
from scaffold.runs.job import REFUSED, Outcome
from scaffold.runs.stored import add_import_paths

# Points that agree in these are built only once: building every point could take as long as training it.
BUILT_BY = ("data", "monitor", "init_from", "init_skip", "freeze", "device", "task._target_", "model._target_")


def is_grid(sweep: DictConfig) -> bool:
    return "BasicSweeper" in sweep.hydra.sweeper._target_


def preflight(crew: Crew, composer: Composer, sweep: DictConfig, overrides: list[str]) -> list[str]:
    """The swept keys, or a Mistake. Of a search, only what all its points share can be checked."""
    searched = [f"{key}={value}" for key, value in (sweep.hydra.sweeper.get("params") or {}).items()]
    parsed = [each for each in composer.parse(searched + overrides) if not each.is_hydra_override()]
    keys = sorted({each.key_or_group for each in parsed if each.is_sweep_override()})
    if "name" in keys:
        raise Mistake("name= names the whole sweep, so it cannot be swept.")
    known = [each for each in parsed if is_grid(sweep) or not each.is_sweep_override()]
    with composer.explaining([]):
        [points] = BasicSweeper.split_arguments(known, None)
    prepare_to_fork()
    if (outcome := supervise(partial(_check, crew, composer, sweep, points), [None], lambda: 0)).code:
        raise Mistake(outcome.message)
    return keys


def _check(crew: Crew, composer: Composer, sweep: DictConfig, points: list[list[str]], *_: object) -> Outcome:
    """Meant for a child process, since it imports the user's code and may touch the GPU."""
    add_import_paths(crew.import_paths)
    setup_globals()
    seen, build_too = set(), crew.seat is None and "submitit" not in sweep.hydra.launcher._target_  # on this machine
    for point in points:
        try:
            config = as_job(composer.compose_job(sweep, point), Path.cwd())
            config = checked(config, crew.declared, crew.processes(config))
            identity = json.dumps([str(OmegaConf.select(config, key)) for key in BUILT_BY])
            if build_too and identity not in seen:
                seen.add(identity)
                _build(config)
        except Mistake as error:
            return Outcome(REFUSED, message=f"{error}\n(in the job with {' '.join(point) or 'no overrides'})")
        except Exception:  # An error in the user's code is that job's failure, with its traceback in its log.
            continue
    return Outcome()


def _build(config: DictConfig) -> None:
    config.seed = max(config.seed or 0, 0)
    config.compile, config.distributed.strategy = False, "ddp"
    device = choose_device(config.device, 0, 1)
    task, data = build(config, torch.device("cpu") if config.distributed.nproc > 1 else device, fresh=True)
    rehearse(task, data, config.monitor.metric)
