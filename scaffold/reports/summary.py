"""Summarizes a sweep: it writes `summary.csv`, and ranks the configs by their mean over seeds."""

import time
from pathlib import Path
from typing import Any

from scaffold.base.formats import FORMAT, cell, read_record, to_csv, to_table
from scaffold.errors import Mistake, comma_list
from scaffold.files import locked, strict_json, write_text
from scaffold.folder.folder import RunFolder
from scaffold.reports.points import Ranking, sweep_keys
from scaffold.reports.records import CodeVersions, Record

JOBS_PER_SECOND = 100  # A sweep of 1,000 jobs refreshes its summary at most once in 10 seconds.


class Summary:
    """Reads the jobs in a sweep's folder. A finished job is read only once, so that a long sweep does not slow down."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.code = CodeVersions()
        self._finished: dict[tuple[Path, int], Record] = {}  # by the path and modification time of status.json

    def add_keys(self, keys: list[str], average_over: list[str]) -> None:
        """Mark the folder as a sweep over these keys, and over any that an earlier launch swept."""
        all_keys = sorted({*sweep_keys(self.folder, "keys"), *keys})
        unknown = [key for key in average_over if key not in all_keys]
        if unknown:
            swept = comma_list(all_keys) or "no key"
            raise Mistake(f"average_over names {comma_list(unknown)}, but the sweep is over {swept}.")
        content = {"format": FORMAT, "keys": all_keys, "average_over": average_over}
        write_text(self.folder / "sweep.json", strict_json(content) + "\n")

    def mark_dropped(self, step_by_job: dict[str, int]) -> None:
        """Note the jobs that halving has dropped, each with the step that it stands at."""
        content = read_record(self.folder / "sweep.json")
        content["dropped"] = content.get("dropped", {}) | step_by_job
        write_text(self.folder / "sweep.json", strict_json(content) + "\n")

    @property
    def fold_keys(self) -> list[str]:
        """Return the keys besides the seed over which the results are averaged, as in a cross-validation."""
        return [key for key in sweep_keys(self.folder, "average_over") if key != "seed"]

    def records(self) -> list[Record]:
        """Return a record of each job, sorted by the name of its folder."""
        records = []
        for path in sorted(self.folder.glob("*/status.json")):
            version = path, path.stat().st_mtime_ns
            record = self._finished.get(version)
            if record is None:
                record = Record.read(RunFolder(path.parent))
            if record.status == "finished":
                self._finished[version] = record
            records.append(record)
        return records

    def write(self) -> None:
        """Write `summary.csv`, with a row for each job. Parallel jobs may call this at the same time."""
        with locked(self.folder / ".summary.lock", wait=True):
            records = self.records()
            ranking = Ranking.of(records, self.code)
            rows = [self._row(record, ranking) for record in records]
            write_text(self.folder / "summary.csv", to_csv(rows))

    def refresh(self) -> None:
        """Call `write` after a job. That takes longer with each job, so a large sweep does it less and less often."""
        jobs = sum(1 for _ in self.folder.iterdir())
        path = self.folder / "summary.csv"
        if jobs > JOBS_PER_SECOND and path.exists() and time.time() - path.stat().st_mtime < jobs / JOBS_PER_SECOND:
            return
        self.write()

    def has_failures(self) -> bool:
        """Return whether any job has failed."""
        return any(record.status == "failed" for record in self.records())

    def best_job(self) -> Path | None:
        """Return the folder of the best seed of the best config, or None if no job has finished with the metric."""
        return Ranking.of(self.records(), self.code).best_job()

    def jobs_to_combine(self) -> list[Record]:
        """Return the jobs that were not dropped or, in a cross-validation, those of the best config."""
        records = self.records()
        if self.fold_keys and records:
            return Ranking.of(records, self.code).points[0].runs
        return [record for record in records if record.status != "dropped"]

    def ranking(self) -> str:
        """Return the text that ends a sweep: the table of configs, and where to find the results."""
        ranking = Ranking.of(self.records(), self.code)
        lines = [to_table(ranking.rows()), ""]
        warning = self.code.warning()
        if warning:
            lines += [f"Warning: {cell(warning)}", ""]
        best_job = ranking.best_job()
        if best_job and not self.fold_keys:  # The best fold is only the luckiest.
            lines.append(f"Best checkpoint: {best_job / 'checkpoints' / 'best'}")
        lines.append(f"Every job:       {self.folder / 'summary.csv'}")
        return "\n".join(lines)

    def _row(self, record: Record, ranking: Ranking) -> dict[str, Any]:
        folder = record.folder.path
        row: dict[str, Any] = {"job": folder.name, "status": record.status, "step": record.step}
        for key in ranking.keys:
            row[key] = record.shown(key)
        for column, mark_by_folder in ranking.marks.items():
            row[column] = mark_by_folder[folder]
        row |= self.code.column([record])
        row |= record.results()
        return row
