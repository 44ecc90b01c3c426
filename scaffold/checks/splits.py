"""Checks that all ranks have built the same datasets."""

from collections.abc import Iterator

from scaffold.base.findings import Finding
from scaffold.building.data import Data
from scaffold.building.splits import REMEDY, Splits, changed_splits
from scaffold.checks.base import Check
from scaffold.distributed.collectives import all_gather_object


class SameSplitsCheck(Check):
    """Finds a split that differs between the ranks."""

    def __init__(self, splits: Splits, data: Data) -> None:
        self.splits = splits
        self.data = data

    def at_start(self) -> Iterator[Finding]:
        main_splits, *_ = all_gather_object(self.splits)
        for rank, names in enumerate(all_gather_object(changed_splits(main_splits, self.splits, self.data))):
            if names:
                yield Finding(
                    "data_differs_between_ranks",
                    f"{names[0]} differs between ranks 0 and {rank}, so samples are lost or leak between the splits. "
                    f"Every rank must build the same whole dataset. {REMEDY}",
                )
                return
