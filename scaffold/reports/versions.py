"""Telling apart the versions of the code that the jobs of a sweep have run."""

from itertools import pairwise
from pathlib import Path

from scaffold.reports.records import Record
from scaffold.runs.drift import Code, describe_drift, load_code


class CodeVersions:
    """Numbers each distinct state of the code and the packages, from 1, in the order of the launches."""

    def __init__(self) -> None:
        self.versions: list[Code] = []
        self._numbers: dict[Path, int] = {}  # by `code/` folder

    def add(self, records: list[Record]) -> None:
        """Read the code of the launches that are new."""
        times = {folder: time for record in records for folder, time in record.code_folders.items()}
        for folder in sorted(times.keys() - self._numbers.keys(), key=lambda folder: (times[folder], folder)):
            if code := load_code(folder):
                self._numbers[folder] = self._number_of(code)

    def column(self, records: list[Record]) -> dict[str, str]:
        """Such as {"code": "1, 2"}: the versions that these runs have used. It is {} if there is only one in all."""
        numbers = {self._numbers[path] for record in records for path in record.code_folders if path in self._numbers}
        return {"code": ", ".join(map(str, sorted(numbers)))} if len(self.versions) > 1 else {}

    def warning(self) -> str:
        """What differs between the versions, or "" if there is only one."""
        changes = [
            f"Version {number} differs from the one before in {'; '.join(describe_drift(old, new))}."
            for number, (old, new) in enumerate(pairwise(self.versions), 2)
        ]
        return " ".join(["The code changed between the jobs, as the column `code` shows.", *changes]) if changes else ""

    def _number_of(self, code: Code) -> int:
        for number, known in enumerate(self.versions, 1):
            if not describe_drift(known, code):
                return number
        self.versions.append(code)
        return len(self.versions)
