"""`scaffold diff`."""

import difflib
from typing import Any

from scaffold.errors import Mistake
from scaffold.reports.records import Record
from scaffold.reports.table import cell, to_table
from scaffold.runs.drift import changed_files, load_code, package_changes
from scaffold.runs.folder import RunFolder


def diff(a: RunFolder, b: RunFolder) -> str:
    """How two runs differ in config, code, packages and results. The code is each one's latest launch's."""
    first, second = Record.read(a), Record.read(b)
    for record in (first, second):
        if record.status == "damaged":
            raise Mistake(f"{record.folder.path} is damaged: {record.error}")
    old, new = (
        load_code(each.path / (each.status().get("launches") or [{"code": "code"}])[-1]["code"]) for each in (a, b)
    )
    code: list[str] = []
    for name in changed_files(old, new):
        then, now = (each.get(name, b"").decode(errors="replace").expandtabs().splitlines() for each in (old, new))
        code += map(cell, difflib.unified_diff(then, now, f"A/{name}", f"B/{name}", lineterm=""))
    results = ({"status": each.status, "step": each.step, **each.results()} for each in (first, second))
    sections = {
        "Config": _compare(first.config, second.config),
        "Code": "\n".join(code),
        "Packages": "\n".join(map(cell, package_changes(old, new))),
        "Results": _compare(*results),
    }
    return "\n\n".join(
        [f"A: {a.path}\nB: {b.path}", *(f"{title}\n{text or 'the same'}" for title, text in sections.items())]
    )


def _compare(a: dict[str, Any], b: dict[str, Any]) -> str:
    rows = [{"key": key, "A": repr(a.get(key)), "B": repr(b.get(key))} for key in a | b if a.get(key) != b.get(key)]
    return to_table(rows) if rows else ""
