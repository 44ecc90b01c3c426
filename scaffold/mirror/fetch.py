"""Brings a run back from its mirror. Of two copies, the one that is further on is continued, unless they have diverged.

Everything is first downloaded into a subfolder of the run and checked. That subfolder is then renamed to FETCHED, and
from then on any launch finishes moving it into place. So a kill leaves either the folder's own state or the mirror's,
and never a mix of the two.
"""

import logging
import os
import shlex
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from scaffold.base.formats import FORMAT, read_record
from scaffold.base.remote import Download, Remote
from scaffold.checkpoint.format import read_progress
from scaffold.config.schema import affects_training
from scaffold.errors import Mistake, comma_list
from scaffold.folder.checkpoints import FROZEN, Damaged, check_files, file_of, link_or_copy, read_checksums
from scaffold.folder.code import HASHES, SOURCE
from scaffold.folder.download import FROZEN_FILE, OWNER, fetch_checkpoint, fetch_records
from scaffold.folder.folder import CONTENTS, FETCHING, RunFolder
from scaffold.folder.status import Status
from scaffold.folder.upgrade import last_saved_step
from scaffold.mirror.files import other_runs_among
from scaffold.mirror.mirror import mirror_name

log = logging.getLogger(__name__)
FETCHED = ".fetched"
ATTEMPTS = 3  # A launch that is still alive may prune a checkpoint while it is being fetched.
NO_STEP = -1  # stands for the checkpoint of a run that has none
ContinuationCheck = Callable[[RunFolder], object]  # raises a Mistake if the launch may not continue that run


def fetch_run(remote: Remote, folder: RunFolder, check: ContinuationCheck) -> int:
    """Bring the mirror's run into the folder, if the mirror is ahead. Return the step that the mirror has saved."""
    _move_into_place(folder)
    has_status = folder.status_or_recovered().is_written
    has_foreign_files = not has_status and any((folder.path / name).exists() for name in CONTENTS)
    if has_foreign_files or folder.holds_sweep():  # The launch is about to stop with an error about this folder.
        return 0
    for _ in range(ATTEMPTS - 1):
        try:
            return _fetch_if_ahead(remote, folder, check)
        except Damaged:
            continue
    return _fetch_if_ahead(remote, folder, check)


def fetch_sweep(remote: Remote, folder: Path, check: ContinuationCheck) -> list[str]:
    """Bring back the records of the jobs that a sweep's folder lacks, and return the keys of the mirror's sweep.

    Each job fetches its own checkpoints when it is launched. If the folder has no job yet, `check` is given each job.
    """
    with _download_into(folder, remote, "launches", "code", "env.txt", "metrics.jsonl") as download:
        if RunFolder(download.path).holds_run():
            raise Mistake(f"{remote.url} holds a single run; choose another name for the sweep.")
        our_ids = _job_ids(folder)
        their_ids = _job_ids(download.path)
        if our_ids and their_ids and not _is_same_sweep(our_ids, their_ids):
            raise Mistake(f"{remote.url} holds another sweep than {folder} does. Move one of them away.")
        if not our_ids:
            for name in their_ids:
                check(RunFolder(download.path / name, download))
        for name in their_ids:
            if (folder / name).exists():
                continue
            job = download.path / name
            shutil.rmtree(job / "checkpoints", ignore_errors=True)
            (job / OWNER).unlink(missing_ok=True)
            job.rename(folder / name)
        return read_record(download.path / "sweep.json").get("keys", [])


def _job_ids(sweep: Path) -> dict[str, str]:
    """Return the id of each job that has been launched, by the name of its folder."""
    ids = {}
    for path in sweep.glob("*/status.json"):
        status = read_record(path)
        if status.get("launches"):
            ids[path.parent.name] = status.get("id", "")
    return ids


def _is_same_sweep(our_ids: dict[str, str], their_ids: dict[str, str]) -> bool:
    """Return whether two sweeps share at least one job's name, and have the same run under each shared name."""
    shared_names = our_ids.keys() & their_ids.keys()
    if not shared_names:
        return False
    return all(our_ids[name] == their_ids[name] for name in shared_names)


