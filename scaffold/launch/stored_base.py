"""`resume=` and `branch_from=` start from a run's stored config, instead of the files in conf/."""

from dataclasses import dataclass
from typing import Any, Self

from hydra.core.override_parser.types import Override

from scaffold.config.hydra_values import escaped, typed_path
from scaffold.launch.hydra_adapter import Base
from scaffold.runs.branching import parent_folder
from scaffold.runs.folder import RunFolder
from scaffold.runs.surroundings import recorded_working_folder


@dataclass(frozen=True)
class StoredRun:
    """The run that a command line continues: in its own folder, or else as a branch."""

    folder: RunFolder
    is_resumed: bool

    @classmethod
    def named_by(cls, overrides: list[Override]) -> Self | None:
        """The run that `resume=` names, or else `branch_from=`. If that is swept, this is its first value."""
        values = {
            override.key_or_group: next(override.sweep_iterator()) if override.is_discrete_sweep() else override.value()
            for override in overrides
            if override.key_or_group in ("resume", "branch_from")
        }
        if values.get("resume") is not None:
            return cls(RunFolder.existing(typed_path(values["resume"])), is_resumed=True)
        if values.get("branch_from") is not None:
            return cls(parent_folder(typed_path(values["branch_from"])), is_resumed=False)
        return None

    def base(self) -> Base:
        """Its config. A resume also gets the folders of the run, and a branch gets no name."""
        config = self.folder.whole_config()
        status = self.folder.status_or_recovered()
        if not self.is_resumed:
            return Base(config | {"name": None}, status.get("choices", {}))
        config["hydra"] = {
            "mode": None,
            "run": {"dir": escaped(self.folder.path)},
            "job": {"chdir": status.get("chdir", False)},
            "runtime": {"cwd": escaped(recorded_working_folder(status))},
        }
        return Base(config, status.get("choices", {}))


def apply_differences(stored: Any, default: Any, chosen: Any) -> Any:
    """`stored`, with whatever `chosen` changes in `default`."""
    all_are_sections = all(isinstance(node, dict) for node in (stored, default, chosen))
    if not all_are_sections or stored.get("_target_") != chosen.get("_target_"):
        return chosen
    changed = [key for key in chosen if chosen[key] != default.get(key)]
    return stored | {key: apply_differences(stored.get(key), default.get(key), chosen[key]) for key in changed}
