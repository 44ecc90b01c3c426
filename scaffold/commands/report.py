"""`scaffold report`: an HTML page on a sweep or a run."""

import argparse
import sys
from pathlib import Path

from scaffold.errors import Mistake
from scaffold.files import write_text
from scaffold.reports.records import find_runs


def main(arguments: list[str]) -> int:
    """Write one HTML page with the ranking, the curves and the latest images of the runs in a folder."""
    parser = argparse.ArgumentParser("scaffold report", description=main.__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-o", "--output", type=Path, help="default: FOLDER/report.html")
    args = parser.parse_args(arguments)

    records = find_runs([args.folder])
    if not records:
        raise Mistake(f"There are no runs in {args.folder}.")
    try:
        from scaffold.reports.page import page
    except ModuleNotFoundError as error:
        raise Mistake('A report needs an extra; install it with: pip install ".[report]"') from error
    for record in records:
        if record.status == "damaged":
            print(f"{record.folder.path} is damaged: {record.error}", file=sys.stderr)
        elif record.stored.metrics and not (record.folder.path / "metrics.jsonl").exists():
            print(f"{record.folder.path} has no metrics.jsonl, so it has no curves.", file=sys.stderr)
    output = args.output or args.folder / "report.html"
    output.parent.mkdir(parents=True, exist_ok=True)
    write_text(output, page(args.folder, records))
    print(output)
    return 0
