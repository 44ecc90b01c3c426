"""How two records of code differ. Each is the files of a `code/` folder, by name."""

from pathlib import Path

from scaffold.errors import listed

Code = dict[str, bytes]


def load_code(folder: Path) -> Code:
    """Read a `code/` folder."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def package_changes(old: Code, new: Code) -> list[str]:
    """Such as ["numpy 2.1.0 -> 2.2.0"]."""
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
    found = {"code": changed_files(old, new), "packages": package_changes(old, new)}
    return [f"{kind}: {listed(changes)}" for kind, changes in found.items() if changes]


def _versions(code: Code) -> dict[str, str]:
    return dict(line.split("==", 1) for line in code.get("packages.txt", b"").decode().splitlines())
