"""One launch of one config, as a rank carries it out: from the check to the result."""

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

from scaffold.distributed import is_main
from scaffold.distributed.collectives import from_all, from_main
from scaffold.distributed.meeting import Seat, process_group
from scaffold.env import collect_env
from scaffold.errors import Failure, Mistake, listed
from scaffold.files import write_text
from scaffold.runs.changes import accepted_changes, described, differences, lengthens_or_alters, recorded
from scaffold.runs.check import checked
from scaffold.runs.devices import set_up_torch
from scaffold.runs.folder import CONTENTS, RunFolder, claimed
from scaffold.runs.logs import log_path, logging_to
from scaffold.runs.records import Records
from scaffold.runs.rules import written
from scaffold.runs.run import Interrupted, Run
from scaffold.seeding import draw_seed
from scaffold.signals import Signals

log = logging.getLogger(__name__)
FAILED, REFUSED = 1, 2


@dataclass
class Job:
    train: Callable[[Run], None]
    config: DictConfig
    declared: dict[str, Any]  # the keys that may be set
    folder: Path
    threads: int  # unless the config says
    origin: dict[str, Any] = field(default_factory=dict)  # facts for status.json


@dataclass
class Outcome:
    code: int = 0  # the exit status
    score: float | None = None
    message: str = ""
    interrupted: bool = False


def execute(job: Job, seat: Seat | None, signals: Signals) -> Outcome:
    """Carry out a job as the rank of `seat`. Errors come back as outcomes."""
    try:
        with ExitStack() as stack:
            return Outcome(score=_execute(job, seat, signals, stack))
    except Interrupted as stop:
        return Outcome(stop.code, message=f"Stopped after step {stop.step}.", interrupted=True)
    except Mistake as error:
        return Outcome(REFUSED, message=str(error))
    except Failure as error:
        return Outcome(FAILED, message=str(error))
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return Outcome(FAILED, message=f"Could not write in {job.folder}: {error}")
        return Outcome(FAILED, message=traceback.format_exc().rstrip())


def _execute(job: Job, seat: Seat | None, signals: Signals, stack: ExitStack) -> float | None:
    rank, processes, local_rank = (seat.rank, seat.size, seat.local_rank) if seat else (0, 1, 0)
    open_log = stack.enter_context(logging_to(job.folder, rank))
    config = checked(job.config, job.declared, processes)
    if config.monitor.mode == "min" and re.search(r"(acc|accuracy|auc|auroc|f1)$", config.monitor.metric or ""):
        log.warning("`best` will be the lowest %s; you may want monitor.mode=max.", config.monitor.metric)
    device = set_up_torch(config, job.threads, local_rank, processes)
    if seat or config.distributed.strategy == "fsdp":
        stack.enter_context(process_group(seat, device, config.distributed.timeout))
    for other, theirs in enumerate(configs := from_all(written(config))):
        if differing := differences(configs[0], theirs):
            raise Mistake(f"Ranks 0 and {other} have different configs: {described(differing)}.")
    records, finished, status = None, False, {}
    if is_main():
        stack.enter_context(claimed(job.folder))
        records = _inspect(RunFolder(job.folder), config, job.origin)
        stack.callback(records.thread.shutdown)
        finished, status = records.finished, records.status
    config.seed, finished, status = from_main((config.seed, finished, status))
    if finished:
        log.info("%s is already finished, at step %d.", job.folder, status["step"])
    else:
        if config.distributed.strategy == "fsdp":
            _require_shared_disk(job.folder)
        nodes = from_all(collect_env() if local_rank == 0 else None)
        if records:
            records.env = "\n\n".join(filter(None, nodes)) + "\n"
        run = stack.enter_context(Run(config, job.folder, device, signals, records, open_log))
        job.train(run)
        status = run.finish()
    return status["best"].get(config.monitor.metric)


def _inspect(folder: RunFolder, config: DictConfig, origin: dict[str, Any]) -> Records:
    """Settle the seed, and whether the folder may be continued. Nothing is written."""
    if folder.holds_sweep():
        raise Mistake(f"{folder.path} holds a sweep; add -m, or choose another name.")
    status = folder.status()
    if "format" not in status and not folder.launch(1).exists():
        taken = [name for name in CONTENTS if (folder.path / name).exists()]
        if taken and not (taken == ["config.yaml"] and config.resume is not None):
            raise Mistake(f"{folder.path} is no run folder, and a run would overwrite its {listed(taken)}.")
    began = bool(status.get("launches")) or (folder.path / "checkpoints").exists()
    if config.seed is None or config.seed < 0:
        config.seed = folder.config().get("seed") if began else draw_seed()
    changes = accepted_changes(folder, config) if began else {}
    finished = status.get("status") == "finished" and not lengthens_or_alters(changes)
    return Records(folder, {"id": secrets.token_hex(8), "launches": []} | status | origin, changes, finished)


def _require_shared_disk(folder: Path) -> None:
    token = folder / from_main(f".visible-{secrets.token_hex(8)}")
    if is_main():
        token.touch()
    from_all(None)
    seen = from_all(folder.is_dir() and token.name in {path.name for path in folder.iterdir()})
    if is_main():
        token.unlink()
    if not all(seen):
        raise Mistake(
            f"Rank {seen.index(False)} does not share a disk with rank 0 at {folder}, which distributed=fsdp needs."
        )


def record_failure(job: Job, message: str) -> None:
    """Mark a job's folder as failed once its processes are gone, however they went."""
    folder = RunFolder(job.folder)
    # The disk may be full, or the folder be another run's. The console has the cause all the same.
    with suppress(Exception), claimed(job.folder):
        status = {"step": 0, "metrics": {}, "best": {}} | _inspect(folder, job.config, job.origin).status
        if status.get("status") != "finished":
            error = (re.findall(r"^[\w.]+(?:Error|Exception)\b.*", message, re.M) or message.splitlines())[-1]
            folder.write_status(status | {"status": "failed", "error": error})
        if not status["launches"]:
            write_text(job.folder / "config.yaml", OmegaConf.to_yaml(recorded(job.config)))
        with log_path(job.folder).open("a", encoding="utf-8", errors="replace") as file:
            file.write(message + "\n")
