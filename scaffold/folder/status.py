"""Defines the keys of `status.json`, and answers questions about a run's history. docs/runs.md describes the file."""

# ruff: noqa: RUF012  # The defaults are never changed in place.
import math
import secrets
import typing
from dataclasses import dataclass
from pathlib import Path
from types import GenericAlias
from typing import Any, Self

from scaffold.base.formats import FORMAT, ConfigChanges, check_format
from scaffold.base.secrecy import MASK
from scaffold.config.schema import affects_training
from scaffold.errors import Mistake, comma_list

INHERITED_BY_BRANCH = ("import_paths", "choices", "pins", "timestamped", "initial", "allowed", "rules")
MACHINE_LABELS = {"processes": "processes", "threads": "threads", "cpu_kernels": "the CPU's kernels", "gpu": "the GPU"}
_ABSENT = object()


class _Fields:
    """Exposes the keys of a JSON object as attributes. An instance is never changed in place.

    An absent key reads as its default, and is not written back. An unknown key is kept.
    """

    def __init__(self, /, **fields: Any) -> None:
        vars(self).update(fields)

    def replace(self, /, **fields: Any) -> Self:
        """Return a copy with these fields set."""
        merged = vars(self) | fields
        return type(self)(**merged)

    def __or__(self, other: Self) -> Self:
        return self.replace(**vars(other))

    @classmethod
    def invalid_fields(cls, record: Any) -> list[str]:
        """Return the keys of a record that have the wrong type, or that are absent and have no default."""
        if not isinstance(record, dict):
            return list(cls.__annotations__)
        invalid = []
        for name, expected_type in cls.__annotations__.items():
            if isinstance(expected_type, GenericAlias):  # `isinstance` accepts `list`, but not `list[str]`.
                expected_type = typing.get_origin(expected_type)
            default = getattr(cls, name, _ABSENT)
            if not isinstance(record.get(name, default), expected_type):
                invalid.append(name)
        return invalid


class Launch(_Fields):
    """Describes one launch of a run. A stored launch may lack any field that has a default."""

    step: int  # The launch began after this step.
    processes: int
    threads: int | None
    changes: ConfigChanges  # since the previous launch, with secrets masked
    code: str  # the launch's `code/` folder, relative to the run's folder
    time: str = ""
    host: str = ""
    cpu_kernels: str = ""
    gpu: str | None = None
    environment: dict[str, str] = {}  # hashes of the environment variables that the config reads
    drift: list[str] = []  # what had changed in the code and on the machine since the previous launch
    edited: list[str] = []  # the edited files that the run has continued with, if they may have changed its steps
    is_upgrade: bool = False  # whether a release before 0.4 made the previous launch
    sizes: list[list[int]] = []  # a pair [first step, batch size] for each batch size, from step 1 on
    verified: bool | None = None  # whether the redone step matched its fingerprint; None if none was compared
    buffers_differ: bool = False  # The weights match, but another number of processes gave different buffers.
    lost: list[str] = []  # the objects that the checkpoint could not restore

    @property
    def has_other_machine(self) -> bool:
        """Return whether the hardware, or the number of processes or threads, differs from the previous launch's."""
        return any(line.partition(":")[0] in MACHINE_LABELS.values() for line in self.drift)

    @property
    def only_machine_changed(self) -> bool:
        """Return whether the machine differs from the previous launch's, and the code does not."""
        return self.has_other_machine and not any(line.startswith("code:") for line in self.drift)

    @property
    def changes_training(self) -> bool:
        """Return whether its steps may differ from those that the previous launch would have gone on to do."""
        has_other_code = any(line.startswith("code:") for line in self.drift)
        has_unknown_cause = self.verified is False and not self.has_other_machine
        return has_other_code or has_unknown_cause or any(map(affects_training, self.changes))

    def machine_drift(self, earlier: Self) -> list[str]:
        """Return a line for each way in which the machine or the environment differs from an earlier launch's."""
        lines = []
        for name, label in MACHINE_LABELS.items():
            if name not in vars(earlier):
                continue
            before = getattr(earlier, name)
            now = getattr(self, name)
            if before != now:
                lines.append(f"{label}: {before} -> {now}")
        variables = []
        for name, value_hash in self.environment.items():
            if name in earlier.environment and earlier.environment[name] != value_hash:
                variables.append(name)
        if variables:
            lines.append(f"the environment: {comma_list(variables)}")
        return lines


