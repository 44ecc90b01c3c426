"""How the code and the machines of two launches differ."""

from pathlib import Path
from typing import Any

from scaffold.errors import listed

Code = dict[str, bytes]  # the files of a `code/` folder, by name
LEFT_OUT = "left_out.json"  # in a `code/` folder: the files that are not recorded, each with the reason
MACHINE_FACTS = {"processes": "processes", "threads": "threads", "cpu_kernels": "the CPU's kernels", "gpu": "the GPU"}


def load_code(folder: Path) -> Code:
    """Read a `code/` folder."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def package_changes(old: Code, new: Code) -> list[str]:
    """Such as ["numpy 2.1.0 -> 2.2.0"]."""
    if ("packages.txt" in old) != ("packages.txt" in new):
        return ["unknown, since packages.txt is missing"]
    old_versions = _versions(old)
    new_versions = _versions(new)
    return [
        f"{name} {old_versions.get(name, 'absent')} -> {new_versions.get(name, 'absent')}"
        for name in sorted(old_versions | new_versions)
        if old_versions.get(name) != new_versions.get(name)
    ]


def changed_files(old: Code, new: Code) -> list[str]:
    """The names of the files that record the source, and that differ."""
    names = (old | new).keys() - {"packages.txt", "source.json"}
    return sorted(name for name in names if old.get(name) != new.get(name))


def describe_drift(old: Code, new: Code) -> list[str]:
    """A line for the code and a line for the packages, if they differ."""
    # These two folders hold only the modules that had been imported, which depends on what the launch did first.
    unpaired = {name for name in old.keys() ^ new.keys() if name.startswith(("outside/", "ignored/"))}
    files = [name for name in changed_files(old, new) if name not in unpaired]
    found = {"code": files, "packages": package_changes(old, new)}
    return [f"{kind}: {listed(changes)}" for kind, changes in found.items() if changes]


def describe_machine_drift(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """A line for each fact that differs between two launches' entries in `status.json`, and that both have."""
    lines = []
    for key, label in MACHINE_FACTS.items():
        if key in old and old[key] != new[key]:
            lines.append(f"{label}: {old[key]} -> {new[key]}")
    old_digests = old.get("environment", {})
    variables = [name for name, text in new["environment"].items() if old_digests.get(name, text) != text]
    return [*lines, f"the environment: {listed(variables)}"] if variables else lines


def _versions(code: Code) -> dict[str, str]:
    lines = code.get("packages.txt", b"").decode(errors="replace").splitlines()
    return dict(line.split("==", 1) for line in lines if "==" in line)
