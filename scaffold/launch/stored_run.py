"""Read the stored config that a command line builds on: that of the run in `resume=`, or the parent in `branch_from=`.

Hydra needs that config before it can apply the overrides, so it is read here, before any job starts. Nothing is decided
or written here. The job's `plan_launch` compares the composed config with the run, and picks the checkpoint.
"""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scaffold.base.remote import is_url
from scaffold.building.stored import recorded_working_folder
from scaffold.config.resolve import absolute_address, as_written, escaped
from scaffold.config.schema import DEFAULTS
from scaffold.errors import Mistake
from scaffold.folder.folder import RunFolder, open_run
from scaffold.folder.status import Status
from scaffold.launch.hydra_adapter import BaseConfig
from scaffold.mirror.mirror import mirror_name, mirror_url
from scaffold.runs.branch import recorded_parent_config


@dataclass(frozen=True)
class StoredRun:
    """Holds the config and the status of a run that is resumed or branched from."""

    config: dict[str, Any]
    status: Status
    resume_folder: Path | None = None  # the folder in which the run is resumed; None for the parent of a branch
    is_recorded_parent: bool = False  # True if `config` is a branch's record of its parent, and `status` the branch's

    def base_config(self) -> BaseConfig:
        """Return what the overrides are applied to. A resume keeps the run's folders; a branch gets a new name."""
        choices = dict(self.status.choices)
        if self.resume_folder is None:
            not_inherited = {key: DEFAULTS[key] for key in ("name", "zip_keys", "halving")}
            return BaseConfig(self.config | not_inherited, choices)
        hydra = {
            "mode": None,
            "run": {"dir": escaped(self.resume_folder)},
            "job": {"chdir": self.status.chdir},
            "runtime": {"cwd": escaped(recorded_working_folder(self.status))},
        }
        return BaseConfig(self.config | {"hydra": hydra}, choices)


def read_run_to_resume(resume: Any, mirror_override: dict[str, Any], asks_mirror: bool) -> StoredRun:
    """Read the run that `resume=` names: from its folder, or from its mirror if that copy is further on.

    `mirror_override` is `{"mirror": value}` if the command line sets that key, and otherwise empty.
    """
    address = absolute_address(resume)
    if is_url(address):
        return _read_run_at_url(address)
    folder = Path(address)
    if asks_mirror:
        run = _read_folder_or_mirror(folder, mirror_override)
    else:
        run = _read_run(address)
    return replace(run, resume_folder=folder)


def _read_run_at_url(address: str) -> StoredRun:
    """Read a run that is resumed from a URL. It continues in `outputs/`, and the URL becomes its mirror."""
    run = _read_run(address)
    url = address.rstrip("/")
    original_folder = Path(run.status.place.get("path", ""))
    name = mirror_name(original_folder)  # This can have several parts, such as "sweep/job".
    if not url.endswith(f"/{name}"):
        name = url.rpartition("/")[2]
    mirror_override = {"mirror": escaped(url.removesuffix(f"/{name}"))}
    folder = Path(absolute_address("outputs"), name)
    if RunFolder(folder).holds_run():
        run = _read_folder_or_mirror(folder, mirror_override)
    return StoredRun(run.config | mirror_override, run.status, resume_folder=folder)


def _read_folder_or_mirror(folder: Path, mirror_override: dict[str, Any]) -> StoredRun:
    """Read the copy of a run that the job will continue: the one in the folder, unless it is behind its mirror."""
    typed_mirror = mirror_override.get("mirror")
    if typed_mirror and not RunFolder(folder).holds_run():
        return _read_run(mirror_url(typed_mirror, folder))
    local = _read_run(str(folder))
    if not mirror_override and local.config["mirror"] and not _is_own(folder, local.status):
        stored = local.config["mirror"]
        raise Mistake(
            f"{folder} is a copy, or another user's run, and its config names the mirror {stored}. "
            f"Add mirror=null, or mirror={stored} if you want to upload there."
        )
    try:
        mirror = OmegaConf.create(local.config | mirror_override).mirror
        if not mirror:
            return local
        mirrored = _read_run(mirror_url(mirror, folder))
    except (Mistake, OmegaConfBaseException):  # The mirror may hold nothing yet. If it is broken, the job reports that.
        return local
    if mirrored.status.id != local.status.id or not local.status.is_behind(mirrored.status):
        return local
    return StoredRun(mirrored.config | {"mirror": local.config["mirror"]}, mirrored.status)


def _read_run(address: str) -> StoredRun:
    with open_run(address) as location:
        folder = RunFolder.existing(location)
        return StoredRun(folder.whole_config(), folder.status_or_recovered())


def read_parent(branch_from: Any) -> StoredRun:
    """Read the run that `branch_from=` names, by its folder or by one of its checkpoints."""
    with open_run(absolute_address(branch_from)) as location:
        folder, _ = RunFolder.with_checkpoint(location)
        status = folder.status_or_recovered()
        config = folder.whole_config()
        if location.download is not None or not _is_own(folder.path, status):
            config["mirror"] = None
        return StoredRun(config, status)


def _is_own(folder: Path, status: Status) -> bool:
    """Return whether this user has made the run in this folder. If not, its `mirror` may be someone else's store."""
    is_other_users = hasattr(os, "getuid") and folder.stat().st_uid != os.getuid()
    return not is_other_users and not status.is_copied_to(folder)


def read_recorded_parents(folder: Path, mirror: str | None) -> dict[str, StoredRun]:
    """Read the parents that the branches in a run's or a sweep's folder, or in its mirror, recorded as they started.

    The keys are the values of `branch_from`. If several jobs have the same parent, the earliest job's record is used.
    """
    parents: dict[str, StoredRun] = {}
    with ExitStack() as stack:
        roots = [folder]
        if mirror:
            with suppress(Mistake):  # The mirror may hold nothing yet. If it is broken, the job reports that.
                mirrored = stack.enter_context(open_run(mirror_url(mirror, folder), "launches"))
                roots.append(mirrored.path)
        for root in roots:
            for path in (root, *root.glob("*/")):
                _add_recorded_parent(parents, RunFolder(path))
    return parents


def _add_recorded_parent(parents: dict[str, StoredRun], branch: RunFolder) -> None:
    try:
        status = branch.status_or_recovered()
    except Mistake:  # A job whose folder is damaged reports that itself.
        return
    config = recorded_parent_config(branch, status)
    if config is None:
        return
    branch_from = str(branch.config()["branch_from"])
    known = parents.get(branch_from)
    if known is None or status.own_launches[0].time <= known.status.own_launches[0].time:
        config["mirror"] = branch.config()["mirror"] if _is_own(branch.path, status) else None
        parents[branch_from] = StoredRun(config, status, is_recorded_parent=True)


def check_stored_run(config: DictConfig, stored: StoredRun | None) -> None:
    """Raise a Mistake if the composed config disagrees with the stored run that the command line names, if any."""
    written = as_written(config)
    if stored is None:
        for key in ("resume", "branch_from"):
            if written[key] is not None:
                raise Mistake(f"{key}= belongs on the command line, not in a config file.")
    elif stored.resume_folder is not None:
        is_renamed = written["name"] not in (None, stored.config["name"])
        if is_renamed or Path(config.hydra.run.dir).absolute() != stored.resume_folder:
            raise Mistake("resume= continues a run in its own folder. To continue it in another, use branch_from=.")
