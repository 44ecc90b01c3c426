"""Names for the folders of launches and of sweep jobs."""

import hashlib
import os
import re
import secrets
import sys
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any

from scaffold.distributed.rendezvous import RankInfo
from scaffold.errors import Mistake
from scaffold.files import write_text

LONGEST_WORDS = 80  # characters of a job's name, before its digest


def launch_name(rank_info: RankInfo | None) -> str:
    """`<date>/<time>-<token>`: new for each launch, but the same on all its ranks and after its restarts."""
    name = f"{datetime.now():%Y-%m-%d/%H-%M-%S}-{secrets.token_hex(2)}"
    is_main = rank_info is None or rank_info.rank == 0
    if "SLURM_JOB_ID" in os.environ and is_main:
        name = _first_name_of_slurm_job(name)
    if rank_info is None:
        return name
    store = rank_info.lasting_store()
    agreed = store.compare_set("folder", "", name) if is_main else store.get("folder")
    return agreed.decode()


def checked_name(name: Any) -> str:
    """The `name` key as text, or a Mistake if it leads out of outputs/."""
    path = PurePath(str(name))
    if path.anchor or ".." in path.parts or not path.parts:
        raise Mistake(f"name={name} is not a folder inside outputs/; for one elsewhere, set hydra.run.dir.")
    return str(name)


def job_name(values: dict[str, Any]) -> str:
    """Such as `lr-0.001_seed-0_5d41402a`. The words are for reading; the digest keeps names distinct."""
    pairs = []
    for key in sorted(values):
        is_whole_float = isinstance(values[key], float) and values[key].is_integer()  # 1e3 and 1000 are one job.
        pairs.append((key, int(values[key]) if is_whole_float else values[key]))
    words = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in pairs) or "job"
    safe_words = re.sub(r"[^A-Za-z0-9._-]+", "-", words)[:LONGEST_WORDS].strip(".-")
    return f"{safe_words}_{_digest(pairs)}"


def path_override(key: str, path: Path) -> str:
    """`key=path`, quoted if Hydra would otherwise read a part of the path as syntax."""
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    if re.fullmatch(r"[A-Za-z0-9/._-]*", text):
        return f"{key}={text}"
    escaped = text.replace("'", r"\'").replace("${", r"\${")
    return f"{key}='{escaped}'"


def _first_name_of_slurm_job(name: str) -> str:
    """A requeued job shares only its id and the disk with its earlier self, so its name is kept in a file."""
    note = Path("outputs", ".slurm", f"{os.environ['SLURM_JOB_ID']}-{_digest(sys.argv)}")
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and note.exists():
        return note.read_text()
    note.parent.mkdir(parents=True, exist_ok=True)
    write_text(note, name)
    return name


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
