"""A run's checkpoints: which there are, which are sound, and where `latest` and `best` point."""

import logging
import re
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path

from scaffold.errors import Mistake, listed
from scaffold.files import symlink, sync, write_text
from scaffold.runs import storage
from scaffold.runs.folder import RunFolder

log = logging.getLogger(__name__)
KEEP = "keep"  # A checkpoint that holds a file of this name is never pruned.


@dataclass(frozen=True)
class Checkpoints:
    """The `checkpoints` folder. Only the holder of the run's lock changes it."""

    folder: Path

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step:08d}"

    def aside(self, step: int) -> Path:
        """Where a checkpoint is written before it counts."""
        return self.folder / f".writing_{step:08d}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d+)", path.name) for path in self.folder.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def newest_sound(self) -> int:
        """The step to continue after, or 0. The folder names decide, so links that a copy lost do not matter."""
        damaged = {}
        for step in reversed(self.steps()):
            try:
                storage.verify(self.path(step))
            except storage.Damaged as error:
                damaged[step] = error
                continue
            for each, cause in damaged.items():
                log.warning("%s It is set aside, and the run goes on from step %d.", cause, step)
                self.path(each).rename(self.folder / f"damaged_{each:08d}_{secrets.token_hex(2)}")
            return step
        if damaged:  # They stay where they are, so that the next launch refuses too.
            raise Mistake(f"No checkpoint is sound: {damaged[max(damaged)]} To start over, choose another name.")
        return 0

    def commit(self, step: int) -> None:
        self.aside(step).rename(self.path(step))
        sync(self.folder)

    def point(self, latest: int, best: int | None) -> None:
        for name, step in (("latest", latest), ("best", best)):
            link = self.folder / name
            if link.is_dir() and not link.is_symlink():  # left by a copy that followed the links
                self._discard(link)
            if step is None or not self.path(step).exists():
                link.unlink(missing_ok=True)
                continue
            try:
                symlink(self.path(step).name, link)
            except OSError:  # Windows and some mounts refuse links; a file with the name stands in.
                write_text(link, self.path(step).name + "\n")
        sync(self.folder)

    def prune(self, steps: list[int], keep: int, best: int | None) -> list[int]:
        """Of `steps`, drop all but the newest, the best and the marked. Returns those to look at again."""
        for step in steps[:-keep]:
            if step != best and self.path(step).exists() and not (self.path(step) / KEEP).exists():
                self._discard(self.path(step))
        return [step for step in steps[:-keep] if step == best] + steps[-keep:]

    def clear_leftovers(self) -> None:
        for path in (*self.folder.glob(".writing_*"), *self.folder.glob(".deleting_*")):
            shutil.rmtree(path, ignore_errors=True)

    def _discard(self, path: Path) -> None:
        """Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name."""
        shutil.rmtree(path.rename(self.folder / f".deleting_{secrets.token_hex(4)}"), ignore_errors=True)


def find(run: Path, which: str | int | None = None) -> Path:
    """The checkpoint `best`, `latest`, `step_00000600` or 600. By default the best, or else the latest."""
    checkpoints = Checkpoints(run / "checkpoints")
    steps = checkpoints.steps()
    if not steps:
        raise Mistake(f"{run} has no checkpoint.")
    best = RunFolder(run).status().get("best", {}).get("step")
    name = str(which or ("best" if best else "latest"))
    link = checkpoints.folder / name
    if name == "best" and link.is_symlink():  # In a run that is still going, it is ahead of status.json.
        name = link.readlink().name
    number = {"best": best, "latest": steps[-1]}.get(name, name.removeprefix("step_"))
    if not str(number).isdecimal() or int(str(number)) not in steps:
        raise Mistake(f"{run} has no checkpoint {name}; it has steps {listed(map(str, steps), 20)}.")
    return checkpoints.path(int(str(number)))
