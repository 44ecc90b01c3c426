"""Names for the folders of launches and of sweep jobs."""

import copy
import hashlib
import os
import re
import secrets
import sys
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scaffold.distributed.rendezvous import RankInfo
from scaffold.errors import Mistake
from scaffold.files import write_text
from scaffold.launch.compose import as_job
from scaffold.launch.hydra_adapter import register_resolver
from scaffold.secrecy import masked_value

LONGEST_WORDS = 80  # characters of a job's name, before its digest


def output_folder(config: DictConfig, key: str, swept_keys: list[str], rank_info: RankInfo | None) -> Path:
    """The folder that `hydra.run.dir` or `hydra.sweep.dir` names. This sets what `${hydra:…}` resolves to.

    One that is named for the time is the same on all ranks of a launch, and after its restarts.
    """
    config = copy.deepcopy(config)
    for swept in swept_keys:  # A sweep's name must not show a value that only some of its jobs have.
        if swept in config.hydra.runtime.choices:
            config.hydra.runtime.choices[swept] = "swept"
        else:
            OmegaConf.update(config, swept, "swept", force_add=True)
    as_job(config, Path.cwd())
    time = f"{datetime.now():%Y-%m-%d/%H-%M-%S}-{secrets.token_hex(2)}"
    register_resolver("name_or_time", lambda name: time if name is None else str(name))
    try:
        _check_name(config.name)
        folder = str(OmegaConf.select(config, key, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise Mistake(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    is_timed = time in folder or OmegaConf.get_cache(config).get("now")
    return Path(_agreed_folder(folder, rank_info) if is_timed else folder).absolute()


def job_name(values: dict[str, Any]) -> str:
    """Such as `lr-0.001_seed-0_5d41402a`. The words are for reading; the digest keeps names distinct."""
    pairs = []
    for key in sorted(values):
        is_whole_float = isinstance(values[key], float) and values[key].is_integer()  # 1e3 and 1000 are one job.
        pairs.append((key, int(values[key]) if is_whole_float else values[key]))
    words = "_".join(f"{key.rpartition('.')[2]}-{masked_value(key, value)}" for key, value in pairs) or "job"
    safe_words = re.sub(r"[^A-Za-z0-9._-]+", "-", words)[:LONGEST_WORDS].strip(".-")
    return f"{safe_words}_{_digest(pairs)}"


def path_override(key: str, path: Path) -> str:
    """`key=path`, quoted if Hydra would otherwise read a part of the path as syntax."""
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    if re.fullmatch(r"[A-Za-z0-9/._-]*", text):
        return f"{key}={text}"
    escaped = text.replace("'", r"\'").replace("${", r"\${")
    return f"{key}='{escaped}'"


def _check_name(name: Any) -> None:
    path = PurePath(str(name))
    if path.anchor or ".." in path.parts or not path.parts:
        raise Mistake(f"name={name} is not a folder inside outputs/; for one elsewhere, set hydra.run.dir.")


def _agreed_folder(folder: str, rank_info: RankInfo | None) -> str:
    is_main = rank_info is None or rank_info.rank == 0
    if "SLURM_JOB_ID" in os.environ and is_main:
        folder = _first_folder_of_slurm_job(folder)
    if rank_info is None:
        return folder
    store = rank_info.lasting_store()
    agreed = store.compare_set("folder", "", folder) if is_main else store.get("folder")
    return agreed.decode()


def _first_folder_of_slurm_job(folder: str) -> str:
    """A requeued job shares only its id and the disk with its earlier self, so its folder is noted in a file."""
    note = Path("outputs", ".slurm", f"{os.environ['SLURM_JOB_ID']}-{_digest(sys.argv)}")
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and note.exists():
        return note.read_text()
    note.parent.mkdir(parents=True, exist_ok=True)
    write_text(note, folder)
    return folder


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
