"""Names for the folders of launches and of sweep jobs."""

import hashlib
import os
import re
import secrets
import sys
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any

from scaffold.distributed.meeting import Seat
from scaffold.errors import Mistake
from scaffold.files import write_text

LONGEST = 80


def launch_name(seat: Seat | None) -> str:
    """`<date>/<time>-<token>`: new for each launch, but the same on all its ranks and after its restarts."""
    name = f"{datetime.now():%Y-%m-%d/%H-%M-%S}-{secrets.token_hex(2)}"
    if "SLURM_JOB_ID" in os.environ and (seat is None or seat.rank == 0):
        name = _kept_across_requeues(name)
    if seat is None:
        return name
    store = seat.store(lasting=True)  # torchrun keeps it across restarts
    return (store.compare_set("folder", "", name) if seat.rank == 0 else store.get("folder")).decode()


def checked_name(name: Any) -> str:
    path = PurePath(str(name))
    if path.anchor or ".." in path.parts or not path.parts:
        raise Mistake(f"name={name} is not a folder inside outputs/; for one elsewhere, set hydra.run.dir.")
    return str(name)


def job_name(values: dict[str, Any]) -> str:
    """Such as `lr-0.001_seed-0_5d41402a`. The words are for reading; the digest keeps names distinct."""
    exact = sorted((key, int(v) if isinstance(v, float) and v.is_integer() else v) for key, v in values.items())
    words = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in exact) or "job"
    return f"{re.sub(r'[^A-Za-z0-9._-]+', '-', words)[:LONGEST].strip('.-')}_{_digest(exact)}"


def _kept_across_requeues(name: str) -> str:
    """A requeued job shares only its id and the disk with its earlier self, so the name waits on the disk."""
    note = Path("outputs", ".slurm", f"{os.environ['SLURM_JOB_ID']}-{_digest(sys.argv)}")
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and note.exists():
        return note.read_text()
    note.parent.mkdir(parents=True, exist_ok=True)
    write_text(note, name)
    return name


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
