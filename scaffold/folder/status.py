"""`status.json`, whose keys only this file knows, and what it tells of a run's history. docs/runs.md describes it."""

# ruff: noqa: RUF012  # The defaults are never changed in place.
import math
import secrets
import typing
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from types import GenericAlias
from typing import Any, Self

from scaffold.base.formats import FORMAT, ConfigChanges, check_format
from scaffold.base.secrecy import MASK
from scaffold.errors import Mistake, comma_list

INHERITED = ("import_paths", "choices", "pins", "timestamped", "initial")  # by a branch
MACHINE_FACTS = {"processes": "processes", "threads": "threads", "cpu_kernels": "the CPU's kernels", "gpu": "the GPU"}


class _Fields:
    """A JSON object whose keys are attributes, and which is never changed in place.

    A key that is absent reads as its default, and stays absent. One that this release does not know is kept.
    """

    def __init__(self, /, **fields: Any) -> None:
        vars(self).update(fields)

    def replace(self, /, **fields: Any) -> Self:
        return type(self)(**vars(self) | fields)

    def __or__(self, other: Self) -> Self:
        return self.replace(**vars(other))

    @classmethod
    def wrong_fields(cls, record: Any) -> list[str]:
        """The keys whose values are not of their types, and those without a default that are absent."""
        wrong = []
        for name, kind in cls.__annotations__.items():
            value = record.get(name, getattr(cls, name, ...)) if isinstance(record, dict) else ...
            if not isinstance(value, typing.get_origin(kind) if isinstance(kind, GenericAlias) else kind):
                wrong.append(name)
        return wrong


class Launch(_Fields):
    """One launch of a run. The fields with defaults are newer than the first release."""

    step: int  # that it began after
    processes: int
    threads: int | None
    changes: ConfigChanges  # since the launch before, with secrets masked
    code: str  # its `code/` folder, within the run's
    time: str = ""
    host: str = ""
    cpu_kernels: str = ""
    gpu: str | None = None
    environment: dict[str, str] = {}  # digests of the variables that the config reads
    drift: list[str] = []  # what it found changed in the code and on the machine
    sizes: list[list[int]] = []  # of its batches from step 1 on, each after the step that it holds from
    verified: bool | None = None
    buffers_differ: bool = False  # from those that another number of processes gave, though the weights are the same
    lost: list[str] = []  # what its checkpoint did not bring back

    def machine_drift(self, earlier: Self) -> list[str]:
        lines = []
        for name, label in MACHINE_FACTS.items():
            if name in vars(earlier) and getattr(earlier, name) != getattr(self, name):
                lines.append(f"{label}: {getattr(earlier, name)} -> {getattr(self, name)}")
        if variables := [
            name for name, text in self.environment.items() if earlier.environment.get(name, text) != text
        ]:
            lines.append(f"the environment: {comma_list(variables)}")
        return lines


class BranchPoint(_Fields):
    folder: str
    step: int
    launches: int  # how many of the branch's launches are the parent's
    id: str | None = None


