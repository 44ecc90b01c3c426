"""The stored run whose config a command line builds on: the one that it resumes, or the parent of its branch."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scaffold.base.formats import read_record
from scaffold.base.remote import is_url
from scaffold.building.stored import recorded_working_folder
from scaffold.config.resolve import escaped, typed_address
from scaffold.config.schema import with_defaults
from scaffold.errors import Mistake
from scaffold.folder.folder import PARENT_CONFIG, RunFolder, open_run
from scaffold.folder.status import Status
from scaffold.launch.hydra_adapter import Base
from scaffold.mirror.mirror import mirror_name, mirror_url


@dataclass(frozen=True)
class StoredRun:
    config: dict[str, Any]
    status: Status
    folder: Path | None = None  # in which it is resumed
    is_recalled: bool = False  # whether it is a parent as a branch has kept it

    @classmethod
    def to_resume(cls, text: Any, typed: dict[str, Any] | None) -> Self:
        """Its config is that of the copy which is further on: the one in its folder, or the one in its mirror.

        One at a URL goes on in `outputs/`, with that as its mirror. `typed` has the command line's `mirror`, if any;
        with None, no mirror is asked.
        """
        address = typed_address(text)
        if not is_url(address):
            return cls._further_on(Path(address), typed)
        run = cls._read(address)
        url = address.rstrip("/")
        name = mirror_name(Path(run.status.place.get("path", "")))
        name = name if url.endswith(f"/{name}") else url.rpartition("/")[2]
        mirror = {"mirror": escaped(url.removesuffix(f"/{name}"))}
        folder = Path(typed_address("outputs"), name)
        run = cls._further_on(folder, mirror) if RunFolder(folder).holds_run() else run
        return cls(run.config | mirror, run.status, folder)

    @classmethod
    def _further_on(cls, folder: Path, typed: dict[str, Any] | None) -> Self:
        if typed and typed.get("mirror") and not RunFolder(folder).holds_run():
            return replace(cls._read(mirror_url(typed["mirror"], folder)), folder=folder)
        run = cls._read(str(folder))
        with suppress(Mistake, OmegaConfBaseException):  # It may hold nothing yet. If it fails, the job says so.
            if typed is not None and (mirror := OmegaConf.create(run.config | typed).mirror):
                theirs = cls._read(mirror_url(mirror, folder))
                if theirs.status.id == run.status.id and run.status.is_behind(theirs.status):
                    run = replace(theirs, config=theirs.config | {"mirror": run.config["mirror"]})
        return replace(run, folder=folder)

    @classmethod
    def _read(cls, address: str) -> Self:
        with open_run(address) as path:
            run = RunFolder.existing(path)
            return cls(run.whole_config(), run.status_or_recovered())

    @classmethod
    def to_branch_from(cls, text: Any) -> Self:
        with open_run(typed_address(text)) as path:
            run, _ = RunFolder.with_checkpoint(path)
            return cls(run.whole_config(), run.status_or_recovered())

    @classmethod
    def parents_of(cls, folder: Path, mirror: str | None) -> dict[str, Self]:
        """By `branch_from`, the parents as they were when the branches in a folder, or in its mirror, began."""
        found = []
        with ExitStack() as stack:
            places = [folder]
            with suppress(Mistake):  # It may hold nothing yet. If it fails, the job says so.
                places += [stack.enter_context(open_run(mirror_url(mirror, folder), "launches"))] if mirror else []
            for run in [RunFolder(path) for place in places for path in (place, *place.glob("*/"))]:
                status = Status()
                with suppress(Mistake):  # A damaged job is refused by itself.
                    status = run.status_or_recovered()
                if status.parent and status.own_launches:
                    config = read_record(run.path / PARENT_CONFIG) or _parent_of_older_branch(run, status)
                    parent = cls(with_defaults(config), status, is_recalled=True)
                    found.append((str(run.config()["branch_from"]), parent))
        found.sort(key=lambda pair: pair[1].status.own_launches[0].time, reverse=True)  # The earliest wins.
        return dict(found)

    def base(self) -> Base:
        """Its config. A resume also gets the folders of the run, and a branch gets no name."""
        if self.folder is None:
            return Base(self.config | {"name": None}, dict(self.status.choices))
        hydra = {
            "mode": None,
            "run": {"dir": escaped(self.folder)},
            "job": {"chdir": self.status.chdir},
            "runtime": {"cwd": escaped(recorded_working_folder(self.status))},
        }
        return Base(self.config | {"hydra": hydra}, dict(self.status.choices))


def _parent_of_older_branch(branch: RunFolder, status: Status) -> dict[str, Any]:
    """`3425254` kept no config of the parent. The nearest is that of its launch before the branch."""
    assert status.parent is not None
    config = branch.whole_config(status.parent.launches)
    with suppress(Mistake):
        parent = StoredRun.to_branch_from(branch.config()["branch_from"])
        began_at = status.own_launches[0].time
        if parent.status.id == status.parent.id and all(launch.time <= began_at for launch in parent.status.launches):
            return parent.config  # It has not changed since.
    return config