def _fetch_if_ahead(remote: Remote, folder: RunFolder, check: ContinuationCheck) -> int:
    with _download_into(folder.path, remote, "launches", HASHES, SOURCE, is_one_run=True) as download:
        copy = RunFolder(download.path, download)
        if copy.holds_sweep():
            raise Mistake(f"{remote.url} holds a sweep; add -m, or choose another name.")
        if download.sizes and OWNER not in download.sizes and not copy.holds_run():
            files = comma_list(download.sizes)
            raise Mistake(f"{remote.url} is not a run folder, and holds {files}. Choose another name.")
        ours = folder.status_or_recovered()
        theirs = _status_of_mirror(copy)
        if not theirs.is_written:
            return 0
        # That launch may still be alive, so `check` must not treat it as one that died before its first save.
        copy.write_status(theirs.replace(status="interrupted") if theirs.status == "running" else theirs)

        our_step = NO_STEP
        useful_steps = copy.checkpoints.steps() or [NO_STEP]
        if ours.own_launches:
            if ours.id != theirs.id:
                check(copy)  # If the configs differ, this raises an error that names the keys.
                raise Mistake(f"{remote.url} holds another run than {folder.path} does. Move one of them away.")
            our_step = _newest_valid_step(folder, folder.checkpoints.steps())
            intact = ours.replace(saved=our_step)  # The checkpoints that exist decide, not what each status claims.
            if intact.has_diverged_from(theirs.replace(saved=useful_steps[-1])):
                raise Mistake(_describe_divergence(folder, intact, remote.url, theirs))
            folder.write_status(ours.placed_in(folder.path))  # Keep the run's id, wherever the folder was copied from.
            useful_steps = [step for step in useful_steps if intact.is_behind(theirs.replace(saved=step))]
        if useful_steps:
            check(copy)
            _take_over(download, folder, useful_steps, has_own_checkpoint=our_step != NO_STEP)
        return theirs.saved


def _status_of_mirror(copy: RunFolder) -> Status:
    """Return the mirror's status. If it has checkpoints but no status, rebuild that from the launches' records."""
    status = copy.status()
    steps = copy.checkpoints.steps()
    if status.is_written:
        return status.replace(saved=last_saved_step(status, steps))
    if not steps:
        return status
    status = copy.status_or_recovered()
    if not status.launches or not copy.holds_run():
        raise Mistake(
            f"{copy.address} has checkpoints, but no record of the run that they belong to. "
            "Choose another name or another mirror, or move them away."
        )
    return status.replace(format=FORMAT, status="interrupted", step=steps[-1], saved=steps[-1], mirrored=steps[-1])


def _describe_divergence(folder: RunFolder, ours: Status, url: str, theirs: Status) -> str:
    shared = ours.last_step_shared_with(theirs)

    def describe(status: Status) -> str:
        later = [launch for launch in status.launches if launch.step >= shared]
        changed = [
            f"{key}={new}" for launch in later for key, (_, new) in launch.changes.items() if affects_training(key)
        ]
        if any(line.startswith("code:") for launch in later for line in launch.drift):
            changed.append("edited code")
        state = " and has finished" if status.status == "finished" else ""
        return f"went on to step {status.saved}{f' with {comma_list(changed)}' if changed else ''}{state}"

    name = mirror_name(folder.path)
    resume = shlex.join([f"resume={folder.path}", "mirror=null"])
    branch = shlex.join([f"branch_from={url}", f"name={name}-mirrored", f"mirror={url.removesuffix(f'/{name}')}"])
    return (
        f"The run on this disk and the one in {url} have trained differently after step {shared}, so neither is "
        f"changed.\nThis disk {describe(ours)}. To continue from it, launch with: {resume}\n"
        f"The mirror {describe(theirs)}. To continue from it, launch with: {branch}"
    )


