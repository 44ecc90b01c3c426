"""`scaffold diff`: how two runs differ."""

import argparse
import difflib
from typing import Any

from scaffold.errors import Mistake
from scaffold.folder.folder import Code, changed_files, load_code, package_changes
from scaffold.formats import cell, to_table
from scaffold.reports.records import Record
from scaffold.reports.summary import run_or_best_job
from scaffold.secrecy import masked_value


def main(arguments: list[str]) -> int:
    """Print how two runs differ in config, code, packages and results. The code is that of each one's last launch."""
    parser = argparse.ArgumentParser("scaffold diff", description=main.__doc__)
    parser.add_argument("folders", nargs=2, metavar="FOLDER")
    a, b = map(_read, parser.parse_args(arguments).folders)

    a_code = load_code(a.folder.path / a.stored.latest_code)
    b_code = load_code(b.folder.path / b.stored.latest_code)
    sections = {
        "Config": _differing_values(a.config, b.config),
        "Code": _code_diff(a_code, b_code),
        "Packages": "\n".join(map(cell, package_changes(a_code, b_code))),
        "Results": _differing_values(_results(a), _results(b)),
    }
    print(f"A: {a.folder.path}\nB: {b.folder.path}")
    for title, text in sections.items():
        print(f"\n{title}\n{text or 'the same'}")
    return 0


def _read(path: str) -> Record:
    record = Record.read(run_or_best_job(path))
    if record.status == "damaged":
        raise Mistake(f"{record.folder.path} is damaged: {record.error}")
    return record


def _results(record: Record) -> dict[str, Any]:
    return {"status": record.status, "step": record.step, **record.results()}


def _code_diff(a: Code, b: Code) -> str:
    def lines(code: Code, name: str) -> list[str]:
        return code.get(name, b"").decode(errors="replace").expandtabs().splitlines()

    diff: list[str] = []
    for name in changed_files(a, b):
        diff += difflib.unified_diff(lines(a, name), lines(b, name), f"A/{name}", f"B/{name}", lineterm="")
    return "\n".join(map(cell, diff))


def _differing_values(a: dict[str, Any], b: dict[str, Any]) -> str:
    keys = [key for key in a | b if a.get(key) != b.get(key)]
    rows = [
        {"key": key, "A": repr(masked_value(key, a.get(key))), "B": repr(masked_value(key, b.get(key)))} for key in keys
    ]
    return to_table(rows) if rows else ""
