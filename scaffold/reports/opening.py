"""Opens the runs that a command's arguments name, whether they are paths or URLs."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from scaffold.base.remote import Location
from scaffold.errors import Mistake, comma_list
from scaffold.folder.folder import RunFolder, open_run
from scaffold.reports.records import Record, find_runs
from scaffold.reports.summary import Summary


@contextmanager
def open_one_run(address: str, *needs: str, takes_best_fold: bool = True) -> Iterator[tuple[RunFolder, str | None]]:
    """Yield the run at an address, and a checkpoint's name if the address has one. A sweep stands for its best job.

    From a URL, the recorded code and launches are downloaded, and also the records that `needs` names.
    """
    with open_run(address, "code", "launches", *needs) as location:
        if RunFolder(location.path).holds_sweep():
            summary = Summary(location.path)
            best_job = summary.best_job()
            if best_job and summary.fold_keys and not takes_best_fold:
                jobs = [record.folder.path.name for record in summary.jobs_to_combine()]
                raise Mistake(
                    f"{address} is a cross-validation over {comma_list(summary.fold_keys)}, whose best job is only the "
                    f"luckiest. Name a job: the best config has {comma_list(jobs)}. `scaffold table` gives the mean "
                    "score, and `scaffold predict --combine` uses all folds."
                )
            if best_job:
                location = Location(best_job, location.download)
                print(f"The sweep's best job is {location.address}", file=sys.stderr)
        yield RunFolder.with_checkpoint(location)


@contextmanager
def open_all_runs(addresses: Iterable[str], *needs: str) -> Iterator[list[Record]]:
    """Yield a record of every run under these addresses. `needs` names the files to download, as for `open_run`."""
    with ExitStack() as stack:
        locations = [stack.enter_context(open_run(address, *needs)) for address in addresses]
        yield records_in(locations)


def records_in(locations: list[Location]) -> list[Record]:
    """Return a record of every run under these locations. The folder of a downloaded run knows its URL and size."""
    records = find_runs([location.path for location in locations])
    downloads = [location.download for location in locations if location.download]
    for download in downloads:
        for record in records:
            if record.folder.path.is_relative_to(download.path):
                record.folder = RunFolder(record.folder.path, download)
    return records
