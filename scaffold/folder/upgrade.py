"""Fills in what the run folders of earlier releases did not record.

Most of the history needs no code. `Status` and `Launch` read an absent key as its default, `RunFolder.config` adds the
defaults of newer config keys, and a launch of 0.1, which has no `launch.json`, is treated as one that has lost that
file. Checkpoints are upgraded by `checkpoint/upgrade.py`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from scaffold.errors import Mistake
from scaffold.folder.folder import RunFolder, open_run
from scaffold.folder.status import Status


def first_batch_sizes(stored_config: Mapping[Any, Any]) -> list[list[int]]:
    """Return `Status.sizes` for a run of 0.1 or 0.2, which did not record them because the batch size never changed.

    `batch.size` may be an interpolation, which this module cannot resolve. Pass either a DictConfig or a dict in which
    that key is resolved. The result is empty if the config has no batch size.
    """
    size = stored_config.get("batch", {}).get("size")
    if not size:
        return []
    return [[1, int(size)]]


def total_steps(status: Status, config: Mapping[Any, Any]) -> Any:
    """Return the run's length in steps. If an earlier release did not record it, return the config's `steps`."""
    return status.steps or config["steps"]


def last_saved_step(status: Status, checkpoint_steps: Iterable[int]) -> int:
    """Return the step of the last save. 0.1 did not record it, so there it is the step of the newest checkpoint."""
    return status.saved or max(checkpoint_steps, default=0)


def has_unrecorded_initial_weights(run: RunFolder) -> bool:
    """Return whether the run used `init_from` under 0.1 or 0.2, which did not record the hash of those weights."""
    return run.config()["init_from"] is not None and not run.status_or_recovered().initial


def parent_config_of_old_branch(branch: RunFolder, status: Status) -> dict[str, Any]:
    """Return the parent's config for a branch of 0.2, which kept no copy of it. `status` is the branch's.

    The parent's own config is used if the parent can be read and has not been launched since the branch began.
    Otherwise the closest config is that of the parent's last launch before the branch point, which the branch has
    copied. A relative `branch_from` is looked up from the current directory.
    """
    assert status.parent is not None
    config_before_branch = branch.whole_config(status.parent.launches)
    address = str(branch.config()["branch_from"]).replace(r"\${", "${")
    try:
        with open_run(address) as location:
            parent, _ = RunFolder.with_checkpoint(location)
            parent_config = parent.whole_config()
            parent_status = parent.status_or_recovered()
    except Mistake:
        return config_before_branch

    branched_at = status.own_launches[0].time
    was_launched_since = any(launch.time > branched_at for launch in parent_status.launches)
    if parent_status.id != status.parent.id or was_launched_since:
        return config_before_branch
    return parent_config