class BranchPoint(_Fields):
    """Says where a branch left its parent."""

    folder: str  # the parent's path or URL
    step: int
    launches: int  # how many of the branch's launches were copied from the parent
    id: str | None = None


class Status(_Fields):
    """Holds the content of `status.json`. A status with only some fields is an update, which `|` applies."""

    id: str = ""  # Trackers such as W&B know the run by this id.
    salt: str = ""  # for the hashes of environment variables. A copy or branch keeps it, but gets a new id.
    place: dict[str, Any] = {}  # the folder's path and inode, which tell a copied folder from a moved one
    status: str = ""  # running, interrupted, finished or failed
    error: str = ""
    step: int = 0
    steps: int = 0  # the planned length of the run
    saved: int = 0  # the step of the last checkpoint
    mirrored: int = 0  # the last step that is safe in the mirror
    mirror_token: str = ""  # the token with which the last launch claimed the mirror
    samples_per_epoch: int | None = None
    known_epochs: str = ""  # a batch sampler's hash, and the number of its lists in each epoch
    loop_left_at: int | None = None  # the step at which the user's loop ended early, as with `break`
    metrics: dict[str, float] = {}  # the latest value of each metric
    best: dict[str, Any] = {}  # "step", and the metrics of that step's evaluation
    runners_up: list[list[float]] = []  # a pair [step, monitored value] for each further step of `keep_best`
    launches: list[Launch] = []
    parent: BranchPoint | None = None
    updated: float = 0.0  # the `time.time()` at which a launch last wrote the status
    stopped_by: str = ""  # a signal's name or a config key
    allowed: list[str] = []  # the findings that have occurred, and that the config has allowed
    not_saved: dict[str, str] = {}  # why the last checkpoint lacks some state, by that state's name
    skipped_steps: list[int] = []  # the first steps whose updates `on_nonfinite=skip` has left out
    rules: int = 1  # the version of the library's rules that the run began with; see `RULES` in `base/formats.py`
    initial: dict[str, str] = {}  # the address that `init_from` "named", the one that was "loaded", and its "digest"
    data_digest: str = ""  # a hash of the training data
    numbers_digest: str = ""  # a hash of the numeric config values that come from environment variables
    numbers_from_data: dict[str, float] = {}  # the model's ??? arguments, so that loading it needs no data
    task_changes_model: bool = False  # whether the task's constructor changes a setting of the model
    # The config needs these fields to mean the same in a later launch.
    import_paths: list[str] = []
    cwd: str = "."
    chdir: bool = False
    choices: dict[str, Any] = {}  # the option chosen in each config group
    pins: dict[str, Any] = {}  # the values of `${now:…}` and `${hydra:…}`
    timestamped: list[str] = []  # the keys whose values contain the time of the launch

    @classmethod
    def from_record(cls, record: dict[str, Any], path: Path | str) -> Self:
        """Build a status from a file's JSON. Raise a Mistake that names `path` and the fields if any are invalid."""
        check_format(record, path)
        # The parent is still a dict here, so `_invalid_contents` checks it instead.
        invalid = cls.invalid_fields(record | {"parent": None}) or _invalid_contents(record)
        if invalid:
            raise Mistake(
                f"{path} is damaged, in {comma_list(invalid)}. If you delete it, the next launch writes it again."
            )
        fields = dict(record)
        if "parent" in record:
            fields["parent"] = BranchPoint(**record["parent"])
        fields["launches"] = [Launch(**launch) for launch in record.get("launches", [])]
        return cls(**fields)

    @classmethod
    def from_launch_record(cls, record: dict[str, Any], path: Path, earlier: Self, code: str) -> Self:
        """Rebuild the status at the start of a launch, from its `launch_record` and the status before that launch.

        If the record is missing, pass {}. The launch then counts as one process that began at step 0 with `code`.
        """
        fields = dict(record)
        unknown_launch: dict[str, Any] = {"step": 0, "processes": 1, "threads": None, "changes": {}, "code": code}
        last_launch = fields.pop("launch", unknown_launch)
        fields["launches"] = [*map(vars, earlier.launches), last_launch]
        return cls.from_record(fields, path)

    def record(self) -> dict[str, Any]:
        """Return the JSON content of `status.json`."""
        record = {"format": FORMAT, **vars(self)}
        record["launches"] = [vars(launch) for launch in self.launches]
        if self.parent:
            record["parent"] = vars(self.parent)
        return record

    def launch_record(self) -> dict[str, Any]:
        """Return `record()` with only the last launch. Each launch stores one, to rebuild a lost `status.json` from."""
        record = self.record()
        record["launch"] = record.pop("launches")[-1]
        return record

    def check_complete(self) -> None:
        """Raise a Mistake if a field that every launch writes is absent."""
        for name in ("status", "step", "metrics", "best"):
            if name not in vars(self):
                raise Mistake(f"status.json is missing, or has no {name!r}.")

    @property
    def is_written(self) -> bool:
        """Return whether this status was read from a file."""
        return "format" in vars(self)

    @property
    def best_steps(self) -> list[int]:
        """Return the steps that `checkpoint.keep_best` keeps, the best first."""
        if "step" not in self.best:
            return []
        return [self.best["step"], *(int(step) for step, _ in self.runners_up)]

    @classmethod
    def of_progress(cls, progress: dict[str, Any]) -> Self:
        """Return the fields on the best steps, from the `progress` of a checkpoint."""
        return cls(best=progress["best"], runners_up=progress.get("runners_up", []))

    @property
    def own_launches(self) -> list[Launch]:
        """Return the launches that are not a parent's. A branch that has none is only a copy of its parent."""
        if self.parent is None:
            return list(self.launches)
        return self.launches[self.parent.launches :]

    @property
    def sizes(self) -> list[list[int]]:
        """Return the batch sizes that the last launch recorded, if any. See `Launch.sizes`."""
        if not self.launches:
            return []
        return self.launches[-1].sizes

    @property
    def latest_code(self) -> str:
        """Return the last launch's `code/` folder, relative to the run's folder."""
        if not self.launches:
            return "code"
        return self.launches[-1].code

    @property
    def has_failed_verification(self) -> bool:
        """Return whether the results include steps from a resume that failed its verification.

        Such a resume is ignored if a later launch went back to its checkpoint, or further, and redid its steps.
        """
        for number, launch in enumerate(self.launches, 1):
            if launch.verified is not False:
                continue
            was_redone = any(later.step <= launch.step for later in self.launches[number:])
            if not was_redone:
                return True
        return False

    @property
    def steps_with_other_results(self) -> list[int]:
        """Return the steps after which an edit, or an unknown cause, has changed how the run trains.

        Another machine only rounds differently. A launch is ignored if a later one has gone back and undone its edit.
        """
        steps = []
        for number, launch in enumerate(self.launches, 1):
            is_changed = bool(launch.edited) or (launch.verified is False and not launch.only_machine_changed)
            was_undone = any(
                later.step <= launch.step and (later.verified or not later.step) for later in self.launches[number:]
            )
            if is_changed and launch.step and not was_undone:
                steps.append(launch.step)
        return sorted(set(steps))

    def drift_since(self, number: int) -> list[str]:
        """Return what has changed in the code and on the machine since launch `number`, counted from 1."""
        lines = []
        for launch in self.launches[number:]:
            lines += launch.drift
        return list(dict.fromkeys(lines))

    def continues(self, other: Self) -> bool:
        """Return whether this copy of a run has every launch that the other copy has."""
        return self._count_shared_launches(other) == len(other.launches)

    def is_behind(self, other: Self) -> bool:
        """Return whether the other copy has saved a later step, or the same step and a launch that this copy lacks."""
        if other.saved == self.saved:
            return not self.continues(other)
        return other.saved > self.saved

    def has_diverged_from(self, other: Self) -> bool:
        """Return whether both copies of a run have saved a step that one of them has trained differently.

        Steps that two launches have merely both done are the same steps, so the copy that is further on has them too.
        """
        both_have = min(self.saved, other.saved)
        return any(launch.step < both_have and launch.changes_training for launch in self._unshared_launches(other))

    def last_step_shared_with(self, other: Self) -> float:
        """Return the step after which two copies of a run may have different checkpoints, or infinity."""
        return min((launch.step for launch in self._unshared_launches(other)), default=math.inf)

    def _unshared_launches(self, other: Self) -> list[Launch]:
        shared = self._count_shared_launches(other)
        return self.launches[shared:] + other.launches[shared:]

    def _count_shared_launches(self, other: Self) -> int:
        shared = 0
        for ours, theirs in zip(self.launches, other.launches, strict=False):
            if (ours.time, ours.host, ours.step) != (theirs.time, theirs.host, theirs.step):
                break
            shared += 1
        return shared

    def running(self, launch: Launch) -> Self:
        """Return the status at the start of a new launch, without the reason for which the previous one ended."""
        fields = dict(vars(self))
        fields.pop("error", None)
        fields.pop("stopped_by", None)
        fields["status"] = "running"
        fields["launches"] = [*self.launches, launch]
        return type(self)(**fields)

    def for_branch(self, address: str, step: int, launches: int) -> Self:
        """Return the first status of a branch from this run's `step`, which the first `launches` launches led to."""
        inherited = {name: value for name, value in vars(self).items() if name in INHERITED_BY_BRANCH}
        parent = BranchPoint(folder=address, id=self.id or None, step=step, launches=launches)
        salt = self.salt or self.id
        return type(self)(**inherited, salt=salt, launches=self.launches[:launches], parent=parent)

    def with_id(self, folder: Path) -> Self:
        """Return the status with an id for the run in `folder`. A new run gets a new id, and so does a copy."""
        run_id = self.id
        if self.is_copied_to(folder) or not run_id:
            run_id = secrets.token_hex(8)
        return self.placed_in(folder).replace(id=run_id, salt=self.salt or self.id or run_id)

    def is_copied_to(self, folder: Path) -> bool:
        """Return whether the run in `folder` is a copy, which is a folder whose path and inode have both changed."""
        place = self.placed_in(folder).place
        return bool(self.place) and all(self.place.get(key) != place[key] for key in ("path", "inode"))

    def placed_in(self, folder: Path) -> Self:
        """Return the status with this folder's path and inode, so that the folder is not taken for a copy."""
        place = {"path": str(folder.resolve()), "inode": folder.stat().st_ino}
        return self.replace(place=place)


