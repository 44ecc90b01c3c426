"""Chooses which files of a run to download from a URL: first its records, and then only the checkpoint that is used.

A record is any file of a run that is not part of a checkpoint.
"""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from scaffold.base.formats import read_record
from scaffold.base.remote import Download, Location
from scaffold.folder.checkpoints import FROZEN, MANIFEST, NEXT_STEP, file_of, read_checksums, weight_files

OWNER = "mirror.json"  # In a mirror, this file names the launch that may write there.
BASIC_RECORDS = ("status.json", "sweep.json", "config.yaml", OWNER)
FROZEN_FILE = re.compile(r"checkpoints/frozen_[0-9a-f]{16}\.pt")
# In both patterns, `run` is the path to a run, which is not empty if the URL holds a sweep or several runs.
CHECKPOINT_FILE = re.compile(r"(?P<run>(?:.*/)?)checkpoints/(?:step_\d+/|frozen_[0-9a-f]{16}\.pt$)")
MANIFEST_FILE = re.compile(rf"(?P<run>(?:.*/)?)checkpoints/step_(?P<step>\d+)/{MANIFEST}")


def fetch_records(download: Download, *needs: str) -> None:
    """Download each run's status and config, and the files and folders that `needs` names. "*" means every record.

    Each complete checkpoint gets an empty folder, so that it can be listed and chosen before it is downloaded.
    """
    for name, size in list(download.sizes.items()):
        if size == 0 and name.endswith((f"/{MANIFEST}", f"/{NEXT_STEP}")):  # A store that may not delete has these.
            del download.sizes[name]
    download.fetch(name for name in download.sizes if _is_needed_record(download, name, needs))
    _create_checkpoint_folders(download)


def fetch_checkpoint(run: Location, checkpoint: Path, names: Iterable[str] | None = None) -> None:
    """Download a checkpoint's manifest and the named files, by default all. For a local run, do nothing."""
    if run.download is None:
        return
    run.fetch(checkpoint / MANIFEST)
    checksums = read_checksums(checkpoint)
    if names is None:
        prefix = "".join(f"{part}/" for part in checkpoint.relative_to(run.download.path).parts)
        names = [*checksums, *(name.removeprefix(prefix) for name in run.download.sizes if name.startswith(prefix))]
    paths = [checkpoint / name for name in names]
    run.fetch(*paths)
    if checkpoint / FROZEN in paths:  # A mirror keeps this file outside the checkpoint.
        run.fetch(file_of(checkpoint, FROZEN))


def fetch_weights(run: Location, checkpoint: Path, ema: bool) -> None:
    """Download only the files of a checkpoint that hold the model's weights, or the EMA's."""
    run.fetch(checkpoint / MANIFEST)
    names = weight_files(read_checksums(checkpoint), ema)
    fetch_checkpoint(run, checkpoint, names)


def _is_needed_record(download: Download, name: str, needs: tuple[str, ...]) -> bool:
    if _is_checkpoint_file(download, name):
        return False
    *folders, file = name.split("/")
    is_copy = "launches" in folders or "code" in folders  # These folders have files named config.yaml too.
    if file in BASIC_RECORDS and not is_copy:
        return True
    if "launches" in folders and f"{name.partition('launches/')[0]}status.json" not in download.sizes:
        return True  # A lost status is rebuilt from these.
    return not {"*", file, *folders}.isdisjoint(needs)


def _is_checkpoint_file(download: Download, name: str) -> bool:
    """Return whether a file belongs to a run's checkpoint, and not to a user's folder that has the same name."""
    match = CHECKPOINT_FILE.match(name)
    if match is None:
        return False
    return not match["run"] or f"{match['run']}status.json" in download.sizes


def _create_checkpoint_folders(download: Download) -> None:
    """Create a folder for each checkpoint that has a manifest and is no newer than the `saved` step of its run."""
    saved_by_run: dict[str, float] = {}
    for name in download.sizes:
        match = MANIFEST_FILE.fullmatch(name)
        if match is None:
            continue
        run = match["run"]
        if run not in saved_by_run:
            status = read_record(download.path / run / "status.json")
            saved_by_run[run] = status.get("saved", math.inf)
        if int(match["step"]) <= saved_by_run[run]:
            (download.path / name).parent.mkdir(parents=True, exist_ok=True)
