"""Bringing a run back from its mirror.

All is downloaded beside the run and checked first. A rename then marks it as FETCHED, and from there on any launch
finishes moving it into place. So a kill leaves either the folder's own state or the mirror's, never a blend.
"""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from scaffold.base.formats import read_record
from scaffold.base.remote import Remote, View, fetched
from scaffold.checkpoint.format import read_progress
from scaffold.errors import Mistake, comma_list
from scaffold.folder.checkpoints import KEEP, Damaged, check_files, copy_checkpoint, link_or_copy
from scaffold.folder.folder import CONTENTS, FETCHING, OWNER, RunFolder, fetch_records

log = logging.getLogger(__name__)
FETCHED = ".fetched"
ATTEMPTS = 3  # A launch that is still alive may prune a checkpoint while it is being fetched.
Check = Callable[[RunFolder], object]  # raises a Mistake if the launch may not continue that run


def fetch_run(remote: Remote, folder: RunFolder, check: Check) -> int:
    """Bring the mirror's run into the folder, if it is further on. Returns the step that the mirror has."""
    _move_into_place(folder)
    is_foreign = not folder.status_or_recovered().is_written and any((folder.path / name).exists() for name in CONTENTS)
    if is_foreign or folder.holds_sweep():  # The launch is about to be refused.
        return 0
    for _ in range(ATTEMPTS - 1):
        with suppress(Damaged):
            return _fetch_if_further_on(remote, folder, check)
    return _fetch_if_further_on(remote, folder, check)


def fetch_sweep(remote: Remote, folder: Path) -> list[str]:
    """Bring back the records of the jobs that the folder lacks; each job fetches the rest. Returns the swept keys."""
    with _viewing(remote, folder, "launches", "code", "env.txt", "metrics.jsonl") as view:
        if RunFolder(view.path).holds_run():
            raise Mistake(f"{remote.url} holds a single run; choose another name for the sweep.")
        ours, theirs = _job_ids(folder), _job_ids(view.path)
        if ours and theirs and {ours[name] == theirs[name] for name in ours.keys() & theirs.keys()} != {True}:
            raise Mistake(f"{remote.url} holds another sweep than {folder} does. Move one of them away.")
        for name in theirs:
            if not (folder / name).exists():
                shutil.rmtree(view.path / name / "checkpoints", ignore_errors=True)
                (view.path / name / OWNER).unlink(missing_ok=True)
                (view.path / name).rename(folder / name)
        return read_record(view.path / "sweep.json").get("keys", [])


def _job_ids(sweep: Path) -> dict[str, str]:
    records = {path.parent.name: read_record(path) for path in sweep.glob("*/status.json")}
    return {name: record.get("id", "") for name, record in records.items() if record.get("launches")}


def _fetch_if_further_on(remote: Remote, folder: RunFolder, check: Check) -> int:
    with _viewing(remote, folder.path, "launches") as view:
        copy = RunFolder(view.path)
        if copy.holds_sweep():
            raise Mistake(f"{remote.url} holds a sweep; add -m, or choose another name.")
        if view.sizes and OWNER not in view.sizes and not copy.holds_run():
            raise Mistake(f"{remote.url} is no run folder, and holds {comma_list(view.sizes)}. Choose another name.")
        ours = folder.status_or_recovered()
        theirs = copy.status()
        if not theirs.is_written:
            return 0
        if theirs.status == "running":  # It may be alive, so it must not count as one that died before its first save.
            copy.write_status(theirs.replace(status="interrupted"))
        if ours.own_launches and ours.id != theirs.id:
            check(copy)
            raise Mistake(f"{remote.url} holds another run than {folder.path} does. Move one of them away.")
        our_step = -1
        if ours.own_launches:
            folder.write_status(ours.placed_in(folder.path))  # It is the same run, wherever it was copied from.
            our_step = next((step for step in folder.checkpoints.steps()[::-1] if _is_sound(folder, step)), -1)
        is_level = bool(ours.own_launches) and ours.continues(theirs)
        steps = [step for step in copy.checkpoints.steps() or [-1] if step >= our_step + is_level]
        if steps:
            check(copy)
            _take_over(view, folder, steps, has_own=our_step >= 0)
        return theirs.saved


def _take_over(view: View, folder: RunFolder, steps: list[int], has_own: bool) -> None:
    """Fetch the records, the newest sound one of these checkpoints, and its best. A step of -1 stands for none."""
    copy = RunFolder(view.path)
    status = copy.status()
    step = next((step for step in reversed(steps) if step >= 0 and _is_sound(copy, step, tell=True)), 0)
    if step < status.saved:
        if not step and has_own:
            return
        if not step:
            raise Damaged(f"No checkpoint of {view.remote.url} is sound. To start over, choose another name.")
        status = status.replace(status="interrupted", saved=step, mirrored=step)
    wanted = {step, status.best.get("step", step)}
    if step:
        wanted.add(read_progress(copy.checkpoints.path(step))["best"].get("step", step))
    fetch_records(view, "*")
    checked = view.path / ".checked"
    for each in wanted.intersection(copy.checkpoints.steps()):
        source = copy.checkpoints.path(each)
        if each == step or (each < step and _is_sound(copy, each, tell=True)):
            copy_checkpoint(source, checked / source.name, link_or_copy)
            if fetched(source / KEEP).exists():
                (checked / source.name / KEEP).touch()
    shutil.rmtree(copy.checkpoints.folder, ignore_errors=True)
    if checked.exists():
        checked.rename(copy.checkpoints.folder)
    (view.path / OWNER).unlink(missing_ok=True)
    copy.write_status(status.placed_in(folder.path))
    shared_step = status.last_step_shared_with(folder.status_or_recovered())
    for own_step in folder.checkpoints.steps():
        if own_step > shared_step:
            folder.checkpoints.set_aside(own_step, "abandoned")
    view.path.rename(folder.path / FETCHED)
    _move_into_place(folder)
    log.info("Fetched step %d from %s", step, view.remote.url)


def _move_into_place(folder: RunFolder) -> None:
    source = folder.path / FETCHED
    if not source.exists():
        return
    store = folder.checkpoints
    for step in RunFolder(source).checkpoints.steps():
        store.adopt(RunFolder(source).checkpoints.path(step), step)
    for path in [path for path in source.rglob("*") if path.is_file()]:
        target = folder.path / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    if store.steps():
        store.update_links(folder.status().saved, folder.status().best.get("step"))
    shutil.rmtree(source)


def _is_sound(run: RunFolder, step: int, tell: bool = False) -> bool:
    try:
        check_files(run.checkpoints.path(step))
    except Damaged as error:
        if tell:
            log.warning("The mirror's step %d is left out: %s", step, str(error).partition("damaged: ")[2])
        return False
    return True


@contextmanager
def _viewing(remote: Remote, folder: Path, *parts: str) -> Iterator[View]:
    scratch = folder / FETCHING
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with View(remote, scratch) as view:
            fetch_records(view, *parts)
            yield view
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
