"""One launch of one config, as each rank carries it out: from checking the config to the outcome."""

import errno
import logging
import re
import secrets
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from scaffold.config.changes import Changes, accepted_changes, as_stored, asks_for_more, describe, differences
from scaffold.config.check import OwnKeys, checked
from scaffold.config.values import as_written
from scaffold.distributed import barrier, is_main
from scaffold.distributed.collectives import all_gather_object, broadcast_object
from scaffold.distributed.rendezvous import RankInfo, process_group
from scaffold.env import collect_env
from scaffold.errors import Failure, Mistake, listed
from scaffold.files import write_text
from scaffold.runs.devices import set_up_torch
from scaffold.runs.folder import CONTENTS, RunFolder, lock_folder
from scaffold.runs.logs import log_path, logging_to
from scaffold.runs.loop import describe_early_end
from scaffold.runs.recorder import RunRecorder
from scaffold.runs.run import Run
from scaffold.runs.stopping import Interrupted
from scaffold.seeding import draw_seed
from scaffold.signals import Signals

log = logging.getLogger(__name__)
FAILED = 1  # exit statuses
REFUSED = 2


@dataclass
class Job:
    """A training function, the config to call it with, and the folder of the run."""

    train: Callable[[Run], None]
    config: DictConfig
    own_keys: OwnKeys
    folder: Path
    threads: int  # for each process, unless the config says
    origin: dict[str, Any] = field(default_factory=dict)  # for status.json: import paths, and the groups' options


@dataclass
class Outcome:
    """How a job ended."""

    code: int = 0  # the exit status
    score: float | None = None  # the best value of the monitored metric
    message: str = ""
    interrupted: bool = False


@dataclass
class _Continuation:
    """What rank 0 finds out from the job's folder, before anything is written."""

    seed: int
    status: dict[str, Any]
    changes: Changes
    finished: bool  # with nothing more asked of it


def execute(job: Job, rank_info: RankInfo | None, signals: Signals) -> Outcome:
    """Carry out a job, as one of its ranks or, without `rank_info`, alone. Errors come back as outcomes."""
    try:
        with ExitStack() as stack:
            return Outcome(score=_execute(job, rank_info, signals, stack))
    except Interrupted as stop:
        return Outcome(stop.code, message=f"Stopped after step {stop.summary['step']}.", interrupted=True)
    except Mistake as error:
        return Outcome(REFUSED, message=str(error))
    except Failure as error:
        return Outcome(FAILED, message=str(error))
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return Outcome(FAILED, message=f"Could not write in {job.folder}: {error}")
        return Outcome(FAILED, message=traceback.format_exc().rstrip())


def record_failure(job: Job, message: str) -> None:
    """Mark a job's folder as failed once its processes are gone, however they went."""
    folder = RunFolder(job.folder)
    # The disk may be full, or the folder be another run's. The console has the cause all the same.
    with suppress(Exception), lock_folder(job.folder):
        status = {"step": 0, "metrics": {}, "best": {}} | _inspect_folder(job, job.config).status
        if status.get("status") != "finished":
            lines = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", message, re.MULTILINE) or message.splitlines()
            folder.write_status(status | {"status": "failed", "error": lines[-1]})
        if not status["launches"]:
            write_text(job.folder / "config.yaml", OmegaConf.to_yaml(as_stored(job.config)))
        with log_path(job.folder).open("a", encoding="utf-8", errors="replace") as file:
            file.write(message + "\n")


def _execute(job: Job, rank_info: RankInfo | None, signals: Signals, stack: ExitStack) -> float | None:
    """Returns the run's score. What is entered on `stack` lasts until the job ends."""
    rank = rank_info.rank if rank_info else 0
    local_rank = rank_info.local_rank if rank_info else 0
    processes = rank_info.world_size if rank_info else 1
    open_log_file = stack.enter_context(logging_to(job.folder, rank))
    config = checked(job.config, job.own_keys, processes)
    if config.monitor.mode == "min" and re.search(r"(acc|accuracy|auc|auroc|f1)$", config.monitor.metric or ""):
        log.warning("`best` will be the lowest %s; you may want monitor.mode=max.", config.monitor.metric)
    device = set_up_torch(config, job.threads, local_rank, processes)
    if rank_info or config.distributed.strategy == "fsdp":
        stack.enter_context(process_group(rank_info, device, config.distributed.timeout))
    _check_ranks_agree(config)

    if is_main():
        stack.enter_context(lock_folder(job.folder))
    found: _Continuation = broadcast_object(_inspect_folder(job, config) if is_main() else None)
    if found.finished:
        log.info("%s is already finished, at step %d.", job.folder, found.status["step"])
        if found.status.get("loop_left_at") == found.status["step"]:
            log.info("%s", describe_early_end(job.folder, found.status["step"], found.status["steps"]))
        return found.status["best"].get(config.monitor.metric)
    config.seed = found.seed
    if config.distributed.strategy == "fsdp":
        _check_shared_disk(job.folder)

    env_by_node = filter(None, all_gather_object(collect_env() if local_rank == 0 else None))
    recorder = RunRecorder(RunFolder(job.folder), found.status, found.changes, "\n\n".join(env_by_node) + "\n")
    stack.callback(recorder.close)
    run = stack.enter_context(Run(config, device, signals, recorder, open_log_file))
    job.train(run)
    return run.finish()["best"].get(config.monitor.metric)


def _inspect_folder(job: Job, config: DictConfig) -> _Continuation:
    """Refuse a folder that this config may not continue. If the config leaves the seed open, this sets it."""
    folder = RunFolder(job.folder)
    if folder.holds_sweep():
        raise Mistake(f"{folder.path} holds a sweep; add -m, or choose another name.")
    status = folder.status()
    if "format" not in status and not folder.launch(1).exists():
        in_the_way = [name for name in CONTENTS if (folder.path / name).exists()]
        is_config_to_run = in_the_way == ["config.yaml"] and config.resume is not None
        if in_the_way and not is_config_to_run:
            raise Mistake(f"{folder.path} is no run folder, and a run would overwrite its {listed(in_the_way)}.")
    has_begun = bool(status.get("launches")) or folder.checkpoints.folder.exists()
    if config.seed is None or config.seed < 0:
        config.seed = folder.config().get("seed") if has_begun else draw_seed()
    changes = accepted_changes(folder.config(), config, job.own_keys, folder.path) if has_begun else {}
    goes_past_early_end = status.get("loop_left_at") is not None and config.resume is not None
    return _Continuation(
        seed=config.seed,
        status={"id": secrets.token_hex(8), "launches": []} | status | job.origin,
        changes=changes,
        finished=status.get("status") == "finished" and not asks_for_more(changes) and not goes_past_early_end,
    )


def _check_ranks_agree(config: DictConfig) -> None:
    configs = all_gather_object(as_written(config))
    for rank, rank_config in enumerate(configs):
        if differing := differences(configs[0], rank_config):
            raise Mistake(f"Ranks 0 and {rank} have different configs: {describe(differing)}.")


def _check_shared_disk(folder: Path) -> None:
    probe = folder / broadcast_object(f".visible-{secrets.token_hex(8)}")
    if is_main():
        probe.touch()
    barrier()
    # The folder is listed, because a network file system may answer `exists` from its cache.
    seen = all_gather_object(folder.is_dir() and probe.name in {path.name for path in folder.iterdir()})
    if is_main():
        probe.unlink()
    if not all(seen):
        raise Mistake(
            f"Rank {seen.index(False)} does not share a disk with rank 0 at {folder}, which distributed=fsdp needs."
        )
