"""Implements `scaffold report`, which writes an HTML page about a sweep or a run."""

import argparse
import sys
from pathlib import Path

from scaffold.base.remote import Location, is_url, local_path
from scaffold.errors import Mistake, missing_extra
from scaffold.files import write_text
from scaffold.folder.folder import open_run
from scaffold.reports.opening import records_in


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = argparse.ArgumentParser("scaffold report", description=main.__doc__)
    parser.add_argument("folder", metavar="FOLDER", help="a run or a sweep, as a path or a URL")
    parser.add_argument("-o", "--output", help="default: FOLDER/report.html, or report.html for a URL")
    parser.add_argument("--x", choices=("step", "samples", "tokens"), default="step", help="the x axis of the curves")
    return parser


def main(arguments: list[str]) -> int:
    """Write one HTML page with the ranking, the curves and the latest images of the runs in a folder."""
    args = make_parser().parse_args(arguments)

    if args.output:
        output = local_path(args.output, "--output")
    elif is_url(args.folder):
        output = Path("report.html")
    else:
        output = Path(args.folder, "report.html")
    with open_run(args.folder, "code", "metrics.jsonl", "images") as location:
        html = _render(location, args.x)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_text(output, html)
    print(output)
    return 0


def _render(location: Location, x_axis: str) -> str:
    records = records_in([location])
    if not records:
        raise Mistake(f"There are no runs in {location.address}.")
    try:
        from scaffold.reports.page import page  # It needs matplotlib, which is optional.
    except ModuleNotFoundError as error:
        raise Mistake(missing_extra("A report", "report")) from error
    for record in records:
        run = record.folder
        if record.status == "damaged":
            print(f"{run.address} is damaged: {record.error}", file=sys.stderr)
        elif record.stored.metrics and not (run.path / "metrics.jsonl").exists():
            print(f"{run.address} has no metrics.jsonl, so it has no curves.", file=sys.stderr)
    return page(location.path, records, x_axis)