class Status(_Fields):
    """A run's state. One with only some of the fields is a change, to be applied with `|`."""

    id: str = ""  # by which trackers know the run
    salt: str = ""
    place: dict[str, Any] = {}  # the folder's path and inode, by which a copy is told from a move
    status: str = ""  # running, interrupted, finished or failed
    error: str = ""
    step: int = 0
    steps: int = 0
    saved: int = 0
    mirrored: int = 0  # the last step that is safe in the mirror
    mirror_token: str = ""  # by which the last launch has claimed that
    samples_per_epoch: int | None = None
    loop_left_at: int | None = None
    metrics: dict[str, float] = {}  # the latest value of each
    best: dict[str, Any] = {}  # "step", and the metrics of that step's evaluation
    launches: list[Launch] = []
    parent: BranchPoint | None = None
    updated: float = 0.0  # when a launch last wrote this, by `time.time`
    stopped_by: str = ""  # a signal or a key
    initial: dict[str, str] = {}  # the address that `init_from` "named", the one that was "loaded", and its "digest"
    data_digest: str = ""
    numbers_digest: str = ""  # of those that the config takes from the environment
    # What the config counts on:
    import_paths: list[str] = []
    cwd: str = "."
    chdir: bool = False
    choices: dict[str, Any] = {}  # the option taken in each config group
    pins: dict[str, Any] = {}  # the values of `${now:…}` and `${hydra:…}`
    timestamped: list[str] = []  # the keys whose values hold the time of the launch

    @classmethod
    def from_record(cls, record: dict[str, Any], path: Path | str) -> Self:
        """The status that a file's JSON describes, or a Mistake that names the file and the damaged fields."""
        check_format(record, path)
        wrong = cls.wrong_fields(record | {"parent": None}) or _wrong_contents(record)
        if wrong:
            raise Mistake(
                f"{path} is damaged, in {comma_list(wrong)}. If you delete it, the next launch writes it anew."
            )
        status = cls(**record)
        if "parent" in record:
            status = status.replace(parent=BranchPoint(**record["parent"]))
        return status.replace(launches=[Launch(**launch) for launch in record.get("launches", [])])

    @classmethod
    def from_launch_record(cls, record: dict[str, Any], path: Path, earlier: Self, code: str) -> Self:
        """The status as a launch began, from its `launch_record`. The first release wrote none, so that may be {}."""
        fields = {name: value for name, value in record.items() if name != "launch"}
        launch = record.get("launch", {"step": 0, "processes": 1, "threads": None, "changes": {}, "code": code})
        return cls.from_record(fields | {"launches": [*map(vars, earlier.launches), launch]}, path)

    def record(self) -> dict[str, Any]:
        record = {"format": FORMAT, **vars(self), "launches": list(map(vars, self.launches))}
        return record | ({"parent": vars(self.parent)} if self.parent else {})

    def launch_record(self) -> dict[str, Any]:
        """The same with only the last launch. Each launch keeps one, from which a lost `status.json` is rebuilt."""
        record = self.record()
        record["launch"] = record.pop("launches")[-1]
        return record

    def check_complete(self) -> None:
        if absent := [name for name in ("status", "step", "metrics", "best") if name not in vars(self)]:
            raise Mistake(f"status.json is missing, or has no {absent[0]!r}.")

    @property
    def is_written(self) -> bool:
        return "format" in vars(self)

    @property
    def own_launches(self) -> list[Launch]:
        """Those that are not a parent's. Without any, a branch holds nothing that copying again would not give."""
        return self.launches[self.parent.launches if self.parent else 0 :]

    @property
    def sizes(self) -> list[list[int]]:
        """Of the batches, as the last launch had them. Earlier releases did not record them."""
        return self.launches[-1].sizes if self.launches else []

    @property
    def latest_code(self) -> str:
        return self.launches[-1].code if self.launches else "code"

    @property
    def has_unfaithful_resume(self) -> bool:
        """A launch does not count if a later one went back to its checkpoint, or further, and redid its steps."""
        for number, launch in enumerate(self.launches, 1):
            if launch.verified is False and all(later.step > launch.step for later in self.launches[number:]):
                return True
        return False

    def drift_since(self, number: int) -> list[str]:
        """What the launches after one, counted from 1, found changed in the code and on the machine."""
        return list(dict.fromkeys(line for launch in self.launches[number:] for line in launch.drift))

    def continues(self, other: Self) -> bool:
        """Whether each launch of the other is one of its own."""
        return self._launches_shared_with(other) == len(other.launches)

    def is_behind(self, other: Self) -> bool:
        return other.saved > self.saved or (other.saved == self.saved and not self.continues(other))

    def last_step_shared_with(self, other: Self) -> float:
        """Of two copies of a run that may each have gone on. Their checkpoints after it may be different ones."""
        shared = self._launches_shared_with(other)
        return min((launch.step for each in (self, other) for launch in each.launches[shared:]), default=math.inf)

    def _launches_shared_with(self, other: Self) -> int:
        pairs = zip(self.launches, other.launches, strict=False)
        return sum(takewhile(bool, ((ours.time, ours.step) == (theirs.time, theirs.step) for ours, theirs in pairs)))

    def running(self, launch: Launch) -> Self:
        """As a further launch begins."""
        fields = {name: value for name, value in vars(self).items() if name not in ("error", "stopped_by")}
        return type(self)(**fields).replace(status="running", launches=[*self.launches, launch])

    def for_branch(self, address: str, step: int, launches: int) -> Self:
        """What a branch begins with, that leaves this run at a step which that many launches led to."""
        inherited = {name: value for name, value in vars(self).items() if name in INHERITED}
        parent = BranchPoint(folder=address, id=self.id or None, step=step, launches=launches)
        return type(self)(**inherited, salt=self.salt or self.id, launches=self.launches[:launches], parent=parent)

    def identified(self, folder: Path) -> Self:
        """A new run gets an id. So does a copy: a folder with another path and another inode."""
        placed = self.placed_in(folder)
        is_copy = self.place and all(self.place.get(name) != value for name, value in placed.place.items())
        new_id = self.id if self.id and not is_copy else secrets.token_hex(8)
        return placed.replace(id=new_id, salt=self.salt or self.id or new_id)

    def placed_in(self, folder: Path) -> Self:
        return self.replace(place={"path": str(folder.resolve()), "inode": folder.stat().st_ino})


@dataclass(frozen=True)
class History:
    """What has changed since each earlier launch, as this launch finds it. Launches are counted from 1."""

    earlier: list[Launch]
    changes: ConfigChanges  # since the last of those
    processes: int
    sizes: list[list[int]]  # of the last one's batches

    @property
    def number(self) -> int:
        return len(self.earlier) + 1

    def changed_keys_since(self, number: int) -> list[str]:
        then: dict[str, Any] = {}
        now: dict[str, Any] = {}
        for changes in [*(launch.changes for launch in self.earlier[number:]), self.changes]:
            for key, (old, new) in changes.items():
                then.setdefault(key, old)
                now[key] = new
        # A key that changed through an interpolation, or within a secret, has the same text as before.
        return [key for key in now if then[key] != now[key] or "${" in str(now[key]) or MASK in str(now[key])]

    def processes_changed_since(self, number: int) -> bool:
        return any(launch.processes != self.processes for launch in self.earlier[number - 1 :][:1])


def _wrong_contents(record: dict[str, Any]) -> list[str]:
    scores = [*record.get("metrics", {}).values(), *record.get("best", {}).values()]
    are_whole = {
        "launches": not any(map(Launch.wrong_fields, record.get("launches", []))),
        "parent": "parent" not in record or not BranchPoint.wrong_fields(record["parent"]),
        "metrics or best": all(isinstance(score, int | float | None) for score in scores),
        "import_paths": all(isinstance(folder, str) for folder in record.get("import_paths", [])),
    }
    if record.get("status") == "finished":
        are_whole |= {name: name in record for name in ("step", "best", "metrics")}
    return [name for name, is_whole in are_whole.items() if not is_whole]
