"""Telling a record that has been cut short or edited from a whole one, so that the message can name its file."""

from pathlib import Path
from typing import Any

from scaffold.config.schema import BUILT, WITH_TARGET
from scaffold.errors import Mistake, listed
from scaffold.formats import check_format

NULL = type(None)
# What each field must be, if it is there.
STATUS_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("id", "salt", "status", "error", "cwd"), str),
    **dict.fromkeys(("step", "steps", "saved"), int),
    **dict.fromkeys(("samples_per_epoch", "loop_left_at"), int | NULL),
    **dict.fromkeys(("metrics", "best", "choices", "pins", "place"), dict),
    **dict.fromkeys(("launches", "import_paths", "timestamped"), list),
    "parent": dict,
    "chdir": bool,
}
LAUNCH_FIELDS: dict[str, Any] = {"step": int, "processes": int, "threads": int | NULL, "changes": dict, "code": str}
PARENT_FIELDS: dict[str, Any] = {"folder": str, "step": int, "launches": int}


def check_status(status: dict[str, Any], path: Path) -> None:
    """Raise a Mistake unless each field of `status.json` is of its kind."""
    check_format(status, path)
    wrong = [name for name, kind in STATUS_FIELDS.items() if name in status and not isinstance(status[name], kind)]
    if not wrong:
        scores = [*status.get("metrics", {}).values(), *status.get("best", {}).values()]
        are_whole = {
            "launches": all(_has_fields(launch, LAUNCH_FIELDS) for launch in status.get("launches", [])),
            "parent": "parent" not in status or _has_fields(status["parent"], PARENT_FIELDS),
            "metrics or best": all(isinstance(score, int | float | NULL) for score in scores),
            "import_paths": all(isinstance(folder, str) for folder in status.get("import_paths", [])),
        }
        wrong = [name for name, is_whole in are_whole.items() if not is_whole]
    if status.get("status") == "finished":
        wrong += [name for name in ("step", "best", "metrics") if name not in status]
    if wrong:
        raise Mistake(f"{path} is damaged, in {listed(wrong)}. If you delete it, the next launch writes it anew.")


def check_stored_config(config: dict[str, Any], path: Path) -> None:
    """Raise a Mistake unless a stored config has all that a run is built from."""
    if not config:
        raise Mistake(f"{path} is missing.")
    wrong = [section for section in BUILT if not isinstance(config.get(section), dict)]
    wrong += [section for section in WITH_TARGET if section not in wrong and "_target_" not in config[section]]
    if wrong:
        raise Mistake(f"{path} is damaged, in {listed(wrong)}. Each folder in launches/ has a copy of its config.")


def _has_fields(record: Any, fields: dict[str, Any]) -> bool:
    return isinstance(record, dict) and all(isinstance(record.get(name, ...), kind) for name, kind in fields.items())