@dataclass(frozen=True)
class History:
    """Tells the current launch what has changed since each earlier one. Launches are counted from 1."""

    earlier: list[Launch]
    changes: ConfigChanges  # since the last of the earlier launches
    processes: int  # of the current launch
    sizes: list[list[int]]  # the batch sizes of the last of the earlier launches

    @property
    def number(self) -> int:
        """Return the number of the current launch."""
        return len(self.earlier) + 1

    def changed_keys_since(self, number: int) -> list[str]:
        """Return the config keys whose values may differ between launch `number` and the current launch."""
        changes_by_launch = [launch.changes for launch in self.earlier[number:]]
        changes_by_launch.append(self.changes)
        first_values: dict[str, Any] = {}
        last_values: dict[str, Any] = {}
        for changes in changes_by_launch:
            for key, (old, new) in changes.items():
                first_values.setdefault(key, old)
                last_values[key] = new

        keys = []
        for key, value in last_values.items():
            # A value that changed through an interpolation, or inside a masked secret, has the same text as before.
            may_hide_change = "${" in str(value) or MASK in str(value)
            if value != first_values[key] or may_hide_change:
                keys.append(key)
        return keys

    def processes_of(self, number: int) -> int:
        """Return the number of processes of an earlier launch. For the unknown launch 0, return the fewest of any."""
        if number:
            launches = self.earlier[number - 1 : number]
        else:
            launches = self.earlier
        return min((launch.processes for launch in launches), default=1)

    def processes_changed_since(self, number: int) -> bool:
        """Return whether launch `number` had a different number of processes than the current launch."""
        from_that_launch = self.earlier[number - 1 :]
        if not from_that_launch:
            return False
        return from_that_launch[0].processes != self.processes


def _invalid_contents(record: dict[str, Any]) -> list[str]:
    """Return the fields of a status that have the right type themselves, but hold something invalid."""
    invalid = []
    if any(Launch.invalid_fields(launch) for launch in record.get("launches", [])):
        invalid.append("launches")
    if "parent" in record and BranchPoint.invalid_fields(record["parent"]):
        invalid.append("parent")
    values = [*record.get("metrics", {}).values(), *record.get("best", {}).values()]
    if not all(isinstance(value, int | float | None) for value in values):
        invalid.append("metrics or best")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in record.get("runners_up", [])):
        invalid.append("runners_up")
    for name in ("import_paths", "allowed"):
        if not all(isinstance(item, str) for item in record.get(name, [])):
            invalid.append(name)
    if record.get("status") == "finished":
        invalid += [name for name in ("step", "best", "metrics") if name not in record]
    return invalid
