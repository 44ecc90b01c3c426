"""Implements `scaffold diff`, which shows how two runs differ."""

import argparse
import difflib
from typing import Any, NamedTuple

from scaffold.base.formats import cell, to_table
from scaffold.base.secrecy import masked_value
from scaffold.errors import Mistake
from scaffold.folder.code import Code, package_changes, readable_code
from scaffold.reports.opening import open_one_run
from scaffold.reports.records import Record


class _ComparedRun(NamedTuple):
    """Holds everything that is compared of one run."""

    address: str
    config: dict[str, Any]  # by dotted key
    code: Code
    results: dict[str, Any]


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = argparse.ArgumentParser("scaffold diff", description=main.__doc__)
    parser.add_argument("folders", nargs=2, metavar="FOLDER", help="the two runs")
    parser.add_argument("--first", action="store_true", help="rerun both, to find the first value that differs")
    parser.add_argument("--json", action="store_true", help="with --first, print the result as JSON")
    return parser


def main(arguments: list[str]) -> int:
    """Print how two runs differ in config, code, packages and results. The code is that of each run's last launch."""
    args = make_parser().parse_args(arguments)
    if args.first:
        from scaffold.commands.divergence import compare_runs  # Only this needs torch.

        return compare_runs(args.folders, args.json)
    if args.json:
        raise Mistake("--json needs --first.")

    a = _read(args.folders[0])
    b = _read(args.folders[1])
    sections = {
        "Config": _table_of_differences(a.config, b.config),
        "Code": _code_diff(a.code, b.code),
        "Packages": _printable(package_changes(a.code, b.code)),
        "Results": _table_of_differences(a.results, b.results),
    }
    print(f"A: {a.address}\nB: {b.address}")
    for title, text in sections.items():
        print(f"\n{title}\n{text or 'the same'}")
    return 0


def _read(address: str) -> _ComparedRun:
    with open_one_run(address) as (run, _):
        record = Record.read(run)
        if record.status == "damaged":
            raise Mistake(f"{run.path} is damaged: {record.error}")
        code = readable_code(run.path / record.stored.latest_code)
    results = {"status": record.status, "step": record.step, **record.results()}
    return _ComparedRun(run.address, record.config, code, results)


def _code_diff(a: Code, b: Code) -> str:
    diff: list[str] = []
    names = (a | b).keys() - {"packages.txt"}
    for name in sorted(name for name in names if a.get(name) != b.get(name)):
        diff += difflib.unified_diff(_lines(a, name), _lines(b, name), f"A/{name}", f"B/{name}", lineterm="")
    return _printable(diff)


def _lines(code: Code, name: str) -> list[str]:
    text = code.get(name, b"").decode(errors="replace")
    return text.expandtabs().splitlines()


def _printable(lines: list[str]) -> str:
    """Join lines, escaping any control characters that a terminal would act on."""
    return "\n".join(map(cell, lines))


def _table_of_differences(a: dict[str, Any], b: dict[str, Any]) -> str:
    rows = []
    for key in a | b:
        if a.get(key) != b.get(key):
            in_a = masked_value(key, a.get(key))
            in_b = masked_value(key, b.get(key))
            rows.append({"key": key, "A": repr(in_a), "B": repr(in_b)})
    if not rows:
        return ""
    return to_table(rows)
