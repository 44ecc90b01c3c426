"""Make all ranks of torchrun or srun run one version of the code.

A node may have another checkout, may have started after an edit, and may not see the run folder. So rank 0 decides,
and sends its archive through the ranks' key-value store if any rank has other files.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scaffold.base.pinning import Pin
from scaffold.distributed.rendezvous import RankInfo
from scaffold.errors import Mistake
from scaffold.folder.code import ARCHIVE, edited_files
from scaffold.launch.code_choice import restart_on, temporary_archive, temporary_code_folder
from scaffold.records.code import open_archive
from scaffold.records.sources import IS_IGNORED, current_hashes

CHUNK = 4 * 2**20  # bytes. The store rejects a value of more than 8 MiB.


def agree_on_code(pin: Pin, rank_info: RankInfo, choose: Callable[[], Path | None]) -> None:
    """Return only if every rank has the right code already. Otherwise, restart them all. Every rank must call this.

    `choose` is called on rank 0. It returns the archive to run, or None for that rank's own code.
    """
    store = rank_info.for_job("code").store()
    archive = None
    if rank_info.rank == 0:
        try:
            archive = choose()
            store.set("plan", json.dumps({"hashes": _shared_hashes(pin), "restarts": archive is not None}))
        except Mistake as error:
            store.set("plan", json.dumps({"error": str(error)}))
    plan = json.loads(store.get("plan"))
    if "error" in plan:
        _wait_for_all(store, "read", rank_info)
        raise Mistake(plan["error"])

    differs = plan["restarts"] or _has_other_code(pin, plan["hashes"])
    store.add("differing", int(differs))
    _wait_for_all(store, "compared", rank_info)
    if not store.add("differing", 0):
        return

    if rank_info.rank == 0:
        archive = archive or temporary_archive(pin)
        _send(store, _without_ignored_files(open_archive(archive.parent, pin.root)))
    else:
        archive = temporary_code_folder() / ARCHIVE
        archive.parent.mkdir()
        archive.write_bytes(_receive(store))
    _wait_for_all(store, "received", rank_info)
    restart_on(archive, pin)


def _has_other_code(pin: Pin, hashes: dict[str, str]) -> bool:
    """Compare with rank 0's files. One outside the project may be in another folder here, so its last name counts."""
    theirs, ours = _outside_by_last_name(hashes), _outside_by_last_name(_shared_hashes(pin))
    has_other_outside = any(theirs[name] != ours[name] for name in theirs.keys() & ours.keys())
    return has_other_outside or bool(edited_files(hashes, current_hashes(pin, hashes)))


def _outside_by_last_name(hashes: dict[str, str]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for name, file_hash in hashes.items():
        if Path(name).is_absolute():
            found.setdefault(Path(name).name, set()).add(file_hash)
    return found


def _shared_hashes(pin: Pin) -> dict[str, str]:
    """Return the hashes that the other ranks must have. Which files git ignores is known once a pin is stored."""
    ignored = {pin.name_of(path) for path, reason in pin.left_out.items() if reason == IS_IGNORED}
    return {name: file_hash for name, file_hash in pin.hashes().items() if name not in ignored}


def _without_ignored_files(pin: Pin) -> bytes:
    """Return the archive for another node, which uses its own files where git ignores them, such as local paths."""
    for path in [path for path, reason in pin.left_out.items() if reason == IS_IGNORED]:
        for members in (pin.files, pin.left_out, pin.unavailable):
            members.pop(path, None)
    return pin.to_archive()


def _send(store: Any, content: bytes) -> None:
    starts = range(0, len(content), CHUNK)
    for number, start in enumerate(starts):
        store.set(f"chunk/{number}", content[start : start + CHUNK])
    store.set("chunks", str(len(starts)))


def _receive(store: Any) -> bytes:
    return b"".join(store.get(f"chunk/{number}") for number in range(int(store.get("chunks"))))


def _wait_for_all(store: Any, name: str, rank_info: RankInfo) -> None:
    """Wait until every rank is here. Rank 0 may be serving the store, so it leaves last."""
    if store.add(f"{name}/arrived", 1) == rank_info.world_size:
        store.set(f"{name}/all", "")
    store.wait([f"{name}/all"])
    if store.add(f"{name}/left", 1) == rank_info.world_size:
        store.set(f"{name}/gone", "")
    if rank_info.rank == 0:
        store.wait([f"{name}/gone"])
