"""`scaffold report`: an HTML page on a sweep or a run."""

import argparse
import sys
from pathlib import Path

from scaffold.base.remote import is_url, local_path
from scaffold.errors import Mistake, missing_extra
from scaffold.files import write_text
from scaffold.folder.folder import open_run
from scaffold.reports.records import find_runs


def main(arguments: list[str]) -> int:
    """Write one HTML page with the ranking, the curves and the latest images of the runs in a folder."""
    parser = argparse.ArgumentParser("scaffold report", description=main.__doc__)
    parser.add_argument("folder")
    parser.add_argument("-o", "--output", help="default: FOLDER/report.html, or report.html for a URL")
    parser.add_argument("--x", choices=("step", "samples", "tokens"), default="step", help="to plot the curves against")
    args = parser.parse_args(arguments)

    default = Path("." if is_url(args.folder) else args.folder, "report.html")
    output = local_path(args.output or default, "--output")
    with open_run(args.folder, "code", "metrics.jsonl", "images") as folder:
        text = _page(folder, args.x)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_text(output, text)
    print(output)
    return 0


def _page(folder: Path, x: str) -> str:
    records = find_runs([folder])
    if not records:
        raise Mistake(f"There are no runs in {folder}.")
    try:
        from scaffold.reports.page import page
    except ModuleNotFoundError as error:
        raise Mistake(missing_extra("A report", "report")) from error
    for record in records:
        if record.status == "damaged":
            print(f"{record.folder.address} is damaged: {record.error}", file=sys.stderr)
        elif record.stored.metrics and not (record.folder.path / "metrics.jsonl").exists():
            print(f"{record.folder.address} has no metrics.jsonl, so it has no curves.", file=sys.stderr)
    return page(folder, records, x)
