"""A sweep's answer: `summary.csv`, and its configs ranked over their seeds."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scaffold.base.formats import FORMAT, cell, to_csv, to_table
from scaffold.base.remote import address_of
from scaffold.errors import Mistake, comma_list
from scaffold.files import locked, strict_json, write_text
from scaffold.folder.folder import RunFolder, open_run
from scaffold.reports.points import Ranking, sweep_keys
from scaffold.reports.records import CodeVersions, Record


@contextmanager
def opened_run(address: str, *parts: str) -> Iterator[tuple[RunFolder, str | None]]:
    """The run at a path or URL, and the checkpoint that it names, if any. Of a sweep, it is the best job."""
    with open_run(address, "code", "launches", *parts) as path:
        best_job = Summary(path).best_job() if RunFolder(path).holds_sweep() else None
        if best_job:
            print(f"The sweep's best job is {address_of(best_job)}", file=sys.stderr)
        yield RunFolder.with_checkpoint(best_job or path)


class Summary:
    """The jobs of a sweep's folder. A finished one is read only once, so that a long sweep does not slow down."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.code = CodeVersions()
        self._finished: dict[tuple[Path, int], Record] = {}  # by status.json, and the time it was last changed

    def add_keys(self, keys: list[str], average_over: list[str]) -> None:
        """Mark the folder as a sweep over these keys, and over any that an earlier launch swept."""
        all_keys = sorted({*sweep_keys(self.folder, "keys"), *keys})
        if unknown := [key for key in average_over if key not in all_keys]:
            raise Mistake(
                f"average_over names {comma_list(unknown)}, but the sweep is over {comma_list(all_keys) or 'no key'}."
            )
        content = {"format": FORMAT, "keys": all_keys, "average_over": average_over}
        write_text(self.folder / "sweep.json", strict_json(content) + "\n")

    def records(self) -> list[Record]:
        records = []
        for path in sorted(self.folder.glob("*/status.json")):
            version = path, path.stat().st_mtime_ns
            record = self._finished.get(version) or Record.read(RunFolder(path.parent))
            if record.status == "finished":
                self._finished[version] = record
            records.append(record)
        return records

    def write(self) -> None:
        with locked(self.folder / ".summary.lock", wait=True):
            records = self.records()
            ranking = Ranking.of(records, self.code)
            rows = []
            for record in records:
                row: dict[str, Any] = {"job": record.folder.path.name, "status": record.status, "step": record.step}
                row |= {key: record.shown(key) for key in ranking.keys}
                row |= {name: marks[record.folder.path] for name, marks in ranking.marks.items()}
                rows.append(row | self.code.column([record]) | record.results())
            write_text(self.folder / "summary.csv", to_csv(rows))

    def has_failures(self) -> bool:
        return any(record.status == "failed" for record in self.records())

    def best_job(self) -> Path | None:
        return Ranking.of(self.records(), self.code).best_job()

    def ranking(self) -> str:
        ranking = Ranking.of(self.records(), self.code)
        lines = [to_table(ranking.rows()), ""]
        if warning := self.code.warning():
            lines += [f"Warning: {cell(warning)}", ""]
        if best_job := ranking.best_job():
            lines.append(f"Best checkpoint: {best_job / 'checkpoints' / 'best'}")
        lines.append(f"Every job:       {self.folder / 'summary.csv'}")
        return "\n".join(lines)