def _take_over(download: Download, folder: RunFolder, steps: list[int], has_own_checkpoint: bool) -> None:
    """Replace the folder's state with the mirror's records, its newest valid checkpoint in `steps`, and its best."""
    copy = RunFolder(download.path, download)
    status = copy.status()
    step = max(_newest_valid_step(copy, steps), 0)
    if step < status.saved:
        if step == 0 and has_own_checkpoint:
            return
        if step == 0:
            raise Damaged(f"No checkpoint of {download.url} is intact. To start over, choose another name.")
        status = status.replace(status="interrupted", saved=step, mirrored=step)

    wanted_steps = {step, *status.best_steps}
    if step:  # If newer checkpoints were damaged, this one may name a different best step than the status does.
        progress = read_progress(copy.checkpoints.path(step))
        wanted_steps.update(Status.of_progress(progress).best_steps)
    fetch_records(download, "*")
    _keep_only_checkpoints(copy, wanted_steps, newest=step)
    (copy.path / OWNER).unlink(missing_ok=True)
    for path in copy.path.rglob("*"):  # Being older than the status tells an upload that the store has the file.
        os.utime(path, (status.updated - 1, status.updated - 1) if status.updated else None)
    copy.write_status(status.placed_in(folder.path))

    last_shared_step = status.last_step_shared_with(folder.status_or_recovered())
    for own_step in folder.checkpoints.steps():
        if own_step > last_shared_step:
            folder.checkpoints.set_aside(own_step, "abandoned")
    copy.path.rename(folder.path / FETCHED)
    _move_into_place(folder)
    log.info("Fetched step %d from %s", step, download.url)


def _keep_only_checkpoints(copy: RunFolder, steps: set[int], newest: int) -> None:
    """Reduce a download's checkpoints to the valid ones of `steps` up to `newest`, laid out as in a local run.

    The checkpoint of `newest` has already been fetched and checked.
    """
    store = copy.checkpoints
    for step in store.steps():
        is_wanted = step == newest or (step in steps and step < newest and _fetch_and_check(copy, step))
        checkpoint = store.path(step)
        if not is_wanted:
            shutil.rmtree(checkpoint)
        elif FROZEN in read_checksums(checkpoint) and not (checkpoint / FROZEN).exists():
            link_or_copy(file_of(checkpoint, FROZEN), checkpoint / FROZEN)
    for path in store.folder.glob("frozen_*"):
        if FROZEN_FILE.fullmatch(f"checkpoints/{path.name}"):
            path.unlink()


def _move_into_place(folder: RunFolder) -> None:
    """Move the content of the FETCHED subfolder, if there is one, into the run. This is safe to repeat after a kill."""
    fetched = RunFolder(folder.path / FETCHED)
    if not fetched.path.exists():
        return
    store = folder.checkpoints
    for step in fetched.checkpoints.steps():
        store.adopt(fetched.checkpoints.path(step), step)
    records = [path for path in fetched.path.rglob("*") if path.is_file()]
    for path in records:
        target = folder.path / path.relative_to(fetched.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    if store.steps():
        status = folder.status()
        store.update_links(status.saved, status.best.get("step"))
    shutil.rmtree(fetched.path)


def _newest_valid_step(run: RunFolder, steps: list[int]) -> int:
    """Return the last of `steps` whose checkpoint matches its checksums, or NO_STEP."""
    for step in reversed(steps):
        if step != NO_STEP and _fetch_and_check(run, step):
            return step
    return NO_STEP


def _fetch_and_check(run: RunFolder, step: int) -> bool:
    """Return whether a checkpoint matches its checksums. Download a mirror's first, and warn if that is damaged."""
    checkpoint = run.checkpoints.path(step)
    try:
        fetch_checkpoint(run, checkpoint)
        check_files(checkpoint)
    except Damaged as error:
        if run.download is not None:
            cause = str(error).partition("damaged: ")[2]
            log.warning("The mirror's step %d is left out: %s", step, cause)
        return False
    return True


@contextmanager
def _download_into(folder: Path, remote: Remote, *needs: str, is_one_run: bool = False) -> Iterator[Download]:
    """Download the mirror's records into a subfolder of `folder`, which is deleted when the block ends."""
    scratch = folder / FETCHING
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with Download(remote, scratch) as download:
            if is_one_run and "sweep.json" not in download.sizes:
                others = other_runs_among(download.sizes)
                download.sizes = {name: size for name, size in download.sizes.items() if not name.startswith(others)}
            fetch_records(download, *needs)
            yield download
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
