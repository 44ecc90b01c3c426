"""`scaffold diff`: how two runs differ."""

import argparse
import difflib
from typing import Any

from scaffold.base.formats import cell, to_table
from scaffold.base.secrecy import masked_value
from scaffold.errors import Mistake
from scaffold.folder.folder import Code, changed_files, load_code, package_changes
from scaffold.reports.records import Record
from scaffold.reports.summary import opened_run


def main(arguments: list[str]) -> int:
    """Print how two runs differ in config, code, packages and results. The code is that of each one's last launch."""
    parser = argparse.ArgumentParser("scaffold diff", description=main.__doc__)
    parser.add_argument("folders", nargs=2, metavar="FOLDER")
    (a, a_address, a_code), (b, b_address, b_code) = map(_read, parser.parse_args(arguments).folders)

    sections = {
        "Config": _differing_values(a.config, b.config),
        "Code": _code_diff(a_code, b_code),
        "Packages": "\n".join(map(cell, package_changes(a_code, b_code))),
        "Results": _differing_values(_results(a), _results(b)),
    }
    print(f"A: {a_address}\nB: {b_address}")
    for title, text in sections.items():
        print(f"\n{title}\n{text or 'the same'}")
    return 0


def _read(address: str) -> tuple[Record, str, Code]:
    with opened_run(address) as (run, _):
        record = Record.read(run)
        if record.status == "damaged":
            raise Mistake(f"{run.path} is damaged: {record.error}")
        return record, run.address, load_code(run.path / record.stored.latest_code)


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
