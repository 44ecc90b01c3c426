"""Finding the newest checkpoint whose files are as they were written. Every rank makes the same calls."""

import logging
from pathlib import Path

from scaffold.checkpoint.directory import CheckpointDirectory
from scaffold.checkpoint.manifest import Damaged, check_files
from scaffold.distributed import is_main, rank, world_size
from scaffold.distributed.collectives import all_gather_object, broadcast_object
from scaffold.errors import Mistake

log = logging.getLogger(__name__)


def damage_of(checkpoint: Path, shared_disk: bool) -> str | None:
    """What is wrong with a checkpoint, if anything. On a shared disk, each rank checks its share of the files."""
    damage = None
    try:
        if shared_disk:
            check_files(checkpoint, lambda names: names[rank() :: world_size()])
        elif is_main():
            check_files(checkpoint)
    except Damaged as error:
        damage = str(error)
    return next(filter(None, all_gather_object(damage)), None)


def fall_back_to_sound(directory: CheckpointDirectory, shared_disk: bool) -> int:
    """The newest step whose checkpoint is sound, or 0 if none was saved. Newer ones are set aside.

    The folders' names decide, so a copy that has lost its links still resumes.
    """
    damages: dict[int, str] = {}
    for step in reversed(broadcast_object(directory.steps())):
        if damage := damage_of(directory.path(step), shared_disk):
            damages[step] = damage
            continue
        if is_main():
            for damaged_step, damage in damages.items():
                log.warning("%s It is set aside, and the run goes on from step %d.", damage, step)
                directory.set_aside(damaged_step)
        return step
    if damages:  # They keep their names, so that the next launch is refused too instead of starting over.
        raise Mistake(f"No checkpoint is sound: {damages[max(damages)]} To start over, choose another name.")
    return 0
